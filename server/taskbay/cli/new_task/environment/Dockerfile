FROM debian:stable-slim

# Install what the task needs here. The agent can read all of it, so copy in no tests and no solution.
