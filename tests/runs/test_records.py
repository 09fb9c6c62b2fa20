"""A run's records outlast signals, readers, damage, edits, moves and a second host."""

import asyncio
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, call, count_task, hill_task, search_here, signal_tree, until

import parallel_teams as pt
from parallel_teams.launch import runner
from parallel_teams.launch.resume import restart
from parallel_teams.launch.retry import start_or_resume
from parallel_teams.launch.runner import execute_run
from parallel_teams.launch.saved import load_launch
from parallel_teams.runs import lock as run_lock
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.warnings import run_warnings
from parallel_teams.store.database import Store
from parallel_teams.store.rows import EventRow, StepRow
from parallel_teams.team import run as team_run


@pytest.fixture
def sample():
    """A finished run of two teams."""
    return pt.load(shutil.copytree(ROOT / "tests/data/format-3", "sample"))


@pytest.mark.slow
def test_sigterm_to_every_process_during_final_scoring_loses_no_score():
    gate, started = Path("gate").absolute(), Path("run/teams").absolute()

    def verify(submission):
        if started.exists() and gate.exists():
            gate.write_text("scoring")
            while gate.exists():
                time.sleep(0.02)
        return 7

    gate.touch()
    run = pt.start(
        hill_task(verify=verify, feedback="final"), harness="search", max_steps=1, out="run"
    )
    until(gate.read_text)
    signal_tree(run.pid, signal.SIGTERM)
    gate.unlink()
    pt.resume(run.wait(progress=False), progress=False)
    assert run.teams.select("status", "score", "holdout_score").row(0) == ("finished", 7, 7)
    assert set(run.submissions["status"]) == {"valid"}


@pytest.mark.parametrize("cut_off", ["live", "final", "holdout"])
def test_a_verdict_that_a_stop_cut_off_is_given_at_the_resume(cut_off, server, monkeypatch):
    gate, stop = Path("gate").absolute(), Path("run/stop").absolute()

    def verify(submission):
        score = float((submission.path / "answer.json").read_text())
        if gate.exists() and submission.holdout == (cut_off == "holdout"):
            stop.touch()
            time.sleep(600)
        return score

    gate.touch()
    monkeypatch.setattr(team_run, "GRACE_SECONDS", {"live": 0, "final": 0})
    server.play(call("submit", answer="5"))
    task = count_task(verify=verify, feedback="final" if cut_off == "final" else "live")
    run = server.run(task, max_steps=1, out="run")
    assert (run.status, run.teams["holdout_score"][0]) == ("stopped", None)

    gate.unlink()
    resume_here(run)
    assert run.teams.select("status", "score", "holdout_score").row(0) == ("finished", 5, 5)
    assert run.submissions.select("id", "step", "score").rows() == [(1, 1, 5)]


def resume_here(run):
    """A resume that does not pay for litellm's import again."""
    with (folder := RunFolder(run.path)).reclaim():
        launch = load_launch(folder)
        asyncio.run(execute_run(folder, launch.task, launch.settings))


def test_a_store_that_closes_under_a_reader_is_whole():
    with closing(Store.create(path := Path("team.db"))) as store:
        store.append(EventRow(0, 0, "finished"))
        reader = Store(path)
    with closing(reader), closing(Store(Path(shutil.copy(path, "copy.db")))) as copy:
        assert copy.last_event().status == "finished"


def test_a_run_ends_with_whole_stores_though_a_reader_was_in_the_middle_of_one():
    gate, path = Path("gate").absolute(), Path("run/teams/0/team.db")

    def verify(submission):
        while submission.holdout and not gate.exists():
            time.sleep(0.02)
        return 1

    def read():
        until(path.exists)
        with closing(Store(path)) as store, store.snapshot():
            store.last_event()
            gate.touch()
            until(lambda: pt.load("run").teams["status"][0] == "finished")
            time.sleep(0.3)

    (reader := threading.Thread(target=read)).start()
    run = search_here(hill_task(verify=verify), max_steps=3, out="run")
    reader.join()
    assert [file.name for file in path.parent.glob("team.db*")] == ["team.db"]
    assert run.teams.select("status", "steps").row(0) == ("finished", 3)


