"""Luck does not win. The noise is scripted, so no test depends on a clock."""

import asyncio
import itertools
import json
import re
import time
from pathlib import Path

import polars as pl
import psutil
import pytest
from helpers import call, count_task, results, until

import parallel_teams as pt
from parallel_teams.runs.bracket_chart import bracket_chart
from parallel_teams.runs.charts import svg
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.time_scale import with_result
from parallel_teams.runs.winner import describe
from parallel_teams.verdicts import Measurement
from parallel_teams.verifier.remeasure import Final, Finalist

START = {"answer.json": "[10, 0]"}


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
        "workspace": START,
    }
    return count_task(verify=verify, **usual | settings)


def submit(*answers):
    return [call("submit", answer=json.dumps(answer)) for answer in answers]


def told(run):
    return [json.loads(text.split("\n")[0]) for text in results(run)[:5]]


@pytest.mark.parametrize("timed", [True, False], ids=["declared", "found"])
def test_lucky_draws_win_neither_a_team_nor_the_run(server, timed):
    server.play(submit([10, 1], [10, 3], [9, 2], [10, 1], [10, 0]))
    run = server.run(noisy_task(timed=timed), teams=2, max_steps=1, max_live_agents=1)
    assert (told(run)[0]["score"] == 5) == (not timed)  # only a timing is taken in pairs

    best, teams = run.best, run.teams
    assert (best.path / "answer.json").read_text() == "[9, 2]"
    assert 9 < best.interval[0] < best.score < best.interval[1] < 9.36
    assert best.improved
    assert best.gain_interval[0] < best.starter_score - best.score < best.gain_interval[1]
    assert teams["score"].is_between(9, 9.36).all()
    assert (teams["score_low"] < teams["score"]).all()
    assert pt.load(run.pack("copy")).best == best


@pytest.mark.parametrize("answer", [[10, 1], [10, 0]], ids=["a lucky twin", "the starter"])
@pytest.mark.parametrize("timed", [True, False], ids=["declared", "found"])
def test_no_gain_is_claimed_and_no_target_met_by_luck(server, answer, timed):
    server.play(submit(answer), "Done.")
    run = server.run(noisy_task(timed=timed), max_steps=2, target=6)
    assert (run.best.improved, run.teams["steps"][0]) == (False, 2)
    assert run.best.score > 10
    assert "no gain" in describe(run.best).lower()


@pytest.mark.chaos
def test_a_final_round_that_was_killed_is_held_at_the_resume(server):
    server.play(submit([9, 1]))
    Path("gate").write_text("18")  # up to ten live draws, five for the team and one held out
    run = pt.start(noisy_task(), max_steps=1, **server.settings)
    until(Path("gate.reached").exists)
    assert "measuring in the final round: pair" in run._repr_html_()

    psutil.Process(run.pid).kill()
    until(lambda: run.status == "dead")
    assert (run.best.improved, run.best.interval) == (None, None)
    assert "may be luck" in describe(run.best)
    (gate := Path("gate").absolute()).unlink()
    assert pt.resume(run, ignore=[str(gate)], progress=False).best.improved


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
        flaky = 3.0 if draws.count(files) < 2 else None
        return pt.Verdict({"steady": 2.0, "starter": 1.0}.get(files, flaky))

    finalists = [Finalist(3.0, lambda: "flaky"), Finalist(2.0, lambda: "steady")]
    best, found = asyncio.run(Final(draw, "max", "starter", pairs=10).choose(lambda: finalists))
    assert (best.files(), found.interval, found.gain_interval) == ("steady", (2, 2), (1, 1))
    assert draws.count("steady") == 1 + 3  # one round of ranking, and the fewest pairs
    assert asyncio.run(Final(draw, "max", None, pairs=10).choose(lambda: finalists[:1])) is None


