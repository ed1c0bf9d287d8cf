import contextlib
import json
import os
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskbay.adapters.mimo.kinds.music import Music
from taskbay.adapters.mimo.music import scoring, tune
from taskbay.adapters.mimo.music.features import Piece
from taskbay.bay import Bay
from taskbay.grading.faults import GradingError
from tests.support import machine, mimo

HEAD = "X:1\nT:t\nM:4/4\nL:1/8\nK:C\n"
SCALE = f"{HEAD}CDEF|GABc|c4|z4|"


@pytest.fixture(autouse=True)
def abc2midi():
    return machine.require_program("abc2midi")


@pytest.fixture
def stand_in(tmp_path, monkeypatch, abc2midi):
    """Puts a program in abc2midi's place that runs a command first."""

    def install(command):
        program = tmp_path / "abc2midi"
        program.write_text(f'#!/bin/sh\n{command}\nexec {abc2midi} "$@"\n')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


async def grade(answer):
    return scoring.score(answer or "")


@pytest.fixture
async def bay(tmp_path):
    async with Bay.open(mimo.write_release(tmp_path / "mimo", music=[mimo.music_row()])) as bay:
        yield bay


def smf(track, ticks_per_beat=480):
    return struct.pack(">4sIHHH4sI", b"MThd", 6, 0, 1, ticks_per_beat, b"MTrk", len(track)) + track


async def test_the_samples_get_their_published_rewards():
    folder = machine.shared("mimo/music")
    samples = json.loads((folder / "expected.json").read_text())["samples"]
    assert len(samples) == 5
    for sample in samples:
        outcome = await grade(f"Here:\n```abc\n{(folder / sample['file']).read_text()}\n```")
        assert outcome.reward == sample["published_reward"], sample["file"]
        if "features" in sample:
            assert outcome.info["features"] == sample["features"], sample["file"]


@pytest.mark.parametrize(
    "answer",
    [
        SCALE,
        f"```\nnotes\n```\nSo: ```ABC \r\n\n{SCALE}\n``` or ```abc\n{HEAD}C\n```",
        f"Not X:9 but this. {SCALE}\n\n",
        SCALE.replace("\n", "\r\n"),
        SCALE.replace("T:t", "T:曲\ud800"),
    ],
    ids=["bare", "first block", "last mark", "crlf", "odd title"],
)
async def test_the_tune_is_found(answer):
    assert (await grade(answer)).reward == 0.198


@pytest.mark.parametrize(
    ("body", "gate"),
    [
        ("CDEF GABc|]]*", "notation"),
        ("C|" * 11, "bar_lengths"),
        ("CDEF GABc|\n \nC8|", "blank_line"),
        ("%%MIDI program 1\nC8|\n%%MIDI program 2\nD8|", "instruments"),
    ],
)
async def test_a_failed_gate_scores_0_and_keeps_the_quality(body, gate):
    outcome = await grade(HEAD + body)
    assert (outcome.reward, outcome.info["failed_gates"]) == (0, [gate])
    assert outcome.info["quality"] > 0


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (None, "no ABC tune"),
        ("```" + "\n" * 500_000, "no ABC tune"),
        ("X:1", "no MIDI file"),
        (f"{HEAD}%%MIDI channel 10\nCDEF", "no pitched note"),
        (f"{HEAD}C900000", "too long"),
        (HEAD + "C" * 1_000_000, "over 1,000,000 characters"),
    ],
    ids=["none", "open fence", "no body", "drums", "endless note", "huge"],
)
async def test_an_answer_without_music_scores_0(answer, reason):
    outcome = await grade(answer)
    assert outcome.reward == 0
    assert reason in outcome.reason


