"""Reward files, ignore rules, compose files and task.toml, without a server."""

import errno
import json
import math
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from taskbay.adapters.base import Source
from taskbay.adapters.harbor import ADAPTER
from taskbay.adapters.harbor.compose_file import read_compose, read_env_file
from taskbay.adapters.harbor.config import HarborOptions
from taskbay.adapters.harbor.folder import TaskFolder, select
from taskbay.adapters.harbor.progress import Progress
from taskbay.adapters.hub import HubCopy
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.reward_script.verifier import (
    can_write_through_links,
    combine,
    headline,
    parse_metrics,
)
from taskbay.model import InfraError, InputError, Submission, Task
from taskbay.sandboxes.archives import pack
from tests.harbor.tasks import write_task


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("reward.txt", b" \n", "is empty"),
        ("reward.txt", b"abc", "not a number"),
        ("reward.txt", b"1\n0\n", "not a number"),
        ("reward.txt", b"-inf", "NaN or infinity"),
        ("reward.json", b"1", "not a flat JSON object"),
        ("reward.json", b'{"reward": "1"}', "not a flat JSON object"),
        ("reward.json", b'{"reward": 1' + b"0" * 400 + b"}", "not a flat JSON object"),
        ("reward.json", b'{"reward": NaN}', "NaN or infinity"),
        ("reward.json", b"{}", "no metric"),
    ],
)
def test_a_bad_reward_file_names_its_fault(name, content, cause):
    with pytest.raises(GradingError, match=cause):
        parse_metrics(name, content)


def test_which_metric_is_the_reward():
    assert headline(parse_metrics("reward.txt", b"\xef\xbb\xbf0.25\r\n"), None) == 0.25
    assert headline({"a": 1, "reward": 0}, None) == 0
    assert headline({"accuracy": 0.5}, None) == 0.5
    assert headline({"reward": 1}, "accuracy") is None
    assert combine([{"a": 1, "b": 1}, {"a": 0}], "mean") == {"a": 0.5, "b": 0.5}


@given(
    st.sampled_from(["reward.json", "reward.txt"]),
    st.binary() | st.floats().map(lambda it: json.dumps(it).encode()),
)
def test_any_reward_file_gives_finite_numbers_or_no_verdict(name, content):
    with suppress(GradingError):
        assert all(map(math.isfinite, parse_metrics(name, content).values()))


def test_ignore_rules_nest_and_links_inside_the_task_are_followed(root):
    files = {
        "tests/.harborignore": "*.log\ncache/\n",
        "tests/sub/.harborignore": "!keep.log\n",
        "tests/data": Path("../environment"),
        **dict.fromkeys(["environment/in", "tests/a.log", "tests/cache/x", "tests/sub/keep.log"], ""),
    }
    selected = select(TaskFolder(write_task(root, files)), [root / "tests"], "test.sh")
    assert list(selected) == ["data", "data/in", "sub", "sub/keep.log", "test.sh"]


def test_compose_variables(tmp_path):
    path = tmp_path / "compose.yaml"
    line = "$A ${A} $$A ${EMPTY:-d} ${EMPTY-d} ${NO:-${A}} ${A:+x} ${NO+x} $NO"
    path.write_text(json.dumps({"services": {"main": {"environment": {"LINE": line, "N": 1, "ON": True}}}}))
    file, unset = read_compose(path, {"A": "a", "EMPTY": ""})
    assert file.services["main"].environment == {"LINE": "a a $A d  a x  ", "N": "1", "ON": "true"}
    assert unset == {"NO"}


def test_env_files_follow_compose_and_never_read_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "the host's secret")
    lines = {
        "export PLAIN = a b # comment": "a b",
        "HASH=a#b": "a#b",
        'DOUBLE="$GIVEN\\t${PLAIN} \\$5 # kept"': "g\ta b $5 # kept",
        "SINGLE='${GIVEN}\\n'": "${GIVEN}\\n",
        'LINES="one\ntwo"': "one\ntwo",
        "LEAK=${PRIVATE:-default}": "default",
        "EMPTY=": "",
        "DEEP=${A:-${B:-${C:-${GIVEN}}}} 5$": "g 5$",
        "GIVEN": "g",
    }
    path = tmp_path / ".env"
    path.write_text("\r\n".join(["\ufeff# comment", "PRIVATE", "not a setting", *lines]))
    assert list(read_env_file(path, {"GIVEN": "g"}).values()) == list(lines.values())
    path.write_text("A=${PRIVATE:?}")
    with pytest.raises(InputError, match="allow_env=PRIVATE"):
        read_env_file(path, {})


@pytest.mark.parametrize(
    ("call", "name"),
    [("scandir", "set"), ("stat", "task.toml"), ("stat", "Dockerfile"), ("listdir", "tests")],
)
def test_a_passing_read_error_is_not_held_against_the_task(root, monkeypatch, call, name):
    write_task(root, {"environment/Dockerfile": "FROM a"})
    adapter, real = ADAPTER(Source("set", root.parent, root / "cache"), HarborOptions()), getattr(os, call)

    def failing(path, **options):
        if Path(path).name == name:
            raise OSError(errno.EIO, "Input/output error", path)
        return real(path, **options)

    with monkeypatch.context() as patch, pytest.raises(InfraError, match="Input/output error"):
        patch.setattr(os, call, failing)
        adapter.complete(*adapter.scan())
    assert adapter.complete(*adapter.scan()).unrunnable is None


