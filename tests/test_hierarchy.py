"""`sample`, `validate` and `get_model` where terms have scales of their own.

Each shape of model compiles for seconds, so there are three: clinics, patients and every term.
"""

import arviz as az
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_mean, failures
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import stats
from scipy.special import expit, log_expit, softmax

import medppl
from medppl.ep.posteriors import FullCovariance
from medppl.inference.nuts import Run
from medppl.inference.preconditioned import nuts_draws
from medppl.inference.problem import Problem
from medppl.inference.transport import Transport
from medppl.stream import review
from medppl.uncertainty import scales

METHODS = ["nuts", "exact"]


def clinics(rng, sd=0.7):
    """Six clinics of 80 patients, three to an arm."""
    clinic = np.repeat(np.arange(6), 80)
    X = pd.DataFrame({"arm": clinic % 2, "clinic": np.array(list("abcdef"))[clinic]})
    return X, rng.random(480) < expit(-0.5 + X["arm"] + sd * rng.normal(size=6)[clinic])


def patients(rng):
    """Sixty patients of ten visits, each with a slope in time: enough to be eliminated."""
    patient = np.repeat(np.arange(60), 10)
    X = pd.DataFrame({"time": rng.normal(0, 5, 600), "patient": [f"p{i}" for i in patient]})
    X["first"] = np.arange(600) % 10 == 0
    slopes = 0.1 + 0.08 * rng.normal(size=60)
    log_odds = 0.7 * rng.normal(size=60)[patient] + slopes[patient] * X["time"]
    return X, rng.random(600) < expit(log_odds)


@pytest.fixture(scope="module")
def every_term():
    """Three classes in a declared order, with a prior, gaps, far cells and every kind of term."""
    rng = np.random.default_rng(0)
    n = 500
    X = pd.DataFrame(
        {
            "arm": rng.choice(["control", "high", "low"], n),
            "sex": rng.choice(["F", "M"], n),
            "age": rng.uniform(20, 80, n),
            "marker": rng.normal(size=n),
            "site": rng.choice(list("abcdef"), n),
        }
    )
    score = np.sin(X["age"] / 10) + (X["arm"] == "high") + X["site"].isin(list("ab")) - 0.5
    codes = np.argmax(np.outer(score, [0, 1, -0.5]) + rng.gumbel(size=(n, 3)), axis=1)
    X.loc[:39, "marker"] = np.nan
    X.loc[40:45, "marker"] = 999
    clf = medppl.BayesianSVC(
        smooth=["age"], interactions=[("arm", "sex")], priors={"sex[M]": (0.5, 0.1)}
    )
    with pytest.warns(UserWarning, match="marker"):
        return X, clf.fit(X, pd.Categorical.from_codes(codes, ["well", "mild", "grave"], True))


def as_summary(idata):
    """The draws (draw, quantity) under the names that `summary` gives them."""
    posterior = idata["posterior"].to_dataset().stack(each=("chain", "draw")).transpose("each", ...)

    def table(own):
        found = pd.DataFrame(own["theta"].values, columns=own["feature"].values)
        sds = pd.DataFrame(own["sd"].values, columns=[f"sd({t})" for t in own["term"].values])
        return pd.concat([found, pd.Series(own["b"].values, name="intercept"), sds], axis=1)

    if "event" not in posterior.dims:
        return table(posterior)
    return pd.concat({e: table(posterior.sel(event=e)) for e in posterior["event"].values}, axis=1)


def assert_agrees(idata, summary):
    """To the tolerance of `validate`, and Monte Carlo error of about 0.03 sd."""
    draws = as_summary(idata)
    assert sorted(draws.columns) == sorted(summary.index)
    draws = draws[summary.index]
    assert_allclose((draws.mean() - summary["mean"]) / summary["sd"], 0, atol=0.25)
    assert_allclose(draws.std() / summary["sd"], 1, atol=0.2)
    assert "sample_stats" not in idata or not idata["sample_stats"]["diverging"].any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sd", [0, 0.7, 2])
