"""How teams worked, on search agents and scripts for which the answer is known."""

import asyncio
import contextlib
import json
import re
from pathlib import Path

import numpy as np
import papermill
import polars as pl
import pytest
from helpers import ROOT, call, count_task, hill_task, search, search_here, until

import parallel_teams as pt
from parallel_teams.analysis.flows import Trace, reach_curve
from parallel_teams.analysis.report import write_report
from parallel_teams.analysis.team_costs import coordination_tax, herding
from parallel_teams.protocols import verified
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.warnings import run_warnings
from parallel_teams.store import queries
from parallel_teams.store.database import Store
from parallel_teams.store.rows import MessageRow, StepRow
from parallel_teams.team.run import rehearse
from parallel_teams.widgets.form import Form
from parallel_teams.widgets.monitor import agent_states
from parallel_teams.widgets.parts import RenderThread, RunPicker


@pytest.mark.docs
def test_real_runs_match_the_theory():
    small = {"stages": 4, "chance": 0.25, "k": 3, "samples": 24, "deadline": 8, "limit": 14}
    notebook = papermill.execute_notebook(
        ROOT / "nbs/experiments/relay.ipynb", "out.ipynb", small, progress_bar=False
    )
    assert "Every miss is within 3.3 standard errors" in json.dumps(notebook.cells[-3].outputs)


@pytest.mark.parametrize(
    "groups", [pytest.param(1, marks=pytest.mark.slow), 3, pytest.param(7, marks=pytest.mark.slow)]
)
def test_g_is_the_true_number_of_groups_however_much_they_copy(groups):
    run = search_here(
        "groundwater", teams=2, team_size=7, groups=groups, max_steps=40, copy_probability=0.5
    )
    work = pt.teamwork(run)
    assert work.teams["g"].to_list() == pytest.approx([groups] * 2, rel=0.1)
    assert work.teams["duplicates"].to_list() == pytest.approx([1 - groups / 7] * 2, abs=0.02)
    assert work.herding["g"].to_list() == pytest.approx([groups] * 20, rel=0.2)


def test_g_follows_a_team_that_begins_to_herd(server):
    def script(request):
        mine = request.agent if request.step <= 5 else 0
        return call("submit", answer=f"{request.step}.{mine}")

    server.script = script
    run = server.run(count_task(), team_size=4, max_steps=10)
    work = pt.teamwork(run)
    assert work.teams["g"][0] == pytest.approx((4 * 4 + 5 * 1) / 9)
    assert work.teams["duplicates"][0] == pytest.approx(15 / 40)
    assert work.herding["g"].drop_nulls()[0] == 4
    assert work.herding["g"][-1] < 2


@pytest.mark.parametrize(("followers", "g", "duplicates"), [("copy", 1, 2 / 3), ("repeat", 1, 0)])
def test_members_who_try_nothing_do_not_count(followers, g, duplicates):
    async def script(*actors):
        for step in range(4):
            await actors[0]("submit", answer=f"1{step}")
            await actors[0]("publish", title="t", body="")
            for number, actor in enumerate(actors[1:]):
                await actor("adopt", id=step + 1, difference="none")
                await actor("submit", answer=None if followers == "copy" else str(number))
        whole = herding(Trace(actors[0].agent.team.store, "max")).row(-1, named=True)
        assert (whole["g"], whole["duplicates"]) == pytest.approx((g, duplicates))

    asyncio.run(rehearse(verified.PROTOCOL, 3, script))


@pytest.mark.slow
def test_an_arm_that_ends_early_or_has_no_score_distorts_no_race(server):
    def script(request):
        if "wait" in request.tools:
            return call("wait")
        return call("submit", answer="-10")

    server.script = script
    arms = [{"teams": 2}, {"team_size": 2}, {"team_size": 2, "protocol": "orchestrated"}]
    work = pt.teamwork(server.run(count_task(), arms=arms, max_steps=20))
    forum, orchestrated = work.overtaking["up_to"]
    assert orchestrated < 800 < forum == 2400
    assert work.race.filter(protocol="orchestrated")["lead"].max() == 0


@pytest.mark.slow
def test_news_spreads_as_often_as_agents_look():
    task = pt.load_task("relay", stages=30, chance=0.02)
    work = pt.teamwork(search_here(task, teams=8, team_size=6, max_steps=60, copy_probability=0.3))
    curve = reach_curve(work.diffusion).filter(pl.col("delay").is_between(1, 4))
    assert curve["share"].to_list() == pytest.approx(1 - 0.7 ** np.arange(1, 5), abs=0.09)
    later = work.relay.filter(~pl.col("tied"), pl.col("score") > 1)
    assert later["handed_on"].mean() == pytest.approx(5 / 6, abs=0.15)


