"""`validate_model` on textbook updates, right and with the slips that people make."""

import pickle
import re

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import blobs, failures
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import AffineTransform
from scipy import optimize, special, stats

import medppl
from medppl.inference.report import CURVE_GRID


def check(model, arguments, claim, **settings):
    return medppl.validate_model(model, arguments, claim, **{"draws": 1500} | settings)


def exactly(model, arguments, claim, **settings):
    return medppl.validate_model(model, arguments, claim, mcmc=False, **settings)


def assert_corrected(report, expected):
    assert report.status == "failed"
    assert {site: set(each) for site, each in report.corrected.items()} == {
        site: set(each) for site, each in expected.items()
    }, report
    for site, parameters in expected.items():
        for name, value in parameters.items():
            assert_allclose(report.corrected[site][name], value, rtol=1e-5, atol=1e-9)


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
    assert pickle.loads(pickle.dumps(report)).table.equals(report.table)

    # The plotted curve is the formula, on the scale of the claim's own spread.
    marginals = report.marginals[None]
    low, centre, high = stats.beta.ppf([0.1587, 0.5, 0.8413], 9, 16)
    sd = (high - low) / 2
    formula = sd * stats.beta.pdf(centre + sd * CURVE_GRID, 9, 16)
    assert_allclose(marginals.curves[:, 0], formula, atol=0.015)
    assert np.abs(np.diff(marginals.curves[:, 0], 2)).max() < 1e-3


def test_slips_in_independent_sites_are_each_corrected():
    report = exactly(counts, COUNTS, conjugate(p=(9.09, 16.0), rate=(12.0, 4.0)))
    assert_corrected(report, {"p": {"concentration1": 9}, "rate": {"rate": 4.5}})
    assert "In rate, rate should be 4.5, and is 4." in report.hints
    assert report.table.loc["density", "where"] == "p, rate"
    assert report.idata is None
    partial = exactly(counts, COUNTS, {"rate": stats.gamma(12, scale=4.5)})
    assert_corrected(partial, {"rate": {"scale": 1 / 4.5}})


def test_a_normal_approximation_needs_a_tolerance():
    beta = stats.beta(9, 16)
    claim = {"p": dist.Normal(beta.mean(), beta.std())}
    report = exactly(counts, COUNTS, claim)
    assert_corrected(report, {})
    assert report.hints == ("In p, no member of the Normal family fits.",)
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
    assert_corrected(exactly(regression, data, guide(a, m + 0.005, V)), {"w": {"loc": m}})

    # Each wrong site is put right before the one before it is judged.
    report = exactly(regression, data, guide(a + 1, m, V / 2))
    covariance = report.state["variance"] * V
    assert_corrected(
        report, {"variance": {"concentration": a}, "w": {"covariance_matrix": covariance}}
    )


def test_right_marginals_of_dependent_sites_pass_and_wrong_tails_do_not(normal_inverse_gamma):
    data, m, V, a, b = normal_inverse_gamma
    scale = np.sqrt(b / a * V.diagonal())
    claim = {"variance": dist.InverseGamma(a, b), "w": dist.StudentT(2 * a, m, scale)}
    report = check(regression, data, claim)
    assert report.passed, report
    assert "as marginals" in report.covered
    assert "density" not in report.table.index
    missed = float(re.search(r"missed an error of ([\d.]+) sds", report.covered)[1])
    assert 0.03 < missed < 0.3
    assert exactly(regression, data, claim).status == "inconclusive"
    assert exactly(regression, data, {"variance": claim["variance"]}).status == "inconclusive"

    sd = np.sqrt(b**2 / (a - 1) ** 2 / (a - 2))
    shifted = dist.TransformedDistribution(claim["variance"], AffineTransform(missed * sd, 1.0))
    wrong = {"variance": shifted, "w": dist.Normal(m, scale).to_event(1)}
    assert {"variance mean", "w tails", "w correlations"} <= failures(
        check(regression, data, wrong, draws=4000)
    )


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
    report = exactly(variant, {"alpha": alpha}, claim)
    assert report.passed, report
    assert report.log_evidence == pytest.approx(minus_dual(alpha), abs=1e-4)
    wrong = claim | {"slack": dist.Gamma(2.0, C + alpha)}
    assert_corrected(exactly(variant, {"alpha": alpha}, wrong), {"slack": {"rate": C - alpha}})


