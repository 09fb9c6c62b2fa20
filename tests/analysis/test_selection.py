"""Estimates, intervals and advice, on scores whose answer is known."""

import itertools
import math
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from helpers import count_task

import parallel_teams as pt
from parallel_teams.analysis import calibration, comparisons, plots
from parallel_teams.analysis.comparisons import normal_fit
from parallel_teams.analysis.pools import DataNote, as_of
from parallel_teams.launch.record import manifest_of
from parallel_teams.runs import frames
from parallel_teams.runs.charts import svg
from parallel_teams.runs.folder import RunFolder
from parallel_teams.runs.team_labels import Launch
from parallel_teams.settings.plan import plan_teams
from parallel_teams.settings.resolve import resolve
from parallel_teams.util.errors import SetupError

quietly = pytest.mark.filterwarnings("ignore::parallel_teams.analysis.pools.DataNote")
FIGURES = ["expected", "low", "high", "normal"]


def pilot(arms, **labels):
    frames = (pl.DataFrame({"team_size": k, "score": np.array(s, float)}) for k, s in arms.items())
    return pl.concat(frames).with_columns(**{name: pl.lit(v) for name, v in labels.items()})


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_expected_best_is_the_mean_over_all_subsets(rng):
    for _ in range(40):
        scores = rng.integers(-3, 4, rng.integers(1, 9)).tolist()
        for n in range(1, len(scores) + 1):
            maxima = [max(subset) for subset in itertools.combinations(scores, n)]
            assert pt.expected_best(scores, n) == pytest.approx(np.mean(maxima), abs=1e-12)


@pytest.mark.parametrize("n", [1, 2, 1000, 99_999, 100_000])
def test_expected_best_is_exact_for_a_pool_of_100_000(n):
    exact = Fraction(n * 100_001, n + 1)
    assert pt.expected_best(np.arange(1, 100_001), n) == pytest.approx(float(exact), rel=1e-11)


@pytest.mark.parametrize(
    ("scores", "n"),
    [([], 1), ([1, None], 1), ([1, math.nan], 1), (["1"], 1), ([1], 0), ([1, 2], 1.5), ([1], True)],
)
def test_expected_best_refuses_what_has_no_answer(scores, n):
    with pytest.raises(SetupError):
        pt.expected_best(scores, n)


@pytest.mark.parametrize("holdout", [False, True])
def test_minimising_mirrors_maximising(rng, holdout):
    up = pilot({1: rng.exponential(size=30), 5: rng.normal(size=8)})
    up = up.with_columns(holdout_score=pl.col("score") + rng.normal(size=38))
    down = up.with_columns(-pl.col("score", "holdout_score"), direction=pl.lit("min"))
    first, second = (pt.selection_curve(f, [5, 30, 100], holdout=holdout) for f in (up, down))
    mirrored = -second.select("expected", "high", "low", "normal").to_numpy()
    np.testing.assert_allclose(first.select(FIGURES).to_numpy(), mirrored)
    assert pt.recommend(up, 50).probability == pt.recommend(down, 50).probability


def test_only_the_seed_moves_an_interval(rng):
    frame = pilot({1: rng.normal(size=30)}, task="a")
    alone = pt.selection_curve(frame, [10])
    crowded = pl.concat([pilot({1: [7, 900]}, task="b"), frame.reverse()])
    assert pt.selection_curve(crowded, [10]).filter(task="a").equals(alone)
    assert pt.selection_curve(frame, [10], seed=1)["high"][0] != alone["high"][0]


@pytest.mark.parametrize("label", ["task", "model", "limits", "protocol", "harness", "tuning"])
def test_unlike_teams_never_share_a_pool(label):
    frame = pl.DataFrame({label: ["a", "a", "b", "b"], "team_size": 2, "score": [1, 3, 10, 30]})
    assert pt.selection_curve(frame, [2]).select(label, "expected").rows() == [("a", 2), ("b", 20)]


def test_a_spending_cap_that_was_not_reached_does_not_split_a_pool():
    limits = ["minutes=5, max_cost=10", "minutes=5, max_cost=99.5", "minutes=5"]
    curve = pt.selection_curve(pl.DataFrame({"limits": limits, "score": [1, 2, 3]}), [3])
    assert curve.select("pool", "limits").rows() == [(3, "minutes=5")]


