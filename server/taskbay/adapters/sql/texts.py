"""What the agent is told, and what a reader is told about the grading."""

from taskbay.adapters.sql.databases import Database
from taskbay.adapters.sql.options import SqlOptions
from taskbay.adapters.sql.questions import Question
from taskbay_tools.sql_grade import Rule


def brief(question: Question) -> str:
    """Earlier turns come without their queries, each of which is another task's answer."""
    text = question.question
    if question.earlier:
        earlier = "\n".join(f"{number}. {said}" for number, said in enumerate(question.earlier, 1))
        text = f"In this conversation the user has said:\n\n{earlier}\n\nAnswer only the next turn: {text}"
    return f"{text}\n\nExternal knowledge: {question.evidence}" if question.evidence else text


def problem(brief: str, database: Database, options: SqlOptions) -> str:
    """Schema, question and evidence. It names no tool, so that any protocol can present it."""
    notes = database.column_notes() if options.describe_columns else ""
    sections = (
        f"Database schema:\n\n{database.schema()}",
        notes and f"Columns:\n{notes}",
        f"Question: {brief}",
    )
    return "\n\n".join(filter(None, sections))


def tool_instructions(options: SqlOptions) -> str:
    return (
        "You are a data analyst working with a read-only SQLite database. Explore it with `run_sql`, which "
        f"runs one statement and shows up to {options.max_obs_rows} rows. Then call `submit` with one SQL "
        "query as `answer`: the bare query, not its result. Only that query is graded, by the rows it "
        "returns, so select the columns that the question asks for and no others."
    )


def grading(rule: Rule, options: SqlOptions) -> str:
    limits = (
        f"A query that fails, writes, or needs over {options.query_timeout_seconds:g} s of processor time or "
        f"{options.query_memory_mb} MB earns 0."
    )
    if rule.comparator == "spider2":
        return f"{_SPIDER2}- {limits}\n"
    points = [
        *(_spider_points(rule) if rule.comparator == "spider" else _BIRD_POINTS),
        "Cells must be equal: `1` equals `1.0` but not `'1'`, NULL equals NULL, case counts, and floats "
        "have no tolerance. Column names are ignored.",
        limits,
        "A blank answer counts as returning no rows." if rule.parity else "A blank answer earns 0.",
        "If the gold query itself fails, the episode is Unscored.",
    ]
    name = "Spider" if rule.comparator == "spider" else "BIRD"
    return (
        f"# Execution accuracy, by {name}'s rule\n\n"
        "The submitted query and the gold query (withheld) run on the untouched database. "
        "The reward is 1 if their results match, else 0.\n\n" + "".join(f"- {point}\n" for point in points)
    )


_SPIDER2 = """# Execution accuracy, by Spider 2.0's rule

The submitted query runs on the untouched database. The reward is 1 if its result matches one of the gold \
results (withheld), else 0.

- Results are compared **column by column**: each gold column that counts must equal some column of the \
answer. Names and extra columns are ignored.
- Unless the task's gold says that order counts, each column is sorted by itself, as text.
- Numbers match within 0.01. A column of text that all reads as numbers counts as numbers. NULL equals 0.
- A blank answer earns 0.
"""
_BIRD_POINTS = (
    "Results are compared as **sets of rows**: row order and duplicates are ignored, column order counts.",
    "The answer must be one statement.",
)


def _spider_points(rule: Rule) -> list[str]:
    points = [
        "Results are compared as **bags of rows**: duplicates count, and columns may be in any order.",
        "Row order counts only if the gold query contains `ORDER BY`.",
        "If the database's folder has other `.sqlite` files, the results must match on each.",
    ]
    if not rule.keep_distinct:
        points.append("`DISTINCT` is removed from both queries, and only the first statement runs.")
    if rule.parity:
        points.append("Every `value` in the answer is replaced with `1`, as the official evaluator does.")
    return points
