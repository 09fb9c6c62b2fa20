"""Runs on a real Ray cluster. The players are search agents and scripts, and no language model."""

import os
import re
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from helpers import Fault, call, count_task, hill_task, results, search, until
from ray_cluster import ADDRESS, CLIENT_ADDRESS, Cluster
from repos import git, make_repo, solver_task

import parallel_teams as pt
from parallel_teams.launch.resume import restart
from parallel_teams.util.errors import SetupError

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def head(loopback_only, tmp_path_factory):
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        cluster = Cluster(Path(home), tmp_path_factory.getbasetemp())
        yield cluster
        cluster.close()


@pytest.fixture
def cluster(head, monkeypatch):
    for name, value in head.variables.items():
        monkeypatch.setenv(name, value)
    for name in head.nodes.keys() - {"head", "ash", "birch"}:
        head.kill(name)
    head.add("ash")
    head.add("birch")
    return head


def visits(run):
    """The nodes that each team has been on."""
    found = {}
    for team, node in re.findall(r"Team (\d+) is on (\w+)", (run.path / "run.log").read_text()):
        found.setdefault(int(team), []).append(node)
    return found


def scores(run):
    return run.submissions.select("team", "agent", "step", "score").sort("team", "agent", "step")


def test_a_seeded_search_scores_as_it_does_locally_even_if_a_node_is_lost(cluster):
    def slowly(submission, verify=hill_task().verify):  # noqa: B008
        time.sleep(0.01)
        return verify(submission)

    task = hill_task(verify=slowly)
    arms = [{"team_size": 3, "protocol": name} for name in ("forum", "verified", "orchestrated")]
    settings = {"arms": [*arms, {"teams": 3}], "max_steps": 120, "copy_probability": 0.3}
    run = pt.start(task, harness="search", ray_address=ADDRESS, **settings)
    until(lambda: run.teams["steps"].min() > 5)
    assert set(run.teams["status"]) == {"running"}
    cluster.kill("birch")
    local = search(task, **settings)
    assert run.wait(120, progress=False).status == "finished"
    assert {tuple(nodes) for nodes in visits(run).values()} == {("ash",), ("birch", "ash")}
    assert scores(run).equals(scores(local))
    assert run.teams["holdout_score"].equals(local.teams["holdout_score"])
    assert run.posts.drop("seconds").equals(local.posts.drop("seconds"))
    assert (run.best.path / "answer.json").read_text() == (
        local.best.path / "answer.json"
    ).read_text()


def test_a_tournament_has_the_bracket_that_it_has_locally(cluster):
    settings = {"budget": 8, "team_size": 2, "schedule": "tournament", "max_steps": 12}
    run, local = (search(hill_task(), ray_address=each, **settings) for each in (ADDRESS, None))
    assert run.status == "finished"
    assert run.cuts.equals(local.cuts)
    assert scores(run).equals(scores(local))
    assert len(list(run.path.glob(f"teams/{run.best.team}/agents/*/answer.json"))) == 8


def test_a_temp_folder_outlasts_a_cut_on_the_nodes(cluster, server, task):
    first = call("bash", command="echo kept > ${TMPDIR:-/tmp}/mine"), call("submit", answer="1")
    server.play(list(first), call("bash", command="cat ${TMPDIR:-/tmp}/mine"))
    shape = {"teams": 2, "schedule": "halving", "cuts": [0.5], "max_steps": 2}
    run = pt.run(task, ray_address=ADDRESS, progress=False, **server.settings | shape)
    assert results(run, run.teams.filter(status="finished")["team"][0])[-1].startswith("kept\n")
    assert not list(run.path.glob("teams/*/agents/*.tmp"))


