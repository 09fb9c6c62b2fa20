"""The lab in real JupyterLab and headless Chromium. The model is a scripted server on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import call, until
from playwright.sync_api import expect, sync_playwright

import parallel_teams as pt
from parallel_teams.starter import copy_starter, make_demo

pytestmark = pytest.mark.browser
HOSTILE = (
    '<img src="/hit" onerror="window.hit = 1"><script>window.hit = 1</script> ![x](/hit) $\\alpha$'
)


@pytest.fixture
def jupyter(tmp_path):
    copy_starter()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", f"--port={port}"]
    command += ["--ip=127.0.0.1", "--IdentityProvider.token=test", "--expose-app-in-browser"]
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = subprocess.Popen(
        command, env=os.environ | dict.fromkeys(folders, str(tmp_path / ".j"))
    )

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        until(listening)
        yield f"http://127.0.0.1:{port}"
    finally:
        for file in Path("runs").glob("*/run.json"):
            pt.stop(file.parent)
        server.terminate()
        server.wait(60)


@pytest.fixture
def page(jupyter):
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[offline]
        )
        page, asked = browser.new_page(viewport={"width": 1366, "height": 1400}), []
        page.on("request", lambda request: asked.append(request.url))
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        page.goto(f"{jupyter}/lab/tree/lab.ipynb?token=test")
        page.get_by_role("button", name="No", exact=True).click()  # to Jupyter's news
        open_lab(page)
        yield page
        assert not [url for url in asked if not url.startswith(jupyter) or url.endswith("/hit")]
        assert page.evaluate("window.hit") is None
        browser.close()


def command(page, name, **arguments):
    page.evaluate(
        "async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments]
    )


def in_kernel(page, code):
    script = """async code => (await jupyterapp.shell.currentWidget.sessionContext.session.kernel
        .requestExecute({code}).done).content.status"""
    assert page.evaluate(script, code) == "ok"


def open_lab(page):
    expect(page.locator(".jp-StatusBar-Widget, #jp-main-statusbar").first).to_contain_text("Idle")
    command(page, "notebook:run-all-cells")
    expect(page.locator(".pt-lab")).to_be_visible()


def tab(page, name):
    page.locator(".pt-lab .lm-TabBar-tabLabel", has_text=name).click()


def field(page, label):
    return page.locator(".pt-lab").get_by_label(label, exact=True).locator("visible=true")


def shown(page, text):
    return page.locator(".pt-lab").get_by_text(text).locator("visible=true").first


def picture(page, name):
    """With SCREENSHOTS set to a folder, keep a picture of the view in both themes."""
    for theme in ("Dark", "Light") if os.environ.get("SCREENSHOTS") else ():
        command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        time.sleep(3)
        page.locator(".pt-lab").screenshot(path=f"{os.environ['SCREENSHOTS']}/{name}-{theme}.png")


def test_one_click_says_which_team_size_wins(page):
    expect(shown(page, "= 16 agents")).to_be_visible()
    picture(page, "launch")
    page.get_by_role("button", name="Compare three shapes").click()
    expect(shown(page, "best expected score of the 3 shapes")).to_be_visible()
    advice = pt.recommend(pt.read_scores("runs"), budget=16)
    expect(shown(page, advice.reasons[0])).to_be_visible()
    picture(page, "watch")

    page.get_by_role("button", name="Explore this run").click()
    expect(shown(page, "team sizes at 100 agents")).to_be_visible()
    picture(page, "explore")
    page.locator(".pt-lab .noUi-handle:visible").press("ArrowRight")
    expect(shown(page, "team sizes at 200 agents")).to_be_visible()

    tab(page, "Teamwork")
    expect(shown(page, "The relay in team 80 (forum)")).to_be_visible()
    expect(shown(page, "Independent members, g")).to_be_visible()
    field(page, "Team").select_option("100: 16 agents, forum")
    expect(shown(page, "The relay in team 100 (forum)")).to_be_visible()
    picture(page, "teamwork")

    tab(page, "Theory")
    expect(shown(page, "14.9%")).to_be_visible()
    picture(page, "theory")
    page.locator(".pt-lab .noUi-handle:visible").first.press("ArrowRight")
    expect(shown(page, "A task of 11 stages")).to_be_visible()


def test_a_tournament_is_the_fourth_shape_and_a_repository_gives_a_patch(page, server):
    field(page, "Schedule").select_option("tournament: they join the better ones")
    for label, text in {"Repeats": "2", "Steps": "12"}.items():
        field(page, label).fill(text)
        field(page, label).blur()
    expect(shown(page, "That is 128 agents.")).to_be_visible()
    expect(shown(page, "max_steps = 12")).to_be_visible()
    picture(page, "launch-tournament")
    page.get_by_role("button", name="Compare four shapes").click()
    expect(shown(page, "best expected score of the 4 shapes")).to_be_visible()
    expect(shown(page, "groundwater: tournament of 16 seats")).to_be_visible()
    picture(page, "watch-tournament")

    code = "def unique(items): return list(dict.fromkeys(items))"
    server.script = lambda r: [call("bash", command=f"echo '{code}' >> tools.py"), call("submit")]
    tab(page, "Launch")
    field(page, "Task").select_option("A git repository…")
    field(page, "Model").select_option("Another…")
    field(page, "Schedule").select_option(index=0)
    typed = {"Folder": str(make_demo("repo")), "Goal": "Write them.", "Test": "python -m unittest"}
    typed |= {"Name": "hosted_vllm/scripted", "Server": server.settings["api_base"]}
    for label, text in (typed | {"Teams": "1", "Team size": "1", "Steps": "1"}).items():
        field(page, label).fill(text)
        field(page, label).blur()
    expect(shown(page, "max_steps = 1.")).to_be_visible()
    picture(page, "launch-repository")
    page.get_by_role("button", name="Start this shape").click()
    expect(shown(page, "repo: finished")).to_be_visible()
    expect(shown(page, f"+{code}")).to_be_visible()
    picture(page, "watch-repository")


def test_launch_watch_read_restart_attach_and_stop(page, server):
    def script(request):
        time.sleep(1)
        answer = {"amplitude": 2 + request.step / 100, "damping": 0.2, "frequency": 4, "phase": 0}
        post = call("post", title=f"Note {request.step} {HOSTILE}", body=f"The body. {HOSTILE}")
        return [call("submit", answer=json.dumps(answer)), post]

    server.script = script
    field(page, "Task").select_option("./example_task")
    expect(shown(page, "lower is better")).to_be_visible()
    field(page, "Model").select_option("Another…")
    typed = {"Name": "hosted_vllm/scripted", "Server": server.settings["api_base"], "Steps": "many"}
    for label, text in (typed | {"Teams": "2", "Team size": "3", "Max $": "5"}).items():
        field(page, label).fill(text)
        field(page, label).blur()
    expect(shown(page, "max_steps: Input should be a valid integer")).to_be_visible()
    field(page, "Steps").fill("1000")
    expect(shown(page, "Cost ceiling: $5.00")).to_be_visible()
    page.get_by_role("button", name="Start this shape").click()
    expect(shown(page, "max_cost needs a price")).to_be_visible()
    picture(page, "refused")
    field(page, "Price").fill("1, 2")
    page.get_by_role("button", name="Start this shape").click()

    expect(shown(page, "example_task: running")).to_be_visible()
    in_kernel(page, "1 + 1")
    posts = page.locator(".pt-lab details:visible")
    posts.first.locator("summary").click()
    body = posts.first.locator("pre")
    expect(body).to_have_text(f"The body. {HOSTILE}")
    until(lambda: posts.count() > 18)
    body.select_text()
    feed = "e => e.closest('.widget-vbox')"
    body.evaluate(f"e => {{ ({feed})(e).scrollTop = 20 }}")
    until(lambda: posts.count() > 27)
    assert page.evaluate("getSelection().toString()").strip() == f"The body. {HOSTILE}"
    assert body.evaluate(f"e => ({feed})(e).scrollTop") == 20
    picture(page, "forum")

    (run,) = map(pt.load, Path("runs").iterdir())
    page.get_by_placeholder("A hint for the agents").fill(HOSTILE)
    page.get_by_role("button", name="Send to this team").click()
    expect(shown(page, "running, hinted")).to_be_visible()
    assert run.hints.select("team", "text").rows() == [(0, HOSTILE)]

    tab(page, "Transcript")
    tab(page, "Agents")
    expect(shown(page, "→ submit")).to_be_visible()
    expect(shown(page, "working")).to_be_visible()
    picture(page, "transcript")
    tab(page, "Submission")
    shown(page, re.compile(r"answer.json \(\d+ bytes")).click()
    expect(shown(page, '{"amplitude": 2')).to_be_visible()
    picture(page, "submission")

    page.evaluate(
        "async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }"
    )
    command(page, "notebook:clear-all-cell-outputs")
    expect(page.locator(".pt-lab")).to_have_count(0)
    assert run.status == "running"
    open_lab(page)
    expect(shown(page, "example_task: running")).to_be_visible()
    page.locator(".pt-lab").get_by_role("button", name="Stop").click()
    expect(shown(page, "example_task: stopped")).to_be_visible()
    assert run.status == "stopped"
    page.locator(".pt-lab").get_by_role("button", name="Resume").click()
    steps = len(run.steps)
    until(lambda: len(run.steps) > steps)


def test_the_displays_show_text_as_text(page):
    in_kernel(page, f"text = {HOSTILE!r}")
    code = """display(pt.Verdict(1.5, text, {text: text}))
display(pt.Task(instruction=text, name=text, verify=len))
run = pt.run("groundwater", harness="search", max_steps=3, progress=False)
display(run, pt.recommend(run.teams, 6))"""
    command(page, "notebook:insert-cell-below")
    page.evaluate(
        "c => jupyterapp.shell.currentWidget.content.activeCell.model.sharedModel.setSource(c)",
        code,
    )
    command(page, "notebook:run-cell")
    output = page.locator(".jp-OutputArea").last
    expect(output).to_contain_text("Too little data")
    assert output.inner_text().count(HOSTILE) == 5
    assert output.locator("mjx-container, img").count() == 0
    if folder := os.environ.get("SCREENSHOTS"):
        output.screenshot(path=f"{folder}/displays.png")
