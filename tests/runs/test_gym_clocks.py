"""Apart from the other tests of gyms, since `skip_minutes` would stall a server that outlives its test."""

import pytest

from taskbay import Bay
from taskbay.model import InputError
from taskbay.training import Gym
from tests.support.gyms import gym_server, started
from tests.support.toy import write_toy


@pytest.fixture
def served(tmp_path):
    with gym_server(write_toy(tmp_path), idle_minutes=10) as server:
        yield server


def test_paused_clocks_stand_still_but_not_for_ever(served, skip_minutes):
    gym = Gym.connect(served.url, served.token)

    def running(*envs):
        gym.tasks()  # The server's timers have fired by the end of it.
        return [gym.call(Bay.view_episode, env.episode).status == "running" for env in envs]

    timed, idle = started(gym, "t0", timeout_minutes=10), started(gym, "t0")
    stranger = started(Gym.connect(served.url, served.token), "t0", timeout_minutes=10)
    skip_minutes(6)
    with gym.paused():
        late = started(gym, "t0", timeout_minutes=10)
        skip_minutes(30)
    assert running(timed, idle, late, stranger) == [True, True, True, False]
    skip_minutes(5)
    assert running(timed, idle, late) == [False, True, True]
    assert (timed.finish("42"), late.finish("42")) == (0, 1)
    idle.pause(20)
    skip_minutes(25)
    assert running(idle) == [True]
    skip_minutes(6)
    assert (running(idle), idle.finish("42")) == ([False], None)
    with pytest.raises(InputError, match="minutes"):
        gym.pause(10**6)
