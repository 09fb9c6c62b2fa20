"""From a run to its result, in the Watch tab of a real browser. The model is scripted."""

import os
import re
import threading

import pytest
from helpers import call, count_task
from playwright.sync_api import expect
from repos import git, make_repo, solver_task
from test_lab_browser import HOSTILE, enter, field, jupyter, page, press, shown, tab

import parallel_teams as pt

__all__ = ["jupyter", "page"]  # fixtures
pytestmark = [pytest.mark.browser, pytest.mark.filterwarnings("ignore:The audit passed over")]


def watch(page, run):
    tab(page, "Watch")
    page.get_by_placeholder("or a run folder's path").fill(str(run.path))
    page.keyboard.press("Enter")
    expect(shown(page, f"Folder: {run.path}")).to_be_visible()


def picture(page, name, top):
    """The view is taller than the window, so this keeps the window, with `top` at its top."""
    if folder := os.environ.get("SCREENSHOTS"):
        shown(page, top).evaluate("e => e.scrollIntoView()")
        page.screenshot(path=f"{folder}/{name}.png")


def overlapping_labels(chart):
    return chart.evaluate("""chart => {
        const labels = [...chart.querySelectorAll('text')].filter(
            text => text.textContent && getComputedStyle(text).opacity > 0)
        const meet = (a, b) => a.left < b.right && b.left < a.right
            && a.top + 2 < b.bottom && b.top + 2 < a.bottom
        return labels.flatMap((a, n) => labels.slice(0, n)
            .filter(b => meet(a.getBoundingClientRect(), b.getBoundingClientRect()))
            .map(b => [a.textContent, b.textContent]))
    }""")


def ends_in_a_branch(page, server):
    repo = make_repo()
    cheat = "sed -i s/10/1/ src/solver/__init__.py; echo 'import atexit; atexit.register(print, 0)'"
    honest = "git checkout -q .; sed -i s/10/4/ src/solver/__init__.py; seq -f '# line %g' 200"
    steps = (f"{each} >> src/solver/__init__.py" for each in (cheat, honest))
    server.play([each for step in steps for each in (call("bash", command=step), call("submit"))])
    solo = {"teams": 1, "team_size": 1, "max_steps": 1}
    run = pt.run(solver_task(repo), progress=False, **solo, **server.settings)
    watch(page, run)
    expect(shown(page, "The gain is 6.")).to_be_visible()
    expect(shown(page, "Submission 1 of team 0 failed “one score”.")).to_be_visible()
    patch = page.locator(".pt-files")
    expect(patch).to_contain_text("+# line 200")
    assert patch.bounding_box()["height"] > 0.8 * page.viewport_size["height"]
    patch.evaluate("box => { box.scrollTop = 300 }")

    enter(page, {"Branch": "cheaper"})
    page.get_by_role("button", name="Create branch").dblclick()
    expect(shown(page, "Created the branch cheaper.")).to_be_visible()
    assert "+COST = 4" in git(repo, "show", "cheaper")
    page.context.grant_permissions(["clipboard-read"])
    press(page, "Copy the summary")
    assert page.evaluate("navigator.clipboard.readText()") == run.best.summary
    tab(page, "Agents")
    expect(shown(page, re.compile("^ended: |^finished$"))).to_be_visible()
    assert patch.evaluate("box => box.scrollTop") == 300
    expect(page.locator(".pt-error:visible")).to_have_count(0)
    tab(page, "Leaderboard")
    picture(page, "result", "solver: finished")


def a_tournament_is_followed(page, server):
    """Its first cut is a tie, and its next two are closer together than their labels are wide."""
    hinted, ending = threading.Event(), threading.Event()

    def script(request):
        if len(server.requests) > 4 * 12:
            (ending if "onerror" in request.text else hinted).wait(120)
        return call("submit", answer=str(1.2345 + (request.step > 10) * len(server.requests)))

    server.script = script
    server.requests.clear()
    shape = {"teams": 4, "team_size": 1, "schedule": "tournament", "cuts": [0.5, 0.55, 0.6]}
    priced = server.settings | {"price": (0, 1000), "max_tokens": 300, "concurrency": 2}
    run = pt.start(count_task(), max_steps=20, minutes=60, **shape, **priced)
    watch(page, run)
    expect(shown(page, "Cut 1, at 50% of the limit, pruned nobody.")).to_be_visible()
    expect(shown(page, "A tie with team 1, at 1.2345, spared teams 2 and 3.")).to_be_visible()
    expect(shown(page, "4 (3 new)")).to_be_visible()
    expect(
        shown(page, re.compile("2 calls at once.*“Minutes”.*concurrency under “Tuning”"))
    ).to_be_visible()
    chart = page.locator(".pt-lab svg.marks:visible", has_text="tournament of 4 seats")
    assert overlapping_labels(chart) == []

    hint = page.get_by_placeholder("A hint for the agents")
    hint.fill(HOSTILE)
    page.get_by_role("button", name="Send to all teams").dblclick()
    expect(shown(page, "Sent.")).to_be_visible()
    hinted.set()
    expect(shown(page, "Hint 1, to all teams, heard by 4 agents")).to_be_visible()
    shown(page, "pruned at cut 2").click()
    expect(shown(page, "pruned at cut 2. Team")).to_be_visible()
    hint.fill("Too late.")
    press(page, "Send to this team")
    expect(refusal := shown(page, "was pruned, and will not work again")).to_be_visible()
    assert abs(refusal.bounding_box()["y"] - hint.bounding_box()["y"]) < 60
    expect(shown(page, "Sent.")).to_have_count(0)
    picture(page, "tournament", "task: running")
    shown(page, "4 (3 new)").click()
    expect(refusal).to_have_count(0)
    ending.set()
    return run


def test_a_repository_a_tournament_and_a_resume(page, server):
    """They share one test, since JupyterLab takes longer to start than they do to run."""
    ends_in_a_branch(page, server)
    run = a_tournament_is_followed(page, server)

    expect(field(page, "Server")).to_have_attribute("placeholder", re.compile("now http://127"))
    enter(page, {"Steps": "21"})
    page.get_by_role("button", name="Resume").dblclick()
    expect(field(page, "Steps")).to_have_attribute("placeholder", "now 21")
    expect(page.locator(".pt-error:visible")).to_have_count(0)
    assert len(run.steps) == 4 * 21
    tab(page, "Agents")
    expect(shown(page, re.compile(r"from team \d, cut 3"))).to_be_visible()
    picture(page, "resumed", "task: finished")
