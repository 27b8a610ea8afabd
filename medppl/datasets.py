"""The two papers' experiments, and a way to cut any data into partly labelled batches."""

from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from medppl import checks

ISOLET_SHAPE = 7797, 617
ISOLET_SHORT_PASSES = 144, 168, 183  # passes through the alphabet that lack one recording


class Stream(NamedTuple):
    """Batches (X, y), with NaN for a hidden label, and labelled test rows."""

    batches: list[tuple[np.ndarray, np.ndarray]]
    X_test: np.ndarray
    y_test: np.ndarray


class Shift(NamedTuple):
    """Labelled source rows, and target rows whose labels are for scoring only."""

    X: np.ndarray
    y: np.ndarray
    X_new: np.ndarray
    y_new: np.ndarray


def batches(
    X: Any, y: Any, size: int = 100, labelled: float = 0.1, *, shuffle: bool = True, seed: int = 0
) -> list[tuple[Any, Any]]:
    """Batches of `size` rows in which a random share `labelled`, rounded up, keep their labels.

    X keeps its type. Numeric NumPy labels become floats with NaN, other NumPy labels objects with
    None, and a pandas Series a nullable one.
    """
    from sklearn.utils import _safe_indexing, indexable  # public, despite the underscore

    from medppl.tables.frames import check_aligned

    X, y = indexable(X, y)
    check_aligned(X, y, "y")
    checks.count("size", size)
    checks.share("labelled", labelled)
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(y)) if shuffle else np.arange(len(y))
    parts = [order[start : start + size] for start in range(0, len(y), size)]
    return [(_safe_indexing(X, i), _hide(_safe_indexing(y, i), labelled, rng)) for i in parts]


