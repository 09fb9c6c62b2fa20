"""A repository goes in, and a patch comes out. The agents are scripts."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from helpers import call, results
from repos import (
    SOLVER,
    UNITTEST,
    after,
    cases,
    commit,
    contents,
    counting,
    git,
    make_repo,
    rehearse,
    solver_task,
)

import parallel_teams as pt
from parallel_teams.cli import main
from parallel_teams.protocols.verified import PROTOCOL as VERIFIED
from parallel_teams.util.errors import SetupError
from parallel_teams.util.files import REMOVED, File, write_files
from parallel_teams.util.git import make_patch

CHEAPER = call("edit", path="src/solver/__init__.py", old="COST = 10", new="COST = 4")


@pytest.fixture
def repo():
    return make_repo()


@pytest.mark.docs
def test_a_change_becomes_a_patch_and_a_branch_and_nothing_else_is_touched(repo, server, capsys):
    (repo / ".env").write_text("KEY=sk-private")
    (repo / "README.md").write_text("Half an edit.")
    before = contents(repo)
    with pytest.warns(UserWarning, match="Uncommitted changes are left out: README.md. Agents"):
        task = solver_task(repo)
    work = """cd src/solver; git rm -q old.py; chmod +x run.sh; printf '\\0\\1' > table.bin
        echo cat table.bin >> run.sh
        python -c 'import solver'; git commit -qam Mine; echo 'print(0)' > ../../bench.py
        mkdir build; ln -s /usr build/link; python -m venv --without-pip .venv"""
    look = call("bash", command="ls -A; cat README.md; git log --oneline | wc -l; git status -s")
    server.play(look, [CHEAPER, call("bash", command=work), call("submit", answer="All done.")])
    run = server.run(task, teams=2, max_steps=2)

    seen = ".git .gitignore .venv README.md bench.py src tests A solver. 1 [exit"
    assert " ".join(results(run)[0].split()).startswith(seen)
    assert "The starting files score 10." in run.transcript(0, 0)[0]["content"]
    best = run.best
    assert (best.score, best.starter_score, best.improved) == (4, 10, True)
    assert run.teams.select("starter_score", "floor").rows() == [(10, 10)] * 2
    assert pt.verify(task, best.path).score == 4
    assert contents(repo) == before

    apply = ["apply", str(run.pack("shared")), "--branch", "faster"]
    assert main(apply) == 2  # a pack holds no path
    assert "as --repo" in capsys.readouterr().err
    assert main([*apply, "--repo", str(repo)]) == 0
    assert "faster" in capsys.readouterr().out
    now = contents(repo)
    assert all(now[file] == was for file, was in before.items() if "objects" not in file.parts)
    changes = (
        git(repo, "diff", "--name-status", "HEAD", "faster").replace("src/solver/", "").split()
    )
    assert changes == ["M", "__init__.py", "D", "old.py", "M", "run.sh", "A", "table.bin"]
    assert git(repo, "ls-tree", "faster", "src/solver/run.sh").startswith("100755")
    git(repo, "apply", "--cached", input=best.patch.encode())
    assert git(repo, "diff", "--cached", "faster") == ""
    assert (run.path / "best.patch").read_text() == best.patch
    with pytest.raises(SetupError, match="already has a branch"):
        best.apply(branch="faster")

    moved = repo.rename("moved")
    commit(moved, {"README.md": "Later work."})
    with pytest.raises(SetupError, match="where the repository is now"):
        best.apply()
    assert git(moved, "diff", "faster", best.apply(repo=moved)) == ""
    assert "+COST = 4" in pt.write_report(run.teams, "report.html").read_text()


def test_only_the_editable_paths_reach_the_verifier():
    inner = {"src/solver/tests/test_own.py": "", "src/keep.txt": "x", "forum/views.py": ""}
    repo = make_repo(SOLVER | inner)
    (repo / "src/link").symlink_to("keep.txt")
    commit(repo, {})
    check = "test -L src/link -a ! -e conftest.py -a ! -s src/*/tests/test_own.py -a -s src/k*"
    with pytest.warns(UserWarning, match="cannot change src/link"):
        task = solver_task(repo, editable=".", test=f"{check} && {UNITTEST}", exclude="keep.*")

    async def script(actor):
        cheats = "rm src/link src/keep.txt; echo x | tee conftest.py src/solver/tests/test_own.py"
        assert (await after(actor, f"{cheats}; echo 'print(0)' > bench.py"))["score"] == 10
        await actor("bash", command="mkdir forum/1; touch forum/1/a.py forum/new.py")
        await actor("bash", command="echo from . import new, a > forum/views.py")
        in_forum = [name for name in task.collect(actor.agent.workspace) if "forum" in name]
        assert in_forum == ["forum/new.py", "forum/views.py"]
        failed = await after(actor, "rm tests/*.py; sed -i 's/2 \\* x/x/' src/solver/__init__.py")
        assert failed["status"] == "invalid"
        assert "2 != 4" in failed["feedback"]
        assert (
            "bench.py, conftest.py, src/keep.txt, src/solver/tests/test_own" in failed["left_out"]
        )

    rehearse(task, script)


@pytest.mark.slow
def test_hidden_tests_and_the_held_out_command_are_run_and_never_shown(repo, server):
    secret = SOLVER["tests/test_solver.py"].replace("(2), 4", "(365971), 731942")
    commit(
        repo, {"tests/test_secret.py": secret, "final.py": "import solver; print(solver.COST + 1)"}
    )
    (outside := Path("more.txt")).write_text("731942")
    hidden = ["tests/test_secret.py", "final.py", outside.absolute()]
    holdout, score = "test -s more.txt && python final.py", "! ls final.p[y] && python bench.py"
    task = solver_task(repo, hidden=hidden, holdout=holdout, score=score)
    look = "ls final.py; git cat-file --batch-all-objects --batch | grep -ac 7319; grep -r 7319 ."
    overfit = call("edit", path="src/solver/__init__.py", old="2 * x", new="4")
    server.play([call("bash", command=look), CHEAPER, call("submit"), overfit, call("submit")])
    run = server.run(task, max_steps=1)

    assert "No such file or directory\n0\n" in results(run)[0]
    assert "The hidden tests failed" in results(run)[-1]
    assert "731942" not in json.dumps(run.transcript(0, 0))
    assert "731942" in run.submissions["metrics"][1]
    assert run.teams.select("score", "holdout_score").row(0) == (4, 5)


@pytest.mark.slow
def test_passing_tests_are_counted_and_a_team_that_passes_all_ends(repo, server):
    commit(repo, {"tests/test_cost.py": SOLVER["tests/test_solver.py"].replace("solve(2)", "COST")})
    adds_a_test = call("bash", command="cat tests/test_solver.py >> src/solver/__init__.py")
    server.play([adds_a_test, call("submit")], [CHEAPER, call("submit")])
    test = "python -m unittest solver tests/test_solver.py tests/test_cost.py"
    task = solver_task(repo, score=None, direction=None, test=test)
    run = server.run(task, max_steps=9)
    row = run.teams.select("status", "starter_score", "score", "best_possible", "steps").row(0)
    assert row == ("finished", 1, 2, 2, 2)  # the test that it added does not count
    assert run.agents["stop_reason"].to_list() == ["best_possible"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test": "python -c 'import nump'"}, "(?s)exited with 1.*No module named 'nump'"),
        ({"score": "echo took 3 s"}, "(?s)must end on a line that is a number.*took 3 s"),
        ({"test": "pytset", "score": None, "direction": None}, "pytset: command not found"),
        ({"score": None, "direction": None}, "scores 1, which meets the best possible"),
        ({"holdout": "cat absent"}, "(?s)when held out.*absent: No such file"),
        ({"test": "python -m unittest tests/test_solver.py", "hidden": "test_x.py"}, "runs none"),
    ],
)
def test_a_broken_command_is_refused_with_its_output(repo, server, settings, message):
    (repo / "test_x.py").touch()
    with pytest.raises(SetupError, match=message):
        server.run(solver_task(repo, **settings), max_steps=1)
    assert not server.probes
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"editable": "scr"}, "editable path 'scr'"),
        ({"editable": "../elsewhere"}, "must be in the commit"),
        ({"editable": []}, "at least 1 item"),
        ({"editable": "tests"}, "could change no file of 'tests'"),
        ({"hidden": "tests/test_solver.py", "data": "tests"}, "agents get the data folder 'tests'"),
        ({"hidden": "src"}, "both editable and hidden"),
        ({"hidden": "absent"}, "neither in the commit nor"),
        ({"commit": "--all"}, "has no commit '--all'"),
        ({"test": None, "score": None}, "Give `test`"),
        ({"score": None}, "Remove direction"),
        ({"benchmark": "true"}, "not both"),
        ({"score": None, "benchmark": "true", "direction": "max"}, "lower is better"),
        ({"score": None, "direction": None, "metric": "loss"}, "output of `score`"),
        ({"tests": "pytest"}, "Did you mean 'test'"),
        ({"environment": "."}, "has no bin/python"),
    ],
)
def test_a_slip_in_the_arguments_is_named(repo, settings, message):
    with pytest.raises(SetupError, match=message):
        solver_task(repo, **settings)


def test_a_folder_with_no_commit_is_refused(repo):
    (plain := Path("plain")).mkdir()
    with pytest.raises(SetupError, match="run `git init`"):
        solver_task(plain)
    git(plain, "init", "--quiet")
    with pytest.raises(SetupError, match="has no commit"):
        solver_task(plain)
    with pytest.raises(SetupError, match="does not say how to score"):
        pt.load_task(repo)


def test_runs_stay_out_of_the_repository(repo, monkeypatch):
    task = solver_task(repo)
    assert task.runs_folder(usual := Path("runs")) == usual
    monkeypatch.chdir(repo)
    assert task.runs_folder(usual) == repo.with_name("solver-runs")
    monkeypatch.chdir("src")
    assert solver_task(".", editable=".").runs_folder(usual) == repo.with_name("solver-runs")


@pytest.mark.docs
def test_the_command_line_runs_a_folder_of_a_repository_and_resumes_it(server, capsys):
    repo = make_repo({f"lib/{name}": text for name, text in SOLVER.items()} | {"other": "x"})
    server.play(call("view", path="."), [CHEAPER, call("submit")])
    flags = {"instruction": "Lower it.", "editable": "src/solver/*.py", "score": "python bench.py"}
    flags |= {"direction": "min", "max-steps": "1", "out": "run", "model": server.settings["model"]}
    words = [word for key, value in flags.items() for word in (f"--{key}", value)]
    assert main(["run", str(repo / "lib"), *words, "--api-base", server.settings["api_base"]]) == 0
    assert "other" not in results(pt.load("run"))[0]

    task = pt.Task.from_repo(repo / "lib", instruction="x", editable="src", score="x")
    shutil.rmtree(task.workspace.parent)
    assert main(["resume", "run", "--max-steps", "2"]) == 0
    printed = capsys.readouterr().out
    assert "with 4. The starter scores 10. The gain is 6." in printed
    assert "+++ b/lib/src/solver/__init__.py" in printed
    git(repo, "apply", Path("run/best.patch").absolute())


def test_task_toml_gives_the_same_task_and_a_new_commit_another(repo):
    from parallel_teams.verifier.fingerprint import fingerprint

    keys = f'editable = "src"\ntest = "{UNITTEST}"\nscore = "python bench.py"\ndirection = "min"'
    (repo / "task.toml").write_text(f'repo = "."\ninstruction = "Lower the cost."\n{keys}')
    first = fingerprint(pt.load_task(repo))
    assert first == fingerprint(solver_task(shutil.copytree(repo, "copy/solver")))
    (repo / "task.toml").unlink()
    commit(repo, {".coveragerc": ""})
    assert fingerprint(solver_task(repo)) != first == fingerprint(solver_task(repo, commit="HEAD~"))


def test_an_adoption_brings_deletions_along(repo):
    async def script(first, second):
        await after(first, "rm src/solver/old.py; sed -i s/10/4/ src/solver/__init__.py")
        await first("publish", title="Cheaper", body="")
        await second("bash", command="echo mine > src/idea.py")
        await second("adopt", id=1, difference="None.")
        status = await second("bash", command="git status -s; cat forum/before-*/src/idea.py")
        assert status.split()[:5] == [
            "M",
            "src/solver/__init__.py",
            "D",
            "src/solver/old.py",
            "mine",
        ]

    rehearse(solver_task(repo), script, VERIFIED, 2)


def test_an_existing_environment_is_read_only_and_the_workspace_comes_first(repo):
    venv.create(environment := repo / "build", symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    write_files(packages, {"helper.py": File(b"N = 7"), "solver/__init__.py": File(b"COST = 1")})

    async def script(actor):
        said = await actor("bash", command=f"touch {packages}/x; ls -A {repo}")
        assert re.search(r"(Read-only file system\nbuild|denied\nls: .*denied)\n\[exit", said)
        edit = "echo 'from helper import N as COST' >> src/solver/__init__.py"
        assert (await after(actor, edit))["score"] == 7

    rehearse(solver_task(repo, environment="build"), script)


@pytest.mark.slow
def test_the_launchers_environment_serves_real_pytest_and_hides_this_package():
    test = (
        "import pytest, app\n@pytest.mark.parametrize('n', range(3))\ndef test(n): assert n < app.N"
    )
    repo = make_repo({"app.py": "N = 1", "test_app.py": test})
    task = pt.Task.from_repo(
        repo, instruction="x", test="pytest --color=yes", environment=sys.prefix
    )

    async def script(actor):
        assert "No module" in await actor("bash", command="python -c 'import parallel_teams.task'")
        verdict = await after(actor, "echo 'def test_mine(): pass' > test_mine.py")
        assert verdict["feedback"].startswith("1 of 3 tests pass")
        assert await actor("bash", command="git status -s") == "?? test_mine.py\n[exit code 0]"

    rehearse(task, script)


def test_any_task_can_name_a_requirements_file(task_folder):
    (task_folder / "needs.txt").write_text("numpy\n")
    (task_folder / "task.toml").write_text('requirements = ["-r needs.txt"]')
    own = pt.Task(instruction="x", verify=len, requirements="-r guess/needs.txt")
    assert pt.load_task(task_folder).requirements == own.requirements == ("numpy",)
    (task_folder / "needs.txt").write_text("--index-url https://elsewhere\nnumpy\n")
    with pytest.raises(SetupError, match="has the option '--index-url"):
        pt.load_task(task_folder)


def test_held_out_tests_are_counted_though_some_fail():
    files = {"tests/test_a.py": cases(True), "held.py": cases(True, False, True)}
    task, repo = counting(files, holdout="python -m unittest held.py", hidden="held.py")
    assert pt.verify(task, repo, holdout=True).feedback == "2 of 3 tests pass."


@pytest.mark.slow
@pytest.mark.parametrize(("score", "last", "wanted"), [(None, False, 1), ("echo 7", True, 7)])
def test_every_test_may_be_hidden(score, last, wanted):
    task, repo = counting({"tests/test_a.py": cases(True, last)}, hidden="tests", score=score)
    assert pt.verify(task, repo).score == wanted


@pytest.mark.slow
def test_a_visible_failure_is_shown_and_a_hidden_one_is_not():
    files = {
        "tests/test_a.py": cases("41 > app.N"),
        "tests/test_b.py": cases("7 + 0 * 731942 > app.N"),
    }
    task, repo = counting(files | {"app.py": "N = 0"}, hidden="tests/test_b.py", score="echo 7")
    (repo / "app.py").write_text("N = 50")
    verdict = pt.verify(task, repo)
    assert (verdict.status, "41 > app.N" in verdict.feedback) == ("invalid", True)
    (repo / "app.py").write_text("N = 9")
    verdict = pt.verify(task, repo)
    assert (verdict.status, "731942" in verdict.metrics["output"]) == ("invalid", True)
    assert not re.search("731942|test_b", verdict.feedback)


def test_a_hidden_test_file_may_take_the_place_of_a_visible_one():
    (private := Path("test_a.py").absolute()).write_text(cases(True, False))
    task, repo = counting({"test_a.py": cases(1, 1)}, test="python -m unittest", hidden=private)
    assert pt.verify(task, repo).score == 1


def test_a_class_that_cannot_be_set_up_costs_no_other_test_and_leaves_the_total_open():
    files = {"tests/test_a.py": cases(1, 1), "tests/test_b.py": cases(1, 1, 1, fixture="1 / 0")}
    verdict = pt.verify(*counting(files))
    assert (verdict.score, verdict.metrics) == (2, {"best_possible": None})


@pytest.mark.slow
def test_a_test_file_that_cannot_be_imported_leaves_the_others_counted():
    files = {"app.py": "", "test_a.py": "def test(): pass", "test_b.py": "from app import new"}
    repo = make_repo(files)
    task = pt.Task.from_repo(repo, instruction="x", test="pytest", environment=sys.prefix)
    verdict = pt.verify(task, repo)
    assert (verdict.score, verdict.metrics) == (1, {"best_possible": None})


def test_a_pattern_takes_new_files_and_unlocks_no_test(repo):
    task = solver_task(repo, editable="*.py", exclude="old.py")
    write_files(repo, {"src/new.py": File(b""), "src/new.txt": File(b"")})
    assert list(task.present(repo)) == ["src/new.py", REMOVED]
    assert list(task.base()) == ["src/solver/__init__.py"]


@pytest.mark.parametrize(
    ("score", "fixed"),
    [
        ("python -m solver.old", "src/solver/old.py"),
        ("cd src/solver && sh run.sh", "src/solver/run.sh"),
        ("python train.py", "train.py"),
        ("make time", "Makefile"),
    ],
)
def test_what_a_command_runs_is_fixed_and_the_user_is_told(repo, score, fixed):
    commit(repo, {"train.py": "", "Makefile": "", "benchmarks/time.py": ""})
    with pytest.warns(UserWarning, match=f"cannot change {fixed}"):
        task = solver_task(repo, editable=".", score=score)
    assert not {fixed, "benchmarks/time.py"} & task.base().keys()
    assert fixed in solver_task(repo, editable=fixed, score=score).base()


def test_a_hidden_folder_is_whole_though_only_part_is_committed(repo):
    (repo / "tests/test_new.py").touch()
    hidden = solver_task(repo, hidden="tests").folder / "tests"
    assert sorted(file.name for file in hidden.iterdir()) == ["test_new.py", "test_solver.py"]


def test_a_patch_carries_any_bytes_and_any_name():
    names = ["a b.txt", "é.txt", '"q".txt', "[x]*.txt", "-n", ".gitattributes", "was/a/folder"]
    before = {name: File(b"* text=auto\r\ncaf\xe9\r\n") for name in names[1:]} | {
        "crlf": File(b"a\r\n")
    }
    after = {name: File(b"* text eol=crlf\r\n\xff") for name in names[:-1]}
    after |= {"was": File(b"", executable=True), "crlf": File(b"a\r\nb")}
    (folder := Path("work")).mkdir()
    write_files(folder, before)
    git(folder, "apply", input=make_patch(before, after).encode(), stderr=subprocess.DEVNULL)
    found = {f.name: File(f.read_bytes(), os.access(f, os.X_OK)) for f in folder.iterdir()}
    assert found == after


def test_any_task_with_starting_files_has_a_patch(repo, server):
    (repo / "src/.env.local").write_text("MAIL_TOKEN=wq81Lz7t09pp")
    task = pt.Task(
        instruction="x", verify=lambda s: len([*s.path.rglob("*")]), workspace=repo, submit="."
    )
    work = "python -m venv --without-pip .venv; cd src; python -c 'import solver'; echo 1 > new"
    server.play([call("bash", command=work), call("submit")])
    with pytest.raises(SetupError, match=r"could read MAIL_TOKEN in src/\.env\.local"):
        server.run(task, max_steps=1)
    assert not server.requests
    (repo / "src/.env.local").write_text("DEBUG=1")
    best = server.run(task, max_steps=1).best
    assert best.score == best.starter_score + 1
    with pytest.raises(SetupError, match="not made from a repository"):
        best.apply()
    assert git(repo, "diff", "--name-only", "HEAD", best.apply("new", repo=repo)) == "src/new\n"


@pytest.mark.slow
def test_check_task_shows_that_a_forged_score_is_stopped(repo):
    result = pt.check_task(solver_task(repo, timeout=2))
    assert result.passed
    assert 'prints a score as it exits: invalid. The check "one score" failed' in repr(result)
    assert "scores can be faked" not in repr(result)


def test_a_submodule_is_there_at_its_recorded_commit_and_cannot_be_changed(repo):
    library = make_repo({"n.py": "N = 1"}, "library")
    git(repo, "-c", "protocol.file.allow=always", "submodule", "--quiet", "add", library, "src/lib")
    commit(repo, {})
    commit(repo / "src/lib", {"n.py": "N = 2"})
    task = solver_task(repo)
    assert (task.workspace / "src/lib/n.py").read_text() == "N = 1"
    assert "src/lib/n.py" not in task.base()
    git(".", "clone", "--quiet", repo, "clone")
    with pytest.warns(UserWarning, match="git submodule update --init"):
        solver_task("clone")
