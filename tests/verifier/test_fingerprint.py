"""A cosmetic edit keeps a task's fingerprint, and a change of scoring changes it."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import chdir
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import ROOT, search

import parallel_teams as pt
from parallel_teams.adapters._arc_engine import Game, Replay
from parallel_teams.adapters._arc_tools import act, look
from parallel_teams.launch.record import manifest_of
from parallel_teams.migrations.fingerprint import old_fingerprint
from parallel_teams.migrations.format_3_code import in_format_3
from parallel_teams.settings.options import Settings
from parallel_teams.util import cache, plugins
from parallel_teams.util.errors import SetupError
from parallel_teams.verdicts import as_verdict
from parallel_teams.verifier.candidates import through_json
from parallel_teams.verifier.code_digest import SOURCE
from parallel_teams.verifier.fingerprint import code_parts, fingerprint

RELEASED = json.loads((ROOT / "tests/data/released/fingerprints.json").read_text())
CELL = """
import functools, json, re
from dataclasses import dataclass
import numpy as np, polars as pl
import parallel_teams as pt

TARGET, UNUSED = 3, 1
GRAVITY = 9.8
WEIGHTS = np.array([1.0, 2.0])
TABLE = pl.DataFrame({"bonus": [5]})
WORDS, PATTERN = {"left", "right", "up"}, re.compile("a+")

@functools.cache
def penalty(size, power=2):
    return size**power if size < 9 else penalty(size - 1)

@dataclass
class Judge:
    scale: float

    @property
    def offset(self):
        return 7

    def __call__(self, x):
        return self.scale * x + self.offset + Planet().g

class Planet:
    def __init__(self):
        self.g = GRAVITY

def make(judge):
    def verify(submission):
        x = json.loads((submission.path / "answer.json").read_text())["x"]
        extra = TABLE["bonus"][0] + len(WORDS) + bool(PATTERN.match("b"))
        return judge(extra - sum(w * penalty(abs(x - TARGET)) for w in WEIGHTS))
    return verify

def shout(agent, text: str):
    "Tell everyone."
    return text * TARGET

task = pt.Task(instruction="Guess.", verify=make(Judge(0.5)), space={"x": [0, 10]})
protocol = pt.Protocol(name="loud", tools=[shout])
"""
COSMETIC = {
    "a comment": ("def make", "\n# Built here.\n\ndef make"),
    "a docstring": ("(submission):", '(submission):\n        """Scores it."""'),
    "an annotation": ("(submission):", "(submission: object) -> float:"),
    "quotes and line breaks": ('["bonus"][0]', "[\n'bonus'\n][0]"),
    "an unused variable": ("= 3, 1", "= 3, 2"),
    "the order of a set": ('"left", "right"', '"right", "left"'),
}
SCORING = {
    "a constant": ("= 3, 1", "= 4, 1"),
    "an array": ("2.0]", "2.5]"),
    "a frame": ("[5]", "[6]"),
    "a set": ('"up"', '"down"'),
    "a pattern": ('"a+"', '"b+"'),
    "a helper": ("size**power", "size*power"),
    "a default": ("power=2", "power=3"),
    "a field of an object": ("Judge(0.5)", "Judge(0.6)"),
    "a property": ("return 7", "return 8"),
    "a constant of a constructor": ("9.8", "1.6"),
    "a method": ("* x +", "* x -"),
}
_cells = count()


def run_cell(old="", new="", text=CELL):
    assert old in text
    (file := Path(f"cell{next(_cells)}.py")).write_text(text.replace(old, new))
    return runpy.run_path(str(file.absolute()), run_name="__main__")


@pytest.mark.parametrize("edit", COSMETIC | SCORING)
def test_only_an_edit_to_the_scoring_changes_a_notebook_verifier(edit):
    edited = run_cell(*(COSMETIC | SCORING)[edit])["task"]
    assert (fingerprint(edited) == fingerprint(run_cell()["task"])) == (edit in COSMETIC)


def test_a_notebook_verifier_is_the_same_in_another_process():
    show = "from parallel_teams.verifier.fingerprint import fingerprint as f; print(f(task))"
    Path("script.py").write_text(CELL + show)
    variables = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "script.py"], env=variables, text=True)
    assert printed.strip() == fingerprint(run_cell()["task"])


STATEFUL = """
import functools, numpy as np, parallel_teams as pt
from parallel_teams.verifier.fingerprint import fingerprint

CACHE, HUGE, WORDS = {}, 10**5000, {"one", "three", "seven", "eleven"}
seeded = np.random.default_rng(0)

class Town:
    @functools.cached_property
    def size(self):
        return len(self.roads)

