from dataclasses import replace

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import pandas as pd
import pytest
from helpers import assert_mean, blobs, second_update
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO, autoguide
from numpyro.infer.util import log_density
from scipy import sparse, stats
from scipy.special import expit, log_softmax
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import medppl
from medppl.algebra.gaussian import Gaussian
from medppl.inference import nuts
from medppl.stream import review


@pytest.mark.parametrize("method", ["nuts", "exact"])
@pytest.mark.parametrize(
    ("n", "p", "sd", "margin"),
    [(40, 5, np.inf, "laplace"), (1000, 5, 0.7, "exponential"), (12, 70, 2.0, "gaussian")],
)
def test_draws_have_the_closed_forms_moments(rng, method, n, p, sd, margin):
    *_, posterior = second_update(rng, n, p, sd, margin=margin)
    draws = medppl.sample(posterior, method)["posterior"]
    assert_mean(draws["theta"], posterior.mean)
    assert_mean((draws["theta"] - posterior.mean) ** 2, posterior.covariance.diagonal())
    assert_mean(draws["b"], posterior.intercept)
    assert_mean(draws["gamma"], posterior.margin_prior.mean(posterior.alpha), limit=5.5)
    assert_mean(draws["lambda"], 1 / (posterior.nu - 0.5))


def test_the_model_is_the_closed_form_up_to_a_constant_and_never_reads_it(rng):
    *_, posterior = second_update(rng, intercept_sd=2.0, nu=3.0)
    model, arguments = medppl.get_model(
        replace(posterior, gaussian=Gaussian(np.ones(5), np.eye(5)))
    )
    gaps = []
    with jax.enable_x64(True):
        for seed in range(4):
            trace = handlers.trace(handlers.seed(model, seed)).get_trace(**arguments)
            at = {name: trace[name]["value"] for name in ("theta", "b", "gamma", "lambda")}
            d = at["theta"] - posterior.mean
            closed = -d @ posterior.precision @ d / 2 - (at["b"] - posterior.intercept) ** 2 / 8
            closed -= (10 - posterior.alpha) @ (1 - at["gamma"]) + 2.5 * at["lambda"]
            gaps.append(float(log_density(model, (), arguments, at)[0] - closed))
    assert np.ptp(gaps) < 1e-7


def test_the_model_works_with_svi(rng):
    *_, posterior = second_update(rng)
    model, arguments = medppl.get_model(posterior)
    guide = autoguide.AutoDelta(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    fit = svi.run(jax.random.key(0), 1500, progress_bar=False, **arguments)
    assert_allclose(guide.median(fit.params)["theta"], posterior.mean, atol=0.01)


def test_arviz_reads_the_draws(rng):
    _, X, _, _, posterior = second_update(rng, n=80)
    idata = medppl.sample(posterior, draws=100, X=X[:3], prior=True)
    assert idata["posterior"]["theta"].dims == ("chain", "draw", "feature")
    assert set(idata["prior"].data_vars) == {"theta", "gamma", "lambda", "score"}
    assert len(az.summary(idata, var_names=["theta", "score"])) == 8
    assert {"lp", "tree_depth"} <= set(idata["sample_stats"].data_vars)
    az.plot_trace(idata, var_names=["theta", "b"])
    az.plot_forest(idata, var_names=["theta"])
    az.plot_energy(idata)
    plt.close("all")


def test_seeds_repeat_and_jax_is_left_as_it_was(rng):
    *_, posterior = second_update(rng)
    a, b, c = (medppl.sample(posterior, draws=20, var_names="b", seed=s) for s in (1, 1, 2))
    assert list(a["posterior"].data_vars) == ["b"]
    assert a["posterior"]["b"].dtype == np.float64
    assert_array_equal(a["posterior"]["b"], b["posterior"]["b"])
    assert not np.array_equal(a["posterior"]["b"], c["posterior"]["b"])
    assert not jax.config.jax_enable_x64


def test_chains_side_by_side_as_on_an_accelerator(rng, monkeypatch):
    *_, posterior = second_update(rng)
    monkeypatch.setattr(nuts.jax, "default_backend", lambda: "gpu")
    assert_mean(medppl.sample(posterior)["posterior"]["theta"], posterior.mean)


def test_batches_of_varying_size_share_a_compiled_sampler(rng, caplog):
    medppl.sample(second_update(rng)[-1], draws=5)
    with jax.log_compiles():
        for n in range(20, 96, 25):
            medppl.sample(second_update(rng, n)[-1], draws=5)
    assert not [record for record in caplog.records if "advance" in record.getMessage()]


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_classifiers_score_draws_match_its_latent_moments(rng, Classifier, kernel):
    X, y = load_iris(return_X_y=True, as_frame=True)
    clf = Classifier(kernel).fit(X, y.map(dict(enumerate("abc"))))
    rows = X.iloc[::30] * 1.1
    draws = medppl.sample(clf, "exact", X=rows)["posterior"]
    mean, variance = clf.latent_mean_and_variance(rows)
    assert_mean(draws["score"], mean)
    assert_mean((draws["score"] - mean) ** 2, variance)
    assert list(draws["class"]) == ["a", "b", "c"]
    assert_allclose(draws["probability"].sum("class"), 1)


def test_a_linear_model_reports_in_the_users_units(rng, Classifier):
    X, y = blobs(rng, 100, 2)
    frame = pd.DataFrame(X * [1000, 0.01] + [5000, -3], columns=["grams", "km"])
    clf = Classifier().fit(frame, y)
    draws = medppl.sample(clf)["posterior"]
    assert list(draws["feature"]) == ["grams", "km"]
    scores = draws["theta"].values @ frame.values[:4].T + draws["b"].values[..., None]
    assert_mean(scores, clf.latent_mean_and_variance(frame[:4])[0])


def trial(rng, n=120, classes=("no", "yes")):
    """A raw frame with an index, a factor and an unlabelled row, and its labels."""
    centre = rng.choice(list("abcd"), n)
    dose = rng.normal(50, 10, n)
    frame = pd.DataFrame({"dose": dose, "centre": centre}, index=[f"p{i}" for i in range(n)])
    scores = np.outer((dose - 50) / 10 + (centre == "a"), np.arange(len(classes)))
    y = np.array(classes, dtype=object)[np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)]
    y[0] = None
    return frame, y


