"""GRPO on one processor: SmolLM2-135M learns to answer one-table questions by calling `submit` with SQL.

python train.py FOLDER [STEPS]

It needs trl, peft and matplotlib. FOLDER gets the tasks, and the run's curve as grpo.svg.
"""

import json
import random
import sys
from pathlib import Path

from matplotlib import pyplot
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import GRPOConfig

from taskbay.integrations.trl import GymTrainer, dataset
from taskbay.training import Gym

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TABLES = {
    "pets": ("name", "age"),
    "cars": ("model", "speed"),
    "films": ("title", "length"),
    "rivers": ("name", "depth"),
    "players": ("team", "score"),
    "boxes": ("color", "weight"),
    "towers": ("city", "height"),
    "jobs": ("title", "salary"),
}
HELD_OUT = ("towers", "jobs")
QUESTIONS = {
    "How many {table} are there?": "SELECT COUNT(*) FROM {table}",
    "What is the highest {number}?": "SELECT MAX({number}) FROM {table}",
    "What is the lowest {number}?": "SELECT MIN({number}) FROM {table}",
    "What is the average {number}?": "SELECT AVG({number}) FROM {table}",
    "List each {text}.": "SELECT {text} FROM {table}",
}
# How to read the calls that chat_template.jinja writes.
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r'(?P<name>\w+)\((?=\w+=")',
            "close": '")',
            "repeats": True,
            "content": "kv-lines",
            "content_args": {"kv_sep": '="'},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def write_tasks(folder):
    """In BIRD's layout, with a database for each table."""
    rows, numbers = [], random.Random(0)
    for table, (text, number) in TABLES.items():
        values = ", ".join(f"('{table} {value}', {value})" for value in numbers.sample(range(10, 99), 7))
        dump = folder / "database" / table / f"{table}.sql"
        dump.parent.mkdir(parents=True, exist_ok=True)
        dump.write_text(f"CREATE TABLE {table} ({text}, {number}); INSERT INTO {table} VALUES {values};")
        words = {"table": table, "text": text, "number": number}
        for question, query in QUESTIONS.items():
            rows.append({"db_id": table, "question": question.format(**words), "SQL": query.format(**words)})
    (folder / "dev.json").write_text(json.dumps(rows, indent=1))
    return folder


def draw(rewards, before, after, path):
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "grpo", "font.size": 10})
    figure, axes = pyplot.subplots(figsize=(6.4, 3.2), layout="constrained")
    axes.plot(rewards, marker=".", label="training tasks, each step's samples")
    axes.plot([0, len(rewards)], [before, after], "s", label="held-out tasks, before and after")
    axes.set(xlabel="GRPO steps taken", ylabel="mean reward", ylim=(-0.03, 1.03))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(folder, steps="16"):
    folder = Path(folder)
    gym = Gym(write_tasks(folder / "tables"))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = Path(__file__).with_name("chat_template.jinja").read_text()
    tokenizer.response_template = RESPONSE_TEMPLATE
    settings = GRPOConfig(
        output_dir=str(folder),
        run_name="grpo",
        seed=0,
        max_steps=int(steps),
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=24,
        temperature=0.8,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GymTrainer(
        MODEL,
        gym=gym,
        args=settings,
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        train_dataset=dataset(gym, filters={"database": [name for name in TABLES if name not in HELD_OUT]}),
        eval_dataset=dataset(gym, filters={"database": HELD_OUT}),
    )
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    draw(rewards, before, after, folder / "grpo.svg")
    print(json.dumps({"rewards": rewards, "held_out_before": before, "held_out_after": after}))


if __name__ == "__main__":
    main(*sys.argv[1:])
