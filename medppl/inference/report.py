"""The result of `validate`, for a terminal and for a notebook."""

from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd

from medppl.inference.containers import InferenceData
from medppl.inference.subject import Subject

MEANINGS = {
    "passed": "the closed form agrees with NUTS and meets every check",
    "failed": "see the rows that did not pass",
    "inconclusive": "the chains are too poor to judge by; raise draws and warmup",
}


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """`table` has a row per check: its worst `value`, the `limit` on it, and `where` it arose.

    `idata` holds the NUTS draws. For plots, `subject` is what they were compared with, and `theta`
    has each class's draws in that posterior's own coordinates.
    """

    table: pd.DataFrame
    idata: InferenceData
    subject: Subject
    theta: tuple[np.ndarray, ...]

    @property
    def status(self) -> str:
        """One of "passed", "failed" and "inconclusive". Exact checks fail whatever the chains."""
        failing = set(self.table.loc[~self.table["passed"], "kind"])
        if "chains" in failing and "exact" not in failing:
            return "inconclusive"
        return "failed" if failing else "passed"

    @property
    def passed(self) -> bool:
        """Whether every check passed. An inconclusive report has not."""
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self.table.to_string(float_format=_short)}"

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self._headline())}</b></p>{self.table.to_html(float_format=_short)}"

    def _headline(self) -> str:
        return f"Validation {self.status}: {MEANINGS[self.status]}."


def _short(value: float) -> str:
    return f"{value:.0f}" if 1000 <= value < 1e6 else f"{value:.4g}"
