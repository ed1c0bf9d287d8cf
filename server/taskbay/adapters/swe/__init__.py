"""SWE-bench and its kin: fix an issue in a repository, and hidden tests decide.

The agent's code runs in the test process, so it can forge a JUnit report too. Convincing output is enough
where there is none: Django, SymPy, Go, Rust and Automake; all but the last pytest run of a script; a
JavaScript test whose name in the row is not its title; and a command that sets `NODE_OPTIONS`, calls jest as
a library or gives vitest no `--reporter`.
"""

from taskbay.adapters.swe.adapter import SweAdapter

ADAPTER = SweAdapter
