"""One row by its key, and a page of a table. No call repeats an earlier one.

The table has 10,000 rows. The peer opens the database at each call, and has no time or memory limit.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

from benchmarks import peers, sources
from benchmarks.client import StdioClient, expect, serve
from benchmarks.measure import Row, interleave, timed

_PEER = "`mcp-server-sqlite`"
_TURNS = {"rounds": 40, "burst": 25, "warm_up": 50}


def run(scratch: Path) -> Iterator[Row]:
    source = sources.questions(scratch / "set", 1)
    with (
        serve(scratch / "home", source) as client,
        StdioClient(peers.sqlite_server(), "--db-path", next(source.rglob("*.sqlite"))) as peer,
    ):
        episode, numbers = client.start_episode("set/0"), count()

        @timed
        def our_row() -> None:
            said = client.text(
                "run_sql", episode=episode, sql=f"SELECT * FROM people WHERE id = {next(numbers)}"
            )
            expect(said.endswith("(1 rows)"), said)

        @timed
        def their_row() -> None:
            said = peer.text("read_query", query=f"SELECT * FROM people WHERE id = {next(numbers)}")
            expect(said.startswith("[{'id'"), said)

        @timed
        def our_page() -> None:
            page = client.fields("read_table", task="set/0", table="people", limit=100, offset=next(numbers))
            expect(len(page["rows"]) == 100, page)

        @timed
        def their_page() -> None:
            said = peer.text("read_query", query=f"SELECT * FROM people LIMIT 100 OFFSET {next(numbers)}")
            expect(said.startswith("[{'id'"), said)

        ours, theirs = interleave(our_page, their_page, **_TURNS)
        yield Row("`read_table`, 100 rows", ours, _PEER, theirs, times_faster=2)
        ours, theirs = interleave(our_row, their_row, **_TURNS)
        yield Row("`run_sql`, 1 row", ours, _PEER, theirs, times_faster=2)
