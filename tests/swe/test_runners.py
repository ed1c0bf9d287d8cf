import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskbay.adapters.swe.verifier.runners import PARSERS, strip_timing

P, F, E, S = "PASSED", "FAILED", "ERROR", "SKIPPED"
MOCHA = "  cart\n    ✔ adds (53ms)\n    1) pays (card)\n    - ships\n    ✔ ships\n\n  1) refunds:\n"
CASES = """<testcase name="a &amp; b" classname="x.T"/>
<testcase classname="x.T" name="bad"><failure/></testcase>
<testcase name="off" classname="x.T"><skipped/></testcase>"""
SUREFIRE = """[INFO] Running x.GoodTest
[INFO] Tests run: 2, Failures: 0, Errors: 0, Skipped: 0, Time elapsed: 0.1 s -- in x.GoodTest
Running x.OldTest
Tests run: 2, Failures: 0, Errors: 0, Skipped: 1
[ERROR]   BadTest.divides:12 » ArithmeticException
[ERROR] Tests run: 5, Failures: 0, Errors: 1, Skipped: 1
[INFO] Shop - Core ........ SUCCESS [  1.2 s]
[INFO] Shop - Web ......... FAILURE [  0.3 s]
[INFO] BUILD FAILURE"""

EXAMPLES = {
    "parse_log_pytest": (
        "PASSED t.py::a[x y]\nXFAIL t.py::a[x z]\nXFAIL t.py::b\nFAILED t.py::c - boom\nERROR\n PASSED no",
        {"t.py::a[x": P, "t.py::b": "XFAIL", "t.py::c": F},
    ),
    "parse_log_pytest_options": ("PASSED a[/tmp/x/f]\nPASSED a[//h/f]", {"a[/f]": P, "a[//h/f]": P}),
    "parse_log_pytest_v2": ("\x1b[32mPASSED\x1b[0m a\r\nb FAILED\nPASSED", {"a": P, "b": F}),
    "parse_log_gotest": (
        "--- FAIL: TestA (0.00s)\n    --- PASS: TestA/x_(y) (0.01s)\r\n--- SKIP: TestB (0s)\n--- PASS: C",
        {"TestA": F, "TestA/x_(y)": P, "TestB": S},
    ),
    "parse_log_cargo": (
        "test m::a ... ok\ntest m::b ... FAILED\ntest c ... ignored\ntest lib.rs - f (line 1) ... ok",
        {"m::a": P, "m::b": F},
    ),
    "parse_log_jq": (
        "PASS: tst_a\r\n  FAIL: run b.sh\nXFAIL: c\nSKIP: d\n# PASS:  1\nPASS:e\nPASS: ",
        {"tst_a": P, "run b.sh": F},
    ),
    "parse_log_jest": ("  ✓ adds (3 ms)\n  ✕ pays\n  ○ skipped x", {"adds": P, "pays": F, "skipped x": S}),
    "parse_log_jest_json": ("[PASSED] a b\n[FAILED] c\n[PENDING] d", {"a b": P, "c": F}),
    "parse_log_vitest": (
        " ✓ f > adds 2ms\n × f > case 12\n ↓ f > off [skipped]",
        {"f > adds": P, "f > case": F, "f > off": S},
    ),
    "parse_log_js": (MOCHA, {"adds": P, "ships": S, "refunds": F}),
    "parse_log_js_2": (MOCHA, {"adds": P, "pays (card)": F, "ships": S, "refunds:": F}),
    "parse_log_npx": (MOCHA, {"adds": P, "pays": F, "ships": P, "refunds:": F}),
    "parse_log_js_4": ("✖ a 1.5s\n✓ a\n✔ [web]: b (2 ms)\nc [todo]", {"a": F, "b": P, "c": S}),
    "parse_log_maven": ("+ mvn -Dtest=A#b test\n[INFO] BUILD SUCCESS", {"A#b": P}),
    "parse_java_mvn": (
        SUREFIRE,
        {
            "x.GoodTest": P,
            "x.OldTest": S,
            "BadTest": F,
            "BadTest.divides": E,
            "---NO TEST NAME FOUND YET---": F,
        },
    ),
    "parse_java_mvn_v2": (SUREFIRE, {"__suite__": P, "Shop - Core": P, "Shop - Web": F}),
    "parse_log_gradle_custom": (
        "T > a() PASSED (1.2s)\nT > b() FAILED\n> Task :test FAILED",
        {"T > a()": P, "T > b()": F},
    ),
    "parse_log_gradlew_v1": (
        f'<?xml cut\n<?xml version="1.0"?>\n<testsuite>\n{CASES}\n</testsuite>\ndone',
        {"a & b (x.T)": P, "bad (x.T)": F, "off (x.T)": S},
    ),
    "parse_combined_test_reports": (
        f'noise <?xml version="1.0"?><testsuites>{CASES}</testsuites><?xml cut',
        {"x.T::a & b": P, "x.T::bad": F, "x.T::off": S},
    ),
    "parse_log_junit": (CASES, {"x.T a &amp; b": P, "x.T bad": F, "x.T off": S}),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_names_are_spelled_as_in_the_rows(name):
    log, expected = EXAMPLES[name]
    assert PARSERS[name](log) == expected


def test_another_runner_has_no_parser():
    assert "parse_log_julia" not in PARSERS


def test_a_class_that_started_and_never_finished_has_not_passed():
    assert PARSERS["parse_java_mvn"]("[INFO] Running x.GoodTest\n") == {}


@pytest.mark.parametrize(
    ("name", "bare"),
    [("a [1.3 ms]", "a"), ("a (12S) ", "a"), ("a in 4 msec ok", "a ok"), ("a (1s) b", "a (1s) b")],
)
def test_strip_timing(name, bare):
    assert strip_timing(name) == bare


@pytest.mark.parametrize("filler", [" ", "1", " (", ".$", "[", "<?xml", "<testcase ", "-Dtest=", " .."])
def test_long_lines_finish(filler):
    """Any quadratic pattern would outlast the suite's time limit on these."""
    starts = ("✓ a", "✔ a", "1) a", "--- PASS: a", "PASSED a", "[INFO] a", "[ERROR] a", "<testcase a")
    lines = [f"{start}{filler * (150_000 // len(filler))}x" for start in starts]
    for parser in set(PARSERS.values()):
        assert all(strip_timing(name) for name in parser("\n".join(lines)))


@settings(max_examples=50)
@given(st.lists(st.sampled_from([log for log, _ in EXAMPLES.values()]) | st.text(), max_size=4), st.data())
def test_any_log_gives_known_statuses(pieces, data):
    log = "".join(piece[data.draw(st.integers(0, len(piece))) :] for piece in pieces) + "\udcff"
    for parser in set(PARSERS.values()):
        assert set(parser(log).values()) <= {P, F, E, S, "XFAIL"}
