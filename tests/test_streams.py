"""Streams against one fit: any order, dirty cells, changing scales, drift and concurrency."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, stream
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import medppl
from medppl.stream import history
from medppl.stream.conditioned import Conditioned

ORDERS = {
    "as drawn": lambda X, y: np.arange(len(y)),
    "by class": lambda X, y: np.argsort(y, kind="stable"),
    "by class, reversed": lambda X, y: np.argsort(-y, kind="stable"),
    "by a column": lambda X, y: np.argsort(X[:, 0]),
}


def assert_as_good(clf, expected, X, y, points=1):
    assert clf.score(X, y) > expected.score(X, y) - points / 100
    losses = [log_loss(y, model.predict_proba(X)) for model in (clf, expected)]
    assert losses[0] < (1 + 0.05 * points) * losses[1]


@given(
    seed=st.integers(0, 1000),
    order=st.sampled_from(sorted(ORDERS)),
    size=st.sampled_from([3, 17, 100, 450]),
    separation=st.sampled_from([0.3, 1, 2]),
    shares=st.sampled_from([(0.5, 0.5), (0.93, 0.07), (0.5, 0.3, 0.2)]),
)
def test_any_order_and_batch_size_give_one_fits_posterior(seed, order, size, separation, shares):
    rng = np.random.default_rng(seed)
    y = rng.choice(len(shares), 700, p=shares)
    X = rng.normal(size=(700, 4)) + 1.5 * separation * np.eye(4)[y]
    mean, variance = medppl.BayesianSVC().fit(X, y).state_.scores(X).contrasts()
    rows = ORDERS[order](X, y)
    clf = stream(medppl.BayesianSVC(), X[rows], y[rows], size, range(len(shares)))
    found, spread = clf.state_.scores(X).contrasts()
    assert np.max(np.abs(found - mean) / np.sqrt(variance)) < 0.3
    assert_allclose(np.sqrt(spread), np.sqrt(variance), rtol=0.1)


@pytest.mark.parametrize("order", ["by class", "by a column"])
def test_a_sorted_kernel_stream_ends_where_one_fit_would(rng, order):
    (X, y), test = blobs(rng, 900, 4), blobs(rng, 5000, 4)
    rows = ORDERS[order](X, y)
    clf = stream(medppl.BayesianSVC("rbf"), X[rows], y[rows], 100)
    assert_as_good(clf, medppl.BayesianSVC("rbf").fit(X, y), *test)


@pytest.mark.parametrize("order", ["as drawn", "by class"])
def test_past_the_budget_memory_is_bounded_and_little_is_lost(rng, order):
    (X, y), (X_test, y_test) = blobs(rng, 20_000, 5), blobs(rng, 10_000, 5)
    rows, expected = ORDERS[order](X, y), medppl.BayesianSVC().fit(X, y)
    clf = stream(medppl.BayesianSVC(memory_mb=0.2), X[rows], y[rows], 500)
    assert len(pickle.dumps(clf)) < 0.5 * 2**20
    assert_as_good(clf, expected, X_test, y_test)
    if order == "as drawn":
        table, truth = clf.summary(), expected.summary()
        assert np.max(np.abs(table["mean"] - truth["mean"]) / truth.sd) < 0.5
        assert_allclose(table.sd, truth.sd, rtol=0.1)


def test_fresh_fits_grow_so_rare_that_a_batchs_cost_stays_flat(rng, monkeypatch):
    refitted, afresh = [], Conditioned._afresh

    def counted(inputs, old):
        refitted.append(inputs.memory.n_rows)
        return afresh(inputs, old)

    monkeypatch.setattr(Conditioned, "_afresh", staticmethod(counted))
    stream(medppl.BayesianSVC(), *blobs(rng, 30_000, 5), 100)
    assert sum(refitted) < 4 * 30_000


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("kind", ["quiet column", "timestamp", "late labels"])
def test_scales_are_not_frozen_wrongly(rng, Classifier, kernel, kind):
    X, y = blobs(rng, 4200, 4, 1.5)
    shown = np.where((np.arange(1200) < 500) & (kind == "late labels"), np.nan, y[:1200])
    extra = {"timestamp": 1.7e9 + 60 * (np.arange(4200) % 1400)}.get(kind, rng.normal(size=4200))
    extra[:400] *= 1e-6 if kind == "quiet column" else 1
    X = np.column_stack([X, extra])
    clf, expected = (
        stream(Classifier(kernel), X[:1200], shown, 100),
        Classifier(kernel).fit(X[:1200], shown),
    )
    assert clf.score(X[1200:], y[1200:]) > expected.score(X[1200:], y[1200:]) - 0.02


@pytest.mark.parametrize("size", [100, 2000])
@pytest.mark.parametrize(
    ("row", "column", "value"), [(5, 0, 999999), (1950, 0, -999), (700, 3, 1e30)]
)
def test_a_stray_cell_is_named_and_does_no_harm(rng, Classifier, size, row, column, value):
    (X, y), test = blobs(rng, 2000, 4, 1.5), blobs(rng, 4000, 4, 1.5)
    dirty = X.copy()
    dirty[row, column] = value
    with pytest.warns(UserWarning, match=f"in column 'x{column}'"):
        clf = stream(Classifier(), dirty, y, size)
    assert clf.stray_cells_.to_numpy().tolist() == [[row, f"x{column}", value]]
    assert_as_good(clf, stream(Classifier(), X, y, size), *test)


def test_a_sentinel_predicts_about_as_a_gap_would(rng):
    X = rng.normal(size=(3000, 3))
    y = X.sum(axis=1) > rng.logistic(size=3000)
    gaps = (rng.random(3000) < 0.15)[:, None] & [True, False, False]
    with pytest.warns(UserWarning, match="-999"):
        found = medppl.BayesianSVC().fit(coded := np.where(gaps, -999, X), y).predict_proba(coded)
    clean = medppl.BayesianSVC().fit(missing := np.where(gaps, np.nan, X), y)
    assert np.abs(found - clean.predict_proba(missing)).mean() < 0.003
    with pytest.warns(UserWarning, match="face value"):
        clean.predict(coded)


@pytest.mark.filterwarnings("error::UserWarning")
def test_skewed_columns_and_rounding_errors_are_taken_at_face_value(rng):
    flag = np.where(rng.random(5000) < 0.1, 1, rng.choice([0, 0.1 + 0.2 - 0.3], 5000))
    X = np.column_stack([rng.lognormal(size=(5000, 2)), flag])
    y = rng.random(5000) < expit(X @ [0.3, -0.2, 1] - 1)
    table, peer = (
        medppl.BayesianSVC().fit(X, y).summary()[:-1],
        LogisticRegression(alpha=0).fit(X, y),
    )
    assert np.max(np.abs(table["mean"] - peer.coef_[0]) / table.sd) < 0.15


def drifting(rng, changes, size=2):
    for batch in range(40):
        if batch == 0 or batch in changes:
            w = rng.normal(size=(5, size))
            w *= 2 / np.linalg.norm(w, axis=0)
        X = rng.normal(size=(50, 5))
        yield X, np.argmax(X @ w + rng.gumbel(size=(50, size)), axis=1)


@pytest.mark.parametrize(("kernel", "size"), [("linear", 2), ("linear", 3), ("rbf", 2)])
def test_auto_forgetting_follows_a_change_and_widens_the_intervals(rng, kernel, size):
    batches, grid = list(drifting(rng, [20], size))[:26], rng.normal(size=(200, 5))
    auto, never = (medppl.BayesianSVC(kernel, forgetting=f, max_rank=80) for f in ("auto", 0))
    widths = []
    for batch in batches:
        never.partial_fit(*batch)
        lower, upper = auto.partial_fit(*batch).predict_interval(grid)
        widths.append(np.mean(upper - lower))
    assert (auto.history_.forgetting > 0.5).idxmax() in (21, 22)
    assert max(widths[20:22]) > 1.5 * widths[19]
    assert auto.history_.log_score[-5:].mean() > never.history_.log_score[-5:].mean() + 0.1


def test_auto_forgetting_costs_next_to_nothing_without_drift(rng):
    auto, never = (medppl.BayesianSVC(forgetting=f) for f in ("auto", 0))
    for batch in drifting(rng, []):
        auto.partial_fit(*batch)
        never.partial_fit(*batch)
    assert auto.history_.log_score.mean() > never.history_.log_score.mean() - 0.004


def test_a_rate_of_forgetting_is_a_weight_for_each_batchs_age(rng):
    X, y = blobs(rng, 1000, 3)
    clf = stream(medppl.BayesianSVC(forgetting=0.1), X, y, 50)
    # A thousand copies of each row, under a prior to match, have a thousandth of the variance.
    counts = np.repeat(np.round(1000 * 0.9 ** np.arange(20)[::-1]), 50)
    sds = {"prior_sd": clf.settings_["prior_sd"] / 1000**0.5, "intercept_sd": 5 / 1000**0.5}
    table = clf.summary()
    expected = medppl.BayesianSVC(**sds).fit(X, y, sample_weight=counts).summary()
    expected["sd"] *= 1000**0.5
    assert np.max(np.abs(table["mean"] - expected["mean"]) / expected.sd) < 0.3
    assert_allclose(table.sd, expected.sd, rtol=0.1)
    assert_allclose(clf.history_.forgetting[1:], 0.1)


def test_a_new_class_joins_unless_classes_were_named_or_it_looks_like_a_slip(rng):
    y = np.repeat(["b", "c", "a"], 60)
    X = rng.normal(size=(180, 3)) + 4 * np.repeat(np.eye(3), 60, axis=0)
    clf = medppl.BayesianSVC().fit(X[:120], y[:120])
    for label, message in [("B ", "differ only"), ("N/A", "marker")]:
        with pytest.raises(ValueError, match=message):
            clf.partial_fit(X[:2], [label, "b"])
    clf.partial_fit(X[120:], y[120:])
    assert_allclose(
        clf.predict_proba(X), medppl.BayesianSVC().fit(X, y).predict_proba(X), atol=1e-6
    )
    with pytest.raises(ValueError, match="not among"):
        medppl.BayesianSVC().fit(X[:120], y[:120], classes=["b", "c"]).partial_fit(X, y)


@pytest.mark.parametrize("change", [{"kernel": "rbf"}, {"prior_sd": 1e-3}, {"standardize": False}])
def test_set_params_takes_effect_at_the_next_batch_or_raises(rng, change):
    X, y = blobs(rng, 400, 3)
    clf = (
        medppl.BayesianSVC()
        .fit(X[:250], y[:250])
        .set_params(**change)
        .partial_fit(X[250:], y[250:])
    )
    assert_allclose(
        clf.predict_proba(X), medppl.BayesianSVC(**change).fit(X, y).predict_proba(X), atol=1e-6
    )
    med = medppl.MEDClassifier().fit(X[:250], y[:250])
    assert med.set_params(C=3, margin="laplace").partial_fit(X, y).posterior_.margin == "laplace"
    with pytest.raises(ValueError, match=f"{next(iter(change))} has changed"):
        med.set_params(**change).partial_fit(X, y)


def test_concurrent_batches_are_all_learned(rng, Classifier):
    X, y = blobs(rng, 4400, 3)
    clf = Classifier().fit(X[:400], y[:400])
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda i: clf.partial_fit(X[i : i + 100], y[i : i + 100]), range(400, 4400, 100)
            )
        )
    assert clf.history_.n_rows.sum() == 4400


def test_history_is_held_out_and_bounded(rng, Classifier, monkeypatch):
    monkeypatch.setattr(history, "MAX_BATCHES", 10)
    clf = stream(Classifier(), *blobs(rng, 1500, 3), 100)
    for _ in range(5):
        X, y = blobs(rng, 100, 3)
        forecast = clf.score(X, y), -log_loss(y, clf.predict_proba(X))
        assert_allclose(
            clf.partial_fit(X, y).history_.iloc[-1][["accuracy", "log_score"]], forecast
        )
    assert clf.history_.index.tolist() == list(range(11, 21))


@pytest.mark.parametrize("n_before", [50, 300])
def test_a_refused_or_interrupted_batch_changes_nothing(rng, Classifier, n_before, monkeypatch):
    X, y = blobs(rng, n_before, 2)
    frame = pd.DataFrame(X, columns=["age", "dose"])
    clf = Classifier("rbf").fit(frame, y, classes=[-1, 1])
    before = clf.decision_function(frame), clf.state_
    for rows, labels, message in [
        (
            frame.assign(dose=frame["dose"].mask(frame.index == 3, np.inf)),
            y,
            "row 3, column 'dose'",
        ),
        (frame.rename(columns={"dose": "weight"}), y, "weight"),
        (frame.assign(dose="high"), y, "'dose'"),
        (frame, np.where(frame.index == 4, 7, y), "Row 4 has the label 7"),
        (frame, y[:-1], "rows but y has"),
    ]:
        with pytest.raises(ValueError, match=message):
            clf.partial_fit(rows, labels)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(history, "recorded_weights", interrupt)
    for method in (clf.partial_fit, clf.fit):
        with pytest.raises(KeyboardInterrupt):
            method(frame, -y)
    assert clf.state_ is before[1]
    assert_array_equal(clf.decision_function(frame), before[0])


def test_a_stream_of_single_rows_ends_where_one_fit_would(rng):
    X, y = blobs(rng, 1500, 4)
    order, clf = np.argsort(y, kind="stable"), medppl.BayesianSVC()
    for i in order:
        clf.partial_fit(X[[i]], y[[i]], classes=[-1, 1])
    mean, variance = medppl.BayesianSVC().fit(X, y).latent_mean_and_variance(X)
    found, spread = clf.latent_mean_and_variance(X)
    assert np.max(np.abs(found - mean) / np.sqrt(variance)) < 0.3
    assert np.max(np.abs(np.sqrt(spread / variance) - 1)) < 0.1


def test_a_softmax_forgets_while_its_basis_outgrows_a_joint_covariance(rng, monkeypatch):
    monkeypatch.setattr(medppl.ep.posteriors, "JOINT_WEIGHTS", 200)
    y = rng.integers(3, size=400)
    X, clf = rng.normal(size=(400, 8)) + 4 * np.eye(8)[y], medppl.BayesianSVC("rbf", forgetting=0.1)
    for start in range(0, 100, 10):
        clf.partial_fit(X[start : start + 10], y[start : start + 10], classes=range(3))
    assert clf.score(X[100:], y[100:]) > 0.95
