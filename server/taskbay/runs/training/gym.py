"""The former path of `taskbay.training.gym`."""

from taskbay.training.gym import Gym, Step, TextEnv

__all__ = ["Gym", "Step", "TextEnv"]
