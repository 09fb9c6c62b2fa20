"""The protocols, played by a scripted model and by search agents. No language model is involved."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from helpers import ROOT, Fault, call, count_task, hill_task, results, search, search_here, until

import parallel_teams as pt
from parallel_teams.harnesses._conversation import replaceable_prompts
from parallel_teams.launch.resume import restart
from parallel_teams.protocols import orchestrated, verified, verified_ideas
from parallel_teams.settings.options import Settings
from parallel_teams.team.run import rehearse


def act(protocol, size, task=None):
    return lambda script: asyncio.run(rehearse(protocol, size, script, task))


def entries(run, kind):
    return [json.loads(fields) for fields in run.journal.filter(kind=kind)["fields"]]


def test_of_thirty_claims_on_one_name_one_wins(server):
    names = ["Simulated annealing", " simulated  ANNEALING", "simulated_annealing"]
    server.script = lambda r: call("claim_slot", name=names[r.agent % 3], approach=f"by {r.agent}")
    run = server.run(count_task(), protocol="verified", teams=2, team_size=30, max_steps=1)
    for team in (0, 1):
        (winner,) = run.journal.filter(team=team)["agent"]
        told = [results(run, team, agent)[0] for agent in range(30) if agent != winner]
        assert all(f'"holder": {winner}, "approach": "by {winner}"' in text for text in told)
    assert run.posts.is_empty()


def test_evidence_is_the_best_submission_and_only_adopting_copies_it():
    @act(verified.PROTOCOL, 2, count_task(direction="min", floor=99))
    async def _(author, reader):
        await author("submit", answer="nonsense")
        assert "no valid submission" in await author("publish", title="t", body="b")
        for answer in ("5", "3", "8"):
            await author("submit", answer=answer)
        await author("publish", title="I got 0", body="b")
        await author("report_failure", title="Eight", body="worse")
        kinds = [json.loads(line)["kind"] for line in (await reader("list_posts")).splitlines()]
        assert kinds == ["finding", "failure"]
        assert '"evidence": {"status": "valid", "score": 3.0' in await reader("read_post", id=1)
        assert (
            await reader("bash", command="find . -type f; echo 4 > answer.json") == "[exit code 0]"
        )

        for id in (0, 2, 10**30):
            assert "not a finding" in await reader("adopt", id=id, difference="d")
        assert "at least 1 character" in await reader("adopt", id=1, difference=" ")
        assert "your own" in await author("adopt", id=1, difference="d")
        result = json.loads((await reader("adopt", id=1, difference="d")).split("\n")[0])
        shown = await reader("bash", command=f"cat answer.json {result['your_old_files']}/*")
        assert shown.startswith("34\n")

        await reader("submit")
        assert "does not beat" in await reader("adopt", id=1, difference="a tie is no gain")


@pytest.mark.parametrize(
    ("second", "told"), [("1", "does not beat your own best"), ("secret", "verifier failed")]
)
def test_a_lucky_score_is_caught_when_it_is_scored_again(tmp_path, second, told):
    def verify(submission):
        answer = (submission.path / "answer.json").read_text()
        if answer == "100" and (tmp_path / "seen").exists():
            return float(second)
        return (answer == "100" and (tmp_path / "seen").touch()) or float(answer)

    @act(verified.PROTOCOL, 2, count_task(verify=verify))
    async def _(author, adopter):
        await adopter("submit", answer="50")
        await author("submit", answer="100")
        await author("publish", title="t", body="b")
        result = await adopter("adopt", id=1, difference="mine")
        assert (told in result, "secret" in result) == (True, False)
        assert (adopter.agent.workspace / "answer.json").read_text() == "50"
        assert adopter.agent.notes("adoption")[0]["difference"] == "mine"
        assert adopter.agent.team.store.rows("SELECT count(*) FROM submissions") == [(2,)]


def test_adopting_never_writes_through_a_link(tmp_path):
    (outside := tmp_path / "outside").write_text("kept")

    @act(verified.PROTOCOL, 2)
    async def _(author, adopter):
        await author("submit", answer="7")
        await author("publish", title="t", body="b")
        (adopter.agent.workspace / "answer.json").symlink_to(outside)
        await adopter("adopt", id=1, difference="d")
        assert (adopter.agent.workspace / "forum/before-1-at-step-0/answer.json").is_symlink()
        assert (adopter.agent.workspace / "answer.json").read_text() == "7"

    assert outside.read_text() == "kept"


def test_sharing_ideas_shows_no_feedback():
    @act(verified_ideas.PROTOCOL, 2, count_task(verify=lambda s: pt.Verdict(1, "cell 4 is wrong")))
    async def _(author, reader):
        await author("submit", answer="7")
        await author("publish", title="t", body="b")
        told = await reader("read_post", id=1) + await reader("adopt", id=1, difference="d")
        assert "cell 4" not in told
        assert not list(reader.agent.workspace.iterdir())


@pytest.mark.parametrize("protocol", ["verified", "verified_ideas"])
def test_verified_needs_live_scores(protocol):
    with pytest.raises(ValueError, match="needs scores during the run"):
        search(hill_task(feedback="final"), protocol=protocol, team_size=2)


def orchestrate(server, lead, worker):
    def script(request):
        replies = worker if request.agent else lead
        return replies[min(request.step, len(replies)) - 1]

    server.script = script


WAIT = call("wait")
WORK = [WAIT, call("submit", answer="5"), call("report", body="five"), WAIT]


@pytest.mark.slow
def test_waiting_is_free_and_idle_workers_end_with_the_orchestrator(server):
    slow = call("bash", command="sleep 1; echo 99 > answer.json")
    orchestrate(server, [slow, call("assign", worker=1, brief="go"), WAIT, WAIT, slow], WORK)
    task = count_task(feedback="final")
    run = server.run(task, protocol="orchestrated", team_size=3, max_steps=5)
    assert run.agents["steps"].to_list() == [5, 3, 0]
    assert len(server.requests) == 8
    assert run.agents["stop_reason"].to_list() == ["max_steps", "dismissed", "dismissed"]
    assert (run.status, run.best.score, set(run.submissions["agent"])) == ("finished", 5, {1, 2})
    tools = {request.agent: request.tools for request in server.requests}
    assert tools[0] == ["bash", "view", "edit", "done", "assign", "wait"]
    assert tools[1] == ["submit", "bash", "view", "edit", "done", "report", "wait"]
    assert "five" in results(run)[2]


def test_a_team_in_which_nobody_works_ends_by_itself(server):
    orchestrate(server, [WAIT], WORK)
    run = server.run(count_task(), protocol="orchestrated", team_size=2, minutes=60)
    assert run.agents.select("stop_reason", "steps").rows() == [("retired", 10), ("dismissed", 0)]


def test_a_report_has_its_own_experiments_score_and_the_lead_knows_what_is_left(server):
    def script(request):
        if not request.agent:
            briefs = [call("assign", worker=1, brief=each) for each in ("nine", "four", "rest")]
            return [briefs[min(request.step, 3) - 1], WAIT]
        brief = re.findall(r"Your brief:\\n(\w+)", request.text)[-1]
        if brief == "rest":
            return call("done", notes="Nothing is left.")
        return [
            call("submit", answer={"nine": "9", "four": "4"}[brief]),
            call("report", body=brief),
        ]

    server.script = script
    run = server.run(count_task(), protocol="orchestrated", team_size=2, max_steps=5)
    told = [json.loads(text.partition("\n")[0]) for text in results(run)]
    assert [each["left"]["steps"] for each in told[0:6:2]] == [5, 4, 3]
    reports = [(each["score"], each["author_score"], each["body"]) for each in told[1:6:2]]
    assert reports == [(9, 9, "nine"), (4, 9, "four"), (None, 9, "Nothing is left.")]
    fresh = [request for request in server.requests if request.agent][3]
    assert fresh.step == 1
    assert "Nothing is left." in fresh.last
    assert "scores 9" in fresh.last


def test_a_brief_that_comes_as_a_context_ends_is_shown_in_the_next(server):
    def script(request):
        if request.agent:
            return [call("report", body="Did it."), call("done"), WAIT]
        return [call("assign", worker=1, brief=f"brief {request.step}"), WAIT]

    server.script = script
    server.run(count_task(), protocol="orchestrated", team_size=2, max_steps=3)
    seen = [re.findall(r"brief \d", request.text) for request in server.requests if request.agent]
    assert seen == [["brief 1"], ["brief 2"], ["brief 3"]]


@pytest.mark.slow
def test_a_report_after_a_resume_has_no_final_score(server):
    write, report = call("bash", command="echo 731942 > answer.json"), call("report", body="ok")
    orchestrate(server, [call("assign", worker=1, brief="go"), WAIT], [write] * 3 + [report])
    task = count_task(feedback="final")
    run = server.run(task, protocol="orchestrated", team_size=2, max_steps=3)
    told = " ".join(results(pt.resume(run, max_steps=6, progress=False)))
    assert '"body": "ok"' in told
    assert "731942" not in told


@pytest.mark.slow
def test_an_orchestrator_that_is_refused_for_good_is_no_sample(server):
    orchestrate(server, [Fault(400, "filtered")], [WAIT])
    run = server.run(count_task(), protocol="orchestrated", team_size=2, max_steps=5)
    with pytest.warns(UserWarning, match="1 of 1 teams failed"):
        assert pt.resume(run, progress=False).teams["status"][0] == "failed"


def test_an_assignment_goes_to_a_living_worker_only():
    @act(orchestrated.PROTOCOL, 2)
    async def _(lead, worker):
        for number in (0, 2, -1):
            assert "numbered 1 to 1" in await lead("assign", worker=number, brief="b")
        waiting = asyncio.create_task(lead("wait"))
        await asyncio.sleep(0)
        await worker.agent.leave("retired")
        assert json.loads(await waiting)["ended"] == [1]
        assert "has ended" in await lead("assign", worker=1, brief="b")


@pytest.mark.slow
def test_a_brief_survives_a_kill_and_is_delivered_once(server):
    hang = call("bash", command="sleep 60")
    lead = [call("assign", worker=1, brief="the brief"), WAIT, WAIT, call("bash", command="true")]
    orchestrate(server, lead, [hang, *WORK[1:]])
    run = pt.start(
        count_task(), protocol="orchestrated", team_size=2, max_steps=6, **server.settings
    )
    until(lambda: len(run.steps) == 3)
    os.kill(run.pid, signal.SIGKILL)
    until(lambda: run.status == "dead")
    assert pt.resume(run, progress=False).status == "finished"
    assert json.dumps(run.transcript(0, 1)).count("the brief") == 1
    assert '"body": "five"' in results(run)[2]


@pytest.mark.slow
def test_every_protocol_resumes_to_the_same_search():
    names = ["verified", "verified_ideas", "orchestrated"]
    shape = {"arms": [{"team_size": 3, "protocol": name} for name in names], "max_steps": 250}
    run = pt.start(hill_task(), harness="search", copy_probability=0.3, **shape)
    for count in (30, 400):
        until(lambda count=count: len(run.submissions) > count)
        os.kill(run.pid, signal.SIGKILL)
        until(lambda: run.status == "dead")
        restart(run)
    run.wait(progress=False)
    calm = search_here(hill_task(), copy_probability=0.3, **shape)
    for name in ("submissions", "posts", "journal"):
        times = "seconds", "wait_seconds", "fields"
        first, second = (getattr(each, name).drop(times, strict=False) for each in (run, calm))
        assert first.equals(second)
    assert len(entries(run, "claim")) == 6
    assert set(run.posts["kind"]) == {"finding", "failure"}
    findings = run.posts.join(
        run.submissions, left_on=["team", "evidence"], right_on=["team", "id"]
    )
    assert len(findings.filter(pl.col("author_score") == pl.col("score"))) == len(findings) > 20
    assert set(pt.teamwork(run).flows["team"]) == {0, 1, 2}


def test_the_index_rule_applies_from_a_team_size(server):
    posts = [call("post", title=f"t{n}", body="") for n in range(3)]
    server.script = lambda r: call("list_posts") if r.agent else [*posts, call("list_posts")]
    arms = [{"team_size": 2}, {"team_size": 3}]
    run = server.run(count_task(), arms=arms, index_titles=1, index_from=3, max_steps=1)
    small, large = (results(run, team)[3] for team in (0, 1))
    assert (small.count("title"), large.count("title")) == (3, 1)
    assert "2 older posts" in large
    assert run.teams["tuning"][0] == "index_titles=1, index_from=3"


def test_no_word_of_ours_is_left_when_every_prompt_is_replaced(server):
    def script(request):
        if request.step == 2 and not server.summaries:
            return Fault(400, "This model's maximum context length is 10 tokens")
        return "No call."

    server.script = script
    prompts = {name: f"<{name}>" for name in replaceable_prompts(Settings())}
    prompts |= {"identity": "You are agent {number}", "summarise": "Your context is full"}
    prompts |= {"no_call": '{"then": "{nudge}"}'}
    run = server.run(count_task(), team_size=2, max_steps=4, prompts=prompts)
    assert server.summaries
    for request in server.requests:
        said = " ".join(m["content"] for m in request.messages if m["role"] != "assistant")
        ours = r'<[\w.]+>|You are agent \d|\{"then": "|"\}|Give a large number\.'
        assert not re.sub(ours, "", said).strip()
        assert {tool["function"]["description"][:6] for tool in request.body["tools"]} == {"<tool."}
    assert run.teams["tuning"][0].startswith("prompts=")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": {"protocol.forun": ""}}, "Did you mean 'protocol.forum'"),
        ({"prompts": {"identity": "{agent}"}}, "nothing fills {agent}"),
        ({"protocol": "verifed"}, "Did you mean 'verified'"),
        ({"protocol": pt.Protocol(name="forum")}, "already a protocol called 'forum'"),
        ({"protocol": pt.Protocol(name="idle", submits=False)}, "Nobody can submit"),
        ({"index_from": 64}, "needs index_titles"),
    ],
)
def test_a_slip_is_refused_before_any_call(server, settings, message):
    with pytest.raises(ValueError, match=message):
        server.run(count_task(), team_size=2, **settings)
    assert not server.probes


def test_search_agents_refuse_tools_that_they_would_ignore():
    def shout(agent):
        """Shout."""

    with pytest.raises(ValueError, match="no rule for the tools of 'loud'"):
        search(hill_task(), team_size=2, protocol=pt.Protocol(name="loud", tools=[shout]))


def test_a_team_of_ones_own_that_only_waits_ends_by_itself(server):
    async def sleep(agent):
        """Wait for a letter."""
        await agent.wait_for(lambda: agent.has_mail)

    server.script = lambda request: call("sleep")
    sleepy = pt.Protocol(name="sleepy", tools=[sleep])
    run = server.run(count_task(), protocol=sleepy, team_size=2, minutes=60)
    assert run.agents["stop_reason"].to_list() == ["retired"] * 2


def test_a_protocol_as_people_write_one_keeps_teams_apart(server):
    cell = """from __future__ import annotations