def test_failed_teams_are_left_out_and_empty_ones_get_the_floor():
    status = ["finished", "finished", "failed", "queued"]
    frame = pl.DataFrame({"score": [8, None, 99, None], "status": status, "floor": 2})
    with pytest.warns(DataNote) as said:
        curve = pt.selection_curve(frame, [1])
    assert curve.select("expected", "pool", "left_out").row(0) == (5, 2, 2)
    assert "1 of 4 teams failed" in str(said[0].message)


@pytest.mark.parametrize(
    ("unit", "budget", "teams"),
    [
        ("agents", 9, [9, 2]),
        ("dollars", 9, [9, 1]),
        ("tokens", 1e4, [10, 1]),
        ("agent_hours", 4, [2, 1]),
    ],
)
def test_each_unit_buys_its_own_number_of_teams(unit, budget, teams):
    used = {"cost": [0.5, 1.5, 5, 7], "tokens": [900, 1100, 6000, 6000]}
    frame = pl.DataFrame({"team_size": [1, 1, 4, 4], "score": [1, 2, 3, 4], **used})
    frame = frame.with_columns(seconds=pl.Series([7200, 7200, 3600, 3600]))
    assert pt.selection_curve(frame, [budget], unit=unit)["teams"].to_list() == teams


def test_held_out_scores_follow_the_live_choice_and_share_ties(rng):
    live, held = rng.integers(0, 4, 7), rng.normal(size=7)
    curve = pt.selection_curve(
        pl.DataFrame({"score": live, "holdout_score": held}), [3], holdout=True
    )
    subsets = map(list, itertools.combinations(range(7), 3))
    chosen = [held[s][live[s] == live[s].max()].mean() for s in subsets]
    assert curve["expected"][0] == pytest.approx(np.mean(chosen))


@pytest.mark.slow
def test_held_out_intervals_cover(rng):
    live = rng.normal(size=200 * 15)
    held = 0.6 * live + 0.8 * rng.normal(size=live.size)
    frame = pl.DataFrame({"task": np.arange(live.size) // 15, "score": live, "holdout_score": held})
    curves = pt.selection_curve(frame, [1, 15], holdout=True)
    for n in (1, 15):
        truth = pl.lit(0.6 * pt.normal_max(n))
        assert curves.filter(teams=n).select(truth.is_between("low", "high").mean()).item() > 0.88


@pytest.mark.slow
@pytest.mark.parametrize(("size", "widest"), [(10, 6), (100, 4.4)])
def test_intervals_cover_and_stay_narrow(size, widest):
    cells = calibration.coverage(calibration.FAMILIES, size, [1, size // 2, size], repeats=150)
    assert cells["coverage"].min() >= 0.8
    assert cells["coverage"].mean() >= 0.9
    assert cells["width"].max() < widest


def test_a_large_pool_gets_the_textbook_interval_for_its_mean(rng):
    scores = np.where(rng.random(20_000) < 0.6, 0, rng.normal(5, 1, 20_000))
    row = pt.selection_curve(pilot({1: scores}), [1]).row(0, named=True)
    error = 1.96 * scores.std() / math.sqrt(len(scores))
    assert [row["low"], row["high"]] == pytest.approx(
        scores.mean() + np.array([-error, error]), abs=error / 10
    )


@quietly
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 25))]
)
def test_awkward_pools_give_ordered_finite_figures(seed):
    rng = np.random.default_rng(seed)
    levels = rng.choice([0, 1e-9, 0.1, 100, -3e8], rng.integers(1, 4))
    frame = pilot({k: rng.choice(levels, rng.integers(1, 12)) for k in (1, 2, 5)})
    frame = frame.with_columns(holdout_score=pl.col("score").shuffle(seed))
    for holdout in (False, True):
        curve = pt.selection_curve(frame, [1, 2, 5, 10, 10**6], holdout=holdout)
        assert curve.select(pl.all_horizontal(pl.col(FIGURES).is_finite()).all()).item()
        assert curve.select(pl.col("expected").is_between("low", "high").all()).item()
    assert pt.recommend(frame, 10**6).options["probability"].sum() == pytest.approx(1)
    assert not comparisons.gain_share(frame, 2, 5)["low"].is_nan().any()
    assert len(comparisons.multiplier(frame)) == 2
    assert len(normal_fit(frame)) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"score": [1.0, math.nan]}, "Row 1 .* NaN"),
        ({"score": ["1", "2"]}, "must hold numbers"),
        ({"team_size": [1, 0]}, "Row 1 .* whole number"),
        ({"team_size": [None, 1]}, "Row 0 .* whole number"),
        ({"direction": ["max", "min"]}, "both directions"),
        ({"direction": "lower"}, '"max" or "min"'),
        ({"status": "ok"}, "must be one of"),
        ({"status": "failed"}, "2 of 2 teams failed"),
    ],
)
def test_a_bad_frame_is_refused_with_the_cause(change, cause):
    with pytest.raises(SetupError, match=cause):
        pt.selection_curve(pl.DataFrame({"score": [1, 2]} | change), [1])


