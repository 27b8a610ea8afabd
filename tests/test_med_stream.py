"""The closed form with a kernel, and a stream of posteriors in ArviZ."""

import dataclasses
from functools import partial

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import assert_mean, blobs, failures
from numpy.testing import assert_allclose
from recursion import kernel_recursion
from sklearn.metrics.pairwise import laplacian_kernel, linear_kernel, polynomial_kernel, rbf_kernel

import medppl


def run(start, batches, **settings):
    stream = [start]
    for X, y in batches:
        stream.append(medppl.update(stream[-1], X, y, **settings))
    return stream


def ragged(rng, p=3):
    """Batches with 12, no and 7 labels."""
    batches = [blobs(rng, 20, p) for _ in range(3)]
    for (_, y), n_labels in zip(batches, (12, 0, 7), strict=True):
        y[n_labels:] = np.nan
    return batches


@pytest.mark.parametrize("beta", [0, 0.001, 0.5])
@pytest.mark.parametrize("kernel", [rbf_kernel, laplacian_kernel, polynomial_kernel])
def test_a_kernel_stream_is_the_exact_recursion(kernel, beta):
    batches, X_test, _ = medppl.datasets.sphere_stream(5, labelled=0.2)
    batches.append(batches[0])  # rows that are landmarks already
    posterior = run(medppl.prior(3, kernel=kernel, intercept_sd=1.0), batches, beta=beta)[-1]
    mean, variance = kernel_recursion(kernel, batches, X_test[:200], beta)
    assert_allclose(posterior.decision_function(X_test[:200]), mean, atol=1e-5)
    assert_allclose(posterior.score_variance(X_test[:200]), variance, atol=1e-5)
    assert posterior.kkt_residual < 1e-6


@pytest.mark.parametrize("settings", [{"beta": 0.5}, {"beta": "solve", "nu": 5.0}])
def test_a_linear_kernel_is_the_linear_model(rng, settings):
    batches = ragged(rng)
    X = rng.normal(size=(10, 3))
    plain = run(medppl.prior(3), batches, **settings)[-1]
    kernel = run(medppl.prior(3, kernel=linear_kernel), batches, **settings)[-1]
    assert_allclose(kernel.decision_function(X), plain.decision_function(X), atol=1e-6)
    assert kernel.beta == pytest.approx(plain.beta)
    assert kernel.kl_divergence == pytest.approx(plain.kl_divergence)


def test_a_kernel_stream_may_begin_without_labels(rng):
    X, y = blobs(rng, 20, 3)
    stream = run(medppl.prior(3, kernel=rbf_kernel), [(X, np.full(20, np.nan)), (X, y)])
    assert_allclose(stream[1].decision_function(X), 0)
    assert_allclose(stream[1].score_variance(X), 1)
    assert "0 landmarks" in repr(stream[1])
    assert medppl.validate(stream, draws=1000).passed
    assert medppl.sample(stream, draws=10)["posterior"]["theta"].shape == (4, 10, 2, 20)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel": "rbf"}, "function k"),
        ({"kernel": rbf_kernel, "precision": 2.0}, "multiply the kernel"),
        ({"kernel": lambda A, B: np.ones(3)}, "kernel's output"),
        ({"kernel": lambda A, B: np.cos(3 * A @ B.T) + 1.1}, "positive semidefinite"),
        ({"kernel": lambda A, B: np.exp(A[:, :1] - B[:, 0] / 2)}, "symmetric"),
    ],
)
def test_a_bad_kernel_is_refused(rng, settings, message):
    with pytest.raises(ValueError, match=message):
        medppl.update(medppl.prior(3, **settings), *blobs(rng, 30, 3))


def test_a_kernel_stream_is_validated_link_by_link(rng):
    batches = ragged(rng)
    stream = run(medppl.prior(3, kernel=rbf_kernel), batches, beta=0.5)
    assert medppl.validate(stream).passed
    assert failures(medppl.validate([stream[1], stream[3]], mcmc=False)) == {"link"}
    wider = run(medppl.prior(3, kernel=partial(rbf_kernel, gamma=0.3)), batches, beta=0.5)
    assert failures(medppl.validate([stream[1], wider[2]], mcmc=False)) == {"link"}
    last = stream[-1]
    wrong = dataclasses.replace(last.basis, whitener=1.01 * last.basis.whitener)
    report = medppl.validate(dataclasses.replace(last, basis=wrong), mcmc=False)
    assert failures(report) == {"kernel"}


