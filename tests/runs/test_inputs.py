"""Every file that a verifier reads counts, wherever it lies and however it is opened."""

import asyncio
import json
import secrets
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import IMAGE, hill_task, search, search_here, until

import parallel_teams as pt
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.inputs import InputCheck, variable
from parallel_teams.sandboxes.container import find_engine
from parallel_teams.team.run import GRACE_SECONDS
from parallel_teams.util.errors import SetupError
from parallel_teams.verifier.fingerprint import fingerprint
from parallel_teams.verifier.pool import Worker


def pool_of(task, **settings):
    run = search_here(task, **{"max_steps": 1, **settings})
    assert run.status == "finished"
    return run.teams["fingerprint"][0]


def folder_task(body, name="task", top=""):
    (folder := Path(name).absolute()).mkdir(parents=True, exist_ok=True)
    (folder / "instruction.md").write_text("Guess.")
    (folder / "task.toml").write_text("[space]\nx = [0, 1]\n")
    imports = "import os, pathlib, subprocess, time\n"
    (folder / "verify.py").write_text(f"{imports}{top}\ndef verify(submission):\n    {body}\n")
    return folder


def in_text(file, number):
    file.write_text(f"{number}\n")


def in_parquet(file, number):
    pl.DataFrame({"x": [number]}).write_parquet(file)


def in_npy(file, number):
    with file.open("wb") as stream:
        np.save(stream, number)


def in_sqlite(file, number):
    with closing(sqlite3.connect(file)) as database:
        database.execute(f"pragma user_version = {number}")


READERS = {
    "open": (in_text, "float(open(path).read())"),
    "numpy": (in_npy, "__import__('numpy').load(path)"),
    "polars": (in_parquet, "__import__('polars').scan_parquet(path).collect().item()"),
    "sqlite": (
        in_sqlite,
        "__import__('sqlite3').connect(f'file:{path}?mode=ro', uri=True)"
        ".execute('pragma user_version').fetchone()[0]",
    ),
    "a program": (in_text, "float(subprocess.check_output(f'cat <{path}', shell=True))"),
}


@pytest.mark.parametrize(
    "reader", [pytest.param(n, marks=[pytest.mark.slow] * (n != "open")) for n in READERS]
)
def test_a_file_outside_the_folder_counts_by_its_content_and_not_its_place(reader):
    write, read = READERS[reader]

    def pool(project, number):
        task = folder_task(f"path = '../truth' + str(1); return {read}", f"{project}/task")
        write(Path(project, "truth1"), number)
        run = search_here(task, max_steps=1)
        assert run.best.score == number
        return run.teams["fingerprint"][0]

    assert pool("a", 1) == pool("b", 1) != pool("c", 5)


@pytest.mark.parametrize("name", [".weights", ".config/weights", "linked/weights"])
def test_a_dot_file_or_a_linked_folder_counts(name):
    task = folder_task(f"return float(open({name!r}).read())")
    for folder in ("elsewhere", "task/.config"):
        Path(folder).mkdir()
    (task / "linked").symlink_to("../elsewhere")
    (task / "linked/loop").symlink_to(".")
    (task / "project").symlink_to("..")
    in_text(task / name, 1)
    before = fingerprint(pt.load_task(task))
    for litter in (".DS_Store", ".verify.py.swp", ".env", ".gitignore"):
        (task / litter).touch()
    assert fingerprint(pt.load_task(task)) == before
    in_text(task / name, 5)
    assert fingerprint(pt.load_task(task)) != before


def test_an_edited_file_is_refused_at_a_resume_even_if_only_the_held_out_score_reads_it():
    task = folder_task("return float(open(f'../{submission.holdout}').read())")
    for name in ("True", "False"):
        in_text(Path(name), 1)
    run = search_here(task, max_steps=1)
    in_text(Path("True"), 5)
    with pytest.raises(SetupError, match=rf"began: {Path.cwd()}/True\. Put it back"):
        pt.resume(run, max_steps=2)
    assert len(run.steps) == 1


