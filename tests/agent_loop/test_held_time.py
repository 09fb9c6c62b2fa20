"""An outage or our own queue is never passed off as a team's result."""

import asyncio
import time

import pytest
from helpers import Fault, call

import parallel_teams as pt
from parallel_teams.runs.folder import runs_in
from parallel_teams.runs.progress import summary
from parallel_teams.status import Stop, StopReason, team_ending


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("parallel_teams.team.run.HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr("parallel_teams.models.client._backoff", lambda state: 0.2)


@pytest.mark.slow
def test_an_outage_longer_than_minutes_is_off_the_clock_and_is_shown(
    server, task, tmp_path, capsys
):
    def script(request):
        if request.time < server.requests[0].time + 4:
            shown.add(summary(pt.load(runs_in(tmp_path / "runs")[0]).teams))
            return Fault(503, "The engines are down")
        return call("submit", answer="1")

    server.script, shown = script, set()
    run = server.run(task, team_size=2, minutes=3 / 60, max_steps=1)
    assert run.teams.select("status", "score", "detail").row(0) == ("finished", 1, None)
    assert run.teams["wait_seconds"][0] > 3
    assert any("model calls are failing: 503" in line and "engines" in line for line in shown)
    assert capsys.readouterr().err.count("A model call failed") == 1


@pytest.mark.slow
def test_an_outage_that_does_not_end_fails_the_team_with_its_wait_on_record(
    server, task, monkeypatch
):
    monkeypatch.setattr("parallel_teams.models.client.PATIENCE_SECONDS", 1.5)
    server.script = lambda request: Fault(429, "Busy")
    run = server.run(task, minutes=1 / 60)
    assert (run.status, run.teams["status"][0]) == ("failed", "failed")
    assert run.teams["wait_seconds"][0] > 0.5


@pytest.mark.parametrize("limit", [{"minutes": 0.005}, {"max_steps": 1}])
def test_a_team_that_never_gets_a_reply_is_no_sample(server, task, limit):
    server.script = lambda request: time.sleep(2 * ("minutes" in limit))  # and then no choices
    teams = server.run(task, **limit).teams
    assert teams["status"][0] == "failed"
    assert "no reply" in teams["detail"][0]


@pytest.mark.parametrize(
    ("share", "status", "warned"),
    [(0.1, "finished", False), (0.5, "finished", True), (0.9, "failed", True)],
)
def test_calls_unanswered_at_the_deadline_are_judged_by_their_share(share, status, warned):
    ending = team_ending([Stop(StopReason.MINUTES)], None, unanswered=share)
    assert (ending.status, bool(ending.detail)) == (status, warned)


def test_the_clock_stops_when_the_only_member_that_is_left_is_held():
    async def script(held, leaver):
        with held.agent.caller.waiting():
            await leaver.agent.leave(StopReason.MAX_STEPS)
            assert held.agent.team.clock() == held.agent.team.clock()

    asyncio.run(pt.rehearse(pt.Protocol(name="pair"), 2, script))


@pytest.mark.slow
def test_a_cap_that_lets_one_call_through_at_a_time_is_off_the_clock(server, task):
    server.script = lambda request: time.sleep(0.25) or "Hm."
    server.usage = {"prompt_tokens": 100, "completion_tokens": 1}
    run = server.run(
        task, team_size=4, minutes=1 / 60, price=(0, 1000), max_tokens=1000, max_cost=1.9
    )
    assert run.status == "finished"
    assert run.teams["wait_seconds"][0] > run.teams["seconds"][0]