def test_six_clinics_agree_with_the_summary(rng, method, sd):
    clf = medppl.BayesianSVC().fit(*clinics(rng, sd))
    idata = medppl.sample(clf, method)
    assert idata["posterior"]["sd"].dims == ("chain", "draw", "term")
    assert_agrees(idata, clf.summary())


def test_the_model_is_the_hierarchical_formula(rng):
    X, y = clinics(rng)
    clf = medppl.BayesianSVC(prior_sd=0.9, standardize=False, intercept_sd=2.0).fit(X, y)
    model, arguments = medppl.get_model(clf)
    z = rng.normal(size=7)
    theta = np.append(z[0], 0.3 * z[1:])
    f = np.column_stack([X["arm"], pd.get_dummies(X["clinic"])]) @ theta + 0.2
    expected = log_expit(np.where(y, f, -f)).sum() + stats.lognorm.logpdf(0.3, s=1, scale=0.5)
    expected += stats.norm.logpdf([*z, 0.2], 0, [0.9, 1, 1, 1, 1, 1, 1, 2]).sum()
    at = {"scale": np.array([0.3]), "unscaled_theta": z, "b": 0.2}
    density, trace = log_density(model, (), arguments, at)
    assert density == pytest.approx(expected, rel=1e-5)
    assert_allclose(trace["theta"]["value"], theta, rtol=1e-6)


def test_a_wrong_preconditioner_leaves_the_target_alone(rng):
    """Without any effect of the labels the posterior is the prior, whatever EP's Gaussian says."""
    state = medppl.BayesianSVC().fit(*clinics(rng, sd=0)).state_
    (problem,) = Problem.each(state)
    problem = problem._replace(weights=0 * problem.weights)
    is_pooled = problem.hierarchy.scale_of >= 0
    mean = np.where(is_pooled, 0, problem.prior_sd)[None]
    guess = FullCovariance(mean, np.diag(problem.prior_sd * np.where(is_pooled, 0.999, 0.7)))
    sites = nuts_draws(problem, guess, Run(2000, 200, 4), rng).sites
    assert_mean(sites["weights"], 0)
    assert_mean(sites["weights"][..., ~is_pooled] ** 2, problem.prior_sd[~is_pooled] ** 2)
    log_scale = np.log(sites["scales"])
    assert_mean(log_scale, np.log(0.5))
    assert_mean((log_scale - np.log(0.5)) ** 2, 1)
    assert_mean((sites["weights"][:, :, 0, 1:-1] / sites["scales"]) ** 2, 1)


def test_the_transports_jacobian_is_its_determinant(rng):
    """For three classes, an eliminated block with slopes, and a curve."""
    X, _ = patients(rng)
    clf = medppl.BayesianSVC(smooth=["time"], interactions=[("patient", "time")])
    state = clf.fit(X[:320], np.arange(320) % 3).state_
    assert state.features.groups is not None
    transport = Transport.of(Problem.each(state)[0], state.posterior)

    def flat(z):
        weights, scales, log_jacobian = transport(z)
        return jax.numpy.append(weights, scales), log_jacobian

    with jax.enable_x64(True):
        jacobian = jax.jit(jax.jacfwd(flat, has_aux=True))
        found = [jax.device_get(jacobian(z)) for z in rng.normal(size=(3, transport.size))]
    gaps = [np.linalg.slogdet(matrix).logabsdet - claimed for matrix, claimed in found]
    assert np.ptp(gaps) < 1e-8