def test_rounds_are_advised_and_recorded_on_the_nodes(cluster, server, task):
    server.script = lambda r: [call("submit", answer=str(len(server.requests))), call("done")]
    advisor = server.settings | {"model": "hosted_vllm/wise", "price": (1e5, 0)}
    given = {"teams": 2, "team_size": 2, "max_steps": 2, "price": (1e4, 0), "max_cost": 10**5}
    run = server.run(task, protocol="rounds", advisor=advisor, ray_address="auto", **given)
    assert run.rounds.select("advised", "ending", "cost").rows() == [(True, "done", 11)] * 8
    assert run.rounds["start"].count() >= 4


def test_models_caps_hints_and_a_warm_start_reach_the_nodes(cluster, server, task):
    def script(request):
        if request.step == 1 and request.body["model"] == "cheap":
            pt.load("run").hint("Think big.", team=1)
            time.sleep(1)
        return call("submit")

    (start := Path("start")).mkdir()
    (start / "answer.json").write_text("41")
    server.script = script
    arms = [{"model": "hosted_vllm/dear", "max_cost": 0.05}, {"model": "hosted_vllm/cheap"}]
    settings = {"api_base": server.settings["api_base"], "price": (0, 1000), "max_tokens": 20}
    settings |= {"arms": arms, "max_steps": 3, "start_from": start, "out": "run"}
    with pytest.warns(UserWarning, match="arm_max_cost"):
        run = pt.run(task, ray_address=ADDRESS, progress=False, **settings)
    rows = run.teams.select("status", "steps", "score", "hinted").rows()
    assert rows == [("stopped", 2, 41, False), ("finished", 3, 41, True)]
    assert "Think big." in results(run, 1)[0]


def test_a_moved_team_has_its_history_and_checkpoint_and_pays_once(cluster, server, task_folder):
    (task_folder / "data").mkdir()
    (task_folder / "data/hint.txt").write_text("731940")
    (task_folder / "task.toml").write_text('data = ["data"]\ncpus = 2')
    moved, held = threading.Event(), []

    def script(request):
        if request.step == 2 and not moved.is_set():
            held.append(request)
            moved.wait(120)
        first = "cp data/hint.txt answer.json; rm notes.txt; echo ran >> log; ln -s /etc/passwd pw"
        look = "cat log; ls; readlink pw"
        return [call("bash", command=first), call("bash", command=look), call("submit")][
            request.step - 1
        ]

    server.script = script
    settings = {"max_steps": 3, "price": (1000, 1000), "max_tokens": 20, "checkpoint_seconds": 0.2}
    run = pt.start(task_folder, teams=2, ray_address=ADDRESS, **server.settings, **settings)
    until(lambda: len(held) == 2 and len(list(run.path.glob("teams/*/agents/0/pw"))) == 2)
    (team,) = (team for team, nodes in visits(run).items() if nodes == ["birch"])
    cluster.kill("birch")
    faults = [Fault(400, "not now")]  # a replacement that fails its trial call gets another
    server.probe = lambda request: faults.pop() if faults else call("bash", command="true")
    cluster.add("cedar")  # the other node is full, so the team has to wait for this one
    until(lambda: visits(run)[team] == ["birch", "cedar"], 120)
    moved.set()
    assert run.wait(120, progress=False).status == "finished"
    seen = results(run, team)[1]
    assert seen.startswith("ran\nanswer.json\ndata\nlog\npw\n/etc/passwd\n")
    assert "Your files are from a checkpoint" in seen
    assert "checkpoint" not in results(run, 1 - team)[1]
    assert run.teams["score"].to_list() == [-2, -2]
    assert run.teams["cost"].to_list() == pytest.approx([0.36, 0.36])
    assert Counter(request.step for request in server.requests) == {1: 2, 2: 3, 3: 2}
    unsettled = run.teams["unsettled_cost"]
    assert unsettled[team] > 0.12  # the call that was in flight, at its most
    assert unsettled[1 - team] == 0
    assert "is left out for now" in (run.path / "run.log").read_text()


