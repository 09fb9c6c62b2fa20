"""A submission is a change, whatever the files are called and however large the repository is."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from helpers import call, needs_bubblewrap, results
from repos import SOLVER, after, commit, git, make_repo, rehearse, solver_task

import parallel_teams as pt
from parallel_teams.repo.built import Built
from parallel_teams.util.errors import SetupError
from parallel_teams.util.files import REMOVED
from parallel_teams.util.hardware import usable_cores

CHEAPER = "sed -i s/10/4/ src/solver/__init__.py"
NAMES = ["Shot 1.02\u202fPM.png", "a\u00a0b", "a\tb", "a\nb", os.fsdecode(b"caf\xe9")]


def quick_task(repo, **settings):
    score = "sed -n 's/COST = //p' src/solver/__init__.py | tr -d '\\r'"
    editable = ["src", "src/solver/__init__.py"]
    return solver_task(repo, **{"test": None, "score": score, "editable": editable} | settings)


def winner(server, task, command):
    server.play([call("bash", command=command), call("submit")])
    return (run := server.run(task, max_steps=1)), run.best


@pytest.mark.slow
def test_any_committed_name_can_be_kept_changed_and_deleted(server):
    repo = make_repo(SOLVER | {f"src/{kind}/{n}": "1\n" for n in NAMES for kind in ("a", "b", "c")})
    work = f'{CHEAPER}; rm src/c/*; for f in src/b/*; do echo 2 > "$f"; done; cp -r src/a outside'
    run, best = winner(server, quick_task(repo), work)
    assert "outside/caf\\\\udce9" in results(run)[-1]
    assert len(git(repo, "diff", "--name-only", "HEAD", best.apply()).splitlines()) == 11
    assert sorted(file.name for file in (best.path / "src/a").iterdir()) == sorted(NAMES)
    assert best._repr_html_().encode()


@pytest.mark.parametrize("prefix", ["", "lib/"])
@pytest.mark.slow
def test_crlf_is_in_the_checkout_and_not_in_the_branch(server, prefix):
    repo = make_repo({prefix + name: text for name, text in SOLVER.items()})
    commit(repo, {f"{prefix}src/mixed.bat": b"a\r\nb\n"})
    (repo / ".gitattributes").write_text("*.py eol=crlf\n*.bat text=auto eol=crlf\n")
    git(repo, "add", ".gitattributes")
    git(repo, "commit", "--quiet", "--message=Ends")
    task = quick_task(repo / prefix)
    score = "grep -c $'\\r' src/solver/__init__.py"
    assert pt.verify(quick_task(repo / prefix, score=score), repo / prefix).score == 5

    work = f"git status -s; {CHEAPER}; printf 'new.py\\r\\n' | tee src/new.py >> src/mixed.bat"
    run, best = winner(server, task, work)
    assert results(run)[0] == "[exit code 0]"
    branch = best.apply()
    assert git(repo, "diff", "--shortstat", "HEAD", branch).split()[::3] == [
        "3",
        "3",
        "deletion(-)",
    ]
    assert git(repo, "show", f"{branch}:{prefix}src/new.py") == "new.py\n"
    assert git(repo, "show", f"{branch}:{prefix}src/mixed.bat") == "a\r\nb\nnew.py\r\n"
    assert pt.verify(quick_task(repo / prefix, score=score), best.path).score == 5


@pytest.mark.slow
def test_a_latin_1_letter_leaves_a_one_line_patch(server, capsys):
    repo = make_repo(SOLVER | {"src/solver/__init__.py": b"# caf\xe9\nCOST = 10\n"})
    run, best = winner(server, quick_task(repo), CHEAPER)
    assert best.patch.endswith("-COST = 10\n+COST = 4\n")
    print(best.patch)
    git(repo, "apply", run.path / "best.patch")
    assert (repo / "src/solver/__init__.py").read_bytes() == b"# caf\xe9\nCOST = 4\n"
    assert git(repo, "diff", best.apply()) == ""


def test_new_files_that_are_left_out_are_named():
    async def script(actor):
        made = "mkdir build; touch notes.md src/test_new.py src/.env build/x src/kept.py src/a.pyc"
        said = (await after(actor, made))["left_out"]
        assert "to build/, notes.md, src/.env, src/test_new.py are not" in said

    rehearse(quick_task(make_repo()), script)


def test_an_edit_that_keeps_its_size_and_time_is_submitted():
    async def script(actor):
        edit = "f=src/solver/__init__.py; cp -p $f was; sed s/10/11/ was > $f; touch -r was $f"
        assert (await after(actor, edit))["score"] == 11

    rehearse(quick_task(make_repo()), script)


def test_nothing_that_one_verification_does_reaches_the_next():
    score = "ls -A | wc -l; sh src/solver/run.sh"
    task = solver_task(make_repo(), test=None, score=score, editable="src/solver/run.sh")
    vandal = "rm -r README.md .git; mv tests t; ln -s /usr tests; touch a b; chmod 0 src ."

    async def script(actor):
        before = await after(actor, "echo 'find . -type f | wc -l' > src/solver/run.sh")
        await after(actor, f"echo '{vandal}' > src/solver/run.sh")
        again = await after(actor, "echo 'find .  -type f | wc -l' > src/solver/run.sh")
        assert again["score"] == before["score"] > 7

    rehearse(task, script)


@pytest.mark.slow
def test_the_size_limit_is_on_the_change(server, monkeypatch):
    monkeypatch.setattr("parallel_teams.util.files.MAX_BYTES", 2**20)
    repo = make_repo(SOLVER | {"src/table.bin": os.urandom(2**21)})
    grow = call("bash", command="echo >> src/table.bin")
    server.play([call("bash", command=CHEAPER), call("submit"), grow, call("submit")])
    run = server.run(quick_task(repo), max_steps=1, teams=2)

    assert run.submissions["status"].to_list() == ["valid", "invalid"] * 2
    assert "src/table.bin takes the files past the limit" in run.submissions["feedback"][1]
    assert (run.path / "teams/0/team.db").stat().st_size < 2**20
    assert not list(run.path.glob("teams/0/agents/0/.git/objects/pack/*"))
    assert (run.best.path / "src/table.bin").read_bytes() == (repo / "src/table.bin").read_bytes()
    assert list(quick_task(repo).collect(repo)) == [REMOVED]


def test_a_disk_that_cannot_hold_the_workspaces_is_refused(server, monkeypatch):
    repo = make_repo(SOLVER | {"src/table.bin": bytes(2**22)})
    usage = shutil.disk_usage(".")._replace(free=2**28)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr("parallel_teams.repo.task.has_reflinks", lambda *_: False)
    with pytest.raises(SetupError, match=r"for 100 workspaces, and the disk .* has 0.268 GB free"):
        server.run(quick_task(repo), max_steps=1, teams=10, team_size=10)


@pytest.mark.slow
def test_an_agent_starts_when_its_copy_is_ready_and_a_stop_ends_the_copying(server, monkeypatch):
    copy_to, copies, stopped = Built.copy_to, [], threading.Event()

    def slowly(self, workspace):
        if copies:
            assert stopped.wait(30)
            threading.Event().wait(0.5)  # for the runner to see the stop
        copies.append(copy_to(self, workspace))

    def stop(request):
        Path("run/stop").touch()
        stopped.set()
        return call("bash", command="true")

    monkeypatch.setattr(Built, "copy_to", slowly)
    server.script = stop
    run = server.run(quick_task(make_repo()), max_steps=1, team_size=6, out="run")
    assert (run.status, len(copies), server.requests[0].agent) == ("stopped", 2, 0)


@pytest.mark.slow
def test_a_warm_start_takes_a_change_from_a_run_or_from_a_folder(server):
    task = quick_task(repo := make_repo())
    first, _ = winner(server, task, f"{CHEAPER}; rm src/solver/old.py")
    for source, files in [(first.path, 2), (first.best.path, 1)]:
        server.play(call("submit"))
        best = server.run(task, max_steps=1, start_from=source).best
        assert (best.score, best.patch.count("diff --git")) == (4, files)
    assert git(repo, "status", "--short") == ""


def test_a_repository_of_another_user_gets_gits_own_cure(monkeypatch):
    repo = make_repo()
    Path("bin").mkdir()
    refusing = f'#!/bin/sh\nGIT_TEST_ASSUME_DIFFERENT_OWNER=1 exec {shutil.which("git")} "$@"'
    Path("bin/git").write_text(refusing)
    Path("bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    with pytest.raises(SetupError, match=r"safe.directory") as refusal:
        solver_task(repo)
    assert "git init" not in str(refusal.value)


@pytest.mark.slow
@needs_bubblewrap
@pytest.mark.skipif(len(usable_cores()) < 2, reason="one core is for timing")
def test_tests_leave_the_timing_core_free_and_are_not_repeated_for_each_timing(server):
    cores = "grep Cpus_allowed_list /proc/self/status | cut -f2"
    test, score = f"{cores} > tested; date +%N > when", "sh src/solver/run.sh"
    report = f'echo {{\\"score\\": 1, \\"t\\": \\"$(cat tested)\\", \\"s\\": \\"$({cores})\\"}}'
    repo = make_repo(SOLVER | {"src/solver/run.sh": "echo 2$(cat when)"})
    task = solver_task(repo, test=test, score=score, editable="src/solver/run.sh", timed=True)
    run, best = winner(server, task, f"cat > src/solver/run.sh <<'END'\n{report}\nEND")

    used = json.loads(run.submissions["metrics"][0])
    assert used["s"] == str(usable_cores()[0]) != used["t"]
    assert best.improved
    assert best.gain_interval[0] == best.gain_interval[1]  # so `when` was written only once


def test_a_benchmark_is_timed_from_outside_and_a_metric_is_read_by_name():
    repo = make_repo(
        {"pause": "0.3", "train.sh": "echo 'step 1 loss: 9'; echo loss=$(cat pause) ms"}
    )
    given = {"instruction": "x", "editable": "pause"}
    timed = pt.Task.from_repo(repo, benchmark="sleep $(cat pause); echo 0", **given)
    assert (timed.direction, timed.timed) == ("min", True)
    assert pt.verify(timed, repo).score >= 0.3
    named = pt.Task.from_repo(repo, score="sh train.sh", metric="loss", **given)
    assert pt.verify(named, repo).score == pytest.approx(0.0003)


def test_a_score_in_another_unit_than_the_starters_is_invalid(server):
    repo = make_repo({"said": "speed: 2 it/s"})
    task = pt.Task.from_repo(
        repo, instruction="x", editable="said", score="cat said", metric="speed"
    )
    run, best = winner(server, task, "echo 'speed: 9 s/it' > said")
    assert best is None
    assert "the same unit" in run.submissions["feedback"][0]


@pytest.mark.slow
def test_the_starter_is_timed_in_the_same_state_as_a_submission(server):
    """The score is lower once the tests have left their bytecode, and needs a hidden file."""
    score = "test -s secret && if [ -d src/solver/__pycache__ ]; then echo 1; else echo 9; fi"
    repo = make_repo(SOLVER | {"secret": "1"})
    task = solver_task(repo, score=score, editable="src", hidden="secret", timed=True)
    _, best = winner(server, task, "echo '# hi' >> src/solver/__init__.py")
    assert (best.score, best.starter_score, best.improved) == (1, 1, False)


def test_a_timed_task_whose_tests_leave_a_pipe_is_scored():
    repo = make_repo()
    assert pt.verify(quick_task(repo, test="mkfifo pipe", timed=True), repo).score == 10


@pytest.mark.slow
def test_a_file_that_the_setup_rewrites_stays_out_of_the_patch(server):
    task = quick_task(make_repo(), setup="echo $PWD >> src/solver/run.sh")
    run, best = winner(server, task, f"{CHEAPER}; echo >> src/solver/run.sh")
    assert "run.sh" not in best.patch
    assert "src/solver/run.sh are not part" in results(run)[-1]


def test_a_newcomer_starts_from_its_new_teams_change(server):
    def script(request):
        if request.step > 1 or "just joined" in request.text:
            return call("bash", command="git status -s")
        work = next(edits, "true")
        return [call("bash", command=work), call("submit")]

    edits, server.script = iter([f"{CHEAPER}; rm src/solver/old.py"]), script
    shape = {"teams": 2, "budget": 2, "schedule": "tournament", "cuts": [0.5], "max_steps": 2}
    run = server.run(quick_task(make_repo()), **shape)
    seen = results(run, run.best.team, 1)[0].split()
    assert seen[:4] == ["M", "src/solver/__init__.py", "D", "src/solver/old.py"]
