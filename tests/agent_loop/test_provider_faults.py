"""What each provider's errors, thinking and defaults need, in its own wire format."""

import re
import time
from datetime import date

import pytest
from helpers import ROOT, Fault, call, results
from providers import PROVIDERS, Failure, Provider, Reply, Thinking, ask, with_model

import parallel_teams as pt
from parallel_teams.budget.clock import Caller
from parallel_teams.models import faults
from parallel_teams.models._litellm import load_litellm

pytestmark = pytest.mark.usefixtures("no_backoff")
LS, PWD = call("bash", command="ls"), call("bash", command="pwd")
MEANINGS = {
    "TRANSIENT": "dropped broken blank_lines unavailable overloaded rate_limit in_flight_budget "
    "bedrock_tool_sequence",
    "TOO_LONG": "overflow vllm_overflow sglang_overflow request_too_large",
    "FILTERED": "content_filter azure_content_filter refusal blocked_prompt",
    "FATAL": "unauthorized no_credit spend_limit tier_spend_limit daily_quota",
}
MEANING = {name: meaning for meaning, names in MEANINGS.items() for name in names.split()}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", PROVIDERS)
def test_each_fault_is_told_apart(name, stream):
    async def meanings(model):
        found, request = {}, {"messages": [{"role": "user", "content": "You are agent 1."}]}
        for fault in expected:
            provider.play(Failure(fault, retry_after=0))
            with pytest.raises(faults.ModelError) as caught:
                await model.attempt(request, 100, 100, Caller())
            found[fault] = caught.value.fault.name
        return found

    with Provider(name) as provider:
        expected = {fault: MEANING[fault] for fault in provider.faults if fault in MEANING}
        if stream:
            expected |= dict.fromkeys(["cut_short", "error_in_200"], "TRANSIENT")
        assert with_model(provider, meanings, stream=stream) == expected


def test_geminis_delay_is_read_from_the_body():
    with Provider("gemini") as provider:
        provider.play(Failure("rate_limit", retry_after=1), LS)
        with_model(provider, ask)
    assert provider.requests[1].time - provider.requests[0].time >= 1


def test_a_filter_costs_one_agent_its_last_step_and_the_others_nothing(task):
    def script(request):
        if request.agent == 2 or "taboo" in request.text:
            return Failure("content_filter")
        first = request.agent == 1 and "that step was dropped" not in request.text
        return call("bash", command="echo taboo") if first else call("submit", answer="1")

    with Provider("anthropic") as provider:
        provider.script = script
        run = provider.run(task, team_size=3, max_steps=3)
    assert run.agents.select("steps", "score", "stop_reason").rows() == [
        (3, 1, "max_steps"),
        (3, 1, "max_steps"),
        (0, None, "refused"),
    ]
    assert run.status == "finished"


@pytest.mark.parametrize(("everyone", "meaning"), [(True, "FATAL"), (False, "FILTERED")])
def test_an_unclear_refusal_is_the_runs_only_if_a_bare_request_gets_it(server, everyone, meaning):
    server.script = lambda request: Fault(400, "Something new")
    later = server.script if everyone else server.probe
    server.probe = lambda r: later(r) if len(server.probes) > 1 else Fault(429, "Busy")
    with pytest.raises(faults.ModelError) as caught:
        with_model(server, ask)
    assert caught.value.fault.name == meaning


@pytest.mark.parametrize("stream", [False, True])
def test_half_a_surrogate_pair_in_the_reasoning_is_no_fault(task, stream):
    with Provider("openai") as provider:
        provider.play(Failure("surrogate", Reply(Thinking("Hm."), LS)), LS)
        run = provider.run(task, max_steps=2, stream=stream)
    assert (run.status, len(run.steps), len(provider.requests)) == ("finished", 2, 4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["anthropic", "openrouter", "gemini"])
def test_thinking_goes_back_whole_and_in_order_and_survives_compaction(task, name, stream):
    """The server refuses thinking that is out of order, lost, or signed for another history."""
    with Provider(name) as provider:
        thought = Reply(Thinking("One."), "First.", LS, Thinking("Two."), "Second.", PWD)
        provider.play(*[thought] * 8, Failure("overflow"), thought)
        run = provider.run(task, max_steps=10, stream=stream)
    assert [r.fault for r in provider.requests if r.fault] == ["overflow"]
    assert (run.status, len(run.steps), len(provider.summaries)) == ("finished", 10, 1)


def test_ollama_is_told_its_window():
    with Provider("ollama") as provider:
        with_model(provider, lambda model: ask(model, text="x" * 40_000))
    assert not provider.requests[0].truncated


def test_a_reasoning_model_has_room_to_think_and_an_unknown_one_is_given_it():
    async def thrice(model):
        return [(await ask(model)).truncated for _ in range(3)]

    with Provider("openai") as provider:
        provider.play(Reply(LS, tokens=20_000))
        assert with_model(provider, thrice) == [False] * 3
        assert with_model(provider, thrice, model="hosted_vllm/qwen") == [True, True, False]
        assert with_model(provider, thrice, max_tokens=9000) == [True] * 3


def test_the_default_room_for_a_reply_gives_way_to_a_rate_limit():
    with Provider("openai") as provider:
        provider.script = lambda r: Failure("request_too_large") if r.cap > 30_000 else LS
        with_model(provider, ask)
    assert [request.cap for request in provider.requests] == [32_768, 16_384]


def test_a_history_is_compacted_before_the_dearer_price_begins():
    async def room(model):
        return model.window.room

    with Provider("gemini") as provider:
        assert with_model(provider, room) == provider.prices.long_after
        assert with_model(provider, room, context=500_000, max_tokens=1000) == 499_000


def test_the_trial_call_honours_timeout(server, task):
    server.probe = lambda request: time.sleep(2)
    with pytest.raises(ValueError, match=r"did not answer a trial call in 0\.3 s"):
        server.run(task, timeout=0.3)


@pytest.mark.slow
def test_a_model_that_calls_no_tool_gets_json_calls_or_no_run(server, task, capsys):
    submit = '{"tool": "submit", "args": {"answer": "4"}}'
    server.script = server.probe = lambda r: submit if "response_format" in r.body else "Gladly."
    run = server.run(task, max_steps=1)
    assert (run.best.score, '"score": 4.0' in results(run)[0]) == (4, True)
    assert 'will use tool_calls="json"' in capsys.readouterr().err
    server.probe = lambda request: LS  # a resume keeps the format that the history is in
    assert len(pt.resume(run, max_steps=2, progress=False).submissions) == 2
    server.probe = server.script
    with pytest.raises(ValueError, match="calls no tool, even when it is required to"):
        server.run(task, tool_calls="native")


def test_a_retired_model_gets_a_warning(server, capsys):
    with_model(server, ask, model="openai/gpt-5")
    assert "openai/gpt-5 was due to retire on 2026-12-11" in capsys.readouterr().err


def test_our_examples_name_no_retired_model():
    files = [ROOT / "README.md", ROOT / "settings.ini", *ROOT.glob("docs/**/*.md")]
    text = "".join(file.read_text() for file in [*files, *ROOT.glob("nbs/**/*.ipynb")])
    names = set(re.findall(r"\b(?:openai|anthropic)/((?:gpt|claude)[\w.-]*\w)", text))
    assert names
    for name in names:
        last_day = load_litellm().model_cost[name].get("deprecation_date", "9999")
        assert last_day > date.today().isoformat(), name
