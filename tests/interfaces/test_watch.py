"""The Watch tab's widgets, with no browser. Models are scripted."""

import re
import shutil
import threading
from pathlib import Path

import pytest
from helpers import ScriptedServer, call, count_task, hill_task, search_here, until
from repos import git, make_repo, solver_task

import parallel_teams as pt
from parallel_teams import cli
from parallel_teams.runs.brackets import describe_cut
from parallel_teams.runs.folder import RunFolder
from parallel_teams.settings.schedule import Cut, Standing
from parallel_teams.widgets import controls
from parallel_teams.widgets.monitor import RunView
from parallel_teams.widgets.parts import RenderThread


def watching(run):
    view = RunView(RenderThread(tick=None), prepare=None)
    view.show(RunFolder(run.path))
    return view


@pytest.mark.slow
def test_a_branch_is_made_once_and_in_a_repository_that_has_moved(server):
    repo = make_repo()
    server.play([call("bash", command="sed -i s/10/4/ src/solver/__init__.py"), call("submit")])
    run = server.run(solver_task(repo), max_steps=1)
    moved = repo.rename("moved")
    box = watching(run).result.branch
    box._create()
    assert "Give its folder in “Repository”" in box.problem.value
    assert not box.repo.layout.display
    box.repo.value, box.name.value = str(moved), "no good"
    assert not box.problem.value
    box._create()
    assert "not a valid branch name" in box.problem.value
    assert not box.done.value

    box.name.value = "cheaper"
    for _ in range(2):
        box._create()
        assert "Created the branch cheaper" in box.done.value
        assert not box.problem.value
    assert "+COST = 4" in git(moved, "show", "cheaper")
    git(moved, "branch", "-D", "cheaper")
    box._create()
    assert git(moved, "log", "-1", "--format=%B", "cheaper").strip() == run.best.summary.strip()


@pytest.mark.slow
def test_a_noisy_run_shows_one_best_score_and_one_starter_score():
    def verify(submission):
        import json
        import random

        return 10 + json.loads((submission.path / "answer.json").read_text())["x"] + random.random()

    Path("start").mkdir()
    Path("start/answer.json").write_text('{"x": 0, "y": 0}')
    run = search_here(hill_task(verify=verify, workspace="start"), teams=2, max_steps=5)
    best, view = run.best, watching(run)
    assert best.interval
    assert best.score not in run.teams["score"]
    for page in view.head.value + view.result.head.value + view.board.value, run._repr_html_():
        assert re.findall(r"starter (?:scores )?(\d+\.\d+)", page) == [f"{best.starter_score:.6g}"]
        assert not re.search(r"best \d", page)
    assert f"finished, winner</td><td>{best.score:.6g}<" in view.board.value


def test_a_tournament_says_who_was_pruned_and_who_joined():
    run = search_here(hill_task(), teams=2, team_size=2, schedule="tournament", max_steps=4)
    (lost,), won = run.teams.filter(status="pruned")["team"], run.best.team
    view = watching(run)
    assert f"pruned team {lost}." in view.cuts.value
    assert f"Team {lost} gave up 2 seats: 2 to team {won}." in view.cuts.value
    assert "4 (2 new)" in view.board.value
    assert view.board.value.count("pt-pruned") == 1
    view.tables.selected_index, view.reader.agent.value = 1, 3
    view.show(RunFolder(run.path))
    assert view.agents.value.count(f"from team {lost}, cut 1") == 2
    assert view.agents.value.count("pruned at cut 1") == 2
    assert f"A newcomer, from team {lost}" in view.reader.newcomer.value


@pytest.mark.slow
def test_a_halving_run_with_large_scores_is_told_in_full_figures():
    def verify(submission):
        import json

        return 2_497_300_000 + round(
            1000 * json.loads((submission.path / "answer.json").read_text())["x"]
        )

    shape = {"teams": 9, "schedule": "halving", "cuts": [0.1, 0.5], "max_steps": 10}
    run = search_here(hill_task(verify=verify), **shape)
    view = watching(run)
    assert "10 of 10 steps an agent" in view.head.value
    assert ">pruned<" in view.chart.value
    for score in run.teams["score"]:
        assert f">{score:,.0f}</text>" in view.bracket.value
    assert "e+0" not in view.bracket.value + view.cuts.value


