import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse import csgraph
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from medppl import knn_laplacian


def by_libraries(X, k, normalized=True):
    graph = kneighbors_graph(X, k, mode="distance")
    graph.data = np.exp(-(graph.data**2) / (2 * np.median(graph.data**2)))
    return sparse.csr_array(csgraph.laplacian(graph.maximum(graph.T), normed=normalized))


@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize(("n", "p"), [(60, 4), (900, 12), (6000, 2)])
def test_matches_scikit_learn_and_scipy(rng, n, p, normalized):
    X = rng.uniform(size=(n, p))
    difference = knn_laplacian(X + 1e4, 5, normalized=normalized) - by_libraries(X, 5, normalized)
    assert abs(difference).max() < 1e-7


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_cosine_distance_ignores_lengths(rng, container):
    X = rng.normal(size=(50, 6))
    found = knn_laplacian(container(X * rng.uniform(0.1, 9, (50, 1))), 4, metric="cosine")
    assert_allclose(found.toarray(), by_libraries(normalize(X), 4).toarray(), atol=1e-10)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    "X",
    [
        np.ones((20, 2)),
        np.zeros((5, 2)),
        np.repeat(np.eye(3), 10, axis=0),
        np.vstack([np.arange(40.0).reshape(20, 2), [1e9, -1e9]]),
        np.eye(3),
        np.ones((1, 2)),
    ],
)
def test_awkward_rows_give_a_valid_laplacian(X, metric):
    L = knn_laplacian(X, metric=metric).toarray()
    assert_allclose(L, L.T)
    assert np.all(np.abs(np.linalg.eigvalsh(L) - 1) < 1 + 1e-12)


def test_blocks_find_most_neighbours_of_rows_near_a_surface(rng):
    X = rng.normal(size=(8000, 3)) @ rng.normal(size=(3, 20))
    found, exact = knn_laplacian(X) != 0, by_libraries(X, 7) != 0
    assert found.multiply(exact).nnz > 0.9 * exact.nnz
