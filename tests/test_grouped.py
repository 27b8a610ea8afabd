"""Eliminating a pooled block changes nothing: each answer is that of one full covariance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from medppl.ep.fit import Labels
from medppl.ep.posteriors import FullCovariance, Grouped, fit_ep, independent_prior
from medppl.likelihoods.choice import likelihood_for

LEVELS = 7


def rows(rng, n, groups, size):
    """A tenth of them have no level, and the last level has no row."""
    X = rng.normal(size=(n, size))
    X[:, -1] = 1
    z = rng.normal(size=(n, groups.shape[1])) * (rng.random((n, 1)) < 0.9)
    X[:, groups] = 0
    X[np.arange(n)[:, None], groups[rng.integers(len(groups) - 1, size=n)]] = z
    return X


@pytest.fixture(
    params=[("logistic", 2, 1), ("logistic", 2, 2), ("logistic", 3, 2), ("exponential", 3, 1)],
    ids=str,
)
def both(request, rng):
    """The two forms of one prior, and a function that gives both the same new batch."""
    margin, n_classes, per_level = request.param
    likelihood = likelihood_for(margin, 1.0, n_classes)
    size = LEVELS * per_level + 4
    groups = rng.permutation(size - 1)[: LEVELS * per_level].reshape(LEVELS, per_level)

    def labels(n):
        return Labels(likelihood, rng.integers(n_classes, size=n), rng.choice([0.5, 1, 3], n))

    def update(pooled, full, n):
        X = rows(rng, n, pooled.groups, pooled.mean.shape[1])
        batch = labels(n)
        pooled, found = fit_ep(pooled, sparse.csr_array(X), batch, tolerance=1e-4)
        full, expected = fit_ep(full, X, batch, tolerance=1e-4)
        assert_allclose(found.log_evidence, expected.log_evidence, atol=1e-3)
        assert_allclose(found.cavity.mean, expected.cavity.mean, atol=2e-3)
        return pooled, full

    mean = rng.normal(size=(likelihood.n_scores, size)) / 2
    sd = rng.uniform(0.5, 1.5, size)
    pooled = independent_prior(mean, sd, labels(0), groups)
    assert isinstance(pooled, Grouped)
    return pooled, independent_prior(mean, sd, labels(0), form=FullCovariance), update


def assert_same(rng, pooled, full):
    assert_allclose(pooled.mean, full.mean, atol=1e-3)
    assert_allclose(pooled.variance, full.variance, rtol=2e-3)
    X = rows(rng, 9, pooled.groups, pooled.mean.shape[1])
    for found, expected in zip(pooled.scores(sparse.csr_array(X)), full.scores(X), strict=True):
        assert_allclose(found, expected, atol=3e-3)
    H = rng.normal(size=full.mean.shape)
    assert pooled.variance_of(H) == pytest.approx(full.variance_of(H), rel=2e-3)
    k = len(full.mean) - 1
    assert_allclose(pooled.marginal(k).covariance, full.marginal(k).covariance, atol=1e-3)


def test_a_stream_with_new_levels_new_columns_and_forgetting(rng, both):
    pooled_prior, full_prior, update = both
    pooled, full = update(pooled_prior, full_prior, 60)
    assert_same(rng, pooled, full)

    per_level = pooled.groups.shape[1]
    sds = rng.uniform(0.5, 1.5, 3 * per_level + 1)
    groups = pooled.mean.shape[1] - 1 + rng.permutation(len(sds))[1:].reshape(3, per_level)
    pooled, full = update(pooled.widened(sds, groups), full.widened(sds), 5)
    assert_same(rng, pooled, full)

    pooled = pooled.faded(pooled_prior.widened(sds, groups), 0.3)
    full = full.faded(full_prior.widened(sds), 0.3)
    assert_same(rng, pooled, full)
    assert_same(rng, *update(pooled, full, 1))


def test_draws_have_the_joint_mean_and_covariance(rng, both):
    pooled, full = both[2](*both[:2], 60)
    draws = pooled.draws(rng, 20_000).reshape(20_000, -1)
    whitened = np.linalg.solve(full.root, (draws - full.mean.ravel()).T)
    error = 20_000**-0.5
    assert_allclose(whitened.mean(axis=1), 0, atol=5 * error)
    assert_allclose(np.cov(whitened), np.eye(len(whitened)), atol=6 * error)


def test_reduced_rows_carry_a_change_in_the_other_weights_to_the_scores(rng, both):
    pooled, _ = both[2](*both[:2], 60)
    X = sparse.csr_array(rows(rng, 9, pooled.groups, pooled.mean.shape[1]))
    shift = rng.normal(size=pooled.others.mean.shape)
    moved = pooled.with_others(FullCovariance(pooled.others.mean + shift, 2 * pooled.others.root))
    reduced = pooled.reduced(X)
    assert_allclose(moved.scores(X).mean - pooled.scores(X).mean, reduced @ shift.ravel())
    gained = 3 * np.sum((reduced @ pooled.others.root) ** 2, axis=2)
    assert_allclose(moved.scores(X).variance - pooled.scores(X).variance, gained)
