"""Labels as people have them, turned into class numbers with −1 for "no label"."""

import datetime as dt
import warnings
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import column_or_1d

from medppl.tables import text
from medppl.tables.frames import check_aligned, declared_categories, only_column

MOST_CLASSES = 1000  # unless they are declared
SHORT = 128  # up to this many labels, plain Python reads them faster than pandas


def read_labels(y: Any, unlabeled: Any = "auto") -> tuple[np.ndarray, list[Any]]:
    """Each row's position among the distinct labels, or −1 if it has none; and those labels.

    NaN, None, `pd.NA`, a masked entry, a blank string and the marker `unlabeled` mean no label.
    """
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    codes, found = _factorized(y)
    marker = None if _is_auto(unlabeled) else unlabeled
    real = [code for code, label in enumerate(found) if not _is_blank(label, marker)]
    if len(real) == len(found):
        return codes, found
    position = np.full(len(found) + 1, -1)
    position[real] = np.arange(len(real))
    return position[codes], [found[code] for code in real]


def labels_of(X: Any, n_rows: int, y: Any, unlabeled: Any) -> tuple[np.ndarray, list[Any]]:
    """`read_labels`, refused unless y goes row by row with the table X."""
    codes, found = read_labels(y, unlabeled)
    if len(codes) != n_rows:
        raise ValueError(
            f"X has {n_rows} rows but y has {len(codes)}; mark missing labels with NaN."
        )
    check_aligned(X, y, "y")
    return codes, found


def declared_order(y: Any) -> list[Any] | None:
    """The order in which y's type declares its classes, or None if it declares none.

    That type is a pandas Categorical, a Polars Enum, an ordered Arrow dictionary or a Python enum.
    The list may hold values that are no class, so find the classes in it with `positions`.
    """
    y = only_column(y)
    categories = declared_categories(y)
    if categories is not None:
        return categories
    if isinstance(y, list | tuple) or getattr(y, "dtype", None) == np.dtype(object):
        return _enum_members(read_labels(y)[1])
    return None


def as_list(labels: np.ndarray) -> list[Any]:
    """Like `tolist`, which would turn dates in nanoseconds into integers."""
    return list(labels) if labels.dtype.kind in "mM" else labels.tolist()


def find_classes(
    labels: list[Any], unlabeled: Any, declared: bool, n_labelled: int | None = None
) -> np.ndarray:
    """The sorted classes, refusing labels that may stand for "no label" or for one another.

    `n_labelled`, the count of rows that hold these labels, lets it tell IDs from classes.
    """
    if not declared:
        _refuse_ids(labels, len(labels), n_labelled)
    doubt = _phantom(labels, [], unlabeled)
    if doubt:
        if not declared:
            raise ValueError(doubt)
        warnings.warn(doubt, stacklevel=4)
    classes = _sorted(labels)
    if len(classes) < 2:
        raise ValueError(
            f"At least two classes are needed, but there is {'one class' if labels else 'no label'}"
            f" in {'classes' if declared else 'y'}. To start a stream from such a batch, name "
            "every class: partial_fit(X, y, classes=[...])."
        )
    return classes


def joined(
    classes: np.ndarray, labels: list[Any], unlabeled: Any, n_labelled: int | None = None
) -> np.ndarray:
    """The sorted classes with a batch's new ones; `classes` itself if there are none."""
    new = _not_among(labels, classes)
    if not new:
        return classes
    known = as_list(classes)
    _refuse_ids(new, len(known) + len(new), n_labelled)
    doubt = _phantom(new, known, unlabeled)
    if doubt:
        raise ValueError(doubt)
    if classes.dtype.kind in "iu":  # a gap turns a batch's integers into floats
        new = [int(x) if isinstance(x, float) and x.is_integer() else x for x in new]
    return _sorted(known + new)


def refuse_phantoms(labels: list[Any], classes: np.ndarray, unlabeled: Any) -> None:
    """Refuse test labels beyond the known classes that may stand for "no label" or for a class."""
    doubt = _phantom(_not_among(labels, classes), as_list(classes), unlabeled)
    if doubt:
        raise ValueError(doubt)


def positions(labels: list[Any], classes: np.ndarray) -> list[int]:
    """Where each label stands in `classes`, or −1."""
    place = {_key(label): index for index, label in enumerate(as_list(classes))}
    return [place.get(_key(label), -1) for label in labels]


def are_all(labels: list[Any], classes: np.ndarray) -> bool:
    """Whether the labels are the classes, in any order."""
    known = as_list(classes)
    return labels == known or sorted(positions(labels, classes)) == [*range(len(known))]


def encode(codes: np.ndarray, labels: list[Any], classes: np.ndarray) -> np.ndarray:
    """The output of `read_labels` as positions in `classes`."""
    places = positions(labels, classes)
    if -1 in places:
        code = places.index(-1)
        raise ValueError(
            f"Row {np.argmax(codes == code)} has the label {labels[code]!r}, which is not among the"
            f" classes {as_list(classes)}. Name every class in the first partial_fit, or pass "
            f"unlabeled={labels[code]!r} if it marks a missing label."
        )
    return np.array([*places, -1])[codes]


def signs(codes: np.ndarray, n_classes: int) -> np.ndarray:
    """±1 for one class against the rest: a row per class, or of two classes the second's."""
    positives = np.array([1]) if n_classes == 2 else np.arange(n_classes)
    return np.where(codes == positives[:, None], 1.0, -1.0)


def _not_among(labels: list[Any], classes: np.ndarray) -> list[Any]:
    places = positions(labels, classes)
    return [label for label, place in zip(labels, places, strict=True) if place < 0]


