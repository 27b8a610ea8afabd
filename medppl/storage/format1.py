"""Format 1, which medppl 0.1.0 wrote."""

from typing import Any

import numpy as np


def plain(node: Any) -> Any:
    """The manifest with each record as a dict of its fields."""
    match node:
        case {"objects": items}:
            return np.array(items, dtype=object)
        case {"record": _, "fields": fields}:
            return plain(fields)
        case dict():
            return {key: plain(value) for key, value in node.items()}
        case list():
            return [plain(item) for item in node]
    return node