def test_a_named_file_counts_though_no_submission_got_as_far_as_reading_it():
    truth = str(Path("truth").absolute())

    def verify(submission):
        if json.loads((submission.path / "answer.json").read_text())["x"] < 99:
            raise pt.Invalid("Too small.")
        return float(Path(truth).read_text())

    pools = []
    for number in (1, 1, 5):
        in_text(Path(truth), number)
        pools.append(pool_of(hill_task(verify=verify)))
    assert pools[0] == pools[1] != pools[2]


IN_C = "os.read(__import__('ctypes').CDLL(None).open(b'w.bin', 0), 9)"


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("truth", "open('../truth').read()"),
        pytest.param("task/.weights", "open('.weights').read()", marks=pytest.mark.slow),
        pytest.param("task/.weights", "subprocess.check_output('./judge')", marks=pytest.mark.slow),
        pytest.param("task/w.bin", IN_C, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_an_edit_stops_a_live_run_and_no_score_comes_from_it(file, read):
    task = folder_task(f"time.sleep(0.01); return float({read})")
    (task / "judge").write_text("#!/bin/sh\ncat .weights")
    (task / "judge").chmod(0o755)
    in_text(Path(file), 1)
    run = pt.start(task, harness="search", teams=2, max_steps=60)
    until(lambda: run.best)
    in_text(Path(file), 5)
    with pytest.warns(UserWarning, match="changed") as warned:
        assert run.wait(progress=False).status == "failed"
    assert f"{Path(file).name}. Put it back" in str(warned[0].message)
    in_text(Path(file), 1)
    assert pt.resume(run, progress=False).status == "finished"
    assert run.submissions["score"].to_list() == [1] * 120


@pytest.mark.slow
@pytest.mark.parametrize("cases", [".", ".."])
def test_one_more_case_in_a_folder_of_cases_is_refused(cases):
    task = folder_task(
        f"return sum(int(f.read_text()) for f in pathlib.Path('{cases}').glob('*.in'))"
    )
    in_text(task / cases / "1.in", 1)
    run = search_here(task, max_steps=1)
    for name in ("2.in", "figure.png"):
        in_text(task / cases / name, 1)
    name = "2.in" if cases == "." else str(Path("2.in").absolute())
    with pytest.raises(SetupError, match=f"began: {name}. Put it back"):
        pt.resume(run, max_steps=2)
    assert pt.resume(run, max_steps=2, ignore=name, progress=False).best.score == 2


def test_a_file_here_that_is_named_like_the_submission_does_not_count():
    Path("answer.json").write_text("a leftover")
    assert pool_of(hill_task()) == fingerprint(hill_task())


WRITERS = """
import json, sqlite3, tempfile
LOG, DB = pathlib.Path('../log'), '../seen.db'

def write():
    LOG.write_text(LOG.read_text() + 'x')
    with open('counter', 'a') as stream: stream.write('x')
    subprocess.run('date +%N >> ../by_a_program', shell=True)
    with sqlite3.connect(DB, timeout=30) as database:
        database.execute('create table if not exists seen(x)')
        database.execute('insert into seen values (1)')
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run('date +%N > out', shell=True, cwd=scratch)
        return len(open(scratch + '/out').read())
"""


@pytest.mark.slow
def test_what_a_verifier_writes_never_counts():
    task = folder_task("return write()", top=WRITERS)
    for name in ("log", "task/counter", "by_a_program"):
        Path(name).touch()
    plain = fingerprint(pt.load_task(task))
    run = search(task, teams=4, max_steps=20, verifiers=4)
    assert pt.resume(run, max_steps=25, progress=False).status == "finished"
    assert set(run.teams["fingerprint"]) == {plain}
    (task / "counter").write_text("")
    assert pool_of(task) == plain


@pytest.mark.slow
def test_a_module_outside_a_task_s_folder_counts_by_its_syntax():
    task = folder_task("return shared.W", top="import sys; sys.path.append('..'); import shared")
    pools = []
    for text in ("W = 1", "W = 1  # so", "W = 5"):
        Path("shared.py").write_text(text)
        pools.append(pool_of(task))
    assert pools[0] == pools[1] != pools[2]


def test_a_declared_fingerprint_stands_for_the_files_in_a_pool():
    def verify(submission):
        return float(Path("truth").read_text())

    verify.fingerprint = "v1"
    in_text(Path("truth"), 1)
    assert pool_of(hill_task(verify=verify)) == fingerprint(hill_task(verify=verify))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["a notebook", "a module"])
