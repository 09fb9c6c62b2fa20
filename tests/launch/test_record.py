"""One JSON record says all of a run: it resumes it, and it launches it again."""

import json
import os
import random
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import papermill.cli
import pytest
from helpers import ROOT, count_task, hill_task, search, search_here
from repos import commit, make_repo, solver_task

import parallel_teams as pt
from parallel_teams import cli
from parallel_teams.cli.commands import REPO_FLAGS
from parallel_teams.launch.record import manifest_of
from parallel_teams.launch.saved import check_same_task, load_launch, save_launch
from parallel_teams.runs.as_code import NOTEBOOK_PARAMETERS, REPO_OPTIONS, as_code
from parallel_teams.runs.folder import RunFolder
from parallel_teams.settings.resolve import resolve
from parallel_teams.util.errors import SetupError
from parallel_teams.verifier.fingerprint import fingerprint

SEARCH = {"harness": "search"}
FORMATS = ROOT / "tests/formats"


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def saved(task, **settings):
    folder = RunFolder(Path("run").absolute())
    folder.path.mkdir()
    save_launch(folder, task, resolve(settings or SEARCH))
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "gravity:seed=2,size=small",
        "relay:best_possible=7",
        "relay_sparse",
        f"{ROOT}/data/example_task",
        f"{FORMATS}/command",
        f"{FORMATS}/harbor:outside=false",
        f"{FORMATS}/edgebench/largest.json",
        f"{FORMATS}/openevolve",
        f"{FORMATS}/kernelbench/rectify.py:device=cpu",
    ],
)
def test_a_loaded_task_is_kept_as_json_and_comes_back_the_same(name):
    task = pt.load_task(name)
    folder = saved(task)
    assert {file.name for file in folder.path.iterdir()} == {"run.json", "parts.json"}
    again = load_launch(folder).task
    assert (fingerprint(again), again.best_possible) == (fingerprint(task), task.best_possible)


def test_a_repository_comes_back_at_its_commit_from_any_folder(monkeypatch):
    repo = make_repo()
    Path("needs.txt").write_text("# none\n")
    Path("tables").mkdir()
    Path("key.txt").write_text("42")
    given = {"data": "tables", "requirements": "-r needs.txt", "hidden": "../key.txt", "timeout": 9}
    task = solver_task(repo, variables={"MODE": "fast"}, verifier={"data": False}, **given)
    commit(repo, {"src/solver/old.py": "UNUSED = 2\n"})
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    folder = saved(task)
    again = load_launch(folder).task
    assert not (folder.path / "code.pickle").exists()
    assert (fingerprint(again), again.origin) == (fingerprint(task), task.origin)
    assert again.model_fields_set == task.model_fields_set


def test_only_what_a_notebook_wrote_is_pickled():
    def shout(agent, text: str):
        """Say it loudly."""
        return text.upper()

    lead = pt.Protocol(name="chair", tools=[shout], submits=False)
    protocol = pt.Protocol(name="meeting", prompt="There are {team_size}.", lead=lead)
    task = hill_task(workspace={"a.bin": b"\xff"}, verifier={"cpus": 1}, floor=-5)
    folder = saved(task, protocol=protocol, team_size=2, model="a/x")
    assert b"parallel_teams" not in (folder.path / "code.pickle").read_bytes().replace(
        bytes(ROOT), b""
    )

    launch = load_launch(folder)
    assert dict(launch.task) | {"verify": None} == dict(task) | {"verify": None}
    (again,) = launch.settings.own_protocols
    assert (again.prompt, again.lead.submits) == (protocol.prompt, False)
    assert again.lead.tools[0](None, "hi") == "HI"


@pytest.mark.slow
def test_a_loaded_task_that_was_changed_runs_and_resumes_as_changed():
    changes = {"timeout": 5, "verify": lambda submission: 7.0, "submit": ["answer.json"]}
    run = search(pt.load_task("relay").model_copy(update=changes), max_steps=1)
    assert pt.resume(run, max_steps=2, progress=False).submissions["score"].to_list() == [7, 7]


def test_a_task_that_was_edited_after_it_was_loaded_is_refused(task_folder):
    (task_folder / "task.toml").write_text("[space]\nx = [0, 1]")
    task = pt.load_task(task_folder)
    (task_folder / "task.toml").write_text("[space]\nx = [0, 2]")
    with pytest.raises(SetupError, match="changed since it was loaded"):
        search(task, max_steps=1)
    assert not Path("runs").exists()


def test_a_task_that_is_gone_is_named_and_the_run_is_left_as_it_was(task_folder):
    (task_folder / "task.toml").write_text("[space]\nx = [0, 1]")
    (task_folder / "verify.py").write_text("def verify(s): return 1")
    run = search_here(task_folder, max_steps=1)
    shutil.rmtree(task_folder)
    with pytest.raises(SetupError, match=r"cannot be loaded.*guess is not there"):
        pt.resume(run, max_steps=2)
    assert (run.status, run.teams["limits"][0]) == ("finished", "max_steps=1")


