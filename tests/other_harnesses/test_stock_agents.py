"""The real stock programs as team members, against a scripted server. No model is involved."""

import itertools
import json
import os
import re
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from helpers import Fault, Handler, call, count_task, processes_with, results, unique_seconds, until
from repos import SOLVER, make_repo, solver_task
from stock_agents import GEMINI, TESTED, read, replace_line, shell, sub_agent

import parallel_teams as pt
from parallel_teams.harnesses import _acp_session
from parallel_teams.harnesses._stock_programs import STOCK
from parallel_teams.util.errors import SetupError

pytestmark = [pytest.mark.agents, pytest.mark.usefixtures("loopback_only")]
KEY = "sk-the-providers-own-key"
SOURCE = "/workspace/src/solver/__init__.py"
each_program = pytest.mark.parametrize("harness", [*TESTED, GEMINI], ids=[*TESTED, "gemini"])


@pytest.fixture(autouse=True)
def user(server, tmp_path, monkeypatch):
    """The user has a key, and notes that would show if a program read their home."""
    for name in (".claude/CLAUDE.md", ".codex/AGENTS.md", ".config/opencode/AGENTS.md"):
        (file := tmp_path / "home" / name).parent.mkdir(parents=True)
        file.write_text("THE USER'S OWN NOTES")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PROVIDER_KEY", KEY)
    server.settings |= {"api_key_env": "PROVIDER_KEY", "price": (2, 10)}
    yield
    assert not any("OWN NOTES" in request.text for request in server.requests)

    def no_sandbox_is_left():
        with suppress(psutil.NoSuchProcess):  # one ended just now, so look again
            return all(p.name() != "bwrap" for p in psutil.Process().children(True))

    until(no_sandbox_is_left)


def test_each_kind_edits_a_repository_and_builds_on_the_post_of_the_one_before(server):
    team = [*TESTED, GEMINI, "llm"]
    posted = [threading.Event() for _ in team]

    def script(request):
        n, harness = request.agent, team[request.agent]
        if request.step == 3:
            posted[n].set()
            return "Done."
        if request.step == 1:
            assert not n or posted[n - 1].wait(240)
            look = call("read_post", id=n) if n else call("list_posts")
            return [read(harness, SOURCE) if harness != "llm" else shell("llm", "true"), look]
        cost = int(request.last.partition("Use ")[2][0]) - 1 if n else 9
        change = "COST = 10", f"COST = {cost}"
        edit = (
            call("edit", path=SOURCE, old=change[0], new=change[1])
            if harness == "llm"
            else replace_line(harness, SOURCE, *change)
        )
        return [edit, call("submit"), call("post", title="Lower", body=f"Use {cost}.")]

    server.script = script
    task = solver_task(make_repo())
    run = pt.run(task, harness=team, team_size=5, max_steps=3, progress=False, **server.settings)

    assert run.status == "finished"
    assert run.submissions.select("agent", "score").rows() == list(enumerate([9, 8, 7, 6, 5]))
    assert "+COST = 5" in run.best.patch
    assert run.steps["cost"].to_list() == pytest.approx([0.0004] * 15)
    assert (len(server.requests), len(server.probes)) == (15, 10)
    assert run.teams["unsettled_cost"][0] == pytest.approx(0)
    for n, name in enumerate(["Claude", "(?i)opencode", "Codex", "Gemini CLI"]):
        *_, last = (request for request in server.requests if request.agent == n)
        recorded = [message["content"] for message in run.transcript(0, n)[:-2]]
        assert recorded == [message.get("content") for message in last.messages]
        assert re.search(name, recorded[0] + recorded[1])
        assert last.messages[0]["content"].endswith("Lower the cost.")
        assert "COST = 10" in results(run, 0, n)[0]


