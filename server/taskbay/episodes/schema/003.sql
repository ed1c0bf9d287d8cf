-- 1 once a grader has had the sandbox that a submission holds, so that no tests run over what others left.
ALTER TABLE episodes ADD COLUMN tested INTEGER NOT NULL DEFAULT 0;
UPDATE episodes SET tested = 1 WHERE json_array_length(submission, '$.held') > 0;

CREATE TABLE controls (
    digest TEXT NOT NULL,  -- Of the task, its key, options and image, the provider and the machine.
    kind TEXT NOT NULL CHECK (kind IN ('reference', 'untouched')),
    run TEXT NOT NULL,  -- JSON: what the run showed, or null for a task with no reference solution.
    expires REAL,  -- NULL for a run that worked, which is kept until `taskbay clean` finds it old.
    ended REAL NOT NULL,
    PRIMARY KEY (digest, kind)
)