@pytest.mark.parametrize(
    ("standings", "why"),
    [
        ([Standing(0, 1, None), Standing(1, 1, None)], "No team had a score yet."),
        ([Standing(0, 1, 5.0)], "Only one team was left to rank"),
        ([Standing(0, 1, 5, 1, (3, 7)), Standing(1, 1, 4, 1, (2, 6))], "Noise spared team 1"),
    ],
)
def test_a_cut_says_why_it_pruned_nobody(standings, why):
    first, reason = describe_cut(Cut(0, 1, 0.5, tuple(standings), ()), 0.5, moves_seats=True)
    assert first.endswith("pruned nobody.")
    assert reason.startswith(why)


def test_a_second_click_on_resume_is_ignored_and_an_error_goes_when_the_run_moves_on(monkeypatch):
    run = search_here(hill_task(), max_steps=1)
    folder, box, calls, release = RunFolder(run.path), watching(run).controls, [], threading.Event()
    monkeypatch.setattr(controls, "restart", lambda *_, **typed: calls.append(release.wait(60)))
    first = threading.Thread(target=box._resume)
    first.start()
    until(lambda: box.resume.disabled)
    box._resume()
    release.set()
    first.join()
    assert len(calls) == 1
    assert "Give a higher total in “Steps”" in box.notice.text.value
    folder.record(folder.status())
    box.show(folder, live=False)
    assert not box.notice.text.value
    assert not box.resume.disabled


@pytest.mark.slow
def test_resume_takes_another_server_and_key_and_drops_a_warning_that_it_mends(server, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "the-other-key")
    priced = server.settings | {"price": (0, 1000), "max_tokens": 300}
    run = pt.run(count_task(), team_size=4, max_steps=1, max_cost=1, progress=False, **priced)
    view = watching(run)
    assert "“Max $” allows 3 at once" in view.notes.value
    box = view.controls
    assert box.server["api_base"].placeholder == f"now {server.settings['api_base']}"
    with ScriptedServer() as other:
        box.server["api_base"].value = other.settings["api_base"]
        box.server["api_key_env"].value = "OTHER_KEY"
        box.limits["max_steps"].value, box.limits["max_cost"].value = "2", "$10, $50"
        box._resume()
        assert "“Max $” takes one amount" in box.notice.text.value
        box.limits["max_cost"].value = "$1,000"
        box._resume()
        run.wait(progress=False)
    assert [each.headers["Authorization"] for each in other.requests] == [
        "Bearer the-other-key"
    ] * 4
    view.show(RunFolder(run.path))
    assert "of $1,000.00" in view.head.value
    assert "at once" not in view.notes.value


@pytest.mark.slow
def test_warnings_of_the_runner_and_its_workers_are_in_each_interface_s_words(server, capsys):
    def verify(submission):
        from parallel_teams.util.log import warn
        from parallel_teams.util.messages import Setting

        print("Chatter about max_cost.")
        warn("The column max_cost is odd.\nTry another ", Setting("advisor"), ".")
        return 1

    task = pt.Task(instruction="Count.", verify=verify)
    limits = {"team_size": 2, "max_steps": 1, "minutes": 1, "concurrency": 1}
    run = pt.run(task, progress=False, **limits, **server.settings)
    printed = capsys.readouterr().err
    assert "Warning: The column max_cost is odd.\nTry another `advisor`.\n" in printed
    assert "# parts" not in printed
    view = watching(run)
    assert "The column max_cost is odd. Try another “Advisor” in Launch." in view.notes.value
    assert "A higher concurrency under “Tuning” in Launch allows more." in view.notes.value
    assert "Chatter" not in view.notes.value
    assert "Chatter about max_cost." in view._log.tail
    assert not any("# parts" in line for line in view._log.tail)

    capsys.readouterr()
    flags = ["--max-steps", "2", "--concurrency", "1"]
    assert cli.main(["resume", str(run.path), *flags]) == 0
    assert "A higher --concurrency allows more." in capsys.readouterr().err


@pytest.mark.slow
def test_resume_asks_for_a_missing_team_s_spending(server):
    run = server.run(count_task(), teams=2, max_steps=1, price=(1, 1))
    (run.path / "ledger.txt").unlink()
    shutil.rmtree(run.path / "teams/1")
    box = watching(run).controls
    assert box.lost_cost.layout.display == "none"
    box.limits["max_steps"].value, box.limits["max_cost"].value = "2", "$5"
    box._resume()
    box.show(RunFolder(run.path), live=False)
    assert "had spent as “Lost $”" in box.notice.text.value
    assert not box.lost_cost.layout.display
    box.lost_cost.value = "$0.04"
    box._resume()
    assert run.wait(progress=False).status == "finished"
    assert run.cost > 0.04
