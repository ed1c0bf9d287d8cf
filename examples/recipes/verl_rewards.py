"""Single-turn GRPO with verl, graded by `compute_score`. It writes two files to the current folder.

python verl_rewards.py SOURCE actor_rollout_ref.model.path=MODEL actor_rollout_ref.rollout.name=vllm ...
"""

import subprocess
import sys

from taskbay.integrations.verl import reward_overrides, write_dataset
from taskbay.training import Gym

source, *overrides = sys.argv[1:]
write_dataset(Gym(source), "train.parquet", single_turn=True, split="train")
write_dataset(Gym(source), "test.parquet", single_turn=True, split="test")
ours = reward_overrides(source=source)

verl = [sys.executable, "-m", "verl.trainer.main_ppo", "algorithm.adv_estimator=grpo"]
data = ["data.train_files=train.parquet", "data.val_files=test.parquet", "actor_rollout_ref.rollout.n=8"]
sys.exit(subprocess.call([*verl, *data, *ours, *overrides]))
