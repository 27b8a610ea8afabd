import dataclasses
import datetime as dt
import enum
import io
import json
import os
import pickle
import re
import tracemalloc
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal
from saved.make import MODELS, batch
from scipy import sparse
from sklearn.metrics.pairwise import laplacian_kernel

import medppl
from medppl import BayesianSVC, MEDClassifier
from medppl.ep.posteriors import fit_ep
from medppl.storage import archive, format1

SAVED = Path(__file__).parent / "saved"
FILES = sorted(SAVED.glob("v*/*.medppl"))
Arm = enum.Enum("Arm", ["placebo", "drug"])


def reopened(clf, folder):
    clf.save(folder / "model")
    return medppl.load(folder / "model")


def assert_same(one, other, X):
    assert_array_equal(one.predict_proba(X), other.predict_proba(X))
    assert_array_equal(one.latent_mean_and_variance(X), other.latent_mean_and_variance(X))
    pd.testing.assert_frame_equal(one.history_, other.history_, check_exact=True)


def raw_frame(X):
    frame = pd.DataFrame(X, index=pd.date_range("2024", periods=len(X), tz="Europe/Oslo"))
    frame[1] = frame[1].where(frame[2] < 1)
    return frame.assign(
        site=pd.cut(X[:, 3], 4), ward=np.where(X[:, 4] > 0, "N", "S"), at=frame.index
    )


STREAMS = {
    "frame": (BayesianSVC, {"priors": {0: (0.1, 1.0)}, "class_weight": {1: 2.0}}, raw_frame, 2),
    "softmax": (BayesianSVC, {"beta": 0.1}, np.asfortranarray, 3),
    "rbf": (BayesianSVC, {"kernel": "rbf", "beta": 0.1}, raw_frame, 2),
    "hinge": (BayesianSVC, {"kernel": "poly", "margin": "exponential"}, np.array, 3),
    "sparse": (BayesianSVC, {"max_rank": 2, "beta": 0}, sparse.csr_array, 3),
    "drift": (BayesianSVC, {"forgetting": "auto", "beta": 0}, np.array, 2),
    "thinned": (BayesianSVC, {"memory_mb": 0.004, "beta": 0}, np.array, 2),
    "med": (MEDClassifier, {"margin": "gaussian", "warmup_rows": 50}, raw_frame, 3),
    "med rbf": (MEDClassifier, {"kernel": "rbf", "beta": 0.1, "warmup_rows": 50}, np.array, 3),
    "med sparse": (MEDClassifier, {"max_rank": 2, "warmup_rows": 50}, sparse.csr_array, 2),
}


@pytest.mark.parametrize(("kind", "settings", "form", "n_classes"), STREAMS.values(), ids=STREAMS)
def test_a_stream_resumed_at_every_batch_equals_an_unbroken_one(
    rng, tmp_path, kind, settings, form, n_classes
):
    y = rng.integers(n_classes, size=180)
    X = form(rng.normal(size=(180, 6)) + (y[:, None] == np.arange(6)))
    y = np.where(rng.random(180) < 0.7, y, np.nan)
    unbroken, resumed = (kind(**{"max_rank": 25} | settings) for _ in range(2))
    for start in range(0, 180, 30):
        for clf in (unbroken, resumed):
            clf.partial_fit(X[start : start + 30], y[start : start + 30])
        resumed = reopened(resumed, tmp_path)
    assert resumed.get_params() == unbroken.get_params()
    assert_same(resumed, unbroken, X)


def test_a_generator_and_a_pending_setting_survive(rng, tmp_path):
    X, y = blobs(rng, 60, 2, labelled=0.5)
    clf = BayesianSVC(random_state=rng).fit(X[:30], y[:30]).set_params(prior_sd=0.1)
    ends = [each.partial_fit(X[30:], y[30:]) for each in (reopened(clf, tmp_path), clf)]
    assert_same(*ends, X)
    assert ends[0].settings_["prior_sd"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    "pair",
    [
        np.array(["2020", "2021"], "M8[ns]"),
        list(pd.date_range("2020", periods=2, tz="Asia/Tokyo")),
        [dt.date(2020, 1, 1), dt.date(2021, 1, 1)],
        pd.to_timedelta([1, 2], "D").to_numpy(),
        list(pd.period_range("2020", periods=2, freq="Q")),
        list(pd.interval_range(0, 2)),
        list(Arm),
        [(0, "b"), (1, "a")],
        [uuid.UUID(int=1), uuid.UUID(int=2)],
        [b"no", b"yes"],
    ],
)
def test_labels_and_names_come_back_as_they_went_in(tmp_path, pair):
    y = pd.Series(list(pair) * 3)
    X = pd.DataFrame({("dose", 1): [0.0, 1.0] * 3}).set_axis(pd.Index(y, tupleize_cols=False))
    back = reopened(BayesianSVC().fit(X, y.to_numpy()), tmp_path).predict(X)
    assert [(type(each), each) for each in back[:2]] == [(type(each), each) for each in pair]


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_every_version_opens_whole_resumes_and_saves_again(path, tmp_path):
    _, classes, form, n_batches, share = MODELS[path.stem.partition("-")[2]]
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    clf, (X, _) = medppl.load(path), batch(form, classes, share, 99, n=4)
    assert repr(clf.classes_.tolist()) == repr(classes)
    mean, variance = clf.latent_mean_and_variance(X)
    assert_allclose(mean, expected["mean"], rtol=1e-7)
    # No file holds the correction to a logistic variance: an EP run finds it, to EP's tolerance.
    # The probabilities pin the variance that is stored.
    assert_allclose(variance, expected["variance"], 5e-3 if clf.margin == "logistic" else 1e-7)
    assert_allclose(clf.predict_proba(X), expected["probabilities"], rtol=1e-7)
    assert clf.history_[list(expected["history"])].to_dict("list") == expected["history"]

    again = reopened(clf, tmp_path)
    for each in (clf, again):
        each.partial_fit(*batch(form, classes, share, 50))
    assert_same(clf, reopened(again, tmp_path), X)
    assert len(clf.history_) == n_batches + 1
    assert clf.score(*batch(form, classes, 1.0, 51, n=200)) > 0.75