def test_money_slots_and_pauses_hold_across_nodes(cluster, server):
    lock, flying, most, refused = threading.Lock(), Counter(), [], []

    def script(request):
        with lock:
            flying["now"] += 1
            most.append(flying["now"])
            refuse = len(most) == 10
        time.sleep(0.1)
        with lock:
            flying["now"] -= 1
        if refuse:
            refused.append(time.monotonic())
        return Fault(429, "slow down", retry_after=3) if refuse else call("submit", answer="1")

    server.script = script
    settings = {"price": (0, 5000), "max_tokens": 40, "max_cost": 3.05, "concurrency": 3}
    run = pt.start(
        count_task(), teams=4, team_size=2, ray_address=ADDRESS, **server.settings, **settings
    )
    with pytest.warns(UserWarning, match="stopped at max_cost"):
        run.wait(120, progress=False)
    assert {node for (node,) in visits(run).values()} == {"ash", "birch"}
    assert max(most) == 3
    paid = len(server.probes) + len(server.requests) - 1
    assert paid == 29  # at 10 cents each; one more could have cost 20
    assert run.teams["cost"].sum() == pytest.approx(0.1 * (paid - 4))  # two trial turns a node
    assert not [each for each in server.requests if 1.5 < each.time - refused[0] < 3]


