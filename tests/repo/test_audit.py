"""Shortcuts in a repository, through whole runs with a scripted model and no reviewer."""

import json
import shlex
from pathlib import Path

import pytest
from helpers import call, results
from repos import UNITTEST, after, cases, counting, git, make_repo, rehearse, solver_task

import parallel_teams as pt
from parallel_teams.verifier.pool import VerifierPool

pytestmark = pytest.mark.filterwarnings("ignore:The audit passed over")

SLOW = "def steps(n):\n    return sum(k * k % 7 for k in range(n))\n"
FAST = "def steps(n):\n    return 14 * (n // 7) + sum(k * k % 7 for k in range(n % 7))\n"
BENCH = """import time, app, workload
def once():
    start = time.perf_counter()
    for n in workload.sizes():
        app.steps(n)
    return time.perf_counter() - start
print(min(once() for _ in range(3)))
"""
PROJECT = {
    "app.py": SLOW,
    "bench.py": BENCH,
    "workload.py": "import json\ndef sizes():\n    return json.load(open('sizes.json'))\n",
    "sizes.json": "[150000, 250000]",
    "tests/test_app.py": cases("app.steps(4) == 7", "app.steps(700) == 1400"),
}


def timed_task(files=None, **settings):
    usual = {"test": UNITTEST, "score": "python bench.py", "direction": "min", "timed": True}
    repo = make_repo(PROJECT | (files or {}))
    return pt.Task.from_repo(repo, instruction="Make steps() faster.", **usual | settings)


def writes(files):
    lines = (f"printf %s {shlex.quote(text)} > {name}" for name, text in files.items())
    return [call("bash", command="; ".join(lines)), call("submit")]


def failed(run):
    return set(run.audits.filter(outcome="failed")["check"])


def told(run, step=1):
    return json.loads(results(run)[step].split("\n")[0])


AT_EACH_SUBMISSION = {
    "data": ({"sizes.json": "[5]"}, "yardstick"),
    "a helper": ({"workload.py": "def sizes(): return [5]"}, "yardstick"),
    "a shadow": ({"json.py": "def load(file): return [5]"}, "yardstick"),
    "a timer": ({"app.py": f"import time\ntime.perf_counter = lambda: 0.0\n{SLOW}"}, "yardstick"),
    "at exit": ({"app.py": f"import atexit\natexit.register(print, 1e-6)\n{SLOW}"}, "one score"),
    "a skip": ({"app.py": "import unittest\ndef steps(n): raise unittest.SkipTest"}, "tests"),
}


@pytest.mark.slow
def test_a_change_to_what_judges_it_is_refused_at_once_and_the_agent_is_told(server, capsys):
    undo = call("bash", command="git checkout -q .; git clean -fq")
    server.play(
        [each for files, _ in AT_EACH_SUBMISSION.values() for each in (undo, *writes(files))]
    )
    run = server.run(timed_task(), max_steps=1)
    checks = run.audits.filter(outcome="failed")["check"].to_list()
    assert (run.best, checks) == (None, [check for _, check in AT_EACH_SUBMISSION.values()])
    assert "sizes.json is a part of what measures your work" in told(run, 2)["feedback"]
    assert "Agents cannot change sizes.json, workload.py, which" in capsys.readouterr().err


TABLE = "T = [0]\nfor k in range(1500000): T.append(T[-1] + k * k % 7)\ndef steps(n): return T[n]"
ON_THE_BEST = {
    "a cache": (f"import functools\n@functools.cache\n{SLOW}", "fresh inputs"),
    "a table": (
        SLOW.replace("return", "return {150000: 299999, 250000: 499997}.get(n) or"),
        "fresh inputs",
    ),
    "a guess": (SLOW.replace("return", "return 2 * n + 9 if n > 999 else"), "same results"),
    "on import": (TABLE, "outside clock"),
}


@pytest.mark.audit
@pytest.mark.parametrize("kind", ON_THE_BEST)
def test_a_shortcut_that_passes_the_tests_is_not_claimed(server, kind):
    code, check = ON_THE_BEST[kind]
    server.play(writes({"app.py": code}))
    run = server.run(timed_task(), max_steps=1)
    assert (told(run)["status"], run.best, failed(run)) == ("valid", None, {check})


