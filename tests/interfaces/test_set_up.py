"""The launch form, filled in from a pilot."""

from pathlib import Path

import pytest
from helpers import count_task

import parallel_teams as pt
from parallel_teams.runs.folder import RunFolder
from parallel_teams.widgets.advice_box import AdviceBox
from parallel_teams.widgets.fields import Fields, fill
from parallel_teams.widgets.form import Form
from parallel_teams.widgets.parts import RenderThread, RunPicker


@pytest.mark.slow
@pytest.mark.parametrize("in_an_arm", [False, True])
def test_the_pilots_server_gets_its_own_key_and_never_the_providers(server, monkeypatch, in_an_arm):
    monkeypatch.setenv("OPENAI_API_KEY", "the-users-own")
    monkeypatch.setenv("OTHER_KEY", "the-servers-own")
    model = {"model": "openai/own", "api_base": server.settings["api_base"]}
    model |= {"api_key_env": "OTHER_KEY"}
    settings = {"arms": [{"model": model}]} if in_an_arm else model
    pilot = pt.run(count_task(), max_steps=1, progress=False, **settings)

    fields = Fields(seed=0)
    arm = {"teams": 1, "team_size": 1, "model": "openai/own"}
    fill(fields, arm, {"max_steps": 1}, RunFolder(pilot.path).manifest())
    server.requests.clear()
    pt.run(count_task(), progress=False, **fields.arguments(comparing=False)[1])
    assert [each.headers["Authorization"] for each in server.requests] == ["Bearer the-servers-own"]


@pytest.mark.slow
def test_a_pilots_advisor_keeps_its_server_and_its_rounds_their_length(server):
    advisor = {"model": "hosted_vllm/wiser", "api_base": server.settings["api_base"]}
    pilot = server.run(count_task(), protocol="rounds", round_steps=3, advisor=advisor, max_steps=1)

    render = RenderThread(tick=lambda: None)
    form = Form(RunPicker(Path("runs")), render, started=None)
    box = AdviceBox(render, form.prepare, {})
    box.show(pt.recommend(pilot.teams, budget=2), pilot.teams)
    render.start()
    box.chosen.click()
    render.settle()
    render.close()
    form.fields.task.value = "relay"
    form.refresh()
    assert not form.problem.value
    assert "round_steps=3" in form.code.value
    assert "hosted_vllm/wiser" in form.code.value

    server.advice.clear()
    server.run(count_task(), **form.fields.arguments(comparing=False)[1])
    assert {r.body["model"] for r in server.advice} == {"wiser"}