@pytest.mark.parametrize(
    ("script", "helper", "can"),
    [
        ("# reward.txt isn't there yet\nif x; then echo 1; fi >REWARD", "", True),
        ('echo 0 > "REWARD"; echo 1 >> REWARD', "", True),
        ("echo 0 > REWARD; python3 /tests/helper", "open('reward.txt')", False),
        ("echo 0 > REWARD; cp r REWARD", "", False),
        ("[ $# = 0 ] && cp r REWARD\necho 0 > REWARD", "", False),
        ("su tester -c 'echo 1 > REWARD'", "", False),
        ("cat > later.sh <<END\necho 1 > REWARD\nEND", "", False),
        ("echo 1 > REWARD; chmod a+r /logs/verifier/*", "", False),
        ("a-program-of-the-image", "", False),
    ],
)
def test_links_guard_only_tests_that_surely_write_through_them(script, helper, can):
    files = {
        "test.sh": script.replace("REWARD", "/logs/verifier/reward.txt").encode(),
        "helper": helper.encode(),
    }
    assert can_write_through_links([pack(files)], "test.sh") is can


@given(st.binary() | st.text("'\"\\\n #<>$x").map(str.encode))
def test_any_script_that_names_no_reward_runs_unguarded(script):
    assert not can_write_through_links([pack({"test.sh": script})], "test.sh")


def test_the_keys_digest_follows_the_tasks_files(root, tmp_path):
    def digest():
        adapter = ADAPTER(Source("set", root, tmp_path / "cache"), HarborOptions())
        (task,) = adapter.scan()
        return adapter.key_digest(task, adapter.key(task))

    write_task(root, {"environment/data": ""})
    digests = {digest(), digest()}
    for name in ("tests/test.sh", "solution/solve.sh", "environment/data", "task.toml"):
        (root / name).write_text((root / name).read_text() + "\n")
        digests.add(digest())
    assert len(digests) == 5


@pytest.mark.parametrize(("second", "expected"), [({}, (0.5, None)), (None, (0, Fault.UNGRADABLE))])
def test_steps_that_the_first_release_stored(second, expected):
    results = [{"name": "one", "metrics": {"reward": 1}}, {"name": "two", "metrics": second}]
    run = Progress.of(Submission(state={"results": results})).total("mean", None)
    assert (run.reward, run.failure) == expected


def test_a_mimo_twin_under_tasks_names_its_source(tmp_path):
    write_task(tmp_path / "tasks" / "music-gk-1", metadata={"source_id": "music-gK-1"})
    (task,) = ADAPTER(Source("twins", tmp_path, tmp_path / "cache"), HarborOptions()).scan()
    assert (task.id, task.identity) == ("music-gk-1", "mimo:music-gK-1")


def test_a_hub_task_is_fetched_when_it_is_first_needed(tmp_path, monkeypatch):
    remote, copy = tmp_path / "remote", tmp_path / "copy"
    for name in ("a", "ab"):
        write_task(remote / "tasks" / name)

    def download(_, name):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(remote / name, copy / name)

    monkeypatch.setattr(HubCopy, "_download", download)
    files = [str(path.relative_to(remote)) for path in remote.rglob("*.*")]
    hub = HubCopy("org/set", "main", copy, files)
    hub.fetch(ADAPTER.hub_files(files, {}))
    adapter = ADAPTER(Source("set", copy, tmp_path / "cache", hub), HarborOptions())
    first, _ = adapter.scan()
    assert adapter.complete(first).unrunnable is None
    assert list(copy.rglob("test.sh")) == [copy / "tasks/a/tests/test.sh"]


def documents(keys):
    leaves = (
        st.booleans() | st.integers(-1, 9) | st.sampled_from(["", "a", "/", "..", "'", "main", "1G", "\0"])
    )
    tables = lambda values: st.dictionaries(st.sampled_from(keys.split()), values, max_size=3)  # noqa: E731
    return tables(
        st.recursive(leaves, lambda inner: st.lists(inner, max_size=2) | tables(inner), max_leaves=6)
    )


@settings(max_examples=60)
@given(
    config=documents(
        "steps name agent verifier environment env artifacts source memory user metadata tags task"
    ),
    service=documents(
        "build context command volumes environment depends_on healthcheck test networks env_file"
    ),
)
def test_any_task_is_served_or_refused_with_a_reason(tmp_path_factory, config, service):
    for files in (
        {"task.toml": tomli_w.dumps(config)},
        {"environment/docker-compose.yaml": json.dumps({"services": {"main": service}})},
    ):
        root = write_task(tmp_path_factory.mktemp("task"), {"environment/Dockerfile": "FROM a", **files})
        adapter = ADAPTER(Source("set", root, root / "cache"), HarborOptions())
        (entry,) = adapter.scan()
        if isinstance(entry, Task):
            assert adapter.complete(entry).unrunnable != ""
        else:
            assert entry.cause
