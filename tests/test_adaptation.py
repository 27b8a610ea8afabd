import pickle

import numpy as np
import pytest
from helpers import blobs, stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import medppl
from medppl.adaptation import posterior
from medppl.adaptation.reference import Reference
from medppl.datasets import two_gaussians


def adapted(shift, clf=None, method="posterior", **settings):
    clf = (clf or medppl.BayesianSVC()).fit(shift.X, shift.y)
    return clf, medppl.adapt(clf, shift.X_new, method, **settings)


@pytest.mark.parametrize(
    "change",
    [
        {"balance": 0.9},
        {"offset": 5},
        {"offset": (3, 0)},
        {"gain": 0.5},
        {"offset": -2, "balance": 0.9},  # one class laid exactly over the other
        {"offset": (3, 1), "gain": 1.5, "balance": 0.2},
    ],
)
def test_it_nears_a_model_trained_on_the_targets_labels(change):
    shift = two_gaussians(n=2000, n_new=2000, **change)
    _, result = adapted(shift)
    oracle = medppl.BayesianSVC().fit(*shift[2:])
    assert result.score(*shift[2:]) > oracle.score(*shift[2:]) - 0.015
    assert result.distance_after < result.distance_before / 5
    assert result.balance.loc[1, "2.5%"] < shift.y_new.mean() < result.balance.loc[1, "97.5%"]
    assert result.modes["r_hat"][0] < 1.01


@pytest.mark.parametrize("change", [{}, {"balance": 0.1}, {"balance": 1.0}, {"n_new": 20}])
def test_it_does_no_harm(change):
    gains = []
    for seed in range(40 if "n_new" in change else 8):
        shift = two_gaussians(seed=seed, **{"n_new": 300} | change)
        clf, result = adapted(shift, draws=400, chains=2)
        gains.append(result.score(*shift[2:]) - clf.score(*shift[2:]))
    assert np.mean(gains) > -0.01


def test_a_kernel_model_recovers_from_a_shift_that_flattens_its_scores(Classifier):
    shift = two_gaussians(offset=(6, 2))
    clf, result = adapted(shift, Classifier("rbf"))
    assert clf.score(*shift[2:]) < 0.7
    assert result.score(*shift[2:]) > 0.89


@pytest.mark.parametrize("method", ["posterior", "descent", "boost"])
def test_three_classes(rng, method):
    def draw(n, balance):
        y = rng.choice(3, n, p=balance)
        return rng.normal(size=(n, 4)) + 3.5 * np.eye(4)[y], np.array(list("abc"))[y]

    clf = medppl.BayesianSVC().fit(*draw(900, [1 / 3] * 3))
    balance = [0.6, 0.3, 0.1] if method == "posterior" else [1 / 3] * 3
    X, y = draw(900, balance)
    result = medppl.adapt(clf, X + np.array([-2, 2, 0, 1]), method, draws=400)
    X += [-2, 2, 0, 1]
    assert result.score(X, y) > max(0.93, clf.score(X, y) + 0.1)
    assert_allclose(result.balance["mean"], balance, atol=0.06)


def test_descent_follows_an_offset_and_boosting_survives_a_new_balance():
    moved, skewed = two_gaussians(offset=1), two_gaussians(case=3)
    assert adapted(moved, method="descent")[1].score(*moved[2:]) > 0.9
    plain, boosted = (adapted(skewed, method=method)[1] for method in ("descent", "boost"))
    assert plain.score(*skewed[2:]) < 0.85
    assert min(boosted.score(*skewed[2:]), boosted.last.score(*skewed[2:])) > 0.85


@pytest.mark.parametrize("method", ["posterior", "descent", "boost"])
def test_the_result_acts_as_a_classifier_and_the_original_is_untouched(
    Classifier, method, tmp_path
):
    X, y, X_new, _ = two_gaussians(offset=1, n_new=300)
    clf = stream(Classifier(), X, y, 100, classes=[0, 1])
    clf.save(tmp_path / "model")
    before = clf.predict_proba(X_new)
    result, reloaded = (
        medppl.adapt(c, X_new, method) for c in (clf, medppl.load(tmp_path / "model"))
    )
    chances = result.predict_proba(X_new)
    assert_array_equal(clf.predict_proba(X_new), before)
    assert_array_equal(reloaded.predict_proba(X_new), chances)
    assert_array_equal(pickle.loads(pickle.dumps(result)).predict_proba(X_new), chances)
    assert_array_equal(result.predict(X_new), chances.argmax(axis=1))
    mean, variance = result.latent_mean_and_variance(X_new)
    assert np.mean((mean > 0) == result.predict(X_new)) > 0.98
    assert variance.min() > 0


def test_wide_sparse_rows(rng):
    X, y = blobs(rng, 600, 50, separation=2.5)
    X = sparse.csr_array(X)
    clf = medppl.BayesianSVC(max_rank=24).fit(X[:300], y[:300])
    assert medppl.adapt(clf, X[300:]).score(X[300:], y[300:]) > clf.score(X[300:], y[300:]) - 0.02


@pytest.mark.parametrize("size", [600, 50, 1])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_the_reference_looks_like_fresh_rows(rng, Classifier, kernel, size):
    (X, y), (X_test, y_test) = blobs(rng, 600, 30), blobs(rng, 4000, 30)
    clf = stream(Classifier(kernel).fit(X[:200], y[:200]), X[200:], y[200:], size)
    reference = Reference.of(clf.state_)
    held_out, fresh = (
        reference.scores[:, 0] * (2 * reference.codes - 1),
        clf.decision_function(X_test) * y_test,
    )
    assert abs(held_out.mean() - fresh.mean()) < 4 * held_out.std() / np.sqrt(len(held_out))


def test_disagreeing_chains_are_reported(monkeypatch):
    monkeypatch.setattr(posterior, "DISAGREEMENT", 0.9)
    with pytest.warns(UserWarning, match="Chains disagree"):
        adapted(two_gaussians())


def test_bad_input_is_refused():
    X, y, X_new, _ = two_gaussians()
    clf = medppl.BayesianSVC().fit(X, y)
    one_class = medppl.BayesianSVC().partial_fit(X[y == 0], y[y == 0], classes=[0, 1])
    for arguments, message in [
        ((clf, X_new, "em"), "method"),
        ((clf, X_new[:0]), "no rows"),
        ((clf, X_new * np.nan), "row 0, column 0"),
        ((clf, X_new[:, :1]), "features"),
        ((one_class, X_new), "each class"),
        ((clf.posterior_, X_new), "MEDClassifier"),
    ]:
        with pytest.raises(ValueError, match=message):
            medppl.adapt(*arguments)