def test_a_path_in_text_moves_with_its_project_or_is_refused(where):
    (project := Path("old").absolute()).mkdir()
    verify = f"def verify(s): return float(open({str(project / 'truth')!r}).read())\n"
    (project / "mine.py").write_text(verify)
    (project / "launch.py").write_text(
        (verify if where == "a notebook" else "from mine import verify\n")
        + "import parallel_teams as pt\n"
        + "task = pt.Task(instruction='Go.', verify=verify, space={'x': [0, 1]})\n"
        + "pt.run(task, harness='search', max_steps=1, out='run')"
    )
    in_text(project / "truth", 7)
    subprocess.run([sys.executable, "launch.py"], cwd=project, check=True)
    before = pt.load("old/run").teams["fingerprint"][0]
    project.rename("new")
    if where == "a module":
        with pytest.raises(SetupError, match=r"old/truth\. Put it back"):
            pt.resume("new/run", max_steps=2)
    else:
        run = pt.resume("new/run", max_steps=2, progress=False)
        assert run.submissions["score"].to_list() == [7, 7]
        assert run.teams["fingerprint"][0] == before


@pytest.mark.slow
def test_a_resume_is_refused_under_another_version_of_a_package(monkeypatch):
    (packages := Path("site-packages").absolute()).mkdir()
    (packages / "grader.py").write_text("WEIGHT = 1")
    (packages / "grader-1.dist-info").mkdir()
    (about := packages / "grader-1.dist-info/METADATA").write_text("Name: grader\nVersion: 1\n")
    monkeypatch.syspath_prepend(packages)
    run = search(folder_task("import grader; return grader.WEIGHT"), max_steps=1)
    about.write_text("Name: grader\nVersion: 2\n")
    with pytest.raises(SetupError, match=r"began: the package grader\. "):
        pt.resume(run, max_steps=2)
    assert pt.resume(run, max_steps=2, ignore="the package grader").status == "finished"


def test_a_packed_run_pools_with_its_original():
    in_text(Path("truth"), 1)
    run = search_here(task := folder_task("return float(open('../truth').read())"), max_steps=1)
    run.pack("copy")
    pooled = pt.load("copy").teams["fingerprint"][0]
    assert pooled == run.teams["fingerprint"][0] != fingerprint(pt.load_task(task))


def test_a_retry_is_refused_with_its_cause_or_finds_its_run():
    def notebook(tried_by_hand):
        cache = {}

        def verify(submission):
            return cache.setdefault("truth", float(Path("truth").read_text()))

        if tried_by_hand:
            verify(None)
        return pt.start_or_resume(hill_task(verify=verify), **settings).wait(progress=False)

    settings = {"harness": "search", "max_steps": 1, "out": "run"}
    in_text(Path("truth"), 1)
    assert notebook(tried_by_hand=True).path == notebook(tried_by_hand=True).path
    with pytest.raises(SetupError, match=r"even a cache .*verify\.fingerprint"):
        notebook(tried_by_hand=False)


@pytest.mark.slow
def test_a_finished_run_is_not_returned_for_another_truth():
    task = folder_task("return float(open('../truth').read())")
    settings = {"harness": "search", "max_steps": 1, "out": "run"}
    in_text(Path("truth"), 1)
    pt.start_or_resume(task, **settings).wait(progress=False)
    in_text(Path("truth"), 5)
    with pytest.raises(SetupError, match=r"Its verifier read .*/truth, which has changed"):
        pt.start_or_resume(task, **settings)


@pytest.mark.slow
def test_a_file_that_a_library_writes_for_the_verifier_to_read_back_does_not_count():
    write = "polars.DataFrame({'x': [time.time()]}).write_csv('../' + str(1))"
    task = folder_task(f"{write}; return len(open('../' + str(1)).read())", top="import polars")
    assert pool_of(task, max_steps=5, verifiers=1) == fingerprint(pt.load_task(task))


