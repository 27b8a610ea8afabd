import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import blobs, second_update, stream
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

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


def mean_boundary(ax):
    return next(c for c in ax.collections if list(c.get_linewidth()) == [2]).get_paths()[0].vertices


def legend(ax):
    return set(ax.get_legend_handles_labels()[1])


@pytest.fixture
def ward(rng):
    """A raw frame with text, gaps and dates, and an uncommon outcome."""
    n = 600
    X = pd.DataFrame(
        {
            "site": rng.choice(["b", "a", "c", " "], n, p=[0.5, 0.2, 0.2, 0.1]),
            "age": rng.integers(20, 80, n),
            "dose": np.where(rng.random(n) < 0.1, np.nan, rng.gamma(3, size=n)),
            "seen": pd.date_range("2024", periods=n, tz="Asia/Tokyo"),
            "stay": pd.to_timedelta(rng.integers(9, size=n), "D"),
            "smokes": rng.random(n) < 0.3,
        }
    )
    return X, np.where(rng.logistic(size=n) < X["age"] / 20 - 5.5, "ill", "fit")


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_the_boundary_lies_where_the_decision_changes(rng, Classifier, kernel):
    X, y = blobs(rng, 100, 2, separation=2, labelled=0.5)
    frame = pd.DataFrame(X, columns=[r"cost $\bad$", "_dose"])
    clf = Classifier(kernel).fit(frame, y)
    ax = drawn(plots.boundary, clf, frame, y, draws=2)
    line = pd.DataFrame(mean_boundary(ax), columns=frame.columns)
    assert np.abs(clf.decision_function(line)).max() < 0.02
    own = (
        {"95% band, uncalibrated", "support"}
        if Classifier is medppl.MEDClassifier
        else {"95% band"}
    )
    assert legend(ax) == own | {"mean boundary", "posterior draws", "unlabelled", "-1.0", "1.0"}


def test_the_band_ends_where_the_interval_reaches_a_half(rng):
    X, y = blobs(rng, 60, 2)
    clf = medppl.BayesianSVC().fit(X, y)
    edges = drawn(plots.boundary, clf, X, level=0.8).collections[1].get_paths()
    assert_allclose(clf.predict_interval(edges[0].vertices, 0.8)[1][:, 1], 0.5, atol=0.002)
    assert_allclose(clf.predict_interval(edges[1].vertices, 0.8)[0][:, 1], 0.5, atol=0.002)


def test_a_middle_class_is_bounded_where_it_ties_with_the_best_other(rng, Classifier):
    y = rng.integers(3, size=150)
    X = rng.normal(size=(150, 2)) + np.outer(y, [4, 0])
    clf = Classifier().fit(X, y)
    chances = clf.predict_proba(mean_boundary(drawn(plots.boundary, clf, X, y, label=1)))
    assert_allclose(chances[:, 1], chances[:, [0, 2]].max(axis=1), atol=0.02)


def test_a_pipeline_is_drawn_in_the_raw_columns(ward):
    X, y = ward
    logs = make_column_transformer((FunctionTransformer(np.log), ["dose"]), remainder="passthrough")
    X, y = X[["site", "age", "dose"]], np.where(np.log(X["dose"]) + X["age"] / 30 > 2.5, "b", "a")
    model = make_pipeline(logs.set_output(transform="pandas"), medppl.BayesianSVC()).fit(X, y)
    stray = X.assign(age=X["age"].where(X.index > 0, 9999))  # it stays off the axes
    ax = drawn(plots.boundary, model, stray, y)
    line = pd.DataFrame(mean_boundary(ax), columns=["age", "dose"]).assign(site="b")
    assert np.median(np.abs(model.decision_function(line))) < 0.05
    assert ax.get_xlim()[1] < 100
    for plot, arguments in [
        (plots.risk, (X, "dose")),
        (plots.calibration, (X, y)),
        *((each, ()) for each in (plots.effects, plots.weights, plots.accuracy)),
    ]:
        assert drawn(plot, model, *arguments).lines
    with pytest.raises(ValueError, match="two different columns of numbers"):
        plots.boundary(model, X, columns=["site", "age"])


def test_the_forest_shows_the_summary(ward):
    clf = medppl.BayesianSVC().fit(*ward)
    ax = drawn(plots.effects, clf, ["age", "site[c]", "dose"], per={"age": 10}, level=0.9)
    table = clf.summary(0.9).loc[["age", "site[c]", "dose"]].mul([10, 1, 1], axis=0)
    assert [each.get_text() for each in ax.get_yticklabels()] == ["age, per 10", "site[c]", "dose"]
    assert_allclose(ax.lines[1].get_xdata(), table["mean"])
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], table[["lower", "upper"]])
    with pytest.raises(ValueError, match="'weight' is no effect"):
        plots.effects(clf, ["weight"])
    with pytest.raises(ValueError, match="need a likelihood"):
        plots.effects(medppl.MEDClassifier().fit(*ward))


