"""The one client for model endpoints, and the gateway in front of them.

Whichever API an endpoint speaks, requests and replies have the form of Chat Completions JSON.
"""

import re
from typing import Any, Literal

Api = Literal["chat", "responses", "messages"]
Json = dict[str, Any]
"""A JSON object from a peer. Nothing in it is sure to have the type that it should."""

VALID_KEY = re.compile(r"[!-~]+")
OPENAI_URL = "https://api.openai.com/v1"
ANTHROPIC_URL = "https://api.anthropic.com"
# How chat templates open a model's reasoning, and how they close it.
REASONING_MARKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
REASONING_MARK = re.compile(
    "|".join(map(re.escape, [*REASONING_MARKS, *REASONING_MARKS.values()])), re.IGNORECASE | re.ASCII
)
