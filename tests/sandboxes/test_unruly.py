"""Agents and verifiers that misbehave. Every flood here is bounded, and under a small limit."""

import os
import re
import time
from types import SimpleNamespace

import pytest
from helpers import call, count_task, hill_task, processes_with, results, search, unique_seconds

import parallel_teams as pt
from parallel_teams.sandboxes import _quotas
from parallel_teams.sandboxes._quotas import Quota, QuotaMonitor

SMALL = {"processes": 30, "memory_mb": 100, "disk_mb": 20}
HOG = 'import time; x = b"x" * 60_000_000; time.sleep(60)'
SHARE = (
    "import _posixshmem, os, sys; "
    "os.write(_posixshmem.shm_open(sys.argv[1], os.O_CREAT | os.O_RDWR), bytes(15 * 2**20))"
)
FLOODS = {
    "for n in $(seq 80); do setsid sleep NAP & done; wait": "more than 30 processes",
    f"for n in 1 2 3; do python -c '{HOG}' & done; wait": "more than 100 MB of memory",
    f"for n in $(seq 8); do python -c '{SHARE}' /s$n; done; sleep NAP": "100 MB of memory",
    "for n in $(seq 8); do head -c 15M /dev/zero > ~/$n; done; sleep NAP": "passed 20 MB",
    "for n in $(seq 8); do head -c 15M /dev/zero > big$n; done; sleep NAP": "passed 20 MB",
}


def test_each_misdeed_costs_its_agent_one_step_and_no_other_agent_anything(server):
    nap = unique_seconds()
    misdeeds = {
        **{command.replace("NAP", nap): why for command, why in FLOODS.items()},
        "truncate -s 30M huge": "exit code 153",  # sparse, or it would fill the workspace too
        "yes": "cut from the middle",
        "head -c 1M /dev/urandom; printf '\\0\\377'": "cut from the middle",
        "read -p 'Name? ' name || cat": "exit code 0",
        f"kill -0 {os.getpid()} || kill -9 -1; kill -9 $$": "exit code 137|the shell died",
        f"setsid bash -c 'exec -a {nap} yes > /dev/null' & sleep 99": "killed after 2 s",
    }
    commands = list(misdeeds)

    def script(request):
        if request.step == 1 and request.agent < len(commands):
            command = commands[request.agent]
            return call("bash", command=command, timeout=2 if "yes" in command else 60)
        alive = call("bash", command="echo $((6 * 7)) > answer.json")
        return [alive, call("submit")]

    server.script = script
    run = server.run(count_task(**SMALL), team_size=len(commands) + 1, max_steps=2)
    for agent, why in enumerate(misdeeds.values()):
        assert re.search(why, results(run, agent=agent)[0])
    assert run.agents["score"].to_list() == [42] * (len(commands) + 1)
    assert not processes_with(nap)


@pytest.mark.slow
def test_a_workspace_that_is_over_takes_small_files_only_until_it_is_cleared(server):
    server.play(
        call(
            "bash", command="(for n in 1 2 3; do head -c 15M /dev/zero > big$n; done; sleep 99) &"
        ),
        call("bash", command="sleep 60"),
        call("bash", command="head -c 5M /dev/zero > more"),
        call("bash", command="rm big* more; sleep 2"),
        call("bash", command="head -c 5M /dev/zero > more"),
    )
    _, killed, refused, _, allowed = results(server.run(count_task(**SMALL), max_steps=5))
    assert "passed 20 MB" in killed
    assert "exit code 153" in refused
    assert allowed.startswith("[exit code 0]")


def test_what_was_written_before_a_kill_does_not_cause_a_second(tmp_path):
    monitor = QuotaMonitor(Quota(disk_mb=1), tmp_path)

    def breach_after_writing(name):
        (tmp_path / name).write_bytes(os.urandom(2 * 2**20))
        monitor.disk._most_free, monitor.disk._next_walk = 2**62, 0  # a measurement is due
        return monitor.disk.breach()

    assert "passed 1 MB" in breach_after_writing("first")
    assert breach_after_writing("between the measurement and the kill") is None
    assert monitor.disk.over
    assert "passed 1 MB" in breach_after_writing("by a later command")


def test_a_full_workspace_is_found_though_the_free_space_never_fell(tmp_path, monkeypatch):
    (tmp_path / "big").write_bytes(os.urandom(2 * 2**20))
    monitor = QuotaMonitor(Quota(disk_mb=1), tmp_path)
    assert monitor.disk.breach() is None
    later, monitor.disk._most_free = time.monotonic() + 31, 0
    monkeypatch.setattr(_quotas, "time", SimpleNamespace(monotonic=lambda: later))
    assert "passed 1 MB" in monitor.disk.breach()


def test_a_submission_past_the_size_limit_is_invalid_and_not_stored(server, task):
    server.play(
        [call("bash", command="truncate -s 65M answer.json"), call("submit")],
        call("submit", answer="1"),
    )
    run = server.run(task, max_steps=2)
    assert run.submissions["status"].to_list() == ["invalid", "valid"]
    assert "limit of 64 MB" in results(run)[1]
    assert (run.path / "teams/0/team.db").stat().st_size < 2**20


def test_a_submitted_program_that_floods_is_invalid(tmp_path):
    (tmp_path / "answer.json").write_text("for n in $(seq 80); do sleep 60 & done; wait")
    task = count_task(verify=lambda s: s.run("bash answer.json").seconds, verifier=SMALL)
    verdict = pt.verify(task, tmp_path)
    assert verdict.status == "invalid"
    assert "more than 30 processes" in verdict.feedback


@pytest.mark.slow
def test_every_score_reaches_its_own_agent_when_verdicts_overtake_and_time_out(server):
    def verify(submission):
        number = int((submission.path / "answer.json").read_text() or 0)
        time.sleep(60 if number == 21 else number % 3 / 20)
        return number

    server.script = lambda r: call("submit", answer=str(10 * r.agent + 4 - r.step))
    run = server.run(count_task(verify=verify, timeout=2), team_size=6, max_steps=3)
    for agent in range(6):
        for step, told in enumerate(results(run, agent=agent), start=1):
            number = 10 * agent + 4 - step
            assert ('"status": "timeout"' if number == 21 else f'"score": {number}.0') in told
    assert (run.best.path / "answer.json").read_text() == "53"


def test_a_timed_task_has_a_core_that_no_agent_is_on(server):
    cores = os.sched_getaffinity(0)
    task = count_task(timed=True, verify=lambda s: pt.Verdict(1, s.run("taskset -pc $$").stdout))
    server.play(
        [
            call("bash", command="python -c 'import os; print(os.sched_getaffinity(0))'"),
            call("submit", answer="1"),
        ]
    )
    run = server.run(task, max_steps=1)
    assert run.submissions["feedback"][0].endswith(f": {min(cores)}\n")
    assert results(run)[0].startswith(str(cores - {min(cores)}))
    assert os.sched_getaffinity(0) == cores
    with pytest.raises(ValueError, match="one more for the agents"):
        search(hill_task(timed=True), verifiers=len(cores))