def test_the_advice_follows_the_budget(rng):
    frame = pilot({1: rng.normal(0, 3, 2000), 10: rng.normal(5.5, 0.2, 200)})
    small, large = pt.recommend(frame, 10), pt.recommend(frame, 500)
    assert (small.team_size, small.teams, large.team_size, large.teams) == (10, 1, 1, 500)
    assert min(small.probability, large.probability) > 0.9
    assert "extrapolates" not in str(large)
    assert "extrapolates" in str(pt.recommend(frame, 5000))


def test_solo_agents_are_not_extrapolated_past_a_ceiling(rng):
    advice = pt.recommend(pilot({1: rng.uniform(0, 95, 20), 10: [100] * 8 + [90, 97]}), 100)
    assert advice.team_size == 10
    assert advice.options["high"].max() <= 100


def test_equal_arms_are_a_toss_up_and_more_runs_are_named():
    advice = pt.recommend(pilot({1: [0] * 5 + [1] * 20, 5: [1] * 10}), 100)
    assert advice.probability < 0.6
    assert "No clear winner" in str(advice)
    assert {arm["team_size"] for arm in advice.more_runs} == {1, 5}


@pytest.mark.parametrize(
    ("arms", "more"),
    [({1: range(30)}, {10: 5}), ({10: range(6)}, {1: 5}), ({1: [3], 10: [9]}, {1: 4, 10: 4})],
)
def test_too_little_data_is_said_with_the_runs_to_add(arms, more):
    advice = pt.recommend(pilot(arms), 100)
    assert not advice.enough_data
    assert (advice.probability or 0) < 0.8
    assert str(advice).startswith("Too little data")
    assert {arm["team_size"]: arm["teams"] for arm in advice.more_runs} == more


def test_models_are_compared_in_dollars_and_never_in_agents(rng):
    cheap = pilot({10: rng.normal(60, 5, 40)}, model="small", cost=1.0)
    dear = pilot({1: rng.normal(58, 5, 40)}, model="<b>large</b>", cost=20.0)
    with pytest.raises(SetupError, match="more than one model"):
        pt.recommend(pl.concat([cheap, dear]), 100)
    advice = pt.recommend(pl.concat([cheap, dear]), 20, unit="dollars")
    assert advice.reasons[0] == "Run 20 teams of 10 (small)."
    assert "&lt;b&gt;large" in advice._repr_html_()


def test_a_far_floor_does_not_blur_the_leaders():
    arms = {1: [*np.linspace(0.3, 0.4, 29), 5000], 5: np.linspace(0.1, 0.15, 20)}
    advice = pt.recommend(pilot(arms, direction="min"), 100)
    assert advice.team_size == 5
    assert advice.probability > 0.9


def timed(frame, seconds, status):
    history = pl.concat_str(pl.lit('{"tokens": [], "scores": [[0, '), "score", pl.lit("]]}"))
    return frame.with_columns(history=history, seconds=pl.lit(seconds), status=pl.lit(status))


