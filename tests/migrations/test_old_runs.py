"""A run folder that a release has written opens whole, resumes, and pools with new runs."""

import inspect
import json
import pickle
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import polars as pl
import pytest
from helpers import ROOT, call, results, search_here
from providers import Provider
from repos import git, make_repo, solver_task

import parallel_teams as pt
from parallel_teams.analysis.labels import LABELS
from parallel_teams.migrations.launch import OldUnpickler
from parallel_teams.migrations.manifest import OLD_CODEX
from parallel_teams.util.moved import Moved
from parallel_teams.verifier.fingerprint import fingerprint

SAMPLES = ROOT / "tests/data/released"
CHAT = "/v1/chat/completions"
PICKLED = json.loads((SAMPLES / "pickled.json").read_text())
GRAPH_NODES_IN_FORMAT_2 = "a891e452db9277d08d7c8917d0bc6f0ee1abea01913f1109dc66684f2e38179c"
needs_its_python = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11),
    reason="A pickled function runs only on the Python that pickled it.",
)


@pytest.fixture
def samples():
    """The stopped runs and their tasks, in a folder of their own.

    A launch holds absolute paths. The new folder's name is as long as the one that the samples
    were written in, so it can be swapped in without taking the pickle apart.
    """
    with tempfile.TemporaryDirectory(prefix="parallel-teams-", dir="/tmp") as name:
        folder = shutil.copytree(SAMPLES, Path(name), dirs_exist_ok=True)
        with tarfile.open(folder / "format-3.tar.gz") as archive:
            archive.extractall(folder, filter="tar")
        for file in (*folder.glob("*/launch.pickle"), *folder.glob("*/run.json")):
            old, new = b"parallel-teams-released", folder.name.encode()
            file.write_bytes(file.read_bytes().replace(old, new))
        yield folder


def launch_of(sample, folder, server):
    """The task and the settings with which a sample was started."""
    search, scripted = {"harness": "search", "max_steps": 6}, server.settings | {"max_steps": 2}
    if sample == "notebook":
        if sys.version_info[:2] != (3, 11):
            pytest.skip("A pickled function runs only on the Python that pickled it.")
        cell = runpy.run_path(str(folder / "cell.py"), run_name="__main__")
        server.script = lambda request: [call("submit", answer="41"), call("pass_on", note="41")]
        return cell["task"], scripted | {"protocol": cell["ring"], "price": (1, 2)}
    server.script = lambda request: call("submit")
    return {
        "bundled": ("groundwater", search),
        "folder": (folder / "folder_task", search),
        "adapter": (folder / "adapter_task", scripted),
    }[sample]


@pytest.mark.parametrize(
    "sample",
    [
        "bundled",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("folder", "notebook", "adapter")),
    ],
)
def test_a_released_run_in_format_2_opens_and_resumes(sample, samples, server):
    task, settings = launch_of(sample, samples, server)
    old = pt.load(samples / sample)
    before = old.submissions
    assert old.status == "stopped"
    assert old.best.score in before["score"]

    pt.resume(old, progress=False, api_base=settings.get("api_base"))
    assert old.status == "finished"
    assert old.agents["steps"].to_list() == [settings["max_steps"]] * 4
    assert set(old.submissions["status"]) == {"valid"}
    assert len(old.submissions) > len(before)
    assert old.submissions.join(before, on=["team", "id"], how="semi").equals(before)

    again = pt.start_or_resume(task, teams=2, team_size=2, out=old.path, **settings)
    assert again.path == old.path


def pools(old, new):
    teams = pl.concat([old.teams, new.teams])
    teams = teams.with_columns(score=pl.int_range(pl.len()), status=pl.lit("finished"))
    teams.write_csv("teams.csv")
    tables = teams, pt.read_scores("teams.csv")
    return {size for each in tables for size in pt.selection_curve(each, [2])["pool"]}


def test_a_bundled_run_in_format_2_pools_with_a_new_one():
    new = search_here("groundwater", teams=1, team_size=2, seed=1, max_steps=6)
    assert pools(pt.load(SAMPLES / "bundled"), new) == {3}


