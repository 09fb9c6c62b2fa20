"""The launch form, filled in from a pilot. The models are scripted servers on loopback."""

import html
import re
import shlex
import subprocess
from pathlib import Path

import polars as pl
import pytest
from helpers import ScriptedServer, call, hill_task, search_here, until

import parallel_teams as pt
from parallel_teams.starter import make_demo
from parallel_teams.widgets.advice_box import AdviceBox
from parallel_teams.widgets.fields import OTHER, PILOTS_TASK, REPO, SEARCH
from parallel_teams.widgets.form import Form
from parallel_teams.widgets.parts import RenderThread, RunPicker


class Desk:
    """A form and a box of advice, with the clicks that a user would make."""

    def __init__(self, folder="runs"):
        self.render, self.started = RenderThread(tick=lambda: None), []
        self.form = Form(RunPicker(Path(folder).resolve()), self.render, self.started.append)
        self.fields, self.box = self.form.fields, AdviceBox(self.render, self.form.prepare, {})
        self.render.start()
        self.redraw()

    def redraw(self):
        self.render.submit(self.form.refresh)
        self.render.settle()
        assert not self.render.problem.value

    def set_up(self, teams, budget=2, **options):
        self.box.show(pt.recommend(teams, budget, **options))
        self.box.chosen.click()
        self.redraw()

    def press_start(self):
        self.form.buttons.start.click()
        until(lambda: not self.form.buttons.start.disabled, 120)
        self.redraw()

    def start(self):
        assert not self.form.problem.value
        self.press_start()
        assert not self.form.refused.text.value
        return pt.load(self.started[-1]).wait(progress=False)

    def code(self):
        self.redraw()
        pieces = re.findall(r"<pre[^>]*>(.*?)</pre>", self.form.code.value, re.S)
        return [html.unescape(each) for each in pieces]


@pytest.fixture
def desk():
    desk = Desk()
    yield desk
    desk.render.close()


def sent(requests):
    """All that a server sees, but for the messages after the agent's first."""
    return {
        repr([each.headers.get("Authorization"), each.body]) for each in requests if each.step == 1
    }


@pytest.mark.slow
def test_the_new_run_sends_the_winners_requests_and_has_its_files(
    desk, server, task_folder, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "the-users-own")
    monkeypatch.setenv("OTHER_KEY", "the-servers-own")
    Path("warm").mkdir()
    Path("warm/answer.json").write_text("700000")
    profile = f"[model.far]\nmodel = openai/own\napi_base = {server.settings['api_base']}\n"
    Path("settings.ini").write_text(f"{profile}api_key_env = OTHER_KEY\ntemperature = 1\n")
    server.play(call("bash", command="cat answer.json notes.txt"), call("submit"))
    winner = {"model": "far", "temperature": 0.3, "price": (1.2345678, 4), "extra": {"user": "x"}}
    with ScriptedServer() as loser:
        rival = {"model": "openai/own", "api_base": loser.settings["api_base"], "price": (1, 4)}
        rival["api_key_env"] = "OTHER_KEY"
        settings = {"start_from": "warm", "prompts": {"begin": "Go 🚀\nnow."}, "max_steps": 2}
        arms = [{"model": rival}, {"model": winner}]
        pilot = pt.run(task_folder, arms=arms, max_cost=3, progress=False, **settings)
        before, results = sent(server.requests), {each.last for each in server.requests}
        assert any("700000start here" in each for each in results)
        server.requests.clear()
        loser.requests.clear()

        Path("settings.ini").write_text("[run]\ntop_p = 0.5\nnotices = true\n")
        desk.set_up(pilot.teams, pilot.teams["cost"][1] * 1.5, unit="dollars")
        assert "not the same" not in desk.form.summary.value
        assert "other values" not in desk.form.summary.value
        assert "temperature = 0.3" in desk.fields.tuning.text.value
        assert "start_from = " in desk.fields.others.text.value
        desk.fields.limits["max_cost"].value = "$1.50"  # the share that the pilot's agent was told
        run = desk.start()
        assert not loser.requests
    assert sent(server.requests) == before
    assert "the-servers-own" in repr(before)
    assert {each.last for each in server.requests} == results
    assert run.teams["cost"].to_list() == [pilot.teams["cost"][1]]

    Path("warm/answer.json").write_text("5")
    desk.set_up(pilot.teams, 1, unit="dollars")
    assert "starting files are not the same" in desk.form.summary.value