from typing import Literal
board = []
def pin(agent, colour: Literal["red", "blue"], times: int = 1):
    "Pin a note."
    board.append(colour)
    agent.send(1 - agent.number, {"colour": colour})
    agent.note("finding", post="not a number")
    agent.receive()
    return len(board)
"""
    exec(cell, names := {"__name__": "__main__"})
    server.script = lambda request: [call("pin", colour="red"), call("submit", answer="1")]
    protocol = pt.Protocol(name="board", tools=[names["pin"]])
    run = server.run(count_task(), protocol=protocol, teams=2, team_size=2, max_steps=2)
    assert max(results(run, team, agent)[2] for team in (0, 1) for agent in (0, 1)) == "4"
    assert (len(run.posts), len(pt.teamwork(run).teams)) == (0, 2)

    def vague(agent, to):
        """Tell."""

    with pytest.raises(ValueError, match="must say what to is"):
        pt.Protocol(name="vague", tools=[vague])


def test_an_adoption_is_not_undone_by_a_worse_one_or_won_by_asking_again(tmp_path):
    def verify(submission):
        with (tmp_path / "calls").open("a") as calls:
            calls.write("x")
        return float((submission.path / "answer.json").read_text())

    @act(verified.PROTOCOL, 2, count_task(verify=verify))
    async def _(author, adopter):
        for answer in ("60", "100"):
            await author("submit", answer=answer)
            await author("publish", title="t", body="b")
        await adopter("adopt", id=2, difference="d")
        for _ in range(3):
            assert "post 2, which scored better" in await adopter("adopt", id=1, difference="d")
        assert (adopter.agent.workspace / "answer.json").read_text() == "100"
        assert (tmp_path / "calls").read_text() == "xxxx"


def test_a_report_to_nobody_ends_the_worker():
    @act(orchestrated.PROTOCOL, 2)
    async def _(lead, worker):
        await lead.agent.leave("retired")
        await worker("report", body="b")
        assert not worker.agent.begin_step()


@pytest.mark.slow
def test_the_documented_protocol_runs_and_resumes_in_another_process(server):
    answer = json.dumps({f"key{n}": 0.5 for n in range(1, 11)})
    calls = [call("submit", answer=answer), call("pass_on", note="hello"), call("inbox")]
    server.script = lambda request: calls
    lines = (f"{key} = {value}" for key, value in server.settings.items())
    Path("settings.ini").write_text("\n".join(["[run]", *lines]))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/protocols.md").read_text(), re.DOTALL)
    Path("example.py").write_text("\n".join(blocks))
    subprocess.run([sys.executable, "example.py"], check=True)

    run = pt.resume(next(Path("runs").iterdir()), max_steps=12, progress=False)
    work = pt.teamwork(run)
    assert (run.status, len(run.steps)) == ("finished", 12 * run.teams["team_size"].sum())
    assert set(work.flows.select("source", "agent").rows()) == {(0, 1), (1, 2), (2, 3), (3, 0)}
    assert work.teams.filter(protocol="ring")["step_tax"].to_list() == pytest.approx([2 / 3])
