import asyncio

import pytest
from helpers import count_task

from parallel_teams.sandboxes._base import make_sandbox
from parallel_teams.sandboxes._shell import open_shell


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Makes a shell for a task, as a blocking function. "landlock 4" has that ABI."""
    shells = []

    def make(kind="auto", hidden=(), showing=(), **settings):
        kind, _, abi = kind.partition(" ")
        if abi:
            monkeypatch.setenv("PARALLEL_TEAMS_LANDLOCK_ABI", abi)
        task = count_task(**settings)
        sandbox = make_sandbox(kind, task, task, hidden).showing(showing)
        sandbox.prepare()
        sandbox.init_workspace(workspace := tmp_path / f"workspace{len(shells)}")
        shells.append(live := open_shell(sandbox, workspace))

        def run(command, timeout=30):
            return loop.run(live.run(command, timeout))

        run.close, run.workspace = lambda: loop.run(live.close()), workspace
        return run

    with asyncio.Runner() as loop:
        yield make
        for live in shells:
            loop.run(live.close())