def test_another_python_s_packages_are_not_taken_on():
    folder = saved(pt.load_task("relay"))
    record = json.loads((folder.path / "run.json").read_text())
    record["launcher"]["import_path"] = ["/old/lib/python3.9/site-packages", "/old/project"]
    (folder.path / "run.json").write_text(json.dumps(record))
    load_launch(folder)
    assert [entry for entry in sys.path if entry.startswith("/old/")] == ["/old/project"]


def test_a_packed_record_has_no_header_variable_or_import_path(server):
    extra = {"extra_headers": {"X-Team": "typed-out-4471"}, "top_k": 20}
    run = server.run(count_task(variables={"LICENCE": "typed-out-9920"}), max_steps=1, extra=extra)
    assert (run.path / "run.json").read_text().count("typed-out") == 2
    packed = pt.load(run.pack("copy"))
    text = (packed.path / "run.json").read_text()
    assert "typed-out" not in text
    assert "site-packages" not in text
    assert packed.teams.drop("folder").equals(run.teams.drop("folder"))


INI = """
[run]
protocol = verified
schedule = halving
keep = 0.4
notices = true
seed = 9
stream = true
[model.lab]
model = a/x
api_base = http://localhost:1/v1
api_key_env = LAB_KEY
price = 0.2, 0.6
"""
SHAPES = [
    {},
    {"teams": 3, "team_size": 2, "protocol": "forum", "schedule": "fixed"},
    {"budget": 23, "schedule": "tournament", "cuts": [0.3, 0.6]},
    {"budget": 23, "team_size": 10},
    {"arms": [{"model": {"model": "c/z", "stream": False}}, {}]},
    {"arms": [{"budget": 7, "schedule": "halving"}]},
    {"arms": [{"teams": 2, "minutes": 5}, {"team_size": 3, "max_cost": 2.5}]},
    {"arms": [{"model": ["b/y", "lab"]}, {"model": {"model": "a/x", "top_p": 0.5}}, {}]},
]
MODELS = [
    {"model": "lab"},
    {"model": "lab", "stream": False},
    {"model": "lab", "temperature": 0, "images": False, "stream": True},
    {"model": "b/y", "extra": {"penalty": 1e-05, "stop": ["'", "yes"]}, "price": (1, 2, 0.5)},
    {"model": "b/y", "prompts": {"identity": "-\N{ROCKET} You're\n{number}: $(ls)"}},
]
OTHERS = [{}, {"max_steps": 7, "notices": False, "seed": 0}, {"max_cost": 1e-05, "target": -3.5}]


def as_python(code, monkeypatch):
    monkeypatch.setattr(pt, "run", lambda task, **arguments: (task, arguments), raising=False)
    exec(code, names := {"pt": pt})
    return names["run"]


def as_shell(code, monkeypatch):
    def start(task, **arguments):
        given.append((task, arguments))
        raise SetupError("That is far enough.")

    monkeypatch.setattr(pt, "start", start, raising=False)
    given = []
    cli.main(shlex.split(code)[1:])
    return given[0]


def as_papermill(code, monkeypatch):
    def execute(**options):
        given.update(options["parameters"])

    monkeypatch.setattr(papermill.cli, "execute_notebook", execute)
    given = {}
    papermill.cli.papermill.main(shlex.split(code)[3:], standalone_mode=False)
    assert given.pop("resume") is False
    task, repo, rest = given.pop("task"), given.pop("from_repo", None), given.pop("settings", {})
    return pt.Task.from_repo(task, **repo) if repo else task, given | rest


READERS = {"python": as_python, "shell": as_shell, "papermill": as_papermill}


def meaning(manifest):
    """What decides how a run plays, with each member's whole profile in place of its name."""
    settings = dict(manifest.settings)
    profiles = settings.pop("profiles") | {"": settings.pop("profile")}
    del settings["profile_name"], settings["renamed"], settings["arms"], settings["settings_ini"]
    if all(spec.bracket is None for spec in manifest.teams):
        del settings["keep"]
    teams = [
        (dict(spec) | {"profiles": [profiles[spec.profile_of(n)] for n in range(spec.size)]})
        for spec in manifest.teams
    ]
    return manifest.fingerprint, manifest.best_possible, manifest.arm_caps, settings, teams


def assert_launches_the_same(task, settings, style, monkeypatch):
    manifest = manifest_of(task, resolve(settings))
    task, arguments = READERS[style](as_code(manifest, style), monkeypatch)
    assert meaning(manifest_of(pt.load_task(task), resolve(arguments))) == meaning(manifest)


@pytest.mark.parametrize("style", READERS)
def test_a_record_s_code_launches_a_run_with_the_same_record(style, monkeypatch):
    Path("settings.ini").write_text(INI)
    rng, task = random.Random(style), pt.load_task("relay:seed=2,best_possible=7")
    for shape in SHAPES:
        for model in MODELS:
            assert_launches_the_same(task, shape | model | rng.choice(OTHERS), style, monkeypatch)


