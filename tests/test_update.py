import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from helpers import MARGINS, blobs, second_update, solve_dual
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, optimize, stats
from sklearn.svm import SVC

import medppl


@pytest.mark.parametrize("intercept_sd", [np.inf, 0.7])
@pytest.mark.parametrize(("n", "p"), [(40, 5), (20, 60), (50, 20), (300, 4)])
@pytest.mark.parametrize("margin", MARGINS)
def test_matches_cvxpy_on_the_dual(rng, n, p, intercept_sd, margin):
    before, X, y, L, posterior = second_update(rng, n, p, intercept_sd, margin=margin)
    mean, precision, alpha, b = solve_dual(before, X, y, L, margin=margin)
    assert_allclose(posterior.mean, mean, atol=1e-4)
    assert_allclose(posterior.precision, precision, atol=1e-8)
    assert_allclose(posterior.alpha, alpha, rtol=1e-4, atol=2e-3)
    assert posterior.intercept == pytest.approx(b, abs=1e-4)


def test_the_posters_printed_dual_breaks_the_margins_from_the_second_batch(rng):
    def worst_slack(before, X, y, L):
        mean, _, alpha, b = solve_dual(before, X, y, L, as_printed=True)
        known = ~np.isnan(y)
        return np.min(y[known] * (X[known] @ mean + b) - 1 + 1 / (10 - alpha))

    before, X, y, L, _ = second_update(rng)
    assert worst_slack(medppl.prior(5), X, y, L) > -1e-3
    assert worst_slack(before, X, y, L) < -0.1


@pytest.mark.parametrize(
    ("margin", "slack_prior", "least"),
    [
        ("exponential", stats.expon(0, 1 / 4), 0),
        ("laplace", stats.laplace(0, 1 / 4), -40),
        ("gaussian", stats.norm(0, 1 / 4), -40),
    ],
)
def test_multipliers_maximise_minus_log_z_by_quadrature(margin, slack_prior, least):
    X, y, C, beta, nu = np.array([[1.0], [-0.4], [0.3]]), np.array([1, -1, np.nan]), 4.0, 0.3, 2.0
    start = medppl.prior(1, mean=[-0.2], precision=2.0, intercept=0.1, intercept_sd=0.8)
    posterior = medppl.update(start, X, y, C=C, margin=margin, beta=beta, nu=nu)
    M = (X.T @ medppl.knn_laplacian(X) @ X).item()
    t, e = np.linspace(-15, 15, 3001), np.linspace(0, 40, 20001)
    slack = np.linspace(least, 40, 40001)  # 1 − γ

    def factors(alpha):
        yield t, stats.norm.pdf(t, -0.2, 0.5**0.5), (alpha * y[:2]) @ X[:2] * t - beta * M * t**2
        yield t, stats.norm.pdf(t, 0.1, 0.8), alpha @ y[:2] * t
        yield from ((slack, slack_prior.pdf(slack), -a * (1 - slack)) for a in alpha)
        yield e, nu * np.exp(-nu * e), beta * e

    def log_z(alpha):
        return sum(np.log(integrate.simpson(p * np.exp(h), x=x)) for x, p, h in factors(alpha))

    best = optimize.minimize(log_z, [0.5, 0.5], bounds=[(0, 3.3)] * 2, tol=1e-13)
    assert_allclose(posterior.alpha, best.x, atol=1e-4)
    means, kl = [], -log_z(posterior.alpha)
    for x, p, h in factors(posterior.alpha):
        density = p * np.exp(h) / integrate.simpson(p * np.exp(h), x=x)
        means.append(integrate.simpson(x * density, x=x))
        kl += integrate.simpson(h * density, x=x)
    claimed = [*posterior.mean, posterior.intercept, *1 - posterior.gamma_mean]
    assert_allclose([*claimed, posterior.lambda_mean], means, atol=1e-7)
    assert posterior.kl_divergence == pytest.approx(kl, abs=1e-6)


