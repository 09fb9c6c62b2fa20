import io
import runpy
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT

import parallel_teams as pt
from parallel_teams.tasks import active_learning as al

pytest.importorskip("mlxtend")
TASK = pt.load_task("active_learning")
SCORER = TASK.verify
MNIST = SCORER.hidden["mnist"]


def in_order(pool, bought, labels, scores, n):
    return np.arange(len(bought), len(bought) + n)


def rows(x):
    return {row.tobytes() for row in x}


@pytest.mark.parametrize("kind", al.KINDS)
def test_the_curve_agrees_with_scikit_learn(kind):
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.metrics import balanced_accuracy_score

    pool, test, n = al.draw(MNIST, kind, np.random.RandomState(0))
    expected, one_hot = [], np.eye(10)[pool[1]]
    for count in range(n, 10 * n + 1, n):
        model = KernelRidge(alpha=0.05, kernel="rbf", gamma=0.5)
        guess = model.fit(pool[0][:count], one_hot[:count]).predict(test[0])
        expected.append(balanced_accuracy_score(test[1], guess[:, : test[1].max() + 1].argmax(1)))
    assert al.learning_curve(in_order, pool, test, n) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("name", ["digits", "wine", "breast_cancer"])
def test_the_data_and_its_components_agree_with_scikit_learn(name):
    from sklearn import datasets
    from sklearn.decomposition import PCA

    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x = x if name == "digits" else x / x.std(axis=0)
    theirs = PCA(min(24, x.shape[1]), svd_solver="full").fit_transform(x)
    theirs /= np.linalg.norm(theirs) / np.sqrt(len(x))
    ours, labels = al.load(name)
    assert (labels == y).all()
    np.testing.assert_allclose(np.abs(al.embed(ours)), np.abs(theirs), atol=1e-4)


def test_the_score_and_its_error_by_hand():
    curves = np.tile([0.2, 0.6], (6, 1, 1))
    curves[3:] += 0.02
    parts = al.summarise(curves)
    assert (parts["final"], parts["area"], parts["score"]) == pytest.approx((61, 41, 51))
    assert parts["standard_error"] == pytest.approx(np.sqrt(2 / 6))


def test_the_halves_share_no_row_and_agents_get_neither():
    y = np.arange(101) % 3
    assert sorted(np.concatenate(al.halves(y, np.random.RandomState(0)))) == list(range(101))
    public = np.load(io.BytesIO(TASK.workspace["public.npz"]))
    assert {name[:-2] for name in public}.isdisjoint(SCORER.hidden)
    assert not any(name in TASK.workspace["check.py"] + TASK.instruction for name in SCORER.hidden)


@pytest.mark.parametrize("kind", al.KINDS)
def test_a_pool_gives_away_no_label_and_no_test_row(kind):
    """`halves` sorts by class, so without the last shuffle nearly all neighbours would match."""
    random, matches, chance = np.random.RandomState(0), [], []
    for _ in range(20):
        (x, y), (test_x, _), _ = al.draw(MNIST, kind, random)
        assert rows(x).isdisjoint(rows(test_x))
        matches.append(np.mean(y[1:] == y[:-1]))
        chance.append(np.sum((np.bincount(y) / len(y)) ** 2))
    assert np.mean(matches) == pytest.approx(np.mean(chance), abs=0.015)


def test_every_pool_outlasts_the_budget():
    x, y = al.load("wine")
    for data in (al.embed(x), y), *SCORER.hidden.values(), *SCORER.held_out.values():
        for seed in range(30):
            (pool, _), _, n = al.draw(data, "skewed", np.random.RandomState(seed))
            assert len(pool) >= max(40, al.ROUNDS * n + 10)


def test_a_strategy_is_told_only_the_labels_that_it_bought():
    pool, test, n = al.draw(MNIST, "even", np.random.RandomState(0))
    unbought = pool[1].copy()
    unbought[al.ROUNDS * n :] = 0

    def told(labels):
        calls = []
        al.learning_curve(lambda *a: calls.append(a) or in_order(*a), (pool[0], labels), test, n)
        return calls

    np.testing.assert_equal(told(pool[1]), told(unbought))


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        ([0, 1], "shape"),
        ([0, 1, 2, 3], "shape"),
        (None, "shape"),
        ([True, False, True], "shape"),
        ([0, 1, float("nan")], "finite"),
        ([0, 1, 10**30], "finite"),
        ([0, 1, 2.5], "whole"),
        ([0, 1, -1], "from 0 to"),
        ([0, 1, 10**6], "from 0 to"),
        ([0, 1, 1], "twice"),
        ([0, 1, 2], "already bought"),
    ],
)
def test_a_malformed_query_is_refused(answer, complaint):
    episode = al.draw(SCORER.hidden["breast_cancer"], "even", np.random.RandomState(0))
    with pytest.raises(pt.Invalid, match=complaint):
        al.learning_curve(lambda *_: answer, *episode)


def test_check_py_scores_as_the_verifier_would(tmp_path):
    TASK.init_workspace(folder := tmp_path / "workspace")
    rung = ROOT / "tests/solutions/active_learning/1_margin/solution.py"
    as_list = "\n_query = query\nquery = lambda *given: list(np.array(_query(*given)))\n"
    (folder / "solution.py").write_text(rung.read_text() + as_list)  # of numpy's own integers
    printed = subprocess.check_output([sys.executable, "check.py", "6"], cwd=folder, text=True)
    sets = {name: (al.embed(al.load(name)[0]), al.load(name)[1]) for name in al.PUBLIC}
    query = runpy.run_path(rung)["query"]
    curves = np.array([al.play(query, sets, [0], repeat) for repeat in range(6)])
    assert f"both: {al.describe(al.summarise(curves))}" in printed
