"""Explore in JupyterLab, and the report at a phone's width, in headless Chromium."""

import os
import re
import shutil

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright
from test_lab_browser import enter, field, jupyter, page, picture, press, shown, tab  # noqa: F401

import parallel_teams as pt

pytestmark = pytest.mark.browser
COLLISIONS = """() => [...document.querySelectorAll('g.role-axis-label')].flatMap(axis => {
    const labels = [...axis.children].filter(each => each.getAttribute('opacity') !== '0');
    const boxes = labels.map(each => each.getBoundingClientRect());
    const meet = (a, b) => a.width && a.left < b.right + 2 && b.left < a.right + 2
        && a.top < b.bottom - 2 && b.top < a.bottom - 2;
    return labels.filter((_, n) => n && meet(boxes[n - 1], boxes[n])).map(each => each.textContent);
})"""


def namesakes():
    """Made-up scores in the millions, from teams that cost a fraction of a cent."""
    return pl.DataFrame(
        {"task": "routes", "fingerprint": version, "team_size": size}
        | {"score": 2497300 + 9e4 * (gain * size + n), "cost": 0.0004 * size}
        for version, gain in (("aa11", 3), ("bb22", -1))
        for size in (1, 4)
        for n in range(30)
    )


def test_explore_tells_namesakes_apart_and_its_controls_and_axes_can_be_read(page):  # noqa: F811
    namesakes().write_csv("routes.csv")
    tab(page, "Explore")
    press(page, "A score file")
    enter(page, {"File": "routes.csv"})
    expect(shown(page, "2 tasks are called routes")).to_be_visible()
    for label, said in {"Better is": "as the file says", "Decimal mark": "as it shows"}.items():
        expect(field(page, label).locator("option:checked")).to_contain_text(said)
    enter(page, {"Best possible": "7,000,000", "Budget": "$0.02, $0.05"})
    expect(shown(page, "team sizes at $0.02")).to_be_visible()
    assert page.evaluate(COLLISIONS) == []
    picture(page, "namesakes")
    field(page, "Task").select_option(index=1)
    expect(field(page, "Best possible")).to_have_value("")
    expect(shown(page, "50 solo agents.")).to_be_visible()
    for budget in ("$900.00", "$0.03"):  # the first is beyond the slider's own stops
        enter(page, {"Budget": budget})
        expect(shown(page, f"This is for a budget of {budget}.")).to_be_visible()
    field(page, "Task").select_option(index=0)
    expect(
        shown(page, re.compile(r"best guess is 18 teams of 4|Run 18 teams of 4"))
    ).to_be_visible()
    expect(field(page, "Budget")).to_have_value("$0.03")


def test_the_report_fits_a_phone():
    file = pt.write_report(namesakes(), "report.html", 0.02, unit="dollars")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        phone = browser.new_page(viewport={"width": 360, "height": 740})
        phone.goto(file.absolute().as_uri())
        if folder := os.environ.get("SCREENSHOTS"):
            phone.screenshot(path=f"{folder}/report-phone.png", full_page=True)
        assert phone.evaluate("document.documentElement.scrollWidth") == 360
        assert phone.evaluate(COLLISIONS) == []
        headings = phone.locator("h2").all_inner_texts()
        assert headings == ["routes (version aa11)", "routes (version bb22)"]
        browser.close()