@pytest.mark.slow
def test_a_bundled_task_with_data_takes_today_s_fingerprint(samples):
    task = pt.load_task("graph_nodes:seed=1")
    record = json.loads((samples / "bundled/run.json").read_text())
    record |= {"task": "graph_nodes", "fingerprint": GRAPH_NODES_IN_FORMAT_2}
    (samples / "bundled/run.json").write_text(json.dumps(record))
    assert pt.load(samples / "bundled").teams["fingerprint"][0] == GRAPH_NODES_IN_FORMAT_2

    (samples / "bundled/launch.pickle").write_bytes(pickle.dumps([{}, pickle.dumps(task)]))
    assert pt.load(samples / "bundled").teams["fingerprint"][0] == fingerprint(task)


@pytest.mark.parametrize("sample", ["notebook-3", "repository-3", "tournament-3"])
def test_a_run_in_format_3_gives_the_tables_that_its_release_gave(sample, samples):
    run, then = pt.load(samples / sample), json.loads((samples / "tables.json").read_text())[sample]
    assert run.best.patch == then.pop("patch")
    for name, columns in then.items():
        assert getattr(run, name).select(list(columns)).to_dict(as_series=False) == columns


@pytest.mark.slow
def test_a_tournament_in_format_3_goes_on_from_its_first_cut_and_pools(samples):
    old = pt.load(samples / "tournament-3")
    first_cut = old.cuts
    assert (old.status, set(first_cut["cut"])) == ("dead", {1})
    pt.resume(old, progress=False)
    assert (old.status, len(old.steps)) == ("finished", 64)
    assert old.cuts.filter(cut=1).equals(first_cut)
    assert sorted(old.teams["team_size"]) == [2, 2, 4, 8]

    exec(old.as_code(), names := {"pt": pt})
    labels = [name for name in LABELS if name != "team_size"]
    assert names["run"].teams.select(labels).equals(old.teams.select(labels))


@needs_its_python
@pytest.mark.slow
def test_a_notebook_s_run_in_format_3_keeps_its_protocol_headers_and_warm_start(
    samples, server, monkeypatch
):
    monkeypatch.setenv("GATE", "open")
    server.script = lambda request: [
        call("bash", command="cat notes.md"),
        call("pass_on", note="1"),
    ]
    old = pt.resume(samples / "notebook-3", api_base=server.settings["api_base"], progress=False)
    assert (old.status, old.agents["steps"].to_list()) == ("finished", [2] * 4)
    assert {request.headers["X-Gate"] for request in server.requests} == {"open"}
    assert "Try 41." in results(old, team=1)[0]
    assert set(old.journal["team"]) == {0, 1}


@pytest.mark.slow
def test_a_repository_s_run_in_format_3_goes_on_and_ends_in_a_branch(samples, server):
    old = pt.load(samples / "repository-3")
    before, patch = old.submissions, old.best.patch
    assert "-COST = 10\n+COST = 8" in patch
    assert "deleted file" in patch
    edit = "sed -i s/8/5/ src/solver/__init__.py; python bench.py"
    server.script = lambda request: [call("bash", command=edit), call("submit")]

    pt.resume(old, api_base=server.settings["api_base"], progress=False)
    assert (old.status, old.best.score, old.best.improved) == ("finished", 5, True)
    assert set(old.submissions["status"]) == {"valid"}
    assert old.submissions.join(before, on=["team", "id"], how="semi").equals(before)
    assert patch in [old.patch_of(0, id) for id in before["id"]]
    assert "\n5\n" in results(old)[-2]
    assert sorted(old.best.read()) == ["src/solver/__init__.py", "src/solver/run.sh"]
    branch = old.best.apply()
    assert git(samples / "solver", "diff", "--name-status", f"HEAD..{branch}").split() == [
        *("M", "src/solver/__init__.py"),
        *("D", "src/solver/old.py"),
    ]


@pytest.mark.slow
def test_a_packed_run_of_a_repository_opens_and_starts_a_new_one(server):
    old = pt.load(shutil.copytree(SAMPLES / "repository", "old"))
    new = pt.load(SAMPLES / "../format-4")
    assert old.best.patch == new.best.patch == (old.path / "best.patch").read_text()
    assert old.best.read() == new.best.read()

    with pytest.raises(ValueError, match="resume the folder that it was packed from"):
        pt.resume(old, max_steps=9)
    run = server.run(solver_task(make_repo()), max_steps=1, start_from=old.path)
    assert run.best.patch == old.best.patch


