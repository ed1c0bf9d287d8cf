"""Speed and memory, each against a peer or a floor in the same run: `python -m benchmarks [NAME...]`.

They need an idle Linux machine, the `test` and `swe` extras, what the tests need, the `docker` command, npm,
micromamba, skopeo, and root and runc for `oci`. Unless a case says otherwise, a time is a whole MCP call to a
`taskbay serve` that records every step, and every reply is checked. No sandbox has a network. `oci` has its
default limits, so each of its sandboxes gets a disk of its own.
"""
