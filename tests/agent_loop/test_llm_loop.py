"""The agent loop against a scripted server: replies, faults, limits and cost."""

import asyncio
import json
import threading
import time
from email.utils import formatdate
from functools import partial
from itertools import cycle, pairwise
from pathlib import Path

import pytest
import tenacity
from helpers import Fault, call, count_task, hill_task, processes_with, results, unique_seconds

from parallel_teams.models.tool_formats import NativeCalls
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.frames import run_seconds


@pytest.mark.usefixtures("both_routes")
def test_bad_replies_get_errors_to_act_on_and_never_go_back_broken(server, task):
    cut = {
        "id": "a",
        "type": "function",
        "function": {"name": "submit", "arguments": '{"answer": [10'},
    }
    server.play(
        {"message": {"content": "Here:", "tool_calls": [cut]}, "finish_reason": "length"},
        [call("forum_read", id=1), call("bash"), call("bash", command="ls", timeout="soon")],
        [("bash", '["ls"]'), ("bash", '{"command": "echo \\ud83d"}')],
        "That is perfect, I am done! \ud83d",
        {"message": {"content": None}, "finish_reason": "stop"},
        call("submit", answer=3),
    )
    run = server.run(task, max_steps=6)
    expected = [
        "Invalid JSON",
        "Unknown tool 'forum_read'. Choose from: bash, done, edit, submit, view",
        "command: Field required",
        "timeout: Input should be a valid number",
        "should be an object",
        "Invalid JSON",
        "Go on",
        "Go on",
        '"score": 3.0',
    ]
    for result, part in zip(results(run), expected, strict=True):
        assert part in result
    assert "cut off" in results(run)[0]
    for message in server.requests[-1].messages:
        for sent in message.get("tool_calls") or ():
            assert isinstance(json.loads(sent["function"]["arguments"]), dict)
    assert run.agents.select("steps", "tokens", "stop_reason").row(0) == (6, 720, "max_steps")


@pytest.mark.usefixtures("both_routes")
def test_each_request_begins_with_the_last_and_keeps_reasoning(server, task):
    thought = {
        "message": {"content": "Hm.", "reasoning_content": "Think big."},
        "finish_reason": "stop",
    }
    server.play(call("bash", command="echo hi"), thought, "Done.")
    server.run(task, max_steps=3, minutes=5)
    for before, after in pairwise(server.requests):
        assert after.messages[: len(before.messages)] == before.messages
    assert server.requests[-1].last.endswith("minutes, 1 steps]")
    assert server.requests[-1].messages[-2]["reasoning_content"] == "Think big."


