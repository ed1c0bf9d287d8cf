import struct
from itertools import groupby, pairwise

from hypothesis import given
from hypothesis import strategies as st

from taskbay.sandboxes.channel import MAX_FRAME_BYTES, Capture, Frame, FrameParser
from taskbay.sandboxes.docker.engine import Demultiplexer

MARK = b"\x1e" + b"0123456789abcdef" * 2
near_marks = st.integers(1, len(MARK) - 1).map(lambda size: MARK[:size])
outputs = st.lists(st.binary(max_size=20) | near_marks | st.just(b"exit 0\n")).map(b"".join)
frames = st.builds(Frame, st.sampled_from(["exit", "end"]), st.text("01 €", max_size=5))
cuts = st.lists(st.integers(0, 400), max_size=30)


def split(data, positions):
    edges = [0, *sorted(positions), len(data) + 400]
    return [data[start:end] for start, end in pairwise(edges)]


def merged(items):
    result = []
    for is_output, run in groupby(filter(None, items), lambda item: isinstance(item, bytes)):
        alike = list(run)
        result += [b"".join(alike)] if is_output else alike
    return result


def parse(chunks):
    parser = FrameParser(MARK)
    return merged([*(item for chunk in chunks for item in parser.feed(chunk)), parser.flush()])


@given(st.lists(outputs | frames, max_size=6).map(merged), cuts)
def test_frames_and_output_survive_any_splitting(items, positions):
    wire = b"".join(
        item if isinstance(item, bytes) else MARK + f"{item.kind} {item.detail}\n".encode() for item in items
    )
    assert parse(split(wire, positions)) == items


@given(st.lists(st.binary(max_size=9) | near_marks | st.sampled_from([MARK, b"\n"])).map(b"".join), cuts)
def test_garbage_parses_the_same_however_it_is_split(wire, positions):
    assert parse(split(wire, positions)) == parse([wire])


def test_frame_with_no_end_is_not_buffered_for_ever():
    frame, rest = FrameParser(MARK).feed(MARK + b"x" * (MAX_FRAME_BYTES + 3))
    assert (len(frame.kind), rest) == (MAX_FRAME_BYTES, b"xxx")


@given(st.binary(max_size=200), cuts, st.integers(0, 250))
def test_capture_keeps_both_ends_within_the_limit(data, positions, limit):
    capture = Capture(limit)
    for chunk in split(data, positions):
        capture.add(chunk)
    result = capture.result(0)
    assert result.omitted == max(0, len(data) - limit)
    assert data.startswith(result.head) and data.endswith(result.tail)
    assert len(result.head) + result.omitted + len(result.tail) == len(data)


@given(st.lists(st.binary(max_size=40), max_size=8), cuts)
def test_engine_frames_give_stdout_and_end_with_stderr(payloads, positions):
    sourced = [*((1, payload) for payload in payloads), (2, b"\n"), (1, b"late")]
    wire = b"".join(struct.pack(">BxxxL", source, len(payload)) + payload for source, payload in sourced)
    frames = Demultiplexer()
    assert b"".join(map(frames.feed, split(wire, positions))) == b"".join(payloads) + b"late"
    assert frames.ended
