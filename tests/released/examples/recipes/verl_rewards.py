"""Writes a verl dataset that holds refs and no answers, then scores a response as verl will.

python verl_rewards.py SOURCE train.parquet
"""

import sys

import pyarrow
import pyarrow.parquet

from taskbay import Bay
from taskbay.runs.training import Gym, compute_score

source, destination = sys.argv[1:]
gym = Gym(source)
rows = [
    {
        "data_source": "taskbay",
        "prompt": [
            {"role": "system", "content": "Put your final answer between <answer> and </answer>."},
            {"role": "user", "content": gym.call(Bay.get_task, ref).prompt},
        ],
        "reward_model": {"style": "rule", "ground_truth": ref},
    }
    for ref in gym.tasks()
]
pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), destination)

ref = rows[0]["reward_model"]["ground_truth"]
print(compute_score("taskbay", "<answer>SELECT 1</answer>", ref, source=source))
