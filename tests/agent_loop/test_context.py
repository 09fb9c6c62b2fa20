"""Compaction and cache markers against scripted servers."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import pytest
from helpers import Fault, call

from parallel_teams.harnesses._context import History
from parallel_teams.store.database import Store


@pytest.mark.usefixtures("both_routes")
@pytest.mark.parametrize(
    "fault",
    [
        Fault(400, "request (6021 tokens) exceeds the available context size (4096 tokens)"),
        Fault(400, "The prompt is longer than the maximum model length of 4096"),
        Fault(400, "max_tokens must be at least 1, got -12"),
        Fault(500, "Context size has been exceeded."),
        Fault(400, "input length and `max_tokens` exceed context limit"),
    ],
)
def test_an_overflow_keeps_the_task_the_best_the_tries_and_the_forum(server, task, fault):
    def script(request):
        if request.step > 3:
            return fault
        return [call("submit", answer="8"), call("post", title="t", body="b")]

    server.script = script
    run = server.run(task, team_size=2, max_steps=4, price=(1e4, 0))
    assert (run.status, len(run.steps)) == ("finished", 8)
    last = server.requests[-1].text
    for part in ("Give a large number", "best score is 8", "Large numbers do well", "> submit"):
        assert part in last
    assert "posts. The ids of your unread ones: " in last
    assert run.teams.select("cost", "unsettled_cost").row(0) == (8 + len(server.summaries), 0)


@pytest.mark.usefixtures("both_routes")
@pytest.mark.parametrize("declared", [4096, None])
@pytest.mark.parametrize(
    "summary",
    ["Notes. " * 5000, "", Fault(500, "Context size exceeded")],
    ids=["long", "empty", "refused"],
)
def test_huge_outputs_never_wedge_an_agent(server, task, declared, summary):
    def script(request):
        server.usage = {"prompt_tokens": len(request.text) // 3, "completion_tokens": 9}
        if len(request.text) // 3 + 500 > 4096:
            return Fault(400, "longer than the maximum model length")
        return call("bash", command="seq 100000") if request.agent == 0 else summary

    server.script = server.summary = script
    run = server.run(task, max_steps=12, context=declared, max_tokens=500)
    assert (run.status, len(run.steps)) == ("finished", 12)
    if declared:
        assert max(len(r.text) // 3 for r in server.requests + server.summaries) + 500 <= 4096
        breaks = [
            b for a, b in pairwise(server.requests) if b.messages[: len(a.messages)] != a.messages
        ]
        assert 0 < len(breaks) <= len(server.summaries)
    assert all("seq 100000" in request.text for request in server.requests[1:])
    with closing(Store(run.path / "teams/0/team.db")) as store:
        rebuilt = History.recorded(store, 0, 0).messages[:-2]
    assert [m["content"] for m in rebuilt] == [
        m.get("content") for m in server.requests[-1].messages
    ]


@pytest.mark.usefixtures("both_routes")
def test_a_task_that_can_never_fit_stops_the_run_with_the_cure(server, task):
    server.script = lambda request: Fault(400, "longer than the maximum model length")
    with pytest.warns(UserWarning, match="Set context to the model's window"):
        assert server.run(task, max_steps=5).wait(progress=False).status == "failed"
    assert len(server.requests) == 1


def test_claude_gets_cache_markers_and_its_signed_thinking_back(task, server, monkeypatch):
    bodies = []
    thinking = {"type": "thinking", "thinking": "Go big.", "signature": "signed"}
    usage = {"input_tokens": 10, "output_tokens": 5, "cache_read_input_tokens": 900}

    class Anthropic(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            use = {"type": "tool_use", "id": f"t{len(bodies)}", "name": "submit"}
            content = [thinking, use | {"input": {"answer": "3"}}]
            reply = {"id": "m", "type": "message", "role": "assistant", "model": "claude"}
            reply |= {"content": content, "stop_reason": "tool_use", "usage": usage}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-a-real-key")
    with HTTPServer(("127.0.0.1", 0), Anthropic) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{mock.server_port}"
        run = server.run(task, model="anthropic/claude-sonnet-4-5", api_base=address, max_steps=3)
        mock.shutdown()
    last = bodies[-1]
    assert "cache_control" in last["system"][-1]
    assert "cache_control" in json.dumps(last["messages"][-1])
    assert json.dumps(last).count("cache_control") == 2
    assert last["messages"][-2]["content"][0] == thinking
    assert run.steps.select("input_tokens", "cached_tokens").row(-1) == (910, 900)


def test_a_note_is_true_when_it_arrives(server, task):
    replies = [
        call("submit", answer="3", note="three"),
        call("bash", command="echo second"),
        call("submit", answer="9", note="nine"),
        call("bash", command="echo 10 > answer.json"),
        Fault(400, "The prompt is longer than the maximum model length of 4096"),
        call("submit"),
    ]
    server.script = lambda request: replies[len(server.requests) - 1]
    server.run(task, max_steps=5)
    assert "echo 10" in server.summaries[0].last.partition("which you will keep")[2]
    _, opening, *kept = server.requests[-1].messages
    for part in ("best score is 9", 'gain, 9 (+200%). "nine"', "you have changed answer.json"):
        assert part in opening["content"]
    assert "Remaining" not in opening["content"]
    assert "echo 10" in json.dumps(kept)
