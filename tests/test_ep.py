import numpy as np
import pytest
from helpers import blobs
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit, log_expit, logsumexp, softmax

import medppl
from medppl.algebra.spaces import AmongColumns, AmongRows
from medppl.ep import posteriors, sweeps
from medppl.ep.fit import Labels
from medppl.likelihoods import softmax as gumbel
from medppl.likelihoods.binary import Hinge, Logistic, ScoreMoments
from medppl.likelihoods.softmax import Softmax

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
    spread = 1 / (1 / v + site.sites.curvature.item())
    assert m + spread * site.sites.slope.item() == pytest.approx(mean, abs=2e-3 * variance**0.5)
    assert spread == pytest.approx(variance, rel=5e-3)
    if Margin is Logistic:
        log_z = logsumexp(log_density) + np.log(5e-4 / np.sqrt(2 * np.pi * v))
        assert site.log_z.item() == pytest.approx(log_z, abs=5e-3)


@pytest.mark.parametrize("sd", [0.2, 1.5, 12.0])
def test_the_softmax_is_averaged_as_plain_monte_carlo_does(rng, sd):
    mean, root = max(sd, 1) * rng.normal(size=(20, 5)), sd * rng.normal(size=(20, 5, 9)) / 3
    draws = mean[:, :, None] + root @ rng.normal(size=(9, 40_000))
    found = Softmax().probabilities(ScoreMoments(mean, root @ root.swapaxes(1, 2)))
    assert_allclose(found, softmax(draws, axis=1).mean(axis=2), atol=0.025)


def test_both_spaces_give_the_posterior_of_the_scores(rng):
    X, root, tau, pull = rng.normal(size=(12, 5)), rng.normal(size=(5, 5)), *rng.random((2, 12))
    gram = X @ root @ root.T @ X.T
    expected = X @ np.linalg.inv(np.linalg.inv(root @ root.T) + (X.T * tau) @ X) @ X.T
    for space in (AmongRows(gram), AmongColumns(X, root)):
        factor = space.given(tau)
        assert_allclose(factor.variance, expected.diagonal())
        stack = factor.guide(space.pulled(pull[:, None]))
        assert_allclose(space.scores(stack[0])[:, 0], expected @ pull)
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
    return X, Labels(Softmax(), codes, np.ones(n), size)


@pytest.mark.parametrize("form", ["by class", "diagonal"])
def test_cheaper_beliefs_keep_the_joint_mean_and_nearly_its_spread(rng, form, monkeypatch):
    X, labels = softmax_problem(rng)
    exact = posteriors.independent_prior(np.zeros(8), np.eye(8), labels).condition(X, labels)[0]
    monkeypatch.setattr(posteriors, "JOINT_WEIGHTS", 0)
    rows, root = (X, np.eye(8)) if form == "by class" else (sparse.csr_array(X), np.ones(8))
    cheap = posteriors.independent_prior(np.zeros(8), root, labels).condition(rows, labels)[0]
    (mean, variance), (found, spread) = exact.scores(X).contrasts(), cheap.scores(rows).contrasts()
    assert np.max(np.abs(found - mean) / np.sqrt(variance)) < 0.4
    assert 0.75 < np.sqrt(np.median(spread / variance)) < 1.15