def test_the_forest_of_many_classes_many_columns_or_a_kernel(rng):
    y = rng.integers(3, size=90)
    X = rng.normal(size=(90, 45)) + 3 * (y[:, None] == np.arange(45) - 42)
    ax = drawn(plots.effects, medppl.BayesianSVC().fit(X, y), label=2)
    assert len(ax.get_yticks()) == 40
    assert ax.get_yticklabels()[np.argmax(ax.lines[1].get_xdata())].get_text() == "x44"
    curved = medppl.BayesianSVC("rbf").fit(X[:, -4:], y)
    bars = drawn(plots.effects, curved).patches
    assert_allclose([bar.get_width() for bar in bars], curved.summary()["relevance"])


@pytest.mark.parametrize("table", [pd.DataFrame, pl.from_pandas])
def test_the_risk_curve_is_the_prediction_for_a_typical_row(ward, table):
    X, y = ward
    clf = medppl.BayesianSVC().fit(X, y)
    ax = drawn(plots.risk, clf, table(X), "age", at={"smokes": True})
    age, curve = ax.lines[0].get_data()
    middle = {name: X[name].quantile(0.5, "higher") for name in ("dose", "seen", "stay")}
    rows = pd.DataFrame({"age": age, "site": "b", "smokes": True} | middle)
    assert_allclose(curve, clf.predict_proba(rows)[:, 1])
    band, (lower, upper) = ax.collections[0].get_paths()[0].vertices, clf.predict_interval(rows)
    assert_allclose([band[:, 1].min(), band[:, 1].max()], [lower[:, 1].min(), upper[:, 1].max()])
    for name, ticks in [("site", ["a", "b", "c"]), ("smokes", ["False", "True"])]:
        ax = drawn(plots.risk, clf, table(X), name)
        assert [each.get_text() for each in ax.get_xticklabels()] == ticks
    assert drawn(plots.risk, clf, table(X), "seen").get_xlabel() == "seen"
    assert drawn(plots.risk, clf, table(X), "stay").lines[0].get_xdata()[-1] == 8


def test_a_model_without_a_likelihood_gets_no_risk_band(ward):
    ax = drawn(plots.risk, medppl.MEDClassifier().fit(*ward), ward[0], "age", label="fit")
    assert (ax.get_ylabel(), len(ax.collections)) == ("probability of fit", 1)


def test_the_calibration_axes_fit_a_rare_outcome(ward):
    ax = drawn(plots.calibration, medppl.BayesianSVC().fit(*ward), *ward, bins=4)
    assert max(ax.get_xlim()[1], ax.get_ylim()[1]) < 0.4


def test_the_boundary_of_a_bare_posterior_in_a_slice(rng):
    _, X, y, _, posterior = second_update(rng)
    assert drawn(plots.boundary, posterior, X, y, columns=(1, 3)).get_ylabel() == "column 3"
    with pytest.raises(ValueError, match="no column 9"):
        plots.boundary(posterior, X, columns=(0, 9))


def test_stream_and_calibration_plots_show_the_models_numbers(rng, Classifier):
    X, y = blobs(rng, 900, 3)
    y[X[:, 0] > 1] = 5
    clf = stream(Classifier(unlabeled=None), X[:600], y[:600], 100, classes=[-1, 1, 5])
    assert_allclose(drawn(plots.accuracy, clf).lines[0].get_ydata(), clf.history_["accuracy"])
    weight = drawn(plots.weights, clf, [2], label=5).lines[0].get_ydata()[-1]
    assert weight == pytest.approx(clf.posterior_[2].mean[2])
    observed = drawn(plots.calibration, clf, X[600:], y[600:]).lines[1].get_ydata()
    assert observed.mean() == pytest.approx(clf.score(X[600:], y[600:]))


def test_an_adapted_classifier_is_drawn_where_it_decides(Classifier):
    X, y, X_new, y_new = medppl.datasets.two_gaussians(n=300, n_new=300, offset=2, balance=0.8)
    adapted = medppl.adapt(Classifier().fit(X, y), X_new, "descent")
    ax = drawn(plots.boundary, adapted, X_new, y_new)
    line = mean_boundary(ax)
    assert_allclose(adapted.predict_proba(line), 0.5, atol=0.01)
    assert ax.collections[0].get_paths()[0].contains_point(line[len(line) // 2])
    assert drawn(plots.calibration, adapted, X_new, y_new).lines
    assert np.all(np.diff(drawn(plots.risk, adapted, X_new, 0).lines[0].get_ydata()) > 0)
