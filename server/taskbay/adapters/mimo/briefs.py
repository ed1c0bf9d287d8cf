"""What a brief's wording tells: a title and a language."""

import re
from collections import Counter

from taskbay.adapters.rows import as_title

_GREETING = re.compile(r"(hi|hello|hey|dear)\b.{0,24}$|(summary|description|problem|issue|task):?$", re.I)
# A full stop after an initial or a short capitalised word ("U.S.", "Inc.") does not end a sentence.
_SENTENCE_END = re.compile(r"(?<!\b\w)(?<!\b[A-Z]\w)(?<!\b[A-Z]\w\w)\.(?=\s|$)|[!?](?=\s|$)|[。！？]")
_SCRIPTS = {
    "Japanese": "[\u3040-\u30ff]",
    "Chinese": "[\u4e00-\u9fff]",
    "Korean": "[\uac00-\ud7af]",
    "Arabic": "[\u0600-\u06ff]",
    "Russian": "[\u0400-\u04ff]",
    "Hindi": "[\u0900-\u097f]",
    "Thai": "[\u0e00-\u0e7f]",
}
_COMMON_WORDS = {
    "English": "the and with for that this should is of to it when",
    "Spanish": "el los las una con y para del que por",
    "Portuguese": "uma um com para não os do da que em",
    "French": "le les une un avec pour et des du est",
    "German": "der die das und mit für eine einen ist ich",
    "Italian": "il una un con per che di della gli e",
    "Dutch": "een het van voor met en ik de",
    "Turkish": "bir ve için ile bu olsun olan",
    "Indonesian": "dan yang untuk dengan saya buat",
    "Vietnamese": "và của cho một với các trang",
}
LANGUAGE_CODES = {"en": "English", "zh": "Chinese"}


def title(brief: str) -> str:
    """The first sentence that says something."""
    lines = [line.strip("#*=- \t") for line in brief.splitlines()]
    line = next((line for line in lines if line and not _GREETING.match(line)), brief.strip())
    end = _SENTENCE_END.search(line, 12)
    return as_title(line[: end.end() if end else None])


def language(brief: str) -> str:
    """A guess from the script, then from the commonest words. It is only a facet, and has to be quick."""
    sample = brief[:600]
    if not sample.isascii():
        for name, letters in _SCRIPTS.items():
            if len(re.findall(letters, sample)) > len(sample) / 10:
                return name
    counts = Counter(sample.lower().split())
    votes = {name: sum(counts[word] for word in words.split()) for name, words in _COMMON_WORDS.items()}
    return max(votes, key=votes.__getitem__)
