"""Through `skyrl_gym.make`. `Generator` stands for SkyRL's `SkyRLGymGenerator`, which needs torch."""

import asyncio
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import skyrl_gym

from taskbay.integrations.skyrl import GymEnv, GymGenerator, write_dataset
from taskbay.model import InputError
from tests.integrations.cases import policies
from tests.integrations.cases.policies import BROKEN_SQL, OWN_TOOLS, RECIPES, REWARDS, SANDBOX, SQL, recorded


def written(said):
    if isinstance(said, str):
        return said
    return f"<tool_call>\n{json.dumps({'name': said[0], 'arguments': said[1]})}\n</tool_call>"


class Generator:
    """A reply is one token. A row's `policy` is a name, or else the replies that fill the context."""

    def __init__(self, step_wise=False, zero_reward_on_non_stop=False):
        self.generator_cfg = SimpleNamespace(zero_reward_on_non_stop=zero_reward_on_non_stop)
        self.step_wise, self.chats = step_wise, []

    async def generate(self, batch):
        rows = zip(batch["prompts"], batch["env_classes"], batch["env_extras"], strict=True)
        played = await asyncio.gather(*(asyncio.to_thread(self.play, *row) for row in rows))
        rewards, stops = map(list, zip(*played, strict=True))
        is_last = None
        if self.step_wise:
            is_last = [turn == len(each) - 1 for each in rewards for turn in range(len(each))]
            rewards, stops = [[reward] for each in rewards for reward in each], ["stop"] * len(is_last)
        masks = [[1] * len(each) for each in rewards]
        return {"rewards": rewards, "loss_masks": masks, "stop_reasons": stops, "is_last_step": is_last}

    def play(self, prompt, env_class, extras):
        env = skyrl_gym.make(env_class, env_config={}, extras={**extras, "max_turns": 5})
        (chat, _), policy, rewards, done = env.init(prompt), extras.get("policy", "right"), [], False
        self.chats.append(chat)
        tools = [name for name in ("run_sql", "bash", "reset") if f'"name": "{name}"' in chat[0]["content"]]
        while not done and (isinstance(policy, str) or len(rewards) < len(policy)):
            turn = len(rewards)
            step = env.step(
                written(policies.reply(policy, tools, turn) if isinstance(policy, str) else policy[turn])
            )
            chat += step["observations"]
            rewards.append(float(step["reward"]))
            done = step["done"]
        env.close()
        return rewards, "stop" if done else "length"


def batch_of(rows):
    return {
        "prompts": [row.pop("prompt") for row in rows],
        "env_classes": [row.pop("env_class") for row in rows],
        "env_extras": rows,
        "trajectory_ids": [SimpleNamespace(instance_id=row["task"]) for row in rows],
        "batch_metadata": SimpleNamespace(global_step=7, training_phase="train"),
    }


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def generate(gym, samples, generator=None, **limits):
    write_dataset(gym, "train.jsonl")
    rows = {row["task"]: row for row in read("train.jsonl")}
    batch = batch_of([{**rows[task], "policy": policy} for task, policy in samples])
    return asyncio.run(GymGenerator(generator or Generator(), gym, limits=limits).generate(batch))


def rewards(output):
    rows = zip(output["rewards"], output["loss_masks"], strict=True)
    return [sum(reward) if any(mask) else None for reward, mask in rows]


@pytest.mark.parametrize("policy", REWARDS)
def test_rewards_are_the_gyms_and_unscored_is_masked(gym, policy):
    expected, generator = REWARDS[policy], Generator()
    output = generate(gym, [(task, policy) for task in expected], generator, run=policy)
    assert dict(zip(expected, rewards(output), strict=True)) == recorded(gym, policy) == expected
    share = list(expected.values()).count(None) / len(expected)
    assert output["rollout_metrics"] == pytest.approx(
        {"taskbay/avg_unscored": share, "taskbay/avg_reward": float(policy == "right")}
    )
    assert {each["notes"]["step"] for each in gym.call("list_episodes", run=policy)["episodes"]} == {7}
    if policy == "right":
        chat = "".join(message["content"] for chat in generator.chats for message in chat)
        assert f"<tool_response>\n{policies.RESET_RESULT}\n</tool_response>" in chat
        assert json.dumps(policies.NAME_SCHEMA) in chat
        policies.assert_no_answers(read("train.jsonl"))