def test_advice_from_a_stopped_pilot_carries_its_time_limit():
    frame = timed(pilot({1: range(9), 5: range(50, 59)}, cost=5.0), 600.0, "stopped")
    advice = pt.recommend(frame, 45, unit="dollars")
    assert advice.reasons[0] == "Run 9 teams of 5, cut off at minute 10 as the pilot was."


def test_a_false_start_is_named_and_winds_nothing_back():
    done = timed(pilot({1: range(9), 5: range(50, 59)}), 600.0, "finished")
    advice = pt.recommend(pl.concat([done, timed(pilot({2: [0]}), 1.0, "stopped")]), 10)
    assert advice.reasons[0] == "Run 2 teams of 5."
    assert "Nothing is left of teams of 2" in str(advice)


def test_teams_that_are_not_yet_scored_give_no_verdict():
    waiting = pilot({5: range(6)}, status="running").with_columns(score=pl.lit(None, pl.Float64))
    frame = pl.concat([pilot({1: range(10)}, status="finished"), waiting])
    assert not pt.recommend(frame, 100).enough_data


def test_more_runs_name_their_models():
    frame = pl.concat(pilot({1: range(3)}, model=name, cost=1.0) for name in "ab")
    assert {arm["model"] for arm in pt.recommend(frame, 3, unit="dollars").more_runs} == {"a", "b"}


def test_a_rare_leap_is_pointed_out(rng):
    calm = {1: rng.normal(size=40), 5: rng.normal(size=12)}
    assert "leaps" not in str(pt.recommend(pilot(calm), 40))
    assert "leaps" in str(pt.recommend(pilot(calm | {1: [*calm[1], 9]}), 40))


def test_where_the_pool_covers_the_budget_the_advice_has_the_exact_figures():
    frame = pilot({1: range(10, 70, 10), 4: range(55, 70, 3)})
    advice, curve = pt.recommend(frame, 4), pt.selection_curve(frame, [4])
    assert advice.options["estimate"].to_list() == pytest.approx([56, 61])
    assert advice.options.select("low", "high").equals(curve.select("low", "high"))
    assert (advice.team_size, advice.probability > 0.5) == (4, True)
    estimates = [pt.recommend(frame, n).options["estimate"][0] for n in range(1, 12)]
    assert estimates == sorted(estimates)


@quietly
@pytest.mark.parametrize("seed", range(12))
def test_no_figure_leaves_what_is_possible(seed):
    rng, lowest = np.random.default_rng(seed), seed % 2
    task = {"direction": ("max", "min")[lowest], "floor": 10 * lowest}
    arms = {k: rng.uniform(0, 10, rng.integers(1, 9)).round(seed % 3) for k in (1, 2, 5)}
    frame = pilot(arms, **task, best_possible=10 - 10 * lowest)
    frame = frame.with_columns(holdout_score=pl.col("score").shuffle(seed))
    tables = [pt.selection_curve(frame, [1, 5, 1000], holdout=h)[FIGURES] for h in (False, True)]
    tables += [
        pt.recommend(frame, n).options["estimate", "low", "high", "cautious"] for n in (5, 1000)
    ]
    figures = np.concatenate([table.to_numpy().ravel() for table in tables])
    assert 0 <= np.nanmin(figures) <= np.nanmax(figures) <= 10


def test_a_bound_that_a_score_beats_is_not_believed():
    advice = pt.recommend(pilot({1: range(9), 2: range(5, 14)}, best_possible=10), 4)
    assert "A score beats the best possible, 10" in str(advice)
    assert advice.options["estimate"].max() > 10


def test_a_tiny_pool_with_no_bound_gives_no_wild_number():
    advice = pt.recommend(pilot({1: [3.1, 9.4], 4: [2.2, 5.3]}, direction="min"), 100)
    assert "too little data to estimate" in str(advice)
    assert "Expect" not in str(advice)
    assert advice.options.select("estimate", "low", "high").count().row(0) == (0, 0, 0)


