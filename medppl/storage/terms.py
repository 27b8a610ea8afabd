"""A model's terms and basis as plain data, and back."""

from medppl.features.basis import Basis
from medppl.features.kernels import RBF, Kernel, Linear, Polynomial, Sum
from medppl.storage.values import Data
from medppl.terms.base import Derived, MainEffect
from medppl.terms.gaps import GapFlags, Imputation
from medppl.terms.interactions import Interaction, Moderator, PooledSlopes
from medppl.terms.levels import Factor, Flag, Pooled
from medppl.terms.model import Terms
from medppl.terms.numbers import FarSlopes, Numbers
from medppl.terms.smooth import Smooth


def write_terms(terms: Terms) -> Data | None:
    """None for wide sparse rows, which are their own coordinates."""
    if terms.is_sparse and terms.is_plain:
        return None
    numbers = terms.numbers
    return {
        "numbers": {
            "columns": numbers.columns,
            "centre": numbers.centre,
            "unit": numbers.unit,
            "low": numbers.low,
            "high": numbers.high,
            "mean": numbers.mean,
            "reach": numbers.reach,
        },
        "factors": [_write_factor(term) for term in terms.factors],
        "derived": [_write_derived(term) for term in terms.derived],
        "imputation": {"mean": terms.imputation.mean, "covariance": terms.imputation.covariance},
        "places": terms.places,
        "far_values": list(terms.strays.items()),
        "missing_values": list(terms.missing_values.items()),
        "sparse": terms.is_sparse,
        "grouped": terms.is_grouped,
    }


def read_terms(data: Data | None, width: int) -> Terms:
    if data is None:
        return Terms.as_given(width)
    numbers = data["numbers"]
    return Terms(
        numbers=Numbers(
            columns=numbers["columns"],
            centre=numbers["centre"],
            unit=numbers["unit"],
            low=numbers["low"],
            high=numbers["high"],
            mean=numbers["mean"],
            reach=numbers["reach"],
        ),
        factors=tuple(_read_factor(each) for each in data["factors"]),
        derived=tuple(_read_derived(each) for each in data["derived"]),
        imputation=Imputation(data["imputation"]["mean"], data["imputation"]["covariance"]),
        places=data["places"],
        strays={column: tuple(cells) for column, cells in data["far_values"]},
        missing_values={column: tuple(cells) for column, cells in data["missing_values"]},
        is_sparse=data["sparse"],
        is_grouped=data["grouped"],
    )


def write_basis(basis: Basis) -> Data:
    return {
        "kernel": _write_kernel(basis.kernel),
        "landmarks": basis.landmarks,
        "whitener": basis.whitener,
    }


def read_basis(data: Data) -> Basis:
    return Basis(_read_kernel(data["kernel"]), data["landmarks"], data["whitener"])


def _write_factor(term: MainEffect) -> Data:
    match term:
        case Flag():
            return {
                "kind": "flag",
                "column": term.column,
                "level": term.level,
                "reference": term.reference,
                "centre": term.centre,
                "unit": term.unit,
            }
        case Factor():
            return {
                "kind": "factor",
                "column": term.column,
                "levels": term.levels,
                "reference": term.reference,
            }
    raise TypeError(f"The format has no term {type(term).__name__}.")


def _read_factor(data: Data) -> MainEffect:
    match data["kind"]:
        case "flag":
            return Flag(
                data["column"], data["level"], data["reference"], data["centre"], data["unit"]
            )
        case "factor":
            return Factor(data["column"], data["levels"], data["reference"])
    raise ValueError(f"there is no factor of the kind {data['kind']!r}")


def _write_derived(term: Derived) -> Data:
    match term:
        case FarSlopes():
            return {
                "kind": "far slopes",
                "columns": term.columns,
                "start": term.start,
                "end": term.end,
                "cap": term.cap,
                "sd": term.fixed_sd,
            }
        case GapFlags():
            return {"kind": "gap flags", "columns": term.columns, "unit": term.unit}
        case PooledSlopes():
            return {
                "kind": "pooled slopes",
                "column": term.column,
                "levels": term.levels,
                "moderator": _write_moderator(term.moderator),
            }
        case Pooled():
            return {"kind": "pooled", "column": term.column, "levels": term.levels}
        case Smooth():
            return {
                "kind": "smooth",
                "column": term.column,
                "place": term.place,
                "knots": term.knots,
                "heights": term.heights,
                "marks": term.marks,
                "values": term.values,
            }
        case Interaction():
            return {
                "kind": "interaction",
                "first": _write_moderator(term.first),
                "second": _write_moderator(term.second),
                "sd": term.fixed_sd,
            }
    raise TypeError(f"The format has no term {type(term).__name__}.")


def _read_derived(data: Data) -> Derived:
    match data["kind"]:
        case "far slopes":
            return FarSlopes(data["columns"], data["start"], data["end"], data["cap"], data["sd"])
        case "gap flags":
            return GapFlags(data["columns"], data["unit"])
        case "pooled slopes":
            return PooledSlopes(data["column"], data["levels"], _read_moderator(data["moderator"]))
        case "pooled":
            return Pooled(data["column"], data["levels"])
        case "smooth":
            return Smooth(
                column=data["column"],
                place=data["place"],
                knots=data["knots"],
                heights=data["heights"],
                marks=data["marks"],
                values=data["values"],
            )
        case "interaction":
            first = _read_moderator(data["first"])
            second = _read_moderator(data["second"])
            return Interaction(first, second, data["sd"])
    raise ValueError(f"there is no term of the kind {data['kind']!r}")


def _write_moderator(moderator: Moderator) -> Data:
    return {
        "column": moderator.column,
        "places": moderator.places,
        "zero": moderator.zero,
        "unit": moderator.unit,
        "levels": moderator.levels,
    }


def _read_moderator(data: Data) -> Moderator:
    return Moderator(data["column"], data["places"], data["zero"], data["unit"], data["levels"])


def _write_kernel(kernel: Kernel) -> Data:
    match kernel:
        case Linear():
            return {"kind": "linear", "sd": kernel.sd}
        case RBF():
            return {
                "kind": "rbf",
                "sd": kernel.sd,
                "gamma": kernel.gamma,
                "relevance": kernel.relevance,
                "nugget": kernel.nugget,
            }
        case Polynomial():
            return {"kind": "poly", "sd": kernel.sd, "gamma": kernel.gamma, "degree": kernel.degree}
        case Sum():
            first = _write_kernel(kernel.first)
            second = _write_kernel(kernel.second)
            return {"kind": "sum", "first": first, "second": second}
    raise TypeError(f"The format has no kernel {type(kernel).__name__}.")


def _read_kernel(data: Data) -> Kernel:
    match data["kind"]:
        case "linear":
            return Linear(data["sd"])
        case "rbf":
            return RBF(data["sd"], data["gamma"], data["relevance"], data["nugget"])
        case "poly":
            return Polynomial(data["sd"], data["gamma"], data["degree"])
        case "sum":
            return Sum(_read_kernel(data["first"]), _read_kernel(data["second"]))
    raise ValueError(f"there is no kernel of the kind {data['kind']!r}")