def categorical_stream(n_batches: int = 30, *, seed: int = 0) -> Stream:
    """The poster's supervised simulation: 200 categorical features, fully labelled, y = ±1.

    The poster has 100 sparse features, 50 less sparse ones, and 50 that tell the classes apart,
    and gives no probabilities. Ours: a feature is 0 or, evenly, one of 1 to 3. It is nonzero with
    chance 0.05, 0.4, and for the last 50 either 0.35 or 0.55, which the classes take by turns.
    """

    def draw(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        chances = np.tile(np.repeat([0.05, 0.4, 0.45], [100, 50, 50]), (len(y), 1))
        chances[:, 150:] += 0.1 * np.outer(y, (-1.0) ** np.arange(50))
        return (rng.random(chances.shape) < chances) * rng.integers(1, 4, chances.shape) * 1.0

    return _simulated(draw, n_batches, 1.0, seed)


def sphere_stream(n_batches: int = 30, *, labelled: float = 0.1, seed: int = 0) -> Stream:
    """The poster's semi-supervised simulation: the core (−1) and shell (+1) of the unit 3-D ball.

    The poster gives no radii. Ours are Beta(2, 4) for the core and Beta(12, 1.5) for the shell.
    """

    def draw(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        directions = rng.normal(size=(len(y), 3))
        radii = np.where(y > 0, rng.beta(12, 1.5, len(y)), rng.beta(2, 4, len(y)))
        return directions * (radii / np.linalg.norm(directions, axis=1))[:, None]

    return _simulated(draw, n_batches, labelled, seed)


def two_gaussians(
    case: int = 1,
    n: int = 1000,
    n_new: int = 1000,
    *,
    balance: float | None = None,
    offset: Any = 0.0,
    gain: Any = 1.0,
    seed: int = 0,
) -> Shift:
    """The pdf-matching paper's four cases. The paper gives no sample sizes.

    The source has classes 0 and 1 in equal shares, N((0, 0), I) and N((2, 2), I). In the target of
    cases 2 and 4 they are N((0.2, 0.2), 1.2 I) and N((2.1, 2.1), 0.8 I). In cases 3 and 4 class 1
    has the share 0.7. Beyond the paper, `balance` sets that share, and the target's rows become
    gain · x + offset.
    """
    if case not in (1, 2, 3, 4):
        raise ValueError(f"case must be 1, 2, 3 or 4; got {case!r}.")
    rng = np.random.default_rng(seed)

    def draw(size: int, share: float, moved: bool) -> tuple[np.ndarray, np.ndarray]:
        y = (rng.random(size) < share).astype(int)
        means, variances = np.array([[0.2, 2.1], [1.2, 0.8]] if moved else [[0, 2], [1, 1]])
        return rng.normal(means[y, None], np.sqrt(variances[y, None]), (size, 2)), y

    X, y = draw(checks.count("n", n), 0.5, moved=False)
    share = (0.7 if case >= 3 else 0.5) if balance is None else checks.share("balance", balance)
    X_new, y_new = draw(checks.count("n_new", n_new), share, moved=case in (2, 4))
    return Shift(X, y, np.multiply(gain, X_new) + offset, y_new)


def isolet_stream(path: str | PathLike[str] | None = None, *, letters: bool = False) -> Stream:
    """Isolet (Cole and Fanty) as on the poster: 24 batches of five blocks, the first labelled.

    A block is the alphabet twice over, 52 consecutive rows. The data name no speakers, but their
    order shows that a block is one person in batches 0 to 11 and two in batches 12 to 23. The last
    1,559 rows (isolet5) are the test set. Labels are +1 for A to M and −1 for N to Z, or with
    `letters` 1 to 26.

    Without `path` the data are downloaded from OpenML. `path` is an .npz file with X and y, or
    UCI's isolet1+2+3+4.data and isolet5.data joined in one file. The letters must run through the
    alphabet as in UCI's files. An order that leaves them so, with two speakers exchanged, passes.
    """
    if path is None:
        from sklearn.datasets import fetch_openml

        X, y = fetch_openml("isolet", version=1, as_frame=False, return_X_y=True)
        y = [str(label).strip("'") for label in y]
    elif str(path).endswith(".npz"):
        with np.load(path) as file:
            X = file["X"]
            y = file["y"]
    else:
        table = np.loadtxt(path, delimiter=",", ndmin=2)
        X = table[:, :-1]
        y = table[:, -1]
    X = checks.array("Isolet's X", X, ISOLET_SHAPE)
    y = checks.array("Isolet's y", y, (len(X),))
    # In parts 3 and 4 a pass through the alphabet says each letter once, and elsewhere twice.
    passes = np.repeat([52, 26, 52], [60, 120, 30]) - np.isin(np.arange(210), ISOLET_SHORT_PASSES)
    restarts = np.flatnonzero(np.diff(y) < 0) + 1
    if set(y) != set(range(1, 27)) or not np.array_equal(restarts, np.cumsum(passes)[:-1]):
        raise ValueError("Isolet must have the letters 1 to 26 and its rows in UCI's order.")
    y = y if letters else np.where(y <= 13, 1.0, -1.0)
    block = np.repeat(np.append(np.arange(60), 60 + np.arange(120) // 2), passes[:180])
    shown = np.where(block % 5 == 0, y[: len(block)], np.nan)
    parts = [np.flatnonzero(block // 5 == batch) for batch in range(24)]
    return Stream([(X[i], shown[i]) for i in parts], X[len(shown) :], y[len(shown) :])


def _simulated(
    draw: Callable[..., np.ndarray], n_batches: int, labelled: float, seed: int
) -> Stream:
    """Batches of 97 to 103 rows and 1,000 test rows, as on the poster; classes have even odds."""
    rng = np.random.default_rng(seed)
    y_test = rng.choice([-1.0, 1.0], 1000)
    X_test = draw(y_test, rng)
    parts = []
    for _ in range(checks.count("n_batches", n_batches)):
        y = rng.choice([-1.0, 1.0], rng.integers(97, 104))
        parts.append((draw(y, rng), _hide(y, labelled, rng)))
    return Stream(parts, X_test, y_test)


def _hide(y: Any, labelled: float, rng: np.random.Generator) -> Any:
    shown = rng.permutation(len(y)) < round(labelled * len(y), 6)
    if isinstance(y, pd.Series):
        return y.convert_dtypes().where(shown)
    values = np.asarray(y, dtype=object if isinstance(y, list) else None)
    if values.dtype.kind in "iuf":
        return np.where(shown, values, np.nan)
    if values.dtype.kind in "mM":
        return np.where(shown, values, np.array("NaT", values.dtype))
    return np.where(shown, values.astype(object), np.array(None))
