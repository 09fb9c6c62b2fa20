"""papermill's -p passes a list or a dictionary as text."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import ROOT, call

import parallel_teams as pt

NOTEBOOKS = ROOT / "nbs/experiments"


def papermill(notebook, **parameters):
    words = [word for name, value in parameters.items() for word in ("-p", name, value)]
    command = [sys.executable, "-m", "papermill", NOTEBOOKS / notebook, "out.ipynb", *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("notebook", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_each_list_and_dictionary_is_read_as_json(notebook):
    cells = json.loads(notebook.read_text())["cells"]
    (parameters,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", []))
    code = "".join(line for cell in cells for line in cell["source"])
    lines = [line for line in parameters["source"] if "[" in line or "{" in line]
    names = [line.partition(" = ")[0] for line in lines]
    assert [name for name in names if f'{name} = from_json("{name}", {name},' not in code] == []


@pytest.mark.docs
def test_an_unattended_notebook_shows_progress_as_lines():
    code = 'import parallel_teams as pt\nrun = pt.run("groundwater", harness="search", max_steps=2)'
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbformat.write(notebook, "in.ipynb")
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", "-k", "python3"]
    done = subprocess.run([*command, "-l", "python", "--stdout-file", "log"], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"s] 100%  " in Path("log").read_bytes()
    outputs = nbformat.read("out.ipynb", 4).cells[0].outputs
    assert all(each.output_type == "stream" and "\r" not in each.text for each in outputs)


@pytest.mark.docs
def test_a_run_takes_json():
    arms, settings = '[{"teams": 2, "team_size": 3}]', '{"copy_probability": 0.25}'
    plain = {"harness": "search", "max_steps": "2", "baseline": "false", "out": "run"}
    done = papermill("run.ipynb", arms=arms, settings=settings, **plain)
    assert done.returncode == 0, done.stderr
    teams = pt.load("run").teams
    assert teams.select("team_size", "tuning").rows() == [(3, "copy_probability=0.25")] * 2


@pytest.mark.docs
def test_bad_json_names_its_parameter():
    done = papermill("run.ipynb", from_repo="{test: pytest}")
    assert "The parameter `from_repo` must be a dictionary" in done.stderr


@pytest.mark.docs
def test_a_report_takes_json():
    Path("log.csv").write_text("gain,state\n1,ok\n2,ok\n0,lost\n")
    answers = {"columns": '{"score": "gain"}', "statuses": '{"lost": "failed"}'}
    done = papermill("report.ipynb", scores='["log.csv"]', **answers)
    assert done.returncode == 0, done.stderr
    assert "1 of 3 teams failed" in Path("report.html").read_text()


@pytest.mark.docs
def test_rounds_take_their_length_and_their_advisor(server):
    answer = {"amplitude": 2, "damping": 0.2, "frequency": 4, "phase": 0}
    server.script = lambda request: call("submit", answer=answer)
    advisor = json.dumps(server.settings | {"model": "hosted_vllm/wise"})
    plain = {"task": str(ROOT / "data/example_task"), "max_steps": "4", "out": "run"}
    rounds = {"protocol": "rounds", "round_steps": "2", "advisor": advisor}
    done = papermill("run.ipynb", teams="1", team_size="2", **plain | rounds | server.settings)
    assert done.returncode == 0, done.stderr
    assert [request.body["model"] for request in server.advice] == ["wise"] * 4


@pytest.mark.docs
def test_a_run_s_cost_is_the_bill_of_a_provider_that_caches():
    """The notebook asserts that, for the forum and for rounds."""
    small = {"agents": "1", "steps": "5", "round_steps": "2", "parts": '["bill"]'}
    done = papermill("rounds_cost.ipynb", models='["anthropic/claude-sonnet-4-6"]', **small)
    assert done.returncode == 0, done.stderr
    assert re.search(r"rounds take [\d.]+% of the forum's input", Path("out.ipynb").read_text())
