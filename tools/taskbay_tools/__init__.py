"""Edit, file windows, read-only SQL and child processes, on the standard library alone."""