@pytest.mark.usefixtures("both_routes")
def test_json_replies_for_a_model_without_tools(server):
    answer = {"tool": "submit", "args": {"answer": {"x": 3, "y": 0}}}
    server.play(f"```json\n{json.dumps(answer)}\n```", '{"tool": "bash", "args": {"comm')
    run = server.run(hill_task(), tool_calls="json", max_steps=2)
    body = server.requests[0].body
    assert "tools" not in body
    submit = body["response_format"]["json_schema"]["schema"]["anyOf"][0]
    shape = submit["properties"]["args"]["properties"]["answer"]["properties"]
    assert shape["y"] == {"type": "number", "minimum": -5, "maximum": 5}
    assert run.best.score == 99
    assert "Go on" in results(run)[1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_profile_reaches_the_server_and_its_key_reaches_no_file(
    server, task, monkeypatch, stream
):
    monkeypatch.setenv("LAB_KEY", "sk-lab-4417290")
    Path("settings.ini").write_text(
        "[model.lab]\nmodel = openai/mine\napi_key_env = LAB_KEY\ntemperature = 0.3\ntop_p = 0.9\n"
        f'max_tokens = 77\nextra = {{"top_k": 20}}\nprice = 1, 10\nstream = {stream}'
    )
    run = server.run(task, model="lab", max_steps=1, temperature=0.5)
    (request,) = server.requests
    sent = {"model": "mine", "temperature": 0.5, "top_p": 0.9, "max_tokens": 77, "top_k": 20}
    assert sent.items() <= request.body.items()
    assert request.body.get("stream", False) is stream
    assert request.headers["Authorization"] == "Bearer sk-lab-4417290"
    assert run.teams.select("model", "score", "cost").row(0) == (
        "openai/mine",
        1,
        pytest.approx(3e-4),
    )
    assert not any(b"sk-lab" in file.read_bytes() for file in run.path.rglob("*") if file.is_file())


@pytest.mark.usefixtures("both_routes")
def test_agents_run_concurrently_up_to_the_profiles_limit(server, task):
    meeting, inside, most = threading.Barrier(3), [], []

    def script(request):
        inside.append(1)
        meeting.wait(30)
        time.sleep(0.2)
        most.append(len(inside))
        inside.pop()
        return "Hello."

    server.script = script
    run = server.run(task, teams=2, team_size=3, concurrency=3, max_steps=1)
    assert max(most) == 3
    assert run.teams["wait_seconds"].max() > 0


@pytest.mark.usefixtures("both_routes")
def test_the_token_limit_is_for_each_agent(server, task):
    run = server.run(task, team_size=2, max_agent_tokens=300)
    assert run.agents.select("tokens", "stop_reason").rows() == [(360, "max_agent_tokens")] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("both_routes")
def test_the_deadline_cuts_off_commands_and_calls_but_not_a_verdict(server):
    seconds, release = unique_seconds(), threading.Event()

    def script(request):
        if request.agent == 2:
            release.wait(60)
        return (
            call("submit", answer="4")
            if request.agent
            else call("bash", command=f"sleep {seconds}")
        )

    def verify(submission):
        number = int((submission.path / "answer.json").read_text() or 0)
        time.sleep(0 if submission.holdout else number)
        return number

    server.script = script
    run = server.run(count_task(verify=verify), team_size=3, minutes=0.05)
    release.set()
    assert run.agents.select("steps", "score", "stop_reason").rows() == [
        (1, None, "minutes"),
        (1, 4, "minutes"),
        (0, None, "minutes"),
    ]
    assert (run.status, run.teams["status"][0]) == ("finished", "finished")
    assert not processes_with(seconds)


@pytest.mark.usefixtures("both_routes")
def test_max_cost_holds_with_many_calls_in_flight(server, task):
    server.usage = {"prompt_tokens": 100, "completion_tokens": 100, "total_tokens": 200}
    limits = {"price": (0, 1000), "max_tokens": 100, "max_cost": 2.55, "max_steps": 100}
    run = server.run(task, teams=3, team_size=10, max_live_agents=20, **limits)
    assert len(server.requests) + len(server.probes) == 25
    assert run.teams["cost"].sum() == pytest.approx(2.3)  # the trial has two turns
    assert run.teams["status"].to_list() == ["stopped", "stopped", "queued"]
    assert run.teams["holdout_score"].to_list() == [1, 1, None]
    assert set(run.agents["stop_reason"]) == {"max_cost", None}
    with pytest.warns(UserWarning, match="stopped at max_cost"):
        assert run.wait(progress=False).status == "stopped"


@pytest.mark.usefixtures("both_routes")
def test_an_unknown_cost_is_null(server, task):
    run = server.run(task, max_steps=2)
    for frame in (run.steps, run.agents, run.teams):
        assert frame["cost"].is_null().all()
    server.usage = None
    run = server.run(task, max_steps=1, price=(1, 1))
    assert run.teams.select("tokens", "cost").row(0) == (None, None)


def test_a_listed_model_is_priced_by_litellm_with_its_cache_discount(server, task):
    server.usage["prompt_tokens_details"] = {"cached_tokens": 80}
    run = server.run(task, model="openai/gpt-4o", max_steps=1)
    assert run.steps["cached_tokens"][0] == 80
    assert run.steps["cost"][0] == pytest.approx((20 * 2.5 + 80 * 1.25 + 20 * 10) / 1e6)


@pytest.mark.usefixtures("both_routes")
def test_a_server_priced_by_the_hour_is_shared_by_tokens_and_capped(server, task):
    run = server.run(
        task, arms=[{"team_size": 1}, {"team_size": 3}], max_steps=2, price_per_hour=3600
    )
    whole = run_seconds(RunFolder(run.path))
    assert run.teams["cost"].to_list() == pytest.approx([whole / 4, whole * 3 / 4])
    assert run.steps["cost"].sum() == pytest.approx(run.agents["cost"].sum())
    run = server.run(task, price_per_hour=3600, max_cost=0.5)
    assert (run.status, run.agents["stop_reason"][0]) == ("stopped", "max_cost")


@pytest.mark.slow
@pytest.mark.usefixtures("both_routes")
def test_passing_faults_are_retried_as_the_server_asks(server, task):
    replies = iter([Fault(429, "slow down", retry_after=2), Fault(503, "restarting"), "Hello."])
    server.script = lambda request: next(replies)
    run = server.run(task, max_steps=1)
    first, second, _ = server.requests
    assert second.time - first.time >= 2
    assert run.steps["wait_seconds"].item() >= 2
    assert run.status == "finished"


@pytest.mark.usefixtures("both_routes")
def test_an_agent_that_only_fails_is_retired_and_billed(server, task):
    cut = {"message": {"content": None}, "finish_reason": "length"}
    replies = [None, "", cut, *[("bash", "{")] * 7]
    server.script = lambda r: call("submit", answer="1") if r.agent else replies[r.step - 1]
    run = server.run(task, team_size=2, max_steps=30, price=(1e4, 0))
    expected = [(10, 10, "retired"), (30, 30, "max_steps")]
    assert run.agents.select("steps", "cost", "stop_reason").rows() == expected
    assert len(server.requests) == 40
    with pytest.warns(UserWarning, match="1 agents were retired"):
        assert run.wait(progress=False).status == "finished"


@pytest.mark.usefixtures("both_routes")
@pytest.mark.slow
def test_retry_after_holds_back_every_agent_and_may_be_a_date(server, task):
    def script(request):
        if request is server.requests[0]:
            return Fault(429, "slow down", retry_after=formatdate(time.time() + 3, usegmt=True))
        return call("submit", answer="1")

    server.script = script
    server.run(task, team_size=3, concurrency=1, max_steps=1)
    assert server.requests[1].time - server.requests[0].time > 1.9


@pytest.mark.usefixtures("both_routes")
def test_a_ten_minute_outage_kills_no_agent(server, task, monkeypatch):
    real_sleep, skipped = asyncio.sleep, []

    async def sleep(seconds):
        skipped.append(seconds)
        await real_sleep(0)

    # Only the backoff is skipped, and every clock is told that it passed.
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(skipped))
    monkeypatch.setattr(tenacity, "AsyncRetrying", partial(tenacity.AsyncRetrying, sleep=sleep))
    faults = cycle(
        [Fault(503, "down"), Fault(0, "dropped"), Fault(429, "busy"), Fault(408, "late")]
    )
    server.script = lambda request: (
        next(faults) if sum(skipped) < 600 else call("submit", answer="1")
    )
    run = server.run(task, max_steps=2)
    assert (run.status, len(run.steps)) == ("finished", 2)
    assert run.teams["wait_seconds"][0] >= 600


