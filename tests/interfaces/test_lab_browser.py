"""The lab in real JupyterLab and headless Chromium. The model is a scripted server on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from helpers import call, until
from playwright.sync_api import expect, sync_playwright

import parallel_teams as pt
from parallel_teams.starter import copy_starter, make_demo

pytestmark = pytest.mark.browser
TALL = {"width": 1366, "height": 1700}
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
        page, asked = browser.new_page(viewport=TALL), []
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


def enter(page, typed):
    for label, text in typed.items():
        field(page, label).fill(text)
        field(page, label).blur()


def press(page, name):
    page.locator(".pt-lab").get_by_role("button", name=name, exact=True).click()


def test_one_click_says_which_team_size_wins(page):
    expect(shown(page, "= 16 agents")).to_be_visible()
    page.set_viewport_size({"width": 1366, "height": 650})  # 768, less the browser's own bars
    page.get_by_role("heading", name="Which team size wins?").scroll_into_view_if_needed()
    expect(page.get_by_role("button", name="Compare three shapes")).to_be_in_viewport(ratio=1)
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/first-screen.png")
    page.set_viewport_size(TALL)
    picture(page, "launch")
    page.get_by_role("button", name="Compare three shapes").click()
    expect(shown(page, "best expected score of the 3 shapes")).to_be_visible()
    advice = pt.recommend(pt.read_scores("runs"), budget=16)
    expect(shown(page, advice.reasons[0])).to_be_visible()
    (run,) = map(pt.load, Path("runs").iterdir())
    expect(shown(page, (run.best.path / "answer.json").read_text())).to_be_visible()
    expect(field(page, "Team")).to_have_value(str(run.best.team))
    expect(field(page, "Run")).to_contain_text(
        re.compile(r"finished.·.search.agents.·.80.1,.20.4,.5.16")
    )
    picture(page, "watch")
    third = page.locator(".pt-lab tr[onclick]:visible").nth(2)
    third.get_by_text("finished").click()
    expect(third).to_have_attribute("aria-current", "true")
    expect(field(page, "Team")).to_have_value(third.locator("button").inner_text())

    page.get_by_role("button", name="Explore this run").click()
    expect(shown(page, "team sizes at 100 agents")).to_be_visible()
    picture(page, "explore")
    page.locator(".pt-lab .noUi-handle:visible").press("ArrowRight")
    expect(shown(page, "team sizes at 200 agents")).to_be_visible()
    enter(page, {"Budget": "64"})
    expect(shown(page, "team sizes at 64 agents")).to_be_visible()
    advice = pt.recommend(run.teams, 64)
    exact = page.locator(
        ".pt-lab path title", has_text=f"solo: {advice.options['estimate'][0]:.6g} ("
    )
    expect(exact.first).to_be_attached()
    exact.first.locator("..").hover()
    press(page, "Set up this run")
    expect(
        shown(page, f"B = {advice.teams} \N{MULTIPLICATION SIGN} {advice.team_size} =")
    ).to_be_visible()
    expect(shown(page, "Filled in from the advice")).to_be_visible()
    expect(page.get_by_text(re.compile("not the same as the pilot|other values"))).to_have_count(0)

    tab(page, "Teamwork")
    expect(shown(page, "The relay in team 80 (forum)")).to_be_visible()
    expect(shown(page, "Independent members, g")).to_be_visible()
    field(page, "Team").select_option("100: 16 agents, forum")
    expect(shown(page, "The relay in team 100 (forum)")).to_be_visible()
    expect(shown(page, "two or more separate lines of work")).to_be_visible()
    expect(shown(page, f"Post 1: {run.posts.filter(team=100)['title'][0]}")).to_be_visible()
    picture(page, "teamwork")

    tab(page, "Theory")
    expect(shown(page, "14.9%")).to_be_visible()
    picture(page, "theory")
    page.locator(".pt-lab .noUi-handle:visible").first.press("ArrowRight")
    expect(shown(page, "A task of 11 stages")).to_be_visible()


def test_a_tournament_is_the_fourth_shape_and_a_repository_gives_a_patch(page, server):
    field(page, "Schedule").select_option("tournament: they join the better ones")
    enter(page, {"Repeats": "2", "Steps": "12"})
    expect(shown(page, "That is 128 agents.")).to_be_visible()
    expect(shown(page, "12 steps an agent")).to_be_visible()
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
    typed |= {"Setup": "sleep 3; touch ~/ready", "Build": "test -e ~/ready"}
    enter(page, typed | {"Teams": "1", "Team size": "1", "Steps": "1"})
    expect(shown(page, "Limits: 1 step an agent.")).to_be_visible()
    picture(page, "launch-repository")
    page.get_by_role("button", name="Start this shape").click()
    expect(shown(page, "Running `setup`.")).to_be_visible()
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
    enter(page, typed | {"Teams": "2", "Team size": "3", "Max $": "5"})
    expect(shown(page, "“Steps”: Input should be a valid integer")).to_be_visible()
    field(page, "Steps").fill("1000")
    expect(shown(page, "Cost ceiling: $5.00")).to_be_visible()
    page.get_by_role("button", name="Start this shape").click()
    expect(shown(page, "“Max $” needs a price")).to_be_visible()
    picture(page, "refused")
    enter(page, {"Price": "1, 2", "Steps": "999"})
    expect(shown(page, "999 steps an agent")).to_be_visible()
    expect(shown(page, "“Max $” needs a price")).to_have_count(0)
    page.get_by_role("button", name="Start this shape").click()

    expect(shown(page, "example_task: running")).to_be_visible()
    in_kernel(page, "1 + 1")
    posts = page.locator(".pt-lab .widget-tab-contents .widget-tab-contents details:visible")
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
    submission = page.locator(".pt-lab .widget-tab-contents .widget-tab-contents pre:visible")
    expect(submission.last).to_contain_text('{"amplitude": 2')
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


def test_rounds_are_launched_and_watched_with_their_briefs_and_results(page, server):
    answering = threading.Event()

    def advise(request):
        brief = f"Try another amplitude. {HOSTILE}"
        return call("assign", brief=brief + " Then vary the phase." * 30 * (not server.requests))

    def work(request):
        if request.step == 2:
            return answering.wait(120) and call("done", notes=f"It helped. {HOSTILE}")
        amplitude = 1 + len(server.requests) / 10
        answer = {"amplitude": amplitude, "damping": 0.2, "frequency": 4, "phase": 0}
        return call("submit", answer=json.dumps(answer), note=f"A larger one. {HOSTILE}")

    server.advise, server.script = advise, work
    field(page, "Task").select_option("./example_task")
    expect(field(page, "Round steps")).to_have_count(0)
    field(page, "Protocol").select_option("rounds")
    enter(page, {"Round steps": "1"})
    expect(shown(page, "“Round steps”: Input should be greater")).to_be_visible()
    expect(field(page, "Advisor")).to_have_count(0)  # search agents have none
    field(page, "Model").select_option("Another…")
    expect(field(page, "Advisor")).to_be_visible()
    typed = {"Name": "hosted_vllm/scripted", "Server": server.settings["api_base"], "Price": "9, 9"}
    enter(page, typed | {"Teams": "1", "Team size": "2", "Steps": "23", "Round steps": "4"})
    expect(shown(page, "round_steps=4")).to_be_visible()
    picture(page, "launch-rounds")
    press(page, "Start this shape")

    expect(shown(page, "under way · 1 step from step 1")).to_be_visible()
    brief = page.locator(".pt-lab details:visible", has_text="Then vary the phase.").first
    expect(brief.locator("summary")).to_contain_text(HOSTILE)
    picture(page, "rounds-live")
    answering.set()
    expect(shown(page, "example_task: finished")).to_be_visible()
    expect(shown(page, f"Notes: It helped. {HOSTILE}")).to_be_visible()
    expect(page.locator(".pt-round:visible")).to_have_count(20)
    (run,) = map(pt.load, Path("runs").iterdir())
    last = run.rounds.row(-1, named=True)
    result = f"Round 24: submission {last['best_submission']} scored {last['score']:.6g}"
    enter(page, {"Page": "2"})
    expect(shown(page, result)).to_be_visible()
    expect(shown(page, "cut off · 1 step from step 23 · $0.0022 (advisor $0.0011)")).to_be_visible()
    picture(page, "rounds")

    tab(page, "Transcript")
    expect(shown(page, "A fresh context begins at step 3")).to_be_visible()
    shown(page, "A fresh context begins at step 3").evaluate("e => e.scrollIntoView()")
    picture(page, "rounds-transcript")
    shown(page, "The advisor's request and reply").click()
    expect(shown(page, "→ assign")).to_be_visible()
    tab(page, "Submission")
    expect(shown(page, f"Note: A larger one. {HOSTILE}")).to_be_visible()
    picture(page, "rounds-submission")

    tab(page, "Teamwork")
    expect(shown(page, "The relay in team 0 (rounds)")).to_be_visible()
    expect(shown(page, "Round 1: submission")).to_be_visible()
    picture(page, "teamwork-rounds")
    assert page.locator(".pt-lab mjx-container, .pt-lab img").count() == 0


def test_a_priced_run_is_cancelled_capped_and_resumed_with_higher_limits(page, server):
    probing, answering = threading.Event(), threading.Event()
    probe = server.probe
    server.probe = lambda request: probing.wait(120) and probe(request)
    server.script = lambda r: (r.step < 3 or answering.wait(120)) and call("list_posts")
    model = "\n".join(f"{key} = {value}" for key, value in server.settings.items())
    with Path("settings.ini").open("a") as file:
        file.write(f"\n[model.priced]\n{model}\nprice = 10, 1000\nmax_tokens = 300\n")
    shutil.copytree("example_task", "new_task")
    open_lab(page)
    field(page, "Task").select_option("./new_task")
    field(page, "Model").select_option("priced")
    enter(page, {"Teams": "1", "Team size": "2", "Steps": "40", "Max $": "1.5"})
    expect(shown(page, "Cost ceiling: $1.50")).to_be_visible()
    press(page, "Start this shape")
    until(lambda: server.probes)
    press(page, "Cancel")
    expect(page.get_by_role("button", name="Start this shape")).to_be_enabled()
    assert not list(Path().glob("runs/*"))

    probing.set()
    press(page, "Start this shape")
    spent = (4 + 2) * (100 * 10 + 20 * 1000) / 1e6  # with the trial's two turns
    expect(
        shown(page, re.compile(rf"\${spent:.2f} spent of \$1.50, and \$0.[67]\d reserved"))
    ).to_be_visible()
    picture(page, "reserved")
    answering.set()
    expect(shown(page, "The run stopped at “Max $”")).to_be_visible()
    (run,) = map(pt.load, Path("runs").iterdir())
    enter(page, {"Steps": "5"})
    press(page, "Resume")
    expect(refusal := shown(page, "can only raise “Steps”")).to_be_visible()
    picture(page, "resume")
    field(page, "Run").select_option(index=1)
    expect(shown(page, "granite")).to_be_visible()
    expect(refusal).to_have_count(0)
    field(page, "Run").select_option(index=0)
    expect(refusal).to_be_visible()

    for steps in (40, 42):
        enter(page, {"Steps": str(steps), "Max $": "$4"})
        press(page, "Resume")
        expect(shown(page, f"1/1 teams finished, {2 * steps} steps")).to_be_visible()
        expect(field(page, "Steps")).to_have_attribute("placeholder", f"now {steps}")
    expect(refusal).to_have_count(0)
    assert run.teams["tokens"].to_list() == [84 * 120]
    expect(page.locator(".pt-lab tr[onclick]:visible")).to_contain_text("10,080")


def test_a_file_of_losses_is_read_by_its_controls_and_the_code_runs_in_a_terminal(page):
    rows = [f"{k},{0.9 / k + n / 100},keep" for k in (1, 5) for n in range(20)]
    Path("log.csv").write_text("\n".join(["k,loss,status", *rows, "1,0.0,diverged", ""]))
    tab(page, "Explore")
    expect(shown(page, "Showing scores.csv")).to_be_visible()
    press(page, "A score file")
    enter(page, {"File": "log.csv"})
    expect(shown(page, "holds the scores with “Score”")).to_be_visible()
    field(page, "Score").select_option("loss")
    expect(shown(page, "set “Team size” to “k”")).to_be_visible()
    field(page, "Team size").select_option("k")
    expect(shown(page, "set “Better is” to “lower”")).to_be_visible()
    field(page, "Better is").select_option("lower")
    expect(shown(page, "set “Statuses” to “diverged=failed”")).to_be_visible()
    picture(page, "file-status")
    enter(page, {"Statuses": "diverged=crashed"})
    enter(page, {"Best possible": "0", "Floor": "2", "Budget": "10"})
    expect(shown(page, "Run 2 teams of 5.")).to_be_visible()
    expect(shown(page, "1 of 41 teams had no valid submission")).to_be_visible()
    expect(shown(page, "No held-out data")).to_be_visible()
    picture(page, "file")
    with Path("log.csv").open("a") as file:
        file.write("5,0.1,keep\n")
    expect(shown(page, "Showing log.csv: 42 rows")).to_be_visible()

    tab(page, "Launch")
    enter(page, {"Steps": "3", "Seed": "7"})
    press(page, "Start this shape")
    expect(shown(page, "groundwater: finished")).to_be_visible()
    tab(page, "Launch")
    expect(shown(page, "This seed has been used")).to_be_visible()
    code, (first,) = shown(page, "-m papermill").inner_text(), Path("runs").iterdir()
    command(page, "terminal:create-new", cwd="example_task")
    page.locator(".jp-Terminal .xterm-screen").click()
    page.keyboard.insert_text(f"{code} && touch done")
    page.keyboard.press("Enter")
    until(Path("done").exists, 120)
    (second,) = set(Path("runs").iterdir()) - {first}
    assert pt.load(second).submissions["score"].equals(pt.load(first).submissions["score"])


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