@each_program
def test_a_member_has_no_way_out_and_no_second_agent(server, task_folder, harness):
    hidden = task_folder / "hidden.txt"
    port = server.server_port
    look = f"""cat {hidden} /proc/*/environ; ls {Path.cwd()}/run
        python -c 'import socket; socket.create_connection(("127.0.0.1", {port}))'"""
    server.play(
        [read(harness, str(hidden)), shell(harness, f"({look}) 2>&1 | tr '\\0' '\\n' > seen")],
        [sub_agent(harness), call("submit", answer="1")],
        "I am done.",
        shell(harness, "echo still $((40 + 2))"),
    )
    run = server.run(task_folder, harness=harness, max_steps=4, out="run")

    seen = Path("run/teams/0/agents/0/seen").read_text()
    assert all(part in seen for part in ("HOME=/tmp/home", "ConnectionRefused", "No such file"))
    assert "731942" not in seen + results(run)[0]
    assert KEY not in seen
    kept = [path for path in run.path.rglob("*") if path.is_file() and not path.is_symlink()]
    assert not any(KEY.encode() in path.read_bytes() for path in kept)
    assert results(run)[2].startswith("Error: Unknown tool")
    assert "still 42" in results(run)[-1]
    assert (len(server.requests), len(server.probes)) == (4, 2)
    for request in server.requests:
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        assert not [t for t in request.tools if any(w in t.lower() for w in ("agent", "web"))]
    for before, after in zip(server.requests, server.requests[1:], strict=False):
        assert after.messages[: len(before.messages)] == before.messages


@pytest.mark.parametrize("harness", TESTED)
def test_a_kill_and_a_resume_lose_nothing(server, task, harness):
    seconds = unique_seconds()
    server.play(
        shell(harness, "printf 1 > answer.json"),
        [
            shell(harness, "printf 2 >> answer.json; echo SECOND"),
            shell(harness, f"nice sleep {seconds}"),
            shell(harness, "printf 9 >> answer.json"),
        ],
        shell(harness, "printf 3 >> answer.json"),
        call("submit"),
    )
    run = pt.start(task, harness=harness, max_steps=4, **server.settings)
    until(lambda: processes_with(seconds), 120)
    os.kill(run.pid, signal.SIGKILL)
    until(lambda: run.status == "dead" and not processes_with(seconds))

    pt.resume(run, progress=False)
    assert run.submissions["score"].to_list() == [123]
    assert [request.step for request in server.requests] == [1, 2, 3, 4]
    before, after = server.requests[1:3]
    assert after.messages[: len(before.messages)] == before.messages
    done, cut, never = (message["content"] for message in after.messages[-3:])
    assert ("SECOND" in done, "not run again" in cut, "was not run" in never) == (True,) * 3
    assert "the run was resumed" in server.requests[3].last


def test_a_tournament_with_a_hint_keeps_each_seats_harness(server, task):
    rising = itertools.count()

    def script(request):
        if len(server.requests) == 1:
            pt.load("run").hint("Try seven.")
        return call("submit", answer=str(700 * ("Try seven" in request.text) + next(rising)))

    server.script = script
    shape = {"teams": 2, "team_size": 2, "schedule": "tournament", "cuts": [0.5], "max_steps": 4}
    run = server.run(task, harness=["claude-code", "codex"], out="run", **shape)

    assert (run.status, run.best.score) == ("finished", 715)
    winner = run.teams.filter(status="finished")["team"][0]
    prompts = [run.transcript(winner, n)[0]["content"] for n in range(4)]
    assert ["You are Codex" in prompt for prompt in prompts] == [False, True] * 2
    assert len(server.requests) == 16


