"""Downloading GGUF files, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

FILES = {
    "m-Q8_0.gguf": b"eight",
    "m-Q4_K_M-00001-of-00002.gguf": b"one",
    "m-Q4_K_M-00002-of-00002.gguf": b"two",
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0]
        tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in FILES]
        self.body = (
            json.dumps(tree).encode() if "/tree/" in path else FILES.get(Path(path).name, b"")
        )
        self.send_response(200 if "/lab/m-GGUF/" in path else 404)
        self.send_header("Content-Length", str(len(self.body)))
        self.send_header("ETag", hashlib.sha1(self.body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def find(hub, name):
    code = f"from parallel_teams.models.local import *; print(find_weights({name!r}))"
    where = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(Path("hf").absolute()),
    }
    variables = {**os.environ, **where, "HF_HUB_DISABLE_TELEMETRY": "1"}
    return subprocess.run(
        [sys.executable, "-c", code], env=variables, capture_output=True, text=True
    )


def test_all_parts_come_with_progress_and_are_then_cached(hub):
    first = find(hub, "lab/m-GGUF")
    path = Path(first.stdout.strip())
    assert path.read_bytes() == b"one", first.stderr
    assert sorted(file.read_bytes() for file in path.parent.iterdir()) == [b"one", b"two"]
    assert "100%" in first.stderr
    second = find(hub, "lab/m-GGUF")
    assert (second.stdout, second.stderr) == (first.stdout, "")


def test_an_unknown_repository_says_what_to_check(hub):
    assert (
        "Cannot get 'lab/absent' from Hugging Face. Check the name"
        in find(hub, "lab/absent").stderr
    )
