"""Whole runs of search agents. The detached runner plays those that are about its process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import polars as pl
import psutil
import pytest
from helpers import ROOT, hill_task, search, search_here, until

import parallel_teams as pt
from parallel_teams.runs.charts import MAX_ROWS, best_over_time
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.frames import stores
from parallel_teams.store.database import Store
from parallel_teams.store.rows import FORMAT, EntryRow


@pytest.mark.slow
def test_the_seed_decides_every_score():
    def scores(**settings):
        run = search_here("groundwater", teams=2, team_size=3, max_steps=30, **settings)
        return run.submissions.select("team", "id", "agent", "score").rows(), run.best.score

    first = scores(seed=1)
    assert len(first[0]) == 180
    assert scores(seed=1, verifiers=1, max_live_agents=3) == first
    assert scores(seed=2) != first


def test_frames_and_the_winner_agree_when_lower_is_better():
    arms = [{"team_size": 1, "teams": 2}, {"team_size": 3, "teams": 1}]
    run = search(ROOT / "data/example_task", arms=arms, max_steps=40)
    teams, submissions = run.teams, run.submissions
    labels = teams.select("status", "task", "harness", "model", "limits", "direction", "floor")
    assert set(labels.rows()) == {
        ("finished", "example_task", "search", None, "max_steps=40", "min", 1000)
    }
    assert teams["score"].to_list() == [submissions.filter(team=t)["score"].min() for t in range(3)]
    assert run.best.score == teams["score"].min() == run.agents["score"].min()
    assert run.best.path == run.path / "best"
    for holdout, column in ((False, "score"), (True, "holdout_score")):
        again = pt.verify(ROOT / "data/example_task", run.best.path, holdout=holdout)
        assert again.score == teams[column][run.best.team]
    assert set(run.posts["team"]) == {2}
    assert len(run.steps) == len(submissions) == 200


@pytest.mark.parametrize("probability", [0, 1])
def test_searchers_copy_as_often_as_they_are_told_to(probability):
    run = search_here(hill_task(), team_size=4, max_steps=25, copy_probability=probability)
    reads = run.steps.filter(pl.col("tools").list.contains("read_post"))
    assert (len(reads) > 5) if probability else reads.is_empty()
    scored = set(run.submissions.select("agent", "score").rows())
    assert set(run.posts.select("agent", "author_score").rows()) <= scored
    if probability:
        assert run.agents["score"].min() > 99


def test_arms_start_interleaved_and_whole():
    arms = [{"team_size": 1, "teams": 4}, {"team_size": 2, "teams": 2}]
    run = search_here(hill_task(), arms=arms, max_live_agents=2, max_steps=5)
    query = "SELECT time FROM events ORDER BY rowid"
    spans = {team: store.rows(query) for team, store in stores(RunFolder(run.path))}
    order = sorted(spans, key=spans.get)
    assert order == [0, 4, 1, 2, 5, 3]
    assert spans[4][0] >= spans[0][1]
    assert spans[1][0] >= spans[4][1]


@pytest.mark.slow
def test_a_run_outlives_its_launcher_and_stops_on_request():
    code = """import parallel_teams as pt
pt.start("groundwater", harness="search", team_size=2, minutes=5, out="run")"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    run = pt.load("run")
    try:
        live = until(lambda: run.best)
        assert (run.status, run.teams["status"][0]) == ("running", "running")
        assert pt.verify("groundwater", live.path).score == live.score
        with pytest.raises(TimeoutError):
            run.wait(0.1, progress=False)
    finally:
        pt.stop("run")
    assert (run.status, run.teams["status"][0]) == ("stopped", "stopped")
    assert set(run.agents["stop_reason"]) == {"stopped"}
    assert run.teams["holdout_score"][0] is not None
    assert (run.path / "best/answer.json").exists()
    assert run.stop().status == "stopped"


