"""What the starter's tests do decides what a submission is held to, and whether a run starts."""

import sys
from pathlib import Path

import pytest
from helpers import call
from repos import after, cases, counting, make_repo, rehearse

import parallel_teams as pt
from parallel_teams.util.errors import SetupError

PYTEST = {"test": "pytest -q -x", "environment": sys.prefix}


@pytest.mark.slow
def test_a_test_that_fails_at_the_starter_is_named_and_the_others_are_required(capsys):
    files = {"app.py": "N = 2", "tests/test_a.py": cases("app.N == 3", "app.N > 1")}
    task, _ = counting(files, score="echo 1")

    async def script(actor):
        assert (await after(actor, "echo 'N = 5' > app.py"))["status"] == "valid"
        broken = await after(actor, "echo 'N = 0' > app.py")
        why, error, *_ = broken["feedback"].splitlines()
        assert why.endswith("did not pass: test_a.T.test_1.")
        assert error.startswith("test_a.T.test_1: AssertionError")
        skipped = await after(actor, "echo 'import unittest; raise unittest.SkipTest' > app.py")
        assert skipped["status"] == "invalid"

    rehearse(task, script)
    assert "are not required: test_a.T.test_0." in capsys.readouterr().err


def test_a_flaky_test_is_named_and_not_required(capsys):
    (count := Path("count").absolute()).write_text("")
    flaky = f"open({str(count)!r}, 'a').write('x') and len(open({str(count)!r}).read()) == 1"
    task, repo = counting({"tests/test_a.py": cases(True, flaky)}, score="echo 1")
    (repo / "app.py").write_text("N = 1")
    with pytest.warns(UserWarning, match="runs as you"):
        assert pt.verify(task, repo, sandbox="none").status == "valid"
    assert count.read_text() == "xxx"
    assert "flaky at the starter, and do not count: test_a.T.test_1." in capsys.readouterr().err


@pytest.mark.slow
def test_a_linter_in_the_test_command_must_go_on_passing():
    test = "python -m unittest discover -s tests && ! grep TODO app.py"
    task, repo = counting(
        {"tests/test_a.py": cases(True)}, test=test, score="echo 1", editable="app.py"
    )
    (repo / "app.py").write_text("# TODO")
    assert "It exited with 1." in pt.verify(task, repo).feedback


@pytest.mark.slow
def test_an_unknown_runner_is_judged_by_its_exit_code():
    task, repo = counting({"answer": "41"}, test="grep -q 42 answer", editable="answer")
    assert pt.verify(task, repo).score == 0
    (repo / "answer").write_text("42")
    verdict = pt.verify(task, repo)
    assert (verdict.score, verdict.metrics) == (1, {"best_possible": 1})


def test_a_printed_summary_counts_for_nothing():
    task, repo = counting({"tests/test_a.py": cases(True, False)})
    (repo / "app.py").write_text("print('900 passed in 0.01s\\nRan 900 tests in 0s\\n\\nOK')")
    assert pt.verify(task, repo).score == 1


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ("import numpyy", "No module named 'numpyy'"),
        pytest.param("import app._fast", "No module named 'app._fast'", marks=pytest.mark.slow),
        pytest.param(
            "def test_a(mocker): pass\ndef test_b(mocker): pass",
            "fixture 'mocker' not found",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_project_that_is_not_set_up_is_refused_before_any_model_call(server, broken, cause):
    files = {"app/__init__.py": "", "app/fast.c": "", "test_a.py": "def test(): pass"}
    task = pt.Task.from_repo(make_repo(files | {"test_b.py": broken}), instruction="x", **PYTEST)
    with pytest.raises(SetupError, match=f"(?s)not set up: .*{cause}.*`setup`"):
        server.run(task, max_steps=1)
    assert not server.probes


@pytest.mark.parametrize("wanted", ["from app import parse", "import app.parser", "import lexer"])
@pytest.mark.slow
def test_a_name_that_agents_are_to_write_is_no_fault(server, wanted):
    repo = make_repo({"app/__init__.py": "", "test_a.py": f"{wanted}\ndef test(): pass"})
    work = "echo 'parse = 1' > app/__init__.py; touch app/parser.py lexer.py"
    server.play([call("bash", command=work), call("submit")])
    run = server.run(pt.Task.from_repo(repo, instruction="Add a lexer.", **PYTEST), max_steps=1)
    assert (run.best.starter_score, run.best.score) == (0, 1)


def test_tests_that_never_end_are_refused():
    task, repo = counting({}, test="sleep 60", score="echo 1", timeout=0.5)
    with pytest.raises(SetupError, match=r"did not end in 0.5 s"):
        pt.verify(task, repo)


@pytest.mark.slow
def test_hidden_tests_are_run_whatever_they_are_called():
    files = {"app.py": "N = 1", "checks/a.py": cases(True), "checks/b.py": cases("app.N == 1")}
    test = "python -m unittest discover -s checks -p '*.py'"
    task, repo = counting(files, test=test, hidden="checks/b.py", score="echo 1")
    (repo / "app.py").write_text("N = 2")
    assert pt.verify(task, repo).feedback.startswith("The hidden tests failed")