@pytest.mark.parametrize("name", ["warm-up", "smoothed-warm-up"])
def test_the_rows_of_an_old_warm_up_give_its_posterior(name):
    state = medppl.load(SAVED / "v1" / f"BayesianSVC-{name}.medppl").state_
    evidence = state.review[0]
    prior = state.inherited or state.prior.gaussian(state.features, evidence.labels)
    again, _ = fit_ep(prior, state.features.of_encoded(evidence.sample.columns), evidence.labels)
    assert np.abs((again.mean - state.posterior.mean) / np.sqrt(again.variance)).max() < 0.05


def test_old_rows_come_back_with_their_ties(rng):
    rows = rng.choice([0, 0, 1, 0.3], size=(50, 20))
    centre, weight = rows.mean(axis=0), 1 / rows.std(axis=0)
    assert_array_equal(format1._unscaled((rows - centre) * weight, centre, weight), rows)


def test_the_schema_covers_every_field_and_is_written_down():
    page = (SAVED.parent.parent / "docs" / "saving.md").read_text(encoding="utf-8")
    for name, (kind, keys) in format2.PARTS.items():
        fields = getattr(kind, "_fields", None) or [f.name for f in dataclasses.fields(kind)]
        assert sorted(keys.values()) == sorted(fields), name
        row = next(line for line in page.splitlines() if line.startswith(f"| {name} |"))
        assert set(re.findall(r"`(\w+)`", row)) >= set(keys), name


@pytest.fixture
def saved(rng, tmp_path):
    BayesianSVC("rbf").fit(*blobs(rng, 12, 2)).save(tmp_path / "model")
    return tmp_path / "model"


def rewritten(path, edit, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as file:
        members = {name: edit(name, file.read(name)) for name in file.namelist()}
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, content in members.items():
            file.writestr(name, content or archive._checksum(file))


def test_damage_is_refused_or_harmless(rng, saved):
    original, X = saved.read_bytes(), rng.normal(size=(5, 2))
    expected = medppl.load(saved).predict_proba(X)
    for length in rng.integers(len(original), size=50):
        saved.write_bytes(original[:length])
        with pytest.raises(ValueError, match="damaged"):
            medppl.load(saved)
    for position in rng.integers(len(original), size=300):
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
        (b'"version": 2', b'"version": 3', "newer"),
        (b'"medppl"', b'"other"', "not a medppl"),
        (b'"degree": 3', b'"degree": 4', "checksum"),
    ],
)
def test_an_edited_manifest_is_refused(saved, old, new, message):
    rewritten(saved, lambda _, content: content.replace(old, new))
    with pytest.raises(ValueError, match=message):
        medppl.load(saved)


@pytest.mark.parametrize("fault", ["unpacks to more", "declares an array"])
def test_a_small_file_that_claims_to_be_huge_is_refused_cheaply(saved, fault):
    if fault == "unpacks to more":
        padding = {"manifest.json": b" " * 2**24}
        rewritten(saved, lambda name, old: old + padding.get(name, b""), zipfile.ZIP_DEFLATED)
    else:
        header = {"descr": "<f8", "fortran_order": False, "shape": (2**27,)}
        np.lib.format.write_array_header_1_0(huge := io.BytesIO(), header)
        rewritten(saved, {"0.npy": huge.getvalue(), "checksum": b""}.get)
    tracemalloc.start()
    with pytest.raises(ValueError, match=fault):
        medppl.load(saved)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


@pytest.mark.skipif(os.name != "posix", reason="permission bits")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_file_keeps_its_permissions(saved, mode):
    saved.chmod(mode)
    medppl.load(saved).save(saved)
    assert saved.stat().st_mode & 0o777 == mode


def test_a_failed_save_keeps_the_old_file(rng, saved, monkeypatch):
    original, clf = saved.read_bytes(), MEDClassifier().fit(*blobs(rng, 12, 2))

    def full_disk(*arguments, **options):
        raise OSError("no space left")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="no space"):
        clf.save(saved)
    assert saved.read_bytes() == original
    assert list(saved.parent.iterdir()) == [saved]


def test_what_could_not_be_loaded_is_refused_at_save(rng, tmp_path, Classifier):
    X, y = blobs(rng, 30, 2)
    local = list(enum.Enum("Local", ["a", "b"]))
    for clf, message in [
        (Classifier(laplacian_kernel).fit(X, y), "callable kernel"),
        (type(Classifier.__name__, (Classifier,), {})().fit(X, y), "a subclass"),
        (Classifier().fit(X, [local[int(each > 0)] for each in y]), "Local"),
    ]:
        with pytest.raises(ValueError, match=message):
            clf.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    clf = Classifier(laplacian_kernel).fit(X, y)
    assert_same(pickle.loads(pickle.dumps(clf)), clf, X)
