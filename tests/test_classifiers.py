import numpy as np
import pandas as pd
import pytest
from helpers import blobs, stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_digits, make_classification, make_moons
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import medppl


def known_departures(estimator):
    reason = "probabilities are averaged over the posterior, so a surer row can pass a higher score"
    return {"check_decision_proba_consistency": reason} if hasattr(estimator, "priors") else {}


@parametrize_with_checks(
    [medppl.MEDClassifier(), medppl.BayesianSVC(), medppl.BayesianSVC("rbf")],
    expected_failed_checks=known_departures,
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
def test_units_and_offsets_change_no_prediction(rng, Classifier, kernel):
    X, y = blobs(rng, 400, 7, labelled=0.3)
    X = X.round()  # many tied distances
    X[:300, 0] = 2  # a column that wakes after the scales have frozen
    scale = np.geomspace(1e-8, 1e8, 7)
    plain, changed = (stream(Classifier(kernel), Z, y, 100) for Z in (X, (X + 1000) * scale))
    assert_allclose(plain.predict_proba(X), changed.predict_proba((X + 1000) * scale), atol=1e-4)


def test_narrow_sparse_rows_give_the_dense_result(rng, Classifier):
    X, y = blobs(rng, 300, 4, labelled=0.5)
    a, b = (stream(Classifier(), Z, y, 60) for Z in (X, sparse.csr_matrix(X)))
    assert_allclose(a.predict_proba(X), b.predict_proba(sparse.csc_array(X)), atol=1e-9)


def test_a_tiny_first_batch_fixes_nothing(rng, Classifier):
    X, y = blobs(rng, 200, 3)
    X[:2] *= 1e-4
    grown = Classifier("rbf").partial_fit(X[:2], y[:2]).partial_fit(X[2:], y[2:])
    assert_array_equal(grown.decision_function(X), Classifier("rbf").fit(X, y).decision_function(X))


def test_one_row_one_class_unlabelled_and_empty_batches(rng, Classifier):
    X, y = blobs(rng, 400, 3, separation=3)
    clf = Classifier(warmup_rows=20).partial_fit(X[:5], [None] * 5, classes=[-1, 1])
    assert stream(clf, X[:100], y[:100], 1).score(X, y) > 0.97
    before = clf.decision_function(X)
    clf.partial_fit(X[:0], y[:0]).partial_fit(X[:3], np.full(3, np.nan))
    assert_allclose(clf.decision_function(X), before, rtol=0.05)
    clf.partial_fit(X[y < 0], -y[y < 0])
    assert np.mean(clf.decision_function(X[y < 0]) - before[y < 0]) > 1
    assert len(clf.history_) == 103


def test_meds_flat_intercept_refuses_one_class(rng):
    X, y = blobs(rng, 300, 3)
    clf = medppl.MEDClassifier(intercept_sd=np.inf).fit(X, y)
    assert abs(clf.posterior_.alpha @ y) < 1e-6
    with pytest.raises(ValueError, match="one class"):
        clf.partial_fit(X[y > 0], y[y > 0])


def test_meds_classes_share_one_covariance(rng):
    X, y = load_digits(return_X_y=True)
    shown = np.where(rng.random(600) < 0.3, y[:600], np.nan)
    clf = stream(medppl.MEDClassifier("rbf", beta=0.1), X[:600], shown, 200, classes=range(10))
    assert len({id(each.gaussian.root) for each in clf.posterior_}) == 1


def test_auto_uses_unlabelled_rows_where_they_help(Classifier):
    gains = []
    for seed in range(12):
        X, y = make_moons(400, noise=0.08, random_state=seed)
        shown = np.where(np.arange(400) < 16, y, np.nan)
        auto, off = (Classifier("rbf", beta=b).fit(X, shown).score(X, y) for b in ("auto", 0))
        gains.append(auto - off)
    assert np.mean(gains) > 2 * np.std(gains, ddof=1) / np.sqrt(12)


def test_auto_leaves_them_where_they_hurt(rng):
    # Twenty tight clusters, each of which the boundary cuts in two.
    X = np.repeat(rng.normal(size=(20, 4)), 30, axis=0)
    X = np.column_stack([X, X, rng.normal(size=600)])
    y = np.sign(X[:, -1])
    shown = np.where(rng.random(600) < 0.2, y, np.nan)
    auto, off, heavy = (
        medppl.MEDClassifier("rbf", beta=beta, n_neighbors=29).fit(X, shown).score(X, y)
        for beta in ("auto", 0, 300)
    )
    assert heavy < off - 0.05
    assert auto > off - 0.01


def test_meds_smoothing_does_not_pile_up_over_small_batches():
    X, y = make_classification(3000, 20, n_informative=8, class_sep=1.5, random_state=1)
    auto, plain = (medppl.MEDClassifier("rbf", beta=beta) for beta in ("auto", 0))
    for batch in medppl.datasets.batches(X[:1500], y[:1500], 100, labelled=0.15):
        auto.partial_fit(*batch)
        plain.partial_fit(*batch)
    assert auto.score(X[1500:], y[1500:]) > plain.score(X[1500:], y[1500:]) - 0.02


def test_auto_does_not_harm_a_linear_model_of_many_columns_and_classes(rng):
    y = rng.integers(20, size=2400)
    X = rng.normal(size=(2400, 300)) + 0.3 * rng.normal(size=(20, 300))[y]
    shown = np.where(np.arange(400) < 100, y[:400], np.nan)
    auto, plain = (medppl.BayesianSVC(beta=beta).fit(X[:400], shown) for beta in ("auto", 0))
    assert auto.score(X[400:], y[400:]) > plain.score(X[400:], y[400:]) - 0.02


def test_model_selection_with_missing_labels(rng, Classifier):
    X, y = blobs(rng, 150, 3, separation=2.5, labelled=0.5)
    X[5, 1] = np.nan
    names = pd.Series(y).map({1: "yes", -1: "no"})
    folds = medppl.LabelledKFold(3)
    for train, test in folds.split(X, names):
        assert set(np.flatnonzero(np.isnan(y))) <= set(train)
        assert sorted([*train, *test]) == list(range(150))
    pipeline = make_pipeline(SimpleImputer(), Classifier())
    assert cross_val_score(pipeline, X, names, cv=folds, scoring="accuracy").min() > 0.85
    grid = {f"{pipeline.steps[1][0]}__C": [2, 10]}
    assert GridSearchCV(pipeline, grid, cv=folds).fit(X, names).best_score_ > 0.9


@pytest.mark.parametrize("margin", ["exponential", "laplace", "gaussian"])
def test_a_settled_med_stream_is_the_published_update(rng, margin):
    X, y = blobs(rng, 400, 3, labelled=0.6)
    settings = {"C": 5.0, "beta": 0.0, "margin": margin}
    clf = medppl.MEDClassifier(
        prior_sd=1.0, intercept_sd=1.0, standardize=False, warmup_rows=0, **settings
    )
    posterior = medppl.prior(3, intercept_sd=1.0)
    for rows in np.split(np.arange(400), 8):
        posterior = medppl.update(posterior, X[rows], y[rows], **settings)
        assert_allclose(
            clf.partial_fit(X[rows], y[rows]).posterior_.mean, posterior.mean, atol=1e-7
        )


@pytest.mark.parametrize("state", [None, 3, np.random.RandomState(0), np.random.default_rng(0)])
def test_random_state_takes_what_scikit_learns_does(rng, Classifier, state):
    X, y = blobs(rng, 200, 2, 3, labelled=0.5)
    assert stream(Classifier(random_state=state), X, y, 100).score(X, y) > 0.98


def test_a_long_fit_shows_progress(rng, monkeypatch, capsys):
    monkeypatch.setattr("medppl.progress.PATIENCE", 0)
    for shown in (False, True):
        medppl.BayesianSVC(progress=shown).fit(*blobs(rng, 50, 2))
        assert ("Fitting" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel": "sigmoid"}, "kernel"),
        ({"C": 0}, "C must"),
        ({"beta": -1}, "beta"),
        ({"kernel": "rbf", "max_rank": 100_000}, "Lower max_rank"),
    ],
)
def test_bad_settings_are_refused(rng, Classifier, settings, message):
    with pytest.raises(ValueError, match=message):
        Classifier(**settings).fit(*blobs(rng, 20, 2))
