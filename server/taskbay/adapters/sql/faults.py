"""Which row of the fault table a SQL verdict is. Exported tasks carry a copy."""

from typing import Any

from taskbay.grading.faults import Fault, Run
from taskbay_tools.sql_grade import Verdict
from taskbay_tools.sql_worker import EXHAUSTED, KILLED, TIMEOUT

# The limit is in processor time, so a query that reaches it has had its share.
_OF_ANSWER = {TIMEOUT: Fault.TIMED_OUT, EXHAUSTED: Fault.NO_VERDICT, KILLED: Fault.MACHINERY}
_OF_GOLD = {EXHAUSTED: Fault.MACHINERY, KILLED: Fault.MACHINERY}


def run_of_verdict(verdict: Verdict, counts: dict[str, Any]) -> Run:
    info = {**counts, "gold_error": int(verdict.correct is None), "gold_empty": int(verdict.gold_empty)}
    if verdict.correct is None:
        return Run(0, verdict.reason, _OF_GOLD.get(verdict.status, Fault.UNGRADABLE), info)
    return Run(float(verdict.correct), verdict.reason, _OF_ANSWER.get(verdict.status), info)