def test_a_growing_sigma_approaches_the_flat_limit(rng):
    X, y = blobs(rng, 60, 3)
    flat, *proper = (
        medppl.update(medppl.prior(3, intercept_sd=sd), X + 2, y) for sd in (np.inf, 1, 10, 100)
    )
    gaps = np.array([abs(each.intercept - flat.intercept) for each in proper])
    assert np.all(gaps[1:] < gaps[:-1] / 30)
    assert_allclose(proper[-1].mean, flat.mean, atol=1e-4)


@pytest.mark.parametrize(("n", "p"), [(80, 3), (30, 50)])
def test_a_large_c_approaches_the_svm(rng, n, p):
    X, y = blobs(rng, n, p, separation=4)
    svm = SVC(kernel="linear", C=1e6, tol=1e-9).fit(X, y)
    posterior = medppl.update(medppl.prior(p), X, y, C=1e6)
    assert_allclose(posterior.mean, svm.coef_[0], atol=1e-4)
    assert posterior.intercept == pytest.approx(svm.intercept_[0], abs=1e-4)
    assert set(posterior.support) == set(svm.support_)


problems = st.tuples(
    st.integers(0, 10_000),
    st.integers(2, 80),
    st.integers(1, 40),
    st.sampled_from([1.001, 2.0, 10.0, 1e3, 1e6]),
    st.sampled_from([0.0, 0.5]),
    st.sampled_from([np.inf, 1.0]),
    st.sampled_from(MARGINS),
)


@given(problems)
def test_kkt_swapped_labels_and_permuted_rows(problem):
    seed, n, p, C, beta, sd, margin = problem
    settings = {"C": C, "beta": beta, "margin": margin}
    rng = np.random.default_rng(seed)
    X, y = blobs(rng, n, p, rng.uniform(0, 4), labelled=0.7)
    start, known, order = medppl.prior(p, intercept_sd=sd), ~np.isnan(y), rng.permutation(n)
    posterior = medppl.update(start, X, y, **settings)

    alpha = posterior.alpha
    slack = y[known] * posterior.decision_function(X[known]) - posterior.gamma_mean
    assert alpha.min() >= 0
    assert slack.min() > -1e-6
    assert np.abs(slack[alpha > 0]).max(initial=0) < 1e-6
    pull = X[known].T @ (y[known] * alpha)
    assert_allclose(posterior.precision @ posterior.mean, pull, atol=1e-6 * max(1, alpha.max()))
    assert posterior.kkt_residual < 1e-6

    swapped = medppl.update(start, X, -y, **settings)
    assert_allclose(swapped.decision_function(X), -posterior.decision_function(X), atol=1e-6)
    permuted = medppl.update(start, X[order], y[order], **settings)
    assert_allclose(permuted.decision_function(X), posterior.decision_function(X), atol=1e-6)


@pytest.mark.parametrize("margin", MARGINS)
def test_a_tall_batch_meets_its_conditions(rng, margin):
    X, y = blobs(rng, 30_000, 4)
    posterior = medppl.update(medppl.prior(4), X, y, margin=margin)
    assert posterior.kkt_residual < 1e-6
    assert_allclose(posterior.mean, X.T @ (y * posterior.alpha), atol=1e-5)


def test_solved_beta_meets_the_smoothness_constraint_or_is_zero(rng):
    _, X, _, L, posterior = second_update(rng, beta="solve", nu=5.0)
    M = X.T @ L @ X
    roughness = posterior.mean @ M @ posterior.mean + np.trace(M @ posterior.covariance)
    assert 0 < posterior.beta < 5
    assert roughness == pytest.approx(1 / (5 - posterior.beta))
    assert second_update(rng, beta="solve", nu=1e-3)[-1].beta == 0