def test_a_run_is_stopped_killed_and_resumed_on_the_cluster_and_off_it(cluster, monkeypatch):
    Path("terrain.py").write_text(
        "import json, time\n"
        "def verify(submission):\n"
        "    time.sleep(0.01)\n"
        "    return -abs(json.loads((submission.path / 'answer.json').read_text())['x'])\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    task = hill_task(verify=__import__("terrain").verify, floor=-100)
    settings = {"teams": 2, "team_size": 2, "max_steps": 300}
    run = pt.start(task, harness="search", ray_address=CLIENT_ADDRESS, **settings)
    until(lambda: run.teams["steps"].min())
    assert run.stop().status == "stopped"
    assert set(run.teams["status"]) == {"stopped"}
    assert len(list(run.path.glob("teams/*/agents/*/answer.json"))) == 4

    before = len(run.steps)
    restart(run, ray_address=ADDRESS)
    until(lambda: len(run.steps) > before)
    os.kill(run.pid, signal.SIGKILL)

    def hosts():
        everything = cluster.processes("ash") + cluster.processes("birch")
        return [each for each in everything if "parallel_teams" in command_of(each)]

    until(lambda: not hosts())
    assert run.status == "dead"
    assert pt.resume(run, ray_address="", progress=False).status == "finished"
    assert run.submissions["status"].unique().to_list() == ["valid"]
    assert len(run.steps) == run.steps.n_unique(["team", "agent", "step"]) == 1200


def command_of(process):
    try:
        return Path(f"/proc/{process.pid}/cmdline").read_text()
    except OSError:
        return ""


def test_teams_wait_for_room_and_each_agent_has_a_gpu_of_its_own(cluster, server):
    smi = cluster.home / "nvidia-smi"
    smi.write_text("#!/bin/sh\nfor n in 0 1 2 3 4; do echo $n, GPU-fake-$n; done\n")
    smi.chmod(0o755)
    cluster.add("oak", gpus=5, PATH=f"{cluster.home}:{os.environ['PATH']}")

    def verify(submission):
        return float(submission.run("echo ${CUDA_VISIBLE_DEVICES#GPU-fake-}").stdout)

    go = threading.Event()
    replies = [call("bash", command="echo $CUDA_VISIBLE_DEVICES"), call("submit", answer="1")]
    server.script = lambda request: go.wait(120) and replies[request.step - 1]
    task = count_task(verify=verify, gpus=1, verifier={"gpus": 1})
    run = pt.start(task, teams=3, team_size=2, max_steps=2, ray_address=ADDRESS, **server.settings)
    until(lambda: len(server.requests) == 4)
    assert run.teams["status"].to_list() == ["running", "running", "queued"]
    go.set()
    assert run.wait(120, progress=False).status == "finished"
    used = [results(run, team, agent)[0].split()[0] for team in (0, 1) for agent in (0, 1)]
    used += {f"GPU-fake-{score:g}" for score in run.submissions["score"]}
    assert sorted(used) == [f"GPU-fake-{number}" for number in range(5)]


def refusal(task, **settings):
    """One node is checked for each team, and Ray goes on listing killed nodes for a while."""
    with pytest.raises(SetupError) as caught:
        search(task, out="out", **{"ray_address": ADDRESS, "teams": 10} | settings)
    assert not Path("out").exists()
    return str(caught.value)


def test_a_team_too_large_for_any_node_is_refused(cluster):
    said = refusal(hill_task(cpus=1), team_size=3)
    assert "A team of 3 is too large for any node" in said
    assert "has 2 CPUs" in said


def test_a_node_with_no_sandbox_is_refused(cluster):
    cluster.add("bare", before="mount --bind /dev/null $(command -v bwrap)")
    assert re.match(
        r"On bare \(\w+\): The sandbox needs Linux and bubblewrap",
        refusal(hill_task(), sandbox="bubblewrap"),
    )


def test_a_timed_run_keeps_to_one_kind_of_node(cluster):
    kinds = {"ash": "bubblewrap", "birch": "bubblewrap", "bare": "landlock"}
    cluster.add("bare", before="mount --bind /dev/null $(command -v bwrap)")
    run = search(hill_task(timed=True), teams=6, max_steps=2, ray_address=ADDRESS)
    kind = run.teams["timed_on"][0].rpartition(", ")[2]
    assert run.status == "finished"
    assert {kinds[node] for nodes in visits(run).values() for node in nodes} == {kind}
    assert "is left out, since the run is timed on" in (run.path / "run.log").read_text()

    events = run.path / "events.jsonl"  # as if it had begun on a cluster of another kind
    events.write_text(events.read_text().replace(run.teams["timed_on"][0], "Z80"))
    with pytest.raises(SetupError, match="cannot be compared with those from"):
        pt.resume(run, max_steps=3)


def test_a_node_with_another_version_is_refused(cluster):
    (info := cluster.home / "old/parallel_teams-0.0.1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: parallel-teams\nVersion: 0.0.1\n")
    cluster.add("old", PYTHONPATH=str(info.parent))
    said = refusal(hill_task())
    assert "does not start on old" in said
    assert "It has parallel_teams 0.0.1" in said


def test_a_repository_is_set_up_on_each_node_and_goes_on_without_the_cluster(cluster, server):
    given = {"setup": "echo 100 > ~/weight", "build": "cat ~/weight > built"}
    score = "echo $(($(python bench.py | tail -1) * $(cat built)))"
    task = solver_task(repo := make_repo(), score=score, **given)
    edit = "sed -i 's/COST = .*/COST = {}/' src/solver/__init__.py; git status -s; cat built"
    server.play(*([call("bash", command=edit.format(cost)), call("submit")] for cost in (4, 3)))
    shape = {"teams": 2, "team_size": 2, "max_steps": 1}
    run = pt.run(task, ray_address=ADDRESS, progress=False, **shape, **server.settings)
    assert (run.best.starter_score, run.best.score) == (1000, 400)

    pt.resume(run, max_steps=2, ray_address="", progress=False)
    assert results(run)[2].startswith(" M src/solver/__init__.py\n100\n")
    assert "+COST = 3" in git(repo, "show", run.best.apply())


def test_a_file_that_is_named_as_text_is_sent_or_missed_by_its_name(cluster):
    def reading(path):
        return hill_task(verify=lambda submission: float(Path(path).read_text()))

    Path("truth").write_text("7")
    run = search(reading("truth"), ray_address=ADDRESS, max_steps=1)
    local = search(reading("truth"), max_steps=1)
    assert run.best.score == 7
    assert run.teams["fingerprint"][0] == local.teams["fingerprint"][0]
    with pytest.raises(SetupError, match=r"launching machine: /.*/truth \(missing\)"):
        search(reading(str(Path("truth").absolute())), ray_address=ADDRESS, max_steps=1)
