import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from medppl import BayesianSVC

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
    clf, clean = BayesianSVC().fit(X, y), BayesianSVC().fit(X, np.array(pattern(0, 1, np.nan)))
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
    with pytest.raises(ValueError, match="row 1, column 'count'"):
        clf.predict(frame.with_columns(count=pl.Series([0, None, 2, 3, 4, 5, 6])))