@pytest.mark.parametrize("method", METHODS)
def test_the_declared_event_is_the_summarys_and_is_named(rng, method):
    X, y = clinics(rng)
    y = pd.Categorical(np.where(y, "case", "control"), ["control", "case"], ordered=True)
    clf = medppl.BayesianSVC().fit(X.assign(arm=np.where(X["arm"], "drug", "care")), y)
    rows = pd.DataFrame({"arm": ["care", "drug"], "clinic": ["a", "b"]})
    idata = medppl.sample(clf, method, X=rows)
    assert_agrees(idata, clf.summary())
    posterior = idata["posterior"]
    assert posterior["theta"].sel(feature="arm[drug]").mean() > 0
    assert posterior.attrs["event"] == "case"
    assert posterior.attrs["reference_class"] == "control"
    assert posterior.attrs["reference_levels"] == ["arm[care]"]
    assert list(posterior["class"].values) == ["case", "control"]
    probabilities = posterior["probability"].mean(("chain", "draw"))
    assert_allclose(probabilities, clf.predict_proba(rows), atol=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_rows_of_a_new_level_share_its_draw_at_the_draws_own_scale(rng, method):
    clf = medppl.BayesianSVC().fit(*clinics(rng))
    rows = pd.DataFrame({"arm": [0, 1, 0], "clinic": ["new", "new", "other"]})
    posterior = medppl.sample(clf, method, X=rows)["posterior"]
    score = posterior["score"].values
    assert_allclose(score[..., 1] - score[..., 0], posterior["theta"].sel(feature="arm"))
    own = (score[..., [0, 2]] - posterior["b"].values[..., None]) / posterior["sd"].values
    assert stats.kstest(own.ravel(), "norm").pvalue > 0.001
    assert_mean(own[..., 0] * own[..., 1], 0)


def test_the_prior_draws_its_scale_too(rng):
    prior = medppl.sample(medppl.BayesianSVC().fit(*clinics(rng)), "exact", prior=True)["prior"]
    sd = prior["sd"].values[..., 0]
    assert stats.kstest(sd.ravel(), stats.lognorm(s=1, scale=0.5).cdf).pvalue > 0.001
    assert_mean((prior["theta"].sel(feature="clinic[a]") / sd) ** 2, 1)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_sampling_weights_reach_the_draws_but_not_the_validation(rng, is_grouped):
    if is_grouped:
        X, y = patients(rng)
    else:
        X, y = clinics(rng)
        X = pd.DataFrame({"first": np.arange(480) % 10 == 0, "clinic": X["clinic"]})
    clf = medppl.BayesianSVC(interactions=[("patient", "time")] if is_grouped else None)
    # The model takes a light row for part of one, so the sandwich narrows what such rows determine.
    clf.fit(X, y, sample_weight=np.where(X["first"], 0.15, 1.0))
    summary = clf.summary()
    for method in METHODS:
        assert_agrees(medppl.sample(clf, method), summary)
    report = medppl.validate(clf)
    assert report.passed, report
    assert "without the sandwich" in report.covered
    assert as_summary(report.idata)["first"].std() > 1.4 * summary.loc["first", "sd"]


def test_a_stream_that_brings_new_patients_with_slopes(rng):
    X, y = patients(rng)
    clf = medppl.BayesianSVC(interactions=[("patient", "time")])
    for rows in (slice(0, 550), slice(550, 600)):
        clf.partial_fit(X[rows], y[rows])
    assert clf.state_.features.groups.shape == (60, 2)
    report = medppl.validate(clf)
    assert report.passed, report
    assert "NUTS samples sd(patient), sd(patient:time)" in report.covered
    assert_agrees(report.idata, clf.summary())
    assert medppl.get_model(clf)[1]["X"].shape == (600, 122)


@pytest.mark.parametrize("method", METHODS)
def test_every_term_and_class_agrees_with_the_summary(every_term, method):
    X, clf = every_term
    idata = medppl.sample(clf, method, X=X[50:53], log_likelihood=True)
    posterior = idata["posterior"]
    assert list(posterior["event"].values) == ["mild", "grave"]
    assert posterior.attrs["reference_class"] == "well"
    assert_agrees(idata, clf.summary())
    assert_allclose(posterior["theta"].sel(feature="sex[M]").mean(("chain", "draw")), 0.5, atol=0.1)
    probabilities = posterior["probability"].mean(("chain", "draw"))
    assert_allclose(probabilities, clf.predict_proba(X[50:53]), atol=0.015)
    assert az.summary(idata, var_names=["theta", "sd"])["r_hat"].astype(float).max() < 1.02
    assert np.isfinite(az.psense(idata, var_names=["sd"])["sd"]).all()


def test_every_term_validates_and_its_model_has_the_priors_means(every_term):
    _, clf = every_term
    report = medppl.validate(clf)
    assert report.passed, report
    means = medppl.get_model(clf)[1]["theta_prior"].mean
    assert_allclose(means.sum(axis=1), [0.25, 0.25, 0])  # "well" is last; a flag spans 2 units


def test_a_posterior_that_ignores_the_scales_uncertainty_fails(rng, monkeypatch):
    def at_the_mode(evidence, hyperpriors, mode):
        _, densities = scales.averaged(evidence, hyperpriors, mode)
        return [scales.Node.alone(mode.posterior, np.exp(mode.log_scales))], densities

    monkeypatch.setattr(review, "averaged", at_the_mode)
    report = medppl.validate(medppl.BayesianSVC().fit(*clinics(rng)), draws=4000)
    assert "gap in sd" in failures(report)


def test_a_wrong_scale_fails(rng, monkeypatch):
    def too_large(evidence, hyperpriors, mode):
        nodes, densities = scales.averaged(evidence, hyperpriors, mode)
        return nodes, {1: densities[1]._replace(log_scales=densities[1].log_scales + 0.2)}

    monkeypatch.setattr(review, "averaged", too_large)
    report = medppl.validate(medppl.BayesianSVC().fit(*clinics(rng)))
    assert not report.table.loc["gap in mean", "passed"]
    assert report.table.loc["gap in mean", "where"] == "sd(clinic)"


@pytest.mark.parametrize("count", [25, 400])
def test_the_sd_of_groups_without_an_event_is_that_of_quadrature(rng, count):
    """On both sides of the size at which the levels are eliminated."""
    events = rng.binomial(6, expit(-2 + 3.5 * rng.normal(size=count)))
    X = pd.DataFrame({"patient": pd.Categorical(np.repeat(np.arange(count), 6))})
    clf = medppl.BayesianSVC().fit(X, (np.arange(6) < events[:, None]).ravel())
    found = clf.summary()

    sd = np.geomspace(0.5, 15, 200)[:, None]
    b = np.linspace(-8, 3, 100)
    z = np.linspace(-6, 6, 241)
    f = b[:, None] + sd[..., None] * z
    log_density = stats.norm.logpdf(np.log(sd / 0.5)) + stats.norm.logpdf(b, 0, 5)
    for k, patients in enumerate(np.bincount(events)):
        log_density += patients * np.log(np.exp(k * f + 6 * log_expit(-f)) @ stats.norm.pdf(z))
    masses = softmax(log_density)
    for name, values in ("sd(patient)", sd), ("intercept", b):
        mean = np.sum(masses * values)
        error = np.sqrt(np.sum(masses * (values - mean) ** 2))
        assert found.loc[name, "mean"] == pytest.approx(mean, abs=0.15 * error)
        assert found.loc[name, "sd"] == pytest.approx(error, rel=0.1)

    # A patient without an event: the others' posterior of (sd, b), times this one's own density.
    own = np.exp(6 * log_expit(-f)) * stats.norm.pdf(z)
    own = masses[..., None] * own / own.sum(axis=-1, keepdims=True)
    u = np.broadcast_to(sd[..., None] * z, own.shape)
    name = f"patient[{events.argmin()}]"
    theta = medppl.sample(clf, "exact", draws=2500)["posterior"]["theta"].sel(feature=name)
    for ends in found.loc[name, ["lower", "upper"]], np.quantile(theta, [0.025, 0.975]):
        below = [own[u < end].sum() for end in ends]
        assert_allclose(stats.norm.ppf(below), [-1.96, 1.96], atol=0.2)
