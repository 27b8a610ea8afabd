"""Format 2: the parts and keys that docs/saving.md describes, and the code's names for them.

The names on the left are the format. Renaming a class or a field changes only the right.
"""

from typing import Any

from medppl.algebra.gaussian import Gaussian
from medppl.ep.posteriors import ByClass, Diagonal, FullCovariance
from medppl.features.basis import Basis
from medppl.features.kernels import RBF, Linear, Polynomial, Sum
from medppl.features.map import FeatureMap
from medppl.likelihoods.calibration import Calibration
from medppl.med.batch import Batch
from medppl.med.factors import Factors
from medppl.med.posterior import MEDPosterior
from medppl.settings.options import Options
from medppl.settings.prior import Graph, Prior
from medppl.storage import values
from medppl.stream.conditioned import Conditioned
from medppl.stream.forgetting import Learner
from medppl.stream.history import Record
from medppl.stream.inputs import Inputs
from medppl.stream.memory import LabelledRows, Memory
from medppl.stream.sequential import Sequential
from medppl.stream.staleness import LastFit
from medppl.tables.schema import Column, Schema


def _keys(alike: str = "", **renamed: str) -> dict[str, str]:
    """The field that holds each key: one of the same name, or key="field"."""
    return {key: key for key in alike.split()} | renamed


_MODEL = _keys("features calibration amplitude history", given="inputs")
_SETTINGS = """kernel margin C beta gamma degree prior_sd intercept_sd n_neighbors max_rank
    standardize warmup_rows seed forgetting priors class_weight memory_mb"""

PARTS: dict[str, tuple[type, dict[str, str]]] = {
    "bayesian model": (
        Conditioned,
        _MODEL | _keys("prior learners inherited", last_fit="last_fit"),
    ),
    "med model": (
        Sequential,
        _MODEL
        | _keys("posteriors reviewed factors probes", graph="graph_name", settled="is_settled"),
    ),
    "given": (Inputs, _keys("classes declared memory", table="schema", settings="options")),
    "settings": (Options, _keys(_SETTINGS)),
    "table": (Schema, _keys("width names typed empty")),
    "column": (Column, _keys("name kind levels declared")),
    "memory": (Memory, _keys("unlabelled keys counts n_rows n_labels n_batches", labelled="parts")),
    "rows": (LabelledRows, _keys("rows codes weights names batch clock tilt optimism")),
    "features": (FeatureMap, _keys("encoding unseen_sd basis explicit")),
    "basis": (Basis, _keys("kernel landmarks whitener")),
    "linear kernel": (Linear, _keys("sd")),
    "rbf kernel": (RBF, _keys("sd gamma relevance")),
    "polynomial kernel": (Polynomial, _keys("sd gamma degree")),
    "sum of kernels": (Sum, _keys("first second")),
    "prior": (Prior, _keys("mean sd amplitude graph", smoothed="joint")),
    "graph": (Graph, _keys("name columns laplacian beta rank")),
    "learner": (Learner, _keys("rate span restarts since log_weight lost", posterior="posterior")),
    "last fit": (LastFit, _keys("n_rows due_counts probe weights mean variance pull")),
    "gaussian": (Gaussian, _keys("mean root")),
    "joint gaussian": (FullCovariance, _keys("mean root")),
    "gaussian by class": (ByClass, _keys("mean root explained")),
    "diagonal gaussian": (Diagonal, _keys("mean variance")),
    "med posterior": (
        MEDPosterior,
        _keys(
            "intercept intercept_sd previous batch y alpha margin C beta nu beta_solved",
            theta="gaussian",
        ),
    ),
    "factors": (Factors, _keys(" ".join(Factors._fields))),
    "batch": (Batch, _keys("labelled laplacian centred", features="X")),
    "calibration": (Calibration, _keys("slope mixing offset scores codes weights n_unused doubt")),
    "record": (
        Record,
        _keys("batch n_rows n_labelled rank beta forgetting accuracy log_score weights"),
    ),
}
_NAMES = {kind: name for name, (kind, _) in PARTS.items()}


def to_data(value: Any) -> Any:
    """A state, or anything in one, as a tree of plain values and arrays."""
    if (name := _NAMES.get(type(value))) is None:
        return values.to_data(value, to_data)
    return {"part": name} | {k: to_data(getattr(value, f)) for k, f in PARTS[name][1].items()}


def from_data(node: Any) -> Any:
    """The inverse of `to_data`."""
    if not (isinstance(node, dict) and "part" in node):
        return values.from_data(node, from_data)
    kind, fields = PARTS[node["part"]]
    return kind(**{fields[key]: from_data(each) for key, each in node.items() if key != "part"})
