"""For `vf-eval taskbay-verifiers`: verifiers finds its plugins only in top-level modules."""

from taskbay.integrations.verifiers import GymEnv, GymHarness, GymTaskset

__all__ = ["GymEnv", "GymHarness", "GymTaskset"]
