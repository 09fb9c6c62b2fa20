"""From real run folders to advice, by function and by notebook."""

import ast
import html
import json
import re
from pathlib import Path

import papermill
import polars as pl
import pytest
from helpers import ROOT, call, count_task, hill_task, search_here, until

import parallel_teams as pt
from parallel_teams.analysis.comparisons import token_use
from parallel_teams.analysis.pools import DataNote, as_of
from parallel_teams.starter import copy_starter

ARMS = [{"team_size": 1, "teams": 4}, {"team_size": 2, "teams": 2}]


def best_by(run, seconds):
    early = run.submissions.filter(pl.col("seconds") <= seconds)
    return early.group_by("team").agg(pl.col("score").max()).join(run.teams, on="team")


@pytest.mark.slow
def test_a_stopped_run_is_compared_as_of_its_last_common_time():
    run = pt.start(hill_task(), harness="search", arms=ARMS, minutes=5)
    until(lambda: run.teams["seconds"].min() > 1 and run.agents["steps"].min() > 5)
    teams = run.stop().teams
    with pytest.warns(DataNote, match="last common time"):
        curve = pt.selection_curve(teams, [2])
    common = teams["seconds"].min()
    assert curve["as_of"].to_list() == [common] * 2
    solo = best_by(run, common).filter(team_size=1)["score"]
    assert curve["expected"][0] == pt.expected_best(solo, 2)

    moment = run.submissions.filter(step=2)["seconds"].max() + 1e-6
    earlier = as_of(teams, moment / 60)
    assert earlier["score"].equals(best_by(run, moment).sort("team")["score"])
    assert earlier["score"].sum() < teams["score"].sum()


@pytest.mark.slow
def test_runs_pool_unless_they_repeat_a_seed_or_differ_in_their_settings():
    for name, more in {"a": {}, "b": {"seed": 1}, "c": {}, "d": {"copy_probability": 1}}.items():
        search_here(hill_task(), out=f"runs/{name}", arms=ARMS, max_steps=3, **more)
    teams = pt.read_scores(["runs", "runs/a"])
    assert len(teams) == 4 * 6
    with pytest.warns(DataNote, match="10 teams repeat others"):
        curve = pt.selection_curve(teams, [2])
    assert curve["pool"].to_list() == [8, 4, 2]  # solo agents never copy, so d repeats a's


def test_a_model_run_keeps_its_curves_through_a_saved_table(server, task):
    server.script = lambda request: call("submit", answer=str(len(server.requests)))
    run = server.run(task, arms=ARMS, max_steps=2, price=(1, 2))
    run.teams.write_csv("teams.csv")
    direct, saved = (
        pt.selection_curve(teams, unit="dollars")
        for teams in (run.teams, pt.read_scores("teams.csv"))
    )
    assert direct.equals(saved)
    assert run.teams["tokens"].equals(run.teams["input_tokens"] + run.teams["output_tokens"])
    members = run.agents.join(run.teams, on="team").group_by("team_size").agg(pl.mean("tokens"))
    solo, paired = members.sort("team_size")["tokens"]
    assert token_use(run.teams)["ratio"].item() == pytest.approx(paired / solo)


@pytest.mark.docs
def test_the_copied_notebooks_sweep_and_then_report():
    copy_starter()
    parameters = {"harness": "search", "max_steps": 5, "team_sizes": [1, 2], "agents_per_size": 10}
    sweep = papermill.execute_notebook("sweep.ipynb", "out.ipynb", parameters, progress_bar=False)
    advice = pt.recommend(pt.read_scores("runs"), 100)
    assert sweep.cells[-1].outputs[0].text.strip() == str(advice)
    assert json.dumps(sweep.cells).count("image/svg+xml") == 3

    papermill.execute_notebook("report.ipynb", "out.ipynb", progress_bar=False)
    page = Path("report.html").read_text()
    assert advice.reasons[1] in html.unescape(page)
    assert page.count("<svg") == 9
    assert not re.search(r"<script|src=|href=|@import", page)


@pytest.mark.docs
def test_the_tutorial_leaves_a_task_an_answer_and_a_report_in_the_project():
    copy_starter()
    done = papermill.execute_notebook("tutorial.ipynb", "out.ipynb", progress_bar=False)
    said = "".join(each.get("text", "") for each in done.cells[-2].outputs)
    answer, report = (Path(re.search(f"The {n}: (.*)", said)[1]) for n in ("answer", "report"))
    assert answer.is_relative_to(Path("runs").resolve())
    assert pt.verify("./stations", answer).score < 10
    assert "Place six weather stations" in report.read_text()


