"""The former path of `taskbay.training`."""

from taskbay.training import Gym, TextEnv, compute_score, group_advantages

__all__ = ["Gym", "TextEnv", "compute_score", "group_advantages"]
