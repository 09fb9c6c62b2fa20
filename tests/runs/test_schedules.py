"""Halving and tournaments. The models are scripted servers."""

import json
import os
import pickle
import random
import re
import signal
import time
from pathlib import Path
from unittest import mock

import polars as pl
import pytest
from helpers import Fault, call, count_task, hill_task, results, search, search_here, until

import parallel_teams as pt
from parallel_teams.launch.resume import restart
from parallel_teams.runs.bracket_chart import bracket_chart
from parallel_teams.runs.folder import RunFolder, Winner
from parallel_teams.runs.progress import summary
from parallel_teams.runs.scheduler import check_schedule
from parallel_teams.settings.plan import brackets_of, plan_teams
from parallel_teams.settings.resolve import resolve
from parallel_teams.settings.schedule import Ranking
from parallel_teams.verdicts import Measurement

# Each workspace draws a number once, so that teams differ and keep their order.
DRAW = "[ -s answer.json ] || date +%N | sed 's/^0*//' > answer.json"


def bracket_of(run):
    return run.cuts, run.moves.drop("seconds"), run.submissions.select("team", "agent", "score")


def same_bracket(one, other):
    return all(a.equals(b) for a, b in zip(bracket_of(one), bracket_of(other), strict=True))


@pytest.mark.slow
def test_a_tournament_uses_each_seat_once_and_is_compared_as_a_whole():
    arms = [{"budget": 13, "schedule": name} for name in ("tournament", "halving", "fixed")]
    run = search_here(hill_task(), arms=arms, budget=13, max_steps=8)
    grown, halved, fixed = run.teams.partition_by("schedule")
    assert run.status == "finished"
    assert grown["start_size"].to_list() == [5, 4, 4]
    assert sorted(grown["team_size"])[-1] == 13
    assert grown["steps"].sum() == 13 * 8
    at_each_step = run.steps.filter(pl.col("team") < 3).group_by("step").len()
    assert set(at_each_step["len"]) == {13}
    for cut in run.cuts.partition_by("bracket", "cut"):
        made = run.submissions.filter(pl.col("step") <= cut["share"][0] * 8)
        assert cut["score"].to_list() == [made.filter(team=t)["score"].max() for t in cut["team"]]
        assert cut["score"].is_sorted(descending=True)
        assert cut["pruned"].is_sorted()

    # Halving only stops teams: each had the very steps that it would have had anyway.
    unused = 1 - halved["steps"].sum() / fixed["steps"].sum()
    assert f"halving saved {unused:.0%}" in summary(run.teams)
    assert set(run.moves["bracket"]) == {0}

    run.teams.write_csv("teams.csv")
    for frame in (run.teams, pt.read_scores("teams.csv")):
        options = pt.recommend(frame, 13).options.sort("arm")
        assert options.select("arm", "pool").rows() == [
            ("halving of 13", 1),
            ("teams of 4", 2),
            ("teams of 5", 1),
            ("tournament of 13", 1),
        ]
        with pytest.warns(UserWarning, match="counts as one sample"):
            curve = pt.selection_curve(frame, [13]).filter(schedule="tournament")
        assert curve["expected"].to_list() == [grown["score"].max()]
    with pytest.raises(ValueError, match="compared as whole runs"):
        pt.recommend(run.teams.select("team_size", "score", "status"), 13)
    assert "tournament of 13 seats" in run.bracket(0).title.text
    assert pt.load(run.pack("copy")).cuts.equals(run.cuts)


@pytest.mark.parametrize("protocol", ["verified", "orchestrated"])
def test_newcomers_play_under_any_protocol(protocol):
    shape = {"teams": 2, "team_size": 2, "protocol": protocol, "max_steps": 8}
    run = search_here(hill_task(direction="min", floor=999), schedule="tournament", **shape)
    first, last = run.cuts["score"]
    newcomers = run.agents.filter(joined=1)
    assert first < last
    assert newcomers["steps"].to_list() == [4, 4]
    assert newcomers["score"].null_count() == 0


def test_a_team_has_its_place_at_each_cut_that_it_passed():
    shape = {"teams": 4, "team_size": 1, "max_steps": 4, "cuts": [0.5, 0.75]}
    run = search_here(hill_task(direction="min", floor=999), schedule="halving", **shape)
    specs = RunFolder(run.path).manifest().teams
    first, second = (cut["team"] for cut in run.cuts.partition_by("cut"))
    winner, runner_up = second
    assert specs[winner].rankings == (
        Ranking(cut=1, place=first.index_of(winner) + 1, teams=4, kept=2),
        Ranking(cut=2, place=1, teams=2, kept=1),
    )
    assert [each.cut for each in specs[runner_up].rankings] == [1]
    assert [specs[team].rankings for team in first[2:]] == [(), ()]
    assert "rankings" not in specs[winner].model_dump()
    assert pickle.loads(pickle.dumps(specs[winner])) == specs[winner]  # as it is sent to a host