def test_nuts_on_a_kernel_stream_gives_the_recursions_scores(rng):
    batches = ragged(rng)
    X = rng.normal(size=(4, 3))
    stream = run(medppl.prior(3, kernel=rbf_kernel, intercept_sd=1.0), batches, beta=0.5)
    scores = medppl.sample(stream, X=X)["posterior"]["score"]
    for batch in (1, 2, 3):
        mean, variance = kernel_recursion(rbf_kernel, batches[:batch], X, 0.5)
        assert_mean(scores.sel(batch=batch), mean)
        assert_mean((scores.sel(batch=batch) - mean) ** 2, variance)
    model, arguments = medppl.get_model(stream[-1])
    assert model is medppl.models.med_model
    assert_allclose(arguments["X"] @ arguments["X"].T, rbf_kernel(batches[2][0][:7]), atol=1e-8)


@pytest.mark.parametrize("method", ["nuts", "exact"])
def test_a_stream_has_a_batch_dimension_that_arviz_reads(rng, method):
    stream = run(medppl.prior(3, intercept_sd=1.0), ragged(rng), beta="solve", nu=5.0)
    idata = medppl.sample(stream, method, prior=True)
    draws = idata["posterior"]
    for batch, posterior in enumerate(stream[1:], 1):
        own = draws.to_dataset().sel(batch=batch)
        n = len(posterior.y)
        assert_mean(own["theta"], posterior.mean)
        assert_mean(own["b"], posterior.intercept)
        assert_mean(own["lambda"], 1 / (5 - posterior.beta))
        assert_mean(idata["prior"]["theta"].sel(batch=batch), stream[batch - 1].mean)
        assert own["gamma"][..., n:].isnull().all()
        if n:
            assert_mean(own["gamma"][..., :n], 1 - 1 / (10 - posterior.alpha))
    table = az.summary(idata).dropna(subset="mean")
    assert len(table) == 3 * 5 + 12 + 7
    assert table["r_hat"].astype(float).max() < 1.02
    assert int(az.rhat(idata)["gamma"].count()) == int(az.ess(idata)["gamma"].count()) == 19
    az.plot_forest(idata, combined=True)
    plt.close("all")


def test_a_list_that_is_no_stream_or_too_long_is_refused(rng):
    batches = ragged(rng)
    stream = run(medppl.prior(3, kernel=rbf_kernel), batches, beta=0.5)
    with pytest.raises(ValueError, match="different bases"):
        medppl.sample(stream[:0:-1], "exact")
    with pytest.raises(ValueError, match="no update"):
        medppl.sample(stream[:1])
    with pytest.raises(ValueError, match="need a likelihood"):
        medppl.sample(stream, log_likelihood=True)
    with pytest.raises(ValueError, match="slice of the stream"):
        medppl.sample([stream[1]] * 10_000, "exact")


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "clf", [medppl.MEDClassifier("rbf"), medppl.BayesianSVC("rbf", margin="exponential")]
)
def test_draws_of_a_calibrated_probability_agree_with_predict_proba(rng, clf, n_classes):
    y = rng.integers(n_classes, size=140)
    X = rng.normal(size=(140, 3)) + 2 * np.eye(3)[y]
    clf.fit(X[:100], y[:100])
    draws = medppl.sample(clf, "exact", X=X[100:], draws=100)["posterior"]["probability"]
    assert_allclose(draws.mean(("chain", "draw")), clf.predict_proba(X[100:]), atol=1e-5)
    assert_allclose(draws.sum("class"), 1)
    assert draws.std(("chain", "draw")).mean() > 0.02


def test_prior_predictive_labels_come_from_the_prior(rng):
    X, y = blobs(rng, 60, 2, separation=3)
    clf = medppl.BayesianSVC().fit(X, y)
    idata = medppl.sample(clf, "exact", prior=True, posterior_predictive=True)
    observed = idata["observed_data"]["y"]
    assert_mean(idata["prior_predictive"]["y"] == observed, 0.5)  # the prior is symmetric
    assert (idata["posterior_predictive"]["y"] == observed).mean() > 0.9
