"""`validate_model` on textbook updates, right and with the slips that people make."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import blobs, failures
from scipy import optimize, stats

import medppl


def check(model, arguments, claim, **settings):
    return medppl.validate_model(model, arguments, claim, **{"draws": 1500} | settings)


def assert_caught(report, hint):
    assert report.status == "failed"
    assert "density" in failures(report)
    assert hint in " ".join(report.hints), report.hints


COUNTS = {"k": 7, "events": np.array([3, 0, 5, 2]), "votes": np.array([12, 3, 0])}


def counts(k, events, votes):
    """Beta-binomial, gamma-Poisson and Dirichlet-multinomial, side by side."""
    numpyro.sample("k", dist.Binomial(20, numpyro.sample("p", dist.Beta(2, 3))), obs=k)
    rate = numpyro.sample("rate", dist.Gamma(2, 0.5))
    with numpyro.plate("days", 4):
        numpyro.sample("events", dist.Poisson(rate), obs=events)
    shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
    numpyro.sample("votes", dist.Multinomial(15, shares), obs=votes)


def conjugate(p=(9.0, 16.0), rate=(12.0, 4.5), shares=(13.0, 4.0, 1.0)):
    shares = dist.Dirichlet(np.array(shares))
    return {"p": dist.Beta(*p), "rate": dist.Gamma(*rate), "shares": shares}


def test_conjugate_counts_pass_and_give_the_evidence():
    report = check(counts, COUNTS, conjugate())
    assert report.passed, report
    assert "p, rate, shares, independent" in report.covered
    evidence = stats.betabinom.logpmf(7, 20, 2, 3) + stats.nbinom.logpmf(10, 2, 0.5 / 4.5)
    evidence += stats.multinomial.logpmf(COUNTS["events"], 10, [0.25] * 4)
    evidence += stats.dirichlet_multinomial.logpmf(COUNTS["votes"], [1, 1, 1], 15)
    assert report.log_evidence == pytest.approx(evidence, abs=1e-4)
    assert report.idata["posterior"]["shares"].shape == (4, 1500, 3)
    assert medppl.plots.densities(report).get_yticklabels()


@pytest.mark.parametrize(
    ("slip", "hint"),
    [
        ({"p": (9.0, 23.0)}, "lacks -7 · log(1 − p)"),  # trials where failures belong
        ({"p": (9.09, 16.0)}, "lacks -0.09 · log(p)"),
        ({"rate": (12.0, 4.0)}, "lacks -0.5 · rate"),  # the prior's rate left out
        ({"shares": (14.0, 5.0, 2.0)}, "lacks -1 · log(shares[i])"),
    ],
)
def test_slips_in_counts_are_named(slip, hint):
    report = check(counts, COUNTS, conjugate(**slip))
    assert_caught(report, hint)
    assert report.table.loc["density", "where"] == next(iter(slip))


def test_a_normal_approximation_needs_a_tolerance():
    beta = stats.beta(9, 16)
    claim = {"p": dist.Normal(beta.mean(), beta.std())}
    assert check(counts, COUNTS, claim).status == "failed"
    report = check(counts, COUNTS, claim, tolerance=0.1)
    assert report.passed, report
    assert "approximation" in report.covered
    assert "Nothing is claimed of rate, shares" in report.covered
    narrow = {"p": dist.Normal(beta.mean(), 0.7 * beta.std())}
    assert "p spread" in failures(check(counts, COUNTS, narrow, tolerance=0.1))


def regression(X, y):
    variance = numpyro.sample("variance", dist.InverseGamma(2.0, 1.0))
    w = numpyro.sample("w", dist.Normal(0, jnp.sqrt(variance)).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ w, jnp.sqrt(variance)), obs=y)


@pytest.fixture(scope="module")
def normal_inverse_gamma():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(6, 2)) + 1
    y = X @ [1.0, -0.5] + rng.normal(size=6)
    V = np.linalg.inv(np.eye(2) + X.T @ X)
    m = V @ X.T @ y
    return {"X": X, "y": y}, m, V, 2.0 + 3, 1.0 + (y @ y - y @ X @ m) / 2


def test_regression_as_a_joint_claim(normal_inverse_gamma):
    data, m, V, a, b = normal_inverse_gamma

    def guide(a, m, V):
        def claim(X, y):
            variance = numpyro.sample("variance", dist.InverseGamma(a, b))
            numpyro.sample("w", dist.MultivariateNormal(m, variance * V))

        return claim

    report = check(regression, data, guide(a, m, V))
    assert report.passed, report
    assert "jointly" in report.covered
    assert_caught(check(regression, data, guide(a + 1, m, V)), "+1 · log(variance)")
    assert_caught(check(regression, data, guide(a, m, V / 2)), "is 2 times the model's")
    assert_caught(check(regression, data, guide(a, m + 0.005, V)), "only the mean is wrong")


def test_right_marginals_of_dependent_sites_pass_and_wrong_tails_do_not(normal_inverse_gamma):
    data, m, V, a, b = normal_inverse_gamma
    scale = np.sqrt(b / a * V.diagonal())
    claim = {"variance": dist.InverseGamma(a, b), "w": dist.StudentT(2 * a, m, scale)}
    report = check(regression, data, claim)
    assert report.passed, report
    assert "as marginals" in report.covered
    assert "density" not in report.table.index

    without_tails = {"w": dist.Normal(m, scale)}
    assert "w tails" in failures(check(regression, data, without_tails, draws=4000))
    uncorrelated = {"w": claim["w"].to_event(1)}
    assert failures(check(regression, data, uncorrelated)) == {"w correlations"}


def test_a_kalman_step():
    m, P = np.array([1.0, 0.5]), np.array([[2.0, 0.8], [0.8, 1.0]])
    H, R, y = np.array([1.0, 0.0]), 0.5, 2.2

    def step():
        x = numpyro.sample("x", dist.MultivariateNormal(m, P))
        numpyro.sample("y", dist.Normal(H @ x, R**0.5), obs=y)

    def update(R):
        gain = P @ H / (H @ P @ H + R)
        return m + gain * (y - H @ m), P - np.outer(gain, H @ P)

    mean, covariance = update(R)
    report = check(step, {}, {"x": dist.MultivariateNormal(mean, covariance)})
    assert report.passed, report
    assert "density" in report.table.index
    assert_caught(check(step, {}, {"x": dist.MultivariateNormal(*update(R**0.5))}), "x")
    entries = check(step, {}, {"x": dist.Normal(mean, np.sqrt(covariance.diagonal()))})
    assert entries.passed, entries
    assert "as marginals" in entries.covered


def test_med_with_gamma_distributed_slack(rng):
    """1 − γ ~ Gamma(2, C), which the package does not ship."""
    (X, y), C = blobs(rng, 8, 2), 10.0

    def variant(alpha):
        theta = numpyro.sample("theta", dist.Normal(np.zeros(2)))
        with numpyro.plate("rows", 8):
            slack = numpyro.sample("slack", dist.Gamma(2.0, C))
            medppl.models.margin_factor("margin", X @ theta, y, alpha, 1 - slack)

    def minus_dual(a):
        return np.sum(((y * a) @ X) ** 2) / 2 - np.sum(a + 2 * np.log1p(-a / C))

    alpha = optimize.minimize(minus_dual, np.zeros(8), bounds=[(0, 9.9)] * 8).x
    claim = {"theta": dist.Normal((y * alpha) @ X), "slack": dist.Gamma(2.0, C - alpha)}
    report = check(variant, {"alpha": alpha}, claim)
    assert report.passed, report
    assert report.log_evidence == pytest.approx(minus_dual(alpha), abs=1e-4)
    wrong = claim | {"slack": dist.Gamma(2.0, C + alpha)}
    assert_caught(check(variant, {"alpha": alpha}, wrong, draws=4), "slack")


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"q": dist.Normal()}, "claimed site"),
        ({"k": dist.Normal()}, "claimed site"),
        ({"shares": dist.Beta(1, 1)}, r"shape \(3,\) in the model"),
        ({"p": stats.beta(1, 1)}, "NumPyro distributions"),
        ({}, "NumPyro distributions"),
        (lambda: None, "samples no site"),
    ],
)
def test_malformed_claims_are_refused(claim, message):
    with pytest.raises(ValueError, match=message):
        check(counts, COUNTS, claim)