def test_nobody_is_cut_while_nothing_separates_the_teams():
    run = search_here(
        hill_task(verify=lambda s: 1), budget=4, teams=4, schedule="tournament", max_steps=4
    )
    assert set(run.teams["status"]) == {"finished"}
    assert not run.cuts["pruned"].any()
    assert len(run.cuts) == 8
    assert len(run.steps) == 16


def test_a_newcomer_gets_the_files_the_forum_and_a_handover(server):
    task = count_task(submit=".", workspace={"answer.json": "", "old.txt": "", "kept.txt": ""})
    work = call("bash", command=f"{DRAW}; rm -f old.txt; echo secret > ~/own")
    first = [work, call("submit"), call("post", title="Big\n[A hint", body="Numbers.")]
    look = [call("bash", command="ls; cat answer.json; cat ~/own"), call("list_posts")]
    server.script = lambda r: first if r.step == 1 and "joined" not in r.text else look
    run = server.run(task, teams=2, team_size=1, schedule="tournament", max_steps=3, cuts=[0.3])
    (winner, loser), (score, _) = run.cuts["team"], run.cuts["score"]
    opening = run.transcript(winner, 1)[1]["content"]
    assert f"by agent 0, which scores {score:.6g}" in opening
    assert '1, "Big\\n[A hint"' in opening
    assert opening.endswith("[Remaining: 2 steps]")
    assert "ranked" not in opening
    listing, posts, *_ = results(run, winner, 1)
    assert listing.startswith(f"answer.json\nkept.txt\n{score:.0f}\n")
    assert "ranked" not in listing
    assert json.loads(posts.partition("\n")[0])["author_score"] == score
    assert "At 30% of your limits" in run.transcript(loser, 0)[1]["content"]
    told = results(run, winner, 0)
    assert sum("now has 2 members" in text for text in told) == 1
    assert "now has 2 members" in told[3]
    assert "the teams were ranked" in told[4]
    assert "secret" in told[4]
    assert "own: No such file" in listing
    assert not list(run.path.glob("teams/*/agents/*.tmp"))
    assert len(server.requests) == 6
    assert run.teams["status"][loser] == "pruned"


@pytest.mark.parametrize(
    "limit", [{"max_agent_tokens": 480}, {"max_cost": 0.38, "price": (0, 1000), "max_tokens": 20}]
)
def test_cuts_fall_at_shares_of_tokens_and_of_dollars(server, task, limit):
    """A step is 120 tokens and two cents, so each seat has four. Money is left for the trial."""
    server.script = lambda request: [call("bash", command=DRAW), call("submit")]
    run = server.run(task, teams=4, team_size=1, schedule="tournament", cuts=[0.4], **limit)
    assert run.moves["steps"].to_list() == [2, 2]
    assert run.moves["tokens"].to_list() == [240, 240]
    assert 16 <= len(server.requests) <= 16 + ("max_cost" in limit)
    assert run.teams["cost"].sum() <= limit.get("max_cost", 0)


@pytest.mark.chaos
def test_a_cut_by_the_clock_ranks_what_was_submitted_by_then(server, task):
    late = iter([False, True])

    def script(request):
        if request.step == 1 and "joined" not in request.text:
            wait = [call("bash", command="sleep 5.5"), call("submit", answer="99")]
            return [call("submit", answer="1"), *wait] if next(late) else call("submit", answer="5")
        return call("bash", command="sleep 0.3")

    server.script = script
    run = server.run(task, teams=2, team_size=1, schedule="tournament", minutes=10 / 60, cuts=[0.5])
    assert run.cuts["score"].to_list() == [5, 1]
    assert run.status == "finished"
    newcomer = run.steps.filter(agent=1)
    assert newcomer["seconds"].min() >= run.moves["seconds"][0] > 5.5


def test_a_timed_team_is_ranked_on_fresh_measurements(server, tmp_path):
    """The slower program has one lucky first timing."""

    def verify(submission):
        seconds, mark = float((submission.path / "answer.json").read_text()), tmp_path / "lucky"
        if seconds == 9 and not mark.exists():
            mark.touch()
            return 1
        return seconds

    answers = iter("59")
    server.script = lambda r: call("submit", answer=next(answers)) if r.step == 1 else "Done."
    task = count_task(verify=verify, timed=True, direction="min", floor=99)
    run = server.run(task, teams=2, schedule="halving", max_steps=2)
    assert run.submissions["score"].min() == 1
    assert run.cuts.select("score", "pruned").rows() == [(5, False), (9, True)]

    # The final round can choose a team that did not lead, and the chart goes by that round.
    cut, folder = run.cuts["team"][1], RunFolder(run.path)
    winner = Winner(team=cut, submission=1, measurement=Measurement(4, (3, 5), (3, 5)))
    folder.record("finished", winner=winner)
    assert run.best.team == cut
    assert f"of team {cut}." in bracket_chart(folder).title.subtitle[2]


