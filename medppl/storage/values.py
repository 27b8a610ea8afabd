"""Containers, and whatever users take for labels and names, in the terms of JSON."""

import datetime as dt
import sys
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
from scipy import sparse

_JSON = {str, int, float, bool, type(None)}


def to_data(value: Any, inner: Callable[[Any], Any]) -> Any:
    """A value as plain data. `inner` does the same for the values inside it."""
    if type(value) in _JSON or isinstance(value, sparse.csr_array):
        return value
    if value is pd.NA or value is pd.NaT:
        return None
    match value:
        case np.ndarray() if value.dtype == object:
            items = value.tolist()
            return {"objects": items if set(map(type, items)) <= _JSON else inner(items)}
        case np.ndarray() if value.strides == (0,) and value.size:
            return {"repeat": value[:1].copy(), "times": len(value)}
        case np.ndarray():
            return value
        case Enum():
            place = [type(value).__module__, type(value).__qualname__, value.name]
            if _member(*place) is value:
                return {"enum": place}
        case np.datetime64() | np.timedelta64():
            return {"scalar": np.array([value])}
        case np.generic():
            return inner(value.item())
        case tuple() | list():
            return [inner(item) for item in value]
        case frozenset():
            return {"set": inner(sorted(value))}
        case Mapping():
            return {"pairs": inner(list(value.items()))}
        case dt.date():
            return {"moment" if isinstance(value, dt.datetime) else "date": value.isoformat()}
        case dt.timedelta():
            return {"duration": inner(pd.Timedelta(value).to_timedelta64())}
        case pd.Period():
            return {"period": [str(value), value.freqstr]}
        case pd.Interval():
            return {"interval": inner([value.left, value.right, value.closed])}
        case Decimal():
            return {"decimal": str(value)}
        case UUID():
            return {"uuid": str(value)}
        case bytes():
            return {"bytes": value.hex()}
    what = "a callable kernel" if callable(value) or hasattr(value, "function") else repr(value)
    raise ValueError(f"save cannot store {what}, as the file holds only data. Use pickle instead.")


def from_data(node: Any, inner: Callable[[Any], Any]) -> Any:
    """The inverse of `to_data`. A list comes back as a tuple."""
    match node:
        case list():
            return tuple(item if type(item) in _JSON else inner(item) for item in node)
        case {"objects": items}:
            return np.fromiter(inner(items), dtype=object)
        case {"repeat": one, "times": times}:
            return np.broadcast_to(one, times)
        case {"enum": [module, kind, name]}:
            if (member := _member(module, kind, name)) is None:
                raise ImportError(
                    f"Define or import {module}.{kind} first: the model holds {name}."
                )
            return member
        case {"scalar": one}:
            return one[0]
        case {"set": items}:
            return frozenset(inner(items))
        case {"pairs": pairs}:
            return dict(inner(pairs))
        case {"moment": text}:
            return pd.Timestamp(text)
        case {"date": text}:
            return dt.date.fromisoformat(text)
        case {"duration": scalar}:
            return pd.Timedelta(inner(scalar))
        case {"period": [text, frequency]}:
            return pd.Period(text, frequency)
        case {"interval": ends}:
            return pd.Interval(*inner(ends))
        case {"decimal": text}:
            return Decimal(text)
        case {"uuid": text}:
            return UUID(text)
        case {"bytes": text}:
            return bytes.fromhex(text)
    return node


def _member(module: str, kind: str, name: str) -> Enum | None:
    """A member of an enum that is defined already. A file must not set off an import."""
    found: Any = sys.modules.get(module)
    for step in kind.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    is_enum = isinstance(found, type) and issubclass(found, Enum)
    return found.__members__.get(name) if is_enum else None
