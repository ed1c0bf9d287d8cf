"""What the text of the tests shows before they run."""

import codecs
import io
import re
import shlex
import tarfile
from collections.abc import Sequence
from itertools import pairwise

_REWARD_PATHS = ("/logs/verifier/reward.txt", "/logs/verifier/reward.json")
# With these, a redirect may be carried out by a shell that lacks the descriptor, or a glob meet the links.
_HAZARDS = re.compile(r"<<|\b(exec|sudo)\b|\b7[<>]|verifier\S*/\*")


def was_saved_on_windows(script: bytes) -> bool:
    return script.startswith(codecs.BOM_UTF8) or script.partition(b"\n")[0].endswith(b"\r")


def as_unix(script: bytes) -> bytes:
    return script.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def can_write_through_links(archives: Sequence[bytes], script_name: str) -> bool:
    """Whether the tests touch the reward files only by redirects in their main script. In doubt, no.

    `cp`, and a program that was started without the inherited descriptors, fail on `verify.sh`'s links.
    """
    script = ""
    for archive in archives:
        with tarfile.open(fileobj=io.BytesIO(archive)) as members:
            for member in members:
                content = file.read() if member.isfile() and (file := members.extractfile(member)) else b""
                if member.name == script_name:
                    script = content.decode("latin-1")
                elif member.name != "test.sh" and re.search(rb"reward\.(txt|json)|/logs/verifier", content):
                    return False
    code = re.sub(r"(?m)^\s*#.*", "", script)
    lexer = shlex.shlex(code, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        redirects = sum(sign in (">", ">>") and path in _REWARD_PATHS for sign, path in pairwise(lexer))
    except ValueError:
        return False
    return 0 < redirects == len(re.findall(r"reward[.*]", code)) and not _HAZARDS.search(code)
