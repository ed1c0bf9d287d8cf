"""TRL's real trainer, with a tiny random model whose replies are scripted."""

import json
import runpy
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig
from trl.chat_template_utils import qwen2_5_chat_template

from taskbay import Bay
from taskbay.integrations.trl import GymTrainer, dataset
from taskbay.model import InputError
from taskbay.training import Gym
from tests.support.runs import GOLD, RECIPES
from tests.support.runs import SQL as DEMO
from tests.support.servers import http_server
from tests.trainers import tasks
from tests.trainers.tasks import FAIL_SQL, SOLVE_SQL, Scripts, call, write

SUBMIT = call("submit")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder. Its tokenizer is a real one, trained again to a small vocabulary so that steps are quick."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained(tasks.TOKENIZER)
    tokenizer = tokenizer.train_new_from_iterator([qwen2_5_chat_template, *SOLVE_SQL], 800)
    tokenizer.chat_template = qwen2_5_chat_template
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def train(gym, model, tmp_path):
    """Takes one step of plain gradient descent. `groups` has each task's scripts."""

    def train(groups, gym=gym, scripts=None, reward_funcs=(), **settings):
        scripts = scripts or Scripts(*(script for group in groups.values() for script in group))
        defaults = {"max_steps": 1, "max_completion_length": 1000, "optim": "sgd", "learning_rate": 1}
        args = GRPOConfig(
            str(tmp_path / "first"),
            per_device_train_batch_size=sum(map(len, groups.values())),
            num_generations=len(next(iter(groups.values()))),
            shuffle_dataset=False,
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **defaults | settings,
        )
        rows = {row["task"]: row for row in dataset(gym)}
        data = Dataset.from_list([rows[task] for task in groups])
        trainer = GymTrainer(model, reward_funcs, gym=gym, args=args, train_dataset=data)
        trainer.model.generate = scripted(scripts, trainer.processing_class)
        if trainer.ref_model:  # Or the KL term would have no gradient at the first step.
            trainer.ref_model.lm_head.weight.data *= 50
        trainer.train()
        trainer.prompts, trainer.logged = scripts.prompts, trainer.state.log_history[0]
        return trainer

    return train


def scripted(scripts, tokenizer):
    def generate(input_ids, attention_mask, **settings):
        prompts = [
            tokenizer.decode(ids[mask.bool()]) for ids, mask in zip(input_ids, attention_mask, strict=True)
        ]
        replies = [scripts.reply(prompt) for prompt in prompts]
        encoded = tokenizer(replies, padding=True, padding_side="right", return_tensors="pt")
        return torch.cat([input_ids, encoded.input_ids], dim=1)

    return generate


def rewards(trainer):
    return [None if reward != reward else reward for reward in trainer._logs["rewards"]["taskbay"]]


def weights(model):
    return torch.cat([weight.flatten() for weight in model.parameters()])


def test_the_dataset_has_no_answers(gym):
    rows = dataset(gym, tasks=[tasks.SQL, tasks.QUIZ])
    assert rows.column_names == ["task", "prompt"]
    assert rows[1]["prompt"][-1] == {"role": "user", "content": "Six times seven?"}
    assert GOLD not in str(rows.to_list()) and "42" not in str(rows[1])
    with pytest.raises(InputError, match="no task"):
        dataset(gym, limit=0)


def test_a_batch_of_sql_and_sandbox_tasks_gives_1_0_and_masked(train, gym):
    trainer = train(
        {
            tasks.SQL: [SOLVE_SQL, FAIL_SQL, ["I would rather not."]],
            tasks.BROKEN_SQL: [FAIL_SQL] * 3,
            tasks.SANDBOX: [[write(42), SUBMIT], [write(41), SUBMIT], [write("boom"), SUBMIT]],
            tasks.QUIZ: [["42"], [call("submit", answer="42")], ["41"]],
            tasks.NO_IMAGE: [["Nothing works."]] * 3,
        }
    )
    assert rewards(trainer) == [1, 0, 0, None, None, None, 1, 0, None, 1, 1, 0, None, None, None]
    assert trainer.logged["reward"] == pytest.approx(4 / 8)
    assert trainer.logged["taskbay/unscored"] == pytest.approx(7 / 15)
    sql, sandbox = trainer.prompts[0], trainer.prompts[6]
    assert ('"name": "run_sql"' in sql, '"name": "bash"' in sql) == (True, False)
    assert ('"name": "run_sql"' in sandbox, '"name": "bash"' in sandbox) == (False, True)
    assert any("6789" in prompt for prompt in trainer.prompts)
    assert gym.call(Bay.list_episodes, status="running").episodes == []


def test_a_tasks_own_tool_keeps_its_name_and_schema(train):
    use = call("reset", self=3, name={"first-name": "Ada"})
    trainer = train({tasks.OWN_TOOLS: [[use], ["No."]]})
    assert json.dumps(tasks.RESET_SCHEMA) in trainer.prompts[0]
    assert 'desk.reset {"self": 3, "name": {"first-name": "Ada"}}' in trainer.prompts[-1]


def test_one_replys_calls_run_in_order_and_a_rollout_that_is_cut_off_earns_0(train):
    slow = call("bash", command="sleep 0.3; echo 42 > answer.txt")
    group = [[f"{slow}\n{SUBMIT}"], [write(42), SUBMIT]]
    assert rewards(train({tasks.SANDBOX: group}, max_tool_calling_iterations=1)) == [1, 0]