@pytest.mark.parametrize(
    ("arms", "task", "budget"),
    [
        ({1: [5, 1], 4: [60, 2]}, {"best_possible": 100}, 4),
        (
            {1: [0.9, 0.5, 0.2, 0.7, 0.05], 4: [0.3, 0.2, 0.1, 0.25, 0.15]},
            {"direction": "min"},
            100,
        ),
    ],
)
def test_a_small_pool_of_positive_scores_prints_no_negative_one(arms, task, budget):
    advice = pt.recommend(pilot(arms, **task), budget)
    assert advice.reasons[0].startswith("Too little data")
    assert " -" not in str(advice)


def test_a_close_call_never_goes_against_the_exact_figures():
    arms = {1: [52, 45, 46, 26, 68, 61, 47, 58], 4: [61, 58, 64, 59, 59, 57]}
    assert pt.recommend(pilot(arms), 4).team_size == 1


def test_advised_arms_bring_the_pilot_s_settings_unless_the_call_has_its_own():
    labels = {"harness": "search", "limits": "max_steps=4", "tuning": "copy_probability=0.9"}
    launch = Launch(harness="search", limits={"max_steps": 4}, sharing={"copy_probability": 0.9})
    labels["launch"] = launch.text
    arms = pt.recommend(pilot({1: range(5), 2: range(9, 14)}, **labels), 4).arms
    same, longer = resolve({"arms": arms}), resolve({"arms": arms, "minutes": 2})
    assert (same.harness, same.copy_probability, same.limits.given) == (
        "search",
        0.9,
        {"max_steps": 4},
    )
    assert plan_teams(longer)[0].limits.given == {"minutes": 2}


def test_solo_agents_are_one_pool_under_any_protocol(rng):
    solos = [pilot({1: rng.normal(9, 1, 20)}, protocol=name) for name in ("forum", "verified")]
    advice = pt.recommend(pl.concat([*solos, pilot({5: rng.normal(size=9)}, protocol="forum")]), 20)
    assert (advice.reasons[0], advice.probability > 0.99) == ("Run 20 solo agents.", True)
    assert advice.arms == [{"team_size": 1, "teams": 20}]


def test_a_pilot_is_advised_against_only_where_it_cannot_pay(rng):
    frame = pilot({1: rng.normal(size=10), 5: rng.normal(1, 1, 6)})
    small, large = pt.recommend(frame, 20), pt.recommend(frame, 20_000)
    assert "That would cost 40 agents" in str(small)
    assert small.tournament == [{"budget": 20, "schedule": "tournament"}]
    assert "run this guess" in str(small)
    assert "With capable language models it is untested" in str(small)
    assert "tournament" not in str(large)
    assert large.more_runs
    assert (large.tournament, "skip the pilot" in str(large)) == ([], False)


@pytest.mark.slow
def test_heavy_tails_are_covered():
    cells = calibration.coverage(calibration.HARD, 100, [100], repeats=250)
    assert cells["coverage"].min() >= 0.82  # an exponential tail alone covers 74%


@pytest.mark.slow
@quietly
@pytest.mark.parametrize(
    "label", ["\N{ROCKET}" * 200, "a\x00\x1b\ufffe", "__proto__", "\"'</svg>{x}", "\n", "x" * 9999]
)
def test_no_label_breaks_a_chart(label):
    frame = pl.concat(pilot({1: range(5), 2: range(5)}, task=label, tuning=label + n) for n in "ab")
    for chart in (plots.distribution_chart(frame), plots.shapes_chart(frame, 2, by="tuning")):
        drawing = ElementTree.fromstring(svg(chart))
        assert float(drawing.get("width")) < 6000
        assert len({title.text for title in drawing.iterfind(".//{*}title")}) >= 2


@quietly
def test_more_runs_repeat_the_conditions_of_the_pilot():
    labels = {"harness": "search", "limits": "max_steps=10", "tuning": "copy_probability=1.0"}
    launch = Launch(harness="search", limits={"max_steps": 10}, sharing={"copy_probability": 1})
    labels["launch"] = launch.text
    settings = resolve({"arms": pt.recommend(pilot({3: range(3)}, **labels), 9).more_runs})
    found = settings.harness, settings.limits.given, settings.copy_probability
    assert found == ("search", {"max_steps": 10}, 1)

    more = pt.recommend(pilot({2: range(3)}, model="openai/a", profile="openai/a"), 4).more_runs
    assert resolve({"arms": more}).profile.model == "openai/a"
    assert resolve({"arms": more, "model": "openai/b"}).profile.model == "openai/b"


