"""The cantilever task's mechanics, against other methods, and its guards against artefacts."""

import json
import runpy
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.linalg import spsolve

import parallel_teams as pt
from parallel_teams.tasks import cantilever
from parallel_teams.tasks.cantilever import build, compliance, densities, layout, starter

pytestmark = pytest.mark.filterwarnings("error")
TASK = build()
SCORER, SMALL = TASK.verify, build(size="small").verify
PROBLEM = SCORER.problem
BARS = starter(PROBLEM)


def verdict(text, holdout=False):
    Path("answer.json").write_text(text)
    return SCORER(SimpleNamespace(path=Path(), holdout=holdout))


def on_triangles(modulus, pads, cases):
    """Compliance by constant-strain triangles and sparse LU. It shares no code with the task."""
    rows = modulus.shape[1]
    number = np.arange((2 * rows + 1) * (rows + 1)).reshape(-1, rows + 1)
    shear, lame = 1 / 2.6, 0.3 / (1 - 0.3**2)
    law = np.array([[lame + 2 * shear, lame, 0], [lame, lame + 2 * shear, 0], [0, 0, shear]])
    stiffness, forces = 0, np.zeros((number.size, 2, len(pads), len(cases)))
    for corners in [(0, 0), (1, 0), (1, 1)], [(0, 0), (1, 1), (0, 1)]:
        _, dx, dy = np.linalg.inv(np.column_stack([np.ones(3), corners]))
        strain = np.array([np.kron(dx, [1, 0]), np.kron(dy, [0, 1]), np.ravel([dy, dx], "F")])
        nodes = np.stack([number[i : i + 2 * rows, j : j + rows] for i, j in corners], axis=-1)
        free = (2 * nodes[..., None] + [0, 1]).reshape(-1, 6)
        values = np.outer(modulus, strain.T @ law @ strain / 2).ravel()
        places = np.repeat(free, 6, axis=1).ravel(), np.tile(free, 6).ravel()
        stiffness += coo_array((values, places), shape=(2 * number.size,) * 2).tocsc()
        for pad, (i, j) in enumerate(np.array(pads) * rows // 12):
            loaded = nodes[i : i + rows // 12, j : j + rows // 12].ravel()
            np.add.at(forces[:, :, pad], loaded, cases[:, pad].T / (2 * len(loaded)))
    wall = 2 * (rows + 1)
    forces = forces.reshape(2 * number.size, -1)[wall:]
    work = (forces * spsolve(stiffness[wall:, wall:], forces)).sum(axis=0)
    return work.reshape(len(pads), -1).mean(axis=1)


def test_a_whole_bracket_agrees_with_a_solver_on_triangles():
    density = np.kron(
        densities(layout(starter(SMALL.problem), SMALL.problem), SMALL.problem), np.ones((6, 6))
    )
    cases = SMALL.live.cases[:3]
    expected = on_triangles(0.001 + 0.999 * density**3, SMALL.problem["pads"], cases)
    assert compliance(density, SMALL.problem, cases) == pytest.approx(expected, rel=0.01)


def test_an_element_has_the_energy_of_any_uniform_strain_and_none_for_a_rigid_motion():
    matrix, (x, y) = cantilever.element_stiffness(), np.transpose(cantilever.CORNERS)
    for a, b, c, d, shift in np.random.default_rng(0).normal(size=(10, 5)):
        moved = np.ravel([a * x + b * y + shift, c * x + d * y - shift], "F")
        expected = (a**2 + 0.6 * a * d + d**2) / 0.91 + (b + c) ** 2 / 2.6
        assert moved @ matrix @ moved == pytest.approx(expected)
    assert np.linalg.matrix_rank(matrix) == 5


def test_every_answer_is_black_and_white_on_the_limit_and_clear_of_the_pipe():
    rng, (x, y, radius) = np.random.default_rng(0), PROBLEM["pipe"]
    i, j = (np.indices((288, 144)) + 0.5) / 144
    noise = rng.random(BARS.shape)
    for heights in BARS, noise, noise.round(), noise * 1e-300, 0 * noise, 0 * noise + 1:
        pixels = layout(heights, PROBLEM)
        assert set(pixels.flat) == {0, 1}
        assert pixels.sum() == int(0.35 * pixels.size)
        assert not pixels[np.hypot(i - x, j - y) < radius].any()
        assert all(
            pixels[12 * a : 12 * a + 12, 12 * b : 12 * b + 12].all() for a, b in PROBLEM["pads"]
        )
        assert 0 < SCORER.judge(heights).score < 35


def test_the_window_takes_away_a_checkerboards_false_stiffness():
    """Squares that touch at their corners carry nothing, yet the bare mesh finds them stiff."""
    squares = np.indices((72, 36)).sum(axis=0) % 2.0
    bare, filtered = (
        SCORER.live.solid / compliance(density, PROBLEM, SCORER.live.cases).sum()
        for density in (squares, densities(np.kron(squares, np.ones((4, 4))), PROBLEM))
    )
    assert bare > 0.35
    assert filtered == pytest.approx(0.5**3, abs=0.01)


def test_the_window_creates_no_material_at_the_edges():
    pixels = np.random.default_rng(0).integers(0, 2, (288, 144)).astype(float)
    for refine in 1, 2:
        assert densities(pixels, PROBLEM | {"pads": []}, refine).mean() == pytest.approx(
            pixels.mean()
        )


def test_a_cut_bracket_is_named_and_scores_less_as_the_gap_widens():
    verdicts = []
    for gap in 0, 2, 6:
        heights = BARS.copy()
        heights[3 : 3 + gap] = 0
        verdicts.append(SCORER.judge(heights))
    whole, narrow, wide = verdicts
    assert whole.score / 5 > narrow.score > wide.score > 0
    assert whole.feedback == "Every pad is joined to the wall."
    assert narrow.feedback.endswith("wall: 0, 1, 2.")


def test_every_random_point_has_its_own_score():
    points = np.random.default_rng(0).random((100, 7, 4))
    assert len({SMALL.judge(point).score for point in points}) == 100


def test_every_seed_is_another_problem_with_pads_apart_from_each_other_and_the_pipe():
    problems = [
        cantilever.make_problem(np.random.RandomState([seed, 0]), size)
        for seed, size in product(range(100), cantilever.SIZES)
    ]
    assert len(set(map(json.dumps, problems))) == 300
    for problem in problems:
        corners, (*centre, radius) = np.array(problem["pads"]) / 12, problem["pipe"]
        assert len(np.unique(corners, axis=0)) == len(corners)
        nearest = np.clip(centre, corners, corners + 1 / 12)
        assert np.linalg.norm(nearest - centre, axis=1).min() > radius


def test_check_py_is_the_verifier_on_other_cases(capsys):
    for name, text in TASK.workspace.items():
        Path(name).write_text(text)
    public = runpy.run_path("check.py", run_name="__main__")["CASES"]
    printed = capsys.readouterr().out
    for refine in 1, 2:
        trial = cantilever.make_trial(PROBLEM, refine, public)
        assert f"score {cantilever.Scorer(PROBLEM, trial, trial).judge(BARS).score:.4f}" in printed
    cases = np.vstack([public, SCORER.live.cases, SCORER.held_out.cases])
    assert len(np.unique(cases, axis=0)) == len(cases)
    assert "random" not in TASK.workspace["check.py"]
    live, held_out = (verdict(TASK.workspace["answer.json"], flag) for flag in (False, True))
    assert live.score != held_out.score == pytest.approx(live.score, rel=0.05)


@pytest.mark.parametrize(
    "change",
    [{"h_37_0": 1}, {"volume": 1}, {"compliance": 0}]
    + [{"h_3_4": bad} for bad in (-0.1, 1.1, "1", None, True, [1], np.nan, 10**400)],
    ids=range(11),
)
def test_a_malformed_layout_is_invalid(change):
    with pytest.raises(pt.Invalid):
        verdict(json.dumps(json.loads(TASK.workspace["answer.json"]) | change))