def test_a_store_is_folded_though_its_log_went_with_its_last_reader(sample):
    """The reader leaves after it has held up the fold, and before the writer has closed."""
    folder = RunFolder(sample.path)
    with closing(sqlite3.connect(folder.store(0))) as writer:
        writer.execute("PRAGMA journal_mode = WAL")
    assert [file.name for file in folder.team(0).glob("team.db*")] == ["team.db"]
    asyncio.run(runner._fold_logs(folder, 10))
    assert sample.teams["status"][0] == "finished"  # in write-ahead mode, this makes a new log
    assert [file.name for file in folder.team(0).glob("team.db*")] == ["team.db"]


def leave_a_step_in_the_log(run):
    """Put team 0 back to work, and return its open store."""
    (folder := RunFolder(run.path)).record("running")
    store = folder.open_store(0)
    store.append(EventRow(9, time.time(), "running"), StepRow(0, 99, 9.5, 0, 0, 0, 0, 0, "[]"))
    return store


def test_an_ended_run_with_rows_in_a_log_says_so(sample):
    with closing(leave_a_step_in_the_log(sample)):
        RunFolder(sample.path).record("finished")
        with pytest.warns(UserWarning, match="use its `pack`"):
            sample.wait(progress=False)


def test_a_packed_run_has_every_row_and_nothing_private(sample):
    (sample.path / "launch.pickle").touch()
    with closing(leave_a_step_in_the_log(sample)):
        shutil.unpack_archive(sample.pack("out/dead.zip"), "unpacked")
        with RunFolder(sample.path).reclaim():
            live = pt.load(sample.pack("live"))
        dead = pt.load("unpacked/dead")
        assert 99 in sample.steps["step"]
        assert all(copy.steps.equals(sample.steps) for copy in (live, dead))
    assert (dead.status, dead.teams["status"].to_list()) == ("dead", ["failed", "finished"])
    assert (live.status, live.teams["status"].to_list()) == ("stopped", ["stopped", "finished"])
    names = {file.name for file in live.path.rglob("*") if file.is_file()}
    assert names == {
        "run.json",
        "events.jsonl",
        "run.lock",
        "team.db",
        "answer.json",
        "removed.txt",
    }
    with pytest.raises(ValueError, match="already exists"):
        sample.pack("live")


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_an_earlier_format_can_be_packed(version):
    run = pt.load(ROOT / f"tests/data/format-{version}")
    copy = pt.load(run.pack("copy"))
    assert copy.teams.drop("folder").equals(run.teams.drop("folder"))
    assert copy.transcript(0, 0) == run.transcript(0, 0)
    with pytest.raises(ValueError, match="A packed copy has none"):
        pt.resume(copy, max_steps=99)