@pytest.mark.parametrize("classes", [("no", "yes"), ("high", "low", "middle")])
def test_nuts_agrees_with_the_summary_and_the_probabilities(rng, classes):
    frame, y = trial(rng, classes=classes)
    clf = medppl.BayesianSVC().fit(frame, y, sample_weight=rng.integers(1, 4, len(y)))
    draws = medppl.sample(clf, X=frame[5:9], draws=2000)["posterior"]
    summary = clf.summary()
    assert list(draws["feature"].values) == ["dose", *(f"centre[{c}]" for c in "bcd")]
    assert list(draws["row"].values) == list(frame.index[5:9])
    effects = np.concatenate([draws["theta"], draws["b"].values[..., None]], -1).reshape(8000, -1)
    assert_allclose((effects.mean(axis=0) - summary["mean"]) / summary["sd"], 0, atol=0.1)
    assert_allclose(effects.std(axis=0), summary["sd"], rtol=0.06)
    sampled = draws["probability"].mean(("chain", "draw"))
    assert_allclose(sampled, clf.predict_proba(frame[5:9]), atol=0.006)


def test_arviz_compares_and_checks_models_with_a_likelihood(rng):
    frame, y = trial(rng)
    models = {name: medppl.BayesianSVC().fit(frame[[name]], y) for name in frame}
    extras = {"log_likelihood": True, "posterior_predictive": True}
    sampled = {name: medppl.sample(clf, **extras) for name, clf in models.items()}
    ours = medppl.compare(models)
    assert list(az.compare(sampled).index) == list(ours.index)
    for name, idata in sampled.items():
        loo = az.loo(idata, pointwise=True)
        assert float(loo.elpd_i.sum()) == pytest.approx(ours.loc[name, "elpd_loo"], abs=0.5)

    idata = sampled["dose"]
    assert list(idata["observed_data"]["labelled"].values) == list(frame.index[1:])
    assert_array_equal(idata["observed_data"]["y"], y[1:] == "yes")
    assert idata["posterior_predictive"].attrs["classes"] == ["no", "yes"]
    chances = models["dose"].predict_proba(frame[["dose"]])[1:, 1]
    assert_mean(idata["posterior_predictive"]["y"], chances, limit=5.5)
    az.plot_ppc_pava(idata)
    sensitivity = az.psense(idata, group="prior")
    plt.close("all")
    assert 0 < float(sensitivity["theta"].max()) < 0.2


@pytest.mark.parametrize(
    ("classes", "margin"), [("ab", "logistic"), ("abc", "logistic"), ("ab", "exponential")]
)
def test_a_classifiers_model_is_its_formula_with_labels_observed(rng, classes, margin):
    X = rng.normal(size=(30, 2))
    codes = np.arange(30) % len(classes)
    w = rng.integers(1, 4, 30)
    settings = {"prior_sd": 0.7, "intercept_sd": 2.0, "standardize": False, "beta": 0, "C": 1.5}
    clf = medppl.BayesianSVC(margin=margin, **settings).fit(X, codes, sample_weight=w)
    model, arguments = medppl.get_model(clf)
    shape = (3,) * (len(classes) - 2)
    at = {"theta": rng.normal(size=(*shape, 2)), "b": rng.normal(size=shape)}
    f = X @ at["theta"].T + at["b"]
    y = 2 * codes - 1
    if shape:
        each = log_softmax(1.5 * f, axis=1)[np.arange(30), codes]
    else:
        each = np.log(expit(1.5 * y * f)) if margin == "logistic" else -1.5 * (1 - y * f).clip(0)
    prior = stats.norm.logpdf(at["theta"], 0, 0.7).sum() + stats.norm.logpdf(at["b"], 0, 2).sum()
    density, trace = log_density(model, (), arguments, at)
    assert density == pytest.approx(prior + w @ each, rel=1e-5)
    assert_array_equal(trace["y"]["value"], codes if margin == "logistic" else y)


