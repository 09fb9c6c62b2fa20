"""Small git repositories, made with git's own everyday commands."""

import asyncio
import json
import subprocess
from pathlib import Path

import parallel_teams as pt

UNITTEST = "python -m unittest discover -s tests"
SOLVER = {
    ".gitignore": ".env\nbuild/\n",
    "README.md": "A solver.\n",
    "bench.py": "import solver\nprint('warming up')\nprint(solver.COST)\n",
    "src/solver/__init__.py": "COST = 10\n\n\ndef solve(x):\n    return 2 * x\n",
    "src/solver/old.py": "UNUSED = 1\n",
    "src/solver/run.sh": "echo\n",
    "tests/test_solver.py": (
        "import unittest, solver\n"
        "class T(unittest.TestCase):\n"
        "    def test_two(self): self.assertEqual(solver.solve(2), 4)\n"
    ),
}


def git(repo, *arguments, **more):
    command = ["git", "-c", "user.name=T", "-c", "user.email=t@localhost", "-C", repo, *arguments]
    return subprocess.check_output(command, **more).decode()


def commit(repo, files):
    for name, content in files.items():
        (file := Path(repo, name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
    git(repo, "add", "--all")
    git(repo, "commit", "--quiet", "--message=Work")


def make_repo(files=SOLVER, name="solver"):
    (repo := Path(name).absolute()).mkdir(parents=True)
    git(repo, "init", "--quiet")
    commit(repo, files)
    return repo


def solver_task(repo, **settings):
    usual = {"editable": "src", "test": UNITTEST, "score": "python bench.py", "direction": "min"}
    return pt.Task.from_repo(repo, instruction="Lower the cost.", **usual | settings)


def contents(folder):
    """Every byte and time under a folder."""
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def cases(*checks, fixture="pass"):
    tests = "".join(f"    def test_{n}(self): assert {each}\n" for n, each in enumerate(checks))
    head = "import unittest, app\nclass T(unittest.TestCase):\n"
    return f"{head}    @classmethod\n    def setUpClass(cls): {fixture}\n{tests}"


def counting(files, **settings):
    repo = make_repo({"app.py": ""} | files)
    return pt.Task.from_repo(repo, instruction="x", **{"test": UNITTEST} | settings), repo


def rehearse(task, script, protocol=None, size=1):
    asyncio.run(pt.rehearse(protocol or pt.Protocol(name="alone"), size, script, task))


async def after(actor, command):
    await actor("bash", command=command)
    return verdict_in(await actor("submit"))


def verdict_in(result):
    """Feedback of several lines follows the JSON as plain text."""
    line, _, below = result.partition("\n")
    return {"feedback": below} | json.loads(line)
