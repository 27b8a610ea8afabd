import numpy as np
import pytest
from helpers import blobs
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit, log_expit, logsumexp, softmax

import medppl
from medppl.algebra.regression import among_columns, among_rows
from medppl.ep import posteriors, sweeps
from medppl.ep.fit import Labels
from medppl.ep.posteriors import ByClass, FullCovariance, fit_ep, independent_prior
from medppl.likelihoods.base import ScoreMoments
from medppl.likelihoods.choice import likelihood_for
from medppl.likelihoods.hinge import Hinge
from medppl.likelihoods.logistic import Logistic
from medppl.likelihoods.softmax import Softmax
from medppl.settings.scales import LinearEvidence

LOG_FACTORS = {Logistic: lambda C, u: log_expit(C * u), Hinge: lambda C, u: -C * (1 - u).clip(0)}


@pytest.mark.parametrize("Margin", [Logistic, Hinge])
@pytest.mark.parametrize("C", [0.2, 1.0, 5.0])
@pytest.mark.parametrize(
    ("m", "v"), [(0, 1), (1.2, 0.01), (-4, 9), (6, 0.5), (-30, 0.1), (-9, 400)]
)
def test_sites_match_the_tilted_moments_by_quadrature(Margin, m, v, C):
    u = np.linspace(-200, 200, 800_001)
    log_density = -((u - m) ** 2) / (2 * v) + LOG_FACTORS[Margin](C, u)
    weights = softmax(log_density)
    mean, variance = weights @ u, weights @ (u - weights @ u) ** 2
    site = Margin(C).match(
        ScoreMoments(np.array([[m]], float), np.array([[v]], float)), np.array([1])
    )
    matched_variance = 1 / (1 / v + site.sites.precision.item())
    matched_mean = matched_variance * (m / v + site.sites.natural_mean.item())
    assert matched_mean == pytest.approx(mean, abs=2e-3 * variance**0.5)
    assert matched_variance == pytest.approx(variance, rel=5e-3)
    if Margin is Logistic:
        log_z = logsumexp(log_density) + np.log(5e-4 / np.sqrt(2 * np.pi * v))
        assert site.log_z.item() == pytest.approx(log_z, abs=5e-3)


@pytest.mark.parametrize("sd", [0.2, 1.5, 12.0])
def test_the_softmax_is_averaged_as_plain_monte_carlo_does(rng, sd):
    mean, root = max(sd, 1) * rng.normal(size=(20, 5)), sd * rng.normal(size=(20, 5, 9)) / 3
    draws = mean[:, :, None] + root @ rng.normal(size=(9, 40_000))
    found = Softmax().probabilities(ScoreMoments(mean, root @ root.swapaxes(1, 2)))
    assert_allclose(found, softmax(draws, axis=1).mean(axis=2), atol=0.025)


def test_rows_and_columns_give_the_posterior_of_the_scores(rng):
    X, root, tau, nu = rng.normal(size=(12, 5)), rng.normal(size=(5, 5)), *rng.random((2, 12))
    gram = X @ root @ root.T @ X.T
    expected = X @ np.linalg.inv(np.linalg.inv(root @ root.T) + (X.T * tau) @ X) @ X.T
    for factor in (among_rows(gram, tau), among_columns(X, root, tau)):
        assert_allclose(factor.variance, expected.diagonal())
        assert_allclose(factor.scores(nu[:, None])[:, 0], expected @ nu)
        assert factor.log_det == pytest.approx(np.linalg.slogdet(np.eye(12) + gram * tau)[1])


