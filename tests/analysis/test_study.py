"""The study's data is what its notebooks make. The sweeps' players are search agents."""

import json
import re
from pathlib import Path

import papermill
import polars as pl
import pytest
from helpers import ROOT, call, search_here

import parallel_teams as pt
from parallel_teams.analysis.replay import replay_halving

STUDY = ROOT / "data/study"


def test_the_main_sweep_has_its_pools_and_nothing_else():
    scores = pt.read_scores(STUDY / "scores.csv")
    least = {1: 200, 5: 40, 10: 30, 50: 10, 100: 10}
    pools = scores.group_by("task", "team_size").len()
    assert set(pools["task"]) == {"groundwater", "gravity", "cantilever"}
    assert len(pools) == 15
    assert all(count >= least[size] for _, size, count in pools.rows())
    assert scores.select("harness", "protocol", "limits", "tuning").n_unique() == 1
    assert not scores["holdout_score"].has_nulls()
    assert set(scores["seed"]).isdisjoint(pt.read_scores(STUDY / "pilots.csv")["seed"])
    assert sum(file.stat().st_size for file in STUDY.rglob("*")) < 5e6


@pytest.mark.parametrize(
    "task",
    [
        "groundwater",
        pytest.param("gravity:size=small", marks=pytest.mark.slow),
        pytest.param("cantilever:size=small", marks=pytest.mark.slow),
    ],
)
def test_the_first_teams_of_each_task_score_the_same_again(task):
    shipped = pl.read_csv(STUDY / "scores.csv").filter(task=task.partition(":")[0]).head(3)
    again = search_here(task, teams=3, max_steps=60, seed=shipped["seed"][0]).teams
    for column in ("score", "holdout_score"):
        assert again[column].to_list() == pytest.approx(shipped[column].to_list(), abs=1e-3)


def test_the_recorded_run_is_a_real_models_and_holds_no_path():
    run = pt.load(STUDY / "local-run")
    assert run.status == "finished"
    assert run.teams["model"].str.contains("granite").all()
    assert run.best.improved
    assert "+def " in run.best.patch
    assert run.steps["output_tokens"].min() > 0
    for file in filter(Path.is_file, run.path.rglob("*")):
        assert not any(path in file.read_bytes() for path in (b"/tmp/", b"/home/", b"/root/"))


@pytest.mark.docs
def test_the_notebook_makes_a_table_of_the_same_form():
    small = {"steps": 2, "agents_per_size": 10, "min_teams": 2, "out": "out", "runs": "runs"}
    small |= {"parts": ["protocols"], "notebooks": str(ROOT / "nbs/experiments")}
    papermill.execute_notebook(
        ROOT / "nbs/experiments/study.ipynb", "study.ipynb", small, progress_bar=False
    )
    made, shipped = (pl.read_csv(folder / "protocols.csv") for folder in (Path("out"), STUDY))
    assert made.schema == shipped.schema
    assert set(made["protocol"]) == set(shipped["protocol"])
    assert len(made) == 10 + 3 * 2


@pytest.mark.docs
def test_the_tournaments_notebook_makes_a_table_of_the_same_form():
    small = {"tasks": [], "functions": [3], "seats": 10, "steps": 6, "repeats": 2, "out": "out"}
    notebook = ROOT / "nbs/experiments/tournaments.ipynb"
    papermill.execute_notebook(notebook, "tournaments.ipynb", small, progress_bar=False)
    made, shipped = (pl.read_csv(folder / "tournaments.csv") for folder in (Path("out"), STUDY))
    assert made.columns == shipped.columns
    assert set(made["shape"]) == set(shipped["shape"])
    assert len(made) == 9 * 2


