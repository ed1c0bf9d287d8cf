"""The verifier of an exported music task. It runs beside copies of the modules that it imports."""

import asyncio
import sys
from functools import partial
from pathlib import Path

from taskbay.adapters.mimo.music.scoring import score
from taskbay.adapters.mimo.music.tune import SOUND_TUNE
from taskbay.grading.procedure import run_with_retries, why_unscored
from taskbay.grading.untouched import UntouchedOnly


async def main() -> None:
    file = Path("/app/answer.md")
    answer = file.read_bytes().decode(errors="replace") if file.is_file() else ""
    run = await run_with_retries(partial(asyncio.to_thread, score, answer))
    if why := await why_unscored(run, UntouchedOnly(partial(asyncio.to_thread, score, SOUND_TUNE))):
        sys.exit(f"not scored: {why}")
    Path("/logs/verifier/reward.txt").write_text(f"{run.reward}\n")


if __name__ == "__main__":
    asyncio.run(main())
