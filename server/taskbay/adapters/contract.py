"""The released path of the adapter contract, which plays whole episodes and so lies above `Bay`."""

from taskbay.testing.adapters import AdapterContract

__all__ = ["AdapterContract"]
