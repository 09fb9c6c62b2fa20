"""The short way to a server of one's own gives what the way through litellm does."""

import json
import subprocess
import sys

import pytest
from helpers import Fault, call
from providers import Failure, Provider, with_model

from parallel_teams.budget.clock import Caller
from parallel_teams.models._own_server import is_plain
from parallel_teams.models.connect import checked_listing
from parallel_teams.models.faults import ModelError
from parallel_teams.models.tool_formats import NativeCalls
from parallel_teams.settings.profile import Profile
from parallel_teams.util.errors import SetupError

BY_LITELLM = {"drop_params": False}  # an option of litellm's own, which changes nothing
HELLO = [{"role": "user", "content": "You are agent 1."}]


def both_ways(server, work, extra=None, **profile):
    extras = extra or {}, (extra or {}) | BY_LITELLM
    profiles = [server.settings | profile | {"extra": each} for each in extras]
    assert [is_plain(Profile(**each)) for each in profiles] == [True, False]
    return [with_model(server, work, **each) for each in profiles]


def test_the_server_gets_the_same_request(server, monkeypatch):
    monkeypatch.setenv("HOSTED_VLLM_API_KEY", "sk-the-key")
    tool = {"name": "ls", "description": "List.", "parameters": {"type": "object"}}
    asked = {"id": "a", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
    messages = [
        *HELLO,
        {"role": "assistant", "content": "Hm.", "reasoning_content": "So.", "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": "a", "content": "naïve.txt"},
    ]
    fields = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"}
    extra = {"top_k": 20, "min_p": 0.1, "seed": 1, "stop": ["END"], "extra_body": {"priority": 2}}
    extra |= dict.fromkeys(["presence_penalty", "frequency_penalty", "repetition_penalty"], 1.1)
    extra |= {"chat_template_kwargs": {"enable_thinking": False}}
    profile = {"model": "hosted_vllm/Qwen/Qwen3", "temperature": 0.7, "top_p": 0.9}
    both_ways(server, lambda model: model.ask(messages, fields, 9, Caller()), extra, **profile)

    short, long = server.requests
    assert short.body == long.body
    assert short.headers["Authorization"] == long.headers["Authorization"] == "Bearer sk-the-key"


def test_replies_are_read_alike(server):
    def calling(**made):
        return {"message": {"tool_calls": [{"type": "function", **made}]}}

    replies = [
        "Plain.",
        "<think>Hm.</think>After a thought.",
        {"message": {"content": "A.", "reasoning": "By its new name."}},
        {"message": {"content": None, "reasoning_content": "Cut o"}, "finish_reason": "length"},
        [call("bash", command="ls"), ("bash", '{"command": "cut o')],
        calling(id="a", function={"name": "bash", "arguments": {"command": "ls"}}),
        calling(function={"name": "bash", "arguments": "{}"}),
        None,
    ]

    async def read_all(model):
        found = []
        for each in replies:
            server.script = lambda request, each=each: each
            reply = await model.attempt({"messages": HELLO}, 100, 100, Caller())
            kept, calls = NativeCalls([]).read(reply.message)
            calls = [(bool(each.id), each.name, each.arguments) for each in calls]
            said = kept["content"], kept.get("reasoning_content"), bool(reply.message)
            found.append((*said, calls, reply.truncated, reply.usage))
        return found

    server.usage |= {"prompt_tokens_details": {"cached_tokens": 60}}
    short, long = both_ways(server, read_all, price=(2, 10, 0.2))
    assert short == long
    assert short[0][-1].cost == pytest.approx((40 * 2 + 60 * 0.2 + 20 * 10) / 1e6)


def test_faults_mean_the_same():
    async def meanings(model):
        found = {}
        for fault in provider.faults:
            provider.play(Failure(fault, retry_after=0))
            try:
                await model.attempt({"messages": HELLO}, 100, 100, Caller())
            except ModelError as error:
                found[fault] = error.fault, error.maybe_billed, error.hint
        return found

    with Provider("openai") as provider:
        short, long = both_ways(provider, meanings, model="hosted_vllm/qwen", timeout=1)
    assert short == long
    assert len({fault for fault, *_ in short.values()}) >= 4


def test_each_wording_of_an_overflow_is_known_both_ways(server):
    wordings = [
        "This model's maximum context length is 4096 tokens.",
        "input length and `max_tokens` exceed context limit",
        "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
        "Input tokens exceed the configured limit of 4096 tokens.",
        "`inputs` tokens + `max_new_tokens` must be <= 4096",
        "Current length is 5000 while limit is 4096",
        "The maximum input length is 4096 tokens",
        "Input too long: 5000 input tokens, limit is 4096",
    ]

    async def meanings(model):
        for text in wordings:
            server.script = lambda request, text=text: Fault(400, text)
            with pytest.raises(ModelError) as caught:
                await model.attempt({"messages": HELLO}, 100, 100, Caller())
            assert caught.value.fault.name == "TOO_LONG", text

    both_ways(server, meanings)


def test_a_proxy_is_left_to_litellm(monkeypatch):
    profile = Profile(model="hosted_vllm/qwen", api_base="http://127.0.0.1:1/v1")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:2")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert not is_plain(profile)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert is_plain(profile)


@pytest.mark.slow
def test_the_short_way_does_not_load_litellm(server):
    code = f"""
import asyncio, sys, parallel_teams as pt
from parallel_teams.launch.start import run_here
task, settings = pt.Task(instruction="Count.", verify=lambda s: 1), {json.dumps(server.settings)}
run = asyncio.run(run_here(task, max_steps=1, price=(1, 1), max_cost=1, **settings))
assert run.best.score == 1 and "litellm" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("provider", ["hosted_vllm", "lm_studio", "litellm_proxy", "openai_like"])
def test_a_model_on_ones_own_server_needs_its_address(provider, monkeypatch):
    """Only the check before a launch is called, which sends nothing."""
    profile = Profile(model=f"{provider}/mine")
    with pytest.raises(SetupError, match="Give its address as api_base"):
        checked_listing(profile)
    monkeypatch.setenv(f"{provider.upper()}_API_BASE", "http://127.0.0.1:1/v1")
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "its-own")
    assert not checked_listing(profile)
