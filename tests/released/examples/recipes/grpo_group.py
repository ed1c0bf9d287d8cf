"""Rolls out a group of episodes of one task, and gives each sample its advantage and its mask.

OPENAI_BASE_URL=http://localhost:8000/v1 OPENAI_API_KEY=none python grpo_group.py SOURCE MODEL
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import openai

from taskbay.runs.training import Gym, group_advantages

source, model = sys.argv[1:]
policy, gym = openai.OpenAI(), Gym(source)


def roll_out(env):
    try:
        while not env.done:
            reply = policy.chat.completions.create(model=model, messages=env.messages, temperature=1)
            env.step(reply.choices[0].message.content or "")
    except openai.BadRequestError:  # It filled its context: the policy's own failure.
        return env.give_up()
    except openai.OpenAIError:  # The server's failure, so the sample gets no reward.
        env.close()
    return env.reward


group = gym.group(gym.tasks()[0], 4, max_env_steps=5)
with ThreadPoolExecutor(len(group)) as pool:
    rewards = list(pool.map(roll_out, group))
for env, reward, advantage in zip(group, rewards, group_advantages(rewards), strict=True):
    sample = {"messages": env.messages, "reward": reward, "advantage": advantage, "mask": reward is not None}
    print(json.dumps(sample))
