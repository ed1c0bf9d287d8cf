"""Set-up and capture with no engine, where everything outside the workdir is the host's."""

import shutil
import subprocess

import pytest

from taskbay import Bay
from taskbay.grading.patches.attempt import Patch, apply
from taskbay.grading.patches.diffs import touched_paths
from taskbay.grading.patches.repository import Repository, setup_script
from taskbay.grading.patches.steering import Guard
from taskbay.model import InfraError
from taskbay.sandboxes.base import SandboxSpec, Tenant
from taskbay.sandboxes.lease import Lease
from taskbay.sandboxes.providers import make_provider
from tests.support.swe import FIX, ROWS, play, write_rows
from tests.support.swe_images import RECIPES


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(RECIPES / "calc" / "project", tmp_path / "project")


@pytest.fixture
async def lease(home):
    provider = make_provider("local", Tenant(home, "test"))
    async with Lease(provider) as lease:
        yield lease
    await provider.close()


def spec(project, **settings):
    return SandboxSpec(image=str(project), workdir="/testbed", setup=setup_script("/testbed", **settings))


async def test_a_folder_beside_the_rows_is_an_image(project):
    row = {**ROWS["custom"], "image": "./project"}
    options = {"env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}}
    async with Bay.open(
        write_rows(project.parent / "rows.jsonl", [row]), sandbox="local", options=options
    ) as bay:
        assert "a - b" in await bay.read_task_file("made__up-1", "calc/__init__.py")
        assert (await play(bay, "made__up-1", FIX, "git diff | grep 'b + a'")).reward == 1


async def test_nested_ignore_rules_mean_what_they_mean_to_git(project, lease):
    rules = {
        ".": "*.tmp\n/top\ncache/\n",
        "a[1]": "# note\n\n!keep.tmp\n/here\nx/y\r\nany",
        "calc": "*\n!*.py\n",
    }
    for folder, text in rules.items():
        (project / folder).mkdir(exist_ok=True)
        (project / folder / ".gitignore").write_text(text)
    names = ["top", "z.tmp", "keep.tmp", "here", "x/y", "any", "cache/f", "new.py"]
    folders = [".", "a[1]", "a[1]/deep", "a1", "calc"]
    create = "".join(f"mkdir -p '{folder}/x' '{folder}/cache'; " for folder in folders)
    create += "".join(f"touch '{folder}/{name}'; " for folder in folders for name in names)

    repository = await Repository.start(lease, spec(project))
    by_git = await repository.sandbox.run(f"{create} git ls-files --others --exclude-standard", timeout=60)
    captured = touched_paths((await repository.capture()).decode())
    assert "a[1]/keep.tmp" in captured
    assert sorted(captured) == sorted(by_git.text.splitlines())


async def test_large_stray_files_are_left_out_of_the_patch(project, lease):
    repository = await Repository.start(lease, spec(project))
    work = f"""{FIX}; printf '\\0\\1' >small.bin; truncate -s 300M huge NOTES
        for n in $(seq 40); do truncate -s 3M medium$n; done"""
    assert (await repository.sandbox.run(work, timeout=60)).ok
    assert touched_paths((await repository.capture()).decode()) == ["calc/__init__.py", "small.bin"]


async def test_a_capture_that_fails_once_is_repeated(project, lease, monkeypatch):
    repository = await Repository.start(lease, spec(project))
    await repository.sandbox.run(FIX, timeout=60)
    run, commands = repository.run, ["kill -9 $$"]
    monkeypatch.setattr(repository, "run", lambda own, *rest: run(commands.pop() if commands else own, *rest))
    assert b"b + a" in await repository.capture()
    assert not commands


IMAGE_EDITS = {
    "same file": "echo '# built' >>calc/__init__.py",
    "added, deleted and chmod-ed": "echo new >added && rm NOTES && chmod +x calc/__init__.py",
    "partly staged": "echo '# built' >>calc/__init__.py && git add calc && echo more >>NOTES",
    "dirty submodules": """
        for part in one one/inner two; do git init -q $part && echo a >$part/file; done
        for part in one/inner one two .; do git -C $part add -A && git -C $part commit -qm more; done
        echo b | tee one/inner/file two/file""",
}


@pytest.mark.parametrize("edit", IMAGE_EDITS)
async def test_another_harnesss_diff_may_repeat_what_the_image_left(project, lease, edit):
    def run(command):
        named = 'git() { command git -c user.name=a -c user.email=a@example.invalid "$@"; }'
        return subprocess.check_output(["sh", "-ec", f"{named}\n{command}"], cwd=project)

    run(f"git init -q && git add -A && git commit -qm first\n{IMAGE_EDITS[edit]}")
    repositories = [await Repository.start(lease, spec(project)) for _ in range(2)]
    diffs = [run(f"{FIX}; git diff"), run("git add -A && git diff HEAD")]
    for repository, diff in zip(repositories, diffs, strict=True):
        assert await apply(repository, Patch(diff), "", Guard()) == (["calc/__init__.py"], [])
        assert await repository.read("calc/__init__.py") == (project / "calc/__init__.py").read_bytes()


async def test_set_up_deletes_nothing_of_the_hosts(project, lease, tmp_path):
    commit = (
        "git init -q && git add -A && git -c user.name=a -c user.email=a@example.invalid commit -qm first"
    )
    subprocess.run(f"{commit} && git clone -q --shared . ../clone", shell=True, cwd=project, check=True)
    before = sorted((project / ".git/objects").rglob("*"))
    sandbox = await lease.start(spec(tmp_path / "clone"))
    assert (await sandbox.run("git fsck && test ! -e .git/objects/info/alternates", timeout=60)).ok
    assert sorted((project / ".git/objects").rglob("*")) == before

    with pytest.raises(InfraError, match="a file system of its own"):
        await lease.start(spec(tmp_path / "clone", remove=[str(project)]))
    assert project.exists()
