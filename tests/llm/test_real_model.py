"""SmolLM2-360M-Instruct on llama.cpp, with greedy sampling."""

import shlex
import sys
from contextlib import aclosing

import pytest

from taskbay.llm.client import ModelClient
from taskbay.llm.faults import ContextFullError
from tests.support import machine
from tests.support.runs import cli, lines, play
from tests.support.toy import write_toy

pytestmark = pytest.mark.usefixtures("toy_format")
TASK = {"ask": "Call submit with the answer 42.", "systems": {"crm": ["find"]}}
FLAGS = ("--temperature", 0, "--max-tokens", 40, "--max-steps", 1)
AGENT = shlex.join([sys.executable, str(machine.ROOT / "tests" / "gateway" / "agent.py")])
THROUGH_THE_GATEWAY = ("--agent", AGENT, "--agent-sandbox", "none")


@pytest.mark.parametrize("player", [(), THROUGH_THE_GATEWAY], ids=["run", "gateway"])
def test_it_calls_a_tool_and_the_exported_ids_are_the_ones_it_generated(llama, tmp_path, player):
    outcome = play(llama, *FLAGS, *player, "--token-ids", "--logprobs", source=write_toy(tmp_path, TASK))
    assert outcome["reward"] == 1
    (sequence,) = lines(cli("report", "--export", "tokens"))
    start = sequence["loss_mask"].index(1)
    prompt, generated = sequence["token_ids"][:start], sequence["token_ids"][start:]
    assert (len(prompt), len(generated)) == (outcome["prompt_tokens"], outcome["completion_tokens"])
    assert llama.text_of(generated).endswith('{"answer": "42"}}\n</tool_call><|im_end|>')
    # The server's own route takes and gives ids, with no text between.
    again = llama.post(
        "/completion", prompt=prompt, temperature=0, n_predict=40, return_tokens=True, n_probs=1
    )
    assert again["tokens"] == generated
    logprobs = [token["logprob"] for token in again["completion_probabilities"]]
    assert sequence["logprobs"][start:] == pytest.approx(logprobs, abs=0.2)


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_it_calls_a_tool_on_the_other_apis(llama, tmp_path, api):
    assert play(llama, *FLAGS, "--api", api, source=write_toy(tmp_path, TASK))["reward"] == 1


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_history_with_a_call_streams_and_a_full_context_is_the_models_doing(llama, api):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Blue"},
    ]
    request = {"messages": history, "max_tokens": 3, "temperature": 0, "return_token_ids": api == "chat"}
    async with aclosing(ModelClient("m", llama.base_url, None, api=api)) as client:
        async with client.stream(request) as exchange:
            deltas = [choice["delta"] async for chunk in exchange.chunks() for choice in chunk["choices"]]
        reply = exchange.reply
        assert "".join(delta.get("content") or "" for delta in deltas) == reply.text != ""
        assert reply.completion_tokens == 3
        if api == "chat":
            assert llama.text_of(reply.facts()["completion_token_ids"]) == reply.text
            assert "Wait.<tool_call>" in llama.text_of(reply.prompt_token_ids)
        with pytest.raises(ContextFullError):
            await client.complete({"messages": [*history, {"role": "user", "content": "a " * 3000}]})


async def test_ids_with_gaps_are_not_kept(llama):
    """llama.cpp lists no token that ends inside a character."""
    request = {
        "messages": [{"role": "user", "content": "Hi"}],
        "grammar": 'root ::= "語"',
        "return_token_ids": True,
    }
    async with aclosing(ModelClient("m", llama.base_url, None)) as client:
        reply = await client.complete(request)
    assert reply.text == "語" and len(reply.tokens) < reply.completion_tokens
    assert not reply.facts().keys() & {"completion_token_ids", "logprobs"}
