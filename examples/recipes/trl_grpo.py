"""GRPO with TRL on a source's tasks. The flags are those of TRL's `GRPOConfig`.

python trl_grpo.py SOURCE MODEL --output_dir runs/first
"""

import sys

from trl import GRPOConfig, TrlParser

from taskbay.integrations.trl import GymTrainer, dataset
from taskbay.training import Gym

source, model, *flags = sys.argv[1:]
(settings,) = TrlParser(GRPOConfig).parse_args_and_config(flags)

gym = Gym(source)
GymTrainer(model, gym=gym, train_dataset=dataset(gym), args=settings).train()