DAMAGE = {
    "halved": lambda data: data[: len(data) // 2],
    "short of a few bytes": lambda data: data[:-100],
    "empty": lambda data: b"",
    "another kind of file": lambda data: b"version https://git-lfs" * 99,
    "overwritten after its first page": lambda data: data[:4096].ljust(len(data), b"\xff"),
}


@pytest.mark.filterwarnings("ignore:.*team.db")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_store_is_named_and_the_other_teams_are_read(sample, damage):
    tables = "steps", "submissions", "posts", "journal", "agents"
    before = {name: getattr(sample, name).filter(team=1) for name in tables}
    score, file = sample.teams["score"][1], sample.path / "teams/0/team.db"
    file.write_bytes(DAMAGE[damage](file.read_bytes()))

    for name in tables:
        with pytest.warns(UserWarning, match="teams/0/team.db"):
            assert getattr(sample, name).filter(team=1).equals(before[name])
    assert sample.teams.select("status", "score").rows() == [("failed", None), ("finished", score)]
    assert str(file) in sample.teams["detail"][0]
    assert any(str(file) in text for text in run_warnings(RunFolder(sample.path)))
    assert (sample.best.team, sample.best.score) == (1, score)
    assert json.loads((sample.best.path / "answer.json").read_text())
    assert pt.teamwork(sample).teams["team"].to_list() == [1]
    assert pt.load(sample.pack("copy")).teams["status"].to_list() == ["failed", "finished"]
    with pytest.raises(ValueError, match=r"teams/0/team\.db"):
        sample.transcript(0, 0)


@pytest.mark.filterwarnings("ignore:.*team.db")
@pytest.mark.slow
def test_a_resume_refuses_a_damaged_store_and_replays_a_deleted_team():
    run = search_here(hill_task(), teams=2, max_steps=2)
    before = run.submissions["score"]
    os.truncate(run.path / "teams/0/team.db", 5000)
    with pytest.raises(ValueError, match=r"teams/0/team\.db"):
        restart(run)
    shutil.rmtree(run.path / "teams/0")
    assert pt.resume(run, progress=False).submissions["score"].equals(before)


@pytest.mark.parametrize("line", [b"\0\0\xff", b'{"time": 1}'])
def test_a_damaged_event_is_named_by_its_file_and_line(sample, line):
    file = sample.path / "events.jsonl"
    first, rest = file.read_bytes().split(b"\n", 1)
    file.write_bytes(b"\n".join([first, line, rest]))
    with pytest.raises(ValueError, match=r"Line 2 of .*events\.jsonl is damaged"):
        pt.load(sample.path)


def test_a_run_says_which_task_files_changed_while_it_was_live(task_folder, server):
    (task_folder / "verify.py").write_text("def verify(s): return open('cache', 'a').write('1')")

    def edit(request):
        (task_folder / "hidden.txt").write_text("edited")
        return call("submit", answer=1)

    server.script = edit
    with pytest.warns(UserWarning, match=r"changed while the run was live: hidden\.txt\. "):
        server.run(task_folder, max_steps=1).wait(progress=False)


@pytest.mark.slow
def test_a_renamed_project_resumes_with_its_task_folder(task_folder, monkeypatch):
    (task_folder / "task.toml").write_text('data = ["tables"]\n[space]\nx = [0, 1]')
    (task_folder / "tables").mkdir()
    (task_folder / "verify.py").write_text("def verify(s): return int(open('hidden.txt').read())")
    Path("old").mkdir()
    task_folder.rename("old/guess")
    monkeypatch.chdir("old")
    search_here("guess", max_steps=1, out="runs/first")
    Path("guess/notes.txt").touch()
    Path.cwd().rename(Path.cwd().with_name("new"))
    run = start_or_resume("guess", harness="search", max_steps=2, out="runs/first")
    assert run.wait(progress=False).submissions["score"].to_list() == [731942] * 2


@pytest.mark.slow
def test_a_moved_project_resumes_with_its_modules_and_paths():
    Path("project").mkdir()
    Path("project/mine.py").write_text("ONE = 1")
    for name in ("project/near", "project/relative", "far"):
        Path(name).write_text("10")
    code = """import mine, parallel_teams as pt
from pathlib import Path
files = Path("near").resolve(), Path("relative"), Path("../far").resolve()
verify = lambda s: mine.ONE + sum(int(file.read_text()) for file in files)
task = pt.Task(instruction="Go.", verify=verify, space={"x": [0, 1]})
pt.run(task, harness="search", max_steps=1)"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd="project")
    Path("archive").mkdir()
    (path,) = Path("project").rename("archive/2026").glob("runs/*")
    run = pt.resume(path.rename(path.with_name("pilot")), max_steps=2, progress=False)
    assert run.submissions["score"].to_list() == [31, 31]


@pytest.fixture
def second_host(monkeypatch):
    """This process has another name, and sees no lock that the runner holds."""
    monkeypatch.setattr(run_lock, "this_host", lambda: "login-node")
    monkeypatch.setattr(run_lock.fcntl, "flock", lambda *_: None)


@pytest.mark.slow
def test_a_second_host_sees_a_live_run_and_does_not_resume_it(second_host):
    settings = {"harness": "search", "minutes": 5, "out": "run"}
    run = pt.start(hill_task(), **settings)
    pid = run.pid
    try:
        assert run.status == "running"
        with pytest.raises(ValueError, match="still running on "):
            restart(run)
        assert start_or_resume(hill_task(), **settings).pid == pid
        with pytest.raises(ValueError, match="Pack it there"):
            run.pack("copy")
    finally:
        (run.path / "stop").touch()
    assert run.wait(60, progress=False).status == "stopped"


def test_a_second_host_takes_over_a_silent_run_and_the_first_then_gives_up(monkeypatch):
    run = pt.start(hill_task(), harness="search", minutes=5)
    runner, folder = psutil.Process(run.pid), RunFolder(run.path)
    runner.suspend()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(run_lock, "this_host", lambda: "login-node")
            patch.setattr(run_lock.fcntl, "flock", lambda *_: None)
            patch.setattr(run_lock, "SILENT_SECONDS", 0.3)
            folder.reclaim().close()
            assert run.status == "dead"
    finally:
        runner.resume()
    until(lambda: not folder.alive())
    assert "taken over" in (run.path / "run.log").read_text()
