"""Wherever a seeded search is stopped, a resume ends with the scores of an undisturbed run."""

import asyncio
import random
import time

import pytest
from helpers import hill_task, search_here, until

import parallel_teams as pt
from parallel_teams.budget.resources import Resources
from parallel_teams.launch.resume import restart
from parallel_teams.launch.runner import execute_run
from parallel_teams.launch.saved import load_launch
from parallel_teams.runs.folder import RunFolder
from parallel_teams.status import Status, StopReason
from parallel_teams.team.agent import Agent

STEPS, CUTS = 8, (2, 4)
SHAPE = {"teams": 4, "team_size": 2, "max_steps": STEPS, "cuts": [0.25, 0.5], "seed": 3}
SHAPE |= {"copy_probability": 0.6}
PROTOCOLS = "forum", "verified", "verified_ideas", "orchestrated"


def outcome(run):
    scores = run.submissions.select("team", "agent", "step", "score").sort("*")
    posts = run.posts.select("team", "id", "agent", "body")
    return scores.rows(), posts.rows(), run.cuts.rows(), run.agents["steps"].to_list()


def resume_here(run, **changes):
    folder = RunFolder(run.path)
    launch = load_launch(folder, changes)
    with folder.reclaim():
        asyncio.run(execute_run(folder, launch.task, launch.settings, changes))


@pytest.fixture
def moments(monkeypatch):
    """The run is stopped at the first of these, which is then taken off the list.

    One is a cut's number, or a step with whether its first submission has its verdict yet.
    """
    pending, running = [], []
    init, call, record = Resources.__init__, Agent.call, RunFolder.record

    def reach(moment):
        if pending[:1] == [moment] and not running[-1].stop_asked:
            pending.pop(0)
            running[-1].stop(StopReason.STOPPED)

    def noting(self, **arguments):
        init(self, **arguments)
        running.append(self)

    async def calling(self, name, arguments):
        if name == "submit":
            reach((self.step, "sent"))
        result = await call(self, name, arguments)
        if name == "submit":
            reach((self.step, "scored"))
        return result

    def recording(self, status, *arguments, **more):
        record(self, status, *arguments, **more)
        if status == Status.CUT:
            reach(more["cut"].number)

    monkeypatch.setattr(Resources, "__init__", noting)
    monkeypatch.setattr(Agent, "call", calling)
    monkeypatch.setattr(RunFolder, "record", recording)
    return pending


def assert_stops_change_nothing(stops, moments, **settings):
    calm = search_here(hill_task(), **SHAPE, **settings)
    moments += stops
    run = search_here(hill_task(), **SHAPE, **settings)
    while run.status == "stopped":
        resume_here(run)
    assert (run.status, moments) == ("finished", [])
    assert outcome(run) == outcome(calm)


@pytest.mark.slow
def test_a_stop_just_after_a_cut_changes_no_score(moments):
    assert_stops_change_nothing([(CUTS[0] + 1, "sent")], moments, schedule="tournament")


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("schedule", ["halving", "tournament"])
@pytest.mark.parametrize("when", ["sent", "scored"])
def test_stops_before_at_and_after_each_cut_change_no_score(when, schedule, protocol, moments):
    stops = [(1, when), (2, when), 1, (3, when), (4, when), 2, (5, when), (STEPS, when)]
    assert_stops_change_nothing(stops, moments, schedule=schedule, protocol=protocol)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_target_that_is_met_and_then_raised_changes_no_score(protocol):
    shape = SHAPE | {"schedule": "tournament", "protocol": protocol}
    calm = search_here(hill_task(), **shape)
    target = calm.submissions.filter(step=CUTS[0] + 1)["score"].max()
    run = search_here(hill_task(), target=target, **shape)
    assert run.best.score >= target
    assert len(run.steps) < len(calm.steps)
    resume_here(run, target=1000)
    assert outcome(run) == outcome(calm)


@pytest.mark.chaos
def test_a_runner_that_is_stopped_after_each_cut_ends_as_an_undisturbed_one():
    shape = {"budget": 24, "team_size": 3, "schedule": "tournament", "max_steps": 120, "seed": 3}
    run, rng = pt.start("groundwater", harness="search", **shape), random.Random(0)
    for cut in (1, 2, 3):
        until(lambda: cut in run.cuts["cut"])  # noqa: B023
        time.sleep(rng.uniform(0, 0.05))
        restart(run.stop())
    assert outcome(run.wait(progress=False)) == outcome(search_here("groundwater", **shape))
