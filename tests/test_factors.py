"""`plots.factors` draws what the posteriors hold, from records of bounded size."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import blobs
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

import medppl


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


def drawn(ax, label):
    """The x and y of the line with this label."""
    (line,) = [each for each in ax.lines if each.get_label().startswith(label)]
    return np.asarray(line.get_data(), dtype=float)


@pytest.mark.parametrize("margin", ["exponential", "laplace", "gaussian"])
@pytest.mark.parametrize("kernel", [None, rbf_kernel])
def test_a_list_shows_each_factor_of_each_batch(rng, kernel, margin):
    stream = [medppl.prior(3, kernel=kernel)]
    batches = [blobs(rng, 30, 3, labelled=0.5) for _ in range(3)]
    batches[1][1][:] = np.nan
    for X, y in batches:
        stream.append(medppl.update(stream[-1], X, y, beta="solve", nu=1.0, margin=margin))
    theta, b, gamma, lam = medppl.plots.factors(stream)
    updates = stream[1:]

    if kernel:
        row = int(theta.get_legend_handles_labels()[1][0].split()[-1])
        at = batches[0][0][[row]]
        scores = [each.decision_function(at)[0] - each.intercept for each in updates]
        assert_allclose(drawn(theta, f"at row {row}")[1], scores)
    else:
        assert_allclose(drawn(theta, "θ[1]")[1], [each.mean[1] for each in updates])
    assert_allclose(drawn(b, "b̂")[1], [each.intercept for each in updates])
    # A support point's mean margin is its signed score.
    margins = [
        (y * each.decision_function(X))[each.support]
        for (X, y), each in zip(batches, updates, strict=True)
    ]
    x, heights = drawn(gamma, "support")
    assert_allclose(heights, np.concatenate(margins), atol=1e-6)
    assert [np.sum(x.round() == t) for t in (1, 2, 3)] == [len(each) for each in margins]
    assert all(each.beta > 0 for each in updates)
    assert_allclose(drawn(lam, "E[θ")[1], drawn(lam, "posterior")[1], rtol=1e-6)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_classifier_shows_its_stream_and_keeps_it_in_a_file(rng, kernel, tmp_path):
    clf = medppl.MEDClassifier(kernel, beta=0.1, warmup_rows=0, max_rank=40)
    intercepts = []
    for _ in range(4):
        y = rng.integers(3, size=40)
        clf.partial_fit(rng.normal(size=(40, 3)) + 2 * np.eye(3)[y], y)
        intercepts.append(clf.posterior_[2].intercept)
    last = clf.posterior_[2]
    roughness = np.sum(last.batch.roughness * (last.covariance + np.outer(last.mean, last.mean)))
    clf.save(tmp_path / "model")
    for each in (clf, medppl.load(tmp_path / "model")):
        _, b, _, lam = medppl.plots.factors(each, label=2)
        assert_allclose(drawn(b, "posterior")[1], intercepts)
        assert drawn(lam, "E[θ")[1, -1] == pytest.approx(roughness)


def test_a_long_stream_keeps_a_bounded_record(rng):
    clf = medppl.MEDClassifier(warmup_rows=0)
    sizes = []
    for _ in range(2):
        for _ in range(101):
            clf.partial_fit(*blobs(rng, 250, 30))
        sizes.append(len(pickle.dumps(clf.state_.factors)))
    assert sizes[1] < 1.01 * sizes[0] < 400_000
    assert drawn(medppl.plots.factors(clf)[1], "posterior")[0].round()[[0, -1]].tolist() == [
        103,
        202,
    ]


def test_anything_but_med_is_refused(rng):
    X, y = blobs(rng, 30, 3)
    with pytest.raises(ValueError, match="Only MED"):
        medppl.plots.factors(medppl.BayesianSVC().fit(X, y))
    with pytest.raises(ValueError, match="no update"):
        medppl.plots.factors(medppl.prior(3))
    with pytest.raises(ValueError, match="four axes"):
        medppl.plots.factors(medppl.MEDClassifier().fit(X, y), ax=plt.subplots(2)[1])
