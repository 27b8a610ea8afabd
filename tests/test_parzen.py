import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from helpers import assert_mean, blobs
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats
from scipy.stats import norm

import medppl
from medppl.models import cluster_factor


def pairwise(s, r, h, ws, wr):
    def mean(a, wa, b, wb):
        gaps = a.reshape(len(a), 1, -1) - b.reshape(len(b), -1)
        return (
            wa @ jax.scipy.stats.norm.pdf(gaps, 0, 2**0.5 * h).prod(-1) @ wb / wa.sum() / wb.sum()
        )

    return mean(r, wr, r, wr) - 2 * mean(r, wr, s, ws) + mean(s, ws, s, ws)


def ours(s, r, h, ws, wr):
    return medppl.parzen_distance(s, r, h, weights=ws, reference_weights=wr)


gradients = [jax.jit(jax.value_and_grad(f, range(5))) for f in (ours, pairwise)]


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s + 0.3,
        lambda s: s * 30,
        lambda s: s * 1e5,
        lambda s: s + 64 * 0.2,  # one period of the grid away
        lambda s: np.append(s[3:], [1e12, -1e7, -1e7 + 0.1]),
        lambda s: 0 * s,
        lambda s: s[:5],
    ],
)
def test_value_and_gradients_match_the_pairwise_sum(rng, change):
    s, r = change(rng.normal(size=300)), rng.normal(size=500)
    arguments = s, r, 0.2, rng.random(len(s)), rng.random(500)
    with jax.enable_x64(True):
        (value, slopes), (exact, exact_slopes) = jax.device_get([g(*arguments) for g in gradients])
    assert value == pytest.approx(exact, rel=1e-6)
    for slope, exact_slope in zip(slopes, exact_slopes, strict=True):
        assert_allclose(slope, exact_slope, atol=1e-6 * np.abs(exact_slope).max() + 1e-11)


def test_it_is_the_integral_of_the_squared_difference(rng):
    s, r, x = rng.normal(1, 2, 200), rng.normal(size=300), np.linspace(-12, 14, 4001)
    f, g = (stats.norm.pdf(x[:, None], each, 0.3).mean(axis=1) for each in (s, r))
    assert medppl.parzen_distance(s, r, 0.3) == pytest.approx(np.trapezoid((f - g) ** 2, x), 1e-4)


def test_several_dimensions(rng):
    s, r, h = rng.normal(size=(900, 3)), rng.normal(0.4, 1, (400, 3)), np.array([0.3, 0.5, 0.4])
    with jax.enable_x64(True):
        found, exact = jax.device_get([g(s, r, h, np.ones(900), np.ones(400)) for g in gradients])
    assert found[0] == pytest.approx(exact[0])
    assert_allclose(found[1][0], exact[1][0], atol=1e-14)


