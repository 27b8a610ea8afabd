"""Whatever users give as parameters, labels and names, in the terms of JSON."""

import datetime as dt
import sys
from collections.abc import KeysView, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

type Data = dict[str, Any]  # a JSON object, which may hold arrays

_JSON = {str, int, float, bool, type(None)}


def write(value: Any) -> Any:
    """A value as plain data."""
    if type(value) in _JSON:
        return value
    if value is pd.NA or value is pd.NaT:
        return None
    match value:
        case np.ndarray() if value.dtype == object:
            items = value.tolist()
            return {"objects": items if set(map(type, items)) <= _JSON else write(tuple(items))}
        case np.ndarray():
            return value
        case Enum():
            place = [type(value).__module__, type(value).__qualname__, value.name]
            if _member(*place) is value:
                return {"enum": place}
        case np.datetime64() | np.timedelta64():
            return {"scalar": np.array([value])}
        case np.generic():
            return write(value.item())
        case tuple():
            return [write(item) for item in value]
        case list() | range() | set() | frozenset() | KeysView() | pd.Index() | pd.Series():
            return {"list": write(tuple(value))}
        case Mapping():
            return {"pairs": write(tuple(value.items()))}
        case dt.date():
            return {"moment" if isinstance(value, dt.datetime) else "date": value.isoformat()}
        case dt.timedelta():
            return {"duration": write(pd.Timedelta(value).to_timedelta64())}
        case pd.Period():
            return {"period": [str(value), value.freqstr]}
        case pd.Interval():
            return {"interval": write((value.left, value.right, value.closed))}
        case Decimal():
            return {"decimal": str(value)}
        case UUID():
            return {"uuid": str(value)}
        case bytes():
            return {"bytes": value.hex()}
    what = "a callable kernel" if callable(value) else repr(value)
    raise ValueError(f"save cannot store {what}, as the file holds only data. Use pickle instead.")


def read(node: Any) -> Any:
    """The inverse of `write`. A collection other than a tuple or array comes back as a list."""
    match node:
        case list():
            return tuple(item if type(item) in _JSON else read(item) for item in node)
        case {"objects": items}:
            return np.fromiter(read(items), dtype=object)
        case {"enum": [module, kind, name]}:
            member = _member(module, kind, name)
            if member is None:
                raise ImportError(
                    f"Define or import {module}.{kind} first: the model holds {name}."
                )
            return member
        case {"scalar": one}:
            return one[0]
        case {"list": items}:
            return list(read(items))
        case {"pairs": pairs}:
            return dict(read(pairs))
        case {"moment": text}:
            return pd.Timestamp(text)
        case {"date": text}:
            return dt.date.fromisoformat(text)
        case {"duration": scalar}:
            return pd.Timedelta(read(scalar))
        case {"period": [text, frequency]}:
            return pd.Period(text, frequency)
        case {"interval": ends}:
            return pd.Interval(*read(ends))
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
