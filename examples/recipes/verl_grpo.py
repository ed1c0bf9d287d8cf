"""GRPO with verl on a source's tasks, with their tools. It writes three files to the current folder.

python verl_grpo.py SOURCE actor_rollout_ref.model.path=MODEL actor_rollout_ref.rollout.name=vllm ...
"""

import subprocess
import sys

from taskbay.integrations.verl import loop_overrides, write_dataset
from taskbay.training import Gym

source, *overrides = sys.argv[1:]
write_dataset(Gym(source), "train.parquet", split="train")
write_dataset(Gym(source), "test.parquet", split="test")
ours = loop_overrides("loop.yaml", source=source)

verl = [sys.executable, "-m", "verl.trainer.main_ppo", "algorithm.adv_estimator=grpo"]
data = ["data.train_files=train.parquet", "data.val_files=test.parquet", "actor_rollout_ref.rollout.n=8"]
sys.exit(subprocess.call([*verl, *data, *ours, *overrides]))