def _enum_members(labels: list[Any]) -> list[Any] | None:
    """All members of the one enum that the labels come from, if there is one."""
    if len(set(map(type, labels))) != 1 or not isinstance(labels[0], Enum):
        return None
    return list(dict.fromkeys(type(labels[0]).__members__.values()))


def _is_auto(unlabeled: Any) -> bool:
    return isinstance(unlabeled, str) and unlabeled == "auto"


def _is_blank(label: Any, marker: Any) -> bool:
    if isinstance(label, str):
        return not label.strip() or (marker is not None and label == str(marker))
    return marker is not None and label == marker


def _factorized(y: Any) -> tuple[np.ndarray, list[Any]]:
    """`pandas.factorize`, whose overhead would be much of a short batch's time."""
    is_plain = type(y) is list or (
        type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biufU"
    )
    if is_plain and len(y) <= SHORT:
        labels = y if isinstance(y, list) else y.tolist()
        if set(map(type, labels)) <= {str, int, float, bool}:
            found = [x for x in dict.fromkeys(labels) if x == x]  # all but NaN
            place = {x: k for k, x in enumerate(found)}
            return np.array([place.get(x, -1) for x in labels], dtype=np.intp), found
    codes, uniques = pd.factorize(_vector(y))
    return codes, as_list(uniques)


def _vector(y: Any) -> np.ndarray:
    y = only_column(y)
    if isinstance(getattr(y, "dtype", None), pd.StringDtype):
        return np.asarray(y, dtype=object)
    # NumPy would turn a nullable integer or boolean column into floats, and drop a mask.
    if np.ma.isMaskedArray(y) or not isinstance(getattr(y, "dtype", None), np.dtype):
        method = next((m for m in ("to_pylist", "to_list", "tolist") if hasattr(y, m)), None)
        y = getattr(y, method)() if method else y
    if not isinstance(y, list | tuple):
        values = np.asarray(y)
    elif any(isinstance(label, tuple) and len(label) > 1 for label in y):
        values = np.fromiter(y, dtype=object)
    else:
        values = np.array(y, dtype=object)
    return values if values.ndim == 1 else column_or_1d(values, warn=True)


def _key(label: Any) -> Any:
    """One key for a moment or a duration, whatever its type and resolution."""
    if type(label) in (str, int, float):
        return label
    if isinstance(label, np.datetime64 | dt.date):
        return pd.Timestamp(label)
    return pd.Timedelta(label) if isinstance(label, np.timedelta64) else label


def _sorted(labels: list[Any]) -> np.ndarray:
    """The labels in order, in an array that gives each back as it is."""
    numbers = [x for x in labels if isinstance(_key(x), Real | np.bool_)]
    if 0 < len(numbers) < len(labels):
        raise ValueError(f"Unknown label type: y mixes numbers and other values: {labels[:6]}.")
    fractional = [x for x in numbers if isinstance(x, float | np.floating) and x % 1 != 0]
    if fractional:
        raise ValueError(f"Unknown label type: continuous. y holds {fractional[0]}, not a class.")
    try:
        labels = sorted(labels, key=_key)
    except TypeError:
        members = _enum_members(labels)
        if members is None:
            raise ValueError(f"Unknown label type: {labels[:6]} cannot be sorted.") from None
        labels = [member for member in members if member in labels]
    plain = all(type(x) in (str, int, float, bool) or isinstance(x, np.generic) for x in labels)
    return np.array(labels) if plain else np.fromiter(labels, dtype=object)


def _refuse_ids(new: list[Any], n_classes: int, n_labelled: int | None) -> None:
    seldom_repeat = n_labelled is not None and len(new) > max(text.FEW_ROWS, n_labelled / 2)
    if seldom_repeat or n_classes > MOST_CLASSES:
        raise ValueError(
            f"Unknown label type: y has {n_classes:,} distinct values, such as {new[:3]}, as IDs "
            "or a continuous outcome would. If they are classes, name them all with classes=[...]."
        )


def _phantom(new: list[Any], known: list[Any], unlabeled: Any) -> str | None:
    """Why one of the new labels may not be a class, if there is a reason."""
    if unlabeled is None:
        return None
    labels = known + new
    suspects: list[Any] = [x for x in new if isinstance(x, str) and text.folded(x) in text.MARKERS]
    negatives = [x for x in labels if isinstance(x, Real) and text.spelling(x).startswith("-")]
    if negatives == [-1] and -1 in new:
        suspects.append(-1)
    if suspects and len(labels) > 2 and _is_auto(unlabeled):
        return _marker_message(suspects)
    for twin, label in text.twins(known, new):
        return _twins_message(twin, label, unlabeled)
    return None


def _marker_message(suspects: list[Any]) -> str:
    if len(suspects) == 1:
        return (
            f"The label {suspects[0]!r} looks like a marker for unlabelled rows. Pass "
            f"unlabeled={suspects[0]!r} if it is one, or unlabeled=None if it is a class."
        )
    # `unlabeled` names one marker, and would leave the others as classes.
    return (
        f"Each of the labels {suspects} looks like a marker for unlabelled rows. Replace those "
        "that are markers with None, and pass unlabeled=None if any is a class."
    )


def _twins_message(twin: Any, label: Any, unlabeled: Any) -> str:
    if not (isinstance(twin, str) and isinstance(label, str)):
        return f"The labels {twin!r} and {label!r} differ only in type. Give all labels one type."
    how = "spaces" if twin.split() == label.split() else "case or typing"
    step = "pass" if _is_auto(unlabeled) else f"replace {unlabeled!r} in y with None and pass"
    return (
        f"The labels {twin!r} and {label!r} differ only in {how}. Spell them alike, or {step} "
        "unlabeled=None to keep both as classes."
    )