@pytest.mark.parametrize(("margin", "Margin"), [("logistic", Logistic), ("exponential", Hinge)])
def test_the_posterior_and_its_evidence_against_quadrature(rng, margin, Margin):
    X, y = blobs(rng, 25, 1)
    settings = {"margin": margin, "prior_sd": 1.0, "intercept_sd": 1.0, "standardize": False}
    clf = medppl.BayesianSVC(**settings).fit(X, y)
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 5, 401)] * 2), axis=-1).reshape(-1, 2)
    terms = LOG_FACTORS[Margin](1.0, y * (grid[:, :1] * X.T + grid[:, 1:]))
    log_density = terms.sum(axis=1) - grid**2 @ [1 / 2, 1 / 2]
    weights, found = softmax(log_density), clf.posterior_.gaussian
    assert_allclose(found.mean, weights @ grid, atol=0.02)
    sds = np.sqrt(weights @ (grid - weights @ grid) ** 2)
    assert_allclose(np.sqrt(found.covariance.diagonal()), sds, rtol=0.1)
    if margin == "logistic":
        evidence = logsumexp(log_density) + np.log(0.025**2 / (2 * np.pi))
        assert clf.log_evidence_ == pytest.approx(evidence, abs=0.02)
        held_out = -logsumexp(np.log(weights)[:, None] - terms, axis=0).sum()
        assert medppl.compare({"a": clf}).elpd_loo.item() == pytest.approx(held_out, abs=0.05)
        chances = weights @ expit(grid[:, :1] * X.T + grid[:, 1:])
        assert_allclose(clf.predict_proba(X)[:, 1], chances, atol=0.005)


def softmax_problem(rng, n=300, p=8, size=4):
    X = np.column_stack([rng.normal(size=(n, p - 1)), np.ones(n)])
    codes = np.argmax(X @ rng.normal(size=(p, size)) + rng.gumbel(size=(n, size)), axis=1)
    return X, Labels(Softmax(1.0, size), codes, np.ones(n))


@pytest.mark.parametrize("form", ["by class", "diagonal"])
def test_cheaper_forms_keep_the_joint_mean_and_nearly_its_variance(rng, form):
    X, labels = softmax_problem(rng)
    exact, _ = fit_ep(independent_prior(np.zeros(8), np.ones(8), labels), X, labels)
    is_wide = form == "diagonal"
    rows = sparse.csr_array(X) if is_wide else X
    prior = independent_prior(np.zeros(8), np.ones(8), labels, is_wide=is_wide, form=ByClass)
    cheap, _ = fit_ep(prior, rows, labels, tolerance=1e-3)
    mean, variance = exact.scores(X).contrasts()
    found, spread = cheap.scores(rows).contrasts()
    assert np.max(np.abs(found - mean) / np.sqrt(variance)) < 0.4
    assert 0.75 < np.sqrt(np.median(spread / variance)) < 1.15


@pytest.mark.parametrize("joint_weights", [0, 1000])
def test_fading_raises_the_evidence_to_a_power(rng, joint_weights, monkeypatch):
    monkeypatch.setattr(posteriors, "JOINT_WEIGHTS", joint_weights)
    X, labels = softmax_problem(rng)
    prior = independent_prior(rng.normal(size=(4, 8)), rng.uniform(1, 2, 8), labels)
    full, _ = fit_ep(prior, X, labels)

    def natural(posterior):
        precision = posterior.precision if joint_weights else posterior.marginal(1).precision
        return np.vstack(
            [
                precision,
                precision @ (posterior.mean.ravel() if joint_weights else posterior.mean[1]),
            ]
        )

    expected = 0.3 * natural(full) + 0.7 * natural(prior)
    assert_allclose(natural(full.faded(prior, 0.3)), expected, atol=1e-6)


def test_held_out_scores_track_refits_without_the_row(rng, Classifier):
    clf, errors = Classifier(standardize=False, prior_sd=1.0), np.zeros(2)
    for X, y in (blobs(rng, 50, 8) for _ in range(3)):
        refits = [
            clf.fit(X[k], y[k]).latent_mean_and_variance(X[~k])[0][0]
            for k in ~np.eye(50, dtype=bool)
        ]
        fitted = clf.fit(X, y).latent_mean_and_variance(X)[0]
        held_out = fitted - clf.state_.inputs.memory.kept.optimism[:, 0]
        errors += [np.mean(np.abs(each - refits)) for each in (held_out, fitted)]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("variance", [0.02, 0.15, 1.5, 40.0])
