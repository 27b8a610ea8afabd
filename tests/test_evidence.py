"""The marginal likelihoods, their gradients, and the search for their mode."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.metrics import log_loss

import medppl
from medppl.ep.fit import Labels
from medppl.ep.posteriors import fit_ep, independent_prior
from medppl.hyperparameters import Hyperprior, maximise
from medppl.likelihoods.choice import likelihood_for
from medppl.settings.evidence import Evidence, scaled_gram
from medppl.settings.kernel import RBFFamily
from medppl.settings.sample import Sample
from medppl.settings.scales import LinearEvidence


def differences(evidence, at, step=0.02):
    steps = step * np.eye(len(at))
    rises = [evidence(at + h).log_evidence - evidence(at - h).log_evidence for h in steps]
    return np.array(rises) / (2 * step)


def linear_evidence(rng, form, n_classes, n=300, levels=30):
    """Two blocks of three columns, a pooled column and a fixed intercept."""
    X = np.column_stack([rng.normal(size=(n, 6)), np.eye(levels)[rng.integers(levels, size=n)]])
    X = np.column_stack([X, np.ones(n)])
    scores = X @ rng.normal(size=(X.shape[1], n_classes)) / 2
    codes = np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
    labels = Labels(likelihood_for("logistic", 1.0, n_classes), codes, rng.choice([1.0, 2.0], n))
    return LinearEvidence(
        X if form == "dense" else sparse.csr_array(X),
        labels,
        mean=rng.normal(size=(labels.n_scores, X.shape[1])) / 4,
        sd=rng.uniform(0.7, 1.4, X.shape[1]),
        scale=np.repeat([0, 1, 2, -1], [3, 3, levels, 1]),
        groups=6 + np.arange(levels)[:, None] if form == "pooled" else None,
    )


@pytest.mark.parametrize("form", ["dense", "pooled", "wide"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_linear_gradient_by_finite_differences(rng, form, n_classes):
    evidence = linear_evidence(rng, form, n_classes)
    evidence.tolerance = 1e-4
    at = np.array([-2.0, 0.5, -1.5])
    found = evidence(at).gradient
    if form == "wide" and n_classes > 2:  # its value takes classes apart, and is the rougher
        evidence = replace(evidence, X=evidence.X.toarray())
    expected = differences(evidence, at)
    # A softmax's sites have a restricted shape, so its evidence is not quite stationary in them.
    tolerance = 0.002 if n_classes == 2 else 0.05
    assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("form", ["dense", "sparse", "amplitude"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_kernels_gradient_by_finite_differences(rng, form, n_classes):
    X = rng.normal(size=(80, 4))
    codes = np.digitize(np.sin(2 * X[:, 0]) + X[:, 1] / 2, [0, 0.8][: n_classes - 1])
    X = sparse.csr_array(X) if form == "sparse" else X
    sample, _ = Sample.merged(X, codes, rng.choice([1.0, 2.0], 80), n_classes)
    block = np.array([0, 0, 1, 1])
    family = RBFFamily(sample.columns, 4.0, block, np.array([0, 1, 2, 2]), np.ones(4))
    at = rng.normal(-0.7, 0.2, 2 + family.n_blocks + family.n_columns)
    evidence = Evidence(sample, rng.normal(size=80) / 4, tolerance=1e-4)
    fixed_gram = family.gram(at).matrix

    def gram(h):
        return scaled_gram(fixed_gram, 1.0, h) if form == "amplitude" else family.gram(h)

    def joint(h):
        """With one covariance over all classes, in the coordinates of K's Cholesky factor."""
        rows = np.column_stack([np.linalg.cholesky(gram(h).matrix), evidence.prior_mean])
        prior = independent_prior(np.eye(81)[-1], np.append(np.ones(80), 1e-6), sample.labels)
        return fit_ep(prior, rows, sample.labels, tolerance=1e-4)[1]

    at = at[:1] if form == "amplitude" else at
    expected = differences(joint, at)
    tolerance = 0.002 if n_classes == 2 else 0.15  # classes taken apart, against the joint
    assert_allclose(evidence(gram(at)).gradient, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_search_ends_at_the_mode_and_keeps_to_floors_and_fixed_scales(rng, n_classes):
    evidence = linear_evidence(rng, "pooled", n_classes)
    hyperpriors = [Hyperprior(0.3, 0), Hyperprior(1, 1, floor=3), Hyperprior(0.3, 1)]
    found = evidence.maximised(hyperpriors)
    assert_allclose(np.exp(found.log_scales[:2]), [0.3, 3])
    evidence.tolerance = 1e-3

    def depth(h):
        at = np.append(found.log_scales[:2], h)
        return -evidence(at).log_evidence - hyperpriors[2].log_density(h[0])

    best = minimize(depth, [0.0], method="Nelder-Mead", options={"xatol": 0.01, "fatol": 0.01})
    assert depth(found.log_scales[2:]) < best.fun + 0.1


def test_a_search_that_falls_short_says_so():
    def wrong_way(h):
        return SimpleNamespace(log_evidence=-50 * h[0], gradient=50 + 0 * h, information=0 * h)

    with pytest.warns(RuntimeWarning, match="nats short"):
        maximise(wrong_way, [Hyperprior(1, 1)])


@pytest.mark.parametrize("waves", [3, 10, 25])
def test_a_fast_wave_gets_a_narrow_kernel(rng, waves):
    x = rng.random((2600, 1))
    risk = expit(3 * np.sin(2 * np.pi * waves * x[:, 0]))
    y = rng.random(2600) < risk
    clf = medppl.BayesianSVC("rbf").fit(x[:600], y[:600])
    best = log_loss(y[600:], risk[600:])
    assert log_loss(y[600:], clf.predict_proba(x[600:])) < best + 0.03 + 0.003 * waves


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("copies", [5, 30])
def test_copies_of_rows_get_a_nugget_and_predict_as_one_copy_does(rng, n_classes, copies):
    y = rng.integers(n_classes, size=2150)
    X = rng.normal(size=(2150, 10))
    X[:, :2] += y[:, None]
    once = medppl.BayesianSVC("rbf").fit(X[:150], y[:150])
    many = medppl.BayesianSVC("rbf").fit(X[:150], y[:150], sample_weight=np.full(150, copies))
    expected = log_loss(y[150:], once.predict_proba(X[150:]))
    assert log_loss(y[150:], many.predict_proba(X[150:])) < expected + 0.04


def test_true_replicates_get_no_nugget_and_a_rule_without_noise_is_learned(rng):
    X = rng.integers(2, size=(3000, 6)).astype(float)
    noisy = rng.random(3000) < expit(X @ rng.normal(size=6))
    assert medppl.BayesianSVC("rbf").fit(X, noisy).state_.features.basis.kernel.first.nugget == 0
    parity = X.sum(axis=1) % 2
    assert log_loss(parity, medppl.BayesianSVC("rbf").fit(X, parity).predict_proba(X)) < 0.05


def test_a_well_specified_linear_model_keeps_a_slope_of_one(rng):
    for n, p in [(30, 1), (50, 5), (100, 10), (400, 40)] * 5:
        X = rng.normal(size=(n, p))
        y = X.sum(axis=1) + rng.logistic(size=n) > 0
        assert medppl.BayesianSVC().fit(X, y).state_.likelihood.slope == 1


def test_wide_rows_of_many_classes_are_as_sure_as_they_are_right(rng):
    y = rng.integers(8, size=1500)
    rates = np.exp(0.7 * rng.normal(size=(8, 4000))) * 40 / np.arange(20, 4020) / 6
    X = sparse.csr_array(rng.poisson(rates[y]).astype(float))
    clf = medppl.BayesianSVC().fit(X[:500], y[:500])
    confidence = clf.predict_proba(X[500:]).max(axis=1).mean()
    assert confidence == pytest.approx(clf.score(X[500:], y[500:]), abs=0.06)