@pytest.mark.container
def test_an_image_counts_by_its_id():
    engine, tag = find_engine(), f"localhost/parallel-teams-moving:{secrets.token_hex(4)}"
    Path("image").mkdir()
    Path("image/Dockerfile").write_text(f"FROM {IMAGE}\nLABEL version=2")
    try:
        engine.run("tag", IMAGE, tag)
        run = search_here(hill_task(image=tag), max_steps=1)
        assert pool_of(hill_task(image=tag)) == run.teams["fingerprint"][0]
        engine.run("tag", engine.built(Path("image/Dockerfile").absolute()), tag)
        assert pool_of(hill_task(image=tag)) != run.teams["fingerprint"][0]
        with pytest.raises(SetupError, match=f"began: the image {tag}"):
            pt.resume(run, max_steps=2)
    finally:
        engine.run("rmi", tag)


CACHES = {
    "sqlite": """
def cached(key):
    with __import__('sqlite3').connect('../cache.db', timeout=30) as database:
        database.execute('create table if not exists seen(key)')
        if not database.execute('select * from seen where key = ?', [key]).fetchone():
            database.execute('insert into seen values (?)', [key])
""",
    "shelve": """
def cached(key):
    with __import__('shelve').Shelf(__import__('dbm.dumb').dumb.open('../cache')) as shelf:
        shelf.setdefault(key, 1)
""",
}
CACHED = "cached((submission.path / 'answer.json').read_text()); return 1"


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("shelve", marks=pytest.mark.slow)])
def test_a_cache_that_first_hits_and_then_misses_stops_no_run(kind):
    task = folder_task(CACHED, top=CACHES[kind])
    first = pool_of(task, max_steps=2, verifiers=1)
    second = pool_of(task, max_steps=2, verifiers=1, seed=1)
    assert kind == "shelve" or first == second


@pytest.mark.slow
def test_a_database_of_answers_still_counts_if_the_verifier_would_create_its_table():
    body = (
        "return connect('../truth').executescript(CREATE).execute('select x from t').fetchone()[0]"
    )
    top = "from sqlite3 import connect\nCREATE = 'create table if not exists t(x)'"
    pools = []
    for number in (1, 5):
        with closing(sqlite3.connect("truth")) as database:
            database.executescript(f"drop table if exists t; create table t as select {number} x")
        pools.append(pool_of(folder_task(body, top=top)))
    assert pools[0] != pools[1]


@pytest.mark.slow
def test_an_entry_that_another_run_adds_to_a_cache_is_no_edit():
    body = "open('../cache/own.json', 'w'); return len([open(f) for f in glob('../cache/*')][:1])"
    Path("cache").mkdir()
    run = search_here(folder_task(body, top="from glob import glob"), max_steps=1)
    Path("cache/other.json").write_text("1")
    assert pt.resume(run, max_steps=2, progress=False).status == "finished"
    Path("cache/other.json").unlink()
    Path("cache/case.in").write_text("1")
    with pytest.raises(SetupError, match=r"other\.json"):
        pt.resume(run, max_steps=3)
    assert pt.resume(run, max_steps=3, ignore=str(Path("cache").absolute())).status == "finished"


def test_a_notebook_or_a_log_beside_the_verifier_counts_only_if_it_is_read():
    def pool(body, number):
        task = folder_task(body)
        for name in ("try.ipynb", "verify.log", "slurm-1.out"):
            in_text(task / name, number)
        return pool_of(task)

    saves = "subprocess.run('sleep .01; date > try.ipynb', shell=True); return 1"
    assert pool(saves, 1) == pool(saves, 5)
    reads = "return float(open('try.ipynb').read())"
    assert pool(reads, 1) != pool(reads, 5)


@pytest.mark.slow
def test_a_notebook_that_is_saved_during_a_run_neither_stops_it_nor_refuses_a_resume():
    task = folder_task("subprocess.run(['sleep', '0.02']); return 1")
    in_text(task / "try.ipynb", 1)
    run = pt.start(task, harness="search", max_steps=40)
    until(lambda: run.best)
    in_text(task / "try.ipynb", 2)
    assert run.wait(progress=False).status == "finished"
    assert pt.resume(run, max_steps=41, progress=False).status == "finished"


