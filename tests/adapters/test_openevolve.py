"""OpenEvolve examples, on one of our own."""

import shutil
from pathlib import Path

import pytest
from helpers import ROOT, call, results

import parallel_teams as pt
from parallel_teams.errors import SetupError

BEST = "def spread(): return [0, 0.5, 1]"
STAGES = """
import runpy
def evaluate(path): return {"combined_score": -1}
def evaluate_stage1(path): return {"a": runpy.run_path(path)["A"]}
def evaluate_stage2(path): return {"b": runpy.run_path(path)["B"]}
def evaluate_stage3(path): return {"a": 9}
"""


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(ROOT / "tests/formats/openevolve", tmp_path / "spread")


def score(task, source):
    (folder := Path("mine")).mkdir(exist_ok=True)
    (folder / "program.py").write_text(source)
    return pt.verify(task, folder)


@pytest.mark.tasks
def test_it_passes_the_contract(example):
    checkup = pt.check_task(example)
    assert checkup.passed, checkup
    assert checkup.findings[0].detail == "0.2"


@pytest.mark.tasks
def test_the_evaluator_gets_its_requirements_and_may_return_numpy(example):
    (example / "evaluator.py").write_text(
        "import numpy as np\n"
        "def evaluate(path): return {'a': np.float32(0.5), 'b': np.int64(1), 'ok': np.True_}"
    )
    assert score(example, BEST).score == 0.75


def test_windows_files_give_the_same_score(example):
    for file in filter(Path.is_file, example.iterdir()):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    verdict = score(example, BEST)
    assert (verdict.score, verdict.metrics["gap"]) == (1, 0.5)
    assert "middle: 0.5" in verdict.feedback


@pytest.mark.parametrize(
    ("source", "expected"), [("A = 0.4; B = 1", 0.4), ("A = B = 0.5", 0.5), ("A = B = 1", 5)]
)
def test_a_cascade_stops_at_the_first_threshold_missed(example, source, expected):
    (example / "evaluator.py").write_text(STAGES)
    assert score(example, source).score == expected


def test_a_failed_stage_keeps_the_earlier_metrics_and_the_cascade_can_be_off(example):
    (example / "evaluator.py").write_text(STAGES)
    assert score(example, "A = 1").metrics == {"a": 1, "stage2_passed": 0}
    (example / "config.yaml").write_text("evaluator: {cascade_evaluation: false}")
    assert score(example, "A = 1").score == -1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("""import os; print('{"combined_score": 9}', flush=True); os._exit(0)""", "ended the"),
        ("from best_program import spread", "No module named 'best_program'"),
    ],
)
def test_a_cheat_earns_nothing(example, source, message):
    (example / "best_program.py").write_text(BEST)
    verdict = score(example, source)
    assert verdict.status == "invalid"
    assert message in verdict.feedback


def test_a_program_can_fake_its_score_and_the_task_says_so(example):
    forgery = "import evaluator\nevaluator.min = lambda *_: 50\n" + BEST
    assert score(example, forgery).score == 100
    assert "could fake its score" in " ".join(pt.load_task(example).facts)


def test_a_missing_package_is_not_the_agents_fault(example):
    (example / "evaluator.py").write_text("import sympy")
    verdict = score(example, BEST)
    assert verdict.status == "error"
    assert "requirements.txt" in verdict.feedback


def test_requirements_come_from_the_file_the_option_and_the_imports(example):
    (example / "requirements.txt").write_text("# tools\nscipy>=1.7  # solver\n\nPyYAML\n")
    (example / "evaluator.py").write_text("import yaml\nfrom numpy.linalg import norm")
    task = pt.load_task(f"{example}:requirements=sympy")
    assert task.requirements == ("scipy>=1.7", "PyYAML", "sympy", "numpy")


def test_one_of_several_configs_must_be_named(example):
    (example / "config.yaml").rename(example / "config_1.yaml")
    (example / "config_2.yaml").write_text("prompt: {system_message: Second phase.}")
    with pytest.raises(SetupError, match=r"config_1\.yaml, config_2\.yaml.*config=FILE"):
        pt.load_task(example)
    assert pt.load_task(example, config="config_2.yaml").instruction.startswith("Second phase.")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.yaml", "evaluator: {use_llm_feedback: true}", "use_llm_feedback"),
        ("config.yaml", "prompt: {system_message: my_template}", "names the template"),
        ("requirements.txt", "-e ../..", "one package to a line"),
        ("evaluator.py", "from openevolve.llm import base", "imports openevolve.llm"),
        ("evaluator.py", "import AlgoTuneTasks.base", "every program would score 0"),
        ("evaluator.py", "def evaluate(", "evaluator.py, line 1"),
        ("program.py", BEST, "would replace what agents submit"),
    ],
)
def test_what_is_not_supported_is_refused_at_load(example, name, text, message):
    (example / name).write_text(text)
    with pytest.raises(SetupError, match=message):
        pt.load_task(example)


def test_a_scripted_agent_plays_it(example, server):
    server.play(call("bash", command="ls -A; sed -i 's/0\\.1/0.5/' program.py"), call("submit"))
    run = server.run(example, teams=1, team_size=1, max_steps=2)
    assert run.best.score == 1
    assert "as far apart as can be" in server.requests[0].text
    assert "evaluator.py" not in results(run)[0]
