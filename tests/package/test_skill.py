"""The skill that `init` copies out: it is in the Agent Skills format, and its commands work."""

import json
import re
import shlex
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, call, until
from repos import git, make_repo

import parallel_teams as pt
from parallel_teams.cli import _parser, main

SKILL = ROOT / "data/skills/parallel-teams/SKILL.md"
TEXT = SKILL.read_text()
BLOCKS = re.findall(r"```sh\n(.*?)```", TEXT.replace("\\\n", " "), re.DOTALL)
COMMANDS = [shlex.split(line) for block in BLOCKS for line in block.splitlines()]
COPIES = [Path(agent, "skills/parallel-teams/SKILL.md") for agent in (".agents", ".claude")]


def test_the_front_matter_follows_the_specification():
    """The limits are those of https://agentskills.io/specification."""
    before, front, _ = TEXT.split("---\n", 2)
    fields = yaml.safe_load(front)
    assert not before
    assert fields.keys() <= {"name", "description", "license", "compatibility"}
    assert fields["name"] == SKILL.parent.name
    assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", fields["name"])
    for name, limit in {"name": 64, "description": 1024, "compatibility": 500}.items():
        assert 0 < len(fields[name]) <= limit
    assert len(TEXT.splitlines()) < 500


def test_init_copies_the_skill_and_keeps_an_edited_one():
    assert main(["init", "--skill"]) == 0
    assert {path for path in Path().rglob("*") if path.is_file()} == set(COPIES)
    assert [copy.read_text() for copy in COPIES] == [TEXT, TEXT]
    COPIES[0].write_text("my own")
    COPIES[1].unlink()
    COPIES[1].parent.rmdir()
    assert main(["init"]) == 0
    assert [copy.read_text() for copy in COPIES] == ["my own", TEXT]


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[1])
def test_each_command_parses_and_none_spends_without_a_cap(words):
    assert words[0] == "parallel-teams"
    parsed = _parser().parse_args(words[1:])
    if words[1] in ("run", "resume"):
        assert float(parsed.max_cost) > 0


def test_the_flags_in_its_prose_exist():
    (commands,) = _parser()._subparsers._group_actions
    known = {flag for each in commands.choices.values() for flag in each._option_string_actions}
    assert {"--price", "--sandbox"} <= set(re.findall(r"--[a-z][a-z-]*", TEXT)) <= known


SLOW = """\
def solve(items):
    seen = []
    for item in items:
        if item not in seen:
            seen.append(item)
    return seen
"""
FAST = "def solve(items):\n    return list(dict.fromkeys(items))\n"
BENCH = """\
import random, sys, solver
rng = random.Random(int(sys.argv[1]))
print(hash(tuple(solver.solve([rng.randrange(10**6) for _ in range(7000)]))))
"""
TEST = "import solver\ndef test_order(): assert solver.solve([2, 1, 2]) == [2, 1]\n"


@pytest.mark.docs
def test_its_commands_lead_from_a_repository_to_a_branch(server, monkeypatch, capfd):
    """They run as written. A profile leads the model's name to a scripted server."""
    files = {"src/solver/__init__.py": SLOW, "bench.py": BENCH, "tests/test_solver.py": TEST}
    repo = make_repo(files)
    monkeypatch.chdir(repo)
    monkeypatch.delenv("PIP_NO_INDEX")  # for the repository's pytest
    profile = [f"{key} = {value}" for key, value in server.settings.items()]
    Path("settings.ini").write_text("\n".join(["[model.openai/gpt-5.5]", *profile, "price = 1, 1"]))
    faster = call("edit", path="src/solver/__init__.py", old=SLOW, new=FAST)
    server.script = lambda request: [faster, call("submit")] if request.step == 1 else call("done")
    commands = {words[1]: words[1:] for words in COMMANDS}

    def follow(name, run=None):
        capfd.readouterr()
        code = main([run if word == "RUN" else word for word in commands.pop(name)])
        printed = capfd.readouterr()
        assert code == 0, printed
        return printed.out

    follow("doctor")
    main(commands.pop("check"))
    # Whether two timings agree within 10% depends on what else this machine is doing.
    lines = capfd.readouterr().out.splitlines()[:-1]
    checks = [line for line in lines if "the score is repeatable" not in line]
    assert len(checks) > 10
    assert all(line.startswith("ok") for line in checks), checks
    assert not server.requests + server.probes
    run = follow("run").strip()
    try:
        assert Path(run).parent == repo.with_name("solver-runs")
        until(lambda: pt.load(run).status != "running", 300)
        state = json.loads(follow("status", run))
        for name in re.findall(r"`(best\.(?!patch)\w+|cost)`", TEXT):
            assert reduce(getitem, name.split("."), state), name
        outcomes = {each["check"]: each["outcome"] for each in state["best"]["checks"]}
        assert outcomes["same results"] == outcomes["held out"] == "passed"
        assert "dict.fromkeys" in Path(run, "best.patch").read_text()
        follow("apply", run)
        assert git(repo, "show", "faster:src/solver/__init__.py") == FAST
        follow("resume", run)
    finally:
        follow("stop", run)
    assert not commands