@pytest.mark.parametrize("n", [0, 30])
def test_a_batch_without_labels_only_smooths(rng, n):
    *_, before = second_update(rng)
    X = rng.normal(size=(n, 5))
    after = medppl.update(before, X, np.full(n, np.nan), beta=2.0)
    assert_allclose(after.precision, before.precision + 4 * X.T @ medppl.knn_laplacian(X) @ X)
    assert_allclose(after.precision @ after.mean, before.precision @ before.mean)
    assert after.intercept == before.intercept


def test_a_free_flat_intercept_moves_as_little_as_it_can():
    X, y = [[3.0], [-3.0]], [1, -1]
    for b0, expected in [(0.5, 0.5), (9.0, 2.1), (-9.0, -2.1)]:
        posterior = medppl.update(medppl.prior(1, mean=[1.0], intercept=b0), X, y)
        assert posterior.intercept == pytest.approx(expected)
        assert not posterior.alpha.any()


def test_a_long_stream_keeps_an_accurate_covariance(rng):
    posterior, precision = medppl.prior(12, intercept_sd=1.0), np.eye(12)
    path = np.diag([1.0, 2, 2, 1]) - np.eye(4, k=1) - np.eye(4, k=-1)
    for _ in range(1000):
        X, y = blobs(rng, 4, 12)
        X *= np.geomspace(1e-2, 1e2, 12)
        posterior = medppl.update(posterior, X, y, beta=0.5, laplacian=path)
        precision += X.T @ path @ X
    scale = np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))
    assert_allclose(posterior.precision / scale, precision / scale, atol=1e-9)


def test_posteriors_are_immutable_and_keep_one_step(rng):
    _, X, _, _, posterior = second_update(rng)
    kept = posterior.batch.X.copy()
    X[:] = 0
    assert_array_equal(posterior.batch.X, kept)
    for array in (posterior.mean, posterior.precision, posterior.alpha):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        posterior.intercept = 0
    assert posterior.previous.previous is None
    assert all(word in repr(posterior) for word in ("support vectors", "KKT", "KL"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"C": 1.0}, "greater than 1.*Try C=10"),
        ({"C": 0.0, "margin": "laplace"}, "greater than 0"),
        ({"margin": "logistic"}, "margin must be one of"),
        ({"C": np.nan}, "finite"),
        ({"y": np.ones(30)}, "one class.*intercept_sd"),
        ({"y": np.arange(30) % 2}, "row 0 has 0"),
        ({"y": np.ones(4)}, "shape"),
        ({"X": np.ones((30, 2))}, "shape"),
        ({"X": np.where(np.arange(90).reshape(30, 3) == 7, np.inf, 1)}, "row 2, column 1"),
        ({"beta": 2.0, "nu": 2.0}, "below nu"),
        ({"beta": -1.0}, "at least 0"),
        ({"beta": "solve"}, "needs nu"),
        ({"beta": 1.0, "laplacian": np.eye(3)}, "shape"),
        ({"beta": 1.0, "laplacian": np.tri(30)}, "symmetric"),
        ({"beta": 1.0, "laplacian": -np.eye(30)}, "semidefinite"),
        ({"max_iter": 1}, "did not converge"),
    ],
)
def test_bad_input_names_its_cause(rng, change, message):
    X, y = blobs(rng, 30, 3)
    with pytest.raises(ValueError, match=message):
        medppl.update(medppl.prior(3), **{"X": X, "y": y} | change)


def test_a_precision_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="max_rank"):
        medppl.prior(100_000)


def test_closed_forms_and_models_load_apart():
    def loaded(code):
        script = f"import sys, medppl; {code}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    use = "medppl.update(medppl.prior(1), [[1], [-1]], [1, -1], beta=1)"
    fit = "medppl.BayesianSVC().fit([[1], [-1]], [1, -1])"
    assert not loaded(f"{use}; {fit}") & {"jax", "arviz", "numpyro"}
    assert "medppl.med" not in loaded("medppl.models")
