import numpy as np
import pytest
from helpers import blobs, stream
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import medppl
from medppl.algebra.design import Design
from medppl.ep.hinge import hinge_sites


@pytest.mark.parametrize("C", [0.2, 1.0, 30.0])
@pytest.mark.parametrize(
    ("m", "v"), [(0.0, 1.0), (1.2, 0.01), (-4.0, 9.0), (6.0, 0.5), (-9.0, 0.1)]
)
def test_sites_match_the_tilted_moments_by_quadrature(m, v, C):
    u = np.linspace(-40, 40, 800_001)
    log_density = -((u - m) ** 2) / (2 * v) - C * np.maximum(0, 1 - u)
    weights = np.exp(log_density - log_density.max())
    mean = np.average(u, weights=weights)
    tau, slope = hinge_sites(np.array(m), np.array(v), C)
    assert m + slope / (1 / v + tau) == pytest.approx(mean, abs=1e-6)
    assert 1 / (1 / v + tau) == pytest.approx(np.average((u - mean) ** 2, weights=weights), 1e-5)


@pytest.mark.parametrize("n", [6, 30])
def test_cavities_leave_each_site_out(rng, n):
    X, root, tau, nu = rng.normal(size=(n, 5)), rng.normal(size=(5, 5)), *rng.random((2, n))
    mean, variance = Design(X, root).cavities(tau, nu)
    for i, others in enumerate(~np.eye(n, dtype=bool)):
        precision = np.linalg.inv(root @ root.T) + (X.T * tau * others) @ X
        expected = X[i] @ np.linalg.solve(precision, np.column_stack([X.T @ (nu * others), X[i]]))
        assert_allclose([mean[i], variance[i]], expected)


def test_ep_is_close_to_the_posterior_by_quadrature(rng):
    X, y = blobs(rng, 25, 1)
    posterior = medppl.BayesianSVC(standardize=False).fit(X, y).posterior_
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 5, 400)] * 2), axis=-1).reshape(-1, 2)
    hinge = np.maximum(0, 1 - y * (grid[:, :1] * X.T + grid[:, 1:])).sum(axis=1)
    weights = np.exp(-hinge - grid**2 @ [1 / 2, 1 / 2])
    assert_allclose(posterior.gaussian.mean, np.average(grid, 0, weights), atol=0.02)
    sds = np.sqrt(np.cov(grid.T, aweights=weights, ddof=0).diagonal())
    assert_allclose(np.sqrt(posterior.gaussian.covariance.diagonal()), sds, rtol=0.1)


def test_a_noisy_stream_ends_where_one_fit_would(rng):
    (X, y), (X_test, y_test) = blobs(rng, 3000, 20), blobs(rng, 20_000, 20)
    peer, clf = LogisticRegression().fit(X, y), stream(medppl.BayesianSVC(), X, y, 100)
    assert clf.score(X_test, y_test) > peer.score(X_test, y_test) - 0.005
    losses = [log_loss(y_test, model.predict_proba(X_test)) for model in (clf, peer)]
    assert losses[0] < 1.02 * losses[1]


def test_labels_shrink_the_bayesian_variance_and_not_meds(rng):
    X, y = blobs(rng, 2000, 4)

    def shrinkage(clf):
        early = clf.fit(X[:200], y[:200]).latent_mean_and_variance(X)[1].mean()
        return stream(clf, X[200:], y[200:], 200).latent_mean_and_variance(X)[1].mean() / early

    assert 0.05 < shrinkage(medppl.BayesianSVC()) < 0.2
    assert shrinkage(medppl.MEDClassifier()) == pytest.approx(1)


def test_held_out_scores_track_refits_without_the_row(rng, Classifier):
    clf, errors = Classifier(standardize=False), np.zeros(2)
    for X, y in (blobs(rng, 60, 8) for _ in range(5)):
        refits = [clf.fit(X[k], y[k]).decision_function(X[~k])[0] for k in ~np.eye(60, dtype=bool)]
        held_out = clf.fit(X, y).posterior_.leave_one_out()[0]
        errors += [np.mean(np.abs(each - refits)) for each in (held_out, clf.decision_function(X))]
    assert errors[0] < 0.7 * errors[1]


def test_cavities_match_a_refit_beside_very_sharp_sites(rng):
    X, tau, nu = rng.normal(size=(8, 4)), np.repeat([1e5, 0.0], [6, 2]), rng.normal(size=8)
    means, variances = Design(X, np.eye(4)).cavities(tau, nu)
    for i in range(8):
        others = np.arange(8) != i
        covariance = np.linalg.inv(np.eye(4) + X.T @ (X * (tau * others)[:, None]))
        assert variances[i] == pytest.approx(X[i] @ covariance @ X[i], rel=1e-2)
        assert means[i] == pytest.approx(X[i] @ covariance @ X.T @ (nu * others), abs=1e-6)
