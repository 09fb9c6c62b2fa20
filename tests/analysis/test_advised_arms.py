"""What `pt.run(task, arms=advice.arms)` takes from the pilot's record. No model is called."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from helpers import count_task

import parallel_teams as pt
from parallel_teams.launch.record import record_of
from parallel_teams.runs import frames
from parallel_teams.runs.folder import RunFolder
from parallel_teams.settings.resolve import resolve
from parallel_teams.status import StopReason
from parallel_teams.util.errors import SetupError

OWN = {"model": "openai/own", "api_base": "http://127.0.0.1:1/v1", "api_key_env": "LAB_KEY"}
OWN |= {"price": (1, 4), "temperature": 0.3, "extra": {"user": "x"}}


def table(folder):
    """Its scores are made up, and favour the later teams."""
    teams = frames.teams(RunFolder(folder.resolve()))
    return teams.with_columns(status=pl.lit("finished"), score=pl.col("team") * 1.0, seconds=600.0)


def pilot(**settings):
    folder = Path("pilot").resolve()
    folder.mkdir()
    manifest, _ = record_of(count_task(), resolve(settings), folder)
    (folder / "run.json").write_text(manifest.model_dump_json())
    return table(folder)


def members(arms, **call):
    settings = resolve({"arms": arms, **call})
    names = settings.models_of(settings.arms[-1])
    return [settings.models[name].model_dump(exclude_defaults=True) for name in names]


@pytest.mark.parametrize("which", ["arms", "more_runs", "tournament"])
def test_a_model_keeps_its_server_key_price_and_tuning(which):
    advice = pt.recommend(pilot(teams=3, max_steps=4, prompts={"begin": "Go."}, **OWN), 20)
    arms = getattr(advice, which)
    assert members(arms) == [OWN]
    assert resolve({"arms": arms}).prompts == {"begin": "Go."}
    moved = {"api_base": "http://127.0.0.1:2/v1", "temperature": 1}
    assert members(arms, **moved) == [OWN | moved]


def test_namesakes_in_one_team_and_its_advisor_stay_apart():
    other = {"model": "openai/own", "api_base": "http://127.0.0.1:2/v1"}
    team = [OWN, OWN | {"temperature": 0.9}]
    teams = pilot(model=team, protocol="rounds", advisor=other, teams=5, max_steps=4)
    assert members(pt.recommend(teams, 4).arms) == [*team, other]


def test_a_section_of_the_settings_file_says_where_its_model_is_now():
    def section(model, port):
        lines = f"[model.lab]\nmodel = {model}\napi_base = http://127.0.0.1:{port}/v1\n"
        Path("settings.ini").write_text(lines)
        return {"model": model, "api_base": f"http://127.0.0.1:{port}/v1"}

    then = section("openai/own", 1)
    arms = pt.recommend(pilot(model="lab", temperature=0.3, teams=5, max_steps=4), 4).arms
    now = section("openai/own", 2)
    assert members(arms) == [now | {"temperature": 0.3}]
    another = section("openai/another", 3)
    assert members(arms) == [another]
    Path("settings.ini").unlink()
    assert members(arms) == [then | {"temperature": 0.3}]


def test_a_copy_of_a_run_does_not_decide_where_a_key_is_sent():
    pilot(teams=5, max_steps=4, prompts={"begin": "Go."}, **OWN)
    arms = pt.recommend(table(Path(shutil.copytree("pilot", "theirs"))), 4).arms
    with pytest.raises(SetupError, match=r"server of its own\. .* Give api_base"):
        members(arms)
    mine = {"api_base": "http://127.0.0.1:2/v1"}
    assert members(arms, **mine) == [{"model": "openai/own", "temperature": 0.3} | mine]
    assert not resolve({"arms": arms, **mine}).prompts


def test_a_table_whose_folder_has_gone_is_not_sent_to_the_provider():
    teams = pilot(teams=5, max_steps=4, **OWN)
    shutil.rmtree("pilot")
    with pytest.raises(SetupError, match="Give api_base"):
        members(pt.recommend(teams, 4).arms)


@pytest.mark.parametrize("section", ["run", "model.openai/own"])
def test_a_key_never_goes_to_the_server_of_another_source(section):
    def write(**fields):
        lines = (f"{name} = {value}" for name, value in fields.items())
        Path("settings.ini").write_text("\n".join([f"[{section}]", "model = openai/own", *lines]))

    keyless = {name: OWN[name] for name in ("model", "api_base")}
    arms = pt.recommend(pilot(teams=5, max_steps=4, **keyless), 4).arms
    write(api_key_env="FOR_THE_PROVIDER", extra='{"user": "y"}')
    assert members(arms) == [keyless]

    Path("settings.ini").unlink()
    shutil.rmtree("pilot")
    arms = pt.recommend(pilot(teams=5, max_steps=4, **OWN), 4).arms
    write(api_base="http://127.0.0.1:2/v1", price="5, 25")
    moved = {"api_base": "http://127.0.0.1:2/v1", "price": (5, 25), "temperature": 0.3}
    assert members(arms) == [keyless | moved]


def test_the_cap_is_the_tighter_of_an_arms_and_its_runs_and_outlasts_an_uncapped_run():
    arms = [{"teams": 5, "max_cost": 10}]
    capped = pilot(arms=arms, max_steps=4, max_cost=4, **OWN)
    shutil.rmtree("pilot")
    both = pl.concat([capped, pilot(teams=5, max_steps=4, **OWN)])
    assert resolve({"arms": pt.recommend(both, 10).arms}).max_cost == 8


def test_a_cap_is_scaled_and_stands_for_the_moment_at_which_money_ran_out():
    teams = pilot(teams=5, max_steps=900, max_cost=2, **OWN)
    history = pl.lit('{"scores": [[0.1, 1]], "tokens": [[0.5, 100]]}')
    stopped = teams.with_columns(status=pl.lit("stopped"), seconds=0.548489, history=history)
    assert pt.recommend(stopped, 20).arms[0]["minutes"] == 0.00914

    stopped.with_columns(detail=pl.lit(StopReason.MAX_COST.value)).write_parquet("teams.parquet")
    arms = pt.recommend(pt.read_scores("teams.parquet"), 20).arms
    settings = resolve({"arms": arms})
    assert (settings.max_cost, settings.limits_of(settings.arms[0]).given) == (
        8,
        {"max_steps": 900},
    )
    assert resolve({"arms": arms, "max_cost": 50}).max_cost == 50
    assert resolve({"arms": arms, "max_steps": 2000}).max_cost == 8
    for of_the_file, cap in (3, 3), (500, 8):
        Path("settings.ini").write_text(f"[run]\nmax_cost = {of_the_file}\n")
        assert resolve({"arms": arms}).max_cost == cap


def test_search_agents_get_a_seed_that_the_pilot_did_not_use():
    advice = pt.recommend(pilot(harness="search", teams=3, max_steps=4, seed=7), 4)
    assert [resolve({"arms": arms}).seed for arms in (advice.arms, advice.more_runs)] == [8, 8]
    assert resolve({"arms": advice.arms, "seed": 0}).seed == 0


def test_a_bracket_of_several_kinds_is_whole_in_the_report():
    arms = [{"teams": 2, "team_size": 2, "protocol": name} for name in ("forum", "verified")]
    teams = pilot(harness="search", arms=arms, schedule="halving", max_steps=8)
    advice = pt.recommend(teams, 8)
    assert "several kinds of team" in str(advice)
    assert resolve({"arms": advice.arms}).arms[0].protocol == "verified"
    again = resolve(advice.arms.arguments(advice.arms.pilot, whole_bracket=True))
    assert (again.schedule, [each.model_dump() for each in again.arms]) == ("halving", arms)
