"""The providers' stand-in is understood by clients that we did not write."""

import copy
import json

import openai
import pytest
from helpers import call
from providers import PROVIDERS, Failure, Provider, Reply, Thinking

from parallel_teams.models._litellm import load_litellm

START = [{"role": "system", "content": "You are agent 1."}, {"role": "user", "content": "Go."}]
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
LS, PWD = call("bash", command="ls"), call("bash", command="pwd")


def ask(provider, messages=START, **fields):
    litellm = load_litellm()
    usual = {"tools": TOOLS, "api_key": "none", "max_retries": 0, "max_tokens": 500}
    reply = litellm.completion(
        messages=copy.deepcopy(messages), **provider.settings | usual | fields
    )
    return litellm.stream_chunk_builder(list(reply)) if fields.get("stream") else reply


def said(reply):
    return reply.choices[0].message.model_dump(exclude_none=True)


def answered(*turn):
    ids = [made["id"] for message in turn for made in message["tool_calls"]]
    return [*START, *turn, *({"role": "tool", "tool_call_id": i, "content": "ok"} for i in ids)]


@pytest.mark.parametrize("name", PROVIDERS)
def test_litellm_reads_replies_and_agrees_with_the_ledger(name):
    with Provider(name) as p:
        p.play(Reply(Thinking("Hm."), "Look.", LS, tokens=100, cached=10, written=5))
        for fields in ({}, {"stream": True, "stream_options": {"include_usage": True}}):
            reply, request = ask(p, **fields), p.requests[-1]
            message, usage = reply.choices[0].message, reply.usage
            assert (message.reasoning_content, message.content) == ("Hm.", "Look.")
            assert json.loads(message.tool_calls[0].function.arguments) == {"command": "ls"}
            assert (usage.prompt_tokens, usage.completion_tokens) == (request.tokens, 100)
            assert request.billed == pytest.approx(reply._hidden_params["response_cost"] or 0)
        p.play(Reply("Well,", LS, tokens=9000))
        cut = ask(p)
        assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 500)


def test_the_openai_sdk_validates_both_formats():
    with Provider("openai") as p:
        p.play(Reply("Look.", LS), Reply(Thinking("Hm."), "Look.", LS), Failure("no_credit"))
        options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        with openai.OpenAI(base_url=p.settings["api_base"], **options) as client:
            chat = client.chat.completions.create(
                model="m", messages=START, service_tier="priority"
            )
            assert chat.service_tier == "priority"
            assert p.billed == pytest.approx(2 * (chat.usage.prompt_tokens * 2.5 + 20 * 15) / 1e6)
            events = list(client.responses.create(model="m", input=START, stream=True))
            assert events[-1].response.output_text == "Look."
            with pytest.raises(openai.RateLimitError) as caught:
                client.responses.create(model="m", input=START)
    assert caught.value.code == "insufficient_quota"


def test_a_dropped_call_is_billed_and_a_refused_one_is_not():
    with Provider("anthropic") as p:
        p.play(Failure("overloaded"), Failure("dropped"))
        for words in ("Overloaded", "disconnected"):
            with pytest.raises(openai.APIError, match=words):
                ask(p)
    assert [request.billed > 0 for request in p.requests] == [False, True]


def test_claude_wants_its_thinking_in_order_and_after_the_same_history():
    with Provider("anthropic") as p:
        p.play([Thinking("One."), LS, Thinking("Two."), PWD])
        message = said(ask(p))
        pairs = zip(message["thinking_blocks"], message["tool_calls"], strict=True)
        # litellm joins assistant messages that follow one another, and keeps their order.
        turn = [{"role": "assistant", "thinking_blocks": [t], "tool_calls": [c]} for t, c in pairs]
        ask(p, answered(*turn))
        assert (p.requests[-1].step, p.requests[-1].fault) == (2, None)
        with pytest.raises(openai.BadRequestError, match="cannot be modified"):
            ask(p, answered(message | {"thinking_blocks": message["thinking_blocks"][::-1]}))
        compacted = [START[0], {"role": "user", "content": "A summary."}, *answered(*turn)[2:]]
        with pytest.raises(openai.BadRequestError, match="different conversation"):
            ask(p, compacted)


def test_openrouter_wants_its_reasoning_details_at_the_top_level():
    with Provider("openrouter") as p:
        p.play([Thinking("Hm."), LS])
        message = said(ask(p))
        details = message.pop("provider_specific_fields")["reasoning_details"]
        with pytest.raises(openai.BadRequestError, match="Expected `thinking`"):
            ask(p, answered(message))
        ask(p, answered(message | {"reasoning_details": details}))


def test_gemini_wants_its_own_thought_signature():
    with Provider("gemini") as p:
        p.play([LS, PWD])
        message = said(ask(p))
        ask(p, answered(message))
        message["tool_calls"][0]["provider_specific_fields"]["thought_signature"] = "b3RoZXI="
        ask(p, answered(message))  # litellm tries again by itself, with Google's stand-in
    assert [request.fault for request in p.requests] == [None, None, "bad_signature", None]


def test_ollama_truncates_unless_it_is_sent_a_window():
    long = [START[0], {"role": "user", "content": "word " * 4000}]
    with Provider("ollama") as p:
        ask(p, long)
        ask(p, long, num_ctx=8192)
    assert [request.truncated for request in p.requests] == [True, False]
