"""A time limit that is reached while the agent's harness may be cut off from this server.

A score is final, so such an episode is Unscored, and holds its score until the harness confirms that it lost
no time.
"""

import time

from taskbay.episodes.store import Store
from taskbay.episodes.views import TIME_LIMIT, EpisodeView
from taskbay.model import JsonObject, Outcome, Scored, Unscored

NOTE = "confirms_time_limit"
"""An episode has it if its harness will do so."""
REASON = "its time ran out, and some of it may have been lost while the server could not be reached"
_HELD = "unconfirmed"


def withheld(outcome: Outcome, view: EpisodeView) -> Outcome:
    """As after an outage of its model, an agent keeps a full reward."""
    is_short = isinstance(outcome, Scored) and outcome.reward < 1
    if not (view.notes.get(NOTE) and is_short and (outcome.reason or "").startswith(TIME_LIMIT)):
        return outcome
    info: JsonObject = {**outcome.info, _HELD: {"reward": outcome.reward, "reason": outcome.reason}}
    return Unscored.model_construct(reason=REASON, info=info, files=outcome.files)


async def confirm(store: Store, episode: str) -> EpisodeView:
    view = await store.view(episode)
    info = dict(view.info)
    if view.reason == REASON and isinstance(score := info.pop(_HELD, None), dict):
        scored = {**score, "status": "scored", "info": info, "ended": time.time()}
        await store.database.committed(store.end(view.model_copy(update=scored), {}))
    return await store.view(episode)
