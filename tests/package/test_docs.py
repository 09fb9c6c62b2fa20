"""The manual: its examples run, we take its commands, and its links lead somewhere."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import papermill
import pytest
import yaml
from helpers import ROOT, call

import parallel_teams as pt
from parallel_teams.cli import main
from parallel_teams.settings_file import resolve

PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(program):
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in joined(block))
    found = [shlex.split(line, comments=True) for line in lines]
    return [words[words.index(program) + 1 :] for words in found if program in words]


def joined(block):
    return block.replace("\\\n", " ").splitlines()


@pytest.mark.docs
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, server):
    answer = json.dumps({f"key{n}": 0.5 for n in range(1, 11)})
    server.script = lambda request: call("submit", answer=answer)
    lines = (f"{key} = {value}" for key, value in server.settings.items())
    Path("settings.ini").write_text("\n".join(["[run]", *lines]))
    for folder in ("data", "tests"):
        Path(folder).symlink_to(ROOT / folder)
    Path("example.py").write_text("\n".join(blocks(page, "python")))
    subprocess.run([sys.executable, "-W", "error::UserWarning", "example.py"], check=True)
    assert {pt.load(folder).status for folder in Path().glob("runs/*")} <= {"finished"}


class Launched(Exception):
    pass


@pytest.mark.parametrize("words", commands("parallel-teams"), ids=" ".join)
def test_commands_get_as_far_as_a_launch(words, monkeypatch):
    """They name paid models and clusters, so they go no further."""

    def start(task, **settings):
        pt.load_task(task), resolve(settings, ROOT / "settings.ini")
        raise Launched

    monkeypatch.setattr("parallel_teams.runs.launch.start", start)
    with pytest.raises(Launched):
        main(words)


@pytest.mark.parametrize("words", commands("papermill"), ids=lambda words: words[0])
def test_papermill_commands_name_parameters_that_exist(words):
    notebook, given = ROOT / "nbs/experiments" / Path(words[0]).name, {}
    for flag, value, following in zip(words, words[1:], [*words[2:], ""], strict=False):
        if flag in ("-p", "-r"):
            given[value] = following
        elif flag in ("-y", "-f"):
            given |= yaml.safe_load(value if flag == "-y" else (ROOT / value).read_text())
    assert given.keys() <= papermill.inspect_notebook(notebook).keys()
    if notebook.name == "run.ipynb":
        pt.load_task(given.pop("task", "groundwater"))
        given.pop("baseline", None)
        assert resolve(given.pop("settings", {}) | given, ROOT / "settings.ini").limits.minutes


def test_settings_examples_are_read():
    (text,) = blocks(ROOT / "docs/settings.md", "ini")
    Path("settings.ini").write_text(text)
    assert resolve({}).profile.price == (0.2, 0.6)
    (text,) = blocks(ROOT / "docs/formats/command.md", "toml")
    real = tomllib.loads((ROOT / "tests/formats/command/task.toml").read_text())
    assert real["command"] == tomllib.loads(text)["command"]


def test_make_targets_and_extras_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    targets = set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
    assert {"test", "demo"} <= set(re.findall(r"(?m)(?:^|`)make ([\w-]+)", text)) <= targets
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert {"ray"} <= set(re.findall(r"'\.\[(\w+)\]'", text)) <= extras.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(ROOT)))
def test_links_and_notebook_names_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
    for name in re.findall(r"nbs/[a-z0-9_/]+\.ipynb", page.read_text()):
        assert (ROOT / name).exists(), name