@pytest.mark.slow
def test_an_advisor_on_another_server_never_gets_the_workers_key(
    desk, server, task_folder, monkeypatch
):
    monkeypatch.setenv("OUR_KEY", "for-the-workers")
    with ScriptedServer() as other:
        arms = [{"model": server.settings | {"api_key_env": "OUR_KEY"}}]
        rounds = {"protocol": "rounds", "round_steps": 3, "advisor": other.settings}
        pilot = pt.run(task_folder, arms=arms, max_steps=1, progress=False, **rounds)
        before = sent(other.advice)
        other.advice.clear()
        desk.set_up(pilot.teams, budget=1)
        assert "round_steps=3" in desk.code()[0]
        desk.start()
        assert sent(other.advice) == before
        assert "for-the-workers" not in repr(before)
    assert {each.headers["Authorization"] for each in server.requests} == {"Bearer for-the-workers"}


@pytest.mark.slow
def test_a_repository_keeps_its_commit_its_hidden_files_and_its_other_options(desk, server):
    repo = make_demo(Path("repo"))
    Path("answers, all.txt").write_text("42")
    options = {"hidden": [Path("answers, all.txt").resolve()], "timeout": 77, "auto_setup": False}
    task = pt.Task.from_repo(repo, instruction="Write.", test="python -m unittest", **options)
    pilot = server.run(task, max_steps=1)
    subprocess.run(
        shlex.split("git -c user.name=a -c user.email=a@b.c commit -qm later --allow-empty"),
        cwd=repo,
        check=True,
    )
    desk.set_up(pilot.teams)
    assert desk.fields.task.value == PILOTS_TASK
    assert "not the same" not in desk.form.summary.value
    assert desk.code()[0].splitlines()[0] == pilot.as_code().splitlines()[0]


def test_nothing_is_left_from_an_earlier_set_up_and_the_seed_is_new(desk):
    first = search_here("relay", max_steps=2, seed=0, copy_probability=0.4)
    desk.fields.limits["max_cost"].value, desk.fields.limits["minutes"].value = "9", "3"
    desk.set_up(first.teams)
    task, arguments = desk.fields.arguments(comparing=False)
    assert (task, arguments["seed"], arguments["copy_probability"]) == ("relay", 1, "0.4")
    assert not arguments.keys() & {"max_cost", "minutes"}

    desk.set_up(search_here(hill_task(), max_steps=1).teams)
    assert "does not hold all of its task" in desk.form.problem.value
    assert "run = pt.run(task, teams=2, team_size=1," in desk.code()[0]
    assert desk.fields.task.value == OTHER
    assert "copy_prob" not in desk.fields.others.text.value


@pytest.mark.slow
def test_a_pilot_that_money_stopped_keeps_its_own_limits(desk, server, task_folder):
    pilot = server.run(task_folder, max_steps=900, price=(0, 100), max_tokens=20, max_cost=0.011)
    assert pilot.status == "stopped"
    desk.set_up(pilot.teams, budget=3)
    limits = {name: each.value for name, each in desk.fields.limits.items() if each.value}
    assert limits == {"max_steps": "900", "max_cost": "0.033"}
    assert "scaled to the advised number of agents" in desk.form.summary.value
    assert "Money stopped the pilot" in desk.form.summary.value
    assert "Cost ceiling: $0.033." in desk.form.summary.value

    Path("settings.ini").write_text("[model.mine]\nmodel = openai/gpt-5.5\n")
    desk.redraw()
    desk.fields.player.value = "mine"
    assert "model='openai/gpt-5.5'" in desk.code()[0]
    assert "api_base" not in desk.code()[0]
    assert "max_tokens" not in desk.code()[0]


@pytest.mark.slow
def test_a_mixed_team_keeps_each_members_server(desk, server, task_folder):
    members = [server.settings | {"temperature": 0.1}, server.settings | {"model": "hosted_vllm/b"}]
    pilot = pt.run(task_folder, model=members, max_steps=1, progress=False)
    desk.set_up(pilot.teams, budget=4)
    assert desk.fields.arguments(comparing=False)[1]["model"] == members
    assert not desk.form.problem.value
    assert "other values" not in desk.form.summary.value


