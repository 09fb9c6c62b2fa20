"""The harness says where a timed repository's time goes, or says once why it cannot."""

import asyncio
import os
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from helpers import call
from repos import make_repo

import parallel_teams as pt
from parallel_teams.budget.resources import Resources
from parallel_teams.repo import samplers
from parallel_teams.repo.profile import Sources, describe
from parallel_teams.repo.samplers import Frame, Samples, read_stacks
from parallel_teams.sandboxes._base import make_sandbox
from parallel_teams.util.files import File, Overlay
from parallel_teams.util.hardware import cores_set_aside
from parallel_teams.verifier.launch_check import try_verifier
from parallel_teams.verifier.pool import VerifierPool
from parallel_teams.verifier.submission import Submission

LIBRARY = "import zlib\n\ndef work():\n    zlib.compress(bytes(range(256)) * 50_000)\n"
PROJECT = {"src/lib/__init__.py": LIBRARY, "bench.py": "import lib\nlib.work()\n"}


def change(code):
    return Overlay({"src/lib/__init__.py": File(code.encode())}).packed()


def launch(files=PROJECT, later=(), warm=None, sandbox="auto", **settings):
    """The starter, and the profile of each of `later`."""
    usual = {"editable": "src"} | ({} if "score" in settings else {"benchmark": "python bench.py"})
    task = pt.Task.from_repo(make_repo(files), instruction="Be quick.", **usual | settings)
    task = task.prepared(sandbox)
    confined = make_sandbox(sandbox, task, task.verifier)

    async def run(cores):
        with VerifierPool(confined, Resources(), cores) as pool:
            starter = await try_verifier(pool, Overlay({}).packed(), warm=warm)
            return starter, *[await pool.profile(each) for each in later]

    with cores_set_aside(int(task.timed), 1) as cores:
        return asyncio.run(run(cores))


@pytest.fixture
def submission():
    task = pt.Task(instruction="Be quick.", verify=len, submit=".")
    sandbox = make_sandbox("auto", task, task.verifier)
    sandbox.prepare()
    (folder := Path("files").absolute()).mkdir()
    with closing(Submission(folder, False, lambda: sandbox)) as empty:
        empty.run("python -m venv --without-pip .venv")
        yield empty


@pytest.mark.slow
def test_the_starters_profile_names_the_hot_line_and_the_native_call_under_it():
    (starter,) = launch(benchmark="sh -c 'true; python bench.py'")
    first = starter.profile.splitlines()[2]
    assert "work  src/lib/__init__.py:4 (" in first
    assert "`zlib.compress(" in first
    assert "% in " in first
    assert "parallel_teams" not in starter.profile


@pytest.mark.slow
def test_a_submission_is_profiled_off_the_timing_core_and_one_that_fails_gives_nothing(capfd):
    timing_core = min(os.sched_getaffinity(0))
    off_core = f"import os\nassert {timing_core} not in os.sched_getaffinity(0)\n{LIBRARY}"
    renamed = LIBRARY.replace("def work", "def pack") + "work = pack\n"
    later = [change(off_core), change("raise SystemExit(3)")]
    starter, aside, broken = launch(later=later, warm=change(renamed))
    assert "pack  src/lib/__init__.py:4" in starter.warm.profile
    assert "work  src/lib/__init__.py:6" in aside
    assert broken == ""
    assert "no profile" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_submission_cannot_name_its_functions_after_a_hidden_file():
    telling = """import glob, time
name = "".join(open(path).read() for path in glob.glob("answers.txt")) or "nothing_seen"
exec(compile(f"def {name}(): time.sleep(0.1)\\nwork = {name}", __file__, "exec"))
"""
    files = PROJECT | {"answers.txt": "swordfish"}
    starter, profile = launch(files, [change(telling)], hidden=["answers.txt"])
    assert "work" in starter.profile
    assert "nothing_seen" in profile
    assert "swordfish" not in profile


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "settings", "cause"),
    [
        ({"src/words.txt": "a"}, {"benchmark": "sort src/*"}, "only Python"),
        (PROJECT, {"benchmark": "python -c pass"}, "almost no time in editable"),
        (PROJECT, {"hidden": ["bench.py"]}, "without the hidden files: it exited with 2"),
    ],
)
def test_the_launch_says_once_why_there_is_no_profile(files, settings, cause, capfd):
    (starter,) = launch(files, **settings)
    said = [line for line in capfd.readouterr().err.splitlines() if "no profile" in line]
    assert starter.profile == ""
    assert [cause in line for line in said] == [True]


