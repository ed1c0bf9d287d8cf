"""The former path of `taskbay.training.rewards`."""

from taskbay.training.rewards import compute_score, group_advantages

__all__ = ["compute_score", "group_advantages"]