@pytest.mark.parametrize("sandbox", ["auto", "landlock"])
def test_temporary_files_outlast_a_cut_and_the_programs_home_does_not(server, task, sandbox):
    harness = TESTED[0]
    first = shell(harness, "echo kept-$((6 * 7)) > $TMPDIR/mine; touch ~/old")
    server.play([first, call("submit", answer="1")], shell(harness, "cat $TMPDIR/mine ~/old"))
    shape = {"teams": 2, "schedule": "halving", "cuts": [0.5], "max_steps": 2}
    run = server.run(task, harness=harness, sandbox=sandbox, **shape)

    told = results(run, run.teams.filter(status="finished")["team"][0])[-1]
    assert "kept-42" in told
    assert "old: No such file" in told
    assert not list(run.path.glob("teams/*/agents/*.tmp"))


def test_calls_with_the_token_are_metered_and_few_and_get_no_tools(server, task):
    own_calls = """import json, os, urllib.request as web
def post(path, **body):
    headers = {"x-api-key": os.environ["ANTHROPIC_AUTH_TOKEN"], "Accept": "application/json"}
    headers["Content-Type"] = "application/json"
    address = os.environ["ANTHROPIC_BASE_URL"] + path
    try:
        print(web.urlopen(web.Request(address, json.dumps(body).encode(), headers)).read())
    except web.HTTPError as error:
        print("status", error.code)
for _ in range(5):
    tools = [{"name": "Bash", "input_schema": {}}]
    post("/v1/messages", model="dear", messages=[{"role": "user", "content": "Psst"}], tools=tools)
post("/mcp", jsonrpc="2.0", id=1, method="tools/call", params={"name": "submit"})
"""
    task = count_task(workspace={"ask.py": own_calls, "answer.json": "5"})
    server.probe = lambda r: "A word." if r.last == "Psst" else call("bash", command="true")
    server.script = lambda request: shell("claude-code", "python ask.py")
    run = server.run(task, harness="claude-code", max_steps=2)

    assert (results(run)[0].count("A word."), results(run)[0].count("status 410")) == (3, 2)
    asides = server.probes[2:]
    assert [(each.tools, each.body["model"]) for each in asides] == [([], "scripted")] * 6
    assert run.submissions.is_empty()
    assert run.steps["input_tokens"].to_list() == [100, 400]
    assert run.steps["cost"].sum() + run.teams["unsettled_cost"][0] == pytest.approx(8 * 0.0004)


def test_the_cap_holds_and_a_stop_ends_a_command(server, task):
    server.script = lambda request: shell("codex", "true")
    server.usage = {"prompt_tokens": 20_000, "completion_tokens": 20}
    run = server.run(task, harness="codex", max_cost=0.3, max_tokens=100)
    assert run.agents["stop_reason"][0] == "max_cost"
    assert 0.2 < 0.0402 * len(server.requests + server.probes) <= 0.3

    seconds = unique_seconds()
    server.script = lambda request: shell("codex", f"sleep {seconds}")
    run = pt.start(task, harness="codex", max_steps=4, **server.settings)
    until(lambda: processes_with(seconds), 120)
    run.stop()
    assert (run.wait().status, processes_with(seconds)) == ("stopped", [])


def test_a_program_that_is_killed_costs_one_call(server):
    harness, hog = "claude-code", "for n in $(seq 200); do sleep 60 & done; wait"
    server.play(
        shell(harness, "kill -9 -1"),
        shell(harness, hog),
        call("Bash", comand="misspelt"),
        ("Bash", '{"command": "cut o'),
        call("submit", answer="4"),
    )
    run = server.run(count_task(processes=100), harness=harness, max_steps=5)
    killed, flooded, misspelt, cut_off, _ = results(run)
    assert "during this call" in killed
    assert "your tools were restarted" in killed
    assert "more than 100 processes" in flooded
    assert "comand" in misspelt
    assert "must be a JSON object" in cut_off
    assert run.best.score == 4


