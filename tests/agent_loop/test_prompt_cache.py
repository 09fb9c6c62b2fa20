"""Cache keys and lifetimes, what they cost, and what a user is shown."""

import asyncio
import threading
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import call, until
from providers import Provider, Reply, with_model

import parallel_teams as pt
from parallel_teams.budget.clock import Caller
from parallel_teams.budget.resources import OutOfMoney
from parallel_teams.models.prices import Pricing
from parallel_teams.models.prompt_cache import FOR_AN_HOUR, AgentCache
from parallel_teams.models.request import Response
from parallel_teams.runs import frames
from parallel_teams.runs.cache_use import cache_warnings
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.progress import summary, watch
from parallel_teams.settings.profile import Profile
from parallel_teams.widgets.monitor import _heading, agent_states, leaderboard

LS = call("bash", command="ls")
CACHES = {"price": (2, 10, 0.2)}


def keys(provider):
    return {r.body.get("prompt_cache_key") for r in provider.requests if r.agent is not None}


@pytest.mark.parametrize("name", ["openai", "responses"])
def test_each_agent_of_each_run_has_a_key_of_its_own(task, name):
    with Provider(name) as provider:
        provider.run(task, teams=2, team_size=2, max_steps=2)
        assert len(keys(provider)) == 4
        provider.run(task, max_steps=1)
        assert len(keys(provider)) == 5
        provider.requests.clear()
        provider.run(task, max_steps=1, extra={"prompt_cache_key": "mine"})
        assert keys(provider) == {"mine"}


@pytest.mark.slow
def test_a_key_outlasts_a_resume(task):
    with Provider("responses") as provider:
        run = pt.resume(provider.run(task, max_steps=1), max_steps=2, progress=False)
    assert (len(run.steps), len(keys(provider))) == (2, 1)


def test_a_wait_in_the_queue_counts_as_a_gap():
    cache = AgentCache("any")
    for now, waited in [(0, 0), (10, 400)]:
        assert not cache.asking(now)[FOR_AN_HOUR]
        cache.answered(waited)
    assert cache.asking(420)[FOR_AN_HOUR]


@pytest.mark.parametrize("name", ["anthropic", "openrouter"])
def test_only_an_agent_with_a_long_gap_asks_for_an_hour(task, monkeypatch, name):
    def script(request):
        if (request.agent, request.step) == (0, 2):
            clock.now += 360
        return Reply(LS, written=10**6)

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("parallel_teams.harnesses._conversation.time", clock)
    with Provider(name) as provider:
        provider.script = script
        run = provider.run(task, max_steps=4)
        assert run.cost == pytest.approx(provider.billed)
        provider.play(LS)
        provider.run(task, max_steps=3)
    markers = [r.text.count('"ttl": "1h"') for r in provider.requests if r.agent is not None]
    assert markers == [0, 0, 2, 2, 0, 0, 0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("price", [None, (2, 10, 0.1)])
def test_writes_for_an_hour_are_billed_as_such_and_keep_to_the_cap(stream, price):
    async def agent(model):
        messages = [{"role": "user", "content": "You are agent 1. " + "x" * 40_000}]
        with suppress(OutOfMoney):
            while True:  # the ceiling is nearly exact, as it is late in a long history
                reply = await model.ask(messages, {FOR_AN_HOUR: True}, 10_200, Caller())
                bills.append(reply.usage)

    bills = []
    with Provider("anthropic") as provider:
        provider.play(Reply("Hm.", written=10**6))
        settings = {"max_tokens": 100, "stream": stream, "price": price}
        with_model(provider, lambda m: asyncio.gather(agent(m), agent(m)), 0.19, **settings)
    assert 0.16 < provider.billed <= 0.19
    assert sum(bill.cost for bill in bills) == pytest.approx(provider.billed)
    assert all(bill.cost <= bill.reserved for bill in bills)


def test_a_reply_that_gives_no_lifetime_is_billed_as_was_asked():
    details = SimpleNamespace(cache_creation_tokens=1000)
    used = SimpleNamespace(prompt_tokens=1000, completion_tokens=0, prompt_tokens_details=details)
    pricing, response = Pricing(Profile(model="claude", price=(1000, 0)), {}), Response(usage=used)
    assert pricing.usage(response, 1).cost == 1.25
    assert pricing.usage(replace(response, for_an_hour=True), 1).cost == 2


def bill(server, cached, tokens=10_000):
    details = {"prompt_tokens_details": {"cached_tokens": cached}}
    server.usage = {"prompt_tokens": tokens, "completion_tokens": 1} | details


def test_the_cached_share_is_in_the_frames_the_line_and_the_lab(server, task):
    bill(server, 9000)
    run = server.run(task, team_size=2, max_steps=1, **CACHES)
    assert [*run.teams["cached_share"], *run.agents["cached_share"]] == [0.9] * 3
    assert "90% of input cached" in summary(run.teams)
    plan = RunFolder(run.path).manifest()
    for table in leaderboard(plan, run.teams, 0), agent_states(plan, run.teams, run.agents, 0):
        assert "<th>cached</th>" in table
        assert "<td>90%</td>" in table


@pytest.mark.parametrize(
    ("cached", "tokens", "price", "warns"),
    [
        (1000, 10_000, (2, 10, 0.2), True),
        (6000, 10_000, (2, 10, 0.2), False),
        (0, 900, (2, 10, 0.2), False),  # too short to be cached
        (0, 10_000, (2, 10), False),  # a hit would save nothing
    ],
)
def test_only_misses_that_cost_money_are_warned_of(server, task, cached, tokens, price, warns):
    bill(server, cached, tokens)
    run = server.run(task, team_size=2, max_steps=6, price=price)
    found = list(cache_warnings(RunFolder(run.path), run.teams))
    assert ["hosted_vllm/scripted is missing: only 10%" in text for text in found] == [True] * warns


@pytest.mark.slow
def test_misses_are_told_while_the_run_is_live(server, task, capsys):
    def script(request):
        if request.step == 12:
            until(release.is_set)
        return call("bash", command="true")

    bill(server, 0)
    server.script, release = script, threading.Event()
    run = pt.start(task, **server.settings, max_steps=12, **CACHES)
    folder = RunFolder(run.path)
    until(lambda: len(run.steps) == 11)
    with pytest.raises(TimeoutError):
        watch(folder, "lines", timeout=0)
    assert capsys.readouterr().err.count("is missing: only 0%") == 1
    assert "is missing" in _heading(folder, frames.teams(folder), "running", live=True)
    release.set()
    with pytest.warns(UserWarning, match="is missing"):
        run.wait(progress=False)