@pytest.mark.parametrize(
    "directive", ["%%abc-include {}", "%%MIDI ptstress {}", "%%MIDI ptstress{}", "C[I:MIDI=ptstress {}]"]
)
async def test_a_tune_that_names_a_file_is_never_played(directive, tmp_path, stand_in):
    stand_in(f": > {tmp_path}/played")
    outcome = await grade(f"{HEAD}{directive.format(tmp_path / 'notes.abc')}\nCDEF GABc|")
    assert (outcome.reward, outcome.reason) == (0, "the tune asks abc2midi to read a file")
    assert outcome.info["raw_reward"] is None
    assert not (tmp_path / "played").exists()


async def test_stress_given_as_numbers_is_played():
    assert (await grade(f"{HEAD}%%MIDI ptstress 2 110 1.2 90 0.8\nCDEF GABc|")).reward > 0


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("while :; do :; done", "did not finish"),
        ("kill -SEGV $$", "crashed"),
        ("exec /usr/bin/yes", "crashed"),
    ],
)
async def test_a_tune_that_hangs_crashes_or_floods_scores_0(fault, reason, bay, stand_in, monkeypatch):
    monkeypatch.setattr(tune, "CPU_SECONDS", 1)
    stand_in(f"/bin/grep -q T:t tune.abc && {fault}")
    outcome = await bay.grade(mimo.MUSIC, SCALE)
    assert outcome.reward == 0
    assert reason in outcome.reason


@pytest.mark.parametrize("fault", ["kill -KILL $$", "kill -STOP $$"], ids=["killed", "frozen"])
async def test_a_tune_whose_player_is_stopped_from_outside_is_never_0(
    fault, bay, stand_in, tmp_path, monkeypatch
):
    monkeypatch.setattr(tune, "WALL_SECONDS", 1.5)
    stand_in(f"[ -e {tmp_path}/done ] || {{ : > {tmp_path}/done; {fault}; }}")
    assert (await bay.grade(mimo.MUSIC, SCALE)).reward == 0.198
    stand_in(f"/bin/grep -q T:t tune.abc && {fault}")
    assert (await bay.grade(mimo.MUSIC, f"{SCALE}\n")).status == "unscored"


async def test_a_broken_or_missing_program_is_no_score(bay, stand_in, monkeypatch):
    assert (await bay.grade(mimo.MUSIC, "X:1")).reward == 0
    stand_in("exit 127")
    outcome = await bay.grade(mimo.MUSIC, SCALE)
    assert outcome.reward is None and "untouched task gets no verdict" in outcome.reason
    monkeypatch.setenv("PATH", "")
    assert "install abcmidi" in await Music(None, None).obstacle(None, None)


def test_a_note_off_closes_the_oldest_note_under_running_status():
    track = bytes.fromhex("00 903c40  10 3c50  00 ff0101aa  10 3c00  8100 803c00  00 903e40")
    assert tune.read_midi(smf(track)).notes == [(0, 32, 0, 60, 64), (16, 144, 0, 60, 80)]


EVENTS = st.tuples(
    st.sampled_from([b"\0", b"\1", b"\x70", b"\x83\x60", b"\xff\xff\x7f"]),
    st.sampled_from([b"\x90", b"\x80", b"\x91", b"\x99", b""]),
    st.sampled_from([b"\0", b"\x3c", b"\x43", b"\xff"]),
    st.sampled_from([b"\0", b"\x40"]),
).map(b"".join)


@settings(max_examples=40)
@given(st.lists(EVENTS, min_size=8, max_size=60), st.binary(max_size=3), st.sampled_from([0, 96, 480]))
def test_any_midi_is_unplayable_or_has_a_quality(events, tail, ticks_per_beat):
    with contextlib.suppress(tune.RefusedTuneError, GradingError):
        piece = Piece(tune.read_midi(smf(b"".join(events) + tail, ticks_per_beat)))
        assert 0 <= scoring.appraise(piece)["quality"] <= 1


def test_the_grading_text_gives_each_feature_its_range_and_share():
    text = scoring.grading_text()
    assert sum("% |" in line for line in text.splitlines()) == 18
    assert "| 2 to 11 | 5.7% |" in text