def test_a_claim_built_in_float32_passes_or_is_called_too_coarse(rng):
    x = np.sort(rng.uniform(0, 5, 30))
    y = np.sin(x) + 0.2 * rng.normal(size=30)
    K = np.exp(-((x[:, None] - x) ** 2) / 2) + 1e-6 * np.eye(30)
    gain = np.linalg.solve(K + 0.04 * np.eye(30), K).T
    mean = gain @ y
    covariance = K - gain @ K
    prior = dist.MultivariateNormal(np.zeros(30), K, validate_args=False)

    def gp():
        numpyro.sample("y", dist.Normal(numpyro.sample("f", prior), 0.2), obs=y)

    def status(covariance):
        claim = dist.MultivariateNormal(mean, covariance, validate_args=False)
        return exactly(gp, {}, {"f": claim})

    assert status(covariance).passed
    assert status(1.05 * covariance).status == "failed"
    coarse = status(K.astype(np.float32) - gain.astype(np.float32) @ K.astype(np.float32))
    assert coarse.status == "inconclusive"
    assert "precision is too low" in coarse.hints[0]


def no_events(a):
    rate = numpyro.sample("rate", dist.Gamma(a, a))
    numpyro.sample("events", dist.Poisson(rate), obs=np.zeros(10, int))


def test_poor_chains_do_not_overrule_an_exact_test_under_a_vague_prior():
    report = check(no_events, {"a": 0.001}, {"rate": dist.Gamma(0.001, 10.001)}, draws=200)
    assert report.passed, report
    assert "too poor" in report.covered
    wrong = exactly(no_events, {"a": 0.001}, {"rate": dist.Gamma(0.001, 9.0)})
    assert_corrected(wrong, {"rate": {"rate": 10.001}})


TRUNCATED = dist.TruncatedNormal(0.5, 2.0, low=-1.0)
FLIPPED = dist.TransformedDistribution(
    dist.Exponential(3.0), AffineTransform(1.0, -1.0, dist.constraints.positive)
)
SHARES = np.array([0.2, 0.3, 0.5])
MATRIX = np.array([[2.0, 0.6], [0.6, 1.0]])