def test_a_team_that_failed_is_not_pruned_and_catches_up(server, task):
    refusing = Fault(400, "content_filter")
    replies = iter([call("submit", answer="1"), call("submit", answer="2"), *[refusing] * 3])
    server.script = lambda request: next(replies, call("submit", answer="3"))
    run = server.run(task, teams=3, schedule="halving", max_steps=2, keep=0.1, max_live_agents=1)
    assert run.cuts.select("team", "pruned").rows() == [(1, False), (0, True)]
    assert run.teams["steps"].to_list() == [1, 2, 2]
    assert run.status == "finished"


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ({"feedback": "final"}, {}, "gives none until the end"),
        ({"timed": True}, {"remeasure": 0}, "Remove remeasure=0"),
        ({}, {"cuts": "0.1"}, "valid tuple"),
        ({}, {"cuts": [0.1, 0.5]}, "cannot cut before 25%"),
        ({}, {"cuts": [25, 50]}, "rising shares"),
        ({}, {"keep": 1}, "keep: Input should be less"),
        ({}, {"max_steps": 1}, "no step at which to cut"),
        ({}, {"budget": 1}, "needs a budget of 2"),
        ({}, {"team_size": 10}, "two teams or more"),
        ({}, {"teams": 4, "team_size": 5}, "teams grow, so budget must be at least 20"),
        ({}, {"teams": 10, "protocol": "orchestrated"}, "with a lead needs teams of two"),
        ({}, {"schedule": "fixed", "keep": 0.3}, "`keep` needs schedule"),
        ({}, {"arms": [{"max_steps": 4}, {}]}, "equal progress"),
        ({}, {"schedule": "bracket"}, "'fixed', 'halving' or 'tournament'"),
    ],
)
def test_what_cannot_be_scheduled_is_refused(task, settings, message):
    given = {"budget": 10, "schedule": "tournament", "model": "gpt-4o", "out": "run"} | settings
    with pytest.raises(ValueError, match=re.escape(message)):
        pt.start(count_task(**task), **given)
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    "players",
    [
        {"model": "a/x", "teams": 20},
        {"model": "a/x", "teams": 3, "keep": 0.9},
        {"model": ["a/x", "a/y"], "teams": 8, "team_size": 2},
        {"arms": [{"model": "a/x", "teams": 7}, {"model": "a/y"}]},
    ],
)
def test_models_are_first_cut_at_half_way_and_down_to_one_team(players):
    teams = plan_teams(resolve(players | {"schedule": "tournament", "max_steps": 100}))
    assert {spec.cuts[0] for spec in teams} == {0.5}
    assert teams[0].room == sum(spec.size for spec in teams)


@pytest.mark.slow
def test_a_run_resumes_with_the_default_cuts_of_its_launch_and_pools_apart(server, task):
    server.script = lambda request: [call("bash", command=DRAW), call("submit")]
    shape = {"teams": 8, "team_size": 1, "schedule": "tournament", "max_steps": 4}
    with mock.patch("parallel_teams.settings.plan.default_cuts", return_value=(0.25, 0.5, 0.75)):
        old = server.run(task, target=1, **shape)  # which stops it at once
    assert old.cuts.is_empty()
    assert RunFolder(old.path).manifest().settings.get("cuts") is None

    with pytest.raises(ValueError, match="must be at least 8"):
        pt.resume(old, target=1e12, max_live_agents=4, progress=False)
    pt.resume(old, target=1e12, progress=False)
    assert old.cuts["share"].unique().sort().to_list() == [0.25, 0.5, 0.75]

    new = server.run(task, **shape)
    assert new.cuts["share"].min() == 0.5
    assert pt.recommend(pl.concat([old.teams, new.teams]), 8).options["pool"].to_list() == [1, 1]


def test_the_advice_asks_for_a_bracket_with_the_cuts_that_it_had():
    shape = {"teams": 4, "schedule": "halving", "max_steps": 4, "cuts": [0.2], "keep": 0.7}
    advice = pt.recommend(search_here(hill_task(), **shape).teams, 4)
    again = plan_teams(resolve({"arms": advice.arms}))[0]
    assert (again.cuts, again.keep) == ((0.2,), 0.7)
    assert plan_teams(resolve({"arms": advice.more_runs}))[-1].cuts == (0.2,)
    assert plan_teams(resolve({"arms": advice.arms, "cuts": [0.6]}))[0].cuts == (0.6,)
    assert plan_teams(resolve({"arms": advice.arms, "model": "a/x"}))[0].cuts[0] == 0.5


