"""The lab in a browser: after a restart inside a repository, and where threads are not heard."""

import time
from pathlib import Path

import pytest
from helpers import call
from playwright.sync_api import expect
from test_lab_browser import (  # noqa: F401 (fixtures)
    command,
    enter,
    field,
    in_kernel,
    jupyter,
    open_lab,
    page,
    picture,
    press,
    shown,
    tab,
)

import parallel_teams as pt

pytestmark = pytest.mark.browser

# This is not Colab. It is JupyterLab with Colab's reported fault, and Colab's way to call Python.
AS_COLAB_KERNEL = """
import sys, threading, types
from ipykernel.comm.comm import BaseComm

callbacks, publish = {}, BaseComm.publish_msg
sys.modules["google.colab.output"] = types.SimpleNamespace(register_callback=callbacks.__setitem__)
type(get_ipython()).__module__ = "google.colab._shell"

def unless_from_a_thread(*arguments, **more):
    if not threading.current_thread().name.startswith("Thread-"):
        publish(*arguments, **more)

BaseComm.publish_msg = unless_from_a_thread
"""
AS_COLAB_PAGE = """() => {
    const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
    const invokeFunction = name =>
        kernel.requestExecute({code: `callbacks["${name}"]()`, silent: true}).done;
    window.google = {colab: {kernel: {invokeFunction}}};
}"""


def test_a_run_beside_the_repository_is_found_by_a_kernel_that_cannot_use_threads(page, server):  # noqa: F811
    def script(request):
        time.sleep(1)
        return call("bash", command="true")

    server.script = script
    in_kernel(page, "os.chdir('demo')")
    open_lab(page)
    field(page, "Task").select_option("A git repository…")
    field(page, "Model").select_option("Another…")
    typed = {"Folder": ".", "Goal": "Write them.", "Test": "python -m unittest"}
    typed |= {"Name": "hosted_vllm/scripted", "Server": server.settings["api_base"]}
    enter(page, typed | {"Teams": "1", "Team size": "1", "Steps": "1000"})
    expect(shown(page, "Limits: 1,000 steps an agent.")).to_be_visible()
    try:
        press(page, "Start this shape")
        expect(shown(page, "demo: running")).to_be_visible()
        (run,) = Path("demo-runs").iterdir()

        page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        command(page, "notebook:clear-all-cell-outputs")
        in_kernel(page, f"import os; os.chdir('demo')\n{AS_COLAB_KERNEL}")
        page.evaluate(AS_COLAB_PAGE)
        open_lab(page)
        expect(shown(page, "demo: running")).to_be_visible()
        expect(field(page, "Run")).to_contain_text(run.name)
        tab(page, "Transcript")
        expect(shown(page, "→ bash")).to_be_visible()  # in a widget that is made later
        picture(page, "watch-beside")
        press(page, "Stop")
        expect(shown(page, "demo: stopped")).to_be_visible()
    finally:
        for file in Path("demo-runs").glob("*/run.json"):
            pt.stop(file.parent)
