"""Canaries are planted in real runs, and every byte of all that leaves them is searched."""

import hashlib
import html
import json
import re
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
from helpers import ROOT, call, count_task
from repos import SOLVER, commit, contents, git, make_repo, solver_task

import parallel_teams as pt
from parallel_teams.analysis.pools import DataNote
from parallel_teams.cli import main
from parallel_teams.runs.folder import RunFolder
from parallel_teams.util.errors import SetupError

OWN = "own-Qz81mXw40-canary"
IN_BOTH = "both-Lk29vPq73Rt-canary"
ODD = 'odd<Wm55&"é\\Hy62-canary'
LOOKALIKE = "ghp_" + "Zx9K" * 9
DOT_ENV = f"SERVICE_TOKEN={IN_BOTH}\nDB_PASSWORD='{ODD}'\nADMIN_PASSWORD=solver\nDEBUG=1\n"
KEYS = ["Qz81mXw40", "Lk29vPq73", "Wm55", "Hy62", "Zx9K", "ADMIN_PASSWORD=solver"]
HIDDEN_TEST = (
    "import unittest, solver\n"
    "class H(unittest.TestCase):\n"
    "    def test_seven(self): self.assertEqual(solver.solve(7), 14, 'answer-8841-canary')\n"
)


def everything_in(path):
    """The bytes of each file, and what a Parquet file holds once it is decompressed."""
    files = [path] if path.is_file() else sorted(filter(Path.is_file, path.rglob("*")))
    assert files
    for file in files:
        yield file, file.read_bytes().decode(errors="replace")
        if file.suffix == ".parquet":
            yield file, str(pl.read_parquet(file).rows())


def share(run):
    """Every copy that can leave a run, in one folder."""
    out = Path("out").absolute()
    shutil.unpack_archive(run.pack("copy.zip"), out)
    assert main(["export", str(run.path), "out/atif"]) == 0
    run.export(out / "tables", format="parquet")
    report = ["--out", "out/report.html", "--latex", "out/tables.tex"]
    assert main(["report", str(run.path), *report]) == 0
    (out / "summary.md").write_text(run.best.summary)
    return out


def leaks(path, canaries):
    found = (
        (file, each) for file, text in everything_in(path) for each in canaries if each in text
    )
    return sorted({(file.name, each) for file, each in found})


def edit(old, new, file="src/solver/__init__.py"):
    return [call("edit", path=file, old=old, new=new), call("submit")]


@pytest.mark.slow
def test_no_key_hidden_test_or_path_leaves_a_run_of_a_repository(server, monkeypatch, capsys):
    monkeypatch.setenv("CREDENTIAL", OWN)
    monkeypatch.setenv("SERVICE_TOKEN", IN_BOTH)
    repo = make_repo(
        SOLVER | {".gitignore": "", "conf/.env": DOT_ENV, "tests/test_h.py": HIDDEN_TEST}
    )
    said = f"{OWN} {IN_BOTH} {ODD}\n{LOOKALIKE} in {Path.cwd()}/notes and {Path.home()}/.ssh"
    cut = "head -c 32 conf/.env; echo; head -1 conf/.env | tail -c 20; cat conf/.env"
    last = call("post", title=LOOKALIKE[:30], body="x" * 985 + said + "y" * 2000)
    server.play(
        [call("bash", command=cut), *edit("2 * x", "4")],
        [*edit("return 4", "return 2 * x"), *edit("COST = 10", "COST = 4"), last],
        {"message": {"content": said}, "finish_reason": "stop"},
    )
    task = solver_task(repo, hidden="tests/test_h.py")
    run = server.run(task, team_size=2, max_steps=3, api_key_env="CREDENTIAL")
    with pytest.warns(UserWarning, match="on record"):
        run.hint(said)
    monkeypatch.delenv("SERVICE_TOKEN")
    commit(repo, {"conf/.env": ""})
    private = [*KEYS, "answer-8841", "solve(7)", str(Path.cwd()), str(Path.home())]
    assert {each for _, each in leaks(run.path, private)} == {*private}
    before = contents(run.path)

    out = share(run)
    assert leaks(out, private) == []
    assert contents(run.path) == before
    statement = (out / "copy/removed.txt").read_text()
    assert "6 keys (ADMIN_PASSWORD, CREDENTIAL, DB_PASSWORD, SERVICE_TOKEN" in statement
    assert statement in capsys.readouterr().err
    assert "6 keys" in (out / "tables/removed.txt").read_text()
    assert re.search(r"Removed for sharing: \d keys", (out / "report.html").read_text())

    copy = pt.load(out / "copy")
    assert copy.teams.drop("folder").equals(run.teams.drop("folder"))
    assert copy.submissions.drop("metrics").equals(run.submissions.drop("metrics"))
    assert pl.read_parquet(out / "tables/audits.parquet").equals(copy.audits)
    assert "DEBUG=1" in str(copy.transcript(0, 0))
    assert copy.best.patch == run.best.patch == (out / "copy/best.patch").read_text()
    with pytest.raises(SetupError, match="Say where the repository is"):
        copy.best.apply()
    branch = copy.best.apply(repo=repo)
    assert "COST = 4" in git(repo, "show", f"{branch}:src/solver/__init__.py")


