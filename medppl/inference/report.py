"""The result of any validation, for a terminal and for a notebook."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from html import escape
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from medppl.inference.containers import InferenceData
from medppl.inference.nuts import Draws

CURVE_GRID = np.linspace(-8, 8, 401)  # in a claim's sds from its centre
UNDECIDED = "no check could decide; see the hints"
MEANINGS = {
    "passed": "the closed form meets every check",
    "failed": "see the rows that did not pass",
    "inconclusive": "the chains are too poor to judge by; raise draws and warmup",
}


class Check(NamedTuple):
    """A row of the report. `kind` is "exact", "mcmc" or "chains", or "undecided" for an exact
    check that could not be made.
    """

    check: str
    kind: str
    value: float
    limit: float
    unit: str
    passed: bool
    where: str = ""

    @classmethod
    def exact(cls, check: str, value: float, limit: float, unit: str = "") -> Check:
        return cls(check, "exact", value, limit, unit, bool(value <= limit))


class Marginals(NamedTuple):
    """For plots: NUTS's draws (draw, quantity), from the claim's centre and in its sds.

    `claimed` has the claim's own draws on that scale, unless it is Gaussian. `curves` has its
    densities on CURVE_GRID, which are NaN for a quantity whose density has no formula.
    """

    names: Sequence[str]
    sampled: np.ndarray
    claimed: np.ndarray | None = None
    curves: np.ndarray | None = None


class Findings(NamedTuple):
    """What the checks of one posterior found, and the draws that they rest on."""

    rows: list[Check]
    hints: list[str]
    draws: Draws | None = None
    marginals: Marginals | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Report(str):
    """`table` has a row per check: its worst `value`, the `limit` on it, and `where` it arose.

    `covered` says what was checked, and `hints` point to the likely mistake. `idata` holds the NUTS
    draws. `log_evidence` is log p(data), where a user's claim passed the density test in full.

    Of a user's claim, `corrected` has the true value of each wrong parameter, by site. Those of a
    conditional are at `state`, and those of an update for the data `observed`. `distance` says how
    far an approximation is from the posterior.

    A report is also its own text. pytest cuts short any other message of a failed assertion.
    """

    table: pd.DataFrame
    covered: str
    hints: tuple[str, ...]
    idata: InferenceData | None = None
    marginals: Mapping[Hashable, Marginals] = field(default_factory=dict)
    log_evidence: float | None = None
    corrected: dict[str, dict[str, Any]] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    observed: dict[str, Any] = field(default_factory=dict)
    distance: dict[str, float] = field(default_factory=dict)

    def __new__(cls, *arguments: Any, **named: Any) -> Self:
        draft = super().__new__(cls)
        cls.__init__(draft, *arguments, **named)
        return super().__new__(cls, repr(draft))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, each.name) for each in fields(self))

    @property
    def status(self) -> str:
        """One of "passed", "failed" and "inconclusive". Exact checks fail whatever the chains."""
        failing: dict[Hashable, set[str]] = {}
        for place, kind in self.table.loc[~self.table["passed"], "kind"].items():
            failing.setdefault(place[0] if isinstance(place, tuple) else None, set()).add(kind)
        if any("exact" in each or each - {"undecided"} == {"mcmc"} for each in failing.values()):
            return "failed"
        return "inconclusive" if failing else "passed"

    @property
    def passed(self) -> bool:
        """Whether every check passed. An inconclusive report has not."""
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), self._shown().to_string(float_format=_short)])

    def _repr_html_(self) -> str:
        headline, *rest = map(escape, self._lines())
        text = "<br>".join([f"<b>{headline}</b>", *rest])
        return f"<p>{text}</p>{self._shown().to_html(float_format=_short)}"

    def _lines(self) -> list[str]:
        is_undecided = self.status == "inconclusive" and "undecided" in set(self.table["kind"])
        meaning = UNDECIDED if is_undecided else MEANINGS[self.status]
        lines = [f"Validation {self.status}: {meaning}.", f"Covered: {self.covered}"]
        lines += [f"Hint: {hint}" for hint in self.hints]
        for title, values in ("Observed", self.observed), ("State", self.state):
            lines += [f"{title}: {name} = {_listed(value)}" for name, value in values.items()]
        if len(self._shown()) < len(self.table):
            lines += [f"Each check is shown at its worst; `table` has all {len(self.table)} rows."]
        return lines

    def _shown(self) -> pd.DataFrame:
        """The table, or for many updates or classes each check's worst row."""
        table = self.table
        if table.index.nlevels == 1 or len(table) <= 40:
            return table
        ratios = (table["value"] / table["limit"]).fillna(0) ** np.where(
            table["unit"].str.endswith("at least"), -1, 1
        )
        checks = table.index.get_level_values("check")
        order = np.lexsort((-ratios, table["passed"], pd.factorize(checks)[0]))
        return table.iloc[order[~checks[order].duplicated()]]


def table_of(parts: Mapping[Hashable, Sequence[Check]], level: str = "") -> pd.DataFrame:
    """The checks of one part; or of several, under an index `level` such as "class"."""
    tables = [pd.DataFrame(checks).set_index("check") for checks in parts.values()]
    return pd.concat(tables, keys=list(parts), names=[level]) if level else tables[0]


def worst_rows(rows: Sequence[Check]) -> list[Check]:
    """Each check's row of greatest value, among many runs of it."""
    names = dict.fromkeys(row.check for row in rows)
    return [max((row for row in rows if row.check == n), key=attrgetter("value")) for n in names]


def _listed(value: Any) -> str:
    return np.array2string(np.asarray(value), 100, separator=", ", threshold=100)


def _short(value: float) -> str:
    return f"{value:.0f}" if 1000 <= value < 1e6 else f"{value:.4g}"
