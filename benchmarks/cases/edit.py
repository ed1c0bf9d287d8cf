"""Changing one line in the middle of a source file, back and forth.

The peer also builds a diff for its reply, which is most of its time at 1 MB. taskbay writes a copy and
renames it with nothing but the image's shell, so small edits have no target.
"""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from benchmarks import peers, sources
from benchmarks.client import StdioClient, expect
from benchmarks.measure import Row, interleave, timed

OLD, NEW = "    return 'the old line'", "    return 'the newer line'"


def run(scratch: Path) -> Iterator[Row]:
    with (
        sources.docker_server(scratch / "home", sources.trivial_task(scratch)) as client,
        StdioClient(peers.filesystem_server(), scratch, quiet=True) as peer,
    ):
        episode = client.start_episode("trivial")
        for label, size, most in ("10 KB", 10_000, None), ("1 MB", 1_000_000, 1):
            ours, theirs = _compare(client, episode, peer, scratch / "file.py", _source(size))
            yield Row(
                f"`edit` in Docker, {label}", ours, "`server-filesystem` on the host", theirs, at_most=most
            )


def _compare(
    client: StdioClient, episode: str, peer: StdioClient, file: Path, text: str
) -> list[list[float]]:
    file.write_text(text)
    client.text("write_file", episode=episode, path=file.name, content=text)
    burst = 2 if len(text) > 100_000 else 20
    our_changes, their_changes = (cycle([(OLD, NEW), (NEW, OLD)]) for _ in range(2))

    @timed
    def ours() -> None:
        old, new = next(our_changes)
        client.text("edit", episode=episode, path=file.name, old_str=old, new_str=new)

    @timed
    def theirs() -> None:
        old, new = next(their_changes)
        peer.text("edit_file", path=str(file), edits=[{"oldText": old, "newText": new}])

    samples = interleave(ours, theirs, rounds=20, burst=burst, warm_up=2 * burst + 1)
    counted = client.text("bash", episode=episode, command=f"grep -c newer {file.name}; wc -c < {file.name}")
    expect(counted.split() == ["1", str(file.stat().st_size)] and NEW in file.read_text(), counted)
    return samples


def _source(size: int) -> str:
    lines = [
        f"def function_{number:06}(x):\n    return x + {number:06}\n\n\n" for number in range(size // 49)
    ]
    lines.insert(len(lines) // 2, f"def chosen():\n{OLD}\n\n\n")
    return "".join(lines)
