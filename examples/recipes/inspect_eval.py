"""A source's tasks as an Inspect task. Further arguments choose among them, as those of `gym.choose` do.

inspect eval inspect_eval.py -T source=SOURCE -T split=test --model MODEL
"""

from inspect_ai import task

from taskbay.integrations.inspect import gym_task
from taskbay.training import Gym


@task
def taskbay(source, **choice):
    return gym_task(Gym(source), **choice)