def test_traced_nan_passes_through_and_plain_nan_is_refused(rng):
    s, r = np.append(rng.normal(size=200), [np.nan, np.inf]), rng.normal(size=200)
    assert np.isnan(jax.jit(medppl.parzen_distance)(s, r, 0.2))
    for arguments, message in [
        ((s, r, 0.2), "row 200"),
        ((r, r, 0.0), "positive"),
        (([], r, 1), "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            medppl.parzen_distance(*arguments)


def test_the_default_factor_is_free_of_units_and_weighted_as_stated(rng):
    s, r = rng.normal(0.5, 1, 150), rng.normal(size=250)
    h = r.std() * (250 * 3 / 4) ** -0.2
    own = stats.norm.pdf(r[:, None], r, 2**0.5 * h).mean()
    expected = -150 * 250 / (2 * 400 * own) * pairwise(s, r, h, np.ones(150), np.ones(250))
    for unit in (1, 1000):
        found = log_density(medppl.parzen_factor, ("match", s * unit, r * unit), {}, {})[0]
        assert float(found) == pytest.approx(float(expected), rel=1e-3)


def test_a_plate_may_not_multiply_the_factor(rng):
    def model():
        with numpyro.plate("rows", 30):
            medppl.parzen_factor("match", rng.normal(size=30), rng.normal(size=30))

    with pytest.raises(ValueError, match="plate"):
        log_density(model, (), {}, {})


def test_unlabelled_rows_help_where_they_cluster_and_only_there(rng, Classifier):
    def errors(separation):
        X, y = blobs(rng, 320, 50, separation)
        clf = Classifier().fit(X[:20], y[:20])
        model, arguments = medppl.get_model(clf, X_new=X[20:])
        draws = medppl.sample_model(model, arguments, draws=500, warmup=200, chains=2)["posterior"]
        theta, b = (draws[name].mean(("chain", "draw")).to_numpy() for name in ("theta", "b"))
        scores = clf.latent_mean_and_variance(X[20:])[0], arguments["X_new"] @ theta + b
        return [np.mean(np.sign(each) != y[20:]) for each in scores]

    before, after = errors(2.0)
    assert after < before - 0.01
    before, after = errors(0.8)
    assert after < before + 0.03


def test_the_cluster_factor_is_constant_without_weight_and_needs_two_classes(rng):
    X, y = blobs(rng, 60, 3)
    clf = medppl.BayesianSVC().fit(X[:20], y[:20])
    point = {"theta": rng.normal(size=3), "b": 0.3}
    (plain, given), (model, arguments) = medppl.get_model(clf), medppl.get_model(clf, X[20:])
    found = log_density(model, (), arguments | {"weight": 0.0}, point)[0]
    assert found - log_density(plain, (), given, point)[0] == pytest.approx(np.log(2), abs=1e-4)
    with pytest.raises(ValueError, match="two classes"):
        medppl.get_model(medppl.BayesianSVC().fit(X, np.arange(60) % 3), X)
    with pytest.raises(ValueError, match="rows that differ"):
        medppl.get_model(clf, X[:1])


def test_the_cluster_factor_follows_its_formula_in_any_model(rng):
    y = np.array([1, -1, 1])
    labelled = np.array([1.0, -1.5, 0.4])
    heap = norm.ppf((np.arange(32) + 0.5) / 32)
    clusters = np.append(0.6 * heap - 1.3, 0.6 * heap + 1.3)

    def kernel(a, b):
        return norm.pdf(a[:, None], b, 0.3 * 2**0.5).mean()

    def J(a):
        return kernel(a, a) - 2 * kernel(a, clusters) + kernel(clusters, clusters)

    chances = []
    for margins in (rng.normal(size=400), rng.normal(rng.choice([-1.3, 1.3], 400), 0.6)):
        fit = (J(heap) - J(margins)) / kernel(clusters, clusters)
        fit += np.mean(0.3 - np.logaddexp(0, -3.5 * y * labelled))
        found = log_density(cluster_factor, ("match", margins, labelled, y), {"weight": 5}, {})[0]
        assert found == pytest.approx(np.logaddexp(0, 5 * fit), abs=1e-3)
        chances.append(handlers.seed(cluster_factor, 0)("match", margins))
    assert chances[0] < 0.7 < 0.95 < chances[1]


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ((np.ones((3, 2)),), {}, "shape"),
        ((np.ones(3), np.ones(2)), {}, "together"),
        ((np.ones(3), np.ones(2), np.array([0, 1])), {}, "Labels"),
        ((np.array([np.nan, 1]),), {}, "NaN"),
        ((np.ones(3),), {"weight": -1}, "weight"),
    ],
)
def test_the_cluster_factor_refuses_bad_input(arguments, settings, message):
    with pytest.raises(ValueError, match=message):
        cluster_factor("match", *arguments, **settings)


def test_the_semi_supervised_model_against_quadrature(rng):
    weight = 150.0
    posterior = medppl.update(
        medppl.prior(1, precision=9.0, intercept_sd=0.4), *blobs(rng, 8, 1, 2)
    )
    X_new, reference = (
        blobs(rng, 40, 1, 2)[0] + 0.5,
        posterior.decision_function(blobs(rng, 40, 1, 2)[0]),
    )
    model, arguments = medppl.get_model(posterior, X_new, reference)
    arguments |= {"weight": weight, "bandwidth": 1.0}
    draws = medppl.sample_model(model, arguments, warmup=200, draws=500)["posterior"]

    z = np.stack(np.meshgrid(*[np.linspace(-4.5, 4.5, 91)] * 2), axis=-1).reshape(-1, 2)
    grid = [posterior.mean[0], posterior.intercept] + z * [1 / 3, 0.4]
    ones = jnp.ones(40)
    J = jax.vmap(lambda w: pairwise(w[0] * X_new[:, 0] + w[1], reference, 1.0, ones, ones))(grid)
    mass = np.exp(-np.sum(z**2, axis=1) / 2 - weight * np.asarray(J, dtype=float))
    found = np.stack([draws["theta"][..., 0], draws["b"]], axis=-1)
    assert_mean(found, np.average(grid, 0, mass))
    assert_mean(found**2, np.average(grid**2, 0, mass))
    moved = abs(np.average(grid[:, 1], weights=mass) - posterior.intercept)
    assert moved > 0.1
