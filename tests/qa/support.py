import json

from taskbay import Bay

GSM8K = {"question": "Ann has 9 eggs worth $2 each. What are they worth?", "answer": "SECRET 9*2=18\n#### 18"}
MATH = {
    "problem": "Halve 1.",
    "level": "Level 1",
    "type": "Algebra",
    "solution": r"SECRET \boxed{\frac{1}{2}}",
}
CHOICE = {"question": "Which is a fish?", "choices": ["a cat", "a cod", "a cow", "a crow"], "answer": 1}
MBPP = {
    "task_id": 11,
    "text": "Write a function that doubles a number.",
    "code": "def double(n):  # SECRET\r\n\treturn 2 * n",
    "test_setup_code": "",
    "test_list": ["assert double(1) == 2", "assert double(70707) == 141414"],
}
HUMANEVAL = {
    "task_id": "HumanEval/0",
    "prompt": 'def half(n):\n    return n / 2\n\n\ndef quarter(n):\n    """A quarter of n."""\n',
    "canonical_solution": "    return half(half(n))  # SECRET\n",
    "test": "def check(candidate):\n    assert abs(candidate(70707) - half(half(70707))) < 1e-6\n",
    "entry_point": "quarter",
}
VERL = {
    "data_source": "openai/gsm8k",
    "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "9 * 2? Use ####."}],
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "18"},
    "extra_info": {"answer": "SECRET", "index": 0},
}


def write_rows(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


async def rewards(source, answers, sandbox="local", **options):
    """Each answer's reward on the first task."""
    async with Bay.open(source, sandbox=sandbox, options=options) as bay:
        ref = (await bay.all_tasks())[0].ref
        return {answer: (await bay.grade(ref, answer)).reward for answer in answers}


async def expect(source, right=(), wrong=(), **settings):
    expected = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    assert await rewards(source, expected, **settings) == expected
