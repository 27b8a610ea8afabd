import numpy as np
import pytest
from helpers import blobs, stream
from numpy.testing import assert_allclose
from recursion import kernel_recursion
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_moons
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import laplacian_kernel, polynomial_kernel, rbf_kernel

import medppl
from medppl.features.basis import Basis
from medppl.features.kernels import RBF


def unit(gram):
    return gram / gram.diagonal()[:25].mean()


@pytest.mark.parametrize(
    ("kernel", "exact"),
    [
        ("rbf", lambda A: rbf_kernel(A, gamma=0.3) / 2 + A @ A.T / (2 * A[:25].var(axis=0).sum())),
        ("poly", lambda A: unit(polynomial_kernel(A, degree=3, gamma=0.3))),
        (laplacian_kernel, laplacian_kernel),
    ],
)
def test_the_basis_equals_the_kernel_recursion(rng, kernel, exact):
    X, y = blobs(rng, 100, 4, labelled=0.6)
    clf = medppl.MEDClassifier(
        kernel, gamma=0.3, beta=0.4, prior_sd=3.0, standardize=False, warmup_rows=0
    )
    K = 9 * exact(X)
    mean, b, centre = np.zeros(100), 0.0, np.eye(25) - 1 / 25
    for rows in np.arange(75).reshape(3, 25):
        clf.partial_fit(X[rows], y[rows])
        L = 2 * 0.4 * centre @ medppl.knn_laplacian(X[rows]) @ centre
        gain = K[:, rows] @ np.linalg.solve(np.eye(25) + L @ K[np.ix_(rows, rows)], L)
        mean, K = mean - gain @ mean[rows], K - gain @ K[rows]
        known = rows[~np.isnan(y[rows])]
        # The labelled rows' scores are a linear model on the identity, with K as its covariance.
        precision = np.linalg.inv(K[np.ix_(known, known)])
        start = medppl.prior(
            len(known), mean=mean[known], precision=precision, intercept=b, intercept_sd=1.0
        )
        step = medppl.update(start, np.eye(len(known)), y[known])
        mean, b = mean + K[:, known] @ (y[known] * step.alpha), step.intercept
    found_mean, found_variance = clf.latent_mean_and_variance(X)
    assert_allclose(found_mean, mean + b, atol=1e-5)
    assert_allclose(found_variance, K.diagonal(), atol=1e-5)


def smoothed_stream(batches, beta, max_rank):
    settings = {"prior_sd": 1.0, "intercept_sd": 1.0, "standardize": False, "warmup_rows": 0}
    clf = medppl.MEDClassifier(rbf_kernel, beta=beta, max_rank=max_rank, **settings)
    for batch in batches:
        clf.partial_fit(*batch)
    return clf


@pytest.mark.parametrize("beta", [0.001, 0.1])
def test_a_basis_that_overflows_stays_near_the_kernel_recursion(rng, beta):
    X, y = blobs(rng, 1800, 6)
    batches = medppl.datasets.batches(X[:800], y[:800], 50, labelled=0.2)
    clf = smoothed_stream(batches, beta, max_rank=300)
    assert clf.history_["rank"].max() <= 300
    expected = kernel_recursion(rbf_kernel, batches, X[800:], beta, centred=True)[0]
    found = clf.latent_mean_and_variance(X[800:])[0]
    assert np.std(found - expected) < 0.5 * beta * expected.std()
    assert np.mean(found * y[800:] > 0) == pytest.approx(np.mean(expected * y[800:] > 0), abs=0.005)


@pytest.mark.parametrize("sizes", [[45] * 12, [300, 20, 20], [150, 400]])
def test_scores_are_continuous_in_beta_when_unlabelled_rows_fill_the_basis(rng, sizes):
    batches = [blobs(rng, n, 20, labelled=0.2) for n in sizes]
    X, _ = blobs(rng, 100, 20)
    plain, smoothed = (
        smoothed_stream(batches, beta, max_rank=160).latent_mean_and_variance(X)[0]
        for beta in (0, 1e-8)
    )
    assert_allclose(smoothed, plain, atol=1e-5)


