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
from inspect import isabstract
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal
from saved import make_terms
from saved.make import MODELS, batch
from scipy import sparse
from sklearn.metrics.pairwise import laplacian_kernel

import medppl
from medppl import BayesianSVC, MEDClassifier
from medppl.ep.posteriors import Diagonal, Grouped, fit_ep
from medppl.ep.sweeps import TOLERANCE
from medppl.storage import archive, files, format1
from medppl.stream.memory import Memory
from medppl.terms.base import Term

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


def assert_alike(one, other, path="state"):
    """Every field at every depth, so that one which the format lacks cannot pass unnoticed."""
    if isinstance(one, Memory):  # how its rows are parted is no part of the model
        one = one.keeping(one.kept)
        other = other.keeping(other.kept)
    if dataclasses.is_dataclass(one) or hasattr(one, "_fields"):
        assert type(one) is type(other), path
        for name in getattr(one, "_fields", None) or [f.name for f in dataclasses.fields(one)]:
            assert_alike(getattr(one, name), getattr(other, name), f"{path}.{name}")
    elif isinstance(one, dict):
        assert_alike(list(one.items()), list(other.items()), path)
    elif isinstance(one, tuple | list):
        assert type(one) is type(other), path
        for i, pair in enumerate(zip(one, other, strict=True)):
            assert_alike(*pair, f"{path}[{i}]")
    elif sparse.issparse(one):
        assert_array_equal(one.toarray(), other.toarray(), path, strict=True)
    else:
        assert_array_equal(one, other, path, strict=isinstance(one, np.ndarray))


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
        assert_alike(resumed.state_, unbroken.state_)
    assert resumed.get_params() == unbroken.get_params()
    assert_same(resumed, unbroken, X)


