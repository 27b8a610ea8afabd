"""Probabilities and intervals against a known truth, or against logistic regression."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, ndtr
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import shuffle

import medppl
from medppl.likelihoods.calibration import Calibration


def assert_covers(held, least=0.90, most=0.98):
    """The mean of these repeats' coverages is in range, to three of its Monte Carlo errors."""
    error = np.std(held, ddof=1) / np.sqrt(len(held))
    assert least - 3 * error < np.mean(held) < most + 3 * error
    assert error < 0.035


@pytest.mark.parametrize(
    ("kernel", "truth", "n", "repeats"),
    [
        ("linear", lambda X: expit(X @ [0.2, 0.1, 0]), 200, 100),
        ("linear", lambda X: expit(X @ [3, 2, 0]), 200, 100),
        ("linear", lambda X: expit(X @ [0.7, 0.5, 0] - 3), 1000, 100),
        ("linear", lambda X: ndtr(X @ [0.7, 0.5, 0]), 500, 100),
        ("rbf", lambda X: expit(np.sin(2 * X[:, 0]) + X[:, 1] ** 2 - 1), 300, 15),
    ],
    ids=["weak", "strong", "rare", "probit", "curved"],
)
def test_intervals_hold_the_true_probability(rng, kernel, truth, n, repeats):
    held = []
    for _ in range(repeats):
        X, new = rng.normal(size=(n, 3)), rng.normal(size=(100, 3))
        lower, upper = (
            medppl.BayesianSVC(kernel).fit(X, rng.random(n) < truth(X)).predict_interval(new)
        )
        held.append(np.mean((lower[:, 1] < truth(new)) & (truth(new) < upper[:, 1])))
        assert_allclose(lower[:, 0], 1 - upper[:, 1], atol=1e-12)
    assert_covers(held)


@pytest.mark.parametrize(("p", "repeats"), [(1, 200), (5, 60), (50, 15)])
def test_intervals_hold_the_true_weights(rng, p, repeats):
    held = []
    for _ in range(repeats):
        X, w = rng.normal(size=(500, p)), 1.5 * rng.normal(size=p) / np.sqrt(p)
        table = medppl.BayesianSVC().fit(X, rng.random(500) < expit(X @ w)).summary()[:-1]
        held.append(np.mean((table.lower < w) & (w < table.upper)))
    assert_covers(held, 0.92, 0.97)


def test_a_trials_odds_ratio_is_the_tables():
    counts = [255, 52, 268, 27]  # untreated and treated, without and with the outcome
    X = pd.DataFrame({"treated": np.repeat([0, 0, 1, 1], counts)})
    effect = medppl.BayesianSVC().fit(X, np.repeat([0, 1, 0, 1], counts)).summary().loc["treated"]
    assert_allclose(np.exp(effect[["mean", "lower", "upper"]]), [0.49, 0.30, 0.81], atol=0.01)


def test_null_columns_do_not_shrink_a_real_effect_away(rng):
    X = rng.normal(size=(800, 8))
    y = rng.random(800) < expit(0.4 * X[:, 0] - 1)
    effect = medppl.BayesianSVC().fit(X, y).summary().iloc[0]
    assert abs(effect["mean"] - LogisticRegression(alpha=0).fit(X, y).coef_[0, 0]) < 0.2 * effect.sd


def test_an_uncommon_outcome_gets_logistic_regressions_log_loss(rng, Classifier):
    y = rng.random(13_000) < 0.2
    X = rng.normal(size=(13_000, 4)) + np.outer(y, [0.7, 0.7, 0, 0])
    ours, peer = (
        log_loss(y[3000:], model.fit(X[:3000], y[:3000]).predict_proba(X[3000:]))
        for model in (Classifier(), LogisticRegression())
    )
    assert ours < 1.01 * peer


@pytest.mark.parametrize(
    "clf", [medppl.BayesianSVC(), medppl.BayesianSVC(margin="exponential"), medppl.MEDClassifier()]
)
def test_middle_classes_are_not_lost(rng, clf):
    y = rng.integers(5, size=4000)
    X = rng.normal(size=(4000, 3)) + np.outer(y, [4, 0, 0])
    right = clf.fit(X[:900], y[:900]).predict(X[900:]) == y[900:]
    assert min(right[y[900:] == k].mean() for k in range(5)) > 0.9  # the best is 0.954


