from dataclasses import replace

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from helpers import assert_mean, blobs, second_update
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO, autoguide
from numpyro.infer.util import log_density
from sklearn.datasets import load_iris

import medppl
from medppl.algebra.gaussian import Gaussian
from medppl.inference import nuts
from medppl.inference.containers import import_arviz

az = import_arviz()


@pytest.mark.parametrize("method", ["nuts", "exact"])
@pytest.mark.parametrize(("n", "p", "sd"), [(40, 5, np.inf), (1000, 5, 0.7), (12, 70, 2.0)])
def test_draws_have_the_closed_forms_moments(rng, method, n, p, sd):
    *_, posterior = second_update(rng, n, p, sd)
    draws = medppl.sample(posterior, method)["posterior"]
    assert_mean(draws["theta"], posterior.mean)
    assert_mean((draws["theta"] - posterior.mean) ** 2, posterior.covariance.diagonal())
    assert_mean(draws["b"], posterior.intercept)
    assert_mean(draws["gamma"], 1 - 1 / (10 - posterior.alpha), limit=5.5)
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


def test_the_model_works_with_stock_nuts_and_svi(rng):
    *_, posterior = second_update(rng)
    model, arguments = medppl.get_model(posterior)
    draws = medppl.sample_model(model, arguments, draws=500, warmup=300)["posterior"]
    assert_mean(draws["theta"], posterior.mean)
    guide = autoguide.AutoDelta(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    fit = svi.run(jax.random.key(0), 1500, progress_bar=False, **arguments)
    assert_allclose(guide.median(fit.params)["theta"], posterior.mean, atol=0.01)


def test_arviz_reads_the_draws(rng, tmp_path):
    _, X, _, _, posterior = second_update(rng)
    idata = medppl.sample(posterior, draws=100, X=X[:3], prior=True)
    assert idata["posterior"]["theta"].dims == ("chain", "draw", "feature")
    assert set(idata["prior"].data_vars) == {"theta", "gamma", "lambda", "score"}
    assert len(az.summary(idata, var_names=["theta", "score"])) == 8
    az.plot_trace(idata, var_names=["b"])
    az.plot_forest(idata, var_names=["theta"])
    az.plot_energy(idata)
    idata.to_netcdf(str(tmp_path / "draws.nc"))
    again = az.from_netcdf(str(tmp_path / "draws.nc"))
    assert_array_equal(again["posterior"]["theta"], idata["posterior"]["theta"])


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


def test_batches_of_varying_size_share_a_compiled_sampler(rng):
    medppl.sample(second_update(rng)[-1], draws=5)
    before = nuts._start._cache_size()
    for n in range(20, 120, 9):
        medppl.sample(second_update(rng, n)[-1], draws=n)
    assert nuts._start._cache_size() == before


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
    assert_mean(scores, clf.decision_function(frame[:4]))
    assert_allclose(frame @ clf.coef_[0] + clf.intercept_, clf.decision_function(frame))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "gibbs"}, "method"),
        ({"draws": 0}, "draws"),
        ({"draws": 10**9}, "Lower draws"),
        ({"var_names": ["sigma"]}, "var_names"),
        ({"X": np.ones((2, 9))}, "shape"),
    ],
)
def test_bad_settings_are_refused(rng, settings, message):
    with pytest.raises(ValueError, match=message):
        medppl.sample(second_update(rng)[-1], **settings)
