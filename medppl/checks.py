"""Checks on users' arguments. Each raises a ValueError that names the argument and the fault."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse

MAX_BYTES = 2**32


class ConvergenceError(ValueError):
    """An iterative solver stopped short of its tolerance."""


def number(name: str, value: Any, *, above: float = -math.inf, least: float = -math.inf) -> float:
    """A finite number that is greater than `above` and no less than `least`."""
    if not isinstance(value, float | int | Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number; got {value!r}.")
    if float(value) <= above or float(value) < least:
        bound = f"greater than {above:g}" if above >= least else f"at least {least:g}"
        raise ValueError(f"{name} must be {bound}; got {value!r}.")
    return float(value)


def number_or_auto(name: str, value: Any, **bounds: float) -> float | None:
    """A `number`, or None for "auto"."""
    return None if isinstance(value, str) and value == "auto" else number(name, value, **bounds)


def share(name: str, value: Any) -> float:
    """A number from 0 to 1."""
    if number(name, value, least=0) > 1:
        raise ValueError(f"{name} is a share, from 0 to 1; got {value!r}.")
    return float(value)


def tails(level: Any) -> list[float]:
    """The two quantiles' levels that bound a central interval."""
    if not 0 < number("level", level) < 1:
        raise ValueError(f"level must lie between 0 and 1; got {level!r}.")
    return [(1 - level) / 2, (1 + level) / 2]


def count(name: str, value: Any, least: int = 1) -> int:
    """An integer no less than `least`."""
    if not isinstance(value, int | Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return int(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """One of the named options."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")
    return value


def floats(name: str, values: Any) -> np.ndarray:
    """A new dense float64 array, so that the caller's later edits cannot reach it."""
    if sparse.issparse(values):
        fits(f"A dense copy of {name}", values.shape, "The estimators take sparse rows.")
        values = values.toarray()
    if np.iscomplexobj(values):
        raise ValueError(f"{name} must be real, not complex.")
    try:
        if np.ma.isMaskedArray(values):
            values = np.ma.filled(values.astype(float), np.nan)
        return np.array(values, dtype=float, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers only: {error}") from error


def array(name: str, values: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    """A finite float64 copy of the given shape, in which None stands for any length."""
    result = floats(name, values)
    if result.ndim != len(shape) or any(
        wanted not in (None, size) for wanted, size in zip(shape, result.shape, strict=True)
    ):
        raise ValueError(
            f"{name} must have shape {str(shape).replace('None', 'any')}; got {result.shape}."
        )
    finite(name, result)
    return result


def finite(name: str, values: Any) -> None:
    """Refuse NaN and infinity in a dense or sparse array, naming the first place."""
    if sparse.issparse(values):
        if np.isfinite(values.data).all():
            return
        entries = values.tocoo()
        place = [axis[np.argmin(np.isfinite(entries.data))] for axis in entries.coords]
    else:
        if np.isfinite(values).all():
            return
        place = list(np.argwhere(~np.isfinite(values))[0])
    where = f"row {place[0]}" if place else "its one value"
    if len(place) == 2:
        where += f", column {place[1]}"
    raise ValueError(
        f"{name} must be finite, but has NaN or infinity at {where}. Impute or drop such values."
    )


def symmetric(name: str, matrix: Any) -> None:
    """Refuse a dense or sparse matrix that differs from its transpose by more than rounding."""
    if abs(matrix - matrix.T).max() > 1e-6 * abs(matrix).max():
        raise ValueError(f"{name} must be symmetric.")


def fits(what: str, shape: Sequence[int], remedy: str) -> None:
    """Refuse, before it is allocated, a float64 array of more than MAX_BYTES."""
    size = 8 * math.prod(shape)
    if size > MAX_BYTES:
        raise ValueError(
            f"{what} ({' × '.join(f'{n:,}' for n in shape)}) would take {size / 2**30:,.1f} GiB "
            f"of memory, past the limit of {MAX_BYTES // 2**30} GiB. {remedy}"
        )