def test_four_labels_give_little_confidence(rng):
    gaps = []
    for _ in range(30):
        y = np.arange(1004) % 2
        X = rng.normal(size=(1004, 5)) + np.outer(y - 0.5, [1, 0, 0, 0, 0])
        clf = medppl.BayesianSVC().fit(X[:4], y[:4])
        gaps.append(clf.predict_proba(X[4:]).max(axis=1).mean() - clf.score(X[4:], y[4:]))
    assert abs(np.mean(gaps)) < 0.07


def test_copies_of_rows_do_not_make_a_kernel_too_sure(rng, Classifier):
    (X, y), (X_test, y_test) = blobs(rng, 150, 10, 0.7), blobs(rng, 4000, 10, 0.7)
    once, five = (
        log_loss(
            y_test, Classifier("rbf").fit(np.tile(X, (n, 1)), np.tile(y, n)).predict_proba(X_test)
        )
        for n in (1, 5)
    )
    assert five < 1.15 * once


def test_meds_confidence_matches_its_accuracy_on_noisy_streams(rng):
    X_test, y_test = blobs(rng, 5000, 20)
    gaps = []
    for _ in range(8):
        clf = stream(medppl.MEDClassifier(), *blobs(rng, 3000, 20), 100)
        gaps.append(clf.predict_proba(X_test).max(axis=1).mean() - clf.score(X_test, y_test))
    assert abs(np.mean(gaps)) < 0.03


def test_one_wild_score_does_not_flatten_a_calibration(rng):
    codes = rng.integers(2, size=500)
    scores = rng.normal(size=(500, 1)) + 2 * codes[:, None]
    wild = np.where(np.arange(500)[:, None] == np.argmin(codes), 1e6, scores)
    plain, robust = (Calibration.blank(1).extended(s, codes, np.ones(500)) for s in (scores, wild))
    assert robust.slope == pytest.approx(plain.slope, rel=0.2)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_many_classes_agree_in_every_form_of_prediction(Classifier, kernel):
    X, y = shuffle(*load_digits(return_X_y=True), random_state=0)
    clf = Classifier(kernel).fit(X[:250], y[:250])
    chances = clf.predict_proba(X[250:900])
    peer = make_pipeline(StandardScaler(), LogisticRegression()).fit(X[:250], y[:250])
    assert clf.score(X[250:900], y[250:900]) > peer.score(X[250:900], y[250:900]) - 0.05
    assert_allclose(chances.sum(axis=1), 1)
    assert_array_equal(chances.argmax(axis=1), clf.predict(X[250:900]))
    assert_array_equal(chances.argmax(axis=1), clf.decision_function(X[250:900]).argmax(axis=1))


def test_the_rbf_kernel_is_safe_on_a_linear_problem_and_finds_its_columns(rng):
    X = rng.normal(size=(4400, 10))
    y = rng.random(4400) < expit(X[:, :2] @ [1.5, -1])
    fits = [medppl.BayesianSVC(kernel).fit(X[:400], y[:400]) for kernel in ("linear", "rbf")]
    straight, curved = (log_loss(y[400:], clf.predict_proba(X[400:])) for clf in fits)
    assert curved < 1.03 * straight
    assert set(fits[1].summary().relevance.nlargest(2).index) == {"x0", "x1"}


def test_given_settings_are_kept_and_chosen_ones_can_be_read(rng):
    X, y = blobs(rng, 200, 3, labelled=0.5)
    y = np.where(np.isnan(y), y, np.sign(np.abs(X[:, 0]) - 0.7))
    given = {"gamma": 0.3, "prior_sd": 2.0, "beta": 0.1, "C": 2.0}
    found = medppl.BayesianSVC("rbf", **given).fit(X, y).settings_
    assert {name: found[name] for name in given} == pytest.approx(given)
    relevance = medppl.BayesianSVC("rbf", beta=0).fit(X, y).settings_["relevance"]
    assert relevance["x0"] > 1.5 * max(relevance["x1"], relevance["x2"])