def test_pruning_keeps_the_scores_at_the_remaining_landmarks(rng):
    X, mean = rng.normal(size=(40, 5)), rng.normal(size=40)
    basis = Basis(RBF(1.0, 0.2), X[:0], np.zeros((0, 0))).grown(X, 40)
    smaller, project = basis.pruned(mean[:, None], 25)
    old, new = basis.features(smaller.landmarks), smaller.features(smaller.landmarks)
    Q = project(np.eye(40))
    assert_allclose(Q.T @ Q, np.eye(25), atol=1e-12)
    assert_allclose(new @ Q.T, old, atol=1e-7)


def test_a_full_basis_follows_a_drifting_stream(Classifier):
    clf = Classifier("rbf", max_rank=40, gamma=2.0)
    for region in range(4):
        X, y = make_moons(1500, noise=0.1, random_state=region)
        stream(clf, X[:1000] + 6 * region, y[:1000], 100, classes=[0, 1])
        assert clf.history_["rank"].max() <= 40
        assert clf.score(X[1000:] + 6 * region, y[1000:]) > 0.95


def test_a_steady_stream_keeps_its_evidence_once_the_basis_is_full(rng):
    X, y = blobs(rng, 6000, 10)
    streamed = stream(medppl.BayesianSVC("rbf", max_rank=100), X[:3000], y[:3000], 100)
    at_once = medppl.BayesianSVC("rbf", max_rank=100).fit(X[:3000], y[:3000])
    assert streamed.score(X[3000:], y[3000:]) > at_once.score(X[3000:], y[3000:]) - 0.02


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_wide_sparse_rows_are_never_made_dense(rng, Classifier, kernel):
    y = rng.integers(2, size=400)
    words = np.hstack(
        [rng.integers(30, size=(400, 8)) + 30 * y[:, None], rng.integers(5_000_000, size=(400, 8))]
    )
    X = sparse.csr_matrix((np.ones(6400), words.ravel(), np.arange(0, 6401, 16)), (400, 5_000_000))
    shown = np.where(np.arange(300) % 2, y[:300], np.nan)
    clf = stream(Classifier(kernel, beta=0.01), X[:300], shown, 150, classes=[0, 1])
    assert sparse.issparse(clf.state_.features.basis.landmarks)
    assert clf.score(X[300:], y[300:]) > 0.95


@pytest.mark.parametrize("size", [2, 3])
def test_wide_sparse_rows_get_the_mean_of_the_full_covariance(rng, size):
    y = rng.integers(size, size=900)
    X = (
        sparse.csr_array(
            rng.random((900, 300)) < 0.03 * np.exp(0.5 * rng.normal(size=(size, 300)))[y]
        )
        * 1.0
    )
    full, wide = (
        medppl.BayesianSVC(prior_sd=0.6, standardize=False, max_rank=rank).fit(X[:600], y[:600])
        for rank in (300, 100)
    )
    assert wide.state_.features.is_sparse
    exact, found = full.summary(), wide.summary()
    assert np.max(np.abs(found["mean"] - exact["mean"]) / exact.sd) < 0.2
    assert_allclose(wide.predict_proba(X[600:]), full.predict_proba(X[600:]), atol=0.03)


def test_a_kernel_that_is_no_covariance_is_refused(rng, Classifier):
    with pytest.raises(ValueError, match="positive semidefinite"):
        Classifier(lambda A, B: np.cos(3 * A @ B.T) + 1.1).fit(*blobs(rng, 50, 3))


def documents(rng, n, size=2, words=400):
    """Rows of a dozen words, of which a few are more common in each class."""
    y = rng.integers(size, size=n)
    chances = 0.02 + 0.1 * (np.arange(words) % 20 == y[:, None])
    return sparse.csr_array(1.0 * (rng.random((n, words)) < chances)), y


@pytest.mark.parametrize("size", [2, 3])
def test_a_wide_med_stream_is_the_published_update_among_all_the_columns(rng, size):
    (X, y), settings = documents(rng, 900, size), {"prior_sd": 0.1, "intercept_sd": 1.0}
    clf = medppl.MEDClassifier(max_rank=20, **settings)
    expected = medppl.prior(400, precision=100.0, intercept_sd=1.0)
    for batch in (slice(600), slice(600, 601), slice(601, 900)):
        clf.partial_fit(X[batch], y[batch])
        expected = medppl.update(expected, X[batch], np.where(y[batch] == size - 1, 1, -1))
    mean, variance = (each.reshape(900, -1)[:, -1] for each in clf.latent_mean_and_variance(X))
    assert_allclose(mean, expected.decision_function(X), atol=0.02)
    assert_allclose(variance, expected.score_variance(X.toarray()))
    assert clf.history_["rank"].max() <= 2 * size


