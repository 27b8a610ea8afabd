"""What the figures share. The colours are Okabe and Ito's, safe for colour-blind readers."""

from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from medppl.tables.labels import as_list, positions

if TYPE_CHECKING:
    from medppl.stream.state import State

BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
VERMILION = "#D55E00"
GREY = "#777777"
COLOURS = (BLUE, ORANGE, GREEN, "#CC79A7", "#56B4E9", VERMILION, "#000000")
MARKERS = "o^sDvPX"
MOST_TICKS = 40  # that carry a name each


def axes(ax: Axes | None, height: float = 4) -> Axes:
    """The axes given, or new ones."""
    return plt.subplots(figsize=(6, height), layout="constrained")[1] if ax is None else ax


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def literal(name: Any) -> str:
    """A user's name for something, safe from matplotlib's reading of $ and of a leading _."""
    text = str(name).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def class_name(label: Any) -> str:
    """A class in a sentence, such as "ill" or "class 1"."""
    return literal(label if isinstance(label, str) else f"class {label}")


def finish(ax: Axes, xlabel: str, ylabel: str, **legend: Any) -> Axes:
    """Label the axes and add the legend."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.legend(fontsize="small", **legend)
    return ax


def class_code(classes: Any, label: Any) -> int:
    """A class's place among the classes."""
    (code,) = positions([label], classes)
    if code < 0:
        raise ValueError(f"label must be one of the classes {as_list(classes)}; got {label!r}.")
    return code


def event_code(state: State, label: Any) -> int:
    """The class that a figure concerns: `label`, or else the last in the declared order."""
    return state.inputs.ordered_codes[-1] if label is None else class_code(state.classes, label)


def score_column(classes: Any, label: Any) -> int:
    """The column of scores for a class. Two classes have one column; more default to the first."""
    code = 0 if label is None else class_code(classes, label)
    return 0 if len(classes) == 2 else code


def interval_name(level: float) -> str:
    return f"{100 * level:g}% interval"
