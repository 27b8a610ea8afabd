"""Targets without drift: other people, one class, a new mix."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss

import medppl
from medppl.adaptation import stored

SITES = {"a": -1.0, "b": 0.0, "c": 0.0, "d": 2.0}


def patients(rng, n):
    """A frame, its labels, and the true risks."""
    age = rng.normal(60, 10, n)
    X = pd.DataFrame(
        {
            "age": age.round(),
            "pressure": 120 + 0.8 * (age - 60) + rng.normal(0, 12, n),
            "dose": rng.lognormal(size=n),
            "smoker": rng.integers(2, size=n),
            "site": rng.choice(list(SITES), n),
        }
    )
    risk = expit(0.1 * (X.age - 60) + 0.4 * X.dose + X.smoker + X.site.map(SITES) - 2.5)
    return X, rng.random(n) < risk, risk


def adapt(clf, X, **settings):
    return medppl.adapt(clf, X, draws=200, **settings)


@pytest.fixture(scope="module")
def clinic():
    rng = np.random.default_rng(0)
    return medppl.BayesianSVC().fit(*patients(rng, 2000)[:2]), *patients(rng, 3000)


@pytest.mark.parametrize(
    ("rule", "columns"),
    [
        ("site == 'd'", "site"),
        ("site != 'd'", "site"),
        ("smoker == 1", "smoker"),
        ("age > 65", "age"),
        ("55 < age < 62", "age"),
        ("dose > 2", "dose"),
        ("age < 60 and site == 'd'", "age and site"),
        ("age + pressure > 190", "age and pressure"),
    ],
)
def test_a_subgroup_keeps_its_risks_and_is_named(clinic, rule, columns):
    clf, X, y, risk = clinic
    rows = X.query(rule)
    result = adapt(clf, rows)
    before, after = (log_loss(y[rows.index], m.predict_proba(rows)) for m in (clf, result))
    assert after < 1.01 * before
    assert result.modes.drift[0] == f"none; rows selected by {columns}"
    assert f"rows selected by {columns}" in repr(result)
    assert result.balance.loc[True, "mean"] == pytest.approx(risk[rows.index].mean(), abs=0.05)
    assert result.distance_after < result.distance_before


def test_soft_selection_on_an_independent_column_is_told_from_its_offset(rng):
    def rows(slope):
        X = rng.normal(size=(4000, 3))
        X = X[rng.random(4000) < expit(slope * X[:, 0])][:1000]
        return X, expit(1.5 * X[:, 0] + X[:, 1] - 0.5)

    X, risk = rows(0)
    clf = medppl.BayesianSVC().fit(X, rng.random(1000) < risk)
    for slope, offset in (3, 0), (0, 1):  # correcting the first, or not the second, errs by 0.2
        X = rows(slope)[0]
        right = clf.predict_proba(X)
        X[:, 0] += offset
        result = adapt(clf, X)
        assert ("selected by x0" in result.modes.drift[0]) == (offset == 0)
        assert np.abs(result.predict_proba(X) - right).mean() < 0.07


def test_a_drift_is_corrected_at_a_selected_site(clinic):
    clf, X, _, risk = clinic
    rows = X.query("site == 'd'").eval("age = age + 15")
    result = adapt(clf, rows)
    errors = [np.abs(m.predict_proba(rows)[:, 1] - risk[rows.index]).mean() for m in (clf, result)]
    assert errors[1] < 0.06 < 0.15 < errors[0]
    assert result.modes.drift[0].endswith("; rows selected by site")


def test_labels_overrule_selection(clinic, rng):
    clf, X, _, risk = clinic
    rows = X.query("age > 60")
    raised = expit(np.log(risk / (1 - risk)) + 2)[rows.index]
    shown = np.where(np.arange(len(rows)) < 100, rng.random(len(rows)) < raised, None)
    found = adapt(clf, rows, y=shown).predict_proba(rows)[:, 1]
    assert found.mean() == pytest.approx(raised.mean(), abs=0.08)


def test_a_table_of_levels_alone(clinic):
    _, X, y, _ = clinic
    X = X[["smoker", "site"]]
    clf = medppl.BayesianSVC().fit(X[:1500], y[:1500])
    rows = X[1500:].query("site == 'd'")
    result = adapt(FrozenEstimator(clf), rows)
    assert_allclose(result.predict_proba(rows), clf.predict_proba(rows), atol=0.02)


def test_one_of_many_flags_selects(rng):
    X = (rng.random((2000, 150)) < 0.3) * 1.0
    y = rng.random(2000) < expit(3 * X[:, 7] + X[:, 8] - 1.5)
    rows = X[1000:][X[1000:, 7] == 1]
    assert adapt(medppl.BayesianSVC().fit(X[:1000], y[:1000]), rows).modes.drift[0].endswith("x7")


@pytest.mark.filterwarnings("ignore:Cells far beyond")
def test_a_sentinel_is_not_rescaled():
    X, y, X_new, y_new = medppl.datasets.two_gaussians(offset=(3, 0), gain=1.5)
    X[::10, 0] = X_new[::10, 0] = 999
    result = adapt(medppl.BayesianSVC().fit(X, y), X_new)
    assert result.score(X_new, y_new) > 0.88
    assert result.score(X_new[::10], y_new[::10]) > 0.65


@pytest.mark.parametrize(("seed", "width"), [(0, 8), (1, 3)])
def test_one_of_many_classes_with_unequal_spreads(seed, width):
    rng = np.random.default_rng(seed)
    means = 2 * rng.normal(size=(7, width))
    sds = np.exp(1.2 * rng.normal(size=(7, width)))

    def rows(y):
        return means[y] + sds[y] * rng.normal(size=(len(y), width))

    y = np.arange(500) % 7
    clf = medppl.BayesianSVC().fit(rows(y), y)
    for k in range(3):
        y = np.full(200, k)
        X = rows(y)
        assert adapt(clf, X).score(X, y) >= clf.score(X, y) - 0.03


def test_the_stored_arrays_give_back_the_adaptation(clinic):
    clf, X, *_ = clinic
    result = adapt(clf, X.eval("age = age + 15"))
    arrays = stored.to_arrays(result._result, "results.0")
    arrays |= {"method": np.array("posterior"), "sizes": np.array([200, 200, 4])}
    same = type(result).from_arrays(clf, arrays)
    assert_array_equal(same.predict_proba(X), result.predict_proba(X))
    assert repr(same) == repr(result)
