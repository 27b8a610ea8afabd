"""Updates, Gibbs conditionals and approximations, beyond what the gallery shows."""

import subprocess
import sys

import gallery
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import medppl


def poisson(counts=None):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    with numpyro.plate("days", 3):
        numpyro.sample("observed", dist.Poisson(rate), obs=counts)


def test_an_update_hands_back_the_first_data_set_that_fails_and_compiles_once(caplog):
    seen = []

    def update(data):
        """It drops the days without events."""
        seen.append(data["observed"])
        return {
            "rate": stats.gamma(
                2 + seen[-1].sum(), scale=1 / (1 + max(2, np.count_nonzero(seen[-1])))
            )
        }

    report = medppl.validate_update(poisson, {}, update, seed=3)
    first = next(counts for counts in seen if not counts.all())
    assert first is not seen[0]
    assert list(report.observed["observed"]) == list(first)
    assert report.corrected == {"rate": {"scale": pytest.approx(0.25)}}

    def right(data):
        return {"rate": dist.Gamma(2 + data["observed"].sum(), 4)}

    with jax.log_compiles():
        assert medppl.validate_update(poisson, {"counts": np.ones(3)}, right).passed
    assert 0 < caplog.text.count("Finished XLA compilation") < 10
    assert not jax.config.jax_enable_x64


def test_an_update_that_cancels_in_float64_does_not_fail(rng):
    def model(y):
        variance = numpyro.sample("variance", dist.InverseGamma(3.0, 1.0))
        mean = numpyro.sample("mean", dist.Normal(0, 1e7 * variance**0.5))
        numpyro.sample("y", dist.Normal(mean, variance**0.5), obs=y)

    def update(data):
        y = data["y"]
        n = len(y) + 1e-14
        return {
            "variance": stats.invgamma(3 + len(y) / 2, scale=1 + (y @ y - y.sum() ** 2 / n) / 2),
            "mean": lambda state: stats.norm(y.sum() / n, np.sqrt(state["variance"] / n)),
        }

    report = medppl.validate_update(model, {"y": np.zeros(8)}, update, datasets=20)
    assert report.status == "inconclusive"
    assert "precision is too low" in report.hints[0]


