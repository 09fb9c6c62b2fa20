"""Bad input stops before any agent starts, says the cause and what to do, and leaves nothing."""

import socket
from pathlib import Path

import pytest
from helpers import Fault, count_task, hill_task, search

import parallel_teams as pt
from parallel_teams.launch.record import manifest_of
from parallel_teams.launch.start import new_folder
from parallel_teams.settings.resolve import resolve
from parallel_teams.util.errors import SetupError


@pytest.fixture(autouse=True)
def nothing_is_left(server):
    yield
    assert not Path("runs").exists()
    assert not server.requests


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teams": 0}, "teams: Input should be greater than 0"),
        ({"team_size": 2.5}, "team_size: Input should be a valid integer"),
        ({"teams": 10**9}, "100,000 agents at most"),
        ({"team_sise": 3}, "Did you mean 'team_size'"),
        ({"protocol": "fourm"}, "Did you mean 'forum'"),
        ({"sandbox": "docker"}, "Choose from: bubblewrap, container, landlock, none"),
        ({"minutes": -1}, "minutes: Input should be greater than 0"),
        ({"arms": []}, "at least 1 item"),
        ({"arms": {"teams": 2}}, "arms must be a list"),
        ({"arms": [{"size": 2}]}, "Arm 0: Unknown setting 'size'"),
        ({"arms": [{"teams": 2}], "teams": 2}, "not both"),
        ({"team_size": 4, "max_live_agents": 3}, "at least 4"),
        ({"model": "gpt-4o"}, "uses no model"),
        ({"max_cost": 5}, "set max_steps or `minutes`"),
        ({"copy_probability": 2}, "less than or equal to 1"),
    ],
)
def test_wrong_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        search("groundwater", **settings)


def test_wrong_task_harness_or_no_model():
    with pytest.raises(ValueError, match="Did you mean 'groundwater'"):
        search("groundwatr")
    with pytest.raises(ValueError, match="is not a task"):
        search(".")
    with pytest.raises(ValueError, match="Did you mean 'search'"):
        pt.run("groundwater", harness="serach")
    with pytest.raises(ValueError, match="No model is named"):
        pt.run("groundwater")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def verify(s)\n  return 1", r"verify.py, line 1: expected ':'"),
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def score(s): return 1", "must define a function `verify"),
        ("import os; os._exit(3)", "exit code 3"),
        ("def verify(s): return undefined", "'undefined' is not defined"),
        ("def verify(): return 1", "must take one argument"),
    ],
)
def test_a_broken_verifier(server, task_folder, source, message):
    (task_folder / "verify.py").write_text(source)
    with pytest.raises(ValueError, match=message):
        pt.start(task_folder, **server.settings)
    assert not server.probes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "gtp-4o"}, "Unknown model 'gtp-4o'"),
        ({"model": "openai/gpt-4o", "api_base": None}, "Export it as OPENAI_API_KEY"),
        ({"api_key_env": "UNSET_VARIABLE"}, "UNSET_VARIABLE, is not set"),
        ({"max_cost": 5}, "max_cost needs a price"),
        ({"max_cost": 0.001, "price": (10, 10)}, "max_cost is too low"),
        ({"max_cost": 5, "price": (0, 0)}, "never reaches max_cost"),
        ({"model": "local/absent.gguf", "api_base": None}, "no model file"),
    ],
)
def test_a_wrong_model_costs_no_call(server, task, settings, message):
    with pytest.raises(ValueError, match=message):
        server.run(task, **settings)
    assert not server.probes


def test_a_cap_with_no_price_is_refused_before_the_verifier_is_tried(server, task_folder):
    tried = Path("tried").absolute()
    source = f"def verify(submission):\n    open({str(tried)!r}, 'w').close()\n    return 1\n"
    (task_folder / "verify.py").write_text(source)
    with pytest.raises(ValueError, match="max_cost needs a price"):
        server.run(task_folder, max_cost=5)
    assert not tried.exists()
    with pytest.raises(ValueError, match="max_cost is too low"):
        server.run(task_folder, max_cost=0.001, price=(10, 10))
    assert tried.exists()


def test_an_unreachable_server(task):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        with pytest.raises(ValueError, match=r"Cannot reach api_base.*Start the server"):
            pt.start(task, model="hosted_vllm/qwen", api_base=address)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Fault(401, "no"), "Check the key"),
        (Fault(404, "The model does not exist"), "Check the model's name"),
        (Fault(500, "tools param requires --jinja flag"), 'tool_calls="json"'),
    ],
)
def test_a_server_that_refuses(server, task, fault, message):
    server.probe = lambda request: fault
    with pytest.raises(ValueError, match=message):
        server.run(task)


def test_a_server_without_tool_calls_through_the_real_runner(server, task):
    server.probe = lambda request: Fault(400, '"auto" tool choice requires a parser')
    with pytest.raises(ValueError, match=r"(?s)--enable-auto-tool-choice.*requires a parser"):
        pt.start(task, **server.settings)
    assert len(server.probes) == 1


def test_a_server_without_token_counts_cannot_enforce_a_budget(server, task):
    server.usage = None
    with pytest.raises(ValueError, match="reports no token counts"):
        server.run(task, max_agent_tokens=1000)


def test_an_out_that_is_taken_is_untouched():
    def snapshot():
        return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    search(hill_task(), max_steps=1, out="first")
    Path("notes").mkdir()
    Path("notes/thesis.tex").write_text("years of work")
    before = snapshot()
    for out, message in [
        ("first", "already holds a run"),
        ("notes", "not an empty folder"),
        ("notes/thesis.tex", "not an empty folder"),
        ("notes/thesis.tex/run", "Cannot make a run"),
    ]:
        with pytest.raises(ValueError, match=message):
            search(hill_task(), out=out)
    assert snapshot() == before


@pytest.mark.slow
def test_a_refused_launch_leaves_its_out_usable():
    Path("mine").mkdir()
    with pytest.raises(ValueError, match="broke on a trial"):
        search(hill_task(verify=lambda submission: None), out="mine")
    assert search(hill_task(), max_steps=1, out="mine").status == "finished"


def test_a_need_is_refused_before_the_run(server):
    with pytest.raises(ValueError, match="gpus = 1"):
        pt.start(count_task(verifier={"gpus": 1}), **server.settings)


def test_a_reply_that_may_fill_the_window_is_refused(server):
    with pytest.raises(SetupError, match="leaves no room for a history"):
        server.run(count_task(), max_steps=1, context=8192, max_tokens=8000)


def test_launches_in_one_second_get_folders_of_their_own():
    assert len({new_folder(count_task()) for _ in range(5)}) == 5


def test_the_way_of_calling_tools_sets_runs_apart():
    settings = resolve({"model": "openai/a", "tool_calls": "json"})
    manifest = manifest_of(count_task(), settings)
    assert manifest.tuning == {"tool_calls": "json"}
