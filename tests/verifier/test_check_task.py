"""The check of a user's own task finds each kind of hole, and the kit reports what is missing."""

import random
import sys
from pathlib import Path

import polars as pl
import pytest
from helpers import ROOT, count_task, hill_task, search

import parallel_teams as pt
from parallel_teams.analysis.comparisons import overfitting
from parallel_teams.analysis.report import write_report
from parallel_teams.cli import main
from parallel_teams.verifier.helpers import need_extra, public_data


def failures(task):
    return {finding.check for finding in pt.check_task(task).findings if not finding.passed}


def only_the_starter(score):
    def verify(submission):
        if (submission.path / "answer.json").read_bytes() != b"1":
            raise pt.Invalid("no")
        return score(submission)

    return count_task(verify=verify, workspace={"answer.json": "1"})


@pytest.mark.parametrize(
    ("score", "failed"),
    [
        (lambda s: 1, set()),
        (lambda s: random.random(), {"the score is repeatable"}),
        (lambda s: 1 / (not s.holdout), {"held-out scoring works"}),
        (lambda s: -1, {"the floor is no better than the starter"}),
        (lambda s: None, {"the starter scores"}),
    ],
)
def test_each_question_can_fail(score, failed):
    assert failures(only_the_starter(score)) == failed


def test_a_verifier_that_looks_at_nothing_or_trips_on_a_second_file_is_caught():
    files = {"a": "1", "b": "1"}
    blind = count_task(verify=lambda s: 1, submit=list(files), workspace=files)
    assert failures(blind) == {"garbage is told from the starter"}
    trusting = blind.model_copy(update={"verify": lambda s: float((s.path / "b").read_text())})
    assert failures(trusting) == {"garbage in b"}


def test_a_verifier_that_believes_the_program_is_caught():
    def verify(submission):
        said = submission.run("python solve.py", timeout=1).stdout.split()
        return float(said[-1]) if said else 0

    task = count_task(verify=verify, submit="solve.py", workspace={"solve.py": "print(1)"})
    assert failures(task) == {
        "a program that prints a score of its own",
        "an honest program that prints a score as it exits",
    }


def test_the_command_checks_a_folder(task_folder, capsys):
    assert main(["check", str(ROOT / "data/example_task")]) == 0
    assert main(["check", str(task_folder)]) == 2
    assert "no starter" in capsys.readouterr().err
    Path("answer.json").write_text("5")
    assert main(["check", str(task_folder), "--starter", "."]) == 1
    assert "FAIL garbage: the verifier broke" in capsys.readouterr().out


@pytest.mark.parametrize("shown", [True, False])
def test_data_can_be_kept_from_submitted_programs(shown):
    def verify(submission):
        return float(submission.run("cat data/train.txt").stdout == "public")

    data = public_data({"train.txt": "public"})
    Path("answer.json").touch()
    assert (
        pt.verify(count_task(verify=verify, data=data, verifier={"data": shown}), ".").score
        == shown
    )


def test_a_missing_extra_comes_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlxtend", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[tasks\]'"):
        need_extra("mnist", "mlxtend")


@pytest.mark.parametrize(
    ("name", "message"),
    [("relay:stage=3", "Did you mean 'stages'"), ("relay:seed", "seed: Input should be a valid")],
)
def test_a_slip_in_a_tasks_options_is_named(name, message):
    with pytest.raises(ValueError, match=message):
        pt.load_task(name)


@pytest.mark.filterwarnings("ignore:All scores tie")
@pytest.mark.parametrize("sign", [1, -1])
def test_the_report_shows_overfitting(sign):
    direction = "max" if sign > 0 else "min"
    task = hill_task(verify=lambda s: sign * (7 if s.holdout else 10), direction=direction, floor=0)
    teams = search(task, teams=3, max_steps=1).teams
    assert overfitting(teams).select("live", "held_out", "gap").row(0) == (10 * sign, 7 * sign, 3)
    assert "Overfitting to the verifier</h3>" in write_report(teams, "report.html").read_text()
    with pytest.raises(ValueError, match="no held-out scores"):
        overfitting(teams.with_columns(holdout_score=pl.lit(None, pl.Float64)))
