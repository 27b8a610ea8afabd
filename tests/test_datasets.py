import numpy as np
import pandas as pd
import pytest
import sklearn.datasets
from numpy.testing import assert_allclose, assert_array_equal

from medppl import datasets


@pytest.mark.parametrize(
    ("simulate", "p", "share"),
    [(datasets.categorical_stream, 200, 1), (datasets.sphere_stream, 3, 0.1)],
)
def test_the_posters_streams(simulate, p, share):
    stream = simulate(20, seed=1)
    assert stream.X_test.shape == (1000, p)
    for X, y in stream.batches:
        assert 97 <= len(X) <= 103
        assert np.mean(~np.isnan(y)) == pytest.approx(share, abs=0.011)
    assert_array_equal(simulate(20, seed=1).batches[7][0], stream.batches[7][0])
    assert not np.array_equal(simulate(20, seed=2).X_test, stream.X_test)


def test_the_papers_fourth_case():
    *_, X, y = datasets.two_gaussians(4, n_new=100_000)
    assert y.mean() == pytest.approx(0.7, abs=4 * 0.0015)
    found = [(X[y == c].mean(), X[y == c].var()) for c in (0, 1)]
    assert_allclose(found, [(0.2, 1.2), (2.1, 0.8)], atol=4 * 0.007)


@pytest.mark.parametrize("container", [pd.Series, np.array, list])
@pytest.mark.parametrize("names", [["a", "b"], [0, 1], [False, True]])
def test_batches_hide_labels_and_keep_rows_with_theirs(container, names):
    X = pd.DataFrame({"row": range(95)})
    parts = datasets.batches(
        X, container([names[i % 2] for i in range(95)]), size=20, labelled=0.25
    )
    assert sorted(pd.concat(rows for rows, _ in parts)["row"]) == list(range(95))
    for rows, labels in parts:
        shown = ~np.asarray(pd.isna(labels))
        assert shown.sum() == np.ceil(len(rows) / 4)
        assert list(np.asarray(labels)[shown]) == [names[i % 2] for i in rows["row"][shown]]


def test_isolet_from_openml_or_a_file(monkeypatch, tmp_path):
    twice = np.repeat(np.arange(1, 27), 2)
    once = np.arange(1, 27)
    y = np.concatenate([np.tile(twice, 60), np.tile(once, 120), np.tile(twice, 30)])
    y = np.delete(y, [5309, 5933, 6420])
    X = np.broadcast_to(np.arange(7797, dtype=np.float32)[:, None], (7797, 617))
    monkeypatch.setattr(sklearn.datasets, "fetch_openml", lambda *a, **k: (X, y.astype(str)))
    np.savez(tmp_path / "isolet.npz", X=X, y=y)
    for stream in (datasets.isolet_stream(), datasets.isolet_stream(tmp_path / "isolet.npz")):
        assert (len(stream.batches), len(stream.y_test)) == (24, 1559)
        rows, labels = stream.batches[1]
        assert_array_equal(rows[:, 0], range(260, 520))
        assert_array_equal(labels, [1] * 26 + [-1] * 26 + [np.nan] * 208)
    for other in (
        np.random.default_rng(0).permutation(y),
        np.roll(y, 1559),
        np.resize(twice, 7797),
    ):
        monkeypatch.setattr(sklearn.datasets, "fetch_openml", lambda *a, y=other, **k: (X, y))
        with pytest.raises(ValueError, match="order"):
            datasets.isolet_stream()
