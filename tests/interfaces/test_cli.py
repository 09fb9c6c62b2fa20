"""The installed `parallel-teams` command."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from helpers import ROOT, Fault, search_here, until
from ipywidgets import HTML

import parallel_teams as pt
from parallel_teams.cli import _parser, main
from parallel_teams.launch.changes import check_changes
from parallel_teams.launch.record import manifest_of
from parallel_teams.runs.as_code import as_code
from parallel_teams.runs.folder import RunFolder
from parallel_teams.settings.resolve import resolve
from parallel_teams.util.errors import SetupError
from parallel_teams.util.messages import Command, Message, Setting
from parallel_teams.util.wording import SWITCHES, in_flags
from parallel_teams.widgets.form import _code
from parallel_teams.widgets.parts import errors_in
from parallel_teams.widgets.plan import three_shapes

BIN = Path(sys.executable).parent


def cli(*words, code=0):
    done = subprocess.run([BIN / "parallel-teams", *words], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


@pytest.fixture(name="cli", params=["here", pytest.param("installed", marks=pytest.mark.slow)])
def either_cli(request, capfd):
    """`cli`, and first the same in this process, which saves a second of imports a command."""

    def here(*words, code=0):
        try:
            returned = main(words)
        except SystemExit as refusal:
            returned = refusal.code
        out, err = capfd.readouterr()
        assert returned == code, err
        assert "Traceback" not in err
        return out + err

    return here if request.param == "here" else cli


def test_init_run_verify_and_report(cli):
    cli("init")
    Path("settings.ini").write_text("[run]\nharness = search\n")
    assert "All the files are there" in cli("init")
    arms = '[{"team_size": 1, "teams": 3}, {"team_size": 2, "teams": 2}]'
    assert "finished" in cli("run", "example_task", "--arms", arms, "--max-steps=4", "--out", "[a]")
    state = json.loads(cli("status", "[a]", "--json"))
    assert [team["steps"] for team in state["teams"]] == [4, 4, 4, 8, 8]
    assert f"valid: {state['best']['score']:.10g}" in cli("verify", "example_task", "[a]/best")
    assert "does not exist" in cli("verify", "example_task", ".", code=1)
    assert "35 steps" in cli("resume", "[a]", "--max-steps", "5")
    assert "can only raise" in cli("resume", "[a]", "--max-steps", "2", code=2)
    copy, removed = cli("pack", "[a]", "copy").splitlines()
    assert len(pt.load(copy).steps) == 35
    assert re.fullmatch(r"Removed for sharing: \d+ paths, 1 private text\.", removed)
    cli("report", "[a]", "--budget", "4")
    assert "teams of 2" in Path("report.html").read_text()
    assert "groundwater" in cli("tasks")


def test_a_patch_is_printed_only_if_it_can_be_read(capsys):
    run = search_here(ROOT / "data/example_task", max_steps=30)
    patch = run.path / "best.patch"
    for text, shown in (("+x\n", True), ("+x\n" * 101, False), ("+" + "x" * 500, False)):
        patch.write_text(text)
        main(["status", str(patch.parent)])
        assert ("+x" in capsys.readouterr().out) == shown


@pytest.mark.slow
def test_a_run_is_stopped_from_another_terminal():
    words = ["run", "groundwater", "--harness", "search", "--minutes", "5"]
    waiting = subprocess.Popen([BIN / "parallel-teams", *words, "--out", "a"])
    folder = cli(*words, "--detach").splitlines()[0]
    until(lambda: Path("a/events.jsonl").exists())
    assert "running" in cli("status", folder)
    assert all("stopped" in cli("stop", each) for each in ("a", folder))
    assert waiting.wait(60) == 3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run groundwatr", "Did you mean 'groundwater'"),
        ("run groundwater --harness search --teams lots", "valid integer"),
        ("run groundwater --max 5", "unrecognized arguments"),
        ("status nowhere", "holds no run.json"),
        ("report nowhere.csv", "does not exist"),
        ("", "COMMAND"),
    ],
)
def test_bad_input_exits_with_2_and_the_cause(cli, words, cause):
    assert cause in cli(*words.split(), code=2)


def test_a_score_file_s_messages_name_flags(capsys):
    Path("a.csv").write_text("k,loss\n2,0.5\n2,\n")
    words = ["report", "a.csv"]
    for more, code, said in [
        ([], 2, "with --column score=NAME."),
        (["--column", "score=loss"], 2, "--column team_size=k"),
        (["--column", "team_size=k"], 2, "set --direction min"),
        (["--direction", "min"], 2, "set --floor to the bad"),
        (["--floor", "9", "--latex", "t.tex"], 0, "^$"),
    ]:
        assert main(words := words + more) == code
        assert re.search(said, capsys.readouterr().err, re.DOTALL)
    assert re.search(
        "Read from.*a.csv.*lower is better", Path("report.html").read_text(), re.DOTALL
    )
    assert "teams of 2 & 2 & 4.75 &" in Path("t.tex").read_text()


def test_feedback_cannot_drive_the_terminal(task_folder):
    (task_folder / "verify.py").write_text(
        "from parallel_teams import Invalid\ndef verify(s): raise Invalid('\\x1b[2Jgone')"
    )
    Path("answer.json").touch()
    assert r"\x1b[2Jgone" in cli("verify", task_folder, ".", code=1)


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", BIN / "parallel-teams", "--help"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "argparse" in loaded
    assert not {"polars", "numpy", "litellm", "altair", "ipywidgets"} & set(loaded)


@pytest.mark.slow
def test_the_code_that_the_lab_shows_starts_the_same_run():
    cli("init")
    task = str(Path("example_task").rename("it's $(a) task"))
    arguments = {"harness": "search", "arms": three_shapes(2, 2, 1), "max_steps": 3, "seed": 4}
    loaded = pt.load_task(task)
    shown = _code(manifest_of(loaded, resolve(arguments)), loaded, Path("runs"))
    call, command = map(html.unescape, re.findall(r"(?s)<pre.*?>(.*?)</pre>", shown))
    exec(call, names := {"pt": pt})
    command += " -p out batch"
    subprocess.run(command, shell=True, check=True, cwd="/", env=os.environ | {"PATH": os.defpath})
    assert pt.load("batch").submissions["score"].equals(names["run"].submissions["score"])


@pytest.mark.docs
def test_a_tournament_runs_from_the_command_line_and_from_papermill():
    cli("init")
    words = ["run", "groundwater", "--harness", "search", "--max-steps", "8", "--budget", "20"]
    said = cli(*words, "--schedule", "tournament", "--cuts", "0.25, 0.5", "--out", "[a]")
    assert "1/4 teams finished, 3 pruned, 160 steps" in said
    assert "search agents cannot read it" in cli("hint", "[a]", "Go west.")
    assert "The files of start_from score" in cli(*words, "--start-from", "[a]")
    cli("report", "[a]", "--budget", "20")
    assert "tournament of 20 seats" in Path("report.html").read_text()

    arguments = {"harness": "search", "max_steps": 8, "budget": 20, "schedule": "tournament"}
    command = as_code(manifest_of(pt.load_task("groundwater"), resolve(arguments)), "papermill")
    for _ in range(2):  # the second time picks the finished run up
        subprocess.run(command.replace("-p resume False", "-p out b"), shell=True, check=True)
    assert pt.load("b").cuts.equals(pt.load("[a]").cuts)


def test_a_packed_run_is_pointed_to_and_a_limit_cannot_be_added():
    shutil.copytree(ROOT / "tests/data/format-3", "unzipped/run")
    with pytest.raises(ValueError, match=r"such as .*unzipped/run"):
        pt.load("unzipped")
    Path("run.zip").touch()
    with pytest.raises(ValueError, match="Unzip it first"):
        pt.load("run.zip")
    with pytest.raises(ValueError, match="cannot add a limit of max_agent_tokens"):
        check_changes(RunFolder(Path("unzipped/run")).manifest(), {"max_agent_tokens": 9})


def test_a_reader_that_leaves_early_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    command = [
        Path(sys.executable).with_name("parallel-teams"),
        "status",
        ROOT / "tests/data/format-3",
    ]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("name", ["max_cost", "out=3", "`out`", "pt.resume"])
def test_a_user_s_text_that_looks_like_a_setting_is_left_alone(name, capsys):
    assert main(["run", name]) == 2
    assert name in capsys.readouterr().err

    Path(name).mkdir()
    assert main(["resume", name]) == 2
    assert f"{name} holds no run.json" in capsys.readouterr().err

    error = SetupError(f"The column {name} is empty. Raise ", Setting("max_cost"), ".")
    assert in_flags(error, ["max_cost", "out"]) == f"The column {name} is empty. Raise --max-cost."
    with errors_in(place := HTML(), {"max_cost": "Max $", "out": "Folder"}):
        raise error
    assert f"The column {name} is empty. Raise “Max $”." in place.value


def test_errors_and_warnings_reach_the_terminal_with_their_settings(monkeypatch, capsys):
    def start(task, **settings):
        warnings.warn(Message("Set ", Setting("hidden", ["a", "b c"]), "."), stacklevel=1)
        raise SetupError("Give ", Setting("price", (1, 2.5)), " to ", Command("resume"), ".")

    monkeypatch.setattr(pt, "start", start)
    assert main(["run", "groundwater"]) == 2
    assert capsys.readouterr().err.splitlines() == [
        "Warning: Set --hidden a --hidden 'b c'.",
        "Error: Give --price '1, 2.5' to parallel-teams resume.",
    ]


def test_a_suggested_switch_is_one_that_the_command_takes():
    suggested = [Setting(name, True) for name in [*SWITCHES, "stream"]]
    suggested += [Setting(name, False) for name in ("auto_setup", "images", "notices", "stream")]
    for setting in suggested:
        words = in_flags(setting, [setting.name]).split()
        given = vars(_parser().parse_args(["run", "groundwater", *words]))[setting.name]
        assert str(given).lower() == str(setting.value).lower()


def test_a_provider_s_refusal_in_mid_run_names_the_flag(server, task, capsys):
    server.script = lambda request: Fault(401, "no")
    assert main(["status", str(server.run(task, max_steps=1).path)]) == 1
    assert "--api-key-env" in capsys.readouterr().err
