"""From a pilot's advice to its launch, in a browser. The model is a scripted server on loopback."""

from pathlib import Path

import pytest
from helpers import call
from playwright.sync_api import expect
from test_lab_browser import enter, field, jupyter, page, picture, press, shown, tab  # noqa: F401

pytestmark = pytest.mark.browser


@pytest.fixture
def pilot(server, task_folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-users-own")
    monkeypatch.setenv("OTHER_KEY", "the-servers-own")
    Path("warm").mkdir()
    Path("warm/answer.json").write_text("700000")
    server.script = lambda request: call("submit")
    model = {"api_key_env": "OTHER_KEY", "temperature": 0.3, "price": (1, 4), "max_tokens": 500}
    arms = [{"teams": 2}, {"teams": 1, "team_size": 2}]
    return server.run(task_folder, arms=arms, max_steps=1, max_cost=3, start_from="warm", **model)


def test_the_advised_run_is_the_pilot_in_a_new_shape(pilot, page, server):  # noqa: F811
    tab(page, "Watch")
    press(page, "Set up this run")
    expect(shown(page, f"The other settings came from {pilot.path.name}")).to_be_visible()
    expect(field(page, "Key name")).to_have_value("OTHER_KEY")
    expect(field(page, "Tuning")).to_have_value("temperature = 0.3\nmax_tokens = 500")
    expect(field(page, "Max $")).to_have_value("1.5")  # for two agents of the pilot's four
    picture(page, "set-up")

    enter(page, {"Price": "", "Max $": "$0.004"})
    expect(shown(page, "Cost ceiling: $0.004.")).to_be_visible()
    press(page, "Start this shape")
    expect(refusal := shown(page, "“Max $” needs a price")).to_be_visible()
    picture(page, "set-up-refused")
    enter(page, {"Price": "$10, $50", "Max $": "$2"})
    expect(shown(page, "Cost ceiling: $2.00.")).to_be_visible()
    expect(refusal).to_have_count(0)

    server.requests.clear()
    press(page, "Start this shape")
    expect(shown(page, "spent of $2.00")).to_be_visible()
    expect(shown(page, "guess: finished")).to_be_visible()
    seen = {(each.headers["Authorization"], each.body["temperature"]) for each in server.requests}
    assert seen == {("Bearer the-servers-own", 0.3)}
