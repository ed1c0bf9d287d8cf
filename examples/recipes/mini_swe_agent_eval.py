"""mini-swe-agent on each of a source's tasks. It prints the mean reward and the count of Unscored samples.

python mini_swe_agent_eval.py SOURCE mini.yaml model.model_name=MODEL
"""

import sys

from minisweagent.config import get_config_from_spec
from minisweagent.models import get_model
from minisweagent.utils.serialize import recursive_merge

from taskbay.integrations.mini_swe_agent import GymAgent, GymEnvironment, dataset, summary
from taskbay.training import Gym

source, *specs = sys.argv[1:]
config = recursive_merge(*map(get_config_from_spec, specs))
model = get_model(config=config["model"])

gym = Gym(source)
env = GymEnvironment(gym=gym, **config["environment"])
print(summary(GymAgent(model, env, **config["agent"]).run(row["instance_id"]) for row in dataset(gym)))
