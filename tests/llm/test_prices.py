import pytest

from taskbay.llm.prices import Price, Pricing
from taskbay.llm.replies import read_reply
from taskbay.model import InputError

OPENAI = "https://api.openai.com/v1"


def reply(**usage):
    details = {"cached_tokens": 50_000, "cache_write_tokens": 10_000}
    counts = {"prompt_tokens": 100_000, "completion_tokens": 1_000, "prompt_tokens_details": details}
    return read_reply({"choices": [{"message": {}}], "usage": counts | usage})


def test_a_hosted_model_has_its_providers_rates():
    """Claude Sonnet 4.5: $3 in, $0.30 from the cache, $3.75 into it, $15 out."""
    pricing = Pricing("claude-sonnet-4-5", "https://api.anthropic.com/v1")
    assert pricing.is_known
    assert pricing.cost(reply()) == pytest.approx(0.04 * 3 + 0.05 * 0.3 + 0.01 * 3.75 + 0.001 * 15)


@pytest.mark.parametrize(
    ("model", "url"),
    [
        ("no-such-model", OPENAI),
        ("gpt-4o", "http://localhost:8000/v1"),
        ("gpt-4o", "https://models.example/v1"),
        ("openai/gpt-oss-120b", "https://me--vllm.modal.run/v1"),
    ],
)
def test_an_unknown_model_or_a_server_of_ones_own_has_no_price(model, url):
    pricing = Pricing(model, url)
    assert (pricing.is_known, pricing.cost(reply())) == (False, None)


@pytest.mark.parametrize(("text", "cost"), [("2,10", 0.21), ("2,10,1", 0.16), ("2,10,0", 0.11), ("0,0", 0)])
def test_the_users_price_wins(text, cost):
    assert Pricing("gpt-4o", OPENAI, Price.parse(text)).cost(reply()) == pytest.approx(cost)


def test_reasoning_that_only_the_total_holds_is_paid_for_and_no_count_is_no_cost():
    pricing = Pricing("m", OPENAI, Price.parse("0,10"))
    assert pricing.cost(reply(total_tokens=103_000)) == pytest.approx(0.03)
    assert pricing.cost(reply(completion_tokens=None)) is None


@pytest.mark.parametrize("text", ["", "1", "1,2,3,4", "1,-2", "nan,1", "inf,1", "$1,2"])
def test_a_bad_price_is_refused(text):
    with pytest.raises(InputError, match="IN,OUT"):
        Price.parse(text)
