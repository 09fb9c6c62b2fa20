"""What the report and Explore give someone who has to act on them. Models are scripted."""

import html
import re
from pathlib import Path

import polars as pl
import pytest
from helpers import call, count_task, search_here, until

import parallel_teams as pt
from parallel_teams.analysis.flows import reach_curve
from parallel_teams.runs.folder import RunFolder
from parallel_teams.widgets.explorer import Explorer
from parallel_teams.widgets.parts import RenderThread, RunPicker
from parallel_teams.widgets.source import FILE
from parallel_teams.widgets.views import message_page


def report(teams, budget, **options):
    return pt.write_report(teams, "report.html", budget, **options).read_text()


def calls_in(page):
    return [html.unescape(each) for each in re.findall(r'(?s)<pre class="code">(.*?)</pre>', page)]


def launched(code, **names):
    exec(code, names)
    return names["run"]


def explore(rows):
    pl.DataFrame(rows).write_csv("scores.csv")
    explorer = Explorer(RunPicker(Path("runs")), RenderThread(tick=None), prepare=None)
    explorer.source.kind.value, explorer.source.file.value = FILE, "scores.csv"
    explorer.refresh()
    return explorer


def two_sizes(scale=1.0, **labels):
    return [
        {"team_size": size, "score": scale * (size + n / 3), "cost": 0.4 * size, **labels}
        for size in (1, 4)
        for n in range(6)
    ]


@pytest.mark.slow
def test_two_instances_of_a_task_get_their_own_headings_and_calls_that_launch_them():
    arms = [{"team_size": 1, "teams": 2}, {"team_size": 2, "teams": 2, "protocol": "verified"}]
    settings = {"arms": arms, "max_steps": 3, "copy_probability": 0.5}
    pilots = [search_here(pt.load_task("gravity", seed=seed), **settings) for seed in (0, 1)]
    page = report(pl.concat(each.teams for each in pilots), 4)
    assert re.findall("<h2>(.*)</h2>", page) == ["gravity (default seed)", "gravity (seed=1)"]
    assert "They differ in seed" in page
    assert "<dd>copy_probability=0.5</dd>" in page
    pilot = pilots[1]
    held_out = pilot.teams.filter(team=pilot.best.team)["holdout_score"].item()
    assert f"<dt>Held-out score</dt><dd>{held_out:.6g}</dd>" in page

    advice, teams = pt.recommend(pilot.teams, 4), launched(calls_in(page)[1]).teams
    same = "fingerprint", "team_size", "protocol", "limits", "tuning"
    chosen = pilot.teams.filter(team_size=advice.team_size)
    assert teams.select(same).rows() == [chosen.select(same).row(0)] * advice.teams
    assert teams["seed"][0] != chosen["seed"][0]

    explorer = Explorer(RunPicker(pilot.path.parent), RenderThread(tick=None), prepare=None)
    explorer.open()
    explorer.source.runs.value = [each.path for each in pilots]
    explorer.refresh()
    assert explorer.task.options == ("gravity (default seed)", "gravity (seed=1)")
    assert not explorer.problem.value


@pytest.mark.slow
def test_the_call_has_the_chosen_models_server_and_price_and_no_key_or_path(
    server, task_folder, monkeypatch
):
    monkeypatch.setenv("LAB_KEY", "f3a9c1d27b6e48f0")

    def script(request):
        guess = 731942 if "good" in request.body["model"] else 731940
        return [call("bash", command=f"echo {guess} > answer.json"), call("submit")]

    server.script = script
    reach = {"api_base": server.settings["api_base"], "api_key_env": "LAB_KEY"}
    good = {"model": "openai/good", "price": [1, 2], "temperature": 0.3, **reach}
    poor = {"model": "openai/poor", "price": [1, 2], **reach}
    arms = [{"teams": 2, "model": good}, {"teams": 2, "model": poor}]
    prompts = {
        "identity": f"You are agent {{number}}. {task_folder}/a with sk-f3a9c1d2Zx9KQw7Er5Ty3Ui1."
    }
    pilot = pt.run(task_folder, arms=arms, max_steps=1, max_cost=5, prompts=prompts, progress=False)
    budget = round(3.5 * pilot.teams["cost"][0], 6)
    page = report(pilot.teams, budget, unit="dollars")
    assert not re.search(f"f3a9c1d2|{re.escape(str(task_folder.parent))}", page)
    assert "so fill those in" in page

    (code,) = calls_in(page)
    assert f"max_cost={budget}" in code
    code = re.sub(r"path/to/[^']*", str(task_folder), code).replace(
        f"max_cost={budget}", "max_cost=5"
    )
    run = launched(code)
    assert run.teams.select("model", "score").rows() == [("openai/good", 0)] * 3
    profile = RunFolder(run.path).manifest().settings["profile"]
    assert {name: profile[name] for name in good} == good


@pytest.mark.slow
@pytest.mark.parametrize("best", ["tournament", "fixed", "rounds"])
def test_the_call_drops_what_only_the_pilots_other_arms_used(best):
    arms = [
        {"budget": 8, "teams": 4, "schedule": "tournament"},
        {"team_size": 2, "teams": 2},
        {"team_size": 2, "teams": 2, "protocol": "rounds"},
    ]
    teams = search_here("groundwater", arms=arms, max_steps=4, round_steps=2, cuts=[0.5]).teams
    kind = pl.when(protocol="rounds").then("protocol").otherwise("schedule")
    teams = teams.with_columns(score=pl.col("score") / 100 + 50 * (kind == best))
    again = launched(*calls_in(report(teams, 8))).teams
    same = "schedule", "protocol", "start_size", "cuts", "round_settings", "limits"
    assert set(again.select(same).rows()) == set(teams.filter(kind == best).select(same).rows())
    assert again["start_size"].sum() == 8


