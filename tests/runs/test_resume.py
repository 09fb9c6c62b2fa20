"""Runs that are killed, stopped, starved of disk or refused by their provider, and then go on."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import cloudpickle
import papermill
import polars as pl
import psutil
import pytest
from helpers import (
    ROOT,
    Fault,
    call,
    count_task,
    hill_task,
    results,
    search,
    search_here,
    signal_tree,
    until,
)

import parallel_teams as pt
from parallel_teams.launch.resume import restart
from parallel_teams.launch.retry import start_or_resume
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.frames import run_seconds, spent, stores


def kill(run):
    os.kill(run.pid, signal.SIGKILL)
    until(lambda: run.status == "dead")


@pytest.mark.slow
def test_a_killed_and_extended_search_equals_an_undisturbed_one():
    shape = {
        "arms": [{"team_size": 1, "teams": 2}, {"team_size": 3, "teams": 2}],
        "max_live_agents": 4,
    }
    run = pt.start(hill_task(), harness="search", max_steps=300, **shape)
    for count in (50, 600):
        until(lambda count=count: len(run.submissions) > count)
        kill(run)
        restart(run)
    with pytest.raises(ValueError, match="still running"):
        pt.resume(run.path)
    run.wait(progress=False)
    assert pt.resume(run, max_steps=310, progress=False).status == "finished"

    calm = search_here(hill_task(), max_steps=310, **shape)
    for name in ("submissions", "posts", "steps", "agents", "teams"):
        times = "seconds", "wait_seconds", "history", "folder"
        assert (
            getattr(run, name)
            .drop(times, strict=False)
            .equals(getattr(calm, name).drop(times, strict=False))
        )
    assert (run.best.path / "answer.json").read_text() == (
        calm.best.path / "answer.json"
    ).read_text()


@pytest.mark.slow
def test_downtime_is_not_charged_and_a_stopped_run_is_not_called_finished():
    run = pt.start(hill_task(), harness="search", minutes=0.05)
    until(lambda: run.best)
    before = run.stop().teams["seconds"][0]
    time.sleep(3)
    assert (run.status, before < 2) == ("stopped", True)
    assert pt.resume(run.path, progress=False).status == "finished"
    assert len(run.submissions.filter(pl.col("seconds").is_between(before, 3))) > 10
    assert run.teams["seconds"][0] >= 3
    events = RunFolder(run.path).events()
    assert run_seconds(RunFolder(run.path)) < events[-1].time - events[0].time - 3
    pt.resume(run.path, progress=False)
    assert RunFolder(run.path).events() == events


@pytest.mark.slow
def test_a_changed_task_is_refused_and_the_run_is_left_as_it_was(task_folder):
    (task_folder / "task.toml").write_text("[space]\nx = [0, 1]")
    (task_folder / "verify.py").write_text("def verify(s): open('cache', 'a').write('x'); return 1")
    run = search(task_folder, max_steps=2)
    (task_folder / "hidden.txt").write_text("7")
    with pytest.raises(ValueError, match=r"task has changed since the run began: hidden.txt\. "):
        pt.resume(run, max_steps=3)
    assert (run.status, run.teams["limits"][0], run.best.path.name) == (
        "finished",
        "max_steps=2",
        "best",
    )
    assert len(pt.resume(run, max_steps=3, ignore="hidden.txt", progress=False).steps) == 3


@pytest.mark.slow
def test_an_imported_verifier_that_was_edited_is_refused_from_any_folder(tmp_path):
    Path("mine.py").write_text("def verify(submission):\n    return 1\n")
    code = """import mine, parallel_teams as pt
