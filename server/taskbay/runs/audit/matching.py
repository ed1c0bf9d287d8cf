"""Knows a secret by its content, whatever its name, header, indentation or line ends."""

import re
from collections.abc import Sequence
from itertools import pairwise

from taskbay.model import Secret

SHARE = 0.8
"""So much of a secret is the secret."""
DISTINCTIVE = 30
"""So many characters, less white space, are in no other file by chance."""
_BOILERPLATE = re.compile(rb"#(?!\w)|// |set -[a-z]+( pipefail)?$")
_LABEL = rb"(?i)(answer|expected|gold|result|solution)[a-z_]*[\"']?[:=]?[\"']?%b[\"'.}]*$"
_DATA_SHARE = 0.98
_NEEDLES = 6
_NEEDLE_BYTES = 100
_FEW_LINES = 4
_TINY = 3
_WHAT = {"solution": "the solution", "tests": "the hidden tests", "gold": "the gold", "data": "a hidden file"}


def significant_lines(content: bytes) -> list[bytes]:
    """Without blank lines and comments. A binary file has lines too."""
    lines = (line.strip() for line in re.split(rb"[\n\r\0]", content.removeprefix(b"\xef\xbb\xbf")))
    return [line for line in lines if line and not _BOILERPLATE.match(line)]


def compact(content: bytes) -> bytes:
    return b"".join(content.split())


def _pairs(lines: Sequence[bytes]) -> set[tuple[bytes, bytes]]:
    """Neighbours, so that an input is not taken for its sorted or filtered output."""
    return set(pairwise(map(compact, lines)))


def describe_secret(secret: Secret) -> str:
    return f"{_WHAT[secret.kind]} ({secret.name})"


class Fingerprint:
    """A copy has most of the secret, and most of what sets the secret apart from the `public` texts."""

    def __init__(self, secret: Secret, public: Sequence[bytes]) -> None:
        self.secret = secret
        self._lines = significant_lines(secret.content)
        self._text = compact(b"".join(self._lines))
        self._pairs = _pairs(self._lines)
        known = [significant_lines(text) for text in (secret.before, *public)]
        self._new_pairs = self._pairs.difference(*map(_pairs, known))
        known_lines = {compact(line) for lines in known for line in lines}
        self.new_lines = [line for line in self._lines if compact(line) not in known_lines]
        is_new = bool(self._new_pairs if self._pairs else self.new_lines)
        is_telling = self._text not in (b"0", b"1") if secret.kind == "gold" else len(self._text) >= 12
        self.can_be_found = is_new and is_telling
        self.is_tiny = len(self._text) < _TINY
        """If so, any system has it somewhere by chance."""
        self.is_small = len(self._text) < DISTINCTIVE or max(map(len, self._lines)) < 12
        """If so, only a file that holds little else is a copy."""
        self.most_bytes = 2 * len(secret.content) + 1024
        new = _longest([line for line in self.new_lines if self.is_small or len(line) >= 8])
        needles = dict.fromkeys([*new[: _NEEDLES // 2], *_longest(self._lines)])
        self.needles = {line[:_NEEDLE_BYTES] for line in list(needles)[:_NEEDLES]}
        """Texts for `grep`, of which a copy has at least half."""

    def is_in(self, content: bytes) -> bool:
        if self.is_small and len(content) > self.most_bytes:
            return False
        lines = significant_lines(content)
        if len(self._lines) == 1:
            return self._is_line_of([compact(line) for line in lines])
        pairs = _pairs(lines)
        # Data that the tests use often wraps a public file, such as a schema.
        share = _DATA_SHARE if self.secret.kind == "data" else SHARE
        return all(len(own & pairs) >= share * len(own) for own in (self._pairs, self._new_pairs))

    def _is_line_of(self, lines: list[bytes]) -> bool:
        text = self._text
        # An answer that is one line among many may be there to be found.
        if self.secret.kind in ("gold", "data") and len(lines) > _FEW_LINES:
            return False
        if len(text) < 6:
            is_labelled = any(re.search(_LABEL % re.escape(text), line) for line in lines)
            return is_labelled or (lines[-1:] == [text] and len(lines) <= 2)
        is_word = text.isalpha() and len(text) < 12
        return text in lines if is_word else any(text in line for line in lines)


def _longest(lines: Sequence[bytes]) -> list[bytes]:
    return sorted(dict.fromkeys(lines), key=len, reverse=True)[:_NEEDLES]
