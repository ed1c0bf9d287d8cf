"""verl's real dataset, agent-loop worker, queue and advantages, with a scripted server in place of a GPU."""

import asyncio
import json
import runpy
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy
import pyarrow.parquet
import pytest
import ray
import torch
import transfer_queue
import verl
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from transformers import AutoTokenizer, LlamaConfig
from verl.experimental.reward_loop.reward_manager import NaiveRewardManager
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage
from verl.trainer.ppo.reward import get_custom_reward_fn
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ, PPOTrainerSync
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.replica import TokenOutput

from taskbay import Bay
from taskbay.integrations.verl import loop_overrides, reward_overrides, write_dataset
from taskbay.model import InputError
from tests.support.runs import FERRIES, GOLD, RECIPES
from tests.support.servers import http_server
from tests.trainers import tasks
from tests.trainers.tasks import FAIL_SQL, SOLVE_SQL, Scripts, call, write

SUBMIT = call("submit")
ROLLOUT = "actor_rollout_ref.rollout"
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module", autouse=True)
def queue():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "Ray calls outside addresses: run these tests with .ci/trainers"
    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
    transfer_queue.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": 1}}}))
    yield
    transfer_queue.close()
    ray.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder with a real tokenizer, and no weights."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained(tasks.TOKENIZER)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return folder


def common_overrides(model):
    lengths = ["data.max_prompt_length=4000", "data.max_response_length=600"]
    return [f"actor_rollout_ref.model.path={model}", f"{ROLLOUT}.name=vllm", *lengths]


class Server:
    def __init__(self, scripts):
        self.scripts, self.tokenizer = scripts, None

    async def generate(self, prompt_ids, **request):
        ids = self.tokenizer.encode(self.scripts.reply(self.tokenizer.decode(prompt_ids)))
        return TokenOutput(token_ids=ids, log_probs=[-0.5] * len(ids))


def sampler_of(settings):
    """As verl's trainer builds it. The rest of that class needs a GPU."""
    trainer = object.__new__(PPOTrainerSync)
    trainer.config, trainer.trainer_mode = settings, settings.trainer.v1.trainer_mode
    return trainer._build_replay_buffer()


class Step:
    """One step's samples, from the parquet file to the batch that verl would train on."""

    def __init__(self, settings, scripts):
        self.settings, self.server = settings, Server(scripts)
        count = asyncio.run(self._generate())
        self.batch, self.metrics = sampler_of(settings).sample(
            global_steps=7, partition_id="train", batch_size=count
        )
        keys = sorted(self.batch.keys)
        self.data = transfer_queue.kv_batch_get(keys, "train")
        self.groups = [key.split("_")[0] for key in keys]
        self.rewards = {}
        for group, scores in zip(self.groups, self.data["rm_scores"].unbind(), strict=True):
            self.rewards[group] = sorted([*self.rewards.get(group, []), scores.sum().item()])
        assert sorted(transfer_queue.kv_list()["train"]) == keys
        transfer_queue.kv_clear(keys, "train")

    async def _generate(self):
        worker = AgentLoopWorkerTQ.__ray_actor_class__(self.settings, self.server)
        self.server.tokenizer = self.tokenizer = worker.tokenizer
        manager = NaiveRewardManager(self.settings, worker.tokenizer, get_custom_reward_fn(self.settings))
        actor = SimpleNamespace(compute_score=SimpleNamespace(remote=manager.run_single))
        worker.reward_loop_worker_handles = [actor]
        rows = RLHFDataset(self.settings.data.train_files, worker.tokenizer, self.settings.data)
        for number in range(len(rows)):  # One group at a time, so that each gets its own scripts.
            columns = collate_fn([rows[number]])
            uid = columns["reward_model"][0]["ground_truth"]
            batch = tensordict_utils.get_tensordict({**columns, "uid": numpy.array([uid], dtype=object)})
            tensordict_utils.assign_non_tensor_data(batch, "global_steps", 7)
            tag = {"is_prompt": True, "status": "pending", "global_steps": 7}
            await transfer_queue.async_kv_put(uid, "train", tag=tag)
            await worker.generate_sequences(batch)
            await asyncio.gather(*worker.background_tasks)
        return len(rows)