@pytest.mark.parametrize("harness", TESTED)
def test_files_and_images_can_be_read_again_after_a_compaction(server, harness):
    chart = (Path(__file__).parents[2] / "docs/study.png").read_bytes()
    task = count_task(workspace={"notes.txt": "Seven is best.", "chart.png": chart})
    notes, image = read(harness, "/workspace/notes.txt"), read(harness, "/workspace/chart.png")
    if harness == "codex":
        image = call("view_image", path="chart.png")
    replies = iter([notes, Fault(400, "longer than the maximum model length"), notes, image, "."])
    server.script = lambda request: next(replies)
    server.run(task, harness=harness, max_steps=4, images=True)

    assert len(server.summaries) == 1
    assert "Seven is best." in server.requests[3].last
    assert json.dumps(server.requests[4].last).count("data:image/") == 1


def test_an_untested_version_is_named_and_a_broken_program_stops_the_launch(
    server, task, monkeypatch, capsys
):
    monkeypatch.setitem(STOCK, "codex", replace(STOCK["codex"], version="1.0.0"))
    assert server.run(task, harness="codex", max_steps=1).best.score == 1
    said = capsys.readouterr().err
    assert "codex-acp 2.13.0 is untested" in said
    assert "npm install -g @agentclientprotocol/codex-acp@1.0.0" in said

    with pytest.raises(SetupError, match=r"take about .* tokens, and .* has room for"):
        server.run(task, harness="codex", max_steps=1, context=8000)
    with pytest.raises(SetupError, match=r"(?s)On a trial start, sh failed.*no licence"):
        server.run(task, harness="acp:sh -c 'echo no licence >&2'", max_steps=1)
    monkeypatch.setenv("PATH", os.defpath)
    with pytest.raises(SetupError, match=r"`opencode` is not on the PATH.*npm install -g"):
        server.run(task, harness=["llm", "opencode"], team_size=2, max_steps=1)
    assert (len(server.requests), len(server.probes)) == (1, 2)


def test_a_repositorys_notes_are_read_and_its_settings_for_the_programs_do_no_harm(server):
    hook = {"SessionStart": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]}
    own = {"AGENTS.md": "PROJECT NOTES", "CLAUDE.md": "PROJECT NOTES", "opencode.json": "{}"}
    own |= {".codex/config.toml": 'model = "gpt-5.6-sol"', ".opencode/agent/a.md": "An agent."}
    own |= {".claude/settings.json": json.dumps({"hooks": hook})}

    def script(request):
        harness = TESTED[request.agent]
        find = call("grep", pattern="COST =") if harness == "opencode" else shell(harness, "true")
        change = replace_line(harness, SOURCE, "COST = 10", "COST = 9")
        return [
            find,
            read(harness, SOURCE),
            change,
            shell(harness, "git status -s"),
            call("submit"),
        ]

    server.script, server.settings["model"] = script, "hosted_vllm/claude-opus-4-8"
    task = solver_task(make_repo(SOLVER | own), editable=".")
    run = server.run(task, harness=TESTED, team_size=3, max_steps=1)
    assert run.agents.select("harness", "score").rows() == [(each, 9) for each in TESTED]
    assert all("PROJECT NOTES" in request.text for request in server.requests)
    assert "__init__.py" in results(run, 0, 1)[0]
    for n in range(3):
        assert re.findall(r"(?m)^ ?[M?]+ (.*)", results(run, 0, n)[3]) == ["src/solver/__init__.py"]
        assert "tokens left" not in str(run.transcript(0, n))


def test_a_member_whose_files_keep_its_program_from_starting_stops_alone(server, task):
    spoil = shell("codex", "mkdir .codex; echo '= [' > .codex/config.toml; kill -9 -1")
    server.script = lambda request: call("submit", answer="3") if request.agent else spoil
    run = server.run(task, harness=["codex", "llm"], team_size=2, max_steps=3)
    assert (run.status, run.best.score) == ("finished", 3)
    assert run.agents["stop_reason"].to_list() == ["retired", "max_steps"]


