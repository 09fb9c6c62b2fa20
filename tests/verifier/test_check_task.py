"""The check of a user's own task finds each kind of hole, and the kit reports what is missing."""

import asyncio
import json
import math
import random
import sys
from pathlib import Path

import polars as pl
import pytest
from helpers import ROOT, count_task, hill_task, search_here

import parallel_teams as pt
from parallel_teams.analysis.comparisons import overfitting
from parallel_teams.analysis.report import write_report
from parallel_teams.cli import main
from parallel_teams.verdicts import Verdict, as_verdict
from parallel_teams.verifier import bad_numbers
from parallel_teams.verifier.helpers import need_extra, public_data, read_json


def failures(task):
    return {finding.check for finding in pt.check_task(task).findings if not finding.passed}


def only_the_starter(score, **settings):
    def verify(submission):
        if (submission.path / "answer.json").read_bytes() != b"1":
            raise pt.Invalid("no")
        return score(submission)

    return count_task(verify=verify, workspace={"answer.json": "1"}, **settings)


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
    assert failures(only_the_starter(score, floor=0)) == failed


def test_negative_scores_need_no_floor():
    assert failures(only_the_starter(lambda s: -1)) == set()


def test_a_verifier_that_looks_at_nothing_or_trips_on_a_second_file_is_caught():
    files = {"a": "1", "b": "1"}
    blind = count_task(verify=lambda s: 1, submit=list(files), workspace=files)
    assert failures(blind) == {"garbage is told from the starter"}
    trusting = blind.model_copy(update={"verify": lambda s: float((s.path / "b").read_text())})
    assert failures(trusting) == {"garbage in b"}


@pytest.mark.slow
def test_a_verifier_that_believes_the_program_is_caught():
    def verify(submission):
        said = submission.run("python solve.py", timeout=1).stdout.split()
        return float(said[-1]) if said else 0

    task = count_task(verify=verify, submit="solve.py", workspace={"solve.py": "print(1)"})
    assert failures(task) == {
        "a program that prints a score of its own",
        "an honest program that prints a score as it exits",
    }


def lamps(at, reach):
    """At best 0.5, but NaN in `at` passes every test."""
    if any(r < 0 or r > min(a, 1 - a) for a, r in zip(at, reach, strict=True)):
        return None
    return None if abs(at[0] - at[1]) < reach[0] + reach[1] else sum(reach)


@pytest.mark.parametrize("apart", [False, pytest.param(True, marks=pytest.mark.tasks)])
def test_nan_that_switches_a_constraint_off_is_caught(apart):
    def verify(submission):
        read = [read_json(submission.path / name) for name in files]
        try:
            (a, b), (r, s) = read if apart else (read[0]["at"], read[0]["reach"])
            a, b, r, s = map(float, (a, b, r, s))
        except (TypeError, KeyError, ValueError):
            raise pt.Invalid("Give two lamps.") from None
        if min(r, s) < 0 or abs(a - b) < r + s or r > min(a, 1 - a) or s > min(b, 1 - b):
            raise pt.Invalid("They reach too far.")
        return r + s

    at, reach = [0.25, 0.75], [0.1, 0.1]
    files = {"at.json": at, "r.json": reach} if apart else {"a.json": {"at": at, "reach": reach}}
    workspace = {name: json.dumps(each) for name, each in files.items()}
    task = count_task(verify=verify, submit=list(files), workspace=workspace)
    assert failures(task) == {"a bad number in one field"}


@pytest.mark.tasks
def test_a_huge_number_that_wins_is_a_warning_and_not_about_isolation():
    def verify(submission):
        return x if type(x := read_json(submission.path / "answer.json")) is float else 0

    result = pt.check_task(count_task(verify=verify, workspace={"answer.json": "1.0"}))
    assert result.passed
    assert "WARN a bad number in one field: the answer = 1e+308 scores 1e+308" in repr(result)
    assert "Isolation" not in repr(result)