@pytest.fixture
def configure(gym, config, model, tmp_path):
    def configure(refs, size, *overrides, loop=None, single_turn=False):
        write_dataset(gym, tmp_path / "train.parquet", tasks=refs, single_turn=single_turn)
        if single_turn:
            ours = reward_overrides(config=config, options={"controls": False})
        else:
            ours = loop_overrides(tmp_path / "loop.yaml", **loop or {"config": config})
        data = [f"data.train_files={tmp_path / 'train.parquet'}", f"+data.cache_dir={tmp_path / 'cache'}"]
        with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
            given = [*common_overrides(model), *data, f"{ROLLOUT}.n={size}", "trainer.experiment_name=first"]
            return compose("ppo_trainer", [*given, *ours, *overrides])

    return configure


@pytest.fixture
def play(configure):
    def play(groups, *overrides, **settings):
        scripts = Scripts(*(script for group in groups.values() for script in group))
        return Step(
            configure(list(groups), len(next(iter(groups.values()))), *overrides, **settings), scripts
        )

    return play


def test_sql_and_sandbox_tasks_give_1_0_and_masked(play, gym, tmp_path):
    step = play(
        {
            tasks.SQL: [SOLVE_SQL, FAIL_SQL, ["I would rather not."]],
            tasks.BROKEN_SQL: [FAIL_SQL] * 3,
            tasks.QUIZ: [["42"], [call("submit", answer="42")], ["41"]],
            tasks.SANDBOX: [[write(42), SUBMIT], [write(41), SUBMIT], [write("boom"), SUBMIT]],
            tasks.NO_IMAGE: [],
        }
    )
    assert step.rewards == {tasks.SQL: [0, 0, 1], tasks.QUIZ: [0, 1, 1], tasks.SANDBOX: [0, 1]}
    assert step.metrics["taskbay/unscored"] == pytest.approx(7 / 15)
    results = gym.call(Bay.run_results, "first")
    assert [result.step for result in results] == [7] * 15
    assert sum(result.reward is None for result in results) == 7

    scores, mask = (step.data[name].to_padded_tensor(0) for name in ("rm_scores", "response_mask"))
    advantages, _ = compute_grpo_outcome_advantage(scores, mask, step.groups, norm_adv_by_std_in_grpo=False)
    assert sorted(advantages[[group == tasks.SANDBOX for group in step.groups], 0].tolist()) == [-0.5, 0.5]


def test_the_mask_has_the_models_tokens_and_no_others(play):
    step = play({tasks.SQL: [SOLVE_SQL]})
    ids, mask, logprobs = (step.data[name][0] for name in ("responses", "response_mask", "rollout_log_probs"))
    written = [token for reply in SOLVE_SQL for token in step.tokenizer.encode(reply + "<|im_end|>")]
    assert ids[mask == 1].tolist() == written
    assert "6789" in step.tokenizer.decode(ids[mask == 0])
    assert torch.equal(logprobs, -0.5 * mask)
    assert (step.data["rm_scores"][0] * mask).sum() == 1


def test_a_tasks_own_tool_keeps_its_schema_and_its_arguments_types(play):
    use = "<tool_call>\n<function=reset>\n<parameter=self>\n3\n</parameter>\n</function>\n</tool_call>"
    prompts = play(
        {tasks.OWN_TOOLS: [[use]]}, f"{ROLLOUT}.multi_turn.format=qwen3_coder"
    ).server.scripts.prompts
    assert json.dumps(tasks.RESET_SCHEMA) in prompts[0]
    assert 'desk.reset {"self": 3}' in prompts[-1]


