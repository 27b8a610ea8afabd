import io

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, stream
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

import medppl


def read_only(X):
    X.flags.writeable = False
    return X


def with_contradictions(X, y):
    return np.vstack([X, X[:10]]), np.append(y, -y[:10])


COLUMNS = {
    "collinear": lambda X: np.column_stack([X, X @ np.arange(X.shape[1])]),
    "constant": lambda X: np.column_stack([X, np.full(len(X), 0.1), 0 * X[:, 0]]),
    "repeated": lambda X: np.tile(X, 3),
    "tiny": lambda X: X * 1e-8,
    "huge": lambda X: X * 1e8,
    "mixed scales": lambda X: X * np.geomspace(1e-8, 1e8, X.shape[1]),
    "float32": lambda X: X.astype(np.float32),
    "integer": lambda X: (X * 10).astype(np.int16),
    "read-only": read_only,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
}
cases = st.tuples(
    st.integers(0, 10_000),
    st.sampled_from(sorted(COLUMNS)),
    st.sampled_from([1.01, 10, 1e3, 1e6]),
    st.booleans(),
)


@settings(max_examples=150)
@given(cases, st.sampled_from([0, 0.1]), st.sampled_from([12, 150]))
def test_update_is_right_or_names_the_cause(case, beta, n):
    seed, kind, C, contradictions = case
    X, y = blobs(np.random.default_rng(seed), n, 4, separation=8, labelled=0.8)
    X, y = with_contradictions(X, y) if contradictions else (X, y)
    X = COLUMNS[kind](X)
    try:
        posterior = medppl.update(medppl.prior(X.shape[1]), X, y, C=C, beta=beta)
    except ValueError as error:
        refusal = str(error)
    else:
        assert posterior.kkt_residual < 1e-5
        return
    assert kind in ("huge", "mixed scales")
    assert "Standardise" in refusal


@settings(max_examples=80)
@given(cases, st.sampled_from(["linear", "rbf"]), st.sampled_from(["MEDClassifier", "BayesianSVC"]))
def test_classifiers_are_right_or_name_the_cause(case, kernel, name):
    seed, kind, C, contradictions = case
    X, y = blobs(np.random.default_rng(seed), 300, 4, separation=8, labelled=0.8)
    X, y = with_contradictions(X, y) if contradictions else (X, y)
    X = COLUMNS[kind](X)
    try:
        clf = getattr(medppl, name)(kernel, C=C).fit(X, y)
    except ValueError as error:
        refusal = str(error)
    else:
        assert np.isfinite([clf.predict_proba(X)[:, 1], *clf.latent_mean_and_variance(X)]).all()
        assert clf.score(X, y) > 0.9
        return
    assert (name, C) == ("BayesianSVC", 1e6)
    assert "Lower C" in refusal


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_one_positive_in_a_thousand(rng, Classifier, kernel):
    y = np.arange(10_000) % 1000 == 500
    X = rng.normal(size=(10_000, 3)) + 5 * y[:, None]
    clf = Classifier(kernel).fit(X[:5000], y[:5000])
    assert roc_auc_score(y[5000:], clf.decision_function(X[5000:])) > 0.99
    assert clf.predict_proba(X[5000:])[~y[5000:], 1].mean() < 0.01


@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
def test_rows_that_are_all_the_same_give_the_larger_class(Classifier, kernel):
    y = np.where(np.arange(300) % 3, np.arange(300) % 10 > 0, np.nan)
    clf = stream(Classifier(kernel), np.ones((300, 8)), y, 100, classes=[0, 1])
    assert clf.predict_proba(np.ones((1, 8)))[0, 1] > 0.7


def test_a_repeated_column_name_is_refused(rng, Classifier):
    X, y = blobs(rng, 20, 2)
    with pytest.raises(ValueError, match="more than one column named 'mass'"):
        Classifier().fit(pd.DataFrame(X, columns=["mass", "mass"]), y)


def test_tables_as_spreadsheets_save_them(rng, Classifier):
    X, y = blobs(rng, 40, 2, labelled=0.7)
    table = pd.DataFrame(X.round(3), columns=["bill", "mass"]).assign(
        tagged=X[:, 0] > 0, sex=pd.Series(y).map({1: "female", -1: "male"})
    )

    def fitted(text, **options):
        frame = pd.read_csv(io.StringIO(text), **options)
        return (
            Classifier()
            .fit(frame.drop(columns="sex"), frame["sex"])
            .predict_proba(table.iloc[:, :3])
        )

    text = table.to_csv(index=False)
    for options in ({"keep_default_na": False}, {"dtype_backend": "numpy_nullable"}):
        assert_allclose(fitted(text, **options), fitted(text))
    assert_allclose(fitted(text + ",,,\n", dtype_backend="numpy_nullable"), fitted(text), atol=0.01)
    with pytest.raises(ValueError, match="'bill'"):
        fitted(table.to_csv(index=False, sep=";", decimal=","), sep=";")
