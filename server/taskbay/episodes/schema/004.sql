-- The episode that this one was forked from. It is no foreign key, as a fork outlives its parent.
ALTER TABLE episodes ADD COLUMN parent TEXT
