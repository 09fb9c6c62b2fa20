"""A retry of a job never starts a second paid run unasked. The model is a scripted server."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import papermill
import pytest
from helpers import ROOT, count_task

import parallel_teams as pt
from parallel_teams.runs.folder import runs_in

PRICE = {"price": (0, 1000), "max_tokens": 20}


def calls(server):
    return len(server.probes) + len(server.requests)


@pytest.mark.filterwarnings("ignore:The run stopped at")
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"max_steps": 1}, "has finished"),
        ({"max_steps": 9, "target": 1}, "has finished"),
        ({"max_steps": 9, "max_cost": 0.09, **PRICE}, "has reached its max_cost"),
    ],
)
def test_a_run_that_has_ended_is_returned_without_a_call(server, task, settings, said, capsys):
    run, paid = server.run(task, **settings), calls(server)
    again = pt.start_or_resume(task, **server.settings, **settings, concurrency=7)
    assert (again.path.resolve(), again.status) == (run.path, run.status)
    assert (calls(server), len(runs_in(Path("runs")))) == (paid, 1)
    assert said in capsys.readouterr().err


@pytest.mark.slow
def test_more_money_or_a_limit_that_a_resume_raised_finds_the_same_run(server, task):
    run = server.run(task, max_steps=5, max_cost=0.09, **PRICE)
    settings = server.settings | PRICE | {"max_cost": 1}
    pt.start_or_resume(task, max_steps=5, **settings).wait(progress=False)
    assert (run.status, len(run.steps)) == ("finished", 5)
    pt.resume(run, max_steps=6, progress=False)
    assert pt.start_or_resume(task, max_steps=6, **settings).path.resolve() == run.path


@pytest.mark.slow
def test_retries_at_the_same_moment_share_one_run(server, task_folder):
    def retry(_):
        return pt.start_or_resume(task_folder, max_steps=1, **server.settings).wait(progress=False)

    with ThreadPoolExecutor(3) as pool:
        assert len({run.path.resolve() for run in pool.map(retry, range(3))}) == 1
    assert calls(server) == 3


def edit_the_task(run, folder):
    (folder / "hidden.txt").write_text("5")


def damage_the_record(run, folder):
    (run.path / "run.json").write_text("{")


def damage_the_events(run, folder):
    (run.path / "events.jsonl").write_text("{\n")


def leave_no_way_to_resume(run, folder):
    events = run.path / "events.jsonl"
    events.write_text("".join(events.read_text().splitlines(keepends=True)[:-1]))
    (run.path / "parts.json").unlink()


@pytest.mark.parametrize(
    ("accident", "message"),
    [
        (edit_the_task, "its `task` differs.*pt.start"),
        (damage_the_record, "its record cannot be read"),
        (damage_the_events, "is damaged"),
        (leave_no_way_to_resume, "A resume needs parts.json"),
    ],
)
def test_a_run_that_may_be_this_one_refuses_the_call(server, task_folder, accident, message):
    accident(server.run(task_folder, max_steps=1), task_folder)
    with pytest.raises(ValueError, match=message):
        pt.start_or_resume(task_folder, max_steps=1, **server.settings)
    assert (calls(server), len(runs_in(Path("runs")))) == (3, 1)


def test_a_value_that_a_notebook_s_verifier_captured_is_no_reason_to_pay_again(server):
    def task(scratch):
        return count_task(verify=lambda submission: len(scratch))

    server.run(task("/scratch/job-1"), max_steps=1)
    with pytest.raises(ValueError, match="its `task` differs"):
        pt.start_or_resume(task("/scratch/job-2"), max_steps=1, **server.settings)


def test_an_arm_s_new_server_is_no_reason_to_pay_again(server, task):
    arms = [{"model": server.settings}]
    server.run(task, arms=arms, max_steps=1, model=None, api_base=None)
    moved = server.settings | {"api_base": server.settings["api_base"] + "/"}
    with pytest.raises(ValueError, match="its `profiles` differs"):
        pt.start_or_resume(task, arms=[{"model": moved}], max_steps=1)


@pytest.mark.slow
def test_a_new_file_is_the_same_task_and_another_instance_or_shape_is_another_run(
    server, task_folder
):
    settings = server.settings | {"max_steps": 1}
    run = server.run(task_folder, max_steps=1)
    shutil.copy(task_folder / "hidden.txt", task_folder / "copy.txt")
    assert pt.start_or_resume(task_folder, **settings).path.resolve() == run.path
    pt.start_or_resume(task_folder, teams=2, **settings).wait(progress=False)
    server.run("relay:seed=1", max_steps=1)
    pt.start_or_resume("relay:seed=2", **settings).wait(progress=False)
    assert len(runs_in(Path("runs"))) == 4


@pytest.mark.docs
@pytest.mark.parametrize(
    ("notebook", "shape"), [("run", {}), ("sweep", {"team_sizes": [1, 2], "agents_per_size": 5})]
)
def test_a_notebook_makes_a_second_run_only_when_it_is_asked_to(notebook, shape):
    counts = []
    for more in ({}, {}, {"resume": False}):
        parameters = {"harness": "search", "max_steps": 2} | shape | more
        papermill.execute_notebook(
            ROOT / f"nbs/experiments/{notebook}.ipynb", "out.ipynb", parameters
        )
        counts.append(len(runs_in(Path("runs"))))
    assert counts == [1, 1, 2]


@pytest.mark.slow
def test_a_launcher_that_was_killed_before_its_record_does_not_block_the_retry(server, task):
    Path("run/teams").mkdir(parents=True)
    for name in ("run.lock", "parts.json"):
        Path("run", name).touch()
    settings = server.settings | {"max_steps": 1, "out": "run"}
    with pytest.raises(ValueError, match="not an empty folder"):  # it has only lost its record
        pt.start_or_resume(task, **settings)
    Path("run/teams").rmdir()
    assert pt.start_or_resume(task, **settings).wait(progress=False).status == "finished"


def test_a_copy_of_the_task_beside_other_answers_is_not_given_the_first_one_s_run(server):
    Path("a/task").mkdir(parents=True)
    Path("a/task/instruction.md").write_text("Go.")
    Path("a/task/verify.py").write_text("def verify(s): return float(open('../truth').read())")
    Path("a/truth").write_text("1")
    run = server.run("a/task", max_steps=1)
    shutil.copytree("a", "b")
    assert pt.start_or_resume("b/task", max_steps=1, **server.settings).path.resolve() == run.path
    Path("b/truth").write_text("5")
    with pytest.raises(ValueError, match="b/truth, which has changed"):
        pt.start_or_resume("b/task", max_steps=1, **server.settings)