@pytest.mark.slow
def test_a_pilot_that_money_stopped_gives_a_scaled_cap_and_no_minutes(server):
    server.script = lambda request: call("submit", answer=str(request.step))
    limits = {"max_steps": 500, "max_cost": 0.004, "price": (0, 10), "max_tokens": 20}
    pilot = server.run(count_task(), teams=2, **limits)
    page = report(pilot.teams, 6)
    assert "when its money ran out" in page
    (code,) = calls_in(page)
    assert "max_cost=0.012)" in code
    assert "minutes" not in code


@pytest.mark.slow
def test_a_repositorys_call_has_its_commands_and_commit_and_its_winner_has_checks():
    folder = Path(__file__).parents[1] / "data/format-4"
    origin, page = RunFolder(folder).manifest().origin, report(pt.read_scores(folder), 8)
    assert "pt.Task.from_repo('path/to/" in calls_in(page)[0]
    assert origin.commit in calls_in(page)[0]
    assert origin.path not in page
    assert "tests: passed" in page


def test_a_report_writes_its_numbers_out_and_a_table_alone_still_gives_a_call():
    frame = pl.DataFrame(two_sizes(249730)).with_columns(pl.col("score") * pl.col("team_size") ** 3)
    page = report(frame, 8)
    assert not re.search(r"\binf\b|\de[+-]\d", re.sub("<title>.*?</title>|<[^>]*>", " ", page))
    assert "<td>no limit</td>" in page
    assert "pt.run(task, arms=[{'team_size': 4, 'teams': 2}])" in calls_in(page)[0]


def test_explore_offers_namesakes_and_a_bound_stays_with_its_task():
    explorer = explore(
        two_sizes(task="sort", fingerprint="aa") + two_sizes(100, task="sort", fingerprint="bb")
    )
    assert explorer.task.options == ("sort (version aa)", "sort (version bb)")
    assert "They differ in their files" in explorer.namesakes.value
    explorer.source.best.value = "7"
    explorer.refresh()
    assert (explorer.source.best.value, explorer.problem.value) == ("7", "")
    explorer.task.index = 1
    explorer.refresh()
    assert (explorer.source.best.value, explorer.problem.value) == ("", "")
    assert "beats the best possible" not in explorer.advice.text.value


def test_explore_takes_money_with_its_sign_and_names_controls_in_its_messages():
    explorer = explore(two_sizes(model="small") + two_sizes(model="large"))
    assert "more than one model (large; small)" in explorer.problem.value
    assert "Set “Count in” to “dollars”" in explorer.problem.value
    explorer.budget.typed.value = "$12, $47"
    explorer.refresh()
    assert "a budget of $12.00" in explorer.advice.text.value
    assert 47 in explorer.budget.slider.options


def test_a_budget_that_is_typed_during_a_redraw_is_kept(monkeypatch):
    explorer = explore(two_sizes())
    read = explorer.budget.read

    def typed_meanwhile(prices, unit):
        explorer.budget.typed.value = "$7"
        return read(prices, unit)

    with monkeypatch.context() as patch:
        patch.setattr(explorer.budget, "read", typed_meanwhile)
        explorer.refresh()
    explorer.refresh()
    assert "a budget of $7.00." in explorer.advice.text.value
    explorer.unit.value = "agents"
    explorer.refresh()
    assert "a budget of 100 agents." in explorer.advice.text.value


def test_a_pilot_never_saves_about_0_agents():
    scores = {1: [1, 2, 3, 4, 5], 4: [2, 3, 4, 5, 6]}
    frame = pl.DataFrame([{"team_size": k, "score": s} for k in scores for s in scores[k]])
    said = [str(pt.recommend(frame, budget)) for budget in (4, 5, 8)]
    assert any("could save next to nothing" in each for each in said)
    assert not any("about 0" in each for each in said)


def test_a_member_who_never_submits_is_a_teammate_and_an_adoption_is_no_reading(server):
    def script(request):
        def wait_for(agent, step):
            until(lambda: any((r.agent, r.step) == (agent, step) for r in server.requests))

        if (request.agent, request.step) == (0, 1):
            return [call("submit", answer="9"), call("publish", title="Nine", body="")]
        if (request.agent, request.step) == (1, 1):
            wait_for(0, 2)
            return [call("adopt", id=1, difference="Mine."), call("submit", answer="9")]
        wait_for(1, 2)
        return call("submit", answer="1") if request.agent == 2 else call("list_slots")

    server.script = script
    work = pt.teamwork(server.run(count_task(), protocol="verified", team_size=4, max_steps=2))
    assert work.diffusion.select("agent", "reached").rows() == [(1, True), (2, False), (3, False)]
    assert reach_curve(work.diffusion)["share"][-1] == pytest.approx(1 / 3)
    assert work.messages.select("readers", "adopters").rows() == [([], [1])]
    (line,) = message_page(work.messages, work.clock, 0, 10)[1]
    assert "adopted by agent 1" in line
    assert "read by" not in line
    assert "adoptions: 1" in str(work.chart("relay").title.subtitle)


def test_a_lead_that_cannot_submit_is_no_teammate_to_reach(server):
    protocol = pt.Protocol(name="led", lead=pt.Protocol(name="lead", submits=False))

    def script(request):
        if (request.agent, request.step) == (1, 1):
            return call("submit", answer="9")
        until(lambda: any((r.agent, r.step) == (1, 2) for r in server.requests))
        return call("bash", command="true")

    server.script = script
    run = server.run(count_task(), protocol=protocol, team_size=3, max_steps=2)
    assert pt.teamwork(run).diffusion["agent"].to_list() == [2]