@pytest.mark.slow
def test_a_bracket_keeps_its_cuts_and_every_seat(desk):
    settings = {"schedule": "halving", "cuts": [0.5], "keep": 0.4, "max_steps": 4}
    desk.set_up(search_here("relay", budget=11, **settings).teams, budget=11)
    assert "budget=11," in desk.code()[0]
    assert "schedule='halving', cuts=[0.5], keep=0.4" in desk.code()[0]
    desk.fields.schedule.value = "fixed"
    assert "cuts" not in desk.code()[0]


def test_a_table_of_scores_does_not_inherit_a_server(desk):
    desk.fields.model["api_base"].value = "http://127.0.0.1:1/v1"
    desk.fields.tuning.text.value = "top_p = 0.5"
    desk.set_up(pl.DataFrame({"score": [1, 2], "model": "openai/gpt-5.5"}))
    assert "Choose a “Task”" in desk.form.problem.value
    desk.fields.task.value = "relay"
    desk.redraw()
    assert not desk.fields.arguments(comparing=False)[1].keys() & {"api_base", "top_p"}
    assert "do not say all that was run" in desk.form.summary.value


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ({"max_cost": "two"}, "“Max $”: “two” is not an amount"),
        ({"max_cost": "1,250"}, "“Max $” takes one amount"),
        ({"price": "$1, lots"}, "“Price”: “$1, lots” is not an amount"),
        ({"tuning": "top_p = 7"}, "top_p under “Tuning”: Input should be"),
        ({"tuning": 'extra = {"user": "[removed]"}'}, "record lacks some of extra under “Tuning”"),
        ({"max_cost": "$1,5"}, "“$1,5” is unclear"),
        ({"others": "notice = true"}, "“Also”: Unknown setting 'notice'. Did you mean"),
    ],
)
def test_a_mistake_is_named_by_its_control(desk, typed, said):
    fields = desk.fields
    fields.player.value, fields.model["model"].value = OTHER, "openai/gpt-5.5"
    boxes = {"tuning": fields.tuning.text, "others": fields.others.text}
    for name, text in typed.items():
        (fields.limits | fields.model | boxes)[name].value = text
    desk.redraw()
    assert said in html.unescape(desk.form.problem.value)


def test_a_refusal_goes_when_a_field_changes(desk):
    desk.fields.player.value = OTHER
    desk.press_start()
    assert "name" in desk.form.refused.text.value
    desk.fields.player.value = SEARCH
    assert not desk.form.refused.text.value


def test_the_code_launches_into_the_labs_folder():
    desk = Desk("elsewhere")
    python, command = desk.code()
    desk.render.close()
    assert f"out='{Path('elsewhere').resolve()}/groundwater-" in python
    assert f"-r out {Path('elsewhere').resolve()}/groundwater-" in command
    assert re.search(r"groundwater-[\w-]+", python)[0] not in command  # so both can be run


@pytest.mark.docs
def test_the_command_runs_with_an_emoji_in_the_goal_and_lands_in_the_labs_folder(server):
    desk, goal = Desk("elsewhere"), "Écris-les 🚀\nvite, s'il te plaît."
    fields = desk.fields
    fields.task.value, fields.folder.value = OTHER, str(make_demo(Path("repo")))
    Path("repo/task.toml").unlink()
    desk.redraw()
    assert f"Set “Task” to “{REPO}”" in desk.form.problem.value
    fields.task.value, fields.player.value = REPO, OTHER
    fields.repo.texts["instruction"].value = goal
    fields.repo.texts["test"].value = "python -m unittest"
    for name, text in server.settings.items():
        fields.model[name].value = text
    fields.teams.value = fields.team_size.value = 1
    fields.limits["max_steps"].value = "1"
    command = desk.code()[1]
    desk.render.close()
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert any(goal in message["content"] for message in server.requests[0].messages)
    assert len(list(Path("elsewhere").iterdir())) == 1
    assert not Path("runs").exists()