def test_only_an_episodes_own_calls_count_against_its_time(train):
    class Slow(Scripts):
        def reply(self, prompt):
            time.sleep(3.5 if len(self.prompts) < 2 else 0)
            return super().reply(prompt)

    group = [[write(42), SUBMIT], [call("bash", command="echo 42 > answer.txt; sleep 40"), SUBMIT]]
    assert rewards(train({tasks.TIMED: group}, scripts=Slow(*group))) == [1, 0]


def length(completion_ids, **others):
    return [len(ids) / 10 for ids in completion_ids]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.5, "entropy_coef": 0.1, "reward_funcs": length},
        {"loss_type": "grpo", "beta": 0.5, "reward_funcs": [length], "scale_rewards": "batch"},
    ],
    ids=["defaults", "kl, entropy and a second reward", "by sequence"],
)
def test_what_an_unscored_sample_wrote_moves_no_weight_and_no_mean(train, model, settings):
    scored = [["42"], ["It is forty-one, as far as I can tell."]]
    first, second, as_zero = (
        train({tasks.QUIZ: [*scored, [reply]]}, **settings)
        for reply in ("boom", "A big boom.", "A big bang.")
    )
    assert torch.equal(weights(first.model), weights(second.model))
    assert not torch.equal(weights(first.model), weights(LlamaForCausalLM.from_pretrained(model)))
    assert not torch.equal(weights(first.model), weights(as_zero.model))
    assert first.logged["reward"] == second.logged["reward"]
    assert first.logged["rewards/taskbay/mean"] == 0.5
    assert (first.logged["taskbay/unscored"], as_zero.logged["taskbay/unscored"]) == (pytest.approx(1 / 3), 0)


def test_the_step_is_the_one_that_the_scored_samples_would_take_alone(train):
    scored = [["42"], ["41, surely"]]
    alone = train({tasks.QUIZ: scored}, beta=0.5, max_grad_norm=0)
    mixed = train({tasks.QUIZ: [["boom"], *scored, ["Boom, boom."]]}, beta=0.5, max_grad_norm=0)
    torch.testing.assert_close(weights(mixed.model), weights(alone.model), rtol=0, atol=1e-6)


@pytest.mark.parametrize("group", [[["boom"], ["boom!"]], [["boom"], ["42"]]], ids=["none", "one"])
def test_a_group_with_under_two_scored_samples_moves_nothing(train, model, group):
    trainer = train({tasks.QUIZ: group})
    assert torch.equal(weights(trainer.model), weights(LlamaForCausalLM.from_pretrained(model)))


def test_episodes_have_the_runs_name_and_step_on_a_server_too(train, config):
    with http_server("--config", config) as server, Gym.connect(server.url, server.token) as gym:
        scripts = Scripts(["42"], ["41"], ["42"], ["42"], ["41"], ["41"])
        trainer = train({tasks.QUIZ: [[], []]}, gym, scripts, max_steps=2, per_device_eval_batch_size=2)
        assert trainer.evaluate(trainer.train_dataset)["eval_reward"] == 0
    with Gym(config=config) as local:
        found = {
            run: sorted((result.step, result.reward) for result in local.call(Bay.run_results, run))
            for run in ("first", "first-eval")
        }
    assert found == {"first": [(0, 0), (0, 1), (1, 1), (1, 1)], "first-eval": [(2, 0), (2, 0)]}


def test_an_error_in_generation_leaves_no_episode_open(train, gym):
    with pytest.raises(IndexError):
        train({tasks.SANDBOX: [[], []]}, scripts=Scripts(["Only one."]))
    assert [result.reward for result in gym.call(Bay.run_results, "first")] == [None, None]
    assert gym.call(Bay.list_episodes, status="running").episodes == []


def test_trl_grpo(model, tmp_path, monkeypatch):
    flags = "--use_cpu --bf16 false --max_steps 1 --max_completion_length 4 --save_strategy no"
    flags += f" --num_generations 2 --per_device_train_batch_size 2 --output_dir {tmp_path / 'recipe'}"
    monkeypatch.setattr(sys, "argv", ["", DEMO, model, *flags.split()])
    with runpy.run_path(RECIPES / "trl_grpo.py")["gym"] as gym:
        assert [result.reward for result in gym.call(Bay.run_results, "recipe")] == [0, 0]


def test_the_cpu_example_reads_its_own_calls_and_draws_its_curve(model, tmp_path, monkeypatch, capsys):
    """With the tiny model, and a reply that is right for one task of the ten that are held out."""
    main = runpy.run_path(RECIPES.parent / "grpo" / "train.py")["main"]
    monkeypatch.setitem(main.__globals__, "MODEL", model)
    scripts = SimpleNamespace(reply=lambda prompt: 'submit(answer="SELECT MAX(salary) FROM jobs")<|im_end|>')
    generate = scripted(scripts, AutoTokenizer.from_pretrained(model))
    monkeypatch.setattr(LlamaForCausalLM, "generate", staticmethod(generate))
    main(tmp_path / "example", steps=1)
    figures = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert figures == {
        "rewards": [0],
        "held_out_before": pytest.approx(0.1),
        "held_out_after": pytest.approx(0.1),
    }
    assert "mean reward" in (tmp_path / "example" / "grpo.svg").read_text()