@pytest.mark.parametrize("step_wise", [False, True])
def test_an_unscored_sample_moves_no_baseline(gym, step_wise):
    samples = [(OWN_TOOLS, "wrong"), (OWN_TOOLS, "right"), (OWN_TOOLS, "endless"), (SQL, "right")]
    output = generate(gym, samples, Generator(step_wise))
    lasts = output["is_last_step"] or [True] * 4
    assert [sum(each) for each, last in zip(output["rewards"], lasts, strict=True) if last] == [0.5, 1, 0, 1]
    masks = [token for mask in output["loss_masks"] for token in mask]
    assert masks == [0] * 3 + [1] * (3 + 5 + 2)


def test_a_full_context_gets_its_due(gym):
    samples = [(SANDBOX, [("bash", {"command": "echo 42 > answer.txt"})])]
    assert rewards(generate(gym, samples)) == [0]
    assert rewards(generate(gym, samples, auto_submit=True)) == [1]
    assert rewards(generate(gym, samples, Generator(zero_reward_on_non_stop=True), auto_submit=True)) == [0]


def test_calls_are_read_as_models_write_them(gym):
    wrong, right = (written(("submit", {"answer": answer})) for answer in ("SELECT 1", policies.GOLD))
    query = written(("run_sql", {"sql": "SELECT '</tool_call><tool_call>'"}))
    broken = ["<tool_call>{", "<tool_call>[1]", '<tool_call>{"arguments": {}}', "<tool_call>" + "[" * 10**5]
    replies = [
        [f"<think>{wrong}</think>{right}"],
        [f"<think>{wrong}", right],
        [query + right.removesuffix("</tool_call>")],
        [*broken, right],
    ]
    assert rewards(generate(gym, [(SQL, each) for each in replies])) == [1] * 4


def test_a_failing_generator_gives_no_reward(gym):
    with pytest.raises(TypeError):
        generate(gym, [(SANDBOX, [None])], run="down")
    assert recorded(gym, "down") == {SANDBOX: None}


def test_the_stock_generator_alone_is_refused():
    with pytest.raises(InputError, match="GymGenerator"):
        GymEnv({}, {"task": SQL, "max_turns": 1})


def test_the_recipe(config, monkeypatch):
    outputs = []

    class Experiment:
        def __init__(self, cfg):
            self.cfg = cfg

        def get_generator(self, cfg, tokenizer, inference_engine_client):
            return Generator()

        def run(self):
            assert "data.train_data=[train.jsonl]" in self.cfg.overrides
            generator = self.get_generator(self.cfg, None, None)
            outputs.append(asyncio.run(generator.generate(batch_of(read("train.jsonl")))))

    def parse(overrides):
        return SimpleNamespace(overrides=overrides, trainer=SimpleNamespace(run_name="recipe"))

    trainer = SimpleNamespace(BasePPOExp=Experiment, validate_cfg=id, initialize_ray=id)
    trainer.SkyRLTrainConfig = SimpleNamespace(from_cli_overrides=parse)
    for name in ("config", "entrypoints.main_base", "utils"):
        monkeypatch.setitem(sys.modules, f"skyrl.train.{name}", trainer)
    monkeypatch.setattr(sys, "argv", ["", str(config.with_name("ferries"))])
    runpy.run_path(RECIPES / "skyrl_grpo.py", run_name="__main__")
    assert dict(zip([SQL, BROKEN_SQL], rewards(*outputs), strict=True)) == {SQL: 1, BROKEN_SQL: None}
