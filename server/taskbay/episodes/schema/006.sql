-- The path of the task's source, where that is known.
ALTER TABLE episodes ADD COLUMN source TEXT;

-- What reports need of `notes` and `info`. The index below holds it, so that reading a run parses no JSON.
ALTER TABLE episodes ADD COLUMN agent TEXT AS (json_extract(notes, '$.agent'));
ALTER TABLE episodes ADD COLUMN exposed INTEGER AS (json_type(notes, '$.exposed') IS 'true');
ALTER TABLE episodes ADD COLUMN flagged INTEGER AS (ifnull(json_array_length(notes, '$.audit'), 0) > 0);
ALTER TABLE episodes ADD COLUMN step INTEGER AS (
    iif(json_type(notes, '$.step') IS 'integer', json_extract(notes, '$.step'), NULL)
);
ALTER TABLE episodes ADD COLUMN prompt_tokens INTEGER AS (
    CAST(ifnull(json_extract(notes, '$.prompt_tokens'), 0) AS INTEGER)
);
ALTER TABLE episodes ADD COLUMN completion_tokens INTEGER AS (
    CAST(ifnull(json_extract(notes, '$.completion_tokens'), 0) AS INTEGER)
);
ALTER TABLE episodes ADD COLUMN cached_tokens INTEGER AS (
    CAST(ifnull(json_extract(notes, '$.cached_tokens'), 0) AS INTEGER)
);
ALTER TABLE episodes ADD COLUMN cost REAL AS (
    iif(json_type(notes, '$.cost') IN ('real', 'integer'), json_extract(notes, '$.cost'), NULL)
);
ALTER TABLE episodes ADD COLUMN unpriced INTEGER AS (
    ifnull(json_extract(notes, '$.unpriced_calls'), 0) > 0
    OR (cost IS NULL AND prompt_tokens + completion_tokens > 0)
);
-- A grader's `info` may hold a NaN, which SQLite does not parse.
ALTER TABLE episodes ADD COLUMN judge_usage TEXT AS (
    CASE WHEN json_valid(info) THEN
        iif(json_type(info, '$.judge_usage') IS 'object', json_extract(info, '$.judge_usage'), NULL)
    END
);
ALTER TABLE episodes ADD COLUMN judge_prompt_tokens INTEGER AS (
    CAST(ifnull(json_extract(judge_usage, '$.prompt_tokens'), 0) AS INTEGER)
);
ALTER TABLE episodes ADD COLUMN judge_completion_tokens INTEGER AS (
    CAST(ifnull(json_extract(judge_usage, '$.completion_tokens'), 0) AS INTEGER)
);
ALTER TABLE episodes ADD COLUMN judge_cached_tokens INTEGER AS (
    CAST(ifnull(json_extract(judge_usage, '$.cached_tokens'), 0) AS INTEGER)
);
ALTER TABLE episodes ADD COLUMN judge_cost REAL AS (
    iif(json_type(judge_usage, '$.cost') IN ('real', 'integer'), json_extract(judge_usage, '$.cost'), NULL)
);

CREATE INDEX run_results ON episodes (
    run, started, episode, task, sample, status, reward, reason, ended, step_count, parent, facets,
    agent, exposed, flagged, step, prompt_tokens, completion_tokens, cached_tokens, cost, unpriced,
    judge_prompt_tokens, judge_completion_tokens, judge_cached_tokens, judge_cost
) WHERE run IS NOT NULL;
CREATE INDEX run_samples ON episodes (run, task, sample) WHERE run IS NOT NULL AND sample IS NOT NULL;
CREATE INDEX flagged_episodes ON episodes (run) WHERE flagged;
CREATE INDEX forks ON episodes (parent) WHERE parent IS NOT NULL