def test_halving_is_replayed_on_a_run_s_own_teams():
    """Scores that only ever keep their order are the best case: halving finds the best drawn."""
    histories = [json.dumps({"scores": [[1, n], [9, 2 * n]], "tokens": []}) for n in range(1, 9)]
    teams = pl.DataFrame({"history": histories, "score": [2.0 * n for n in range(1, 9)]})
    teams = teams.with_columns(seconds=10.0, status=pl.lit("finished"), direction=pl.lit("max"))
    (row,) = replay_halving(teams).setups.to_dicts()
    best_of_eight = sum(2 * n * ((n / 8) ** 8 - ((n - 1) / 8) ** 8) for n in range(1, 9))
    assert (row["cost"], row["halving"]) == pytest.approx((3.75, best_of_eight), abs=0.1)
    assert row["gain"] > 0

    losses = teams.with_columns(
        -pl.col("score"),
        history=pl.col("history").str.replace_all(r"(\[\d, )", "${1}-"),
        direction=pl.lit("min"),
    )
    both = pl.concat(
        t.with_columns(fingerprint=pl.lit(n)) for t, n in ((teams, "a"), (losses, "b"))
    )
    gains, mirrored = replay_halving(both).setups["halving"]
    assert (gains, -mirrored) == pytest.approx((best_of_eight,) * 2, abs=0.15)


def model_study(**parameters):
    notebook = ROOT / "nbs/experiments/model_study.ipynb"
    done = papermill.execute_notebook(notebook, "done.ipynb", parameters, progress_bar=False)
    return "".join(out.get("text", "") for cell in done.cells for out in cell.get("outputs", ()))


@pytest.mark.docs
def test_the_model_study_keeps_to_its_cap_and_goes_on_when_that_is_raised(server):
    """A script plays here: teammates write two of the demo's functions, and solo agents one.

    In rounds the second comes only at the end, and the advisor costs as much as a step.
    """
    one = "def unique(items): return [*dict.fromkeys(items)]\n"
    two = one + "def reverse_words(text): return ' '.join(text.split()[::-1])\n"

    def script(request):
        if "post" in request.tools:
            return [call("submit", answer=two), call("list_posts")]
        last = "Your brief" in request.text and (request.agent, request.step) == (3, 2)
        return call("submit", answer=two if last else one)

    server.script = script
    settings = {"api_base": server.settings["api_base"], "price": [0, 500], "max_tokens": 20}
    plan = {"model": server.settings["model"], "settings": settings, "steps": 2, "repeats": 2}

    with pytest.raises(papermill.PapermillExecutionError, match="greater than 0"):
        model_study(**plan, max_cost=0)
    assert "did not finish. Raise max_cost" in model_study(**plan, max_cost=0.5)
    assert len(server.output_tokens) * 0.01 <= 0.5
    printed = model_study(**plan, max_cost=5)
    assert "lead over solo: 1 (no spread" in printed
    rounds = printed.partition("rounds: 2 runs of 8.0 steps and $")[2]
    assert re.search(r"(?s)forum: 0 .*best for \$0.08: 1 .*forum: -1 ", rounds)
    made = pl.read_csv("runs/model_study/*/model_study.csv")
    assert made.columns[:-2] == pl.read_csv(STUDY / "model_study.csv").columns
    rows = [(1, 8, 0)] * 2 + [(2, 8, 8)] * 6 + [(2, 8, 0)] * 2
    assert made.select("score", "steps", "list_posts").rows() == rows
    assert made["cost"][-1] == pytest.approx(0.12)
    assert made["score_at_equal_cost"].to_list() == [1] * 2 + [2] * 6 + [1] * 2


@pytest.mark.docs
def test_the_manual_gives_the_intervals_of_the_shipped_model_study():
    printed = model_study(results=str(STUDY / "model_study.csv"))
    section = (ROOT / "docs/study.md").read_text().partition("## A real model")[2]
    exact, rounded = (
        [float(n) for found in re.findall(r"(\S+) \((\S+\d) to (\S+\d)\)", text) for n in found]
        for text in (printed, section.replace("\N{MINUS SIGN}", "-"))
    )
    assert len(exact) == 21
    assert rounded == pytest.approx(exact, abs=0.051)