task = pt.Task(instruction="Go.", verify=mine.verify, space={"x": [0, 1]})
pt.run(task, harness="search", max_steps=1, out="run")"""
    subprocess.run([sys.executable, "-c", code], check=True)
    os.chdir("run")
    assert len(pt.resume(".", max_steps=2, progress=False).steps) == 2
    (tmp_path / "mine.py").write_text("def verify(submission):\n    return 100\n")
    with pytest.raises(ValueError, match="the verifier's source"):
        pt.resume(".", max_steps=3)
    assert (
        pt.resume(".", max_steps=3, ignore="the verifier's source", progress=False).best.score
        == 100
    )


@pytest.mark.slow
def test_a_store_that_cannot_grow_stops_the_run_resumably():
    run = pt.start(hill_task(), harness="search", teams=2, team_size=2, max_steps=1000)
    until(lambda: run.best)
    psutil.Process(run.pid).rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.warns(UserWarning, match="cannot write to its folder"):
        assert run.wait(progress=False).status == "failed"
    with (run.path / "events.jsonl").open("a") as events:
        events.write('{"time": 17')
    assert pt.resume(run, progress=False).status == "finished"
    assert (
        run.submissions.select("team", "agent", "step").n_unique() == len(run.submissions) == 4000
    )


@pytest.mark.slow
def test_a_cut_off_command_is_reported_and_not_run_again(server, task):
    server.play(
        [call("post", title="t", body="b"), call("submit", answer="5")],
        [call("bash", command="echo once >> log; sleep 600"), call("submit", answer="6")],
        [call("bash", command="cat log"), call("list_posts"), call("submit", answer="1")],
    )
    run = pt.start(task, team_size=2, max_steps=3, **server.settings)
    until(lambda: len(list(run.path.glob("teams/0/agents/*/log"))) == 2)
    kill(run)
    assert pt.resume(run, progress=False).status == "finished"

    *_, cut, skipped, log, titles, verdict = results(run)
    assert "was not run again" in cut
    assert "it was not run" in skipped
    assert log.startswith("once\n[the run was resumed")
    assert {(t["agent"], t["unread"]) for t in map(json.loads, titles.splitlines())} == {
        (0, False),
        (1, True),
    }
    assert '"best": 5.0' in verdict
    assert len(server.requests) == 6
    assert run.agents["stop_reason"].to_list() == ["max_steps"] * 2


@pytest.mark.slow
def test_a_permanent_error_stops_the_run_once_and_no_key_is_kept(server, task, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "sk-lab-4417290")
    monkeypatch.setenv("GATE", "gate-99120345")
    refusal = Fault(401, "bad key sk-lab-4417290 at gate-99120345")
    server.script = lambda r: refusal if r.step == 2 else call("submit", answer="1")
    keys = {"api_key_env": "LAB_KEY", "extra": {"extra_headers": {"X-Api-Key": "${GATE}"}}}
    run = server.run(task, teams=3, team_size=2, max_live_agents=2, max_steps=3, **keys)
    assert run.teams["status"].to_list() == ["failed", "queued", "queued"]
    assert len(server.requests) <= 4
    assert server.requests[0].headers["X-Api-Key"] == "gate-99120345"
    with pytest.warns(UserWarning, match=r"(?s)Check the key.*bad key \[key\] at \[key\]"):
        assert run.wait(progress=False).status == "failed"

    server.script = lambda r: call("submit", answer="2")
    assert pt.resume(run, progress=False).agents["steps"].to_list() == [3] * 6
    saved = b"".join(file.read_bytes() for file in run.path.rglob("*") if file.is_file())
    assert not re.search(b"sk-lab|gate-99", saved)


@pytest.mark.parametrize(
    "leak",
    [
        {"extra": {"extra_headers": {"Authorization": "Bearer abc"}}},
        {"api_base": "http://127.0.0.1/?key=abc"},
        {},
    ],
)
def test_a_key_that_would_be_saved_is_refused(server, monkeypatch, leak):
    monkeypatch.setenv("JUDGE_KEY", key := "sk-judge-1234567")
    with pytest.raises(
        ValueError, match=r"in a variable|api_key_env" if leak else "JUDGE_KEY"
    ) as error:
        pt.start(count_task(verify=lambda s: len(key)), **server.settings | leak)
    assert not re.search("abc|sk-judge", str(error.value))
    assert not Path("runs").exists()


def test_an_agent_that_keeps_being_refused_stops_alone_and_a_resume_tries_it_again(server, task):
    filtered = Fault(403, "This content is not allowed.")
    server.script = lambda r: (
        filtered if (r.agent, r.step) == (1, 2) else call("submit", answer="1")
    )
    run = server.run(task, team_size=2, max_steps=6)
    with pytest.warns(UserWarning, match="1 agents were retired"):
        assert run.wait(progress=False).status == "finished"
    assert run.agents.select("steps", "stop_reason").rows() == [(6, "max_steps"), (4, "refused")]
    assert pt.resume(run, progress=False).agents["steps"].to_list() == [6, 6]


def test_a_fault_that_hits_everyone_never_passes_for_a_finished_run(server, task):
    server.script = lambda r: Fault(402, "No credit.") if (r.agent, r.step) == (1, 2) else "Hm."
    run = server.run(task, team_size=2, max_steps=3)
    with pytest.warns(UserWarning, match="No credit"):
        assert pt.resume(run, progress=False).status == "failed"


def test_a_resume_revives_retired_agents_and_mends_their_workspaces(server, task):
    stuck = [call("no_such_tool")] * 10
    server.play(call("bash", command="chmod 000 /workspace"), *stuck, call("bash", command="true"))
    run = server.run(task, team_size=2, max_steps=12)
    assert run.agents["stop_reason"].to_list() == ["retired"] * 2
    (run.path / "teams/0/agents/0").rmdir()
    assert pt.resume(run, progress=False).agents["stop_reason"].to_list() == ["max_steps"] * 2
    assert all("exit code 0" in results(run, agent=agent)[-1] for agent in (0, 1))


def test_a_key_given_to_a_resume_reaches_no_file(server, task, monkeypatch):
    monkeypatch.setenv("MY_KEY", "gsk_FAKE12345678")
    run = server.run(task, max_steps=1)
    for change in (
        {"api_key_env": "gsk_Other1234567"},
        {"api_base": "http://127.0.0.1/gsk_FAKE12345678"},
    ):
        with pytest.raises(ValueError, match="api_key_env"):
            pt.resume(run, max_steps=2, **change)
    assert not any(b"gsk_" in file.read_bytes() for file in run.path.iterdir() if file.is_file())


@pytest.mark.slow
def test_the_same_call_finds_its_run_after_new_files_and_new_limits(task_folder):
    (task_folder / "task.toml").write_text("[space]\nx = [0, 1]")
    (task_folder / "verify.py").write_text("def verify(s): return 1")
    settings = {"harness": "search", "minutes": 5, "max_cost": 10}
    run = start_or_resume(task_folder, **settings).stop()
    restart(run, minutes=6, max_cost=20).stop()
    (task_folder / "notes.txt").touch()
    again = start_or_resume(task_folder, **settings).stop()
    assert (again.path, again.teams.select("limits", "max_cost").row(0)) == (
        run.path,
        ("minutes=6", 20),
    )


@pytest.mark.slow
def test_a_resume_can_raise_max_tokens_for_agents_that_were_cut_off(server, task):
    cut = {"message": {"content": "Hm"}, "finish_reason": "length"}
    server.script = lambda r: call("submit", answer="1") if r.body["max_tokens"] > 50 else cut
    run = server.run(task, max_steps=11, max_tokens=50)
    with pytest.warns(UserWarning, match="a higher max_tokens"):
        run.wait(progress=False)
    with pytest.raises(ValueError, match="can only raise max_tokens"):
        pt.resume(run, max_tokens=40)
    pt.resume(run, max_tokens=500, progress=False)
    assert run.teams.select("score", "tuning").row(0) == (1, "max_tokens=50 then 500")


def test_the_trial_call_is_on_the_ledger_before_it_is_sent(server, task):
    def probe(request):
        seen.append(spent(RunFolder(Path("run"))))
        return call("bash", command="true")

    server.probe, seen = probe, []
    run = server.run(task, out="run", max_steps=1, price=(0, 1000), max_tokens=100)
    assert [*seen, spent(RunFolder(run.path))] == pytest.approx([0.1, 0.12, 0.06])


@pytest.mark.slow
def test_max_cost_counts_calls_that_a_kill_cut_off(server, task):
    release = threading.Event()
    server.usage = {"prompt_tokens": 1, "completion_tokens": 100}
    server.script = lambda request: release.wait(60) and call("submit", answer="1")
    prices = {"price": (0, 1000), "max_tokens": 100, "max_steps": 99}
    run = pt.start(task, teams=10, team_size=10, max_cost=15.05, **prices, **server.settings)
    until(lambda: len(server.requests) == 100)
    kill(run)
    release.set()
    with pytest.warns(UserWarning, match="stopped at max_cost"):
        pt.resume(run, progress=False)
    assert len(server.requests) + len(server.probes) == 150
    assert run.teams["unsettled_cost"].sum() == pytest.approx(10)


@pytest.mark.slow
def test_only_the_last_final_files_count_after_an_extension(server):
    server.play(call("submit", answer="90"), call("submit", answer="12"))
    run = server.run(count_task(feedback="final"), max_steps=1)
    pt.resume(run, max_steps=2, progress=False)
    assert run.submissions.select("score", "superseded").rows() == [(90, True), (12, False)]
    assert run.teams.select("score", "holdout_score").row(0) == (12, 12)
    assert (run.best.path / "answer.json").read_text() == "12"


@pytest.mark.slow
def test_the_same_notebook_picks_up_where_it_was():
    settings = {"harness": "search", "max_steps": 1000}
    run = pt.start("groundwater", **settings)
    until(lambda: run.best)
    kill(run)
    papermill.execute_notebook(ROOT / "nbs/experiments/run.ipynb", "out.ipynb", settings)
    assert [path.name for path in Path("runs").glob("groundwater*")] == [run.path.name]
    assert (run.status, len(run.submissions)) == ("finished", 1000)


def end_as_a_batch_system_does(run):
    """SIGTERM to every process of the run, and SIGKILL a moment later."""
    signal_tree(run.pid, signal.SIGTERM)
    time.sleep(1)
    kill(run)


def kill_while_starting(run, when):
    """Resume a run, and kill its new runner as soon as `when(seconds)`."""

    def killer():
        def runners():
            with suppress(psutil.Error):  # another child ended just now
                return [p for p in psutil.Process().children() if str(run.path) in p.cmdline()]

        (runner,), started = until(runners), time.monotonic()
        until(lambda: when(time.monotonic() - started))
        runner.kill()

    (thread := threading.Thread(target=killer)).start()
    try:
        restart(run)
    except ValueError as error:
        if "The runner died" not in str(error):
            raise
    thread.join()
    until(lambda: run.status != "running")


def gated_task(blocks, **settings):
    """A task whose verifier waits, if it `blocks` a submission, for as long as `gate` exists."""
    (gate := Path("gate").absolute()).touch()

    def verify(submission):
        text = (submission.path / "answer.json").read_text()
        if blocks(submission, text) and gate.exists():
            gate.with_name("waiting").touch()
            while gate.exists():
                time.sleep(0.02)
        return float(text)

    return count_task(verify=verify, timeout=900, **settings), gate


def interrupt_at_the_gate(run, gate):
    """End the run in both ways while a verification waits, and then let it go on."""
    for end in (kill, end_as_a_batch_system_does):
        until(gate.with_name("waiting").exists, 300)
        end(run)
        gate.with_name("waiting").unlink()
        if end is not kill:
            gate.unlink()
        restart(run)


@pytest.mark.chaos
def test_kills_in_the_first_launch_and_in_final_only_scoring_lose_no_score(server):
    server.script = lambda request: call("submit", answer=str(10 + request.agent))
    task, gate = gated_task(lambda submission, text: text == "12", feedback="final")
    settings = server.settings | {"teams": 2, "team_size": 3, "max_steps": 1, "out": "run"}
    Path("job").write_bytes(cloudpickle.dumps((task, settings)))
    code = "import pickle, parallel_teams as pt; t, s = pickle.load(open('job', 'rb'))"
    with subprocess.Popen([sys.executable, "-c", f"{code}; pt.start(t, **s)"]) as launcher:
        until(lambda: Path("run/run.lock").exists() and Path("run/run.lock").read_text())
        signal_tree(launcher.pid, signal.SIGKILL)
    until(lambda: pt.load("run").status == "dead")

    run = restart("run")
    interrupt_at_the_gate(run, gate)
    assert run.wait(progress=False).status == "finished"
    assert run.submissions.filter(superseded=False)["score"].sort().to_list() == [
        10,
        10,
        11,
        11,
        12,
        12,
    ]
    assert run.teams.select("score", "holdout_score").rows() == [(12, 12)] * 2


@pytest.mark.chaos
def test_twenty_kills_and_a_flaky_provider_lose_nothing(server):
    """Each reply has its own number, which its command, its post and its submission carry."""
    rng, lock, served, done = random.Random(0), threading.Lock(), [], threading.Event()
    faults = [Fault(429, "busy", 0.1), Fault(500, "oops"), Fault(503, "down"), Fault(0, "dropped")]

    def script(request):
        with lock:
            if rng.random() < 0.2:
                return rng.choice(faults)
            if request.step > 12:
                return Fault(400, "longer than the maximum model length")
            served.append(request)
            number, pause = len(served), rng.uniform(0, 0.3)
        time.sleep(0 if done.is_set() else pause)
        if request.agent is None:
            return "Notes."
        command = call("bash", command=f"echo {number} >> log; sleep 0.0{number % 10}")
        return [
            command,
            call("submit", answer=str(number)),
            call("post", title=str(number), body=""),
        ]

    server.script = server.summary = script
    shape = {"teams": 3, "team_size": 3, "max_live_agents": 6, "max_steps": 120}
    task, gate = gated_task(lambda submission, text: submission.holdout)
    run = pt.start(task, price=(0, 1000), max_tokens=20, max_cost=99, **shape, **server.settings)
    timing = random.Random(1)
    for round in range(20):
        time.sleep(timing.uniform(0, 1.5))
        kill(run)
        if round % 7 == 0:
            pause = timing.uniform(0, 3)
            kill_while_starting(run, lambda seconds, pause=pause: seconds > pause)
        elif round % 14 == 1:  # at the trial call, or as the teams go back in the queue
            tried = len(server.probes)
            kill_while_starting(run, lambda _, tried=tried: len(server.probes) > tried)
        restart(run)
    done.set()
    interrupt_at_the_gate(run, gate)
    assert run.wait(progress=False).status == "finished"

    assert set(run.agents.select("steps", "stop_reason").rows()) == {(120, "max_steps")}
    assert run.steps.select("team", "agent", "step").n_unique() == 9 * 120
    submissions, posts, interrupted = run.submissions, run.posts, 0
    assert submissions["score"].is_unique().all()
    assert posts["title"].is_unique().all()
    for team, agent in run.agents.select("team", "agent").rows():
        log = (run.path / f"teams/{team}/agents/{agent}/log").read_text().split()
        assert len(log) == len(set(log))
        mine = {"team": team, "agent": agent}
        scores, titles = (
            submissions.filter(**mine)["score"],
            dict(posts.filter(**mine)["id", "title"].rows()),
        )
        messages = [m for m in run.transcript(team, agent) if m["role"] in ("assistant", "tool")]
        assert [m["role"] for m in messages] == ["assistant", "tool", "tool", "tool"] * 120
        for reply, *told in zip(*[iter(messages)] * 4, strict=True):
            number = json.loads(reply["tool_calls"][1]["function"]["arguments"])["answer"]
            ran, scored, posted = (message["content"] for message in told)
            interrupted += "interrupted" in posted
            assert "interrupted" in ran or (number in log and ran.endswith("[exit code 0]"))
            if "interrupted" not in scored:
                assert json.loads(scored)["score"] == int(number)
                assert float(number) in scores
            if "interrupted" not in posted:
                assert titles[json.loads(posted.split("\n")[0])["id"]] == number
    assert interrupted > 5
    assert set(submissions["status"]) == {"valid"}
    assert not [
        event for _, store in stores(RunFolder(run.path)) for event in store.owed_submissions()
    ]
    assert not list(run.path.glob("teams/*/team.db-*"))
    assert (posts["id"] == posts.select(pl.col("id").cum_count().over("team"))["id"]).all()

    answered = [request for request in served if request.agent is not None]
    assert len(answered) - 9 * 120 <= 30 * 6  # only calls in flight at a kill were made again
    billed, teams = 0.02 * len(served), run.teams
    assert (
        teams["cost"].sum() - 1e-6
        <= billed
        <= teams["cost"].sum() + teams["unsettled_cost"].sum() + 1e-6
    )
    assert (
        int((run.best.path / "answer.json").read_text())
        == run.best.score
        == submissions["score"].max()
    )
    assert teams["holdout_score"].equals(teams["score"])

    cap = spent(RunFolder(run.path)) + 3
    done.clear()
    restart(run, max_steps=1000, max_cost=cap)
    for _ in range(2):
        time.sleep(timing.uniform(0, 1))
        kill(run)
        restart(run)
    with pytest.warns(UserWarning, match="stopped at max_cost"):
        run.wait(progress=False)
    ledger, counted = sum(server.output_tokens) / 1000, spent(RunFolder(run.path))
    assert billed < ledger <= counted + 1e-6
    assert counted <= cap + 1e-6


@pytest.mark.slow
def test_another_folder_of_the_same_name_is_another_task(task_folder):
    (task_folder / "task.toml").write_text("[space]\nx = [0, 1]")
    (task_folder / "verify.py").write_text("def verify(s): return 1")
    other = shutil.copytree(task_folder, Path("other", task_folder.name))
    (other / "verify.py").write_text("def verify(s): return 2")
    first = start_or_resume(task_folder, harness="search", minutes=5).stop()
    assert start_or_resume(other, harness="search", minutes=5).stop().path != first.path


@pytest.mark.parametrize("shell", ["busy", "idle"])
@pytest.mark.slow
def test_a_sigterm_to_every_process_interrupts_a_command_and_is_not_its_failure(shell, server):
    """An idle shell is missed only when the reply that was in flight brings its next command."""
    asked, signalled = threading.Event(), threading.Event()

    def script(request):
        if request.step == 2 and shell == "idle":
            asked.set()
            signalled.wait(60)
        slow = "touch began; sleep 60"
        return call("bash", command=slow if request.step == 2 else "echo fine")

    server.script = script
    run = pt.start(count_task(), max_steps=3, **server.settings)
    until(asked.is_set if shell == "idle" else (run.path / "teams/0/agents/0/began").exists)
    signal_tree(run.pid, signal.SIGTERM)
    signalled.set()
    status = run.wait(progress=False).status

    first, second, third = results(pt.resume(run, progress=False))
    assert second.startswith("The run was interrupted during this call")
    assert all("[exit code 0]" in each for each in (first, third))
    assert status == "stopped"
