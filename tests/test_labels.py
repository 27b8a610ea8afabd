import datetime as dt
import enum

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

from medppl import BayesianSVC, LabelledKFold
from medppl.tables import labels

X = np.array([[0.0], [0.2], [0.4], [0.9], [2.0], [2.3], [1.4]])


def pattern(low, high, missing):
    return [low, low, missing, low, high, high, missing]


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (pattern("a", "b", None), ["a", "b"]),
        (pattern("a", "b", np.nan), ["a", "b"]),
        (pattern("a", "b", pd.NA), ["a", "b"]),
        (np.array(pattern("a", "b", " ")), ["a", "b"]),
        (pattern(-1, 1, None), [-1, 1]),
        (np.ma.masked_equal(pattern(0, 1, 9), 9), [0, 1]),
        (pd.Series(pattern("a", "b", None)), ["a", "b"]),
        (pd.Series(pattern("a", "b", None), dtype="string"), ["a", "b"]),
        (pd.Series(pattern("a", "b", None), dtype="category"), ["a", "b"]),
        (pd.Categorical(pattern(3, 4, None), categories=[3, 4, 5]), [3, 4]),
        (pd.Series(pattern(False, True, None), dtype="boolean"), [False, True]),
        (pd.Series(pattern(2**60, 2**60 + 1, None), dtype="Int64"), [2**60, 2**60 + 1]),
        (pl.Series(pattern("a", "b", None)), ["a", "b"]),
        (pl.Series(pattern("a", "b", None), dtype=pl.Categorical), ["a", "b"]),
        (pl.Series(pattern(False, True, None)), [False, True]),
        (pl.Series(pattern(1, 2, None)), [1, 2]),
    ],
)
def test_every_form_of_missing_label_gives_the_same_model(y, classes):
    clf = BayesianSVC().fit(X, y)
    clean = BayesianSVC().fit(X, np.array(pattern(0, 1, np.nan)))
    assert repr(clf.classes_.tolist()) == repr(classes)
    assert_array_equal(clf.predict_proba(X), clean.predict_proba(X))
    assert clf.score(X, y) == 1


@pytest.mark.parametrize(
    ("low", "high", "marker"),
    [(0, 1, -1), (1, 2, -1), ("a", "b", -1), ("a", "b", "nan"), ("a", "b", "?"), ("a", "b", "-1")],
)
def test_a_likely_marker_must_be_declared(low, high, marker):
    y = pattern(low, high, marker)
    with pytest.raises(ValueError, match="looks like a marker"):
        BayesianSVC().fit(X, y)
    with pytest.raises(ValueError, match="looks like a marker"):
        BayesianSVC().fit(X, pattern(low, high, None)).score(X, y)
    clf = BayesianSVC(unlabeled=marker).partial_fit(X, y, classes=[low, high, marker])
    assert clf.classes_.tolist() == [low, high]
    assert clf.score(X, y) == 1


def test_minus_one_can_be_a_third_class():
    y = pattern(0, 1, -1)
    assert BayesianSVC(unlabeled=None).fit(X, y).classes_.tolist() == [-1, 0, 1]
    with pytest.warns(UserWarning, match="looks like a marker"):
        assert len(BayesianSVC().partial_fit(X, y, classes=[-1, 0, 1]).classes_) == 3


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (pattern("a", "b", "a "), "differ only in spaces"),
        (pattern("no", "yes", "Yes"), "differ only in case"),
        (pattern("a", 1, None), "mixes"),
        (pattern(0.5, 1, None), "continuous"),
        (pattern("a", "a", None), "one class"),
    ],
)
def test_doubtful_labels_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        BayesianSVC().fit(X, y)


def test_polars_frames_keep_their_names():
    frame = pl.DataFrame({"dose": X[:, 0], "count": range(7)})
    clf = BayesianSVC().fit(frame, pattern(0, 1, None))
    assert clf.feature_names_in_.tolist() == ["dose", "count"]


Arm = enum.Enum("Arm", ["placebo", "drug"])
Grade = enum.StrEnum("Grade", ["high", "low"])
DATES = np.array(["2020", "2021"], "M8[ns]")


@pytest.mark.parametrize(
    "pair",
    [
        DATES,
        DATES - DATES[0],
        list(pd.DatetimeIndex(DATES, tz="Europe/Oslo")),
        [dt.date(2020, 1, 1), dt.date(2021, 1, 1)],
        list(Arm),
        list(Grade),
        [(0, "b"), (1, "a")],
    ],
)
def test_labels_come_back_as_they_went_in(pair):
    y = pair[::-1]
    codes, found = labels.read_labels(y)
    classes = labels.find_classes(found, "auto", declared=False)
    back = classes[labels.encode(codes, found, classes)]
    assert [(type(label), label) for label in back] == [(type(label), label) for label in y]
    assert classes[0] == pair[0]


