"""The metrics and the graphs of the task `graph_nodes`."""

import numpy as np
import pytest
from scipy.stats import chi2_contingency
from sklearn.calibration import calibration_curve
from sklearn.metrics import balanced_accuracy_score, f1_score

import parallel_teams as pt
from parallel_teams.tasks.graph_nodes import as_probabilities, evaluate, make_graphs, measure

GRAPHS = make_graphs(0, 0, nodes=1500, each=1)


@pytest.mark.parametrize("skill", [0, 0.3, 2])
@pytest.mark.parametrize("never_guessed", [False, True])
def test_the_metrics_are_those_of_scikit_learn(skill, never_guessed):
    random = np.random.RandomState(0)
    truth = random.choice(5, 800, p=[0.6, 0.2, 0.1, 0.07, 0.03])
    rows = random.dirichlet([0.5] * 5, 800) + skill * np.eye(5)[truth] * random.rand(800, 1)
    rows[:, 4] *= not never_guessed
    rows[:40] = np.eye(5)[0]  # certainty lies on the edge of the last bin
    rows /= rows.sum(axis=1, keepdims=True)

    guess, confidence = rows.argmax(axis=1), rows.max(axis=1)
    accuracy, claimed = calibration_curve(guess == truth, confidence, n_bins=15)
    counts = np.histogram(confidence, 15, (0, 1))[0]
    theirs = [
        f1_score(truth, guess, average="macro"),
        f1_score(truth, guess, average="micro"),
        balanced_accuracy_score(truth, guess),
        1 - np.average(abs(accuracy - claimed), weights=counts[counts > 0]),
    ]
    mix = np.dot([0.4, 0.3, 0.2, 0.1], theirs)
    assert list(measure(rows, truth).values()) == pytest.approx([*theirs, mix], abs=1e-12)


def test_only_hidden_nodes_are_scored():
    truths = iter(graph.truth for graph in GRAPHS)

    def right_only_where_hidden(edges, features, labels, classes):
        return np.eye(classes)[(next(truths) + (labels >= 0)) % classes]

    assert evaluate(right_only_where_hidden, GRAPHS)["score"] == pytest.approx(1)


@pytest.mark.parametrize("graph", GRAPHS, ids=lambda graph: graph.kind)
def test_no_order_tells_the_labels(graph):
    def independent(first, second):
        table = np.zeros((first.max() + 1, second.max() + 1))
        np.add.at(table, (first, second), 1)
        return chi2_contingency(table).pvalue > 0.001

    position = np.arange(1500)
    assert independent(graph.truth, position // 150)
    assert independent(graph.truth, position % 7)
    assert independent(graph.truth[1:], graph.truth[:-1])
    assert not independent(np.sort(graph.truth), position // 150)
    pairs = list(map(tuple, graph.edges))
    assert pairs == sorted({(i, j) for i, j in pairs if i < j})


def test_the_kinds_are_what_they_are_called():
    graphs = {graph.kind: graph for graph in GRAPHS}
    alike = {kind: np.equal(*g.truth[g.edges].T).mean() for kind, g in graphs.items()}
    assert alike["heterophilous"] < 0.1 < 0.6 < alike["homophilous"]
    sizes = np.bincount(graphs["imbalanced"].truth)
    assert sizes.max() / sizes.min() == pytest.approx(15, rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_every_class_is_both_known_and_hidden_in_the_smallest_graphs(seed):
    for graph in make_graphs(seed, 1, nodes=600, each=1):
        known, classes = graph.labels >= 0, graph.truth.max() + 1
        assert (graph.labels[known] == graph.truth[known]).all()
        for part in (known, ~known):
            assert np.bincount(graph.truth[part], minlength=classes).min() >= 3


def test_public_live_and_held_out_graphs_differ():
    task = pt.load_task("graph_nodes:size=small")
    public = [np.load(file)["features"] for file in task.data[0].iterdir()]
    hidden = [graph.features for graph in task.verify.live + task.verify.held_out]
    assert len({features[0].tobytes() for features in public + hidden}) == 12


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "row", [[0, 0], [1, 1], [1.5, -0.5], [1e308, 1e308], [np.nan, 1], [1], [1, 0, 0], 1, "ab", None]
)
def test_what_is_not_probabilities_is_refused(row):
    with pytest.raises(pt.Invalid, match="The probabilities must be"):
        as_probabilities([row] * 3, (3, 2))
