"""A scripted chat server on loopback, and small tasks. No language model is involved."""

import asyncio
import json
import re
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cloudpickle
import psutil
import pytest

import parallel_teams as pt
from parallel_teams.launch.start import run_here
from parallel_teams.sandboxes._base import bubblewrap_starts

ROOT = Path(__file__).parent.parent
IMAGE = "localhost/parallel-teams-test"  # Debian with Python, from scripts/test-image
needs_bubblewrap = pytest.mark.skipif(not bubblewrap_starts(), reason="bubblewrap cannot start")


def call(name, /, **arguments):
    return name, json.dumps(arguments)


@dataclass
class Fault:
    """An error response. Status 0 drops the connection."""

    status: int
    message: str
    retry_after: float | None = None


class Request:
    def __init__(self, body, headers):
        self.body, self.headers, self.time = body, headers, time.monotonic()
        self.messages = body["messages"]
        self.text = json.dumps(self.messages)
        self.last = self.messages[-1]["content"]
        self.step = 1 + sum(message["role"] == "assistant" for message in self.messages)
        self.tools = [tool["function"]["name"] for tool in body.get("tools", [])]
        number = re.search(r"You are agent (\d+)", self.text)
        self.agent = int(number[1]) if number else None  # None for the check at launch


def completion(reply, usage):
    """`reply` is text, a call, a list of calls, a whole choice, or None for no choice at all."""
    if reply is None:
        return completion("", usage) | {"choices": []}
    if isinstance(reply, str):
        reply = {"message": {"content": reply}, "finish_reason": "stop"}
    elif not isinstance(reply, dict):
        calls = [
            {"id": f"c{i}", "index": i, "type": "function", "function": {"name": n, "arguments": a}}
            for i, (n, a) in enumerate(reply if isinstance(reply, list) else [reply])
        ]
        reply = {"message": {"content": None, "tool_calls": calls}, "finish_reason": "tool_calls"}
    choice = {**reply, "index": 0, "message": {"role": "assistant", **reply["message"]}}
    body = {"id": "x", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}
    return body | ({"usage": usage} if usage else {})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("/responses"):  # as on most servers that speak OpenAI's format
            return self.send_error(404)
        request = Request(body, self.headers)
        log, script = server.requests, server.script
        if request.agent is None:
            summary = "Your context is full" in request.last
            log, script = (
                (server.summaries, server.summary) if summary else (server.probes, server.probe)
            )
        if str(request.messages[0]["content"]).startswith("You review a patch"):
            log, script = server.reviews, server.review
        if str(request.messages[0]["content"]).startswith("You direct the search"):
            log, script = server.advice, server.advise
        log.append(request)
        reply = script(request)
        if isinstance(reply, Fault) and not reply.status:
            return None
        kind = "application/json"
        if isinstance(reply, Fault):
            self.send_response(reply.status)
            if reply.retry_after:
                self.send_header("Retry-After", str(reply.retry_after))
            text = json.dumps({"error": {"message": reply.message}})
        else:
            self.send_response(200)
            whole = completion(reply, server.bill(body))
            text = json.dumps(whole)
            if body.get("stream"):
                whole["choices"][0]["delta"] = whole["choices"][0].pop("message")
                chunk = json.dumps(whole | {"object": "chat.completion.chunk"})
                kind, text = "text/event-stream", f"data: {chunk}\n\ndata: [DONE]\n\n"
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        return self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.probes, self.summaries = [], [], []
        self.reviews, self.review = [], lambda request: "I have no opinion."
        self.advice = []
        self.advise = lambda request: call("assign", brief=f"Try idea {len(self.advice)}.")
        self.summary = lambda request: "Large numbers do well."
        self.script = lambda request: call("submit", answer="1")
        self.probe = lambda request: call("bash", command="true")
        self.usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
        self.output_tokens = []  # of each reply
        self.settings = {
            "model": "hosted_vllm/scripted",
            "api_base": f"http://127.0.0.1:{self.server_port}/v1",
        }

    def bill(self, body):
        """A reply's usage. As at a provider, its output is never more than was allowed."""
        if not self.usage:
            return self.usage
        wanted = self.usage["completion_tokens"]
        self.output_tokens.append(made := min(wanted, body.get("max_tokens") or wanted))
        total = self.usage["prompt_tokens"] + made
        return self.usage | {"completion_tokens": made, "total_tokens": total}

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):  # a killed run hangs up
            super().handle_error(*_)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def play(self, *replies):
        """Every agent gets these replies in turn."""
        self.script = lambda request: replies[request.step - 1]

    def run(self, task, **settings):
        """Run in this process, which pays for the imports only once."""
        return asyncio.run(run_here(task, **self.settings | settings))


def count_task(**settings):
    """The answer is a number, and so is its score."""

    def verify(submission):
        return float((submission.path / "answer.json").read_text())

    return pt.Task(**{"instruction": "Give a large number.", "verify": verify, **settings})


def hill_task(**settings):
    def verify(submission):
        answer = json.loads((submission.path / "answer.json").read_text())
        return 100 - abs(answer["x"] - 3) - abs(answer["y"] + 1)

    space = {"x": [0, 10], "y": [-5, 5]}
    return pt.Task(**{"instruction": "Climb.", "verify": verify, "space": space, **settings})


def search(task, **settings):
    return pt.run(task, harness="search", progress=False, **settings)


def search_here(task, **settings):
    """As `search`, without the cost of starting a runner."""
    return asyncio.run(pt.run_here(task, harness="search", **settings))


def results(run, team=0, agent=0):
    """What an agent was told after each call."""
    messages = run.transcript(team, agent)[2:]
    return [message["content"] for message in messages if message["role"] != "assistant"]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def processes_with(word):
    return [p for p in psutil.process_iter(["cmdline"]) if word in (p.info["cmdline"] or [])]


def signal_tree(pid, number):
    """Signal a process, and then those below it that have not ended meanwhile."""
    parent = psutil.Process(pid)
    below = parent.children(recursive=True)
    parent.send_signal(number)
    for process in below:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def unique_seconds():
    """An argument for `sleep` by which its process can be found."""
    return f"300.{time.time_ns()}"


# Workers then need not import this module, and with it the whole test suite's imports.
cloudpickle.register_pickle_by_value(__import__(__name__))
