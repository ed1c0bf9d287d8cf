"""`taskbay pull`, and the images of `check` and `run`, on a machine with no Docker engine."""

import io
import json
import tarfile

import anyio
import pytest
from typer.testing import CliRunner

from taskbay import Bay
from taskbay.cli import build_app
from taskbay.runs.images import prefetching
from taskbay.sandboxes.archives import pack_folder
from tests.sandboxes.tars import entry, tar
from tests.support import faults, machine, swe, swe_images
from tests.support.registry import running_registry
from tests.support.runs import lines
from tests.support.toy import write_toy

BUBBLEWRAP = ("--sandbox", "bubblewrap", "--json")


def cli(*arguments):
    return CliRunner().invoke(build_app(["check", "pull"]), list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    machine.require_program("skopeo")
    machine.require_program("bwrap")
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def registry(served, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_CONFIG", str(served.docker_config))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    return served


@pytest.fixture
def push(registry, toy_format, tmp_path_factory):
    """Pushes an image with a shell and a layer of its own."""
    base = pack_folder(machine.busybox_rootfs(tmp_path_factory.mktemp("busybox")))
    return lambda name, size=1: registry.push(name, [base, tar(entry(name, bytes(size)))])


def test_pull_tells_of_each_image_once_and_leaves_nothing_to_fetch(push, registry, tmp_path, monkeypatch):
    good, absent = push("good"), f"{registry.host}/absent"
    source = write_toy(tmp_path, {"image": good}, {"image": absent}, {"image": good}, {})
    result = cli("pull", source, *BUBBLEWRAP)
    bad, ready = lines(result)
    assert (result.exit_code, ready) == (1, {"image": good, "ok": True, "reason": None})
    assert (bad["image"], bad["ok"]) == (absent, False) and "manifest unknown" in bad["reason"]
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))  # With no login, nothing could be fetched.
    assert cli("check", source, "--task", "t0", *BUBBLEWRAP).exit_code == 0


@pytest.mark.parametrize("size", ["200", "lots", "-1GB", "5GBs", "1.2.3GB"])
def test_a_cache_size_needs_a_number_and_a_unit(toy_format, tmp_path, size):
    result = cli("check", write_toy(tmp_path), f"--cache-size={size}")
    assert result.exit_code == 2 and "such as 200GB" in result.stderr


async def test_the_next_image_is_fetched_while_a_task_plays(push, tmp_path):
    images = [push(f"next{number}") for number in range(3)]
    source = write_toy(tmp_path, *({"image": image} for image in images))
    async with Bay.open(source, sandbox="bubblewrap") as bay:
        async with prefetching(bay, ["t0", "t1", "t2"], 1) as prefetcher, prefetcher.playing("t0"):
            with anyio.fail_after(120):
                while not await bay.provider.has_image(images[1]):
                    await anyio.sleep(0.05)
        assert not await bay.provider.has_image(images[2])


def test_a_cache_size_evicts_all_but_the_latest(push, home, tmp_path, monkeypatch):
    monkeypatch.setenv("TASKBAY_CACHE_SIZE", "8MB")
    source = write_toy(tmp_path, *({"image": push(f"sized{number}", 4 * 10**6)} for number in range(2)))
    assert cli("check", source, "-j", "1", *BUBBLEWRAP).exit_code == 0
    assert {path.name for path in home.rglob("sized?")} == {"sized1"}


def test_more_images_than_fit_the_disk_run_to_the_end(push, home, tmp_path, monkeypatch):
    # The harder case: each sandbox is a copy, which needs room too.
    monkeypatch.setattr("taskbay.sandboxes.bubblewrap.provider._can_overlay", lambda parent: False)
    source = write_toy(tmp_path, *({"image": push(f"large{number}", 10 * 10**6)} for number in range(4)))
    (home / "sandboxes").mkdir()
    with faults.small_disk(home / "sandboxes", 36):
        rows = lines(cli("check", source, "-j", "4", *BUBBLEWRAP))
    assert [(row["gold"], row["noop"], row["reason"]) for row in rows] == [(1, 0, None)] * 4


def test_an_image_larger_than_the_disk_fails_with_the_cause(push, home, tmp_path):
    source = write_toy(tmp_path, {"image": push("huge", 20 * 10**6)})
    (home / "sandboxes").mkdir()
    with faults.small_disk(home / "sandboxes", 8):
        (row,) = lines(cli("pull", source, *BUBBLEWRAP))
    assert not row["ok"] and "No space left on device" in row["reason"]


def test_check_pulls_a_swe_image_with_no_engine(served, request, tmp_path):
    with tarfile.open(
        fileobj=io.BytesIO(b"".join(machine.engine().api.get_image(swe_images.made_up("custom"))))
    ) as saved:
        (manifest,) = json.load(saved.extractfile("manifest.json"))
        layers = [saved.extractfile(name).read() for name in manifest["Layers"]]
        config = json.load(saved.extractfile(manifest["Config"]))["config"]
    image = request.getfixturevalue("registry").push("calc", layers, compression="zstd", **config)
    source = swe.write_rows(tmp_path / "rows.jsonl", [{**swe.ROWS["custom"], "image": image}])
    (row,) = lines(cli("check", source, *BUBBLEWRAP))
    assert (row["gold"], row["noop"], row["reason"]) == (1, 0, None)