def test_softmax_sites_have_the_gradient_and_leverage_of_plain_monte_carlo(rng, variance):
    mean, v = max(variance, 1) ** 0.5 * rng.normal(size=(30, 6)), np.full((30, 6), variance)
    codes, z = np.argmax(mean + rng.gumbel(size=mean.shape), axis=1), rng.normal(size=(6, 20_000))
    chances = softmax(mean[:, :, None] + variance**0.5 * np.hstack([z, -z]), axis=1)
    weights = chances[np.arange(30), codes] / chances[np.arange(30), codes].sum(1, keepdims=True)
    moved = weights @ np.hstack([z, -z]).T
    left = weights @ np.hstack([z, -z]).T ** 2 - moved**2

    found = Softmax().match(ScoreMoments(mean, v), codes)
    precision, natural_mean = found.sites
    slope = natural_mean - Softmax().precision_times(precision, mean + variance**0.5 * moved)
    assert np.sqrt(np.mean((variance**0.5 * slope - moved) ** 2)) < 0.02
    expected = np.sum(1 - left - (1 - np.mean(z**2, axis=1)), axis=1).mean()
    assert found.leverage.mean() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("margin", ["logistic", "exponential"])
@pytest.mark.parametrize(
    ("n", "p", "size"), [(200, 250, 2), (600, 100, 2), (200, 30, 4), (150, 250, 5)]
)
@pytest.mark.parametrize("separation", [1, 6])
def test_ep_stops_near_its_fixed_point(rng, margin, n, p, size, separation):
    codes = rng.integers(size, size=n)
    X = rng.normal(size=(n, p)) + separation * np.eye(p)[codes]
    labels = Labels(likelihood_for(margin, 1.0, size), codes, np.ones(n))
    prior = independent_prior(np.zeros(p), np.ones(p), labels)
    mean, variance = fit_ep(prior, X, labels)[0].scores(X).contrasts()
    expected, spread = fit_ep(prior, X, labels, tolerance=0.002)[0].scores(X).contrasts()
    assert np.sqrt(np.mean((mean - expected) ** 2 / spread)) < 0.06
    assert np.sqrt(np.mean(np.log(variance / spread) ** 2)) < 0.08


@pytest.mark.parametrize("batch", [20, 150])
def test_by_class_is_exact_for_the_hinge_in_batches_of_few_rows_and_of_many(rng, batch):
    X, labels = softmax_problem(rng, 2 * batch, 40, 3)
    cheap = independent_prior(np.zeros(40), np.ones(40), labels, form=ByClass)
    full = independent_prior(np.zeros(40), np.ones(40), labels, form=FullCovariance)
    singles = [FullCovariance(np.zeros((1, 40)), np.eye(40))] * 3
    for rows in np.split(np.arange(2 * batch), 2):
        codes = labels.codes[rows]
        ones = np.ones(batch)
        cheap, _ = fit_ep(cheap, X[rows], Labels(Hinge(1.0, 3), codes, ones), tolerance=1e-5)
        full, _ = fit_ep(full, X[rows], Labels(Hinge(1.0, 3), codes, ones), tolerance=1e-5)
        singles = [
            fit_ep(each, X[rows], Labels(Hinge(), 1 * (codes == k), ones), tolerance=1e-5)[0]
            for k, each in enumerate(singles)
        ]
    for k, expected in enumerate(singles):
        for found in (cheap.marginal(k), full.marginal(k)):
            assert_allclose(found.mean, expected.mean[0], atol=2e-3)
            assert_allclose(found.covariance, expected.covariance, atol=2e-3)