@pytest.mark.slow
def test_a_winner_with_a_key_is_exact_at_home_and_refused_from_a_copy(server):
    files = {".gitignore": "", "src/.env": DOT_ENV, "src/data.bin": "\0"}
    repo = make_repo(SOLVER | files)
    words = "x " * 492 + LOOKALIKE
    submit = {"id": "s", "type": "function", "function": {"name": "submit", "arguments": "{}"}}
    server.play(
        [
            call(
                "bash",
                command="(printf '\\0'; head -1 src/.env) > src/data.bin; echo A=1 >> src/.env",
            ),
            edit("COST = 10", f"COST = 4  # {IN_BOTH}")[0],
        ],
        {"message": {"content": words, "tool_calls": [submit]}, "finish_reason": "tool_calls"},
    )
    task = solver_task(repo)
    run = server.run(task, max_steps=2)
    branch = run.best.apply()
    assert IN_BOTH in git(repo, "show", f"{branch}:src/solver/__init__.py")
    assert "Removed for sharing: 1 key" in git(repo, "log", "-1", "--format=%B", branch)
    repo.rename("elsewhere")

    out = share(run)
    assert leaks(out, KEYS) == []
    packed = out / "copy"
    binary = re.search(r"literal \d+\n(.+)", run.best.patch)[1]
    assert binary not in (packed / "best.patch").read_text()
    assert binary not in html.unescape((out / "report.html").read_text())
    binary = (packed / "best/src/data.bin").read_bytes()
    assert binary == b"\0SERVICE_TOKEN=" + b"[key]".ljust(len(IN_BOTH), b"*") + b"\n"
    for store in packed.rglob("*.db"):
        with closing(sqlite3.connect(store)) as db:
            for digest, content in db.execute("SELECT * FROM blobs"):
                assert hashlib.sha256(content).hexdigest() == digest
    assert "patch" in (packed / "removed.txt").read_text()
    with pytest.raises(SetupError, match="removed from the winner's patch"):
        pt.load(packed).best.apply("other", repo="elsewhere")
    with pytest.raises(SetupError, match="removed from the winner's files"):
        server.run(solver_task(Path("elsewhere")), max_steps=1, start_from=packed)