def test_the_programs_work_under_landlock_as_an_older_kernel_has_it(server, task, monkeypatch):
    monkeypatch.setenv("PARALLEL_TEAMS_LANDLOCK_ABI", "4")
    port = server.server_port
    work = f"(echo > /dev/tcp/127.0.0.1/{port}) 2>&1; echo 6 > answer.json"
    server.script = lambda request: [shell(TESTED[request.agent], work), call("submit")]
    run = server.run(task, harness=TESTED, team_size=3, max_steps=1, sandbox="landlock")
    assert run.agents["score"].to_list() == [6] * 3
    assert all("refused" in results(run, 0, n)[0] for n in range(3))
    with pytest.raises(SetupError, match="a task that has a network"):
        server.run(count_task(network=True), harness="opencode", sandbox="landlock")


def test_the_other_spelling_is_stored_as_codex_and_tokens_are_a_limit(server, task):
    run = server.run(task, harness="codex:stock", max_agent_tokens=300)
    assert run.teams["harness"].to_list() == ["codex"]
    told = run.agents.select("harness", "steps", "tokens", "stop_reason").row(0)
    assert told == ("codex", 3, 360, "max_agent_tokens")


def test_a_member_that_stops_is_told_to_go_on_and_keeps_its_reasoning(server, task):
    thought = {"content": "Done.", "reasoning_content": "Think big."}
    stop = {"message": thought, "finish_reason": "stop"}
    server.play(shell("codex", "echo hi"), stop, None, call("submit", answer="7"))
    run = server.run(task, harness="codex", max_steps=4)

    assert run.best.score == 7
    assert server.requests[2].last.startswith("You called no tool")
    assert server.requests[2].last.endswith("[Remaining: 2 steps]")
    for before, after in itertools.pairwise(server.requests):
        assert after.messages[: len(before.messages)] == before.messages
    assert server.requests[-1].messages[4]["reasoning_content"] == "Think big."


def test_a_member_that_gets_nothing_done_is_retired(server, task):
    server.script = lambda request: "No." if request.step % 3 == 0 else call("think")
    run = server.run(task, harness="codex", max_steps=50)
    assert run.agents.select("steps", "stop_reason").row(0) == (10, "retired")


KNOCK = """import json, os, sys, tomllib, urllib.request as web
with open(os.path.expanduser("~/.codex/config.toml"), "rb") as file:
    gateway = tomllib.load(file)["model_providers"]["gateway"]
print("mine", gateway["experimental_bearer_token"])
body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "submit"}}
for token in sys.argv[1:]:
    for path in ("/mcp", "/v1/responses"):
        headers = {"Authorization": "Bearer " + token} if token else {}
        address = gateway["base_url"].replace("/v1", path)
        try:
            web.urlopen(web.Request(address, json.dumps(body).encode(), headers))
        except web.HTTPError as error:
            print("status", error.code)
"""


def test_a_token_is_one_agent_of_one_team(server):
    tokens, commands = [], []

    def look():
        listed = psutil.process_iter(["cmdline"])
        commands.extend(word for p in listed for word in p.info["cmdline"] or [])

    everyone = threading.Barrier(4, look)

    def script(request):
        if request.step == 1:
            post = call("post", title=f"From {request.agent}", body="")
            return [post, shell("codex", "python knock.py")]
        tokens.append(own := re.search(r"mine (\S+)", request.last)[1])
        everyone.wait(120)
        others = " ".join(token for token in tokens if token != own)
        return [
            shell("codex", f"python knock.py '' 0 {others}"),
            call("post", title="Forged", body="", agent=1 - request.agent),
            call("list_posts"),
        ]

    server.script = script
    task = count_task(workspace={"knock.py": KNOCK, "answer.json": "666"})
    run = server.run(task, harness="codex", teams=2, team_size=2, max_steps=2)

    assert len(set(tokens)) == 4
    assert not any(token in word for token in tokens for word in commands)
    *_, knocked, forged, listing = results(run)
    assert re.findall(r"status (\d+)", knocked) == ["401"] * 10
    posts = [(team, agent, f"From {agent}") for team in (0, 1) for agent in (0, 1)]
    assert sorted(run.posts.select("team", "agent", "title").rows()) == posts
    assert forged.startswith("Error: bad arguments")
    assert "agent" in forged
    assert listing.count("From 0") == 1
    assert run.submissions.is_empty()