def test_the_relay_drops_no_letter():
    run = search_here("groundwater", team_size=4, protocol="orchestrated", max_steps=12)
    work, letters = pt.teamwork(run), run.journal.filter(kind="letter")
    assert work.messages["id"].to_list() == letters["id"].to_list()
    assert {0} < set(work.messages["agent"])
    readings, _, unread, read, _ = (layer.data for layer in work.chart().layer)
    assert (len(readings), len(unread) + len(read)) == (len(work.flows), len(letters))


def test_a_team_that_never_reads_has_no_relay():
    work = pt.teamwork(
        search_here(hill_task(), teams=2, team_size=4, max_steps=30, copy_probability=0)
    )
    assert work.flows.is_empty()
    assert work.teams.select("handed_on", "joins", "delay").unique().rows() == [(0, 0, None)]


@pytest.mark.slow
def test_the_direction_of_a_task_changes_nothing():
    hill = hill_task()
    valley = hill_task(verify=lambda s: -hill.verify(s), direction="min", floor=0)
    arms = [{"team_size": 1, "teams": 6}, {"team_size": 3, "teams": 3, "protocol": "orchestrated"}]
    up, down = (pt.teamwork(search_here(task, arms=arms, max_steps=25)) for task in (hill, valley))
    assert up.teams.equals(down.teams)
    assert up.relay["score"].equals(-down.relay["score"])
    assert up.race["lead"].equals(down.race["lead"])
    assert up.checklist.equals(down.checklist)


def test_reading_is_taxed_in_every_later_request(server):
    post = call("post", title="t", body="x" * 20_000)
    server.play(post, call("read_post", id=1), *[call("submit", answer="1")] * 2)
    server.usage = {"prompt_tokens": 1000, "completion_tokens": 0, "total_tokens": 1000}
    arms = [{"team_size": 1, "teams": 2}, {"team_size": 2}]
    work = pt.teamwork(server.run(count_task(), arms=arms, max_steps=4))
    assert work.teams["step_tax"].to_list() == [0.5]
    assert 0.7 < work.teams["token_tax"][0] < 0.75  # nearly all of three requests out of four
    assert work.overtaking.select("unit", "up_to").row(0) == ("tokens", 4000)


def play_rounds(server, plan, **settings):
    """Two workers take turns. Each round of `plan` is the advisor's arguments, and an answer."""
    given, finished = [], []

    def advise(request):
        until(lambda: len(finished) == len(given))
        given.append(plan[len(given)])
        return call("assign", brief=f"Answer {given[-1][1]}.", **given[-1][0])

    def work(request):
        if request.step == 1:
            return call("submit", answer=re.search(r"Answer (\d+)", request.text)[1])
        finished.append(request)
        return call("done")

    server.advise, server.script = advise, work
    return server.run(count_task(), protocol="rounds", team_size=2, max_steps=4, **settings)


def test_a_worker_in_rounds_knows_only_what_it_was_started_from(server):
    plan = [({"start": 0}, 10), ({"start": 0}, 20), ({"start": 2}, 30), ({"merge": 1}, 40)]
    work = pt.teamwork(play_rounds(server, plan))
    assert work.relay.select("score", "parents", "taken", "join").rows() == [
        (10, [], [], False),
        (20, [], [], False),
        (30, [2], [2], False),  # its author had made the 10, and has forgotten it
        (40, [1, 3], [1, 3], True),
    ]
    taken = [("start", 2, 20), ("start", 3, 30), ("merge", 1, 10)]
    assert work.flows.select("via", "submission", "score").rows() == taken
    assert work.diffusion["reached"].to_list() == [False, True, True]
    assert work.teams.select("step_tax", "token_tax").row(0) == (0, 4 / 12)  # calls, of all calls
    assert len(work.chart("relay").layer[0].data) == 3


@pytest.mark.slow
def test_search_agents_in_rounds_hand_on_and_each_try_their_own():
    arms = [{"team_size": 3}, {"team_size": 1}]
    run = search_here("groundwater", protocol="rounds", round_steps=4, arms=arms, max_steps=40)
    team, alone = pt.teamwork(run).teams.to_dicts()
    assert team["handed_on"] > 0
    assert team["joins"] == 0
    assert team["delay"] >= 1
    assert team["g"] == pytest.approx(3, abs=0.1)
    assert (alone["handed_on"], alone["delay"], alone["g"]) == (0, None, 1)


def test_an_agent_that_is_done_takes_the_teams_best_and_is_no_failure(server):
    def script(request):
        if request.step == 1 and "Your workspace has submission" not in request.text:
            return call("submit", answer=str(request.agent + 1))
        until(lambda: len({each.agent for each in server.requests if each.step == 2}) == 2)
        return call("done")

    server.script = script
    run = server.run(count_task(), team_size=2, max_steps=20)
    work, folder = pt.teamwork(run), RunFolder(run.path)
    assert work.flows.select("via", "source", "agent", "score").rows() == [("start", 1, 0, 2)]
    assert work.diffusion.filter(agent=0)["reached"].to_list() == [True]
    assert (run.status, list(run_warnings(folder))) == ("finished", [])
    assert agent_states(folder.manifest(), run.teams, run.agents, 0).count("ended: done") == 2