@pytest.mark.usefixtures("both_routes")
def test_a_slow_call_times_out_and_keeps_its_reservation(server, task):
    def script(request):
        time.sleep(2 * (request is server.requests[0]))
        return call("submit", answer="1")

    server.script = script
    run = server.run(task, max_steps=1, timeout=1, price=(0, 1000), max_tokens=100)
    assert run.teams.select("cost", "unsettled_cost").row(0) == pytest.approx((0.02, 0.1))


@pytest.mark.usefixtures("both_routes")
@pytest.mark.slow
def test_time_in_the_queue_does_not_use_up_the_retries(server, task, monkeypatch):
    monkeypatch.setattr("parallel_teams.models.client.PATIENCE_SECONDS", 1)

    def script(request):
        time.sleep(1.5 * (len(server.requests) == 1))
        return Fault(503, "busy") if len(server.requests) == 2 else "Hm."

    server.script = script
    assert server.run(task, team_size=2, concurrency=1, max_steps=1).status == "finished"


@pytest.mark.usefixtures("both_routes")
def test_one_reply_without_usage_hides_no_spending(server, task):
    def script(request):
        server.usage = None if request.step == 3 else server.usage
        return call("view", path="none")

    server.script = script
    teams = server.run(task, max_steps=3, price=(0, 1000), max_tokens=100).teams
    assert teams.select("cost", "unsettled_cost").row(0) == (None, pytest.approx(0.14))


@pytest.mark.parametrize(("name", "kept"), [("str-replace", "str-replace"), ("a b", "unknown")])
def test_the_history_keeps_a_tools_name_if_providers_accept_it(name, kept):
    message = {"tool_calls": [{"id": "1", "function": {"name": name, "arguments": "{}"}}]}
    assert NativeCalls([]).read(message)[0]["tool_calls"][0]["function"]["name"] == kept
