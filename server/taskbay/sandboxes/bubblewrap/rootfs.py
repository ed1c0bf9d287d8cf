"""Fits a stored image to bubblewrap, which has one user and may have no overlay."""

import os
from pathlib import Path

from taskbay.sandboxes.images.owners import run_module
from taskbay.sandboxes.images.store import ImageStore, StoredImage

# The kernel takes one page of mount options, and bubblewrap adds to each path.
MAX_OVERLAY_CHARACTERS = 2500


def can_stack(image: StoredImage) -> bool:
    return sum(len(os.fsencode(layer)) for layer in image.layers) <= MAX_OVERLAY_CHARACTERS


async def for_one_user(store: ImageStore, image: StoredImage, *, whole: bool) -> StoredImage:
    """Adds a layer in which every file is ours. With `whole`, it needs none of those below."""
    form = "whole" if whole else "layer"

    async def make(layer: Path) -> None:
        await run_module("one_user", form, layer, *reversed(image.layers), what="Preparing the image")

    return await store.with_layer(image, f"one user, {form}", make)