def test_a_merge_is_one_flow_and_no_refused_adoption():
    async def script(author, merger, adopter):
        await author("submit", answer="7")
        await author("publish", title="Seven", body="")
        await merger("merge", id=1)
        await adopter("adopt", id=1, difference="Mine.")
        store = author.agent.team.store
        flows = [(flow.agent, flow.via, flow.merit) for flow in Trace(store, "max").flows]
        assert flows == [(1, "merge", 7), (2, "adopt", 7)]
        shown = [(e.kind, json.loads(e.fields).get("adopted")) for e in queries.journal(store)]
        assert shown == [("finding", None), ("rescored", None), ("adoption", True)]

    asyncio.run(rehearse(verified.PROTOCOL, 3, script))


def test_merging_and_releasing_are_taxed_and_finishing_is_not(server):
    server.play(call("merge", id=1), call("release_slot", name="a"), call("submit"), call("done"))
    run = server.run(count_task(), protocol="verified", team_size=2, max_steps=4)
    assert pt.teamwork(run).teams["step_tax"].to_list() == [0.5]


def test_a_note_takes_the_place_of_the_opening_message_in_the_tax(tmp_path):
    with contextlib.closing(Store.create(tmp_path / "db")) as store:
        store.append(MessageRow(0, 0, "s" * 100), MessageRow(0, 0, "o" * 5000))
        store.append(MessageRow(0, 1, "p" * 200), MessageRow(0, 2, "n" * 100, keep_from=1))
        store.append(StepRow(0, 1, 0, 0, 0, 0, 0, 0, '["post"]'))
        store.append(StepRow(0, 2, 0, 100, 0, 0, 0, 0, "[]"))
        assert coordination_tax(store, {"post"})["token_tax"] == 200 / 400


@pytest.mark.parametrize(
    "task", [hill_task(feedback="final"), hill_task(verify=lambda s: float("nan"))]
)
def test_a_run_with_little_to_show_says_so(task):
    run = search_here(task, arms=[{"team_size": 1}, {"team_size": 2}], max_steps=3)
    work = pt.teamwork(run)
    assert "Independent members" in work._repr_html_()
    assert work.checklist["met"][2] is None
    for name in ("relay", "diffusion", "herding", "race"):
        with contextlib.suppress(pt.util.errors.SetupError):
            assert work.chart(name).to_dict()
    with pytest.raises(ValueError, match="no team 7"):
        pt.teamwork(run, teams=[7])


@pytest.mark.docs
def test_the_sweep_compares_protocols_and_the_report_shows_how_they_worked():
    parameters = {"task": "relay", "harness": "search", "max_steps": 12, "out": "<b>pilot"}
    parameters |= {"team_sizes": [1, 3], "agents_per_size": 6, "min_teams": 2}
    parameters["protocol"] = ["forum", "verified", "orchestrated"]
    papermill.execute_notebook(ROOT / "nbs/experiments/sweep.ipynb", "out.ipynb", parameters)
    teams = pt.read_scores("<b>pilot")
    assert teams.filter(team_size=3)["protocol"].unique_counts().to_list() == [2, 2, 2]
    page = write_report(teams, "report.html", budget=6).read_text()
    inside = page.partition("How the teams worked, in &lt;b&gt;pilot")[2]
    assert (inside.count("<svg"), "Not available" in inside) == (4, False)
    assert "teams of 3, orchestrated" in inside

    Path("<b>pilot").rename("moved")
    page = write_report(teams, "report.html", budget=6).read_text()
    assert "Recommendation" in page
    assert not re.search("run.json|How the teams worked", page)


@pytest.mark.slow
def test_a_launch_is_advised_by_a_pilot_of_the_same_task(capsys):
    Path("runs/broken").mkdir(parents=True)
    Path("runs/broken/run.json").write_text("{")
    search_here("relay_sparse", teams=8, max_steps=30, out="runs/pilot")
    search_here("relay", teams=8, max_steps=5)
    search("relay", team_size=2, max_steps=40)
    assert "may not help" not in capsys.readouterr().err

    form = Form(RunPicker(Path("runs")), RenderThread(tick=None), started=None)
    form.refresh()
    form.fields.task.value = "relay_sparse"
    form.refresh()
    assert "little partial progress" in form.summary.value

    assert search("relay_sparse", team_size=2, max_steps=1).status == "finished"
    assert "to judge by the run pilot.\nDensity" in capsys.readouterr().err