@pytest.mark.parametrize("margin", ["logistic", "exponential"])
@pytest.mark.parametrize("size", [2, 4])
def test_log_prob_is_that_of_the_numpyro_distribution(rng, margin, size):
    likelihood = likelihood_for(margin, 1.7, size)
    scores = rng.normal(size=(3, 9, likelihood.n_scores))
    codes = rng.integers(size, size=9)
    found = likelihood.log_prob(scores, codes)
    assert_allclose(found, likelihood.distribution(scores).log_prob(codes), atol=1e-5)
    if likelihood.is_likelihood:
        assert_allclose(np.exp(found), likelihood.link(scores)[:, np.arange(9), codes])


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("slope", [0.7, 1.0, 2.0])
def test_platt_scaling_finds_the_slope_and_every_prediction_shares_it(rng, size, slope):
    plain = likelihood_for("logistic", 1.0, size)
    mean = 1.5 * rng.normal(size=(4000, plain.n_scores))
    held_out = ScoreMoments(mean, np.full(mean.shape, 2.0))
    chances = plain.link(slope * mean + 2**0.5 * rng.normal(size=mean.shape))
    codes = np.sum(chances.cumsum(axis=1) < rng.random((4000, 1)), axis=1)
    found = plain.calibrated(held_out, codes, np.ones(4000))
    assert found.slope == pytest.approx(max(slope, 1), rel=0.12)  # three standard errors

    few = held_out.taken(np.arange(10))
    draws = found.link(few.mean + 2**0.5 * rng.normal(size=(20_000, *few.mean.shape)), few.mean)
    assert_allclose(found.probabilities(few), draws.mean(axis=0), atol=0.015)
    assert_allclose(found.quantiles(few, [0.5])[0], np.median(draws, axis=0), atol=0.04)
    assert_allclose(found.match(few, codes[:10]).sites, plain.match(few, codes[:10]).sites)


@pytest.mark.parametrize("margin", ["logistic", "exponential"])
@pytest.mark.parametrize("size", [2, 3])
def test_one_row_takes_one_sweep_to_the_fixed_point(rng, margin, size):
    X = rng.normal(size=(1, 4))
    labels = Labels(likelihood_for(margin, 20.0, size), np.array([1]), np.ones(1))
    prior = independent_prior(rng.normal(size=(labels.n_scores, 4)), np.ones(4), labels)
    found, fit = fit_ep(prior, X, labels)
    expected, _ = fit_ep(prior, X, labels, fit.resumed, tolerance=1e-4)
    assert_allclose(found.mean, expected.mean, atol=1e-4)
    assert_allclose(found.variance, expected.variance, atol=1e-4)
    assert_allclose(fit.cavity.mean, X @ prior.mean.T, atol=1e-6)


def test_the_amplitude_does_not_run_away_on_many_classes_that_separate(rng):
    y = rng.integers(12, size=400)
    X = rng.normal(size=(400, 60)) + 0.7 * rng.normal(size=(12, 60))[y]
    # The hyperprior's median is 2, and its sd a factor e.
    assert medppl.BayesianSVC("rbf").fit(X, y).settings_["prior_sd"] < 2 * np.exp(4)


@pytest.mark.parametrize("size", [2, 5])
def test_held_sweeps_save_factorisations_and_end_where_plain_ep_does(rng, monkeypatch, size):
    codes = rng.integers(size, size=300)
    X = rng.normal(size=(300, 220)) + 4 * np.eye(220)[codes]
    labels = Labels(likelihood_for("logistic", 1.0, size), codes, rng.choice([0.5, 1, 2], 300))
    prior = independent_prior(np.full(220, 0.05), np.ones(220), labels)
    steps = []
    monkeypatch.setattr(sweeps.progress, "tick", steps.append)
    found = fit_ep(prior, X, labels, tolerance=0.005)[1].scores
    n_held = len(steps)
    monkeypatch.setattr(sweeps, "HELD_SWEEPS", 0)
    expected = fit_ep(prior, X, labels, tolerance=0.005)[1].scores
    assert n_held < len(steps) - n_held
    assert np.sqrt(np.mean((found.mean - expected.mean) ** 2 / expected.variance)) < 0.03


def test_a_softmax_of_many_rows_starts_within_a_few_sweeps_of_its_end(rng, monkeypatch):
    X, labels = softmax_problem(rng, 3000, 12, 6)
    steps = []
    monkeypatch.setattr(sweeps.progress, "tick", steps.append)
    found = medppl.BayesianSVC().fit(X[:, :-1], labels.codes).predict_proba(X[:, :-1])
    assert steps.count("EP sweep") <= 4
    monkeypatch.setattr(LinearEvidence, "_is_tall_softmax", False)
    expected = medppl.BayesianSVC().fit(X[:, :-1], labels.codes).predict_proba(X[:, :-1])
    assert_allclose(found, expected, atol=0.005)
