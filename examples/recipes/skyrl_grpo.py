"""GRPO with SkyRL on a source's tasks, with their tools. It writes train.jsonl to the current folder.

python skyrl_grpo.py SOURCE trainer.policy.model.path=MODEL generator.max_turns=20 ...
"""

import sys

from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.entrypoints.main_base import BasePPOExp, validate_cfg
from skyrl.train.utils import initialize_ray

from taskbay.integrations.skyrl import GymGenerator, write_dataset
from taskbay.training import Gym


class Experiment(BasePPOExp):
    def get_generator(self, cfg, *others):
        return GymGenerator(super().get_generator(cfg, *others), gym, limits={"run": cfg.trainer.run_name})


if __name__ == "__main__":  # SkyRL's workers import this file.
    source, *overrides = sys.argv[1:]
    gym = Gym(source)
    write_dataset(gym, "train.jsonl")
    data = ["data.train_data=[train.jsonl]", "trainer.eval_interval=0"]
    cfg = SkyRLTrainConfig.from_cli_overrides([*data, *overrides])
    validate_cfg(cfg)
    initialize_ray(cfg)
    Experiment(cfg).run()
