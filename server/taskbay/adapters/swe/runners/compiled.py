"""`go test -v`, `cargo test` and Automake's `make check`. The last report of a name wins."""

_GO = {"--- PASS": "PASSED", "--- FAIL": "FAILED", "--- SKIP": "SKIPPED"}
_CARGO = {"ok": "PASSED", "FAILED": "FAILED"}
_AUTOMAKE = {"PASS:": "PASSED", "FAIL:": "FAILED"}


def go_test(log: str) -> dict[str, str]:
    results = {}
    for line in log.split("\n"):
        verdict, _, rest = line.strip().partition(": ")
        if verdict in _GO and rest.endswith(")"):
            name = rest[:-2].rpartition(" (")[0]
            if name:
                results[name] = _GO[verdict]
    return results


def cargo(log: str) -> dict[str, str]:
    """Doc tests and `should panic` tests have spaces in their names, and are in no row's lists."""
    results = {}
    for line in log.split("\n"):
        words = line.split(maxsplit=4)
        if len(words) == 4 and words[0] == "test" and words[2] == "..." and words[3] in _CARGO:
            results[words[1]] = _CARGO[words[3]]
    return results


def automake(log: str) -> dict[str, str]:
    results = {}
    for line in map(str.strip, log.split("\n")):
        verdict, gap, name = line[:5], line[5:6], line[6:]
        if verdict in _AUTOMAKE and gap.isspace():
            results[name] = _AUTOMAKE[verdict]
    return results
