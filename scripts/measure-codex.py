"""Measure what each Codex member takes, against an instant scripted server. No model is involved.

Usage: scripts/loopback-only python scripts/measure-codex.py MEMBERS
"""

import sqlite3
import sys
import tempfile
import threading
from itertools import pairwise
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from helpers import ScriptedServer, call, count_task, processes_with

from parallel_teams.runs.folder import RunFolder

CALLS, STOPS = 20, 5


def memory() -> None:
    found = [p.memory_full_info() for p in processes_with("--strict-config")]
    found = [each for each in found if each.rss > 10 * 2**20]  # not the shells that watch them
    for kind in ("uss", "pss", "rss"):
        print(f"{kind}: {median(getattr(each, kind) for each in found) / 2**20:.0f} MB")


def main(members: int) -> None:
    everyone = threading.Barrier(members, memory)

    def script(request):
        if request.step == CALLS + 1:
            everyone.wait()
        return call("bash", command="echo hi") if request.step <= CALLS else "Done."

    with ScriptedServer() as server, tempfile.TemporaryDirectory() as folder:
        server.script = script
        shape = {"teams": 1, "team_size": members, "max_steps": CALLS + 2 + STOPS}
        run = server.run(count_task(), harness="codex", out=Path(folder, "run"), **shape)
        assert run.status == "finished"
        store = RunFolder(run.path).store(0)
        with sqlite3.connect(store) as rows:
            (first,) = rows.execute("SELECT max(seconds) FROM steps WHERE step = 1").fetchone()
    times = [[r.time for r in server.requests if r.agent == n] for n in range(members)]
    gaps = [[after - before for before, after in pairwise(each)] for each in times]
    print(f"until every member has had a reply: {first:.2f} s")
    print(f"a step with a command: {median(gap for each in gaps for gap in each[:CALLS]):.3f} s")
    print(f"a stop and resume: {median(gap for each in gaps for gap in each[-STOPS:]):.2f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]))