def test_rows_let_go_under_the_memory_budget_still_count(rng):
    X, y = blobs(rng, 3000, 2)
    clf = medppl.BayesianSVC(memory_mb=0.015).fit(X, y)
    assert len(medppl.get_model(clf)[1]["y"]) <= 128
    theta = medppl.sample(clf)["posterior"]["theta"].mean(("chain", "draw"))
    whole = medppl.BayesianSVC().fit(X, y).summary()[:2]
    assert_allclose((theta - whole["mean"]) / whole["sd"], 0, atol=0.3)


def test_wide_sparse_rows_stay_sparse(rng):
    X = sparse.random_array((60, 40), density=0.1, rng=rng, format="csr")
    clf = medppl.BayesianSVC(max_rank=10, prior_sd=1.0).fit(X, np.arange(60) % 2)
    assert clf.state_.features.is_sparse
    theta = medppl.sample(clf)["posterior"]["theta"]
    assert_allclose(theta.mean(("chain", "draw")), clf.coef_[0], atol=0.1)


def test_nuts_samples_a_model_too_large_for_true_sds(rng, monkeypatch):
    X = sparse.random_array((60, 40), density=0.1, rng=np.random.default_rng(0), format="csr")
    clf = medppl.BayesianSVC(max_rank=10, prior_sd=1.0).fit(X, np.arange(60) % 2)
    monkeypatch.setattr(review, "SPANNED_ROWS", 10)
    theta = medppl.sample(clf)["posterior"]["theta"]
    assert_allclose(theta.mean(("chain", "draw")), clf.coef_[0], atol=0.1)
    with pytest.raises(ValueError, match="true sds"):
        medppl.sample(clf, "exact")
    with pytest.raises(ValueError, match="true sds"):
        medppl.validate(clf)


def test_many_classes_are_log_odds_against_the_reference():
    X = pd.DataFrame({"trt": np.repeat([0, 1], 3)})
    clf = medppl.BayesianSVC()
    clf.fit(X, list("abcabc"), sample_weight=[1000, 1000, 1000, 2000, 500, 500])
    theta = medppl.sample(clf)["posterior"]["theta"]
    assert list(theta["event"].values) == ["b", "c"]
    assert_allclose(theta.mean(("chain", "draw")), -np.log(4), atol=0.02)
    assert_allclose(theta.std(("chain", "draw")), np.sqrt(2 / 1000 + 1 / 2000 + 1 / 500), rtol=0.06)


def test_probabilities_share_the_predictions_slope(rng):
    X, y = blobs(rng, 100, 3, separation=1.5)
    clf = medppl.BayesianSVC(prior_sd=0.1).fit(X, y)
    assert clf.state_.likelihood.slope > 1.2
    draws = medppl.sample(clf, "exact", X=X[:5])["posterior"]["probability"]
    assert_allclose(draws.mean(("chain", "draw")), clf.predict_proba(X[:5]), atol=0.01)


def test_a_pipeline_takes_its_own_rows(rng, Classifier):
    X, y = blobs(rng, 60, 2)
    pipeline = make_pipeline(FunctionTransformer(np.log), Classifier()).fit(np.exp(X), y)
    scores = medppl.sample(pipeline, "exact", X=np.exp(X[:3]))["posterior"]["score"]
    assert_mean(scores, pipeline[-1].latent_mean_and_variance(X[:3])[0])
    assert len(medppl.get_model(pipeline)[1]["y"]) == 60


def test_the_prior_is_the_one_that_was_asked_for(rng):
    frame, y = trial(rng)
    clf = medppl.BayesianSVC(priors={"dose": (0.05, 0.02)}).fit(frame, y)
    dose = medppl.sample(clf, "exact", prior=True)["prior"]["theta"].sel(feature="dose")
    assert_mean(dose, 0.05)
    assert_mean((dose - 0.05) ** 2, 0.02**2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "gibbs"}, "method"),
        ({"draws": 0}, "draws"),
        ({"draws": 10**9}, "Lower draws"),
        ({"var_names": ["sigma"]}, "var_names"),
        ({"X": np.ones((2, 9))}, "shape"),
        ({"log_likelihood": True}, 'margin="logistic"'),
    ],
)
def test_bad_settings_are_refused(rng, settings, message):
    with pytest.raises(ValueError, match=message):
        medppl.sample(second_update(rng)[-1], **settings)