@pytest.mark.parametrize("joint_weights", [0, 1000])
def test_fading_raises_the_evidence_to_a_power(rng, joint_weights, monkeypatch):
    monkeypatch.setattr(posteriors, "JOINT_WEIGHTS", joint_weights)
    X, labels = softmax_problem(rng)
    prior = posteriors.independent_prior(rng.normal(size=8), np.diag(rng.uniform(1, 2, 8)), labels)
    full = prior.condition(X, labels)[0]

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
def test_softmax_sites_have_the_slope_and_freedom_of_plain_monte_carlo(rng, variance):
    mean, v = max(variance, 1) ** 0.5 * rng.normal(size=(30, 6)), np.full((30, 6), variance)
    codes, z = np.argmax(mean + rng.gumbel(size=mean.shape), axis=1), rng.normal(size=(6, 20_000))
    chances = softmax(mean[:, :, None] + variance**0.5 * np.hstack([z, -z]), axis=1)
    weights = chances[np.arange(30), codes] / chances[np.arange(30), codes].sum(1, keepdims=True)
    moved = weights @ np.hstack([z, -z]).T
    left = weights @ np.hstack([z, -z]).T ** 2 - moved**2

    found = Softmax().match(ScoreMoments(mean, v), codes)
    slope = found.sites.at(mean + variance**0.5 * moved, Softmax()).slope
    assert np.sqrt(np.mean((variance**0.5 * slope - moved) ** 2)) < 0.02
    expected = np.sum(1 - left - (1 - np.mean(z**2, axis=1)), axis=1).mean()
    assert found.freedom.mean() == pytest.approx(expected, rel=0.1)
    assert (gumbel._expanded(ScoreMoments(mean, v))[2].max() < gumbel.EXPANSION_ERROR) == (
        variance < 1
    )


@pytest.mark.parametrize("Margin", [Logistic, Hinge])
def test_one_row_in_closed_form_is_what_ep_converges_to(rng, Margin):
    prior, X = (
        posteriors.FullCovariance(rng.normal(size=(1, 4)), rng.normal(size=(4, 4))),
        rng.normal(size=(1, 4)),
    )
    labels = Labels(Margin(2.0), np.array([int((X @ prior.mean.T).item() < 0)]), np.ones(1), 1)
    (found, log_z), (expected, info) = prior.with_row(X[0], labels), prior.condition(X, labels)
    assert_allclose(found.mean, expected.mean)
    assert_allclose(found.covariance, expected.covariance)
    assert_allclose(log_z, info.log_evidence)


@pytest.mark.parametrize(
    ("n", "p", "size"), [(200, 250, 2), (600, 200, 2), (200, 60, 4), (200, 250, 5)]
)
@pytest.mark.parametrize("separation", [1, 6])
def test_holding_a_spread_saves_factorisations_and_ends_where_plain_ep_does(
    rng, monkeypatch, n, p, size, separation
):
    codes = rng.integers(size, size=n)
    X = rng.normal(size=(n, p)) + separation * np.eye(p)[codes]
    labels = Labels(Softmax() if size > 2 else Logistic(), codes, np.ones(n), size - (size == 2))
    prior, counts = posteriors.independent_prior(np.zeros(p), np.eye(p), labels), []

    def fitted(tolerance):
        counts.append(0)
        return prior.condition(X, labels, tolerance=tolerance)[0].scores(X).contrasts()

    for solver in (posteriors.ByScore, posteriors.AllClasses):

        def counted(*arguments, spread=solver.spread):
            counts[-1] += 1
            return spread(*arguments)

        monkeypatch.setattr(solver, "spread", counted)
    mean, variance = fitted(sweeps.TOLERANCE)
    monkeypatch.setattr(sweeps, "DEAR_ORDER", np.inf)
    fitted(sweeps.TOLERANCE)
    expected, spread = fitted(0.002)
    assert np.sqrt(np.mean((mean - expected) ** 2 / spread)) < 0.06
    assert np.sqrt(np.mean(np.log(variance / spread) ** 2)) < 0.08
    assert counts[0] < 0.6 * counts[1]


def test_the_amplitude_does_not_run_away_on_many_classes_that_separate(rng):
    y = rng.integers(12, size=400)
    X = rng.normal(size=(400, 60)) + 0.7 * rng.normal(size=(12, 60))[y]
    # The hyperprior's median is 2, and its sd a factor e.
    assert medppl.BayesianSVC("rbf").fit(X, y).settings_["prior_sd"] < 2 * np.exp(4)
