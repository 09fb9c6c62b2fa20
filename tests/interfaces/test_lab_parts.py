"""Which runs the lab lists, and how its updates reach the page."""

import os
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import ipywidgets as w
import pytest
from helpers import ROOT
from repos import make_repo, solver_task

import parallel_teams as pt
from parallel_teams.launch.start import new_folder
from parallel_teams.widgets import parts


def put_run(path, written=0):
    shutil.copytree(ROOT / "tests/data/format-1", path)
    os.utime(path / "run.json", (written, written))
    return path.resolve()


@pytest.mark.parametrize("folder", ["runs", "outer", "outer/runs", "outer/inner/deep/runs", "link"])
def test_a_new_picker_lists_wherever_a_launch_goes(folder):
    repos = make_repo(name="outer"), make_repo(name="outer/inner")
    Path("link").symlink_to("outer/inner/src")
    folder = Path(folder).resolve()
    launched = [
        put_run(new_folder(solver_task(repo), folder), written)
        for written, repo in enumerate(repos)
    ]
    assert parts.RunPicker(folder).runs() == launched[::-1]


def test_runs_of_one_name_are_told_apart():
    repo = make_repo()
    twins = put_run(repo / "runs/a", 2), put_run(Path("solver-runs/a"), 1)
    put_run(Path("solver-runs/b"))
    put_run(Path("another-runs/c"))
    parts.RunPicker(repo / "runs").fill(selector := w.Dropdown())
    names = [label.split(" · ")[0] for label, _ in selector.options[:-1]]
    assert names == [*map(str, twins), "b"]


@pytest.mark.slow
def test_in_colab_the_page_drives_the_lab_and_gets_what_threads_changed(monkeypatch):
    callbacks, sent = {}, []
    output = SimpleNamespace(register_callback=callbacks.__setitem__)
    monkeypatch.setitem(sys.modules, "google.colab.output", output)
    shell = type("Shell", (), {"__module__": "google.colab._shell"})
    monkeypatch.setattr(parts, "get_ipython", shell)
    with pytest.warns(UserWarning, match="ipywidgets==7.7.1"):
        app = pt.lab(put_run(Path("runs/a")))
    (answer,) = callbacks.values()
    assert app.tabs.selected_index == 0
    answer()
    assert app.tabs.selected_index == 1
    assert not app.render.problem.value

    def send(widget, message, buffers=None):
        if threading.current_thread() is threading.main_thread():
            sent.append((widget, message["state"]))

    monkeypatch.setattr(w.Widget, "_send", send)
    thread = threading.Thread(target=parts.visible, args=[app.form.widget, False])
    thread.start()
    thread.join()
    assert not sent
    answer()
    answer()
    assert sent.count((app.form.widget.layout, {"display": "none"})) == 1
    app.close()
