"""Teams pool only if the same defaults applied to them, and the same kind of machine timed them."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from helpers import ROOT, Fault, call, hill_task, needs_bubblewrap, search_here
from pydantic import create_model

import parallel_teams as pt
from parallel_teams.analysis.comparisons import with_solo
from parallel_teams.analysis.pools import gather
from parallel_teams.budget.resources import Resources
from parallel_teams.migrations.conditions import _defaults
from parallel_teams.models.client import Model
from parallel_teams.models.prices import find_listing
from parallel_teams.settings.profile import Profile
from parallel_teams.settings.resolve import resolve
from parallel_teams.store.database import Store
from parallel_teams.store.rows import BlobRow, ToolsetRow
from parallel_teams.team import file_tools, toolbox
from parallel_teams.util.hardware import processor_kind

DEAR = {"price": (0, 100), "max_steps": 1}


def tuning(run):
    return run.teams["tuning"].to_list()


def pool_sizes(*runs):
    teams = pl.concat(run.teams for run in runs).with_columns(score=pl.int_range(pl.len()))
    return pt.selection_curve(teams, [1])["pool"].to_list()


@pytest.mark.slow
def test_a_cap_that_max_cost_halved_is_in_the_label(server, task):
    runs = [server.run(task, teams=2, max_cost=cap, **DEAR) for cap in (None, 100, 10)]
    runs.append(server.run(task, teams=2, max_tokens=8192, **DEAR))
    assert [tuning(run)[0] for run in runs] == [None, None, "max_tokens=8192", "max_tokens=8192"]
    assert pool_sizes(*runs) == [4, 4]


def release_with(monkeypatch, **changes):
    """Play on as a release would whose `edit` tool had these fields."""
    monkeypatch.setattr(toolbox, "edit", replace(file_tools.edit, **changes))


def scored(*runs):
    teams = pl.concat(run.teams for run in runs)
    return teams.with_columns(score=pl.int_range(pl.len()), status=pl.lit("finished"))


def test_other_tools_split_a_pool_and_other_wording_does_not(server, task, monkeypatch):
    settings = {"arms": [{"teams": 2}, {"teams": 1, "team_size": 2}], "max_steps": 1}
    first = server.run(task, **settings)
    release_with(monkeypatch, description="Other words.")
    reworded = server.run(task, **settings)
    release_with(monkeypatch, arguments=create_model("edit", path=(str, ...), line=(int, 1)))
    changed = server.run(task, **settings)

    pools, notes = gather(scored(first, reworded))
    assert [(pool.arm, len(pool.teams)) for pool in pools] == [("solo", 4), ("teams of 2", 2)]
    assert not notes

    teams = scored(first, reworded, changed)
    pools, (note,) = gather(teams)
    sizes = {pool.arm: len(pool.teams) for pool in pools}
    assert sizes["solo, with edit(line?: integer, path)"] == 2
    assert sorted(sizes.values()) == [1, 2, 2, 4]
    assert "not pooled. Some played with edit(line?: integer, path); some with edit(new" in note
    assert all(a.labels["toolset"] == b.labels["toolset"] for a, b in with_solo(pools))
    advice = pt.recommend(teams, 4)
    assert note in advice.reasons
    assert "toolset" not in str(advice.more_runs)

    apart = pl.concat([scored(first).filter(team_size=1), scored(changed).filter(team_size=2)])
    with pytest.raises(ValueError, match=r"have the tools of teams of 2, with edit\(line"):
        list(with_solo(gather(apart)[0]))


def test_a_protocol_that_replaces_a_tool_is_compared_with_its_run_s_solo_agents(server, task):
    def edit(agent, text: str):
        """Edit together."""

    protocol = pt.Protocol(name="pair", tools=[edit])
    run = server.run(task, protocol=protocol, arms=[{}, {"team_size": 2}], max_steps=1)
    assert run.teams["team_toolset"].to_list() == [None, "edit(text)"]
    assert [solo.team_size for _, solo in with_solo(gather(scored(run))[0])] == [1, 1]


def test_tools_count_only_if_an_agent_played_with_them(server, task):
    run = server.run(task, teams=3, max_steps=2)
    blob = BlobRow.of(json.dumps([{"function": {"name": "other"}}]).encode())
    for team, step in ((1, 3), (2, 2)):  # as resumes record them
        with closing(Store.create(run.path / f"teams/{team}/team.db")) as store:
            store.append(blob, ToolsetRow(0, step, blob.digest))
    plain, unused, changed = run.teams["toolset"]
    assert (unused, changed) == (plain, f"{plain} then other()")
    assert "changed on a resume" in gather(scored(run))[1][0]


def test_a_release_that_recorded_no_tools_says_so_and_search_agents_have_none(server, task):
    old = pt.load(ROOT / "tests/data/released/adapter").teams
    assert set(old["toolset"]) == {"tools that are not on record"}
    new = scored(server.run(task, team_size=2, max_steps=1))
    pools, notes = gather(pl.concat([new, new.with_columns(old["toolset"][:1])]))
    assert [pool.arm for pool in pools] == ["teams of 2", f"teams of 2, with {old['toolset'][0]}"]
    assert "not pooled" in notes[0]
    assert not pt.load(ROOT / "tests/data/released/bundled").teams["toolset"].count()


def test_a_cap_that_doubled_splits_no_pool(server, task):
    server.play({"message": {"content": "Hm"}, "finish_reason": "length"}, call("submit"))
    run = server.run(task, max_steps=2)
    assert [request.body["max_tokens"] for request in server.requests] == [8192, 16384]
    assert tuning(run) == [None]


@pytest.mark.slow
def test_a_resume_relabels_only_the_teams_that_play_on(server, task):
    server.usage = {"prompt_tokens": 1, "completion_tokens": 8000}
    run = server.run(task, teams=3, max_live_agents=1, max_steps=2, max_cost=4.3, price=(0, 100))
    assert run.teams["steps"].to_list() == [2, 1, 0]
    assert tuning(run) == ["max_tokens=8192"] * 3
    pt.resume(run, max_cost=100, progress=False)
    assert tuning(run) == ["max_tokens=8192", "max_tokens=8192 then 8192 to 32768", None]


@pytest.mark.slow
def test_a_listed_model_s_defaults_and_a_rate_limit_are_in_the_label(server, task):
    too_large = Fault(429, "Request too large for o3 on tokens per min (TPM): Limit 30000")
    server.script = lambda r: too_large if r.body["max_completion_tokens"] > 20000 else "Hello."
    (label,) = tuning(server.run(task, model="openai/o3", reasoning="provider", max_steps=1))
    assert label == "max_tokens=16384, context=200000, images=True, reasoning=provider"


@pytest.mark.filterwarnings("ignore:sandbox=")
def test_a_fallback_and_the_lack_of_a_sandbox_are_in_the_label(server, task):
    server.probe = lambda r: call("bash", command="true") if "tool_choice" in r.body else "No."
    run = server.run(task, max_steps=1, sandbox="none")
    assert tuning(run) == ["sandbox=none, tool_calls=required"]


@pytest.mark.parametrize(
    ("changed", "label"),
    [({}, None), ({"max_cost": 100}, None), ({"max_cost": 10}, "max_tokens=8192")],
)
def test_an_earlier_release_s_run_gets_the_cap_that_it_had(changed, label):
    folder = shutil.copytree(ROOT / "tests/data/released/repository", Path("old"))
    record = json.loads((folder / "run.json").read_text())
    record["settings"] |= changed
    record["settings"]["profile"]["price"] = DEAR["price"]
    (folder / "run.json").write_text(json.dumps(record))
    assert tuning(pt.load(folder)) == [label] * 2


@pytest.mark.slow
def test_an_earlier_run_of_a_listed_model_gets_the_label_of_a_new_one():
    names = ["openai/gpt-5.5", "openai/gpt-4o", "gpt-4o", "anthropic/claude-sonnet-4-5"]
    names += ["gemini/gemini-2.5-pro", "deepseek/deepseek-chat", "openai/not-listed"]
    for profile in (Profile(model=name) for name in names):
        new = Model(profile, Resources(), listing=find_listing(profile))
        assert _defaults(profile.model_dump_json(), None) == new.conditions


def test_code_from_a_run_is_deaf_to_a_settings_file(server, task_folder):
    run = server.run(task_folder, max_steps=1)
    Path("settings.ini").write_text("[run]\nnotices = true\nmax_agent_tokens = 9\ntarget = 3")
    exec(run.as_code().replace("pt.run", "settings_of"), names := {"settings_of": settings_of})
    assert (names["run"].target, names["run"].limits.given) == (None, {"max_steps": 1})


def settings_of(task, **arguments):
    return resolve(arguments)


@pytest.mark.slow
@needs_bubblewrap
@pytest.mark.filterwarnings("ignore:sandbox=")
def test_timings_pool_only_within_one_kind_of_processor_and_sandbox(monkeypatch):
    def run(seed, **settings):
        return search_here(hill_task(timed=True), teams=2, max_steps=1, seed=seed, **settings)

    runs = [run(0), run(1), run(2, sandbox="none")]
    monkeypatch.setattr("parallel_teams.runs.timed_on.processor_kind", lambda: "Z80")
    runs.append(run(3))
    assert runs[0].teams["timed_on"][0] == f"{processor_kind()}, bubblewrap"
    assert sorted(pool_sizes(*runs)) == [2, 2, 4]
    with pytest.raises(ValueError, match="more than one kind of machine"):
        pt.recommend(pl.concat(each.teams for each in runs), 4)

    assert pt.resume(runs[0], max_steps=2, progress=False).status == "finished"
    with pytest.raises(ValueError, match=r"timed on Z80, bubblewrap.*start_from"):
        pt.resume(runs[3], max_steps=2)
    assert (runs[3].status, len(runs[3].steps)) == ("finished", 2)
    assert search_here(hill_task(), max_steps=1).teams["timed_on"][0] is None


def test_processors_with_one_name_or_none_are_told_apart():
    info = Path("cpuinfo")
    info.write_text("processor\t: 0\ncpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\n\n")
    assert processor_kind(info) == "AMD EPYC (25/1)"
    info.write_text("processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd40\n\n")
    assert processor_kind(info).endswith(" (0x41/0xd40)")
