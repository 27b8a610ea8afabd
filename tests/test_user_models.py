import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import assert_mean, second_update
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer.util import log_density
from scipy import stats

import medppl
from medppl.models import hinge_factor, margin_factor, smoothness_factor

SHORT = {"draws": 400, "warmup": 200}


def regression(x, y, sd=1.0):
    slope = numpyro.sample("slope", dist.Normal(0, sd))
    numpyro.deterministic("twice", 2 * slope)
    numpyro.factor("nothing", 0.0)
    numpyro.sample("y", dist.Normal(slope * x), obs=y)


def slope_mean(x, y, sd=1.0):
    return x @ y / (x @ x + sd**-2)


def test_observed_sites_are_kept_for_loo_and_factors_are_not(rng):
    x, y = rng.normal(size=(2, 30))
    idata = medppl.sample_model(regression, {"x": x, "y": y}, **SHORT)
    slope = idata["posterior"]["slope"].values
    assert_mean(slope, slope_mean(x, y))
    assert_array_equal(idata["posterior"]["twice"], 2 * slope)
    assert_array_equal(idata["observed_data"]["y"], y)
    assert list(idata["log_likelihood"].data_vars) == ["y"]
    assert_allclose(idata["log_likelihood"]["y"], stats.norm.logpdf(y, slope[..., None] * x))
    assert az.loo(idata, pointwise=True).pareto_k.max() < 0.7


def shifted_by_a_jitted_helper(offset):
    return jax.jit(lambda mu: mu + offset)


def shifted_by_a_callback(offset):
    like = jax.ShapeDtypeStruct(offset.shape, float)
    return lambda mu: mu + jax.pure_callback(lambda: offset, like)


@pytest.mark.parametrize("helper", [shifted_by_a_jitted_helper, shifted_by_a_callback])
def test_data_that_a_helper_closes_over_are_never_stale(helper):
    def model(mean):
        mu = numpyro.sample("mu", dist.Normal(0, 100))
        numpyro.sample("y", dist.Normal(mean(mu)), obs=np.zeros(200))

    for shift in (1.0, 5.0):
        mean = helper(shift + np.linspace(-1, 1, 200))
        idata = medppl.sample_model(model, {"mean": mean}, draws=40, warmup=60, chains=1)
        assert idata["posterior"]["mu"].mean() == pytest.approx(-shift, abs=0.2)


def test_plates_name_dimensions_and_masked_rows_are_no_observations(rng):
    y = rng.normal(size=12)
    seen = np.arange(12) % 3 > 0
    cells = np.arange(6).reshape(2, 3) != 4

    def model():
        with numpyro.plate("clinic", 3):
            effect = numpyro.sample("effect", dist.Normal().expand([2]).to_event(1))
            numpyro.deterministic("twice", 2 * effect)
            with numpyro.plate("visit", 2), numpyro.handlers.mask(mask=cells):
                numpyro.sample("grid", dist.Normal(effect.T), obs=np.ones((2, 3)))
        with numpyro.plate("patient", 12), numpyro.handlers.mask(mask=seen):
            numpyro.sample("y", dist.Normal(effect[0, 0]), obs=y)

    idata = medppl.sample_model(model, {}, **SHORT)
    assert idata["posterior"]["effect"].dims[2:] == ("clinic", "effect_dim_1")
    assert idata["posterior"]["twice"].dims[2:] == ("clinic", "twice_dim_1")
    assert idata["observed_data"]["grid"].dims == ("visit", "clinic")
    pointwise = idata["log_likelihood"]
    assert_array_equal(pointwise["y"]["patient"], np.flatnonzero(seen))
    assert_array_equal(pointwise["grid"]["grid_observed"], [0, 1, 2, 3, 5])
    mean = idata["posterior"]["effect"].values[..., 0, :1]
    assert_allclose(pointwise["y"], stats.norm.logpdf(y[seen], mean))
    assert az.loo(idata, var_name="y").n_data_points == 8


