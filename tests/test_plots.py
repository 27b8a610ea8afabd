import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import blobs, second_update, stream
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import medppl
from medppl import plots
from medppl.stream import review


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


def test_a_pipeline_of_polars_expressions_is_given_polars(ward):
    X = pl.from_pandas(ward[0])
    logs = FunctionTransformer(lambda table: table.select(pl.col("age").log()))
    model = make_pipeline(logs, medppl.BayesianSVC()).fit(X, ward[1])
    age, curve = drawn(plots.risk, model, X, "age").lines[0].get_data()
    assert_allclose(curve, model.predict_proba(pl.DataFrame({"age": age}))[:, 1])
    change = medppl.contrast(model, X, "age", [age[0], age[-1]])
    assert change["mean"].item() == pytest.approx(curve[-1] - curve[0], abs=0.003)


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
    against = clf.posterior_[0].mean[2] if Classifier is medppl.BayesianSVC else 0
    assert weight == pytest.approx(clf.posterior_[2].mean[2] - against, rel=0.02)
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


def ticks(ax):
    return [each.get_text() for each in ax.get_yticklabels()]


def band_width(ax):
    corners = pd.DataFrame(ax.collections[0].get_paths()[0].vertices)
    return corners.groupby(0)[1].agg(np.ptp).mean()


def visits(rng, n_patients=150):
    """Six visits of patients who differ widely, and the population's true risk at each time."""
    patient = np.repeat(np.arange(n_patients), 6)
    X = pd.DataFrame(
        {"time": np.tile(np.arange(6.0), n_patients), "id": [f"p{k}" for k in patient]}
    )
    score = 0.3 * X["time"] - 2 + 2 * rng.normal(size=n_patients)[patient]
    truth = expit(0.3 * np.linspace(0, 5, 100) - 2 + 2 * rng.normal(size=(20_000, 1))).mean(axis=0)
    return X, score > rng.logistic(size=len(X)), truth


@pytest.mark.parametrize(
    "model",
    [
        medppl.BayesianSVC(),
        medppl.BayesianSVC(interactions=[("id", "time")]),
        make_pipeline(FunctionTransformer(lambda X: X.to_numpy()[:, ::-1]), medppl.BayesianSVC()),
        medppl.BayesianSVC("rbf"),
        medppl.MEDClassifier(),
    ],
    ids=["intercepts", "slopes", "pipeline", "kernel", "med"],
)
def test_the_risk_among_patients_is_the_populations(rng, model):
    X, y, truth = visits(rng)
    model.fit(X, y)
    ax = drawn(plots.risk, model, X, "time")
    assert np.abs(ax.lines[0].get_ydata() - truth).mean() < 0.06  # twice the sampling error
    backwards = drawn(plots.risk, model, X[::-1], "time")
    assert_allclose(backwards.lines[0].get_ydata(), ax.lines[0].get_ydata())
    if len(ax.collections) > 1:
        assert 0.05 < band_width(ax) < 0.2
        assert band_width(drawn(plots.risk, model, X, "time", at={"id": "new"})) > 0.3

    one = drawn(plots.risk, model, X, "time", at={"id": "p7"}).lines[0].get_ydata()
    assert one[0] == pytest.approx(model.predict_proba(X[42:43])[0, 1])


def test_the_populations_band_holds_its_risk():
    held = []
    for seed in range(40):
        X, y, truth = visits(np.random.default_rng(seed), 40)
        ax = plots.risk(medppl.BayesianSVC().fit(X, y), X[X["time"] == 0], "time", level=0.6)
        ends = ax.collections[0].get_paths()[0].vertices[:, 1]
        held.append(ends.min() < truth[0] < ends.max())
        plt.close()
    assert np.mean(held) == pytest.approx(0.6, abs=2.5 * np.sqrt(0.6 * 0.4 / 40))


def test_patients_are_in_the_forest_only_when_asked_for(rng):
    X, y, _ = visits(rng)
    clf = medppl.BayesianSVC().fit(X, y)
    assert ticks(drawn(plots.effects, clf)) == ["time"]
    assert ticks(drawn(plots.effects, clf, ["sd(id)", "id[p3]"])) == ["sd(id)", "id[p3]"]
    levels = drawn(plots.effects, clf, "id").lines[1].get_xdata()
    assert_allclose(levels, np.sort(clf.summary()["mean"][3:]))
    assert len(drawn(plots.risk, clf, X, "id").lines[0].get_xdata()) == 150