@pytest.mark.slow
def test_advice_launches_with_the_protocol_and_the_profile_that_won(server):
    model = "\n".join(f"{key} = {value}" for key, value in server.settings.items())
    Path("settings.ini").write_text(f"[model.lab]\n{model}\nprice = 1, 2\n")

    def script(request):
        number = str(len(request.tools))  # the protocol with the most tools wins
        return [call("submit", answer=number), call("post", title="My <i>find", body="Go up.")]

    server.script, task = script, count_task(best_possible=99)
    settings = {"max_steps": 1, **dict.fromkeys(server.settings)}
    arms = [{"team_size": k, "protocol": p} for k in (1, 2) for p in ("forum", "verified")]
    pilot = server.run(task, arms=arms, **settings | {"model": "lab"})
    advice = pt.recommend(pilot.teams, 2)
    assert advice.options.select("arm", "pool").filter(arm="solo").row(0) == ("solo", 2)
    assert advice.arms == [{"team_size": 2, "teams": 1, "protocol": "verified", "model": "lab"}]
    teams = server.run(task, arms=advice.arms, **settings).teams
    assert teams.select("protocol", "profile", "best_possible").rows() == [("verified", "lab", 99)]
    assert teams["cost"][0] > 0

    page = pt.write_report(pilot.teams.filter(protocol="forum"), "report.html", 2).read_text()
    for said in (
        "Give a large number.",
        " UTC",
        f"<dd>{pilot.path.name}</dd>",
        "No held-out data",
        "answer.json",
    ):
        assert said in page
    assert not re.search("Not available|Overfitting|`|=&#34;", page)


def test_a_report_has_the_posts_that_the_winner_read_or_wrote(server, task):
    def script(request):
        if request.step == 1:
            post = call("post", title=f"<i>Find {request.agent}", body=f"Body {request.agent}.")
            return [call("submit", answer=str(request.agent)), post]
        return call("list_posts")

    server.script = script
    teams = server.run(task, team_size=2, max_steps=2).teams
    posts = pt.write_report(teams, "report.html").read_text().partition("Its key posts")[2]
    posts = posts.partition("<h3>")[0]
    assert "&lt;i&gt;Find 1 (post by agent 1, score 1)" in posts
    assert ("Body 1." in posts, "Body 0." in posts) == (True, False)


def test_the_copied_notebooks_import_only_promised_paths():
    """A user keeps the copies, so every path that they import is one that is promised."""
    released = json.loads((ROOT / "tests/data/released/interface.json").read_text())["objects"]
    known = {*pt.__all__, *released, *(name.rpartition(".")[0] for name in released)}
    for page in (ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")):
        known |= set(re.findall(r"`parallel_teams\.([\w.]+)`", page.read_text()))
    copy_starter()
    notebooks = [json.loads(path.read_text()) for path in Path().glob("*.ipynb")]
    cells = [cell for each in notebooks for cell in each["cells"] if cell["cell_type"] == "code"]
    imported = {
        f"{node.module}.{alias.name}".partition(".")[2]
        for cell in cells
        for node in ast.walk(ast.parse("".join(cell["source"])))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("parallel_teams")
        for alias in node.names
    }
    assert imported
    assert imported - known == set()


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"limits": "minutes=5", "max_cost": 10.0}, "minutes=5; capped at $10.00"),
        ({"limits": None, "max_cost": 2.5}, "capped at $2.50"),
        ({"limits": "minutes=5", "max_cost": None}, "minutes=5"),
        ({"limits": "minutes=5, max_cost=10"}, "minutes=5, max_cost=10"),
    ],
)
def test_the_report_names_the_limits_and_the_spending_cap(columns, said):
    page = pt.write_report(pl.DataFrame({"score": [1, 2], **columns}), "report.html").read_text()
    assert f">2 teams; {said}<" in page


def test_a_score_that_is_raised_to_the_starters_is_not_taken_for_a_held_out_test():
    frame = pl.DataFrame({"score": [1.0, 9.0], "floor": 5.0, "starter_score": 5.0})
    frame = frame.with_columns(holdout_score="score")
    assert "No held-out data tests" in pt.write_report(frame, "report.html").read_text()
