"""Digests that change when a task does, so that a stored score or verdict is known to be stale."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from taskbay.catalog.tasksets import Catalog
from taskbay.model import digest


def key_digests(catalog: Catalog, refs: Iterable[str]) -> dict[str, str]:
    """It blocks. It leaves out tasks that cannot be loaded, and task sets whose digests do not repeat."""
    digests, repeats = {}, dict[str, bool]()
    for ref in refs:
        with suppress(Exception):
            entry = catalog.resolve(ref)
            adapter, task = entry.adapter, entry.adapter.complete(entry.task)
            key = adapter.key(task)
            key_digest = adapter.key_digest(task, key)
            if task.taskset not in repeats:  # A key may hold an object that is known only by its address.
                repeats[task.taskset] = key_digest == adapter.key_digest(task, adapter.key(task))
            if repeats[task.taskset]:
                digests[ref] = digest(key_digest, task.image)
    return digests


def content_digests(catalog: Catalog, refs: Collection[str]) -> dict[str, str]:
    """As `key_digests`, with the prompts. Where a key has no digest, its task goes by the prompt alone."""
    keys, digests = key_digests(catalog, refs), {}
    for ref in refs:
        with suppress(Exception):
            entry = catalog.resolve(ref)
            task = entry.adapter.complete(entry.task)
            digests[ref] = digest(keys.get(ref), task.brief, task.prompt, task.system_prompt)
    return digests