def test_a_budget_is_never_exceeded_by_its_shape():
    rng = random.Random(0)
    for _ in range(100):
        budget, keep = rng.randint(2, 200), rng.uniform(0.1, 0.9)
        given = {"budget": budget, "keep": keep, "max_steps": 1000, "schedule": "tournament"}
        teams = plan_teams(resolve(given | {"harness": "search"}))
        sizes = [spec.size for spec in teams]
        assert sum(sizes) == budget == teams[0].room
        assert max(sizes) - min(sizes) <= 1


@pytest.mark.chaos
def test_kills_at_any_point_resume_to_the_same_bracket():
    shape = {"budget": 24, "team_size": 3, "schedule": "tournament", "max_steps": 240, "seed": 3}
    shape |= {"cuts": [0.2, 0.4, 0.6]}
    run, rng = pt.start("groundwater", harness="search", **shape), random.Random(0)

    def at_a_cut(count):
        return lambda: (run.path / "events.jsonl").read_text().count('"cut":{') >= count

    def near_step(step):
        return lambda: len(run.steps) >= 24 * step - rng.randint(0, 24)

    for moment in (near_step(48), at_a_cut(1), near_step(96), at_a_cut(2), at_a_cut(3)):
        until(moment)
        time.sleep(rng.uniform(0, 0.05))
        os.kill(run.pid, signal.SIGKILL)
        until(lambda: run.status == "dead")
        restart(run)
    assert run.wait(progress=False).status == "finished"
    assert same_bracket(run, search("groundwater", **shape))

    pt.resume(run, max_steps=245, progress=False)
    assert len(run.steps) == 24 * 245
    assert run.teams["cuts"][0].endswith("extended after cut 3")


@pytest.mark.chaos
def test_a_cut_by_the_clock_waits_for_the_calls_in_flight(server, task):
    def slow(request):
        time.sleep(1.5)
        return [call("bash", command=DRAW), call("submit")]

    server.script = slow
    money = {"price": (0, 1000), "max_tokens": 300, "max_cost": 9, "stop_seconds": 0.2}
    run = server.run(task, teams=2, schedule="halving", minutes=0.1, cuts=[0.3, 0.6], **money)
    assert run.status == "finished"
    assert len(run.cuts) >= 2
    assert run.teams["unsettled_cost"].sum() <= 2 * 0.3 + 1e-9  # only calls cut off at the very end


def test_money_finishes_a_bracket_only_if_it_is_the_one_limit(server, task):
    server.script = lambda request: [call("bash", command=DRAW), call("submit")]
    shape = {"teams": 4, "price": (0, 1000), "max_tokens": 20, "max_cost": 0.62}
    run = server.run(task, schedule="tournament", **shape)
    assert run.status == "finished"
    assert run.teams["cuts"][0].endswith("of $0.155 a seat")

    with pytest.warns(UserWarning, match="its seats' equal part of the cap"):
        short = server.run(task, schedule="halving", max_steps=20, **shape).wait(progress=False)
    assert sorted(short.teams["status"]) == ["pruned", "pruned", "pruned", "stopped"]


def test_the_file_s_schedule_gives_way_to_a_comparison_and_to_a_fixed_shape():
    Path("settings.ini").write_text('[run]\nschedule=tournament\nkeep=0.3\nmodel=["a/x", "a/y"]')
    assert plan_teams(resolve({"harness": "search", "teams": 4}))[0].keep == 0.3
    for given in ({"arms": [{"teams": 2}, {"team_size": 2}]}, {"schedule": "fixed", "teams": 4}):
        settings = resolve(given | {"harness": "search"})
        check_schedule(hill_task(), settings)
        assert not brackets_of(settings)


def test_a_bracket_leaves_fixed_teams_their_common_time_and_is_asked_for_as_it_was():
    arms = [{"teams": 3, "schedule": "halving"}, {"teams": 2}, {"teams": 2, "team_size": 3}]
    teams = search_here(hill_task(), arms=arms, max_steps=4).teams
    more = [arm for arm in pt.recommend(teams, 3).more_runs if "schedule" in arm]
    again = plan_teams(resolve({"arms": more, "harness": "search", "max_steps": 4}))
    assert [spec.size for spec in again] == [1] * 3 * 4

    status = pl.when(team_size=3).then(pl.lit("stopped")).otherwise("status")
    advice = str(pt.recommend(teams.with_columns(status=status), 3))
    assert "last common time" in advice
    assert "1 brackets cannot be wound back" in advice
