"""An outage or our own queue is never passed off as a team's result."""

import time

import pytest
from helpers import Fault, call

import parallel_teams as pt
from parallel_teams.runs.folder import runs_in
from parallel_teams.runs.handle import summary


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("parallel_teams.team.run.HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr("parallel_teams.models.client._backoff", lambda state: 0.2)


def test_an_outage_longer_than_minutes_is_off_the_clock_and_is_shown(
    server, task, tmp_path, caplog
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
    assert caplog.text.count("A model call failed") == 1


def test_an_outage_that_does_not_end_fails_the_team_with_its_wait_on_record(
    server, task, monkeypatch
):
    monkeypatch.setattr("parallel_teams.models.client.PATIENCE_SECONDS", 1.5)
    server.script = lambda request: Fault(429, "Busy")
    run = server.run(task, minutes=1 / 60)
    assert (run.status, run.teams["status"][0]) == ("failed", "failed")
    assert run.teams["wait_seconds"][0] > 0.5


def test_a_team_that_never_gets_a_reply_is_no_sample(server, task):
    server.script = lambda request: time.sleep(2)
    teams = server.run(task, minutes=0.005).teams
    assert teams["status"][0] == "failed"
    assert "no reply" in teams["detail"][0]


def test_a_cap_that_lets_one_call_through_at_a_time_is_off_the_clock(server, task):
    server.script = lambda request: time.sleep(0.25) or "Hm."
    server.usage = {"prompt_tokens": 100, "completion_tokens": 1}
    run = server.run(
        task, team_size=4, minutes=1 / 60, price=(0, 1000), max_tokens=1000, max_cost=1.9
    )
    assert run.status == "finished"
    assert run.teams["wait_seconds"][0] > run.teams["seconds"][0]