@pytest.mark.slow
def test_a_score_that_is_no_time_is_not_profiled(capfd):
    (starter,) = launch(score="python bench.py; echo 1", direction="min")
    assert starter.profile == ""
    assert "no profile" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_command_that_does_not_end_is_cut_off_and_still_profiled(submission, monkeypatch):
    monkeypatch.setattr(samplers, "MOST_SECONDS", 2)
    submission.place({"a.py": "while True:\n    pass\n"})
    found = samplers.sample(submission, ".venv/bin/python a.py", 1)
    text = describe(found, Sources(["a.py"], lambda path: ""))
    assert "from the first 2 s of the command" in text
    assert "100%  100%  <module>  a.py:" in text


def test_a_profiler_that_is_refused_gives_its_reason(submission, monkeypatch):
    (refused := Path("refused")).write_text("#!/bin/sh\necho Permission Denied >&2; exit 1\n")
    monkeypatch.setattr(samplers, "_py_spy", lambda: refused)
    with pytest.raises(samplers.NoProfile, match=r"no samples\. Permission Denied"):
        samplers.sample(submission, "true", 1)


@pytest.mark.repos
def test_node_is_profiled():
    assert shutil.which("node")
    spin = "exports.spin = function spin() {\n  for (let i = 0; i < 2e8; i++);\n};\n"
    files = {"src/a.js": spin, "bench.js": "require('./src/a.js').spin();", "package.json": "{}"}
    (starter,) = launch(files, benchmark="node bench.js")
    assert "spin  src/a.js:" in starter.profile.splitlines()[2]


@pytest.mark.container
def test_a_container_has_its_images_packages_and_is_profiled():
    image = "localhost/parallel-teams-test"
    command = "python -c 'import pip' && python bench.py"
    (starter,) = launch(sandbox="container", image=image, benchmark=command)
    assert "work  src/lib/__init__.py:4" in starter.profile


def test_waiting_for_a_program_counts_only_if_that_program_is_not_sampled():
    wait = "main (/w/b.py:2);run (/usr/lib/python3.12/subprocess.py:550) 9"
    parent = f'process 1:"ours";process 2:"python -c a;b";{wait}\n'
    child = 'process 1:"ours";process 2:"python -c a;b";process 3:"python";f (/w/a.py:1) 7\n'
    assert read_stacks(parent, "/w").total() == 9
    assert read_stacks(parent + child + "no stack\n", "/w") == {(Frame("f", "a.py", 1),): 7}


def test_names_from_a_submission_are_short_and_on_one_line():
    stacks = Counter({(Frame(f"{n}\r\x1b[2J\u2028" + "x" * 999, "a.js", 1),): 1 for n in range(30)})
    text = describe(Samples(stacks), Sources(["a.js"], lambda path: "\x0c" + "y" * 999))
    assert len(text.splitlines()) == 14
    assert all(line.isprintable() and len(line) < 200 for line in text.split("\n"))


def test_imports_are_one_row_and_work_at_import_time_has_its_own():
    loading = Frame("_find_and_load", "<frozen importlib._bootstrap>", 1)
    outer = Frame("<module>", "b.py", 1), loading
    inner = *outer, Frame("<module>", "a.py", 1), loading
    stacks = Counter({outer: 10, inner: 30, (*outer, Frame("<module>", "a.py", 2)): 60})
    code = {"a.py": "import numpy\nTABLE = [0] * 10**8", "b.py": "import a"}
    lines = describe(Samples(stacks), Sources(code, code.get)).splitlines()
    assert lines[2] == " 60%   60%  <module>  a.py:2 (60%) `TABLE = [0] * 10**8`"
    assert lines[-1] == " 40%   40%  all imports  a.py:1 (30%) `import numpy`"


def test_a_native_source_is_found_by_the_end_of_its_path_and_a_library_is_not():
    sources = Sources(["src/fast.c", "setup.py"], lambda path: "")
    assert sources.in_project(Frame("f", "/gone/build/src/fast.c", 3)).file == "src/fast.c"
    assert sources.in_project(Frame("f", "/elsewhere/setup.py", 3)) is None
    assert sources.in_project(Frame("f", ".venv/lib/python3.12/site-packages/x/y.so")) is None


@pytest.mark.slow
def test_agents_get_the_profile_at_the_start_with_a_new_best_and_in_a_fresh_context(server):
    quicker = call("edit", path="src/lib/__init__.py", old="50_000", new="20_000")
    replies = [[quicker, call("submit")], call("done"), call("done")]
    server.script = lambda request: replies[len(server.requests) - 1]
    slow = PROJECT | {"src/lib/__init__.py": LIBRARY.replace("50_000", "50_000 * 4")}
    given = {"editable": "src", "benchmark": "python bench.py", "skip_checks": "fresh inputs"}
    server.run(pt.Task.from_repo(make_repo(slow), instruction="Be quick.", **given), max_steps=3)
    first, verdict, fresh = (request.last for request in server.requests)
    assert "src/lib/__init__.py:4" in first.partition("in your starting files")[2]
    profile = verdict.partition("Where its time goes:")[2].partition("\n\n")[0]
    assert "src/lib/__init__.py:4" in profile
    assert profile in fresh