def test_a_date_is_one_class_in_any_resolution():
    for y in (DATES.astype("M8[s]"), pl.Series(DATES), [dt.date(2020, 1, 1), dt.date(2021, 1, 1)]):
        assert labels.encode(*labels.read_labels(y), DATES).tolist() == [0, 1]


@pytest.mark.parametrize(("n", "repeats"), [(50, 1), (5000, 10)])
def test_ids_are_no_classes_unless_declared(n, repeats):
    with pytest.raises(ValueError, match="as IDs"):
        labels.find_classes(list(range(n)), "auto", False, n * repeats)
    with pytest.raises(ValueError, match="as IDs"):
        labels.joined(np.arange(2), list(range(n)), "auto", n * repeats)
    assert len(labels.find_classes(list(range(n)), "auto", True, n * repeats)) == n


def test_a_late_class_joins_in_order():
    classes = np.array(["b", "d"])
    assert labels.joined(classes, ["d"], "auto") is classes
    assert labels.joined(classes, ["d", "cat"], "auto").tolist() == ["b", "cat", "d"]
    assert repr(labels.joined(np.array([1, 2]), [0.0], "auto").tolist()) == "[0, 1, 2]"


@pytest.mark.parametrize(
    ("classes", "late", "message"),
    [
        (["no", "yes"], "Yes", "only in case"),
        (["no", "yes"], " yes", "only in spaces"),
        (["no", "yes"], "N/A", "marker"),
        ([0, 1], "1", "only in type"),
        (["0", "1"], 1.0, "only in type"),
        ([0, 1], -1, "marker"),
        ([0, 1], 0.5, "continuous"),
    ],
)
def test_a_late_slip_is_no_class(classes, late, message):
    with pytest.raises(ValueError, match=message):
        labels.joined(np.array(classes), [late], "auto")


def test_named_scorers_work_or_the_folds_say_why_not(rng):
    truth = rng.random(60) < 0.5
    rows = rng.normal(size=(60, 1)) + 3 * truth[:, None]
    y = pd.Series(truth, dtype=object)
    y[::7] = None
    with pytest.raises(ValueError, match="unknown format"):  # whatever the estimator and the folds
        roc_auc_score(y.dropna(), rows[y.notna(), 0])
    with pytest.warns(UserWarning, match=r"astype\('boolean'\)"):
        next(LabelledKFold().split(rows, y))
    dates = pd.Series(DATES[truth.astype(int)]).where(y.notna())
    for readable in (y.astype("boolean"), list(y), dates):
        scores = cross_val_score(
            BayesianSVC(), rows, readable, cv=LabelledKFold(2), scoring="roc_auc"
        )
        assert scores.min() > 0.9


def arrow_backed(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


GRADES = ["mild", "grave", "fatal"]
ORDERED = pa.DictionaryArray.from_arrays(pattern(1, 0, None), GRADES, ordered=True)
ENUM = pl.Series("y", pattern("grave", "mild", None), pl.Enum(GRADES))


@pytest.mark.parametrize(
    "y",
    [
        pd.Categorical(ENUM.to_list(), GRADES),
        pd.Series(pd.Categorical(ENUM.to_list(), GRADES, ordered=True)),
        pd.DataFrame({"y": pd.Categorical(ENUM.to_list(), GRADES)}),
        ENUM,
        ENUM.to_frame(),
        ENUM.to_frame().lazy(),
        ORDERED,
        pa.chunked_array([ORDERED]),
        pa.table({"y": ORDERED}),
        arrow_backed(ORDERED),
    ],
    ids=lambda y: type(y).__name__,
)
def test_a_type_can_declare_the_order_of_the_classes(y):
    assert labels.declared_order(y) == GRADES
    codes, found = labels.read_labels(y)
    assert (codes.tolist(), found) == (pattern(0, 1, -1), ["grave", "mild"])


def test_an_enum_declares_an_order_and_plain_labels_do_not():
    Stage = enum.StrEnum("Stage", GRADES)
    members = pattern(Stage.grave, Stage.mild, None)
    for y in (members, np.array(members), pd.Series(members, dtype=object)):
        assert labels.declared_order(y) == list(Stage)
    words = ENUM.to_list()
    unordered = pa.array(words).dictionary_encode()
    for y in (words, pd.Series(words), ENUM.cast(pl.Categorical), unordered, np.arange(3), [None]):
        assert labels.declared_order(y) is None


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (pl.Series(pattern(1, 2, None), dtype=pl.Int128), [1, 2]),
        (pl.Series(pattern(1, 2, None), dtype=pl.Int128).to_frame(), [1, 2]),
        (pa.array(pattern("a", "b", None), pa.string_view()), ["a", "b"]),
        (arrow_backed(pa.array(pattern("a", "b", None), pa.string_view())), ["a", "b"]),
        (arrow_backed(pa.array(pattern(7, 9, None)).dictionary_encode()), [7, 9]),
    ],
)
def test_newer_types_hold_labels(y, classes):
    clf = BayesianSVC().fit(X, y)
    assert repr(clf.classes_.tolist()) == repr(classes)
    assert clf.score(X, y) == 1
