"""Unpacks the layers of an image that the store lacks."""

import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from taskbay.model import InfraError
from taskbay.sandboxes.base import Progress
from taskbay.sandboxes.files import digest
from taskbay.sandboxes.images.cache import Cache
from taskbay.sandboxes.images.image import PackedImage, PackedLayer, StoredImage
from taskbay.sandboxes.images.owners import run_module
from taskbay.sandboxes.images.room import with_evictions

PROGRESS_SECONDS = 1


@dataclass(frozen=True)
class _Places:
    shared: Path
    """Where a layer is for all images."""
    on_base: Path
    """Where it is if what it unpacks to depends on the layers below."""

    def stored(self) -> Path | None:
        return next((place for place in (self.shared, self.on_base) if place.exists()), None)


class Unpacking:
    """One fetch. `note` says what it is doing, and begins its progress and its errors."""

    def __init__(self, cache: Cache, name: str, note: str, progress: Progress) -> None:
        self._cache = cache
        self._name = name
        self._note = note
        self._progress = progress
        self._done = self._total = 0
        self._told_at = -math.inf

    async def store(self, packed: PackedImage) -> StoredImage:
        cache, keys = self._cache, [layer.key for layer in packed.layers]
        layers = [
            (layer, _Places(cache.layer(layer.key), cache.layer(digest(keys[: position + 1]))))
            for position, layer in enumerate(packed.layers)
        ]
        if not layers:
            raise InfraError(f"{self._note} failed: it has no files")
        own = [place for _, places in layers for place in (places.shared, places.on_base)]
        self._done, self._total = 0, sum(layer.size for layer, places in layers if not places.stored())
        stack: list[Path] = []
        async with cache.draft(own) as draft:
            for layer, places in layers:
                async with cache.turn(f"layer {layer.key}"):
                    attempt = partial(self._unpack, layer, places, stack)
                    folder = places.stored() or await with_evictions(
                        cache, attempt, needed=layer.size, own=own
                    )
                # An overlay takes no folder twice, and the upper of the two hides all of the lower.
                stack = [*(lower for lower in stack if lower != folder), folder]
            image = packed.settings.model_copy(update={"layers": tuple(stack)})
            cache.add_image(image, draft, self._name)
        return image

    async def _unpack(self, layer: PackedLayer, places: _Places, lower: list[Path], spare: int) -> Path:
        async with self._cache.new_layer() as made:
            arguments = (made, spare, *reversed(lower))
            output = await run_module("unpack", *arguments, feed=self._counted(layer), what=self._note)
            found, uses_lower = output.split()[-2:]
            if ":" in layer.key and found != layer.key:
                raise InfraError(f"{self._note} failed: the layer {layer.key} has the digest {found}")
            place = places.on_base if uses_lower == "True" else places.shared
            await self._cache.add_layer(made, place)
        return place

    async def _counted(self, layer: PackedLayer) -> AsyncGenerator[bytes, None]:
        async with aclosing(layer.read()) as chunks:
            async for chunk in chunks:
                self._done = min(self._done + len(chunk), self._total)
                if time.monotonic() - self._told_at >= PROGRESS_SECONDS:
                    self._told_at = time.monotonic()
                    self._progress(f"{self._note}: {self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB")
                yield chunk
