import pytest

from taskbay import llm


@pytest.fixture
def pauses(monkeypatch):
    slept = []

    async def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr(llm.anyio, "sleep", sleep)
    return slept


async def test_pauses_double_unless_the_server_names_one_and_are_capped(pauses):
    asked = iter([None, None, 0, 9999, 7])

    async def fail():
        raise llm.TryAgainError("busy", next(asked))

    with pytest.raises(llm.TryAgainError):
        await llm.with_retries(fail, tries=5, pause=1)
    assert 1 <= pauses[0] <= 1.5 and 2 <= pauses[1] <= 3
    assert pauses[2:] == [0, 60]


@pytest.mark.parametrize(
    ("header", "seconds"), [("3", 3), ("0", 0), ("", None), ("-1", None), ("soon", None)]
)
def test_retry_after_is_whole_seconds(header, seconds):
    assert llm.Response(429, {"retry-after": header}, b"").retry_after == seconds
