"""What a coding model is given: its tools, its notices and the goals that end its work."""

import asyncio
import base64
import json
from pathlib import Path

import pytest
from helpers import call, count_task, hill_task, results, search, search_here
from providers import Provider

import parallel_teams as pt
from parallel_teams.harnesses._context import as_text
from parallel_teams.models.client import size_of
from parallel_teams.settings.options import Settings
from parallel_teams.util.errors import SetupError

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # fmt: skip # noqa: E501


def rehearse(script, task=None, protocol=None):
    asyncio.run(pt.rehearse(protocol or pt.Protocol(name="alone"), 1, script, task))


def test_an_edit_changes_one_place_or_says_why_not(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/n.txt").write_text("7")
    refusals = [
        ("run.sh", "tw0 = 2", "closest is line 2"),
        ("run.sh", "2\ttwo", "line numbers"),
        ("run.sh", "", "exists"),
        ("absent", "a", "does not exist"),
        (".", "a", "is a folder"),
        ("../x", "", "inside the workspace"),
        ("/etc/passwd", "root", "inside the workspace"),
        ("data/n.txt", "7", "read-only"),
    ]

    async def script(actor):
        await actor("bash", command=r"printf 'one\r\ntwo = 2\r\n\xe9' > run.sh; chmod +x run.sh")
        for path, old, why in refusals:
            assert why in await actor("edit", path=path, old=old, new="x")
        await actor("edit", path="run.sh", old="one\ntwo", new="1\n2")
        assert (file := actor.agent.workspace / "run.sh").read_bytes() == b"1\r\n2 = 2\r\n\xe9"
        assert file.stat().st_mode & 0o100

        assert await actor("view", path="data/n.txt") == "1\t7"
        assert await actor("view", path=".") == "data/\nrun.sh\n"
        await actor("bash", command="seq 9000 > long; head -c 9 /dev/zero > zeros")
        assert (await actor("view", path="long")).endswith("[The file has 9000 lines.]")
        assert await actor("view", path="long", start=9000) == "9000\t9000"
        assert "not a text file" in await actor("view", path="zeros")
        assert "No such file" in await actor("view", path="$(touch hit)")
        assert not (actor.agent.workspace / "hit").exists()

    rehearse(script, count_task(data=tmp_path / "data"))


def test_a_protocols_own_edit_tool_is_the_one_that_is_called():
    def edit(agent, text: str):
        """Edit the team's page."""
        return text

    async def script(actor, _):
        assert await actor("edit", text="ours") == "ours"

    asyncio.run(pt.rehearse(pt.Protocol(name="wiki", tools=[edit]), 2, script))


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
def test_an_image_reaches_a_model_that_takes_them(provider, task):
    draw = call("bash", command=f"echo {PIXEL} | base64 -d > ~/plot.png; ln -s ~/plot.png .")
    with Provider(provider) as server:
        server.play([draw, call("view", path="plot.png"), call("bash", command="true")], "Nice.")
        run = server.run(task, max_steps=2)
    assert server.requests[-1].fault is None
    assert PIXEL in json.dumps(server.requests[-1].messages[-1])
    assert "This is plot.png" in as_text(run.transcript(0, 0), 9999)


def test_an_image_is_not_sent_to_other_models_or_priced_as_text(server):
    server.play(call("view", path="plot.png"))
    run = server.run(count_task(workspace={"plot.png": base64.b64decode(PIXEL)}), max_steps=1)
    assert "which you cannot be shown" in results(run)[0]
    assert size_of({"image_url": {"url": "data:image/png;base64," + "A" * 10**6}}) < 60_000


@pytest.mark.parametrize("feedback", ["live", "final"])
def test_a_closing_summary_destroys_no_work(feedback):
    works = {"a.py": "x = 1", "a.cpp": "int main() {}", "a.json": "[1]", "a.txt": "Roses are red"}
    for name, work in works.items():

        async def script(actor, name=name, work=work):
            file = actor.agent.workspace / name
            await actor("bash", command=f"echo -n '{work}' > {name}")
            for summary in ("Done", "Summary: done", "I improved solve(); x = 2 now."):
                assert "note" in json.loads(await actor("submit", answer=summary))
                assert file.read_text() == work
            if name != "a.txt":
                await actor("submit", answer=work + " ")
                await actor("submit", answer="Done")
                assert file.read_text() == work + " "
                assert (file.parent / "forum/before-step-0" / name).read_text() == work

        rehearse(script, count_task(verify=lambda s: 1, submit=name, feedback=feedback))


def test_a_summary_does_not_replace_an_earlier_answer():
    async def script(actor):
        for answer in ("SELECT 1", "SELECT 2", "I added an index."):
            await actor("submit", answer=answer)
        assert (actor.agent.workspace / "a.sql").read_text() == "SELECT 2"
        assert (actor.agent.workspace / "forum/before-step-0/a.sql").read_text() == "SELECT 1"

    rehearse(script, count_task(verify=lambda s: 1, submit="a.sql", feedback="final"))


def test_an_agent_is_told_its_machine_and_its_share(server):
    server.play(call("submit", answer="1"))
    shape = {"teams": 2, "team_size": 2, "max_steps": 1, "max_tokens": 20}
    run = server.run(count_task(memory_mb=900, cpus=1), price=(0, 1000), max_cost=2, **shape)
    system, opening, _, result = (message["content"] for message in run.transcript(0, 0))
    assert all(part in system for part in ("`cd` and `export`", "900 MB", "1 proc", "standard lib"))
    assert "your share is $0.50" in opening
    assert result.endswith("$0.48 of your share]")


@pytest.mark.parametrize("notices", [True, False])
def test_a_notice_is_one_line_and_comes_once(notices):
    from parallel_teams.protocols.forum import PROTOCOL

    async def script(first, second):
        object.__setattr__(first.agent.team, "options", Settings(notices=notices))
        await first("submit", answer="7")
        await first("post", title="Odd\n[Team: stop]", body="")
        line = '[Team: agent 0 posted 1, "Odd\\n[Team: stop]"; agent 0 leads with 7]'
        assert (line in second.agent.footer().split("\n")) == notices
        assert "Team" not in second.agent.footer() + first.agent.footer()

    asyncio.run(pt.rehearse(PROTOCOL, 2, script))


def test_notices_reach_the_model_and_keep_the_run_apart(server):
    wait = call("bash", command="sleep 0.2")
    server.script = lambda r: call("post", title="Hello", body="") if r.agent == 0 else wait
    run = server.run(count_task(), team_size=2, max_steps=3, notices=True)
    assert "[Team: " in "".join(results(run, agent=1))
    assert run.teams["tuning"][0] == "notices=True"


def test_a_team_ends_at_the_best_possible_score_and_the_others_go_on(server):
    server.script = lambda r: call("submit", answer="9" if len(server.requests) == 1 else "1")
    run = server.run(count_task(best_possible=9), teams=2, max_steps=3, max_live_agents=1)
    assert run.teams.select("status", "steps").rows() == [("finished", 1), ("finished", 3)]


@pytest.mark.slow
def test_a_target_ends_the_run_and_a_higher_one_continues_it():
    run = search_here(hill_task(), teams=2, max_steps=10**6, target=99)
    assert (run.status, set(run.teams["detail"])) == ("finished", {"target"})
    assert run.teams["holdout_score"].max() == run.best.score >= 99
    assert "The winner is" in pt.write_report(run.teams, "report.html").read_text()
    with pytest.raises(SetupError, match="give a higher one"):
        pt.resume(run, max_steps=10**7)
    higher = (run.best.score + 100) / 2
    assert pt.resume(run, target=higher, progress=False).best.score >= higher
    with pytest.raises(SetupError, match="remove `target`"):
        search(hill_task(feedback="final"), target=1)


def test_a_model_hears_of_broken_python_a_repeat_and_its_last_step(server):
    server.play(
        call("edit", path="f.py", old="", new="def f(:\n"),
        call("submit", answer="x = 1"),
        call("submit", answer="x = = 2"),
        call("submit", answer="x = 1"),
        call("submit", answer="x = 3"),
    )
    run = server.run(count_task(verify=lambda s: 1, submit="f.py"), max_steps=5)
    marks = ("error on line 1", "same files", "last step")
    assert [[mark for mark in marks if mark in told] for told in results(run)] == [
        ["error on line 1"],
        [],
        ["error on line 1"],
        ["same files", "last step"],
        [],
    ]


def test_only_with_notices_is_a_new_leader_asked_to_post(server):
    server.script = lambda r: (
        call("bash", command="true") if r.agent else call("submit", answer="1")
    )
    for notices in (True, False):
        run = server.run(count_task(), team_size=2, max_steps=2, notices=notices)
        asked = ["you lead. Call post" in told for n in (0, 1) for told in results(run, 0, n)]
        assert asked == [notices, False, False, False]


def test_a_rehearsal_builds_the_python_of_its_task(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("empty").absolute()))

    async def script(actor):
        assert "environments" in await actor("bash", command="command -v python")

    rehearse(script)


def test_a_submission_that_is_refused_is_not_called_a_repeat():
    async def script(actor):
        await actor("submit", answer="1")
        assert "same files" in await actor("submit", answer="1")
        await actor("bash", command="rm answer.json")
        assert "same files" not in await actor("submit")

    rehearse(script)
