"""What a user reads of a run in rounds. The model is a scripted server."""

import json
from contextlib import closing

import polars as pl
import pytest
from helpers import ROOT, call, count_task, hill_task, search_here

import parallel_teams as pt
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.warnings import run_warnings
from parallel_teams.store.database import Store
from parallel_teams.store.rows import CheckRow
from parallel_teams.util.errors import SetupError

KEY = "sk-proj-Zq81LmXw47RtYb92NcVd63Hs"


def play(server, advised=True, text="", **settings):
    """A worker is done in its first round, runs out of steps in its second, and is then cut off."""
    advice = call("assign", brief=f"Go higher.{text}") if advised else "I have no idea."
    server.advise = lambda request: advice
    replies = [call("submit", answer=str(n), note=f"Try {n}.{text}") for n in (5, 9, 7, 8, 3)]
    replies.insert(1, call("done", notes=f"Higher is better.{text}"))
    server.script = lambda request: replies[(len(server.requests) - 1) % len(replies)]
    return server.run(count_task(), protocol="rounds", round_steps=3, max_steps=6, **settings)


def test_each_round_has_its_result_and_the_advisor_is_counted_once(server):
    run = play(server, price=(1000, 0))
    rounds = run.rounds
    names = "step", "steps", "start", "start_score", "best_submission", "score", "ending", "notes"
    assert rounds.select(names).rows() == [
        (1, 2, None, None, 1, 5, "done", "Higher is better."),
        (3, 3, 1, 5, 2, 9, "ran out", None),
        (6, 1, 2, 9, 5, 3, "cut off", None),
    ]
    assert rounds["cost"].to_list() == pytest.approx([0.3, 0.4, 0.2])
    assert rounds["advisor_cost"].to_list() == pytest.approx([0.1] * 3)
    assert rounds["cost"].sum() == pytest.approx(run.teams["cost"][0])
    assert rounds["tokens"].sum() == run.teams["tokens"][0] == 120 * 9
    assert run.submissions["parent"].to_list() == [None, 1, 2, 3, 2]
    assert run.submissions["note"][0] == "Try 5."
    assert list(run_warnings(RunFolder(run.path))) == []

    said = run.transcript(0, "advisor")
    asked = [request.messages for request in server.advice]
    assert [message["round"] for message in said] == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert said[4]["content"] == asked[1][1]["content"]
    with pytest.raises(SetupError, match="no agent"):
        run.transcript(1, "advisor")

    with closing(Store(RunFolder(run.path).store(0), writable=True)) as store:
        store.append(CheckRow(2, "held out", "failed", "No gain."))
    scores = run.rounds.select("start_score", "best_submission", "score").rows()
    assert scores[1:] == [(5, 4, 8), (None, 5, 3)]


def test_a_server_by_the_hour_is_shared_out_over_all_arms(server):
    arms = [{"protocol": "rounds"}, {"protocol": "forum"}]
    run = play(server, arms=arms, price_per_hour=3600)
    rounds, share = run.rounds, run.teams["cost"][0]
    assert 0 < rounds["cost"].sum() == pytest.approx(share)
    assert rounds["advisor_cost"].sum() == pytest.approx(share * len(rounds) / (6 + len(rounds)))


def test_plain_briefs_are_warned_of_and_an_unknown_cost_is_null(server):
    run = play(server, advised=False)
    assert run.rounds.select("advised", "advisor_tokens", "cost").rows() == [(False, 240, None)] * 3
    (warning,) = run_warnings(RunFolder(run.path))
    assert warning.startswith("3 of 3 rounds had a plain brief")


def test_copies_keep_the_rounds_and_filter_their_text(server):
    run = play(server, text=f" {KEY}")
    packed = pt.load(run.pack("packed"))
    assert packed.rounds.drop("brief", "notes").equals(run.rounds.drop("brief", "notes"))
    texts = packed.rounds["brief"][0], packed.rounds["notes"][0], packed.submissions["note"][0]
    assert texts == ("Go higher. [key]", "Higher is better. [key]", "Try 5. [key]")
    assert KEY in json.dumps(run.transcript(0, "advisor"))
    assert KEY not in json.dumps(packed.transcript(0, "advisor"))
    tables = run.export("tables", "parquet")
    assert pl.read_parquet(tables / "rounds.parquet").equals(packed.rounds)


def test_other_runs_have_no_rounds_and_the_same_columns():
    run = search_here(hill_task(), protocol="rounds", team_size=2, round_steps=4, max_steps=8)
    assert run.rounds["ending"].to_list() == ["ran out"] * 4
    for folder in ROOT.glob("tests/data/format-?"):
        old = pt.load(folder)
        assert old.rounds.equals(run.rounds.clear())
        assert old.rounds.schema == run.rounds.schema
        assert old.submissions.schema == run.submissions.schema
        assert old.transcript(0, "advisor") == []