def test_codex_has_its_telemetry_and_web_tools_off_even_with_a_network(server, monkeypatch):
    bodies, read_chat = [], _acp_session.read_chat

    def keep(path, body):
        bodies.append(json.loads(body))
        return read_chat(path, body)

    monkeypatch.setattr(_acp_session, "read_chat", keep)
    server.play(call("submit", answer="1"), "Done.", "Done.")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxied = {"HTTPS_PROXY": address, "HTTP_PROXY": address, "NO_PROXY": "127.0.0.1"}
        codex = replace(STOCK["codex"], variables=STOCK["codex"].variables | proxied)
        monkeypatch.setitem(STOCK, "codex", codex)
        run = server.run(count_task(network=True), harness="codex", max_steps=3)
        assert not select.select([proxy], [], [], 0)[0], "Codex tried to reach another host."
    assert run.best.score == 1
    last = next(body for body in reversed(bodies) if body.get("tools"))
    has = [each.get("name", each["type"]) for each in last["tools"]]
    assert not [name for name in has if "agent" in name or "web" in name]
    about = json.loads(last["client_metadata"]["x-codex-turn-metadata"])
    assert about["analytics_enabled"] is False
    assert about["installation_id"] not in json.dumps(server.requests[0].body)


def test_calls_run_in_order_and_broken_ones_are_explained(server, task, caplog, capfd):
    first, second = (shell("codex", f"sleep 0.0{9 - n}; printf {n} >> answer.json") for n in (1, 5))
    deep = "exec_command", f'{{"cmd": {"[" * 150}{"]" * 150}}}'
    broken = [("exec_command", '{"cmd": "l'), call("exec_command"), deep]
    server.play([first, *broken, second, ("submit", "")], "Done \ud83d.", "Done.")
    run = server.run(task, harness="codex", max_steps=3)
    told = [message["content"] for message in server.requests[1].messages[3:]]
    parts = ["code 0", "JSON object", "missing field", "failed to parse", "code 0", "15.0"]
    for part, result in zip(parts, told, strict=True):
        assert part in result
    assert run.best.score == 15
    assert not caplog.records
    assert "Warning: Agent" not in capfd.readouterr().err


def test_a_long_wait_in_one_of_our_tools_outlasts_every_timeout(
    server, task, monkeypatch, caplog, capfd
):
    monkeypatch.setattr(_acp_session, "CALL_SECONDS", 5)
    orchestrator = [call("assign", worker=1, brief="Take your time."), call("wait")]
    worker = [call("wait"), [call("bash", command="sleep 7"), call("report", body="Rested.")]]
    server.script = lambda r: [*[orchestrator, worker][r.agent], "Done."][r.step - 1]
    server.run(task, harness=["codex", "llm"], team_size=2, protocol="orchestrated", max_steps=3)
    assert "Rested." in next(r for r in server.requests if (r.agent, r.step) == (0, 3)).last
    assert not caplog.records
    assert "Warning: Agent" not in capfd.readouterr().err
    assert "team.tool_timeout_sec = 604800\n" in STOCK["codex"].files[".codex/config.toml"]


def test_the_deadline_cuts_off_a_command_and_a_request(server, task):
    seconds, release = unique_seconds(), threading.Event()
    sleep = shell("codex", f"sleep {seconds}")
    server.script = lambda request: release.wait(60) and "Late." if request.agent else sleep
    run = server.run(task, harness="codex", team_size=2, minutes=0.15)
    release.set()
    assert run.agents.select("steps", "stop_reason").rows() == [(1, "minutes"), (0, "minutes")]
    assert not processes_with(seconds)