def test_any_generator_and_no_seed(rng):
    arguments = dict(zip("xy", rng.normal(size=(2, 30)), strict=True))

    def slope(seed):
        idata = medppl.sample_model(regression, arguments, seed=seed, draws=5, warmup=5, chains=1)
        return idata["posterior"]["slope"].values

    usual = slope(1)
    assert not np.array_equal(slope(None), usual)
    with jax.default_prng_impl("rbg"), jax.legacy_prng_key("error"):
        assert_array_equal(slope(1), usual)


def test_arrays_that_a_model_closes_over_serve_in_float32_before_and_after(rng):
    x, y = rng.normal(size=(2, 30))

    def model():
        regression(x, y)

    for _ in range(2):
        idata = medppl.sample_model(model, {}, **SHORT)
        assert_array_equal(idata["observed_data"]["y"], y)
        own = jax.jit(lambda slope: slope * x + y)
        assert own(jnp.ones(30)).dtype == np.float32


def test_a_mistake_in_a_model_leaves_its_arrays_usable(rng):
    x = rng.normal(size=30)
    with pytest.raises((TypeError, ValueError), match="shapes"):
        medppl.sample_model(lambda: regression(x, np.ones(7)), {})
    assert (jnp.ones(30) * x).dtype == np.float32


def test_the_med_model_runs_under_numpyros_own_options(rng):
    *_, posterior = second_update(rng, n=10, margin="gaussian")
    options = {"dense_mass": [("theta", "b")], "init_strategy": numpyro.infer.init_to_feasible}
    idata = medppl.sample_model(*medppl.get_model(posterior), **SHORT, **options)
    assert_mean(idata["posterior"]["theta"], posterior.mean)
    assert_mean(idata["posterior"]["gamma"], posterior.gamma_mean)


def test_a_model_with_no_density_is_refused():
    with pytest.raises(ValueError, match="NaN in the data"):
        medppl.sample_model(regression, {"x": np.full(30, np.nan), "y": np.ones(30)})


SCORES, SIGNS = np.linspace(-2, 2, 6), np.tile([1.0, -1.0], 3)


def density(factor, *arguments, **plate):
    def model():
        with numpyro.plate("rows", **plate) if plate else numpyro.handlers.scale():
            factor("factor", *arguments)

    return log_density(model, (), {}, {})[0]


@pytest.mark.parametrize("plate", [{}, {"size": 6}])
def test_factors_count_each_row_once(plate):
    hinge = -2 * np.maximum(0, 1 - SIGNS * SCORES).sum()
    assert density(hinge_factor, SCORES, SIGNS, 2.0, **plate) == pytest.approx(hinge)
    assert density(margin_factor, SCORES, SIGNS, 0.5, **plate) == pytest.approx(SIGNS @ SCORES / 2)


@pytest.mark.parametrize(
    ("arguments", "plate", "message"),
    [
        ((hinge_factor, SCORES[:, None], SIGNS, 1.0), {}, "scores must"),
        ((hinge_factor, SCORES, SIGNS[:, None], 1.0), {}, "scores must"),
        ((hinge_factor, SCORES, SIGNS > 0, 1.0), {}, "got 0"),
        ((hinge_factor, SCORES, SIGNS, 1.0), {"size": 3, "dim": -2}, "many times"),
        ((hinge_factor, SCORES[:, None], SIGNS[:, None], 1.0), {"size": 6}, "many times"),
        ((margin_factor, SCORES, SIGNS, np.ones((6, 1))), {}, "alpha must"),
        ((margin_factor, SCORES, SIGNS * np.nan, 1.0), {}, "got nan"),
        ((smoothness_factor, SCORES, np.eye(6), 1.0), {"size": 6}, "many times"),
        ((smoothness_factor, np.eye(6), np.eye(6), 1.0), {}, "theta must"),
        ((smoothness_factor, SCORES, np.eye(6), np.ones(6)), {}, "beta must"),
    ],
)
def test_factors_refuse_to_broadcast_and_other_labels(arguments, plate, message):
    with pytest.raises(ValueError, match=message):
        density(*arguments, **plate)


def test_a_wrong_label_under_jit_gives_nan():
    assert np.isnan(jax.jit(lambda y: density(hinge_factor, SCORES, y, 1.0))(SIGNS.clip(0)))
