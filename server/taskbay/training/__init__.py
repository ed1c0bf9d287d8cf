"""Rewards and environments for trainers, as plain blocking calls."""

from taskbay.training.gym import Gym, TextEnv
from taskbay.training.rewards import compute_score, group_advantages

__all__ = ["Gym", "TextEnv", "compute_score", "group_advantages"]