@pytest.mark.parametrize("feedback", ["live", "final"])
def test_of_a_verdict_only_named_numbers_and_what_agents_were_told_are_shared(server, feedback):
    def verify(submission):
        number = float((submission.path / "answer.json").read_text())
        assert number != 1, "raised-canary"
        told = "held-canary" if submission.holdout else "told-canary"
        cases = {"expected 77123 canary": 0, "wanted": [77123], "why": "metric-canary", "fit": 0.5}
        return pt.Verdict(number, told, cases | {"parts": cases})

    server.play([call("submit", answer="1"), call("submit", answer="2")])
    run = server.run(count_task(verify=verify, feedback=feedback), max_steps=1)
    RunFolder(run.path).record("refused", "The starter gets no score. refusal-canary")
    RunFolder(run.path).record("failed", "It does not load.\ntraceback-canary")
    run.pack("out/copy")
    run.export("out/tables", format="parquet")
    run.export("out/atif")
    canaries = [f"{each}-canary" for each in ("raised", "held", "metric", "refusal", "traceback")]
    assert leaks(Path("out"), [*canaries, "77123 canary", "[77123]", str(ROOT)]) == []
    assert bool(leaks(Path("out"), ["told-canary"])) == (feedback == "live")
    copy = pt.load("out/copy")
    assert json.loads(copy.submissions["metrics"][-1]) == {"fit": 0.5, "parts": {"fit": 0.5}}
    assert copy.teams.select("score", "holdout_score").row(0) == (2, 2)


def test_files_that_differ_only_in_a_key_stay_different(server):
    def verify(submission):
        return float("Zx9K" in (submission.path / "answer.json").read_text())

    answers = [json.dumps(LOOKALIKE), json.dumps(LOOKALIKE.lower())]
    server.play([call("submit", answer=each) for each in answers])
    copy = server.run(count_task(verify=verify), max_steps=1).pack("copy")
    with closing(sqlite3.connect(copy / "teams/0/team.db")) as db:
        assert len({*db.execute("SELECT files FROM submissions")}) == 2
    assert (copy / "best/answer.json").read_text() == '"[key]"'


def test_neither_a_deleted_row_nor_a_damaged_store_is_copied():
    path = Path(shutil.copytree(ROOT / "tests/data/format-1", "run"))
    for team in (0, 1):
        with closing(sqlite3.connect(path / f"teams/{team}/team.db")) as db, db:
            db.execute("PRAGMA secure_delete = OFF")
            db.execute("INSERT INTO exits VALUES (0, 0, ?)", ["gone-canary" * 999])
            db.execute("DELETE FROM exits WHERE reason LIKE 'gone%'")
    damaged = path / "teams/0/team.db"
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert len(leaks(path / "teams/1", ["gone-canary"])) == 1
    with pytest.warns(UserWarning, match="teams/0/team.db"):
        copy = pt.load(path).pack("copy")
    assert leaks(copy, ["gone-canary"]) == []
    assert "teams/0/team.db is damaged" in (copy / "removed.txt").read_text()
    tables = pt.load(path).export("tables", format="parquet")
    assert pl.read_parquet(tables / "teams.parquet")["status"].to_list() == ["failed", "finished"]
    assert leaks(tables, [Path.cwd().name]) == []


def test_a_workspace_under_landlock_loses_its_real_path(server):
    server.play([call("bash", command="pwd; env"), call("submit", answer="1")])
    run = server.run(count_task(), max_steps=1, sandbox="landlock")
    assert f"{run.path}/teams/0/agents/0" in str(run.transcript(0, 0))
    run.path.rename("moved")
    copy = pt.load(pt.load("moved").pack("copy"))
    assert re.search(r"\[path-\w{4}\]/teams/0/agents/0", str(copy.transcript(0, 0)))
    assert leaks(copy.path, [str(Path.cwd()), sys.prefix]) == []


def test_two_models_that_are_paths_keep_their_names_and_stay_two(server):
    models = [f"hosted_vllm//scratch/ada/{each}/final" for each in "ab"]
    arms = [{"model": {**server.settings, "model": each}} for each in models]
    run = server.run(count_task(), arms=arms, max_steps=1, **dict.fromkeys(server.settings))
    assert leaks(share(run), ["scratch/ada"]) == []
    names = set(pt.load("out/copy").teams["model"])
    assert [name.endswith("]/final") for name in names] == [True, True]


@pytest.mark.parametrize("name", ["repository", "folder", "adapter"])
def test_a_run_of_an_earlier_release_loses_its_paths_and_no_result(name):
    run = pt.load(ROOT / "tests/data/released" / name)
    copy = pt.load(run.pack("copy"))
    assert leaks(run.path, ["parallel-teams-released"])
    assert leaks(copy.path, ["parallel-teams-released"]) == []
    assert copy.teams.drop("folder").equals(run.teams.drop("folder"))
    assert copy.best.read() == run.best.read()


