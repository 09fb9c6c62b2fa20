"""An agent keeps its tool format across a resume, also from a store that did not record it."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from helpers import ROOT, call

import parallel_teams as pt
from parallel_teams.migrations.tool_format import add_tool_formats
from parallel_teams.store import queries
from parallel_teams.store.database import Store
from parallel_teams.store.rows import ToolFormatRow

SUBMIT = '{"tool": "submit", "args": {"answer": "4"}}'
OWN_GUIDE = {"json_calls": "Answer in JSON, with one of: {tools}"}


def only_json(request):
    return SUBMIT if "response_format" in request.body else "Gladly."


def stored(path):
    with closing(Store(path)) as store:
        return store.select(ToolFormatRow, "ORDER BY agent")


def forget(path):
    with closing(sqlite3.connect(path)) as old:
        old.execute("DROP TABLE tool_formats")


def migrate(path):
    with closing(Store.create(path)) as store:
        add_tool_formats(store)


@pytest.mark.slow
def test_a_native_agent_stays_native_when_a_resumes_trial_call_finds_only_json(server, task):
    run = server.run(task, max_steps=1)
    server.probe = only_json
    pt.resume(run, max_steps=2, progress=False)
    assert "response_format" in server.probes[-1].body
    assert "submit" in server.requests[-1].tools
    assert stored(run.path / "teams/0/team.db") == [ToolFormatRow(0, "native")]


@pytest.mark.slow
def test_a_migrated_json_agent_goes_on_in_json(server, task):
    server.script = server.probe = only_json
    run = server.run(task, max_steps=1)
    forget(path := run.path / "teams/0/team.db")
    migrate(path)
    server.probe = lambda request: call("bash", command="true")
    assert len(pt.resume(run, max_steps=2, progress=False).submissions) == 2


@pytest.mark.parametrize(
    ("name", "prompts"),
    [("native", {}), ("json", {}), ("json", OWN_GUIDE), ("json", {"json_calls": "Use JSON."})],
)
def test_the_migration_finds_what_a_new_run_records(server, task, name, prompts):
    made = SUBMIT if name == "json" else call("submit", answer="4")
    listed = "{tools}" in prompts.get("json_calls", "{tools}")  # or only a call can show it
    server.script = lambda request: "Hm." if request.agent and listed else made
    run = server.run(task, team_size=2, max_steps=1, tool_calls=name, prompts=prompts)
    path, both = run.path / "teams/0/team.db", [ToolFormatRow(n, name) for n in (0, 1)]
    assert stored(path) == both
    forget(path)
    assert stored(path) == []
    migrate(path)
    migrate(path)
    assert stored(path) == both


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        ("format-1", None),
        ("format-2", None),
        ("format-3", None),
        ("released/notebook", "native"),
        ("released/repository", "native"),
    ],
)
def test_each_sample_is_migrated_and_search_agents_get_no_format(tmp_path, sample, name):
    path = tmp_path / "team.db"
    shutil.copy(ROOT / "tests/data" / sample / "teams/0/team.db", path)
    assert stored(path) == []
    migrate(path)
    with closing(Store(path)) as store:
        assert queries.tool_format(store, 0) == name
        assert store.rows("SELECT count(*) FROM scored")