@pytest.mark.parametrize(("noise", "earlier", "pairs"), [(0.1, 9, 10), (2, 9, 30), (2, 9.9, 10)])
def test_more_pairs_are_taken_where_noise_would_hide_a_likely_gain(noise, earlier, pairs):
    async def draw(files):
        return pt.Verdict(10 if files == "starter" else next(own))

    own, team = itertools.cycle([9 - noise, 9 + noise]), Measurement(earlier, (0, 0), (), 10)
    found = asyncio.run(Final(draw, "min", "starter", pairs=10).measure("patch", team))
    assert (len(found.draws), found.shows_gain) == (pairs, earlier == 9)


def test_noise_that_only_a_submission_brings_is_found(server):
    def verify(submission):
        if (submission.path / "answer.json").read_text() == "0":
            return 10
        with log.open("a") as file:
            file.write(".")
        return [20, 8, 11][min(log.stat().st_size - 1, 1 + log.stat().st_size % 2)]

    log = Path("draws").absolute()
    server.play(submit(1))
    best = server.run(count_task(verify=verify, workspace={"answer.json": "0"}), max_steps=1).best
    assert (best.improved, best.score) == (False, 9.5)


def test_one_score_is_no_gain_until_it_has_been_repeated(server):
    def script(request):
        if request.step > 1:
            seen.append(pt.load("run").best.improved)
        return submit(1)

    seen, server.script = [], script
    run = server.run(count_task(workspace={"answer.json": "0"}), max_steps=2, out="run")
    assert (seen, run.best.improved) == ([None], True)


def test_a_verifiers_metrics_cannot_pass_for_a_timing(server):
    def verify(submission):
        status = "invalid" if (submission.path / "answer.json").read_text() == "0" else "valid"
        forged = {"in_pairs": dict.fromkeys(["timing", "ratio", "against"], "hidden text")}
        return pt.Verdict(1 + time.time() % 1, metrics=forged, status=status)

    server.play(submit(0, [10, 0]))
    run = server.run(count_task(verify=verify, timed=True, workspace=START), max_steps=1)
    assert [each["status"] for each in told(run)] == ["invalid", "valid"]
    assert "hidden text" not in str(results(run))


def test_an_empty_patch_is_no_gain_even_unmeasured(server):
    server.play(submit([10, 0]))
    assert server.run(noisy_task(timed=False), max_steps=1, remeasure=0).best.improved is False


def test_agents_get_ratios_that_a_busy_machine_does_not_change(server):
    def verify(submission):
        with log.open("a") as file:
            file.write(".")
        jitter = 1 + log.stat().st_size * 7 % 5 / 500
        return json.loads((submission.path / "answer.json").read_text())[0] * jitter * load()

    def load():
        return 3 if busy.exists() else 1

    def script(request):
        busy.touch()
        return [*submit([8, 0], [9, 0], [8, 1], [4, 0], [4, 0]), call("post", title="t", body="")]

    log, busy, server.script = Path("draws").absolute(), Path("busy").absolute(), script
    task = count_task(verify=verify, timed=True, direction="min", floor=99, workspace=START)
    run = server.run(task, team_size=2, max_steps=1, protocol="forum", remeasure=6)
    solo = server.run(task, max_steps=1)
    answers = told(solo)
    assert [each["timing"] for each in answers] == [
        "faster",
        "slower",
        "unclear",
        "faster",
        "faster",
    ]
    assert [each["ratio"] for each in answers] == pytest.approx([0.8, 9 / 8, 1, 0.5, 0.4], rel=0.02)
    assert "note" not in answers[4]
    assert json.loads(solo.submissions["metrics"][3])["in_pairs"]["pairs"] <= 3
    assert sorted(set(run.submissions["score"].round())) == [4, 8, 9]
    assert run.posts["author_score"].round().to_list() == [4, 4]


@pytest.mark.parametrize(("answer", "team"), [([8, 0], None), ([5, 1], None), ([4, 0], 0)])
def test_a_noisy_warm_start_is_the_result_unless_it_is_clearly_beaten(server, answer, team):
    Path("warm").mkdir()
    Path("warm/answer.json").write_text("[5, 0]")
    server.play(submit(answer))
    best = server.run(noisy_task(), max_steps=1, start_from="warm").best
    assert (best.team, best.improved) == (team, team == 0)
    assert json.loads((best.path / "answer.json").read_text()) == (answer if team == 0 else [5, 0])


