"""What a user can give a run from outside. The models are scripted servers."""

import asyncio
from pathlib import Path

import polars as pl
import pytest
from helpers import Fault, call, count_task, hill_task, results

import parallel_teams as pt
from parallel_teams.cli import main
from parallel_teams.runs.winner import describe

FILES = {"src/answer.txt": "1", "src/old.txt": "", "src/same.txt": "as it was", "README": "Read."}


def folder_task(**files):
    def verify(submission):
        return float((submission.path / "src/answer.txt").read_text())

    return count_task(verify=verify, submit="src", workspace=FILES | files)


def test_a_hint_is_heard_once_survives_a_compaction_and_marks_its_team(server, task):
    text = "Try {seven}.\n\nReally."

    def script(request):
        if len(server.requests) == 1:
            assert main(["hint", "run", text, "--team", "1"]) == 0
        if request.step == 3 and not server.summaries and "seven" in request.text:
            return Fault(400, "longer than the maximum model length")
        return call("submit", answer="7" if "Try {seven}" in request.text else "1")

    server.script = script
    run = server.run(task, teams=3, max_steps=4, max_live_agents=1, out="run")
    assert run.hints.select("team", "text", "heard_by").rows() == [(1, text, 1)]
    assert run.teams.select("hinted", "score").rows() == [(False, 1), (True, 7), (False, 1)]
    (note,) = (each for each in results(run, 1) if "were dropped" in each)
    assert note.count(text) == 1

    assert sorted(pt.selection_curve(run.teams, [1])["arm"]) == ["solo", "solo, hinted"]
    advice = pt.recommend(run.teams, 2)
    assert advice.options["pool"].to_list() == [2]
    assert "had a hint are left out" in str(advice)
    with pytest.warns(UserWarning, match="nobody is left at work"):
        run.hint("Too late.")
    assert pt.load(run.pack("copy")).hints.equals(run.hints)
    for wrong in (" ", "x" * 4001, 5):
        with pytest.raises(ValueError, match="A hint is text"):
            run.hint(wrong)


@pytest.mark.slow
def test_a_hint_reaches_every_agent_at_its_next_step(server, task):
    def script(request):
        if request.step == 2 and request.agent == 0:
            pt.load("run").hint("Think big.")
        return call("bash", command="sleep 0.5" if request.agent else "true")

    server.script = script
    run = server.run(task, team_size=2, max_steps=4, out="run")
    assert ["Think big." in text for text in results(run)] == [False, True, False, False]
    assert sum("Think big." in text for text in results(run, 0, 1)) == 1


@pytest.mark.parametrize(
    ("answer", "result"), [("2", (5, False)), ("x", (5, False)), ("7", (7, True))]
)
@pytest.mark.slow
def test_a_warm_start_is_the_result_unless_it_is_beaten(server, answer, result):
    Path("warm/src").mkdir(parents=True)
    Path("warm/src/answer.txt").write_text("5")
    server.play([call("bash", command=f"echo {answer} > src/answer.txt"), call("submit")])
    run = server.run(folder_task(), max_steps=1, start_from="warm")
    assert (run.best.score, run.best.improved) == result
    assert float((run.path / "best/src/answer.txt").read_text()) == result[0]
    assert f"+{result[0]}" in run.best.patch
    assert "What changed" in run.best.summary
    assert main(["report", str(run.path), "--out", "report.html"]) == 0


@pytest.mark.slow
def test_a_run_starts_from_an_earlier_winner_and_keeps_its_lineage(server):
    server.play([call("bash", command="echo 5 > src/answer.txt; rm src/old.txt"), call("submit")])
    first = server.run(folder_task(), max_steps=1, out="first")
    server.play([call("bash", command="cat README src/*; ls src"), call("submit")])
    task = folder_task(**{"src/same.txt": "newer"})
    second = server.run(task, max_steps=1, start_from=first, out="second")
    assert results(second)[0].startswith("Read.5\nneweranswer.txt\nsame.txt\n")
    assert "The starting files score 5." in second.transcript(0, 0)[0]["content"]
    assert "Nothing beat start_from" in describe(second.best)
    assert "-1\n" in second.best.patch
    assert "deleted file" in second.best.patch

    third = server.run(task, max_steps=1, start_from="second", out="third")
    lineage = third._folder.manifest().start_from
    assert (lineage.source, lineage.score) == (str(second.path), 5)
    assert lineage.start_from.source == str(first.path)

    cold = server.run(task, max_steps=1, out="cold")
    both = pl.concat([cold.teams, second.teams])
    assert pt.selection_curve(both, [1])["expected"].sort().to_list() == [1, 5]
    with pytest.raises(ValueError, match="more than one set of starting files"):
        pt.recommend(both, 1)


@pytest.mark.slow
def test_search_agents_start_from_a_folder_that_may_then_go():
    (folder := Path("mine")).mkdir()
    (folder / "answer.json").write_text('{"x": 3, "y": -1}')
    (folder / "notes.txt").write_text("The top.")
    (folder / ".env").write_text("KEY=1")
    task, settings = hill_task(), {"harness": "search", "start_from": folder, "max_steps": 1}
    run = asyncio.run(pt.run_here(task, teams=8, **settings))
    assert run.submissions["score"].median() > 99
    assert sorted(path.name for path in run.path.glob("teams/0/agents/0/[.n]*")) == ["notes.txt"]

    with pytest.raises(ValueError, match="start_from scores 100, which meets the `target`"):
        asyncio.run(pt.run_here(task, target=99, **settings))
    (folder / "answer.json").unlink()
    with pytest.raises(ValueError, match="nothing that 'task' takes"):
        pt.start(task, **settings)
    assert pt.resume(run, max_steps=2, progress=False).submissions["score"].median() > 99


def test_a_start_that_would_show_the_verifier_is_refused(task_folder):
    (task_folder / "answer.json").write_text("1")
    with pytest.raises(ValueError, match="would show agents the verifier"):
        pt.start(task_folder, model="gpt-4o", start_from=task_folder)


@pytest.mark.slow
def test_a_seat_that_moves_hears_a_hint_again_and_counts_once(server):
    def script(request):
        if len(server.requests) == 1:
            pt.load(next(Path("runs").iterdir())).hint("Go high.")
        return call("submit", answer=str(len(server.requests)))

    server.script = script
    run = server.run(count_task(), teams=2, team_size=1, schedule="tournament", max_steps=6)
    assert len(run.agents) == 3
    assert run.hints["heard_by"].to_list() == [2]
