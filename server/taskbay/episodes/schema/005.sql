-- What `taskbay check` and `taskbay audit` last said of a task.
CREATE TABLE verdicts (
    task TEXT NOT NULL,
    digest TEXT NOT NULL,  -- Of the task's prompt, key and image name, so that an edit makes the row lapse.
    command TEXT NOT NULL CHECK (command IN ('check', 'audit')),
    ok INTEGER,  -- NULL if the task could not be examined.
    findings TEXT NOT NULL,  -- JSON.
    reason TEXT,
    ended REAL NOT NULL,
    PRIMARY KEY (task, digest, command)
)
