import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics.pairwise import laplacian_kernel

import medppl

SAVED = Path(__file__).parent / "saved"


@pytest.mark.parametrize("cut", [50, 300])
@pytest.mark.parametrize(
    ("kernel", "container"),
    [("linear", np.asfortranarray), ("rbf", pd.DataFrame), ("linear", sparse.csr_array)],
)
def test_a_resumed_stream_equals_an_unbroken_one(rng, tmp_path, Classifier, kernel, container, cut):
    X, y = blobs(rng, 500, 70 if container is sparse.csr_array else 6, labelled=0.5)
    y[X[:, 0] > 1] = 5
    X, classes = container(X), [-1, 1, 5]
    unbroken = stream(
        Classifier(kernel, max_rank=30, unlabeled=None), X[:cut], y[:cut], 50, classes
    )
    unbroken.save(tmp_path / "model")
    resumed = medppl.load(tmp_path / "model")
    assert resumed.get_params() == unbroken.get_params()
    ends = [stream(c, X[cut:], y[cut:], 50, classes) for c in (unbroken, resumed)]
    assert_array_equal(*(c.predict_proba(X) for c in ends))
    assert_array_equal(*(c.latent_mean_and_variance(X) for c in ends))
    pd.testing.assert_frame_equal(*(c.history_ for c in ends), check_exact=True)


@pytest.mark.parametrize("name", ["med-rbf", "bayesian-linear"])
def test_files_of_format_version_1_open_whole(name):
    clf = medppl.load(SAVED / f"v1-{name}.medppl")
    expected = json.loads((SAVED / "v1-expected.json").read_text())[name]
    rows = pd.DataFrame(expected["rows"])
    assert_allclose(clf.predict_proba(rows), expected["probabilities"], rtol=1e-7)
    assert_allclose(clf.latent_mean_and_variance(rows)[1], expected["variances"], rtol=1e-7)
    assert medppl.sample(clf, "exact", draws=5, prior=True)["prior"]["theta"].size
    assert len(clf.partial_fit(rows, ["no", "yes", None]).history_) == expected["batches"] + 1


@pytest.fixture
def saved(rng, tmp_path):
    medppl.BayesianSVC("rbf").fit(*blobs(rng, 12, 2)).save(tmp_path / "model")
    return tmp_path / "model"


def test_damage_is_refused_or_harmless(rng, saved):
    original, X = saved.read_bytes(), rng.normal(size=(5, 2))
    expected = medppl.load(saved).predict_proba(X)
    for length in rng.integers(len(original), size=50):
        saved.write_bytes(original[:length])
        with pytest.raises(ValueError, match="damaged"):
            medppl.load(saved)
    for position in rng.integers(len(original), size=400):
        altered = bytearray(original)
        altered[position] ^= 1 << rng.integers(8)
        saved.write_bytes(altered)
        try:
            clf = medppl.load(saved)
        except ValueError:
            continue
        assert_array_equal(clf.predict_proba(X), expected)  # as when a timestamp was hit


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version": 1', b'"version": 2', "newer"),
        (b'"medppl"', b'"other"', "not a medppl"),
        (b'"degree": 3', b'"degree": 4', "checksum"),
    ],
)
def test_an_edited_manifest_is_refused(saved, old, new, message):
    with zipfile.ZipFile(saved) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(saved, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))
    with pytest.raises(ValueError, match=message):
        medppl.load(saved)


def test_a_failed_save_keeps_the_old_file(rng, saved, monkeypatch):
    original, clf = saved.read_bytes(), medppl.MEDClassifier().fit(*blobs(rng, 12, 2))

    def full_disk(*arguments, **options):
        raise OSError("no space left")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="no space"):
        clf.save(saved)
    assert saved.read_bytes() == original
    assert list(saved.parent.iterdir()) == [saved]


def test_a_callable_kernel_pickles_but_is_not_saved(rng, tmp_path, Classifier):
    X, y = blobs(rng, 30, 2)
    clf = Classifier(laplacian_kernel).fit(X, y)
    assert_array_equal(pickle.loads(pickle.dumps(clf)).predict_proba(X), clf.predict_proba(X))
    with pytest.raises(ValueError, match="callable kernel"):
        clf.save(tmp_path / "model")