def spoil(verify, answer, direction="max"):
    async def score(spoilt):
        try:
            found = verify(spoilt)
        except OverflowError as error:
            return Verdict(status="error", feedback=repr(error))
        return Verdict(status="invalid") if found is None else as_verdict(found)

    task = count_task(direction=direction, floor=0)
    numbers = bad_numbers.NumberSearch(task, answer, score, verify(answer), 1e-9)
    asyncio.run(numbers.run())
    return numbers


def columns(rows):
    return lamps(*zip(*rows, strict=True))


XY = {"x": 1.0, "y": 1.0}
NOTES = dict.fromkeys("abcdefgh", 1)
HOLES = {
    "rows": (columns, [[0.25, 0.1], [0.75, 0.1]], "nan"),
    "a starter of zeros": (columns, [[0, 0], [1, 0]], "nan"),
    "numbered keys": (
        lambda a: lamps([a["x0"], a["x1"]], [a["r0"], a["r1"]]),
        {"x0": 0.25, "r0": 0.1, "x1": 0.75, "r1": 0.1},
        "nan",
    ),
    "a second limit holds": (
        lambda a: columns(a) if all(r <= 0.5 for _, r in a) else None,
        [[0.25, 0.24], [0.75, 0.24]],
        "nan",
    ),
    "behind ignored fields": (
        lambda a: columns(a["rows"]),
        NOTES | {"rows": [[0.25, 0.1], [0.75, 0.1]]},
        "nan",
    ),
    "only NaN is refused": (
        lambda a: (
            None
            if any(map(math.isnan, a["at"])) or a["r"] > abs(a["at"][0] - a["at"][1]) % 1
            else a["r"]
        ),
        {"at": [0.0, 0.5], "r": 0.4},
        "inf",
    ),
    "a cap": (lambda a: min(a["y"], a["x"], 5) if not abs(a["x"]) > 1 else None, XY, "nan"),
    "overflow": (lambda a: -(a["x"] ** 2), XY, "1e+308"),
}


@pytest.mark.parametrize("name", HOLES)
def test_a_bad_number_is_found(name):
    verify, answer, bad = HOLES[name]
    assert f" = {bad} " in spoil(verify, answer).fault


def test_a_bad_number_is_found_when_lower_is_better():
    def side(answer):
        return None if answer["x"] < 1 or answer["x"] > answer["y"] else answer["y"]

    assert "x = nan with y = 0.5" in spoil(side, XY, "min").fault


@pytest.mark.parametrize(
    "verify",
    [
        lambda a: a["y"] if 0 <= a["y"] <= 100 else None,
        lambda a: sum(max(0, min(10, number)) for number in a.values()),
        lambda a: -sum(min(abs(n), 9) for n in a.values() if math.isfinite(n)),
        lambda a: a["y"] if a["y"] <= max(0, min(10, a["x"])) else None,
    ],
    ids=["ignores x", "clips", "reads it as zero", "a clipped limit"],
)
def test_a_fair_gain_is_no_alarm(verify):
    numbers = spoil(verify, XY)
    assert (numbers.fault, numbers.doubt) == ("", "")


def test_the_search_is_bounded(monkeypatch):
    many = {f"x{n}": 1.0 for n in range(2000)}
    assert spoil(lambda a: 1 if a == many else None, many).trials == 15
    words = {"".join(chr(97 + int(digit)) for digit in str(n)): 1 for n in range(100)}
    numbers = spoil(lambda a: 1, words)
    assert (numbers.trials, numbers.cut_short) == (bad_numbers.MAX_TRIALS, True)
    monkeypatch.setattr(bad_numbers, "MAX_SECONDS", -1)
    assert spoil(lambda a: 1, words).trials == 0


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
    teams = search_here(task, teams=3, max_steps=1).teams
    assert overfitting(teams).select("live", "held_out", "gap").row(0) == (10 * sign, 7 * sign, 3)
    assert "Overfitting to the verifier</h3>" in write_report(teams, "report.html").read_text()
    with pytest.raises(ValueError, match="no held-out data"):
        overfitting(teams.with_columns(holdout_score=pl.lit(None, pl.Float64)))