@pytest.mark.filterwarnings("ignore::UserWarning")  # of the far cell
@pytest.mark.parametrize("name", make_terms.MODELS)
def test_every_kind_of_term_resumes_as_if_unbroken(name, tmp_path):
    unbroken = make_terms.fitted(name)
    resumed = reopened(unbroken, tmp_path)
    for seed in (50, 51):
        for clf in (unbroken, resumed):
            clf.partial_fit(**make_terms.batch(name, seed, n=10))
        resumed = reopened(resumed, tmp_path)
        assert_alike(resumed.state_, unbroken.state_)
    assert resumed.get_params() == unbroken.get_params()
    assert_same(resumed, unbroken, make_terms.rows_to_predict(name))
    pd.testing.assert_frame_equal(resumed.summary(), unbroken.summary(), check_exact=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_those_streams_hold_every_kind_of_term_and_take_new_levels_in_passing():
    def kinds(base):
        return {each for kind in base.__subclasses__() for each in (kind, *kinds(kind))}

    clf = make_terms.fitted("grouped")
    before = clf.state_
    after = clf.partial_fit(**make_terms.batch("grouped", 50, n=10)).state_
    terms = after.features.terms
    assert {type(term) for term in terms.all} == {k for k in kinds(Term) if not isabstract(k)}
    assert isinstance(after.posterior, Grouped)
    assert after.last_fit is before.last_fit
    assert len(terms.groups) > len(before.features.terms.groups)


def test_a_class_that_joins_and_a_platt_slope_survive(rng, tmp_path):
    X = rng.normal(size=(200, 2))
    clf = BayesianSVC(prior_sd=0.1).fit(X, (X[:, 0] + rng.normal(size=200) > 0).astype(int))
    assert clf.state_.likelihood.slope > 1
    assert_alike(reopened(clf, tmp_path).state_, clf.state_)
    clf.partial_fit(-X[:5], [2] * 5)
    assert_alike(reopened(clf, tmp_path).state_, clf.state_)


@pytest.mark.parametrize("collection", [list, tuple, set, pd.Index, np.array])
def test_columns_may_be_named_in_any_collection(rng, tmp_path, collection):
    X = pd.DataFrame({"age": rng.normal(size=30), "ward": rng.integers(3, size=30)})
    clf = BayesianSVC(pooled=collection(["ward"])).fit(X, np.arange(30) % 2)
    assert list(reopened(clf, tmp_path).pooled) == ["ward"]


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
    # No file holds the correction to a logistic variance: an EP run finds it, to EP's tolerance.
    # The probabilities pin the variance that is stored.
    tolerance = TOLERANCE if clf.margin == "logistic" else 1e-7
    state = clf.state_
    if isinstance(state.posterior, Diagonal):  # what these files' release reported was this form's
        mean, variance = (each[:, 0] for each in state.posterior.scores(state.features(X)))
        tolerance = 1e-7
    assert_allclose(mean, expected["mean"], rtol=1e-7)
    assert_allclose(variance, expected["variance"], tolerance)
    assert_allclose(clf.predict_proba(X), expected["probabilities"], rtol=1e-7)
    assert clf.history_[list(expected["history"])].to_dict("list") == expected["history"]

    again = reopened(clf, tmp_path)
    assert_alike(again.state_, state)
    for each in (clf, again):
        each.partial_fit(*batch(form, classes, share, 50))
    assert_same(clf, reopened(again, tmp_path), X)
    assert clf.state_.inputs.options == state.inputs.options
    assert len(clf.history_) == n_batches + 1
    assert clf.score(*batch(form, classes, 1.0, 51, n=200)) > 0.75


@pytest.mark.parametrize("name", ["warm-up", "smoothed-warm-up"])
def test_the_rows_of_an_old_warm_up_give_its_posterior(name):
    state = medppl.load(SAVED / "v1" / f"BayesianSVC-{name}.medppl").state_
    kept = state.review.kept
    prior = state.prior.gaussian(state.features, kept.labels)
    again, _ = fit_ep(prior, kept.features(state.features), kept.labels)
    assert np.abs((again.mean - state.posterior.mean) / np.sqrt(again.variance)).max() < 0.05


@pytest.mark.parametrize("name", ["warm-up", "smoothed-warm-up"])
def test_an_old_warm_up_refits_at_the_next_batch(name):
    _, classes, form, n_batches, share = MODELS[name]
    old = medppl.load(SAVED / "v1" / f"BayesianSVC-{name}.medppl")
    old.partial_fit(*batch(form, classes, share, n_batches))
    fresh = BayesianSVC(**old.get_params())
    for seed in range(n_batches + 1):
        fresh.partial_fit(*batch(form, classes, share, seed), classes=classes)
    X, _ = batch(form, classes, share, 99)
    assert_allclose(old.predict_proba(X), fresh.predict_proba(X), atol=0.02)


def test_an_old_column_that_never_varied_can_still_be_learned():
    """0.1.0 wrote the file from rows whose last column was always 0."""
    clf = medppl.load(SAVED / "constant-column-v1.medppl")
    X = np.zeros((40, 2))
    X[::2, 1] = 1
    assert np.ptp(clf.predict_proba(X)[:, 1]) == 0
    clf.partial_fit(X, X[:, 1].astype(int))
    assert_array_equal(clf.predict(X), X[:, 1])


def test_old_rows_come_back_with_their_ties(rng):
    rows = rng.choice([0, 0, 1, 0.3], size=(50, 20))
    centre, weight = rows.mean(axis=0), 1 / rows.std(axis=0)
    assert_array_equal(format1._unscaled((rows - centre) * weight, centre, weight), rows)


def words_in(node):
    """The keys of a manifest, and its kinds."""
    if isinstance(node, list):
        return {word for item in node for word in words_in(item)}
    if not isinstance(node, dict):
        return set()
    return {*node, node.get("kind", "kind")} | words_in(list(node.values()))


def test_every_key_of_the_format_is_written_down(tmp_path):
    page = (SAVED.parent.parent / "docs" / "saving.md").read_text(encoding="utf-8")
    described = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    for path in SAVED.glob("*/*.medppl"):
        medppl.load(path).save(tmp_path / "model")
        with (tmp_path / "model").open("rb") as file:
            manifest = archive.read(file, files.VERSION)
        del manifest["parameters"], manifest["model"]["settings"]
        words = {word for each in words_in(manifest) for word in re.findall(r"[^\W\d]\w*", each)}
        assert words <= described, path.name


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
        (b'"version": 3', b'"version": 4', "newer"),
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
