"""The gravity task's mathematics, against other methods, and what its score rewards."""

import json
import runpy
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.integrate import tplquad

import parallel_teams as pt
from parallel_teams.tasks import gravity
from parallel_teams.tasks.gravity import BLOCK, anomaly, answer_of, build, cores

pytestmark = pytest.mark.filterwarnings("error")
TASK = build()
SCORER = TASK.verify
LOW, HIGH = np.transpose(list(BLOCK.values()))
NEWTON = 6.6743e-11 * 1e5  # in SI units, times mGal per m/s^2


def verdict(text, holdout=False):
    Path("answer.json").write_text(text)
    return SCORER(SimpleNamespace(path=Path(), holdout=holdout))


@pytest.mark.parametrize("station", [(1000, 2000), (1200, 1950), (800, 1700), (3000, 100)])
def test_a_block_pulls_as_newtons_law_integrates(station):
    """The stations are above the middle, an edge and a corner, and far away."""

    def pull(z, y, x):
        return z / ((x - station[0]) ** 2 + (y - station[1]) ** 2 + z**2) ** 1.5

    expected = NEWTON * 500 * tplquad(pull, 800, 1200, 1700, 2300, 150, 450)[0]
    block = np.array([[1000, 2000, 150, 400, 600, 300, 500]])
    assert anomaly(block, np.array([station]))[0] == pytest.approx(expected, rel=1e-8)


def test_distant_cubes_pull_like_point_masses():
    cubes = np.array([[0, 0, 1150, 100, 100, 100, 1000], [900, 400, 950, 100, 100, 100, 300]])
    offsets = np.array([[-300, -200, 1200], [600, 200, 1000]])
    pulls = NEWTON * np.array([1e9, 3e8]) * offsets[:, 2] / np.linalg.norm(offsets, axis=1) ** 3
    assert anomaly(cubes, np.array([[300, 200]]))[0] == pytest.approx(pulls.sum(), rel=1e-4)


def test_cores_average_over_depth_and_add_overlaps():
    blocks = np.array([[1000, 2000, 75, 200, 600, 100, 400], [1000, 2200, 100, 800, 100, 50, 50]])
    both, first, neither = cores(blocks, np.array([[1050, 2200], [950, 1750], [1250, 2000]]))
    assert both.tolist() == [0, 200, 450, 200] + [0] * 36
    assert first.tolist() == [0, 200, 400, 200] + [0] * 36
    assert not neither.any()


def test_held_out_recovery_is_near_the_exact_volume_integral():
    def inner(first, second):
        total = 0
        for a, b in product(first, second):
            low = np.maximum(*([*(c[:2] - c[3:5] / 2), c[2]] for c in (a, b)))
            high = np.minimum(*([*(c[:2] + c[3:5] / 2), c[2] + c[5]] for c in (a, b)))
            total += np.prod(np.maximum(high - low, 0)) * a[6] * b[6]
        return total

    truth, guess = SCORER.truth, SCORER.truth + np.array([200, -150, 100, 0, 100, 0, -100])
    exact = 1 - np.sqrt(1 - 2 * inner(guess, truth) / (inner(guess, guess) + inner(truth, truth)))
    assert 0.1 < exact < 0.9
    assert SCORER.judge(guess, holdout=True).metrics["recovery"] == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize("size", gravity.SIZES)
def test_the_truth_is_a_valid_answer_that_fits_the_survey_to_its_noise(size):
    for seed in range(20):
        scorer = build(seed, size).verify
        assert ((scorer.truth >= LOW) & (scorer.truth <= HIGH)).all()
        assert gravity.residuals(scorer.truth, scorer.survey).std() == pytest.approx(0.05, rel=0.3)


def test_the_order_of_the_blocks_does_not_matter():
    assert verdict(answer_of(SCORER.truth[::-1])).score == pytest.approx(100)


def test_every_random_point_has_its_own_score_and_corners_stay_in_range():
    rng, scorer = np.random.default_rng(0), build(size="small").verify
    inside, corners = (
        [scorer.judge(LOW + (HIGH - LOW) * point).score for point in points]
        for points in (rng.random((200, 2, 7)), rng.integers(0, 2, (200, 2, 7)))
    )
    assert len(set(inside) - {0}) == 200
    assert 0 <= min(corners) < max(corners) < 100


def test_the_sets_of_places_are_separate_and_feedback_is_public(capsys):
    sets = [SCORER.survey[:, :2], *vars(SCORER.live).values(), *vars(SCORER.held_out).values()]
    assert len(np.unique(np.vstack(sets), axis=0)) == sum(map(len, sets))

    live, held_out = (verdict(TASK.workspace["answer.json"], flag) for flag in (False, True))
    assert live.score != held_out.score
    for name, text in TASK.workspace.items():
        Path(name).write_text(text)
    runpy.run_path("check.py", run_name="__main__")
    assert capsys.readouterr().out.strip() == live.feedback == held_out.feedback
    assert "random" not in TASK.workspace["check.py"]


@pytest.mark.parametrize(
    "change",
    [{"top_0": 0}, {"density_3": -1}, {"width_0": 1e308}, {"x_12": 900}, {"recovery": 1}]
    + [{"y_1": bad} for bad in ("900", None, True, [900], np.nan)],
)
def test_a_malformed_model_is_invalid(change):
    with pytest.raises(pt.Invalid):
        verdict(json.dumps(json.loads(TASK.workspace["answer.json"]) | change))