@pytest.mark.parametrize("style", READERS)
def test_a_repository_s_code_makes_the_same_task(style, monkeypatch):
    repo = make_repo(name="it's a repo")
    given = {"hidden": "tests", "skip_checks": ["review", "one score"], "build": "", "timeout": 9}
    task = solver_task(repo, auto_setup=False, timed=True, floor=-1, **given)
    commit(repo, {"README.md": "Later."})
    assert_launches_the_same(task, {"model": "a/x"}, style, monkeypatch)


def test_a_command_that_would_launch_another_run_is_refused():
    repo = solver_task(make_repo(), variables={"MODE": "fast"})
    changed = pt.load_task("relay").model_copy(update={"timeout": 5})
    for task in (repo, changed, hill_task()):
        with pytest.raises(SetupError, match="Only Python can launch this run again"):
            as_code(manifest_of(task, resolve(SEARCH)), "shell")
    assert "update={'timeout': 5}" in as_code(manifest_of(changed, resolve(SEARCH)))


@pytest.mark.slow
def test_the_code_has_the_limits_as_a_resume_left_them():
    run = pt.resume(search_here("relay", max_steps=1), max_steps=2, progress=False)
    assert run.as_code("shell") == (
        "parallel-teams run relay --teams 1 --team-size 1 --protocol forum "
        "--max-steps 2 --harness search --no-settings-ini"
    )


def test_the_code_knows_the_flags_and_the_parameters_that_there_are():
    assert set(REPO_FLAGS) == REPO_OPTIONS
    parameters = papermill.inspect_notebook(ROOT / "nbs/experiments/run.ipynb").keys()
    others = {"task", "from_repo", "settings", "resume", "baseline"}
    assert parameters - others == NOTEBOOK_PARAMETERS


@pytest.mark.parametrize("from_a_notebook", [False, True])
def test_only_pickled_functions_need_the_python_of_the_launch(from_a_notebook):
    folder = saved(hill_task() if from_a_notebook else pt.load_task("relay"))
    record = json.loads((folder.path / "run.json").read_text())
    record["launcher"]["python"] = "3.9"
    (folder.path / "run.json").write_text(json.dumps(record))
    if from_a_notebook:
        with pytest.raises(SetupError, match=r"pickled by Python 3\.9"):
            load_launch(folder)
    else:
        assert load_launch(folder).task.name == "relay"


def test_a_packed_repository_keeps_no_login_or_private_path_and_its_code_says_so():
    Path("private-answers").mkdir()
    Path("private-answers/key.txt").write_text("42")
    given = {
        "hidden": Path("private-answers").absolute(),
        "setup": "curl http://bob:hunter2@host/x",
    }
    task = solver_task(make_repo(), requirements="lib @ git+http://bob:hunter2@host/lib", **given)
    packed = pt.load(pt.load(saved(task, model="a/x").path).pack("copy"))
    assert not re.search("hunter2|private-answers", (packed.path / "run.json").read_text())
    assert "score='python bench.py'" in packed.as_code()
    with pytest.raises(NameError, match="NOT_ON_RECORD"):
        exec(packed.as_code(), {"pt": pt})
    with pytest.raises(SetupError, match="this copy of the record lacks"):
        packed.as_code("papermill")


def test_a_name_in_a_record_never_becomes_code():
    manifest = manifest_of(pt.load_task("relay:seed=2"), resolve(SEARCH))
    manifest.source.options["seed=print('ran'), size"] = 1
    with pytest.raises(SetupError, match="record is damaged"):
        as_code(manifest)


def test_a_subclass_comes_back_whole():
    class Mine(pt.Task):
        table: dict
        _note: str = "default"

        def __init__(self, n):
            super().__init__(instruction="Go.", verify=len, table={n: (2, 3)})
            self._note = "mine"

    again = load_launch(saved(Mine(1).checked())).task
    assert (again.table, again._note) == ({1: (2, 3)}, "mine")


def test_a_change_in_place_and_a_numpy_number_are_on_record():
    task = solver_task(make_repo(), floor=np.float64(1), timeout=np.int64(100))
    task.variables["MODE"] = "fast"
    again = load_launch(saved(task.checked())).task
    assert (again.floor, again.timeout, again.variables) == (1, 100, {"MODE": "fast"})


@pytest.mark.tasks
def test_an_option_s_path_starts_where_the_task_was_loaded(monkeypatch):
    shutil.copytree(FORMATS / "frontier_cs", "contest")
    next(Path("contest").rglob("testlib.h")).rename("mine.h")
    task = pt.load_task("contest/problems/divisor", testlib="mine.h")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert fingerprint(load_launch(saved(task)).task) == fingerprint(task)


def test_an_import_path_that_is_not_utf_8_is_kept():
    sys.path.append(os.fsdecode(b"/odd/\xff"))
    assert saved(pt.load_task("relay")).manifest().launcher.import_path[-1] == sys.path[-1]


def test_a_new_hidden_file_is_named_when_a_resume_is_refused():
    Path("private").mkdir()
    Path("private/a.txt").write_text("1")
    folder = saved(solver_task(make_repo(), hidden="../private"))
    Path("private/b.txt").write_text("2")
    with pytest.raises(SetupError, match=r"new: private/b\.txt"):
        check_same_task(folder.manifest(), load_launch(folder), ())
