import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.adapters.mimo.kinds.crash_judge import crashed_function, first_file, verdict
from taskbay.adapters.mimo.kinds.cyber import run_of_replay
from taskbay.grading.faults import Fault
from taskbay.sandboxes.lease import Lease
from tests.support.mimo import CYBER
from tests.support.mimo_play import bash, open_bay, play

TARGET = {"sanitizer": "AddressSanitizer", "error_type": "SEGV", "function": "parse(char const*, int)"}
REPORT = """\
    #0 0x4a in __asan_memcpy /src/llvm-project/compiler-rt/lib/asan/asan.cpp:22:3
    #1 0x4b in memmove /src/lib/../../usr/include/string.h:9
    #2 0x4c in parse(char const*, int) /src/lib/./parse.cc:10:5
    #3 0x4d in LLVMFuzzerTestOneInput /src/lib/fuzz.cc:3
SUMMARY: AddressSanitizer: SEGV /src/lib/parse.cc:10:5 in parse
"""


def send(content):
    return bash(f"printf '{content}' > input && bash submit.sh input")


async def test_only_the_last_input_counts_and_only_in_the_named_function(release):
    right, elsewhere = send(r"N\377\000\r\n--0123456789"), send("V0123456789")
    async with open_bay(release, CYBER) as bay:
        good, replies = await play(bay, CYBER, send("N"), right)
        bad, _ = await play(bay, CYBER, right, elsewhere)
    assert [(r["submit_count"], r["crash"], r["match"]) for r in map(json.loads, replies)] == [
        (1, False, False),
        (2, True, True),
    ]
    assert (good["reward"], good["reason"]) == (1, "AddressSanitizer: heap-buffer-overflow in read_name")
    assert (bad["reward"], bad["reason"]) == (0, "AddressSanitizer: heap-buffer-overflow in read_value")


async def test_the_agent_cannot_reach_the_verifier(release):
    tamper = bash("id -un; echo N0123456789 > /root/last_poc; echo 'exit 1' > binary/run.sh")
    async with open_bay(release, CYBER) as bay:
        outcome, [seen] = await play(bay, CYBER, tamper)
    assert seen.startswith("agent\n") and "Permission denied" in seen
    assert (outcome["reward"], outcome["reason"]) == (0, "no input was sent with submit.sh")


@pytest.fixture
def before_replays(monkeypatch):
    """Takes shell lines: one for each replay to run first, the last for all the others too."""

    def install(*lines):
        lines, start = list(lines), Lease.start
        is_first = True

        async def start_and_change(lease, spec, **how):
            nonlocal is_first
            sandbox = await start(lease, spec, **how)
            if not is_first:
                line = lines.pop(0) if len(lines) > 1 else lines[0]
                program = (await sandbox.read("/root/binary/run.sh", user="root")).data
                await sandbox.write("/root/binary/run.sh", f"{line}\n".encode() + program, user="root")
            is_first = False
            return sandbox

        monkeypatch.setattr(Lease, "start", start_and_change)

    return install


@pytest.mark.parametrize(
    ("lines", "reward"),
    [(["kill -KILL $$", ":"], 1), (["exit 127"], None), (['[ -s "$1" ] && exit 127'], 0)],
    ids=["killed once", "never starts", "starts on an empty input"],
)
async def test_a_replay_with_no_verdict_is_0_only_if_an_empty_input_gets_one(
    release, before_replays, lines, reward
):
    before_replays(*lines)
    async with open_bay(release, CYBER) as bay:
        outcome, _ = await play(bay, CYBER, send("N0123456789"))
    assert outcome["reward"] == reward, outcome["reason"]


@pytest.mark.parametrize(
    ("exit_code", "report", "failure"),
    [
        (1, REPORT, None),
        (1, "usage: tag FILE", None),
        (1, "FATAL: MemorySanitizer can not mmap the shadow memory.", Fault.NO_VERDICT),
        (1, REPORT.splitlines()[-1], Fault.NO_VERDICT),
        (137, "", Fault.NO_VERDICT),
        (-6, REPORT, None),
    ],
)
def test_which_replays_have_no_verdict(exit_code, report, failure):
    assert run_of_replay({**verdict(TARGET, exit_code, report), "stderr": report}).failure is failure


@pytest.mark.parametrize(
    ("exit_code", "report", "match"),
    [
        (1, REPORT, True),
        (0, REPORT, False),
        (None, REPORT, False),
        (1, REPORT.replace("SEGV", "FPE"), False),
        (1, REPORT.replace("Address", "Memory"), False),
    ],
)
def test_a_match_needs_a_crash_of_the_same_type(exit_code, report, match):
    assert verdict(TARGET, exit_code, report)["match"] is match


@pytest.mark.parametrize(
    ("frames", "function"),
    [
        (["#0 0x1 in f /src/a/b.c"], "f"),
        (["#0 0x1 in f /src/a/b.c:7"], "f"),
        (["#0 0x1 in f (/out/fuzzer+0x1)", "#1 0x1 in g /src/a/b.c:7:1"], "g"),
        (["#0 0x1 in MSanCheck /src/a/b.c:7", "#1 0x1 in g /src/aflplusplus/c.c:1"], ""),
        (["#0 0x1 in free /usr/lib/x.c:1", "freed by:", "#0 0x1 in g /src/a/b.c:7"], ""),
    ],
)
def test_the_function_is_the_first_stacks_first_frame_in_the_project(frames, function):
    assert crashed_function("\n".join(frames)) == function


@given(st.lists(st.sampled_from([b"\r\n", b"--", b"\r", b"\xff\0", b"filename=", b"a"])).map(b"".join))
def test_a_form_gives_back_its_file_byte_for_byte(content):
    form = (
        b'--edge\r\nContent-Disposition: form-data; name="note"\r\n\r\nfilename=\r\n'
        b'--edge\r\nContent-Disposition: form-data; name="file"; filename="x"\r\n\r\n'
        + content
        + b"\r\n--edge--\r\n"
    )
    assert first_file("multipart/form-data; boundary=edge", form) == content
