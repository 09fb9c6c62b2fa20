"""On a timed task, luck does not win. The noise is scripted, so no test depends on a clock."""

import asyncio
import json
import time
from pathlib import Path

import psutil
import pytest
from helpers import call, count_task, results, until

import parallel_teams as pt
from parallel_teams.runs.winner import describe
from parallel_teams.verifier.remeasure import Finalist, remeasure


def noisy_task(**settings):
    """An answer is [its true time, a name]. Its first timing is half of that if its name is odd."""
    log, gate = Path("draws").absolute(), Path("gate").absolute()

    def verify(submission):
        seconds, name = json.loads(text := (submission.path / "answer.json").read_text())
        earlier = log.read_text().splitlines() if log.exists() else []
        while gate.exists() and earlier.count(text) == int(gate.read_text()):
            gate.with_suffix(".reached").touch()
            time.sleep(0.02)
        with log.open("a") as file:
            print(text, file=file)
        lucky = name % 2 and text not in earlier
        return seconds * (0.5 if lucky else 1 + (earlier.count(text) * 7 + name) % 5 / 100)

    usual = {
        "timed": True,
        "direction": "min",
        "floor": 99,
        "workspace": {"answer.json": "[10, 0]"},
    }
    return count_task(verify=verify, **usual | settings)


def submit(*answers):
    return [call("submit", answer=json.dumps(answer)) for answer in answers]


def test_lucky_draws_win_neither_a_team_nor_the_run(server):
    server.play(submit([10, 1], [10, 3], [9, 2], [10, 1], [10, 0]))
    run = server.run(noisy_task(), teams=2, max_steps=1, max_live_agents=1)
    told = [json.loads(text.split("\n")[0])["score"] for text in results(run)]
    assert told == [5, 5, 9.18, 5, 10]  # the last two were not drawn again

    best, teams = run.best, run.teams
    assert (best.path / "answer.json").read_text() == "[9, 2]"
    assert 9 < best.interval[0] < best.score < best.interval[1] < 9.36
    assert best.improved
    assert best.gain_interval[0] < best.starter_score - best.score < best.gain_interval[1]
    assert teams["score"].is_between(9, 9.36).all()
    assert (teams["score_low"] < teams["score"]).all()
    assert pt.load(run.pack("copy")).best == best


@pytest.mark.parametrize("answer", [[10, 1], [10, 0]], ids=["a lucky twin", "the starter"])
def test_no_gain_is_claimed_and_no_target_met_by_luck(server, answer):
    server.play(submit(answer), "Done.")
    run = server.run(noisy_task(), max_steps=2, target=6)
    assert (run.best.improved, run.teams["steps"][0]) == (False, 2)
    assert run.best.score > 10
    assert "no gain" in describe(run.best).lower()


@pytest.mark.chaos
def test_a_final_round_that_was_killed_is_held_at_the_resume(server):
    server.play(submit([9, 1]))
    Path("gate").write_text("8")  # one live draw, five for the team and one held out come first
    run = pt.start(noisy_task(), max_steps=1, **server.settings)
    until(Path("gate.reached").exists)

    psutil.Process(run.pid).kill()
    until(lambda: run.status == "dead")
    assert (run.best.improved, run.best.interval) == (None, None)
    assert "may be luck" in describe(run.best)
    Path("gate").unlink()
    assert pt.resume(run, progress=False).best.improved


def test_with_remeasure_off_the_run_warns_and_claims_nothing(server):
    server.play(submit([10, 1]))
    run = server.run(noisy_task(), max_steps=1, remeasure=0)
    with pytest.warns(UserWarning, match="were not measured again"):
        run.wait(progress=False)
    assert (run.best.score, run.best.improved) == (5, None)


def test_a_flaky_finalist_gives_way_and_a_steady_score_takes_few_draws():
    draws = []

    async def draw(files):
        draws.append(files)
        return {"steady": 2.0, "starter": 1.0}.get(files, 3.0 if draws.count(files) < 2 else None)

    finalists = [Finalist(3.0, lambda: "flaky"), Finalist(2.0, lambda: "steady")]
    place, found = asyncio.run(remeasure(finalists, "starter", draw, "max", pairs=10))
    assert (place, found.interval, found.gain_interval) == (1, (2, 2), (1, 1))
    assert draws.count("steady") == 1 + 3  # one round of ranking, and the fewest pairs
    assert asyncio.run(remeasure(finalists[:1], None, draw, "max", pairs=10)) is None
