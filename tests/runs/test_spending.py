"""Money that was spent is counted and shown, whatever becomes of the team that spent it."""

import json
import os
import shutil
import signal
import threading
import time

import pytest
from helpers import call, until

import parallel_teams as pt
from parallel_teams import cli
from parallel_teams.analysis.report_runs import about_section
from parallel_teams.runs import frames
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.redact import Redactor
from parallel_teams.widgets.monitor import _heading

CALL = 0.02  # what each call reserves, and what it costs
PRICE = {"price": (0, 1000), "max_tokens": 20}
pytestmark = pytest.mark.filterwarnings("ignore:The run stopped at", "ignore:Team . is left out")


def billed(server):
    return CALL * (len(server.probes) + len(server.requests))


def test_every_total_has_the_trial_call_and_a_damaged_team(server, task, capsys):
    run = server.run(task, teams=2, max_steps=2, max_cost=1, **PRICE)
    assert billed(server) == pytest.approx(0.12)
    assert about_section(run.teams, [], [], Redactor([])).facts["Cost"] == "$0.12"

    folder = RunFolder(run.path)
    folder.store(1).write_text("damaged")
    assert run.cost == pt.load(run.pack("copy")).cost == pytest.approx(0.12)
    assert "$0.12 spent of $1.00" in _heading(folder, run.teams, run.status, live=False)
    assert "$0.12" in run._repr_html_()
    capsys.readouterr()
    cli.main(["status", str(run.path), "--json"])
    assert json.loads(capsys.readouterr().out)["cost"] == pytest.approx(0.12)
    cli.main(["status", str(run.path)])
    assert "$0.12" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="count as failed"):
        run.wait(progress="lines")
    assert "$0.12" in capsys.readouterr().out


@pytest.mark.slow
def test_a_deleted_team_s_spending_counts_against_max_cost(server, task):
    run = server.run(task, teams=2, max_steps=5, max_cost=0.29, **PRICE)
    shutil.rmtree(run.path / "teams/1")
    pt.resume(run, progress=False)
    assert run.status == "stopped"
    assert run.cost == pytest.approx(billed(server)) == pytest.approx(0.28)


@pytest.mark.slow
def test_an_older_copy_and_then_a_deletion_count_against_an_arm_s_cap(server, task):
    run = server.run(task, arms=[{"max_cost": 0.19}], max_steps=2, **PRICE)
    shutil.copytree(run.path / "teams/0", "older")
    pt.resume(run, max_steps=4, progress=False)
    shutil.rmtree(run.path / "teams/0")
    shutil.copytree("older", run.path / "teams/0")
    pt.resume(run, max_steps=5, progress=False)
    assert len(server.requests) == 4 + 3
    shutil.rmtree(run.path / "teams/0")
    pt.resume(run, progress=False)
    assert (run.status, len(server.requests)) == ("stopped", 9)
    assert run.cost == pytest.approx(billed(server))


@pytest.mark.slow
def test_calls_in_flight_at_a_kill_count_though_their_team_is_deleted(server, task):
    release = threading.Event()
    server.script = lambda request: release.wait(60) and call("submit", answer="1")
    run = pt.start(task, team_size=4, max_steps=9, max_cost=0.21, **PRICE, **server.settings)
    until(lambda: len(server.requests) == 4)
    os.kill(run.pid, signal.SIGKILL)
    until(lambda: run.status == "dead")
    release.set()
    shutil.rmtree(run.path / "teams/0")
    pt.resume(run, progress=False)
    assert billed(server) == pytest.approx(0.2)


@pytest.mark.slow
def test_with_no_ledger_a_missing_team_s_spending_is_asked_for(server, task):
    run = server.run(task, teams=2, max_steps=2, **PRICE)
    (run.path / "ledger.txt").unlink()
    shutil.rmtree(run.path / "teams/1")
    assert pt.resume(run, progress=False).status == "finished"  # it has no cap
    with pytest.raises(ValueError, match=r"what teams \[1\] had spent.*lost_cost"):
        pt.resume(run, max_steps=3, max_cost=1)
    with pytest.raises(ValueError, match="lost_cost must be"):
        pt.resume(run, lost_cost=-1)
    flags = ["--max-steps", "3", "--max-cost", "1", "--lost-cost", "0.04"]
    assert cli.main(["resume", str(run.path), *flags]) == 0
    assert run.cost == pytest.approx(billed(server))


@pytest.mark.slow
def test_with_no_ledger_a_team_that_had_no_room_to_start_is_not_asked_about(server, task):
    run = server.run(task, teams=4, max_live_agents=1, max_steps=2, max_cost=0.09, **PRICE)
    assert sorted(path.name for path in run.path.glob("teams/*")) == ["0", "1"]
    (run.path / "ledger.txt").unlink()
    shutil.move(run.path / "teams/0", "first")
    with pytest.raises(ValueError, match=r"what teams \[0\] had spent"):
        pt.resume(run, max_cost=1)
    shutil.move("first", run.path / "teams/0")
    assert pt.resume(run, max_cost=1, progress=False).status == "finished"


@pytest.mark.slow
def test_calls_in_flight_end_within_the_cap_of_a_server_by_the_hour(server, task):
    server.script = lambda request: time.sleep(3) or call("submit", answer="1")
    run = server.run(task, price_per_hour=3600, max_cost=8)
    assert (run.status, run.agents["stop_reason"][0]) == ("stopped", "max_cost")
    assert 4 < run.cost == frames.run_seconds(RunFolder(run.path)) <= 8