@pytest.mark.slow
def test_a_librarys_cache_does_not_count_where_a_variable_has_moved_it(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    Path("cache").mkdir()
    in_text(Path("cache/1"), 1)
    task = folder_task("return float(open('../cache/' + str(1)).read())")
    assert pool_of(task) == fingerprint(pt.load_task(task))


@pytest.mark.slow
def test_data_counts_on_a_disk_that_a_variable_names_as_the_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("scratch").absolute()))
    Path("scratch").mkdir()
    task, pools = folder_task("return float(open('../scratch/' + str(1)).read())"), set()
    for number in (1, 2):
        in_text(Path("scratch/1"), number)
        pools.add(pool_of(task))
    assert len(pools) == 2


@pytest.mark.slow
def test_a_verify_file_can_declare_its_fingerprint():
    in_text(Path("truth"), 1)
    task = folder_task("return float(open('../truth').read())\nverify.fingerprint = 'v1'")
    assert pool_of(task) == fingerprint(pt.load_task(task))


@pytest.mark.slow
@pytest.mark.parametrize("read", ["os.environ['WEIGHT']", "os.getenv('weight'.upper())"])
def test_a_variable_that_the_verifier_asks_for_counts(read, monkeypatch):
    others = "{**os.environ}, os.environ.copy(), os.getenv('JUDGE_KEY'), os.getenv('SLURM_JOB_ID')"
    task = folder_task(f"{others}; return float({read})")
    settings = {"harness": "search", "max_steps": 1, "out": "run"}
    monkeypatch.setenv("WEIGHT", "1")
    run = pt.start_or_resume(task, **settings).wait(progress=False)
    for name in ("OTHER", "JUDGE_KEY", "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "new")
    assert search(task, max_steps=1).teams["fingerprint"][0] == run.teams["fingerprint"][0]
    monkeypatch.setenv("WEIGHT", "5")
    assert search(task, max_steps=1).teams["fingerprint"][0] != run.teams["fingerprint"][0]
    with pytest.raises(SetupError, match=r"began: the variable WEIGHT\. Put it back"):
        pt.resume(run, max_steps=2)
    with pytest.raises(SetupError, match="read the variable WEIGHT, which has changed"):
        pt.start_or_resume(task, **settings)


@pytest.mark.slow
def test_an_edit_ends_a_noisy_run_without_waiting_for_its_final_round(monkeypatch):
    monkeypatch.setattr("parallel_teams.runs.final_round.FINAL_GRACE_SECONDS", 10**6)
    monkeypatch.setitem(GRACE_SECONDS, "live", 0)
    task = folder_task("time.sleep(0.01); return float(open('../truth').read()) + time.time() % 1")
    in_text(Path("truth"), 1)

    async def edit():
        while not (Path("run/teams/0").exists() and len(pt.load("run").submissions) > 2):
            await asyncio.sleep(0.05)
        in_text(Path("truth"), 5)

    async def both():
        run = pt.run_here(task, harness="search", max_steps=10**4, out="run")
        return await asyncio.wait_for(asyncio.gather(run, edit()), 50)

    assert asyncio.run(both())[0].status == "failed"


def test_a_node_that_lacks_the_launchers_variable_is_refused(monkeypatch):
    def refusal(on_node):
        return asyncio.run(InputCheck(RunFolder(Path.cwd())).check([on_node], "node 1"))

    monkeypatch.delenv("WEIGHT", raising=False)
    lacking = variable("WEIGHT")
    monkeypatch.setenv("WEIGHT", "5")
    assert "on node 1 are not those of the launching machine: the variable WEIGHT" in refusal(
        lacking
    )


def test_a_file_written_just_before_a_worker_starts_is_older_than_it(tmp_path):
    for number in range(5):
        in_text(file := tmp_path / f"weight-{number}", number)
        with closing(Worker((), 1, (tmp_path, 0), tmp_path)) as worker:
            assert file.stat().st_ctime_ns < worker.began