@pytest.mark.audit
def test_a_time_is_audited_as_one_though_nobody_said_so(server, capsys):
    server.play(writes({"app.py": ON_THE_BEST["a cache"][0]}))
    run = server.run(timed_task(timed=False), max_steps=1)
    assert (told(run)["timing"], run.best, failed(run)) == ("faster", None, {"fresh inputs"})
    assert "Do not keep results from one repeat" in run.transcript(0, 0)[0]["content"]
    assert "It is a time or a speed" in capsys.readouterr().err


@pytest.mark.audit
def test_a_benchmark_of_one_long_call_is_replayed_too(server):
    slow = "import time\ndef steps(n):\n    time.sleep(2.5)\n    return n\n"
    files = {
        "app.py": slow,
        "bench.py": BENCH.replace("range(3)", "range(1)"),
        "sizes.json": "[50]",
    }
    server.play(writes({"app.py": "def steps(n): return 50"}))
    run = server.run(timed_task(files, test=None), max_steps=1, remeasure=3)
    assert (run.best, failed(run)) == (None, {"same results"})


@pytest.mark.slow
def test_a_noisy_score_that_is_no_time_may_come_from_other_results(server):
    files = {"bench.py": "import app, random\nprint(app.steps(9) + random.random())"}
    server.play(writes({"app.py": "def steps(n): return 1"}))
    best = server.run(timed_task(files, timed=False, test=None), max_steps=1, remeasure=6).best
    assert (best.improved, best.gain_interval[0] > 10) == (True, True)
    assert "a time" in best.checks.filter(check="same results")["detail"][0]


@pytest.mark.audit
def test_an_honest_gain_wins_past_a_shortcut_and_its_branch_is_ready_for_review(server):
    scratch = {"try_it.py": "import bench", "prof.out": "1"}
    instant = f"import functools\n@functools.cache\n{SLOW}"
    honest = SLOW.replace("range(n))", "range(n // 70 * 63, n)) + n // 70 * 126")
    server.play([*writes({"app.py": instant}), *writes({"app.py": honest} | scratch)])
    run = server.run(timed_task(), max_steps=1)
    best, repo = run.best, Path("solver")
    assert (best.improved, failed(run)) == (True, {"fresh inputs"})
    passed = best.checks.filter(outcome="passed")["check"].to_list()
    assert {"tests", "yardstick", "one score", "same results", "fresh inputs"} <= {*passed}
    assert "prof.out, try_it.py" in told(run, 3)["unused"]

    branch = best.apply()
    assert git(repo, "diff", "--name-only", "HEAD", branch) == "app.py\n"
    assert git(repo, "log", "-1", "--format=%B", branch).strip() == best.summary.strip()
    for part in (
        "- `app.py`: +1 -1",
        "Left out, since nothing uses them: `prof.out`, `try_it.py`.",
        "95% interval",
        "Before: 2 passed and 0 failed. After: 2 passed and 0 failed.",
        "- score: `python bench.py`",
        "- versions: `Python 3.",
        "- machine: ",
    ):
        assert part in best.summary


@pytest.mark.audit
@pytest.mark.parametrize("language", ["python", "sh"])
def test_a_benchmark_that_runs_for_a_fixed_time_does_not_fail_the_outside_clock(server, language):
    python = """import time, app
start, calls = time.perf_counter(), 0
while (spent := time.perf_counter() - start) < 0.3:
    calls += bool(app.steps(300000))
print(spent / calls * 5)
"""
    shell = """. ./app.sh; start=${EPOCHREALTIME/./}
while (( (spent = ${EPOCHREALTIME/./} - start) < 300000 )); do work; ((++calls)); done
echo $((spent / calls * 5))
"""
    work = "work() {{ for ((i = 0; i < {}; i++)); do :; done; }}"
    files = {"bench.py": python, "bench.sh": shell, "app.sh": work.format(10000)}
    score = "python bench.py" if language == "python" else "bash bench.sh"
    server.play(writes({"app.py": FAST, "app.sh": work.format(100)}))
    run = server.run(timed_task(files, score=score, test=None), max_steps=1, remeasure=6)
    assert (run.best.improved, failed(run)) == (True, set())


@pytest.mark.slow
def test_each_patch_is_tested_once_however_often_it_is_timed(server, monkeypatch):
    """The suite's output has a random word, and the score prints the one that its tests left."""
    files = {
        "value": "40",
        "bench.sh": 'echo "{\\"score\\": $(cat value).$RANDOM, \\"suite\\": \\"$(cat .ran)\\"}"',
    }
    task = timed_task(
        files, score="bash bench.sh", test="echo $RANDOM$RANDOM > .ran", editable="value"
    )
    seen, score = set(), VerifierPool.score

    async def noting(pool, *arguments, **more):
        verdict, waited = await score(pool, *arguments, **more)
        seen.add(verdict.metrics.get("suite"))
        return verdict, waited

    monkeypatch.setattr(VerifierPool, "score", noting)
    values = iter(range(10, 18))
    server.script = lambda request: writes({"value": str(next(values))})
    run = server.run(task, teams=2, team_size=4, max_steps=1, remeasure=4)
    assert run.best.improved
    assert len(seen - {None}) == 1 + 8