@quietly
def test_more_runs_of_a_mixed_team_have_a_model_for_each_member():
    launch = Launch(harness="llm", model=["openai/a", "openai/b"]).text
    frame = pilot({2: range(3)}, model="openai/a + openai/b", launch=launch)
    more = pt.recommend(frame, 4).more_runs
    assert [arm["model"] for arm in more] == ["openai/a", ["openai/a", "openai/b"]]
    assert resolve({"arms": more}).agents == 5 + 2 * 2


def planned(**settings):
    """The table of a run with these settings, with made-up scores that favour its later teams."""
    Path("run.json").write_text(manifest_of(count_task(), resolve(settings)).model_dump_json())
    teams = frames.teams(RunFolder(Path.cwd()))
    return teams.with_columns(status=pl.lit("finished"), score=pl.col("team") * 1.0, seconds=600.0)


def saved(teams, name="teams.csv"):
    (teams.write_csv if name.endswith(".csv") else teams.write_parquet)(name)
    return pt.read_scores(name)


@pytest.mark.parametrize("name", ["teams.csv", "teams.parquet"])
@pytest.mark.parametrize(
    "model",
    ["openai/a + b", "openai/a (1)", ["openai/a + b", "openai/2 \N{MULTIPLICATION SIGN} c"]],
)
def test_a_saved_table_launches_its_teams_again_whatever_their_names(model, name):
    settings = {"harness": ["llm", "codex"], "minutes": 2.5, "notices": True, "index_titles": 3}
    teams = saved(planned(arms=[{"teams": 5, "team_size": 2, "model": model}], **settings), name)
    arms = pt.recommend(teams, 4).arms
    assert arms == [{"team_size": 2, "teams": 2, "protocol": "forum", "model": model}]
    assert arms.defaults == settings


def test_a_second_profile_of_one_model_is_launched_by_that_model_s_name():
    arms = [{"teams": 5, "model": {"model": "openai/a", "temperature": t}} for t in (0.1, 0.9)]
    assert pt.recommend(planned(arms=arms, max_steps=3), 2).arms[0]["model"] == "openai/a"


def test_teams_as_of_an_earlier_minute_are_launched_for_that_long():
    teams = planned(harness="search", teams=5, minutes=10, max_steps=9)
    earlier = as_of(teams, 3).with_columns(score="team")
    assert pt.recommend(earlier, 2).arms.defaults.items() >= {"minutes": 3, "max_steps": 9}.items()


def test_solo_agents_pool_across_sharing_only_where_a_record_explains_the_label():
    def pools(*tables):
        curve = pt.selection_curve(pl.concat(tables, how="diagonal_relaxed"), [1])
        return sorted(curve["pool"])

    quiet, loud = (
        planned(model="openai/a", teams=3, max_steps=1, notices=n) for n in (False, True)
    )
    legacy = {"legacy_fingerprint": pl.lit("earlier"), "legacy_tuning": "team"}
    released = saved(loud.drop("launch").with_columns(**legacy))
    assert pools(quiet, loud) == pools(loud, released) == [6]
    assert pools(quiet, loud, released) == [9]
    assert pools(quiet, released) == [3, 3]
    assert pools(quiet, loud.with_columns(tuning=pl.lit("another prompt"))) == [3, 3]


@pytest.mark.parametrize("launch", [None, 7, "on Tuesday", '{"harness":"llm","limits":{"x":1}}'])
def test_labels_without_a_record_are_not_taken_apart(launch):
    labels = {"model": "openai/a + b", "limits": "max_steps=4", "tuning": "notices=True"}
    advice = pt.recommend(pilot({2: range(5)}, **labels, launch=launch), 4)
    assert (advice.arms[0]["model"], advice.arms.defaults) == ("openai/a + b", {})
    assert "The pilot had max_steps=4." in str(advice)
    assert "give a new run the pilot's limits and tuning yourself" in str(advice)
