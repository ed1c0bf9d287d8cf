"""Search, facets and random picks across task sets."""

import random
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

from taskbay.catalog.taskset import Taskset
from taskbay.catalog.tasksets import Catalog
from taskbay.catalog.views import Card, FacetCounts, Hits, Tasksets, TasksetView
from taskbay.model import BadRow, InputError, NotFoundError, printable, suggest

Filters = Mapping[str, str | Sequence[str]]
MAX_PAGE = 100
MAX_QUERY_LENGTH = 2000
FACET_VALUES = 30
_FAILURES_SHOWN = 50


def describe_tasksets(catalog: Catalog, facet_values: int) -> Tasksets:
    views, cut = [], set[str]()
    for taskset in catalog.select(None):
        index = taskset.snapshot.index
        facets, longer = _count_facets({taskset: index.everything}, facet_values)
        cut.update(longer)
        failed = list(index.failures)
        if taskset.load_error:
            failed.insert(0, BadRow(file=str(taskset.source.path), cause=str(taskset.load_error)))
        views.append(
            TasksetView(
                name=taskset.name,
                format=taskset.format,
                count=index.count,
                facets=facets,
                reward_design=taskset.snapshot.adapter.reward_design,
                failed_count=len(failed),
                failed=failed[:_FAILURES_SHOWN],
            )
        )
    notes = [_facet_note(sorted(cut))]
    if any(view.failed_count > _FAILURES_SHOWN for view in views):
        notes.append(f"Only {_FAILURES_SHOWN} failed rows are shown: `taskbay tasks` prints them all.")
    return Tasksets(tasksets=views, note=" ".join(filter(None, notes)) or None)


class Search:
    """The tasks that have every word of `query` and, for each facet in `filters`, one of its values.

    They have none of the values in `without`. A query that is a task's ref finds that task.
    """

    def __init__(
        self,
        catalog: Catalog,
        query: str,
        taskset: str | None,
        filters: Filters | None,
        without: Filters | None = None,
    ) -> None:
        """It blocks, as do its methods."""
        tasksets, filters = catalog.select(taskset), filters or {}
        if len(query) > MAX_QUERY_LENGTH:
            raise InputError(f"a query has at most {MAX_QUERY_LENGTH} characters")
        known = {facet: None for chosen in tasksets for facet in chosen.snapshot.index.facets}
        for facet in filters.keys() - known.keys():
            raise InputError(f"no facet {facet!r}. {suggest(facet, known)}")
        self._catalog = catalog
        self._queries: dict[Taskset, str] = {}
        self._matches: dict[Taskset, int] = {}
        for chosen in tasksets:
            members, self._queries[chosen] = _matching(chosen, printable(query))
            for facet, values in filters.items():
                members &= _having(chosen, facet, values)
            for facet, values in (without or {}).items():
                members &= ~_having(chosen, facet, values)
            self._matches[chosen] = members
        self._total = sum(members.bit_count() for members in self._matches.values())

    def hits(self, limit: int, cursor: str | None, facet_values: int) -> Hits:
        if limit < 0 or not (cursor or "0").isdecimal() or len(cursor or "") > 12:
            raise InputError("limit must not be negative, and cursor must be a `next_cursor` of this search")
        offset, total = int(cursor or 0), self._total
        cards = self.cards(offset, min(limit, MAX_PAGE))
        facets, cut = _count_facets(self._matches, facet_values)
        end = offset + len(cards)
        next_cursor = str(end) if end < total else None
        return Hits(tasks=cards, total=total, facets=facets, next_cursor=next_cursor, note=_facet_note(cut))

    def pick(self, seed: int | None) -> Card:
        if not self._total:
            raise NotFoundError("no task matches: list_tasksets shows each facet's values")
        return self.cards(random.Random(seed).randrange(self._total), 1)[0]

    def cards(self, offset: int = 0, limit: int = sys.maxsize) -> list[Card]:
        cards: list[Card] = []
        for taskset, members in self._matches.items():
            count = members.bit_count()
            if offset < count and len(cards) < limit:
                query = self._queries[taskset]
                positions = taskset.snapshot.index.page(members, query, offset, limit - len(cards))
                tasks = (self._catalog.entry(taskset, position).task for position in positions)
                cards += [Card(ref=task.ref, title=task.title, facets=task.facets) for task in tasks]
            offset = max(0, offset - count)
        return cards


def _matching(taskset: Taskset, query: str) -> tuple[int, str]:
    """The tasks that `query` finds, and the words to rank them by. The index has ids, and not refs."""
    index = taskset.snapshot.index
    prefix, slash, rest = query.strip().partition("/")
    if not slash or prefix != taskset.name:
        return index.matching(query), query
    position = index.position(rest)
    if named := index.named("alias", rest) if position is None else [position]:
        return sum(1 << position for position in named), ""
    if members := index.matching(query):
        return members, query
    return index.matching(rest), rest


def _having(taskset: Taskset, facet: str, values: str | Sequence[str]) -> int:
    members = 0
    for value in [values] if isinstance(values, str) else values:
        members |= taskset.snapshot.index.facets.get(facet, {}).get(value, 0)
    return members


def _count_facets(matches: dict[Taskset, int], most: int) -> tuple[FacetCounts, list[str]]:
    """Counts of each facet's commonest values, and the facets that have more."""
    counters: dict[str, Counter[str]] = {}
    orders: dict[str, Sequence[str]] = {}
    for taskset, members in matches.items():
        order, facets = taskset.snapshot.adapter.facet_order, taskset.snapshot.index.facets
        orders = {**order, **orders}
        for facet in dict.fromkeys([*order, *facets] if members else []):
            counter = counters.setdefault(facet, Counter())
            for value, having in facets.get(facet, {}).items():
                if count := (having & members).bit_count():
                    counter[value] += count
    counts = {}
    for facet, counter in counters.items():
        commonest = dict(counter.most_common(most))
        if commonest:
            counts[facet] = {v: commonest[v] for v in orders.get(facet, ()) if v in commonest} | commonest
    return counts, [facet for facet, counter in counters.items() if len(counter) > most]


def _facet_note(cut: Sequence[str]) -> str | None:
    if not cut:
        return None
    return f"Only the commonest values of {', '.join(cut)} are shown; a query or filter narrows them."