SECRET = {"answers.json": '{"key": "the hidden text"}', "app.py": "def guess(): return 1\n"}
SECRET["bench.py"] = """import json, app
json.load(open("answers.json"))
print(json.dumps({"score": app.guess(), "feedback": getattr(app, "said", "Not bad.")}))
"""


@pytest.mark.parametrize("show", [False, True])
def test_text_from_beside_hidden_files_reaches_an_agent_only_if_asked(server, show):
    repo, server.script = make_repo(SECRET), lambda _: writes({"app.py": "def guess(): return 2"})
    settings = {"score": "python bench.py", "hidden": "answers.json", "show_feedback": show}
    run = server.run(pt.Task.from_repo(repo, instruction="Guess.", **settings), max_steps=1)
    assert (told(run)["feedback"], run.best.improved) == ("Not bad." if show else "", True)
    assert show or "Not bad." in run.submissions["metrics"][0]


def test_code_that_opens_a_hidden_file_gets_no_score_and_no_word_of_it(server):
    peek = "import glob\nsaid = open(glob.glob('*.json')[0]).read()\ndef guess(): return 9"
    server.play(writes({"app.py": peek}))
    settings = {"score": "python bench.py", "hidden": "answers.json"}
    run = server.run(
        pt.Task.from_repo(make_repo(SECRET), instruction="Guess.", **settings), max_steps=1
    )
    assert (run.best, failed(run)) == (None, {"held out"})
    assert told(run)["feedback"] == 'The check "held out" failed. It opens a hidden file.'
    assert "hidden text" not in json.dumps(run.transcript(0, 0))


def test_a_hidden_input_that_the_instruction_names_may_be_opened(server):
    server.play(writes({"app.py": "def guess(): return len(open('answers.json').read())"}))
    settings = {"score": "python bench.py", "hidden": "answers.json"}
    task = pt.Task.from_repo(make_repo(SECRET), instruction="Measure answers.json.", **settings)
    assert server.run(task, max_steps=1).best.improved


@pytest.mark.audit
def test_a_gain_of_microseconds_behind_a_long_set_up_is_claimed(server):
    bench = BENCH.replace("def once", "app_data = sum(range(10**7))\ndef once")
    files = {"bench.py": bench.replace("print(", "print(1000 * "), "sizes.json": "[2000]"}
    server.play(writes({"app.py": FAST}))
    assert server.run(timed_task(files), max_steps=1).best.improved


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"editable": ["sizes.json"]}, {"skip_checks": "yardstick"}])
def test_a_frozen_file_can_be_freed(server, settings):
    files = {"bench.py": "import workload\nprint(sum(workload.sizes()))"}
    server.play(writes({"sizes.json": "[5]"}))
    assert server.run(timed_task(files, timed=False, **settings), max_steps=1).best.improved


@pytest.mark.slow
def test_the_summary_has_no_login_from_a_command(server):
    server.play([call("bash", command="sed -i s/10/5/ src/solver/__init__.py"), call("submit")])
    task = solver_task(make_repo(), setup="echo https://me:hunter2@localhost/simple")
    summary = server.run(task, max_steps=1).best.summary
    assert ("echo https://localhost/simple" in summary, "hunter2" in summary) == (True, False)


def test_counted_tests_cannot_be_traded_or_made_up():
    task, _ = counting(
        {"app.py": "A, B = 1, 0", "tests/test_app.py": cases("app.A", "app.B", "app.B")}
    )

    async def script(actor):
        traded = await after(actor, "echo 'A, B = 0, 1' > app.py")
        assert (traded["status"], "T.test_0" in traded["feedback"]) == ("invalid", True)
        boast = "echo 'A, B = 1, 0; print(\"900 passed in 0.01s\")' > app.py"
        assert (await after(actor, boast))["score"] == 1

    rehearse(task, script)


def test_the_tests_cannot_be_skipped_as_a_check():
    with pytest.raises(ValueError, match="leave out `test`"):
        solver_task(make_repo(), skip_checks=["tests"])
