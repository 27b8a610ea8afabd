import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, second_update, stream
from numpy.testing import assert_allclose

import medppl
from medppl import plots


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def drawn(plot, *arguments, **options):
    """The axes, once rendered and seen to be those given and labelled."""
    ax = plt.subplots()[1]
    assert plot(*arguments, ax=ax, **options) is ax
    ax.figure.canvas.draw()
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    return ax


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_the_boundary_lies_where_the_score_is_zero(rng, Classifier, kernel):
    X, y = blobs(rng, 100, 2, separation=2, labelled=0.5)
    frame = pd.DataFrame(X, columns=[r"cost $\bad$", "_dose"])
    clf = Classifier(kernel).fit(frame, y)
    for model in (clf, medppl.adapt(clf, frame, "descent")):
        ax = drawn(plots.boundary, model, frame, y, draws=2)
        line = pd.DataFrame(ax.collections[3].get_paths()[0].vertices, columns=frame.columns)
        assert np.abs(model.decision_function(line)).max() < 0.02
        assert {"unlabelled", "support", "95% band"} <= set(ax.get_legend_handles_labels()[1])


def test_the_boundary_of_a_bare_posterior_in_a_slice(rng):
    _, X, y, _, posterior = second_update(rng)
    assert drawn(plots.boundary, posterior, X, y, columns=(1, 3)).get_ylabel() == "column 3"
    with pytest.raises(ValueError, match="no column 9"):
        plots.boundary(posterior, X, columns=(0, 9))


def test_validation_plots_point_at_the_fault(rng):
    *_, posterior = second_update(rng)
    report = medppl.validate(posterior, mean=posterior.mean + 0.1 * np.eye(5)[3])
    assert drawn(plots.densities, report).get_yticklabels()[-1].get_text() == "3"
    assert "past the limit" in drawn(plots.errors, report).get_legend_handles_labels()[1]


def test_stream_and_calibration_plots_show_the_models_numbers(rng, Classifier):
    X, y = blobs(rng, 900, 3)
    y[X[:, 0] > 1] = 5
    clf = stream(Classifier(unlabeled=None), X[:600], y[:600], 100, classes=[-1, 1, 5])
    assert_allclose(drawn(plots.accuracy, clf).lines[0].get_ydata(), clf.history_["accuracy"])
    weight = drawn(plots.weights, clf, [2], label=5).lines[0].get_ydata()[-1]
    assert weight == pytest.approx(clf.coef_[2, 2] * X[:200, 2].std())
    observed = drawn(plots.calibration, clf, X[600:], y[600:]).lines[1].get_ydata()
    assert observed.mean() == pytest.approx(clf.score(X[600:], y[600:]))


def test_adaptation_plots():
    X, y, X_new, _ = medppl.datasets.two_gaussians(offset=2)
    adapted = medppl.adapt(medppl.BayesianSVC().fit(X, y), X_new)
    before, after = (line.get_xydata() for line in drawn(plots.score_densities, adapted).lines)
    means = [np.average(each[:, 0], weights=each[:, 1]) for each in (before, after)]
    assert means[0] > 2
    assert abs(means[1]) < 0.5
    drawn(plots.boundary, adapted, X_new)
