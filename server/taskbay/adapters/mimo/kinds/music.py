"""Music: one reply in ABC notation, with no sandbox."""

import re
import shutil
from pathlib import Path

import anyio
from pydantic import ConfigDict

from taskbay.adapters.base import Session
from taskbay.adapters.export import own_sources, write_harbor_task
from taskbay.adapters.mimo import briefs
from taskbay.adapters.mimo.kinds.base import Kind
from taskbay.adapters.mimo.music import scoring, tune
from taskbay.adapters.mimo.release import Fields, Record
from taskbay.grading.outcomes import report
from taskbay.model import Key, Outcome, Submission, Task
from taskbay.sandboxes.base import Provider
from taskbay.sandboxes.lease import Lease

# Style tags are Chinese on every row. The first family with a word in the tag wins.
_FAMILIES = {
    "jazz and blues": "爵士|布鲁斯|比波普|拉格泰姆|stride",
    "pop": "pop|流行|摇滚|r&b|灵魂乐|合成器|afrobeat|reggaeton|弹唱",
    "Chinese traditional": "古筝|琵琶|二胡|竹笛|丝竹",
    "folk": "爱尔兰|苏格兰|巴尔干|民歌|民谣|乡村|蓝草|克莱兹默|灵歌|桑巴",
    "dance": "舞曲|马祖卡|波尔卡|波罗乃兹|探戈",
    "ensemble": "重奏|合奏|乐团",
    "piano": "钢琴|夜曲(?<!小夜曲)|萨蒂",
    "classical form": "古典|巴赫|巴洛克|卡农|赋格|回旋曲|谐谑曲|前奏曲|小夜曲",
    "solo instrument": "独奏|琴|吉他|尤克里里|马林巴|八音盒",
}
_ANSWER = "/app/answer.md"
_VERIFIER_IMAGE = """\
FROM {image}
RUN command -v abc2midi || (apt-get update && apt-get install -y --no-install-recommends abcmidi)
COPY . /tests
WORKDIR /app
"""
_TEMPOS = ("under 80", "80-120", "over 120")
FACET_ORDER = {
    "family": (),
    "music_style": (),
    "meter": tuple(f"{beats}/{unit}" for unit in (2, 4, 8, 16) for beats in range(1, 16)),
    "voices": tuple(map(str, range(1, 33))),
    "tempo": _TEMPOS,
}


class _Request(Fields):
    """Upstream writes an empty text or a 0 for what it does not know."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    src_id: str = ""
    lang: str = ""
    tag: str = ""
    length: str = ""
    nvoice_want: int = 0
    bpm: float = 0
    meter: str = ""


class Music(Kind[Key]):
    name = "music"
    reward_design = "0 to 1 for how like human music the tune's 18 measured features are."
    typical_cost = {"input_tokens": 500, "output_tokens": 6000}

    def describe(self, record: Record) -> Task:
        row = _Request.model_validate({name: value for name, value in record.fields.items() if value != ""})
        family = next((name for name, words in _FAMILIES.items() if re.search(words, row.tag, re.I)), "other")
        facets = {
            "language": briefs.LANGUAGE_CODES.get(row.lang),
            "family": family,
            "music_style": row.tag,
            "meter": row.meter,
            "voices": row.nvoice_want,
            "tempo": _tempo(row.bpm) if row.bpm else None,
        }
        asked = {"bpm": row.bpm, "length": row.length}
        return Task(
            id=f"music-{row.src_id or record.position}",
            title=briefs.title(record.brief),
            brief=record.brief,
            prompt=record.brief,
            facets={name: (str(value),) for name, value in facets.items() if value},
            setup={name: value for name, value in asked.items() if value},
            rollout_args={"max_tokens": 100_000},
        )

    def grading(self, task: Task) -> str:
        return scoring.grading_text()

    async def obstacle(self, task: Task, provider: Provider) -> str | None:
        if shutil.which("abc2midi"):
            return None
        return "needs the program abc2midi: run `apt-get install abcmidi` or `brew install abcmidi`"

    async def prepare(self, task: Task, key: Key, lease: Lease) -> Session:
        return _Composing()

    async def grade(self, task: Task, key: Key, submission: Submission, lease: Lease) -> Outcome:
        answer = submission.answer or ""
        return report(await anyio.to_thread.run_sync(scoring.score, answer, abandon_on_cancel=True))

    def export(self, task: Task, key: Key, folder: Path) -> None:
        network = "public" if self.options.network == "public" else "no-network"
        write_harbor_task(
            folder,
            task,
            instruction=f"{task.prompt}\n\nWrite your whole reply to {_ANSWER}.",
            config={
                "artifacts": [_ANSWER],
                "environment": {"workdir": "/app", "network_mode": network},
                "verifier": {"environment_mode": "separate"},
            },
            environment={"Dockerfile": f"FROM {self.options.export_image}\nWORKDIR /app\n"},
            tests={
                **own_sources("adapters/mimo/music"),
                "test.sh": f"#!/bin/sh\ncd /tests && exec python3 -m {scoring.__name__} {_ANSWER}\n",
                "Dockerfile": _VERIFIER_IMAGE.format(image=self.options.export_image),
            },
        )


class _Composing(Session):
    can_fork = True

    async def collect_untouched(self) -> Submission:
        return Submission(tune.SOUND_TUNE)


def _tempo(bpm: float) -> str:
    slow, medium, fast = _TEMPOS
    if bpm < 80:
        return slow
    return medium if bpm <= 120 else fast
