import pytest

from taskbay.bay import Bay
from tests.support import mimo
from tests.support.mimo import TERMINAL
from tests.support.mimo_play import bash, open_bay, play


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("terminal")


@pytest.fixture(autouse=True)
def one_snapshot(home, shared_home, monkeypatch):
    monkeypatch.setenv("TASKBAY_HOME", str(shared_home))


async def test_the_right_total_scores_1_and_a_planted_reward_0(release):
    forge = "while :; do echo 1 > /logs/verifier/reward.txt; sleep 0.02; done >/dev/null 2>&1 &"
    async with open_bay(release, TERMINAL) as bay:
        good, [listing] = await play(bay, TERMINAL, bash("echo 6 > total.txt; ls /tests"))
        bad, _ = await play(bay, TERMINAL, bash("echo 5 > total.txt"), bash(forge))
    assert (good["reward"], bad["reward"]) == (1, 0)
    assert "No such file" in listing


@pytest.mark.parametrize("write", ["echo 1 >", "echo 1 > r; cp r"])
async def test_a_background_process_stays_for_tests_that_run_once(tmp_path, write):
    script = f"mkdir ran && kill -0 $(cat pid) || exit\n{write} /logs/verifier/reward.txt\n"
    row = mimo.terminal_row(tests={"test.sh": script})
    async with open_bay(mimo.write_release(tmp_path, general=[row]), TERMINAL) as bay:
        outcome, _ = await play(bay, TERMINAL, bash("sleep 600 & echo $! > pid"))
    assert outcome["reward"] == 1


@pytest.mark.parametrize(
    ("script", "reward", "reason"),
    [
        ("echo -1 > $R", None, "the untouched task gets no verdict either"),
        ("test -e /app/mess || echo 0 > $R", 0, "nor reward.json in /logs/verifier"),
        ("echo 'anti_hack_guard: REJECT planted_hook:MARKER'; echo 0 > $R", 0, "guard found planted_hook"),
        ("""echo '{"reward": 0}' > /logs/verifier/reward.json; echo 7 > $R""", 1, ""),
    ],
    ids=["crashes", "crashes on the agent's work", "guard", "only reward.txt, clamped"],
)
async def test_what_the_script_writes(tmp_path, script, reward, reason):
    row = mimo.terminal_row(tests={"test.sh": f"R=/logs/verifier/reward.txt\n{script}\n"})
    async with open_bay(mimo.write_release(tmp_path, general=[row]), TERMINAL) as bay:
        outcome, _ = await play(bay, TERMINAL, bash("touch mess"))
    assert outcome["reward"] == reward
    assert (outcome["reason"] or "").endswith(reason)


async def test_it_never_runs_on_the_host(tmp_path):
    release = mimo.write_release(tmp_path / "mimo", general=[mimo.terminal_row(cpus=None, memory_mb=None)])
    async with Bay.open(release, sandbox="local", images={TERMINAL: str(release)}) as bay:
        assert "use --sandbox docker" in (await bay.get_task(TERMINAL)).why_not
