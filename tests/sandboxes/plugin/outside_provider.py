"""Providers from another package. Neither has its entry point's name."""

from taskbay.sandboxes.base import Provider
from taskbay.sandboxes.local import LocalProvider


class Outside(LocalProvider):
    pass


class Nameless(Provider):
    isolates = True
    features = ("limits",)
    rank = 1000

    async def has_image(self, image):
        return True

    async def reap(self, is_wanted):
        return 0

    start = attach = None