TOWNS = [Town() for _ in range(30)]
for town in TOWNS:
    town.roads = [other for other in TOWNS if other is not town]

def verify(submission):
    CACHE[submission] = seeded.random()
    return CACHE[submission] + TOWNS[0].size + len(WORDS) + HUGE % 7

task = pt.Task(instruction="Guess.", verify=verify)
before = fingerprint(task)
verify(None)
print(before, fingerprint(task))
"""


def test_state_counts_as_it_is_and_is_the_same_after_a_restart():
    def digests(hash_seed):
        Path("script.py").write_text(STATEFUL)
        variables = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "script.py"], env=variables).split()

    before, after = digests("1")
    assert before != after
    assert digests("2") == [before, after]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="a dataclass has Python's own code in it")
def test_format_3_is_recognised_and_pools_where_nothing_more_counts():
    plain, with_state = run_cell()["task"], run_cell(text=STATEFUL)["task"]
    # The release in format 3 gave these.
    assert fingerprint(plain) == "9e58638fae4c6f3964cb5017f6638a83da120f1dfc08cc5657031b8416780fdb"
    assert in_format_3(plain)["fingerprint"] == fingerprint(plain)
    assert in_format_3(with_state)["fingerprint"].startswith("2194acaf9c23e291")
    assert in_format_3(with_state)["fingerprint"] != fingerprint(with_state)


def test_a_declared_fingerprint_stands_for_objects_that_are_too_deep():
    chain = []
    for _ in range(5000):
        chain = [chain]
    task = pt.Task(instruction="Guess.", verify=lambda submission: len(chain))
    with pytest.raises(SetupError, match="nested too deeply"):
        fingerprint(task)
    digests = set()
    for task.verify.fingerprint in ("v1", "v2", "v1"):
        digests.add(fingerprint(task))
    assert len(digests) == 2


def test_modules_are_found_without_source_and_are_never_run(monkeypatch):
    Path("lazy_of_mine.py").write_text("def train():\n    from script_of_mine import fit\n")
    Path("script_of_mine.py").write_text("raise SystemExit('this ran')")
    monkeypatch.syspath_prepend(Path.cwd())
    exec("def verify(s):\n    import lazy_of_mine", names := {"__name__": "__main__"})
    found = code_parts(pt.Task(instruction="Go.", verify=names["verify"]))
    assert [name.split()[-1] for name in found] == ["source", "lazy_of_mine", "script_of_mine"]


def test_lambdas_and_functions_with_no_source_are_told_apart():
    near, far = (lambda s: 1), (lambda s: 2)
    typed = [eval(f"lambda s: {n}") for n in (3, 4, 4)]
    tasks = [pt.Task(instruction="Guess.", verify=each) for each in (near, far, *typed)]
    assert len(set(map(fingerprint, tasks))) == 4


def test_a_protocols_tools_count_by_their_code_values_and_descriptions():
    def tuning(*edit):
        cell = run_cell(*edit)
        return manifest_of(cell["task"], Settings(own_protocols=[cell["protocol"]])).tuning

    assert tuning() == tuning("    return text", "    # Louder.\n    return text")
    for edit in (("= 3, 1", "= 4, 1"), ("everyone", "someone"), ("text: str", "text: int")):
        assert tuning(*edit) != tuning()


@pytest.mark.slow
def test_a_changed_constant_is_never_picked_up_as_the_old_run():
    folder, settings = Path("private"), {"harness": "search", "max_steps": 1, "out": "run"}
    folder.mkdir()

    def task(*edit):
        cell = run_cell(*edit, text=CELL.replace("@functools.cache", ""))  # it cannot be pickled
        return cell["task"].model_copy(update={"folder": folder.absolute()})

    first = pt.start_or_resume(task(), **settings).wait(progress=False)
    (folder / "cache.txt").touch()
    assert pt.start_or_resume(task(*COSMETIC["a comment"]), **settings).path == first.path
    with pytest.raises(SetupError, match="with another `task`"):
        pt.start_or_resume(task(*SCORING["a constant"]), **settings)


@pytest.mark.slow
def test_a_verifier_in_a_module_counts_with_the_modules_that_it_imports(monkeypatch):
    Path("limits_of_mine.py").write_text("TOP = 5\n")
    code = (
        "import time\nSTARTED = time.time()\ndef verify(s):\n    from limits_of_mine import TOP\n"
    )
    Path("judge_of_mine.py").write_text(code + "    return TOP\n")
    monkeypatch.syspath_prepend(Path.cwd())
    task = pt.Task(
        instruction="Go.", verify=__import__("judge_of_mine").verify, space={"x": [0, 1]}
    )
    before, run = fingerprint(task), search(task, max_steps=1)

    Path("limits_of_mine.py").write_text("TOP = 5  # at most\n")
    assert fingerprint(task) == before
    assert pt.resume(run, max_steps=2, progress=False).status == "finished"
    Path("limits_of_mine.py").write_text("TOP = 6\n")
    assert fingerprint(task) != before
    with pytest.raises(SetupError, match=r"has changed since the run began: .*source in limits_of"):
        pt.resume(run, max_steps=3, progress=False)


@pytest.fixture
def folder(task_folder):
    (task_folder / "data").mkdir()
    (task_folder / "data/labels.txt").write_text("cat")
    (task_folder / "workspace/start.py").write_text("x = 1")
    (task_folder / "task.toml").write_text('data = "data"\n[space]\nx = [0, 1]\n')
    return task_folder


@pytest.mark.parametrize(
    ("name", "old", "new", "same"),
    [
        ("verify.py", "\n", "  # so\r\n", True),
        ("task.toml", 'data = "data"', "# Ours.\ndata='data'", True),
        ("instruction.md", "number.", "number.\r\n", True),
        ("verify.py", "-abs", "+abs", False),
        ("hidden.txt", "7", "8", False),
        ("data/labels.txt", "cat", "dog", False),
        ("workspace/start.py", "1", "1  # try 731942", False),
    ],
)
def test_only_an_edit_that_can_matter_changes_a_folder(folder, name, old, new, same):
    before, file = fingerprint(pt.load_task(folder)), folder / name
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    os.utime(file, ns=times)
    assert (fingerprint(pt.load_task(folder)) == before) == same


def test_large_data_is_read_once_and_again_after_an_edit(folder, monkeypatch):
    read, sha256 = [], cache._sha256
    monkeypatch.setattr(cache, "_sha256", lambda file: read.append(file.name) or sha256(file))
    monkeypatch.setattr(cache, "WORTH_KEEPING", 0)
    monkeypatch.setattr(cache, "SETTLED_SECONDS", -1)
    task = pt.load_task(folder)
    before = fingerprint(task)
    assert (fingerprint(task), read.count("labels.txt")) == (before, 1)
    Path("new").write_text("dog")
    Path("new").replace(folder / "data/labels.txt")
    assert fingerprint(task) != before


@pytest.mark.slow
def test_an_edit_is_seen_after_a_kill_that_came_before_the_first_event(folder):
    (folder / "verify.py").write_text("def verify(submission):\n    return 1\n")
    run = search(folder, max_steps=1)
    for name in ("teams", "best"):
        shutil.rmtree(run.path / name)
    (run.path / "events.jsonl").unlink()
    (folder / "data/labels.txt").write_text("dog")
    with pytest.raises(SetupError, match=r"has changed since the run began: data/labels\.txt"):
        pt.resume(run, progress=False)


@pytest.mark.parametrize("name", RELEASED["scoring"])
def test_a_bundled_scorer_is_the_released_one(name):
    """A new `VERSION` parts a task from its earlier runs, so it must be meant."""
    module = plugins.find("task", name.removesuffix("_sparse"))
    scorer = object.__new__(module.Locks if "relay" in name else module.Scorer)
    task = pt.Task(instruction="Any.", verify=scorer)
    task = task.model_copy(update={"move": getattr(scorer, "move", None)})
    assert code_parts(task)[SOURCE] == RELEASED["scoring"][name]


@pytest.mark.parametrize("name", RELEASED["whole"])
def test_a_released_fingerprint_is_still_recognised(name):
    bundled = name in plugins.names("task")
    options = {"outside": False} if name == "harbor" else {}  # the release kept only the workdir
    task = pt.load_task(name if bundled else f"{ROOT}/tests/formats/{name}", **options)
    assert old_fingerprint(task) == RELEASED["whole"][name]
    assert not bundled or fingerprint(task) == RELEASED["whole"][name]


def test_saved_rows_pool_by_their_fingerprint_alone():
    def pools(*rows):
        schema = ["fingerprint", "legacy_fingerprint", "limits"]
        frame = pl.DataFrame([*rows, *rows], schema=schema, orient="row")
        curve = pt.selection_curve(frame.with_row_index("score"), [1])
        return dict(curve.select("fingerprint", "pool").rows())

    old, new, edited = ("same", None, "max_cost=5"), ("same", "old", None), ("edited", "old", None)
    assert pools(old, new) == {"same": 4}
    assert pools(old, new, edited) == {"same": 4, "edited": 2}


def test_a_variable_that_is_named_like_an_attribute_is_no_part_of_a_task():
    def made(**variables):
        exec("def verify(submission): return len(submission.run('ls').stdout) * N", variables)
        return fingerprint(pt.Task(instruction="x", verify=variables["verify"]))

    assert made(N=1) == made(N=1, run="a pilot", stdout=3) != made(N=2)


PINNED = json.loads((ROOT / "tests/data/bundled_tasks.json").read_text())
CHANGED = (
    "If this change is meant, give the task a new VERSION, and record it in "
    "tests/data/bundled_tasks.json. Its runs will no longer pool with earlier ones."
)


class InProcess:
    """A `Candidate` for our own starters, which need no sandbox. Each call takes 0.1 s."""

    seconds = 0.1

    def __init__(self, submission, file, timeout, glue="", cpu_seconds=None):
        self.folder, self.names = submission.path, runpy.run_path(str(submission.path / file))
        self.names["solution"] = SimpleNamespace(**self.names)
        exec(glue, self.names)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def call(self, name, *arguments):
        with chdir(self.folder):
            return through_json(self.names[name](*arguments))


def fixed_verdict(task, holdout):
    """The verdict on the starter, or on the best of some seeded moves if the task has a `move`."""
    task.init_workspace(folder := Path(f"holdout_{holdout}").absolute())
    submission = SimpleNamespace(path=folder, holdout=holdout, close=lambda: None)
    if task.move:
        rng, answer, scores = np.random.default_rng(0), None, [0]
        for _ in range(300):
            trial = task.move(answer, max(scores), rng)
            (folder / "answer.json").write_text(json.dumps(trial))
            scores.append(task.verify(submission))
            answer = trial if scores[-1] > max(scores[:-1]) else answer
        return pt.Verdict(sum(scores))
    if task.programs:
        return pt.verify(task, folder, holdout=holdout)
    return as_verdict(task.verify(submission))


def test_every_bundled_task_is_pinned():
    names = {name.partition(":")[0] for name in PINNED}
    assert names == set(plugins.names("task")) - {"proofs"}  # whose scoring is all in its files


@pytest.mark.parametrize("name", PINNED)
def test_what_agents_read_of_a_bundled_task_is_as_pinned(name):
    assert fingerprint(pt.load_task(name)) == PINNED[name]["fingerprint"], CHANGED


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.tasks] if "polyomino" in n else []) for n in PINNED],
)
def test_a_bundled_task_scores_as_pinned(name, monkeypatch):
    task = pt.load_task(name)
    monkeypatch.setattr(plugins.find("task", task.name), "Candidate", InProcess, raising=False)
    for use in ("live", "held out"):
        verdict, (score, feedback) = fixed_verdict(task, use == "held out"), PINNED[name][use]
        if task.name == "mnist":  # whose score is a size, which depends on the build of zlib
            verdict = pt.Verdict(verdict.metrics["accuracy"], verdict.feedback.partition(" ")[2])
        assert verdict.score == pytest.approx(score, rel=1e-6), CHANGED
        assert verdict.feedback == feedback, CHANGED


def test_a_game_has_its_released_version_only_with_its_own_tools():
    def code(*tools):
        task = pt.Task(instruction="Play.", verify=Replay(Game("walk", (2,))), tools=tools)
        return code_parts(task)[SOURCE]

    assert code(look, act) == "9cb1eecd4d0f183ce11cf668ea1a895e34357b7994e84d82fc679b695dad9e01"
    shout = run_cell()["shout"]
    assert len({code(look, act), code(), code(look), code(look, act, shout)}) == 4


def test_a_bundled_task_with_some_other_code_is_another_task(monkeypatch):
    def move(answer, score, rng):
        return answer

    relay, cell = pt.load_task("relay"), run_cell()
    changes = [
        {},
        {"move": None},
        {"move": move},
        {"move": lambda answer, score, rng: {}},
        {"tools": (cell["shout"],)},
        {"verify": cell["task"].verify},
        {"verify": cell["task"].verify, "move": move},
        {"verify": pt.load_task("groundwater").verify},
    ]

    def digests():
        return {fingerprint(relay.model_copy(update=change)) for change in changes}

    before = digests()
    assert len(before) == len(changes)
    monkeypatch.setattr(plugins.find("task", "relay"), "VERSION", "2")
    assert len(before & digests()) == 1  # the one with nothing of ours


def test_a_version_in_a_users_module_does_not_hide_its_code(monkeypatch):
    Path("versioned_of_mine.py").write_text('VERSION = "1"\ndef verify(s):\n    return 1\n')
    monkeypatch.syspath_prepend(Path.cwd())
    task = pt.Task(instruction="Go.", verify=__import__("versioned_of_mine").verify)
    assert f"{SOURCE} in versioned_of_mine" in code_parts(task)