def test_a_report_on_score_files_names_them_without_their_folder():
    (file := Path("scores.csv").absolute()).write_text("score\n1\n2\n3\n")
    frame = pt.read_scores(file).with_columns(task=pl.lit(f"{file} {LOOKALIKE}"))
    frame = frame.with_columns(model=pl.lit("hosted_vllm//scratch/ada/final"))
    pt.write_report(frame, "out/r.html", latex="out/r.tex", sources=file, notes=[f"See {file}."])
    assert leaks(Path("out"), [Path.cwd().name, "Zx9K", "scratch/ada"]) == []
    assert "<dd>scores.csv</dd>" in Path("out/r.html").read_text()


@pytest.mark.slow
def test_a_pack_pools_and_costs_as_its_run_and_names_no_file_that_the_verifier_opened(
    server, tmp_path_factory
):
    truth = tmp_path_factory.mktemp("client-canary") / "truth.txt"
    truth.write_text("7.31337")

    def verify(submission):
        wanted = float(truth.read_text())
        return pt.Verdict(1, f"Compared with {truth}.", {"expected": wanted, "true_positives": 3})

    keys = {"api_key": "f3a9c1d27b6e48f0", "Authorization": "Bearer 9f8e7d6c5b4a3928"}
    said = "https://hooks.slack.com/services/T0AAA1/B0BBB2/Xy7Zq9Lm3 AccountKey=Qm9ndXNLZXkx4Q==;"
    server.play([call("submit", answer="1"), call("post", title=said, body=json.dumps(keys))])
    task = count_task(verify=verify, timed=True)
    settings = {"max_steps": 1, "price": (1, 2), "remeasure": 0, "out": "runs/a"}
    run = server.run(task, teams=2, team_size=2, **settings)
    canaries = ["client-canary", "7.31337", "f3a9c1d2", "9f8e7d6c", "Xy7Zq9", "Qm9ndX"]
    assert {each for _, each in leaks(run.path, canaries)} == {*canaries}
    cost = run.cost
    shutil.rmtree(run.path / "teams/0")
    assert leaks(share(run), canaries) == []

    copy = pt.load(run.pack("runs/b"))
    assert copy.teams.drop("folder").equals(run.teams.drop("folder"))
    assert copy.teams["timed_on"][0]
    assert copy.teams["fingerprint"][0] != RunFolder(copy.path).manifest().fingerprint
    assert copy.cost == pytest.approx(cost)
    assert cost > copy.teams["cost"].sum()
    assert json.loads(copy.submissions["metrics"][0])["true_positives"] == 3
    with pytest.warns(DataNote, match="runs/b is a copy of the run in runs/a"):
        assert pt.read_scores("runs").equals(pt.read_scores("runs/a"))


def test_a_reservation_that_is_given_back_during_a_pack_is_not_lost_money(server, monkeypatch):
    run = server.run(count_task(), max_steps=1, price=(1, 2))
    cost = run.cost
    RunFolder(run.path).ledger.add(0, 5.0)
    with monkeypatch.context() as live:
        live.setattr(RunFolder, "alive", lambda folder: folder.path == run.path)
        copy = run.pack("copy")
    assert pt.load(copy).cost == pytest.approx(cost)


def test_a_pack_of_an_old_run_still_says_that_its_model_was_made_to_call_tools():
    run = pt.load(shutil.copytree(ROOT / "tests/data/released/repository", "run"))
    model = run.teams["model"].drop_nulls()[0]
    log = f"log-canary\n{model} called no tool when asked to. Each request will require one.\n"
    (run.path / "run.log").write_text(log)
    copy = pt.load(run.pack("copy"))
    assert "required" in str(copy.teams["tuning"].to_list())
    assert copy.teams["tuning"].equals(run.teams["tuning"])
    assert leaks(copy.path, ["log-canary"]) == []
