"""Rewards and environments for trainers. Calls block, and most have an async form that starts with `a`."""

from taskbay.training.envs import TextEnv, ToolEnv
from taskbay.training.gym import Gym
from taskbay.training.rewards import compute_score, group_advantages

__all__ = ["Gym", "TextEnv", "ToolEnv", "compute_score", "group_advantages"]