@pytest.mark.parametrize(
    ("posterior", "right", "wrong", "corrected"),
    [
        # The density is right wherever these have mass, so only the probes can fail them.
        (dist.Uniform(0, 1.1), stats.uniform(0, 1.1), dist.Uniform(0, 1), {"high": 1.1}),
        (dist.Normal(), stats.norm(), dist.HalfNormal(), None),
        (dist.Pareto(2.0, 5.0), stats.pareto(5, scale=2), dist.Pareto(2.5, 5.0), {"scale": 2}),
        (dist.Bernoulli(0.4), stats.bernoulli(0.4), dist.Bernoulli(1e-9), {"probs": 0.4}),
        (dist.Poisson(3.0), stats.poisson(3), stats.poisson(1e-8), {"mu": 3}),
        (
            dist.Categorical(SHARES),
            stats.rv_discrete(values=(range(3), SHARES)),
            dist.Categorical(np.array([0.4, 0.6, 0.0])),
            {"probs": SHARES},
        ),
        (
            TRUNCATED,
            TRUNCATED,
            dist.TruncatedNormal(0.5, 2.0, high=-1.0),
            {"low": -1, "high": np.inf},
        ),
        (dist.Binomial(9, 0.3), stats.binom(9, 0.3), stats.binom(7, 0.4), {"n": 9, "p": 0.3}),
        (
            dist.Normal(1e6, 1e-3),
            stats.norm(1e6, 1e-3),
            stats.norm(0, 50),
            {"loc": 1e6, "scale": 1e-3},
        ),
        (
            dist.Gamma(3e4, 7.0),
            stats.gamma(3e4, scale=1 / 7),
            dist.Gamma(1.0, 1e3),
            {"concentration": 3e4, "rate": 7},
        ),
        (
            dist.StudentT(4.0, 1.0, 2.0),
            stats.t(4, 1, 2),
            stats.t(9, 3, 1),
            {"df": 4, "loc": 1, "scale": 2},
        ),
        (
            dist.Weibull(2.0, 3.0),
            stats.weibull_min(3, scale=2),
            dist.Weibull(2.0, 1.0),
            {"concentration": 3},
        ),
        (
            FLIPPED,
            FLIPPED,
            dist.TransformedDistribution(dist.Exponential(2.0), FLIPPED.transforms),
            {"base_distribution.rate": 3},
        ),
        (
            dist.Wishart(5.0, MATRIX),
            stats.wishart(5, MATRIX),
            dist.Wishart(5.0, rate_matrix=MATRIX),
            {"rate_matrix": np.linalg.inv(MATRIX)},
        ),
        (
            dist.Multinomial(6, SHARES),
            stats.multinomial(6, SHARES),
            stats.multinomial(6, SHARES[::-1]),
            {"p": SHARES},
        ),
        (dist.Normal(), stats.norm(), dist.Delta(0.0), None),
    ],
)
def test_families_and_supports(posterior, right, wrong, corrected):
    def model():
        numpyro.sample("z", posterior)

    report = exactly(model, {}, {"z": right})
    assert report.passed, report
    assert report.log_evidence == pytest.approx(0, abs=0.05)
    assert_corrected(exactly(model, {}, {"z": wrong}), {"z": corrected} if corrected else {})


def test_a_discrete_site_that_only_sampling_can_check():
    def switch():
        is_on = numpyro.sample("is_on", dist.Bernoulli(0.3))
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(is_on)), 1), obs=1.5)

    p = special.expit(special.logit(0.3) + (1.5**2 - 0.5**2) / 4)
    joint = {
        "is_on": stats.bernoulli(p),
        "x": lambda state: stats.norm((state["is_on"] + 1.5) / 2, 0.5**0.5),
    }
    report = check(switch, {}, joint)
    assert report.passed, report
    assert "NUTS was not run" in report.covered
    report = check(switch, {}, {"is_on": stats.bernoulli(p)}, chains=1, draws=6000)
    assert report.passed, report
    assert "is_on mean" in failures(
        check(switch, {}, {"is_on": stats.bernoulli(0.3)}, chains=1, draws=6000)
    )


def test_scan_in_a_model_and_in_a_guide():
    def walk(step, y=None):
        def transition(x, y):
            x = numpyro.sample("x", dist.Normal(x, step))
            numpyro.sample("y", dist.Normal(x), obs=y)
            return x, None

        scan(transition, 0.0, y, length=4)

    def update(data):
        precision = np.linalg.inv(np.minimum.outer(*2 * [np.arange(1.0, 5.0)])) + np.eye(4)
        return {
            "x": stats.multivariate_normal(
                np.linalg.solve(precision, data["y"]), np.linalg.inv(precision)
            )
        }

    assert medppl.validate_update(walk, {"step": 1.0, "y": np.ones(4)}, update).passed
    assert medppl.validate_update(walk, {"step": 1.1}, update).status == "failed"
    assert exactly(lambda: walk(1.0), {}, lambda: walk(1.0)).passed
    assert exactly(lambda: walk(1.0), {}, lambda: walk(1.1)).status == "failed"


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"q": dist.Normal()}, "claimed site"),
        ({"k": dist.Normal()}, "claimed site"),
        ({"shares": dist.Beta(1, 1)}, r"shape \(3,\) in the model"),
        ({"p": stats.beta}, "frozen distributions"),
        ({"p": stats.poisson(1)}, "continuous in the model"),
        ({}, "NumPyro distributions"),
        (lambda: None, "samples no site"),
    ],
)
def test_malformed_claims_are_refused(claim, message):
    with pytest.raises(ValueError, match=message):
        check(counts, COUNTS, claim)