@pytest.mark.parametrize(
    "clf",
    [medppl.MEDClassifier(max_rank=20), medppl.BayesianSVC(margin="exponential", max_rank=20)],
)
def test_wide_margins_are_calibrated_as_well_as_with_a_full_covariance(rng, clf):
    X, y = documents(rng, 3000)
    full = clone(clf).set_params(max_rank=400, standardize=False).fit(X[:800], y[:800])
    losses = [
        log_loss(y[800:], c.predict_proba(X[800:])) for c in (clf.fit(X[:800], y[:800]), full)
    ]
    assert losses[0] < losses[1] + 0.015


def test_a_wide_med_model_is_optimal_and_can_be_saved_and_later_smoothed(rng, tmp_path):
    X, y = documents(rng, 1500)
    clf = medppl.MEDClassifier(max_rank=150).fit(X[:600], y[:600])
    assert clf.posterior_.kkt_residual < 1e-6
    clf.save(tmp_path / "model")
    for each in (clf, again := medppl.load(tmp_path / "model")):
        each.partial_fit(X[600:700], y[600:700])
        each.set_params(beta=0.01).partial_fit(X[700:800], y[700:800])
    assert_allclose(again.predict_proba(X), clf.predict_proba(X), rtol=1e-12)
    assert clf.score(X[800:], y[800:]) > 0.75


@pytest.mark.parametrize(
    "clf",
    [medppl.MEDClassifier(max_rank=20), medppl.BayesianSVC(margin="exponential", max_rank=20)],
)
def test_wide_margins_can_be_sampled_and_adapted(rng, clf):
    X, y = documents(rng, 1200)
    drawn = medppl.sample(clf.fit(X[:600], y[:600]), "exact", X=X[600:610], var_names="score")
    mean, variance = clf.latent_mean_and_variance(X[600:610])
    scores = drawn.posterior["score"].values.reshape(4000, 10)
    assert np.max(np.abs(scores.mean(axis=0) - mean) / np.sqrt(variance / 4000)) < 4
    assert_allclose(scores.var(axis=0), variance, rtol=4 * np.sqrt(2 / 4000))
    adapted = medppl.adapt(clf, X[600:], "descent")
    assert adapted.score(X[600:], y[600:]) > clf.score(X[600:], y[600:]) - 0.02


def test_copies_of_rows_teach_a_kernel_med_nothing_new(rng):
    X, y = blobs(rng, 1150, 10)
    once = medppl.MEDClassifier("rbf").fit(X[:150], y[:150]).predict_proba(X[150:])
    copies = np.tile(X[:150], (5, 1)), np.tile(y[:150], 5)
    at_once = medppl.MEDClassifier("rbf").fit(*copies)
    assert_allclose(at_once.predict_proba(X[150:]), once, atol=0.03)
    streamed = stream(medppl.MEDClassifier("rbf"), *copies, 150)
    confidence = streamed.predict_proba(X[150:]).max(axis=1).mean()
    assert confidence < streamed.score(X[150:], y[150:]) + 0.04


def test_auto_takes_up_smoothing_after_the_warm_up_once_it_helps():
    X, y = make_moons(1400, noise=0.08, random_state=0)
    shown = np.where(np.arange(1400) < 12, y, np.nan)
    scores = []
    for beta in (0, "auto"):
        clf = medppl.MEDClassifier("rbf", beta=beta, warmup_rows=20)
        clf.partial_fit(X[:20], shown[:20])  # too few unlabelled rows for a graph
        assert clf.state_.is_settled
        scores.append(clf.partial_fit(X[20:400], shown[20:400]).score(X[400:], y[400:]))
    assert clf.history_["beta"].gt(0).tolist() == [False, True]
    assert scores[1] > scores[0] + 0.05