def test_pytest_shows_the_whole_report(tmp_path):
    title = "Gamma-Poisson"
    text = gallery.PREAMBLE + gallery.source(title, slip=gallery.SLIPS[title][0])
    (tmp_path / "test_it.py").write_text(
        text + "def test_it():\n    assert report.passed, report\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(tmp_path)]
    shown = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    for part in "Hint: In rate, scale should be 0.125, and is 8.", "Observed: counts = [", "nats":
        assert part in shown


def test_two_wrong_conditionals_are_corrected_at_one_state():
    title = "A mixture's Gibbs sampler"
    first, second, _ = gallery.SLIPS[title]
    report = gallery.run(gallery.source(title, slip=first).replace(*second[:2]))["report"]
    assert list(report.corrected) == ["z", "means"]
    assert report.table.loc["shares density", "passed"]
    assert gallery.correction_error(title, report) < 1e-6


def test_a_conditional_on_the_wrong_side_is_blamed_alone():
    title = "Albert and Chib's probit"
    text = gallery.source(title).replace('where(state["y"]', 'where(1 - state["y"]')
    report = gallery.run(text)["report"]
    assert list(report.corrected) == ["z"]
    assert gallery.correction_error(title, report) < 1e-6


def test_a_conditional_that_is_wrong_only_for_an_empty_cluster():
    text = gallery.source("A mixture's Gibbs sampler").replace(
        'precision + np.bincount(state["z"], minlength=3)',
        'precision + np.bincount(state["z"], minlength=3).clip(1)',
    )
    report = gallery.run(text)["report"]
    assert list(report.corrected) == ["means"]
    assert len(set(report.state["z"])) < 3


@pytest.fixture
def correlated(rng):
    X = rng.normal(size=(50, 1)) + 0.3 * rng.normal(size=(50, 4))
    y = X @ [1, -1, 0, 2] + rng.normal(size=50)

    def model():
        w = numpyro.sample("w", dist.Normal().expand([4]).to_event(1))
        numpyro.sample("y", dist.Normal(X @ w, 1), obs=y)

    precision = np.eye(4) + X.T @ X
    return model, np.linalg.solve(precision, X.T @ y), precision


def test_mean_field_is_told_from_the_marginals_and_says_how_far_it_is(correlated):
    model, mean, precision = correlated
    sds = np.diag(precision) ** -0.5
    marginal_sds = np.diag(np.linalg.inv(precision)) ** 0.5
    right = {"w": dist.Normal(mean, sds)}
    report = medppl.validate_model(model, {}, right, kind="mean-field", draws=1500)
    assert report.passed, report
    assert report.distance["sd"] == pytest.approx(np.min(sds / marginal_sds) - 1, abs=0.03)
    kl = (np.log(np.diag(precision)).sum() - np.linalg.slogdet(precision)[1]) / 2
    assert kl / 2 < report.distance["kl"] < kl + 1

    wrong = {"w": stats.norm(mean + 0.1, marginal_sds)}
    report = medppl.validate_model(model, {}, wrong, mcmc=False, kind="mean-field")
    assert_allclose(report.corrected["w"]["loc"], mean, rtol=1e-5)
    assert_allclose(report.corrected["w"]["scale"], sds, rtol=1e-5)


def test_laplace_reads_separate_entries_as_marginals(correlated):
    model, mean, precision = correlated

    def check(sds):
        claim = {"w": dist.Normal(mean, sds)}
        return medppl.validate_model(model, {}, claim, mcmc=False, kind="laplace")

    sds = np.diag(np.linalg.inv(precision)) ** 0.5
    assert check(sds).passed
    assert_allclose(check(np.diag(precision) ** -0.5).corrected["w"]["scale"], sds)


@pytest.mark.parametrize("rows", [30, 150])  # the second has too many for pairs of scores
def test_mean_field_for_a_mixture(rng, rows):
    x = rng.normal(size=rows) + rng.choice([-4.0, 0.0, 3.0], rows)

    def model():
        means = numpyro.sample("means", dist.Normal(0, 5).expand([3]))
        z = numpyro.sample("z", dist.Categorical(np.ones(3) / 3).expand([rows]))
        numpyro.sample("x", dist.Normal(means[z], 1), obs=x)

    def check(share_of_variance):
        m = np.array([-4.0, 0.0, 3.0])
        v = np.ones(3)
        for _ in range(300):
            shares = special.softmax(np.outer(x, m) - (m**2 + share_of_variance * v) / 2, axis=1)
            v = 1 / (1 / 25 + shares.sum(axis=0))
            m = v * (x @ shares)
        claim = {"z": dist.Categorical(shares), "means": stats.norm(m, np.sqrt(v))}
        report = medppl.validate_model(model, {}, claim, mcmc=False, kind="mean-field")
        return report, special.softmax(np.outer(x, m) - (m**2 + v) / 2, axis=1)

    report, _ = check(1)
    assert report.passed, report
    report, shares = check(-10)
    assert list(report.corrected) == ["z"], report
    assert_allclose(report.corrected["z"]["probs"], shares, atol=1e-6)


def test_mean_field_by_sampling_says_what_it_could_miss():
    """E[1/τ] is no combination of a Gamma's scores, so the average is not exact."""

    def model():
        numpyro.sample("tau", dist.Gamma(12.0, 4.0))
        x = numpyro.sample("x", dist.Normal())
        tau = numpyro.sample("other", dist.Gamma(6.0, 2.0))
        numpyro.factor("tie", -(x**2 - 1 / 1.4) / tau / 2)

    def check(sd):
        claim = {
            "tau": dist.Gamma(12.0, 4.0),
            "x": dist.Normal(0, sd),
            "other": dist.Gamma(6.0, 2.0),
        }
        return medppl.validate_model(model, {}, claim, mcmc=False, kind="mean-field")

    report = check(1.4**-0.5)
    assert report.passed, report
    assert "could have missed" in report.covered
    assert check((4 / 3) ** -0.5).status == "failed"  # 1 / E[τ] in place of E[1/τ]


def right_gamma(data):
    return {"rate": stats.gamma(2, scale=0.25)}


@pytest.mark.parametrize(
    ("function", "arguments", "options", "message"),
    [
        ("validate_update", ({}, {"rate": stats.gamma(1)}), {}, "must be a function"),
        ("validate_update", ({}, right_gamma), {"datasets": 0}, "datasets"),
        ("validate_update", ({}, right_gamma), {"kind": "laplace"}, "is normal"),
        ("validate_update", ({}, lambda data: stats.gamma(1)), {}, "dict of site names"),
        ("validate_conditionals", ({}, {"rate": stats.gamma}), {"states": 0}, "states"),
        ("validate_conditionals", ({}, {"level": right_gamma}), {}, "conditional's site"),
        ("validate_conditionals", ({}, {"rate": right_gamma}), {}, "frozen distributions"),
        ("validate_model", ({}, right_gamma({})), {"kind": "vb"}, "kind"),
        ("validate_model", ({}, right_gamma({})), {"kind": "mean-field"}, "each latent site"),
        ("validate_model", ({}, right_gamma({})), {"mcmc": False, "tolerance": 0.1}, "Only NUTS"),
    ],
)
def test_bad_input_is_refused(function, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(medppl, function)(poisson, *arguments, **options)
