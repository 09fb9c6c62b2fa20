"""The fit against painted cells and a closed form, and the limits on a function."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from scipy.special import exp1

import parallel_teams as pt
from parallel_teams.tasks.ad_placement import SIDE, STARTER, build, make_cases, mean_fit

PAIR = [[10, 10], [30, 10]], [400, 400]


def paint(points, wanted, boxes):
    """The score or None, by counting cells in exact arithmetic."""
    layers = np.zeros((len(boxes), 12, 12), int)
    for layer, (left, bottom, right, top) in zip(layers, boxes, strict=True):
        layer[left:right, bottom:top] = 1
    held = all(layer[x, y] for layer, (x, y) in zip(layers, points, strict=True))
    if not held or layers.sum(axis=0).max() > 1:
        return None
    ratios = map(Fraction, layers.sum(axis=(1, 2)).tolist(), wanted)
    return float(100 * sum(min(ratio, 1 / ratio) for ratio in ratios) / len(boxes))


def test_the_fit_agrees_with_painting():
    random, valid = np.random.RandomState(0), 0
    for _ in range(2000):
        points, wanted = random.randint(0, 12, (3, 2)), random.randint(1, 30, 3).tolist()
        reach = random.choice([-1, 0, 1, 2, 3], (2, 3, 2), p=[0.04, 0.24, 0.24, 0.24, 0.24])
        boxes = np.hstack([points - reach[0], points + 1 + reach[1]]).clip(0, 12).tolist()
        if (expected := paint(points, wanted, boxes)) is None:
            with pytest.raises(pt.Invalid):
                mean_fit((points, wanted), boxes)
        else:
            assert mean_fit((points, wanted), boxes) == pytest.approx(expected)
            valid += 1
    assert 200 < valid < 1800


def test_equal_strips_score_what_theory_says():
    """Gaps between many random cuts are exponential, so the mean fit is 1 - 2/e + E1(1)."""
    strips = [[x, 0, x + 50, SIDE] for x in range(0, SIDE, 50)]
    points = [strip[:2] for strip in strips]
    fits = [mean_fit((points, areas), strips) for _, areas in make_cases(0, "live", [200] * 100)]
    assert np.mean(fits) == pytest.approx(100 * (1 - 2 / np.e + exp1(1)), abs=0.6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("second", "why"),
    [
        ([20, 0, 40], "shape"),
        ([20, 0, 40, "20"], "finite numbers"),
        ([20, 0, 40, None], "finite numbers"),
        ([20, 0, 40, float("nan")], "finite numbers"),
        ([20, 0, 40, 2**64 + 20], "finite numbers"),
        ([20, 0, 40, 1e300], "whole"),
        ([20, 0, 40, 20.5], "whole"),
        ([20, -1, 40, 20], "from 0 to 10000"),
        ([20, 0, SIDE + 1, 20], "from 0 to 10000"),
        ([40, 20, 20, 0], "hold its point"),
        ([30, 10, 30, 10], "hold its point"),
        ([20, 0, 30, 20], "hold its point"),
        ([19, 0, 40, 20], "overlap"),
        ([0, 0, 40, 40], "overlap"),
    ],
)
def test_a_wrong_answer_is_refused(second, why):
    with pytest.raises(pt.Invalid, match=why):
        mean_fit(PAIR, [[0, 0, 20, 20], second])


def test_the_cases_are_as_the_instruction_says():
    [(points, areas)] = make_cases(0, "live", [1000])
    assert len(set(map(tuple, points))) == len(areas) == 1000
    assert min(areas) > 0
    assert sum(areas) == SIDE**2
    assert stats.kstest(np.ravel(points), stats.uniform(0, SIDE).cdf).pvalue > 0.01


def test_agents_get_neither_the_hidden_cases_nor_the_generator():
    files = build(size="small").workspace
    public, live, held_out = (make_cases(0, use, [20]) for use in ("public", "live", "held out"))
    assert live != held_out
    assert [str(cases[0][1]) in str(files) for cases in (public, live, held_out)] == [1, 0, 0]
    assert "random" not in files["check.py"]


@pytest.mark.tasks
@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("def place(*case):\n    while True: pass", "3 s of CPU time"),
        ("import os\nos.system('sleep 2')\n" + STARTER, "more than 2 processes"),
        ("def place(*case):\n    bytearray(2**30)", "MemoryError"),
        ("import scipy.optimize, scipy.spatial\n" + STARTER, "Mean fit"),
    ],
    ids=["CPU time", "processes", "memory", "scipy is within them"],
)
def test_the_limits_hold(source, told):
    Path("solution.py").write_text(source)
    assert told in pt.verify("ad_placement:size=small", ".").feedback