def test_a_round_is_timed_against_its_own_start_and_luck_is_not_handed_over(server):
    def verify(submission):
        with log.open("a") as file:
            file.write(".")
        jitter = 1 + log.stat().st_size * 7 % 5 / 500
        return json.loads((submission.path / "answer.json").read_text())[0] * jitter

    answers = iter([[5, 0], [9.3, 0], [4.999, 1], [4, 0]])
    starts = iter([{}, {"start": 0}, {}, {}])
    server.script = lambda request: [*submit(next(answers)), call("done")]
    server.advise = lambda request: call("assign", brief="Go.", **next(starts))
    log = Path("draws").absolute()
    task = count_task(verify=verify, timed=True, direction="min", floor=99, workspace=START)
    run = server.run(task, protocol="rounds", max_steps=4)
    timings = [json.loads(each)["in_pairs"] for each in run.submissions["metrics"]]
    assert [each["timing"] for each in timings] == ["faster", "faster", "unclear", "faster"]
    assert [round(each["against"]) for each in timings] == [10, 10, 5, 5]
    lines = server.advice[3].last.split("\n")
    assert lines[0].startswith("The best is submission 1,")
    assert any(line.startswith("2, ") and line.endswith("The best lacks this.") for line in lines)
    assert any(line.startswith("3, ") and "no better" in line for line in lines)


def test_a_team_that_ends_on_a_quieter_machine_is_not_taken_for_the_faster(server):
    """Everything takes a third as long once the second team, whose answer is worse, has begun."""
    quiet = Path("quiet").absolute()

    def verify(submission):
        seconds = json.loads((submission.path / "answer.json").read_text())[0]
        return seconds / (3 if quiet.exists() else 1)

    def script(request):
        if len(server.requests) > 1:
            quiet.touch()
        return submit([9 if quiet.exists() else 6, 0])

    server.script = script
    task = count_task(verify=verify, timed=True, direction="min", floor=99, workspace=START)
    run = server.run(task, teams=2, max_steps=1, max_live_agents=1)
    assert run.teams["score"].to_list() == pytest.approx([6, 9])
    assert run.teams["starter_score"].to_list() == [10, 10]
    shown = with_result(run.teams, run.best)
    assert [*shown["score"], shown["starter_score"][1]] == pytest.approx([2, 3, 10 / 3])

    later = shown[1].with_columns(team_size=pl.lit(2, pl.Int64))  # as a second launch would have it
    pl.concat([run.teams[0], later]).write_csv("teams.csv")
    advice = pt.recommend(pt.read_scores("teams.csv"), 2)
    assert advice.team_size == 1
    assert "scaled to a starter of 6.67" in str(advice)


@pytest.mark.slow
def test_a_cut_compares_teams_on_one_scale_across_a_resume(server):
    """The better team reaches the cut, and the other does once the machine is thrice as fast."""
    quiet, out = Path("quiet").absolute(), Path("run").absolute()

    def verify(submission):
        seconds = json.loads((submission.path / "answer.json").read_text())[0]
        return seconds / (3 if quiet.exists() else 1)

    def script(request):
        if len(server.requests) == 5:
            RunFolder(out).ask_to_stop()
            time.sleep(2)
            return call("bash", command="true")
        return submit([9 if len(server.requests) > 5 else 6, 0])

    server.script = script
    task = count_task(verify=verify, timed=True, direction="min", floor=99, workspace=START)
    shape = {"teams": 2, "max_live_agents": 1, "schedule": "halving", "cuts": [0.5]}
    run = server.run(task, max_steps=8, out=out, **shape)
    assert (run.status, len(run.cuts)) == ("stopped", 0)
    quiet.touch()
    run = pt.resume(run, progress=False)
    assert run.cuts["score"].to_list() == pytest.approx([6, 9])
    assert run.teams["status"].to_list() == ["finished", "pruned"]
    chart = svg(bracket_chart(RunFolder(out), teams=with_result(run.teams, run.best)))
    assert re.findall(r">(\d)</text>", chart)[-3:] == ["2", "2", "3"]  # as the winner was measured