@pytest.mark.parametrize(("then", "now"), [("codex", OLD_CODEX), ("codex:stock", "codex")])
def test_the_old_codex_driver_is_told_from_stock_codex(samples, then, now):
    file = samples / "notebook-3/run.json"
    file.write_text(file.read_text().replace('"llm"', json.dumps(then)))
    run = pt.load(file.parent)
    assert set(run.teams["harness"]) == set(run.agents["harness"]) == {now}
    if now == OLD_CODEX:
        with pytest.raises(ValueError, match="give it to a new run as start_from"):
            pt.resume(run)


@pytest.mark.slow
def test_a_new_run_loads_no_migration():
    code = """import asyncio, sys, parallel_teams as pt
run = asyncio.run(pt.run_here("relay", harness="search", max_steps=1))
run.teams, run.best, pt.resume(run, max_steps=2)
pt.start_or_resume("relay", harness="search", max_steps=1)
assert not [name for name in sys.modules if "migrations" in name]
pt.load(sys.argv[1])
assert "parallel_teams.migrations" in sys.modules"""
    subprocess.run([sys.executable, "-c", code, SAMPLES / "bundled"], check=True)


@pytest.mark.parametrize("name", PICKLED)
def test_a_class_that_a_released_launch_pickles_has_its_name_and_fields(name):
    module, cls = re.fullmatch(r"([a-z_.]+)\.(.+)", name).groups()
    named = f"\x80\x04cparallel_teams.{module}\n{cls}\n.".encode("latin-1")
    found = OldUnpickler(named, Moved(Path(), Path())).load()
    fields, old = list(inspect.signature(found).parameters), PICKLED[name]
    assert fields[: len(old)] == old
    # An old pickle lacks a later field, and so reads its default from the class.
    assert all(hasattr(found, later) for later in fields[len(old) :])


@pytest.mark.slow
def test_a_notebook_that_is_run_again_finds_its_old_repository_run_after_a_move(samples, server):
    project = Path("moved").absolute()
    shutil.move(samples, project)
    samples.mkdir()
    settings = {"teams": 2, "team_size": 2, "max_live_agents": 2, "max_steps": 2, "stop_seconds": 0}
    settings |= server.settings | {"out": project / "repository-3"}
    with pytest.raises(ValueError, match="with another `task`"):
        pt.start_or_resume(solver_task(project / "solver", score="python other.py"), **settings)
    task = solver_task(project / "solver", hidden="tests/test_more.py")
    server.script = lambda request: call("submit")
    assert pt.start_or_resume(task, **settings).wait(progress=False).status == "finished"


@pytest.mark.parametrize("sample", ["repository-3", "folder"])
def test_a_guess_at_an_old_task_is_never_given_as_its_code(sample, samples):
    run = pt.load(samples / sample)
    assert "pt.run(task, " in run.as_code()
    assert "pt.Task" not in run.as_code()
    with pytest.raises(ValueError, match="Only Python can launch"):
        run.as_code("shell")


@pytest.mark.slow
def test_a_run_from_before_reasoning_goes_on_as_it_was_played_and_pools_apart(samples, server):
    record = samples / "adapter/run.json"
    record.write_text(record.read_text().replace("hosted_vllm/scripted", "openai/gpt-5.5"))
    task, settings = launch_of("adapter", samples, server)
    with Provider("responses", "openai/gpt-5.5") as provider:
        provider.play(call("submit"))
        settings |= provider.settings | {"teams": 2, "team_size": 2}
        old = pt.start_or_resume(task, **settings, out=samples / "adapter").wait(progress=False)
        assert (old.status, {r.path for r in provider.requests}) == ("finished", {CHAT})
        assert not any("reasoning_effort" in request.body for request in provider.requests)
        new, alike = (provider.run(task, **settings, reasoning=r) for r in (None, "provider"))
    assert set(old.teams["tuning"]) == set(alike.teams["tuning"]) != set(new.teams["tuning"])
    assert "reasoning='provider'" in old.as_code()