def test_every_figure_names_the_declared_event_and_reference(rng):
    arms = ["placebo", "low", "high"]
    X = pd.DataFrame({"smoker": rng.integers(2, size=900), "age": rng.normal(60, 10, 900)})
    X["arm"] = pd.Categorical(rng.choice(arms, 900), arms)
    y = np.where(1.5 * X["smoker"] - 2 > rng.logistic(size=900), "case", "control")
    clf = medppl.BayesianSVC().fit(X, y, classes=["control", "case"])
    table = clf.summary()

    ax = drawn(plots.effects, clf)
    assert ticks(ax) == ["smoker", "age", "arm[low]", "arm[high]"]
    assert_allclose(ax.lines[1].get_xdata(), table["mean"][:4])
    assert "case against control" in ax.get_xlabel()
    assert "arm[placebo]" in ax.get_xlabel()
    assert_allclose(
        drawn(plots.effects, clf, label="control").lines[1].get_xdata(), -table["mean"][:4]
    )

    ax = drawn(plots.risk, clf, X.astype({"arm": str}), "arm")
    assert [each.get_text() for each in ax.get_xticklabels()] == arms
    assert ax.get_ylabel().startswith("probability of case")
    assert ax.lines[0].get_ydata().max() < 0.5

    ax = drawn(plots.calibration, clf, X, y)
    assert ax.get_xlabel() == "probability of case"
    assert ax.lines[1].get_ydata().mean() == pytest.approx(np.mean(y == "case"))

    ax = drawn(plots.weights, clf, ["smoker", "age"], per={"age": 10})
    last = [line.get_ydata()[-1] for line in ax.lines[:2]]
    assert_allclose(last, table["mean"][:2] * [1, 10], atol=0.01)
    assert "case against control" in ax.get_ylabel()


def test_past_two_classes_an_odds_ratio_is_against_the_reference_class():
    X = pd.DataFrame({"treated": np.repeat([0, 1], 3000)})
    y = np.repeat(list("abcabc"), [1000, 1000, 1000, 2000, 500, 500])
    clf = medppl.BayesianSVC().fit(X, y)
    ax = drawn(plots.effects, clf, label="a")
    assert np.exp(ax.lines[1].get_xdata()) == pytest.approx(4, rel=0.03)
    assert "a against b" in ax.get_xlabel()

    ax = drawn(plots.effects, clf)
    assert legend(ax) == {"b", "c"}
    assert_allclose(np.exp([line.get_xdata() for line in ax.lines[1:]]), 0.25, rtol=0.03)
    ends = drawn(plots.weights, clf).collections[0].get_paths()[0].vertices[:, 1]
    expected = clf.summary().loc[("c", "treated"), ["lower", "upper"]]
    assert_allclose([ends.min(), ends.max()], expected, atol=0.005)


def test_a_curve_and_a_product_are_drawn_as_they_are(rng):
    X = pd.DataFrame({"x": rng.uniform(-2, 2, 4000), "arm": rng.choice(["a", "b"], 4000)})
    y = X["x"] ** 2 - 1 + X["x"] * (X["arm"] == "b") > rng.logistic(size=4000)
    clf = medppl.BayesianSVC(smooth=["x"], interactions=[("x", "arm")]).fit(X, y)
    for arm, slope in ("a", 0), ("b", 1):
        x, curve = drawn(plots.risk, clf, X, "x", at={"arm": arm}).lines[0].get_data()
        assert_allclose(curve, expit(x**2 - 1 + slope * x), atol=0.06)
    names = ["x (trend of a curve), per 2", "arm[b]", "x:arm[b], per 2"]
    assert ticks(drawn(plots.effects, clf, per={"x": 2})) == names


@pytest.mark.parametrize(
    ("scale", "axis", "null"), [("difference", "linear", 0), ("ratio", "log", 1)]
)
def test_the_forest_of_a_contrast(ward, scale, axis, null):
    clf = medppl.BayesianSVC().fit(*ward)
    table = medppl.contrast(clf, ward[0], "site", by="smokes", scale=scale, level=0.9)
    ax = drawn(plots.effects, table)
    assert ticks(ax)[1:3] == ["smokes = False, c", "smokes = True, b"]
    assert (ax.get_xscale(), ax.lines[0].get_xdata()[0]) == (axis, null)
    assert ax.get_xlabel() == f"risk {scale} of ill (90% interval)\nagainst site = a"
    assert_allclose(ax.lines[1].get_xdata(), table["mean"])
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], table[["lower", "upper"]])
    assert ticks(drawn(plots.effects, table.loc[True])) == ["b", "c"]
    with pytest.raises(ValueError, match=r"medppl\.contrast gave"):
        plots.effects(ward[0])


def test_a_model_too_large_for_intervals_is_drawn_without_them(rng, monkeypatch):
    monkeypatch.setattr(review, "SPANNED_ROWS", 10)
    X = sparse.random_array((200, 3200), density=0.01, rng=rng).toarray()
    X[:, :2] = rng.normal(size=(200, 2))
    y = X[:, 0] > 0
    X = sparse.csr_array(X)
    clf = medppl.BayesianSVC().fit(X, y)
    with pytest.raises(review.NoUncertaintyError):
        clf.summary()
    ax = drawn(plots.effects, clf, ["x0"])
    assert_allclose(ax.lines[1].get_xdata(), clf.coef_[0, 0])
    assert not ax.collections
    assert "interval" not in drawn(plots.risk, clf, X, 0).get_ylabel()
    assert legend(drawn(plots.boundary, clf, X, y)) == {"mean boundary", "False", "True"}


def test_the_boundary_of_many_classes_takes_no_refit(rng, monkeypatch):
    y = rng.integers(12, size=300)
    X = rng.normal(size=(300, 2)) + np.outer(y, [1, 0])
    X = np.column_stack([X, rng.normal(size=(300, 120))])
    clf = medppl.BayesianSVC().fit(X, y)
    monkeypatch.delattr(review.Review, "uncertainty")
    assert {"boundary of class 11", "95% band, approximate"} <= legend(
        drawn(plots.boundary, clf, X)
    )
