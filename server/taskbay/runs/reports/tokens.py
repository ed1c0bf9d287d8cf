"""Model calls joined into sequences to train on. The ids are the server's own, and never made from text."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from taskbay.llm.recording import ModelCall

NO_IDS = "model calls have no token ids, and are not trained on"
NO_LOGPROBS = "model calls lack a logprob for each token, so theirs are null"
_TAIL = 16


@dataclass
class TokenSequence:
    token_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    """1 for a token that the model generated at this place, and 0 for one that it was given."""
    logprobs: list[float | None] = field(default_factory=list)
    """0 for a token that it was given. None where that of a generated one is not known."""

    def is_prefix_of(self, prompt: list[int]) -> bool:
        ids, length = self.token_ids, len(self.token_ids)
        # The end first, as that is where most differ.
        return prompt[max(0, length - _TAIL) : length] == ids[-_TAIL:] and prompt[:length] == ids

    def extend(self, prompt: list[int], completion: list[int], logprobs: list[float | None]) -> None:
        given = prompt[len(self.token_ids) :]
        self.token_ids += given + completion
        self.loss_mask += [0] * len(given) + [1] * len(completion)
        self.logprobs += [0.0] * len(given) + logprobs


def token_sequences(calls: Iterable[ModelCall], gaps: Counter[str]) -> list[TokenSequence]:
    """A call extends the longest sequence that its prompt starts with, or begins a new one.

    So each generated token is trained on once, after the very tokens that the model saw. `gaps` counts what
    is missing.
    """
    sequences: list[TokenSequence] = []
    for call in calls:
        if call.reply is None:
            continue
        prompt, completion = call.prompt_token_ids(), call.facts.get("completion_token_ids")
        if not (prompt and completion):
            gaps[NO_IDS] += 1
            continue
        logprobs = call.facts.get("logprobs") or []
        if len(logprobs) != len(completion):
            gaps[NO_LOGPROBS] += 1
            logprobs = [None] * len(completion)
        prefixes = [sequence for sequence in reversed(sequences) if sequence.is_prefix_of(prompt)]
        if prefixes:
            sequence = max(prefixes, key=lambda prefix: len(prefix.token_ids))
        else:
            sequences.append(sequence := TokenSequence())
        sequence.extend(prompt, completion, logprobs)
    return sequences
