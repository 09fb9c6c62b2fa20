"""The package as a whole: its names, its layers, and its notebooks."""

import ast
import json
import pkgutil
import re
import runpy
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import papermill
import pytest
from helpers import ROOT, call

import parallel_teams as pt


def test_no_module_hides_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules(pt.__path__)} & set(pt.__all__)


def test_no_harness_imports_mcp_before_it_is_served():
    modules = ", ".join(f"parallel_teams.harnesses.{name}" for name in ("_stock", "llm", "search"))
    code = f"import sys, {modules}; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def chapters():
    """Each module's notebook, in the order of reading."""
    for path in sorted(ROOT.glob("nbs/[0-9]*/*.ipynb")):
        yield re.search(r"default_exp ([\w.]+)", path.read_text())[1], path


def imported_modules(module):
    """The names under our package that a module imports, even inside a function."""
    file = ROOT / "parallel_teams" / f"{module.replace('.', '/')}.py"
    package = f"parallel_teams.{module}".rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            above = resolve_name("." * node.level + (node.module or ""), package)
            names = above, *(f"{above}.{alias.name}" for alias in node.names)
            yield from (n.partition(".")[2] for n in names if n.startswith("parallel_teams."))


def test_a_chapter_imports_only_from_earlier_ones():
    place = {module: n for n, (module, _) in enumerate(chapters())}
    uses = {(module, used) for module in place for used in imported_modules(module)}
    assert {(module, used) for module, used in uses if place.get(used, 0) > place[module]} == set()

    readers = {"util", "verdicts", "status", "settings", "store", "analysis"}
    readers |= {"runs.manifest", "runs.folder", "runs.frames", "runs.team_labels", "runs.handle"}
    readers |= {"runs.winner", "runs.warnings", "runs.progress", "runs.redact", "runs.private"}
    readers |= {"runs.charts", "runs.brackets", "runs.bracket_chart", "runs.as_code"}
    readers |= {"runs.pilot", "runs.time_scale"}
    for module, used in uses:
        if module.startswith("analysis.") and used in place:
            assert {used, used.partition(".")[0]} & readers, (module, used)


def test_the_subpackages_import_each_other_in_no_circle():
    uses = defaultdict(set)
    for module, _ in chapters():
        above = module.partition(".")[0]
        uses[above] |= {used.partition(".")[0] for used in imported_modules(module)} - {above}
    assert {"util", "runs"} < set(TopologicalSorter(uses).static_order())


def test_few_modules_lie_loose():
    loose = {module.name for module in pkgutil.iter_modules(pt.__path__) if not module.ispkg}
    assert loose - {"_modidx"} == {"protocol", "starter", "status", "task", "verdicts"}


def test_the_tests_have_the_folders_of_the_notebooks():
    subjects = {path.parent.name[3:] for _, path in chapters()}
    tested = {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
    assert tested - subjects == {"package"}


def test_the_map_leads_to_every_folder_and_to_code_that_is_there():
    text = "".join(json.loads((ROOT / "nbs/index.ipynb").read_text())["cells"][0]["source"])
    links = {ROOT / "nbs" / link for link in re.findall(r"\]\((.+?)\)", text)}
    assert all(link.is_file() for link in links)
    assert {path.parent for _, path in chapters()} <= {link.parent for link in links}
    landmarks = re.findall(r"^\| \w.*\((.+)\) \| `(\w+)` \|$", text, re.MULTILINE)
    assert len(landmarks) >= 3
    for chapter, name in landmarks:
        assert re.search(rf"(def|class) {name}\b", (ROOT / "nbs" / chapter).read_text())


def test_sql_is_only_in_the_store_and_its_migrations():
    query = re.compile(r"\bSELECT\b|\bPRAGMA\b|store\.(rows|select)\(")
    files = ROOT.glob("parallel_teams/**/*.py")
    assert {file.parent.name for file in files if query.search(file.read_text())} == {
        "store",
        "migrations",
    }


@pytest.mark.docs
def test_the_run_notebook_ends_with_a_winner_a_table_and_a_chart(server):
    answer = {"amplitude": 2.4, "damping": 0.21, "frequency": 4.3, "phase": -0.8}
    server.script = lambda request: call("submit", answer=answer)
    parameters = {
        "task": str(ROOT / "data/example_task"),
        "teams": 2,
        "team_size": 2,
        "max_steps": 2,
    }
    notebook = papermill.execute_notebook(
        ROOT / "nbs/experiments/run.ipynb",
        "out.ipynb",
        parameters | server.settings,
        progress_bar=False,
    )
    winner, table, chart, bracket = (json.dumps(cell.outputs) for cell in notebook.cells[-4:])
    assert "Winner:    0 (held out: the same for every team" in winner
    assert "from 4 submissions by search agents" in winner
    assert "holdout_score" in table
    assert "image/svg+xml" in chart
    assert bracket == "[]"  # fixed teams have none


def test_a_batch_run_starts_without_the_heavy_packages_that_it_does_not_use():
    code = "import sys, parallel_teams.cli, parallel_teams.launch.start; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "polars" in loaded
    assert not loaded & {"altair", "scipy", "litellm", "IPython", "jinja2", "vl_convert"}


@pytest.mark.slow
def test_the_demo_imports_nothing_that_it_does_not_install():
    unused = runpy.run_path(ROOT / "scripts/demo-requirements.py")["UNUSED"]
    used = "cli", "starter", "launch.start", "adapters.repo", "harnesses.llm", "analysis.teamwork"
    code = "import sys, " + ", ".join(f"parallel_teams.{name}" for name in used)
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; print(*sys.modules)"], text=True
    )
    assert not {name.removesuffix("-python").replace("-", "_") for name in unused} & {
        *loaded.split()
    }