def stuck_run():
    flag = Path("stuck").absolute()

    def verify(submission):
        if flag.exists():
            flag.write_text("yes")
            time.sleep(600)
        return 1

    run = pt.start(hill_task(verify=verify, timeout=900), harness="search", minutes=5)
    until(lambda: run.best)
    flag.touch()
    until(flag.read_text)
    return run, psutil.Process(run.pid).children(recursive=True)


def gone(processes):
    with suppress(psutil.NoSuchProcess):
        return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)
    return gone(processes)  # one ended just now


@pytest.mark.slow
def test_sigterm_is_a_stop_that_does_not_wait_for_a_stuck_verifier():
    run, workers = stuck_run()
    os.kill(run.pid, signal.SIGTERM)
    assert run.wait(60, progress=False).status == "stopped"
    assert gone(workers)


def test_a_killed_run_is_dead_and_keeps_its_records():
    run, workers = stuck_run()
    os.kill(run.pid, signal.SIGKILL)
    with pytest.warns(UserWarning, match="process died"):
        run.wait(60, progress=False)
    assert (run.status, run.teams["status"][0], run.best.score) == ("dead", "failed", 1)
    assert (run.best.path / "answer.json").exists()
    assert workers
    until(lambda: gone(workers))


def test_no_sandbox_is_a_warning():
    with pytest.warns(UserWarning, match="runs as you"):
        assert search(hill_task(), max_steps=1, sandbox="none").best


@pytest.mark.slow
def test_progress_is_a_bar_on_a_terminal_and_else_lines(capsys, monkeypatch):
    run = pt.run(hill_task(), harness="search", teams=2, max_steps=3)
    out, log = capsys.readouterr()
    assert "teams finished" not in out
    assert "\r" not in log
    *earlier, last = log.strip().split("\n")
    assert "100%  2/2 teams finished, 6 steps" in last
    assert not any("100%" in line for line in earlier if "2/2" not in line)

    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    run.wait()
    assert capsys.readouterr().err.strip().split("\r")[-1].startswith("100%|")


@pytest.fixture
def old_run(request):
    sample = ROOT / f"tests/data/format-{getattr(request, 'param', 1)}"
    return Path(shutil.copytree(sample, "a run?#1"))


def test_a_format_1_store_gains_a_journal_when_it_is_written_to(old_run):
    before = pt.load(old_run).submissions
    with closing(Store.create(old_run / "teams/0/team.db")) as store:
        store.append(EntryRow(1, 0, 1, 0.5, "vote", "{}"))
    assert pt.load(old_run).journal["kind"].to_list() == ["vote"]
    assert pt.load(old_run).submissions.equals(before)


@pytest.mark.parametrize("old_run", range(1, FORMAT + 1), indirect=True)
def test_a_folder_of_each_format_opens_whole_and_runs_nothing(old_run):
    version = json.loads((old_run / "run.json").read_text())["format"]
    (old_run / "launch.pickle").write_bytes(b"cpathlib\nPath\n(S'")
    before = sorted(old_run.rglob("*"))
    run = pt.load(old_run)
    expected = json.loads((ROOT / f"tests/data/format-{version}.json").read_text())
    for name, columns in expected.items():
        assert getattr(run, name).select(list(columns)).to_dict(as_series=False) == columns
    assert (run.status, len(run.transcript(0, 0)) > 3) == ("finished", True)
    assert len(pt.teamwork(run).teams) == 2
    assert sorted(old_run.rglob("*")) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 99}', "Upgrade the package"), ("{", "damaged"), ("[]", "damaged")],
)
def test_a_folder_that_cannot_be_read_says_why(old_run, text, message):
    (old_run / "run.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        pt.load(old_run)


def test_a_huge_run_still_fits_in_a_chart():
    history = json.dumps({"scores": [[n, n] for n in range(1000)], "tokens": []})
    teams = pl.DataFrame({"team": range(100), "team_size": 1, "seconds": 1e3, "score": 999.0})
    points = best_over_time(teams.with_columns(history=pl.lit(history)))
    assert MAX_ROWS / 2 < len(points) <= MAX_ROWS
    assert set(teams["score"]) <= set(points["score"])
