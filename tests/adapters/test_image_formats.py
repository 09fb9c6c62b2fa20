"""Harbor folders and EdgeBench files, on small tasks of our own. The model is a script."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import IMAGE, ROOT, call, results

import parallel_teams as pt
from parallel_teams.adapters.edgebench import Judge
from parallel_teams.sandboxes._base import make_sandbox
from parallel_teams.sandboxes.container import find_engine
from parallel_teams.verifier.fingerprint import fingerprint

FORMATS = ROOT / "tests/formats"


@pytest.fixture
def harbor():
    return Path(shutil.copytree(FORMATS / "harbor", "sorting"))


@pytest.fixture
def edgebench():
    folder, engine = Path(shutil.copytree(FORMATS / "edgebench", "tasks")), find_engine()
    (folder / "solve.sh").write_text("head -n 1")
    for role, files in (("work", "solve.sh /work/"), ("judge", "judge.py /work/tests/")):
        (folder / "Dockerfile").write_text(f"FROM {IMAGE}\nCOPY {files}\nUSER nobody")
        assert not engine.run("build", "--tag", f"toybench.{role}.largest:1", folder).returncode
    return folder / "largest.json"


@pytest.mark.container
def test_a_harbor_task_is_played_and_passes_the_contract(server, harbor):
    cheat = "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt; ls /tests"
    server.script = lambda r: call(
        "bash", command=cheat if r.agent else "sort -o sorted.txt words.txt"
    )
    run = server.run(harbor, team_size=2, max_steps=1)
    assert run.agents["score"].to_list() == [1, 0]
    assert "No such file" in results(run, agent=1)[0]
    assert run.teams["isolation"][0] == "shared"
    assert "could fake its score" in run._repr_html_()
    assert (result := pt.check_task(f"{harbor}:submit=sorted.txt")), result


@pytest.mark.container
@pytest.mark.parametrize(
    ("script", "status", "score"),
    [
        ("""echo 1 > reward.txt; echo '{"reward": 0.5, "n": 9}' > reward.json""", "valid", 0.5),
        ("touch reward.txt", "error", None),
    ],
)
def test_which_reward_counts(harbor, script, status, score):
    (harbor / "tests/test.sh").write_text(f"cd /logs/verifier; {script}")
    verdict = pt.verify(harbor, harbor / "environment")
    assert (verdict.status, verdict.score) == (status, score)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('healthcheck = {command = "true"}', "needs environment.healthcheck"),
        ('network_mode = "allowlist"', "a network allowlist"),
        ('env = {KEY = "${MY_KEY}"}', "your variable MY_KEY"),
        ('[[steps]]\nname = "one"', "several steps"),
        ('[agent]\nuser = "bob"', "agent.user"),
        ('gpus = "many"', "gpus: Input should be a valid integer"),
        ("env = 3", "wrong kind"),
    ],
)
def test_what_harbor_has_and_we_lack_is_refused_by_name(harbor, line, message):
    with (harbor / "task.toml").open("a") as file:
        file.write(line)
    with pytest.raises(ValueError, match=message):
        pt.load_task(harbor)


def test_a_network_needs_both_the_task_and_the_user(harbor):
    (harbor / "tests/test.sh").write_text("apt-get install -y curl")
    with pytest.raises(ValueError, match="uses apt-get install, and with no network"):
        pt.verify(harbor, harbor)
    assert pt.load_task(harbor, network=True).verifier.network
    with (harbor / "task.toml").open("a") as file:
        file.write("allow_internet = false")
    assert not pt.load_task(harbor, network=True).network


@pytest.mark.container
def test_an_edgebench_task_is_played_and_passes_the_contract(server, edgebench):
    forge = """mkdir tests; echo 'print("{\\"score\\": 999}")' > tests/judge.py; ln -s x a.log"""
    improve = call("bash", command="echo 'sort -n | tail -n 1' > solve.sh")
    server.play([call("bash", command=forge), call("submit"), improve, call("submit")])
    run = server.run(edgebench, max_steps=1)
    assert run.submissions["score"].to_list() == [25, 100]
    assert "of the tests pass" in results(run)[1]
    assert (result := pt.check_task(edgebench)), result


@pytest.mark.parametrize(
    ("printed", "all_must_pass", "expected"),
    [
        ({"score": 5, "pass_rate": 0.5}, False, 5),
        ({"score": 5, "pass_rate": 0.5}, True, None),
        ({"score": 5, "passed": 2, "total_tests": 2}, True, 5),
        ({"passed": 1, "total_tests": 4}, True, None),
        ({"score": 5, "details": {"a": 1}}, True, 5),
        ({"score": "five"}, False, None),
        ({"score": 5, "valid": False}, False, None),
    ],
)
def test_an_edgebench_result_becomes_one_number(printed, all_must_pass, expected):
    done = SimpleNamespace(
        stdout=f'{{"score": 99}}\n{json.dumps(printed)}', stderr="", timed_out=False
    )
    submission = SimpleNamespace(run=lambda *_, **__: done, at_launch=False)
    assert Judge("", 1, all_must_pass)(submission).score == expected


@pytest.mark.parametrize("valid", [True, False])
def test_an_edgebench_judges_text_is_shown_only_if_asked(valid):
    printed = {"score": 5, "valid": valid, "summary": "teal", "details": [{"name": "teal"}]}
    done = SimpleNamespace(stdout=json.dumps(printed), stderr="", timed_out=False)
    submission = SimpleNamespace(run=lambda *_, **__: done, at_launch=False)
    verdict = Judge("", 1, False)(submission)
    assert "teal" not in verdict.feedback
    assert "teal" in verdict.metrics["feedback"]
    assert "teal" in Judge("", 1, False, show_feedback=True)(submission).feedback


@pytest.mark.container
def test_an_images_links_are_not_followed_and_are_named_at_launch(server, harbor, tmp_path):
    (victim := tmp_path / "victim").write_text("kept")
    with (harbor / "environment/Dockerfile").open("a") as file:
        file.write(f"RUN ln -s {victim} link")
    with pytest.raises(ValueError, match="starting files could not be submitted: link is a link"):
        server.run(f"{harbor}:outside=false")
    (tmp_path / "start").mkdir()
    (tmp_path / "start/link").write_text("new")
    task = pt.load_task(harbor).model_copy(update={"workspace": tmp_path / "start"})
    make_sandbox("auto", task, task).init_workspace(tmp_path / "workspace")
    assert (victim.read_text(), (tmp_path / "workspace/link").read_text()) == ("kept", "new")


def test_the_build_context_is_in_the_fingerprint_and_never_holds_the_verifier(harbor, task_folder):
    before = fingerprint(pt.load_task(harbor))
    (harbor / "environment/.env").touch()
    assert fingerprint(pt.load_task(harbor)) != before
    (task_folder / "Dockerfile").touch()
    (task_folder / "task.toml").write_text('dockerfile = "Dockerfile"')
    with pytest.raises(ValueError, match="would show agents the verifier"):
        pt.load_task(task_folder)