def test_one_replys_calls_run_in_order_and_a_reply_that_is_cut_off_earns_0(play):
    slow = call("bash", command="sleep 0.3; echo 42 > answer.txt")
    groups = {tasks.QUIZ: [["42" + " \n" * 700], ["42"]], tasks.SANDBOX: [[f"{slow}\n{SUBMIT}"], [write(42)]]}
    assert play(groups).rewards == {tasks.QUIZ: [0, 1], tasks.SANDBOX: [0, 1]}


@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_a_groups_only_scored_sample_is_left_out(play, mode):
    groups = {tasks.SQL: [SOLVE_SQL, FAIL_SQL], tasks.QUIZ: [["42"], ["boom"]]}
    step = play(groups, f"trainer.v1.trainer_mode={mode}")
    assert (step.rewards, step.metrics["taskbay/unscored"]) == ({tasks.SQL: [0, 1]}, 0.25)


def test_the_loop_reaches_a_server(play, config, monkeypatch):
    with http_server("--config", config) as server:
        monkeypatch.setenv("TASKBAY_TOKEN", server.token)
        loop = {"url": server.url, "limits": {"auto_submit": True}}
        step = play({tasks.SANDBOX: [[write(42)], [write(41)]]}, loop=loop)
    assert step.rewards == {tasks.SANDBOX: [0, 1]}


def test_the_sampler_masks_what_compute_score_could_not_score(play):
    step = play(
        {tasks.QUIZ: [[f"<answer>{answer}</answer>"] for answer in (42, 41, "boom")]}, single_turn=True
    )
    assert step.rewards == {tasks.QUIZ: [0, 1]}
    assert step.metrics["taskbay/unscored"] == pytest.approx(1 / 3)


def test_verls_group_filter_is_not_lost_in_silence(configure):
    filtering = "++algorithm.filter_groups.enable=true"
    with pytest.raises(InputError, match="filter_groups_metric"):
        sampler_of(configure([tasks.QUIZ], 2, filtering))
    passed = ("filter_groups_metric=score", "train_batch_size=2", "gen_batch_size=1")
    settings = configure(
        [tasks.QUIZ], 2, filtering, *(f"+trainer.v1.sampler.sampler_kwargs.{each}" for each in passed)
    )
    assert sampler_of(settings).filter_groups_metric == "score"


def test_the_test_splits_episodes_are_a_run_of_their_own(configure, gym, tmp_path):
    settings = configure([tasks.QUIZ], 1)
    write_dataset(gym, tmp_path / "train.parquet", tasks=[tasks.QUIZ], split="test", test_share=0.999)
    Step(settings, Scripts(["42"]))
    assert [result.reward for result in gym.call(Bay.run_results, "first-eval")] == [1]


def test_an_empty_dataset_is_refused(gym, tmp_path):
    with pytest.raises(InputError, match="no task"):
        write_dataset(gym, tmp_path / "train.parquet", limit=0)


@pytest.fixture
def play_recipe(model, tmp_path, monkeypatch, capfd):
    """verl's own command prints the recipe's settings, and a step is played with them."""

    def play_recipe(name, script):
        monkeypatch.chdir(tmp_path)
        given = [*common_overrides(model), f"{ROLLOUT}.n=1", f"+data.cache_dir={tmp_path / 'cache'}"]
        monkeypatch.setattr(sys, "argv", ["", str(FERRIES), *given, "--cfg", "job"])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(RECIPES / name)
        step = Step(OmegaConf.create(capfd.readouterr().out), Scripts(*[script] * 20))
        assert GOLD not in str(pyarrow.parquet.read_table("train.parquet").to_pylist())
        return step.rewards

    return play_recipe


def test_verl_grpo(play_recipe):
    rewards = play_recipe("verl_grpo.py", SOLVE_SQL)
    assert rewards.pop("sql/0") == [1]
    assert set(map(tuple, rewards.values())) == {(0,)}


def test_verl_rewards(play_recipe):
    rewards = play_recipe("verl_rewards.py", [f"<answer>{GOLD}</answer>"])
    assert rewards.pop("sql/0") == [1]
    assert set(map(tuple, rewards.values())) == {(0,)}
