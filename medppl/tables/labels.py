"""Labels as people have them, turned into class numbers with −1 for "no label"."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import column_or_1d

MARKER_WORDS = {"nan", "none", "<na>", "na", "n/a", "#n/a", "null", "nat", "?", "-1", "-1.0"}


def read_labels(y: Any, unlabeled: Any = "auto") -> tuple[np.ndarray, list[Any]]:
    """Each row's position among the distinct labels, or −1 if it has none; and those labels.

    NaN, None, `pd.NA`, a masked entry, a blank string and the marker `unlabeled` mean no label.
    """
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    # NumPy would turn a nullable integer or boolean column into floats, and drop a mask.
    if np.ma.isMaskedArray(y) or not isinstance(getattr(y, "dtype", None), np.dtype):
        y = y.to_list() if hasattr(y, "to_list") else y.tolist() if hasattr(y, "tolist") else y
    values = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
    if values.ndim != 1:
        values = column_or_1d(values, warn=True)
    codes, found = pd.factorize(values)
    marker = None if _is_auto(unlabeled) else unlabeled
    real = np.array([not _is_blank(label, marker) for label in found.tolist()], dtype=bool)
    positions = np.append(np.where(real, np.cumsum(real) - 1, -1), -1)
    return positions[codes], found[real].tolist()


def find_classes(labels: list[Any], unlabeled: Any, declared: bool) -> np.ndarray:
    """The sorted classes, refusing labels that may stand for "no label" or for one another."""
    if _is_auto(unlabeled) and (doubt := _phantom(labels)):
        if not declared:
            raise ValueError(doubt)
        warnings.warn(doubt, stacklevel=4)
    numbers = [label for label in labels if isinstance(label, Real)]
    if 0 < len(numbers) < len(labels):
        raise ValueError(f"Unknown label type: y mixes numbers and other values: {labels[:6]}.")
    if fractional := [label for label in numbers if not float(label).is_integer()]:
        raise ValueError(f"Unknown label type: continuous. y holds {fractional[0]}, not a class.")
    if len(labels) < 2:
        raise ValueError(
            f"At least two classes are needed, but there is {'one class' if labels else 'no label'}"
            f" in {'classes' if declared else 'y'}. To start a stream from such a batch, name "
            "every class: partial_fit(X, y, classes=[...])."
        )
    return np.array(sorted(labels))


def refuse_phantoms(labels: list[Any], classes: np.ndarray, unlabeled: Any) -> None:
    """Refuse test labels beyond the known classes that may stand for "no label"."""
    together = list({*labels, *classes.tolist()})
    if _is_auto(unlabeled) and len(together) > len(classes) and (doubt := _phantom(together)):
        raise ValueError(doubt)


def encode(codes: np.ndarray, labels: list[Any], classes: np.ndarray) -> np.ndarray:
    """The output of `read_labels` as positions in `classes`."""
    position = {label: index for index, label in enumerate(classes.tolist())}
    for code, label in enumerate(labels):
        if label not in position:
            raise ValueError(
                f"Row {np.argmax(codes == code)} has the label {label!r}, which is not among the "
                f"classes {classes.tolist()}. Name every class in the first partial_fit, or pass "
                f"unlabeled={label!r} if it marks a missing label."
            )
    return np.array([position[label] for label in labels] + [-1])[codes]


def signs(codes: np.ndarray, n_classes: int) -> np.ndarray:
    """±1 for one class against the rest: a row per class, or of two classes the second's."""
    return np.where(codes == np.arange(n_classes)[int(n_classes == 2) :, None], 1.0, -1.0)


def _is_auto(unlabeled: Any) -> bool:
    return isinstance(unlabeled, str) and unlabeled == "auto"


def _is_blank(label: Any, marker: Any) -> bool:
    if isinstance(label, str):
        return not label.strip() or (marker is not None and label == str(marker))
    return marker is not None and label == marker


def _phantom(labels: list[Any]) -> str | None:
    """Why one of the labels may not be a class, if there is a reason."""
    words = [label for label in labels if isinstance(label, str)]
    suspects: list[Any] = [word for word in words if word.strip().lower() in MARKER_WORDS]
    if -1 in labels and all(not isinstance(x, Real) or x == -1 or float(x) >= 0 for x in labels):
        suspects.append(-1)
    if suspects and len(labels) > 2:
        return (
            f"The label {suspects[0]!r} looks like a marker for unlabelled rows. Pass "
            f"unlabeled={suspects[0]!r} if it is one, or unlabeled=None if it is a class."
        )
    seen: dict[str, str] = {}
    for word in words:
        if (twin := seen.setdefault(word.strip(), word)) != word:
            return (
                f"The labels {twin!r} and {word!r} differ only in spaces. Strip them, or pass "
                "unlabeled=None to keep both as classes."
            )
    return None