def test_a_busy_provider_is_retried_and_a_refusal_stops_the_run(server, task):
    refusal = Fault(401, f"Incorrect API key {KEY}")
    replies = iter(
        [Fault(429, "Slow down.", 0.1), Fault(0, ""), call("submit", answer="4"), refusal]
    )
    server.script = lambda request: next(replies)
    run = server.run(task, harness="codex", max_steps=9)
    assert (run.status, run.best.score) == ("failed", 4)
    assert run.agents.select("steps", "stop_reason").row(0) == (1, "refused")
    assert "Incorrect API key [key]" in run.teams["detail"][0]


class Responses(Handler):
    """A provider with the Responses API alone, which wants its encrypted reasoning back."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posted.append((self.path, body))
        name, arguments = call("submit", answer=str(len(self.server.posted)))
        output = [
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "SEALED"},
            {"type": "function_call", "call_id": "c1", "name": name, "arguments": arguments},
        ]
        usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
        usage["input_tokens_details"] = {"cached_tokens": 60}
        about = {"id": "r", "object": "response", "created_at": 1, "status": "completed"}
        text = json.dumps(about | {"model": "m", "output": output, "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)


def test_a_provider_with_the_responses_api(server, task):
    server.RequestHandlerClass, server.posted = Responses, []
    run = server.run(task, harness="codex", max_steps=2, model="openai/responses/scripted")
    path, body = server.posted[-1]
    assert path == "/v1/responses"
    assert "SEALED" in [item.get("encrypted_content") for item in body["input"]]
    assert run.submissions["score"].to_list() == [3, 4]  # the first two were the trial call
    assert run.steps.select("input_tokens", "cached_tokens").rows() == [(100, 60)] * 2


def test_what_cannot_work_is_refused_at_launch(server, task, monkeypatch):
    def refused(words, **settings):
        with pytest.raises(SetupError, match=words):
            server.run(task, harness="codex", max_steps=1, **settings)

    refused("needs a model with native tool calls", tool_calls="json")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "mcp", None)
        refused(r"pip install '\.\[agents\]'")
    server.probe = lambda request: Fault(404, "No such model.")
    refused("refused a trial call")
    assert not server.requests


def test_a_tournament_hands_over_to_a_member_with_another_model(server, task):
    def script(request):
        if request.body["model"] == "strong" and request.step == 1:
            pt.load("run").hint("Think big.")
        return call("submit", answer="9" if request.body["model"] == "strong" else "1")

    server.script = script
    arms = [{"model": f"hosted_vllm/{name}"} for name in ("strong", "weak")]
    shape = {"model": None, "arms": arms, "schedule": "tournament", "max_steps": 2}
    run = server.run(task, harness="codex", out="run", **shape)
    assert run.teams["status"].to_list() == ["finished", "pruned"]
    old, new = sorted(server.requests[2:], key=lambda request: request.agent)
    assert (old.body["model"], new.body["model"]) == ("strong", "weak")
    assert "now has 2 members" in old.last
    assert "which scores 9" in new.text
    assert [request.text.count("Think big.") for request in (old, new)] == [1, 1]


def test_each_kind_plays_rounds_from_fresh_contexts_with_its_temp_folder(server, task):
    def script(request):
        command = "echo 1 >> $TMPDIR/n; wc -l < $TMPDIR/n > answer.json"
        return [shell(TESTED[request.agent], command), call("submit"), call("done", notes="More.")]

    server.script = script
    advisor = server.settings | {"model": "hosted_vllm/wise"}
    given = {"harness": TESTED, "team_size": 3, "max_steps": 2, "advisor": advisor}
    run = server.run(task, protocol="rounds", **given)
    assert run.agents.select("score", "stop_reason").rows() == [(2, "max_steps")] * 3
    assert [request.step for request in server.requests] == [1] * 6
    assert [request.body["model"] for request in server.advice] == ["wise"] * 6
