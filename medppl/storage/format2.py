"""Format 2, which medppl 0.2 and 0.3 wrote, turned into the plain data of format 3.

Format 2 was a tree of objects, each with the name of its `part`. The model keeps its coordinates,
their order and its prior, so it predicts as it did. Its next fresh fit gives it today's terms.
"""

import re
from typing import Any

import numpy as np
from scipy import sparse

from medppl.storage import values
from medppl.storage.values import Data

VALUE = -2  # in an encoding's `level`, beside the codes of levels
MISSING = -3
FACTOR_LEVELS = 5  # up to this many, format 3's models do not pool levels unless asked to
GAUSSIANS = {
    "joint gaussian": "full",
    "gaussian by class": "by class",
    "diagonal gaussian": "diagonal",
}
KERNELS = {
    "linear kernel": "linear",
    "rbf kernel": "rbf",
    "polynomial kernel": "poly",
    "sum of kernels": "sum",
}


def upgraded(manifest: Data) -> Data:
    """The manifest that format 3 has for the same model."""
    manifest = _expanded(manifest)
    old = manifest["model"]
    given = old["given"]
    features = old["features"]
    terms = _terms(features["encoding"])
    model: Data = {
        "settings": _settings(given["settings"]),
        "table": _table(given["table"]),
        "classes": {"labels": given["classes"], "declared": given["declared"], "order": []},
        "data": _data(given["memory"]),
        "terms": terms,
        "basis": _basis(features),
        "scales": {"terms": features["unseen_sd"], "basis": old["amplitude"]},
        "likelihood": {"slope": 1.0},
        "history": _history(old["history"]),
    }
    if old["calibration"]:
        model["likelihood"] = {"calibration": _keys(old["calibration"])}

    parameters = manifest["parameters"]
    if manifest["classifier"] == "med":
        model |= _med(old)
    else:
        model |= _bayesian(old)
        model["settings"] |= _for_named_priors(model["settings"], model)
        parameters |= _for_named_priors(parameters, model)
        if model["prior"]["kind"] == "fixed":
            model["terms"] = _with_every_column_learnable(terms, model["settings"])
    return {
        "version": 3,
        "classifier": manifest["classifier"],
        "parameters": parameters,
        "model": model,
        "adaptation": _adaptation(manifest["adaptation"]) if manifest["adaptation"] else None,
    }


def _expanded(node: Any) -> Any:
    """With each constant vector, which was written as one entry and a count, as an array."""
    match node:
        case {"repeat": entry, "times": count}:
            return np.broadcast_to(entry, count)
        case dict():
            return {key: _expanded(value) for key, value in node.items()}
        case list():
            return [_expanded(item) for item in node]
    return node


def _keys(part: Data) -> Data:
    """A part whose keys stay as they are."""
    return {key: value for key, value in part.items() if key != "part"}


def _settings(old: Data) -> Data:
    return _keys(old) | {
        "pooled": None,
        "smooth": [],
        "interactions": [],
        "rescales_class_weights": not values.read(old["class_weight"]),
    }


def _for_named_priors(settings: Data, model: Data) -> Data:
    """The changes to settings or parameters with which their `priors` keep their meaning.

    A pooled column of few levels that is named has to stay pooled. As a factor its priors would be
    of contrasts with the first level, and that level could have none. And a column whose only gaps
    were far values will have no effect of gaps to take a prior.
    """
    terms = model["terms"]
    if not (settings.get("priors") and terms):
        return {}
    pairs = settings["priors"]["pairs"]
    named = [str(values.read(name)) for name, _ in pairs]
    names = values.read(model["table"]["names"])
    labels = [f"x{j}" if names is None else str(names[j]) for j in range(model["table"]["width"])]

    pooled = []
    for term in terms["derived"]:
        if term["kind"] == "pooled" and np.isfinite(term["levels"]).sum() <= FACTOR_LEVELS:
            label = labels[term["column"]]
            if any(name == label or name.startswith(f"{label}[") for name in named):
                pooled.append(label)

    gone = []
    for column, _ in terms["missing_values"]:
        cells = [model["data"][part]["rows"][:, column] for part in ("labelled", "unlabelled")]
        if not np.isnan(np.concatenate(cells)).any():
            gone.append(f"{labels[column]}[missing]")
    left = [pair for pair, name in zip(pairs, named, strict=True) if name not in gone]
    return {"priors": {"pairs": left}} | ({"pooled": pooled} if pooled else {})


def _table(old: Data) -> Data:
    typed = [
        {
            "column": position,
            "kind": column["kind"],
            "levels": column["levels"],
            "declared": column["declared"],
        }
        for position, column in old["typed"]["pairs"]
    ]
    return {
        "width": old["width"],
        "names": old["names"],
        "typed": typed,
        "empty": old["empty"]["set"],
    }


def _data(memory: Data) -> Data:
    parts = [_keys(part) for part in memory["labelled"]]
    labelled: Data = {
        key: np.concatenate([part[key] for part in parts])
        for key in ("codes", "weights", "batch", "clock", "tilt", "optimism")
    }
    rows = [part["rows"] for part in parts]
    labelled["rows"] = sparse.vstack(rows, "csr") if sparse.issparse(rows[0]) else np.vstack(rows)
    labelled["index"] = _index([part["names"] for part in parts])

    # The sum of the squared weights matters once a sampling weight arrives. Where rows are gone
    # it is taken to be that of equal weights.
    totals = memory["counts"]
    n_labels = memory["n_labels"]
    weights = labelled["weights"]
    labelled["stands_for"] = np.ones(len(weights))
    squares = totals * totals.sum() / max(n_labels, 1)
    if len(weights) == n_labels and weights.all():
        squares = np.bincount(labelled["codes"], weights**2, len(totals))
    return {
        "labelled": labelled,
        "unlabelled": {"rows": memory["unlabelled"], "keys": memory["keys"]},
        "totals": {
            "weights": totals,
            "squared_weights": squares,
            "are_counts": True,
            "rows": memory["n_rows"],
            "labels": n_labels,
            "batches": memory["n_batches"],
        },
    }


def _index(parts: list[np.ndarray | Data]) -> np.ndarray | Data:
    """The batches' indexes as one, of objects if their types differ."""
    indexes = [values.read(part) for part in parts]
    if len({index.dtype for index in indexes}) > 1:
        indexes = [index.astype(object) for index in indexes]
    return values.write(np.concatenate(indexes))


def _terms(encoding: Data) -> Data | None:
    """Terms that give the encoding's coordinates (x − centre) · weight, in its order."""
    source = encoding["source"]
    level = encoding["level"]
    block = encoding["block"]
    centre = encoding["centre"]
    weight = encoding["weight"]
    if encoding["sparse"] and np.all(level == VALUE):
        return None

    numbers = np.flatnonzero(level == VALUE)
    flags = np.flatnonzero((level >= 0) & (block == 0))
    gaps = np.flatnonzero((level == MISSING) & (block == 0))
    pools = [np.flatnonzero(block == number) for number in range(1, block.max() + 1)]
    main = np.concatenate([numbers, flags])

    baseline = dict(encoding["baseline"]["pairs"])
    factors = [
        {
            "kind": "flag",
            "column": int(source[j]),
            "level": float(level[j]),
            "reference": float(baseline[source[j]]),
            "centre": float(centre[j]),
            "unit": float(weight[j]),
        }
        for j in flags
    ]
    derived: list[Data] = []
    if len(gaps):
        derived.append({"kind": "gap flags", "columns": source[gaps], "unit": weight[gaps]})
    for pool in pools:
        levels = np.where(level[pool] == MISSING, np.inf, level[pool])
        derived.append({"kind": "pooled", "column": int(source[pool[0]]), "levels": levels})
    return {
        "numbers": {
            "columns": source[numbers],
            "centre": centre[numbers],
            "unit": weight[numbers],
            "low": np.full(len(numbers), -np.inf),
            "high": np.full(len(numbers), np.inf),
            "mean": encoding["fill"][numbers],
            "reach": np.tile(encoding["reach"][numbers], (2, 1)),
        },
        "factors": factors,
        "derived": derived,
        "imputation": {"mean": ((encoding["fill"] - centre) * weight)[main], "covariance": None},
        "places": np.concatenate([main, gaps, *pools]),
        "far_values": encoding["strays"]["pairs"],
        "missing_values": encoding["strays"]["pairs"],  # format 2 read a far value as a gap
        "sparse": encoding["sparse"],
        "grouped": False,
    }


def _with_every_column_learnable(terms: Data | None, settings: Data) -> Data | None:
    """A fixed prior keeps its terms for good, so a column that has never varied gets a unit of 1.

    A linear model's weight for it is still at its prior mean of 0. Such a model has the hinge,
    whose probabilities read only the mean, so none changes.
    """
    if terms is None or settings["kernel"] != "linear":
        return terms
    numbers = terms["numbers"]
    unit = np.where(numbers["unit"] == 0, 1.0, numbers["unit"])
    return terms | {"numbers": numbers | {"unit": unit}}


def _basis(features: Data) -> Data | None:
    if features["basis"] is None:
        return None
    basis = _keys(features["basis"])
    return basis | {"kernel": _kernel(basis["kernel"]), "explicit": features["explicit"]}


def _kernel(old: Data) -> Data:
    kind = KERNELS[old["part"]]
    if kind == "sum":
        return {"kind": kind, "first": _kernel(old["first"]), "second": _kernel(old["second"])}
    if kind == "rbf":
        return {"kind": kind, "nugget": 0.0} | _keys(old)
    return {"kind": kind} | _keys(old)


def _gaussian(old: Data) -> Data:
    return {"kind": GAUSSIANS[old["part"]]} | _keys(old)


def _history(records: list[Data]) -> Data:
    keys = ("batch", "n_rows", "n_labelled", "rank", "beta", "forgetting", "accuracy", "log_score")
    history: Data = {key: [record[key] for record in records] for key in keys}
    history["shape"] = [record["weights"].shape for record in records]
    history["weights"] = np.concatenate([record["weights"].ravel() for record in records])
    return history


def _bayesian(old: Data) -> Data:
    learners = [_keys(each) for each in old["learners"]]
    for learner in learners:
        learner["posterior"] = _gaussian(learner["posterior"])
    leader = max(learners, key=lambda learner: learner["log_weight"])
    posterior = leader["posterior"]
    leader["posterior"] = None

    last_fit = _keys(old["last_fit"])
    probes = None
    if len(last_fit["probe"]):
        probes = {key: last_fit[key] for key in ("weights", "mean", "variance")}
        probes |= {"features": last_fit["probe"], "gradient": last_fit["pull"]}
    return {
        "prior": _prior(old, n_scores=len(posterior["mean"])),
        "posterior": posterior,
        "stream": {
            "learners": learners,
            "last_fit": {
                "n_rows": last_fit["n_rows"],
                "due_counts": last_fit["due_counts"],
                # A model that had class weights is fitted afresh at its next batch in any case.
                "class_weights": np.ones(len(last_fit["due_counts"])),
                "probes": probes,
            },
        },
    }


def _prior(old: Data, n_scores: int) -> Data:
    """What was `inherited` from format 1 is fixed, unless a warm-up still has all of its rows."""
    inherited = old["inherited"]
    if inherited and old["last_fit"]["n_rows"] > 0:
        return {"kind": "fixed", "gaussian": _gaussian(inherited)}
    prior = _keys(old["prior"])
    smoothed = prior["smoothed"] and _keys(prior["smoothed"])
    if inherited:
        smoothed = {"mean": inherited["mean"][0], "root": inherited["root"]}
    graph = prior["graph"] and _keys(prior["graph"])
    if graph:
        graph["rows"] = graph.pop("columns")
    return {
        "kind": "normal",
        "mean": prior["mean"],
        "sd": prior["sd"],
        "contrast": np.ones(n_scores),
        "fixed_scales": True,
        "graph": graph,
        "smoothed": smoothed,
    }


def _med(old: Data) -> Data:
    posteriors = old["posteriors"]
    first = posteriors[0]
    update = _keys(first["batch"]) | {
        "prior": _med_weights([each["previous"] for each in posteriors]),
        "y": np.array([each["y"] for each in posteriors]),
        "alpha": np.array([each["alpha"] for each in posteriors]),
        "beta": first["beta"],
        "nu": first["nu"],
    }
    posterior = _med_weights(posteriors) | {"intercept_sd": first["intercept_sd"], "update": update}
    stream = {key: old[key] for key in ("graph", "reviewed", "settled")}
    return {"posterior": posterior, "stream": stream | {"factors": [], "probes": None}}


def _med_weights(posteriors: list[Data]) -> Data:
    return {
        "mean": np.array([each["theta"]["mean"] for each in posteriors]),
        "root": posteriors[0]["theta"]["root"],
        "intercept": [each["intercept"] for each in posteriors],
    }


def _adaptation(old: Data) -> Data:
    """Format 2's adaptations rescaled the terms' coordinates, and never the table's columns."""
    renamed = {"corrections": "modes", "view": "coordinates", "move": "change"}
    arrays = {}
    for old_name, value in old["pairs"]:
        name = re.sub(r"\w+", lambda word: renamed.get(word[0], word[0]), old_name)
        owner, _, last = name.rpartition(".")
        if last == "names":
            drift, balance = value if value.size else ("", "")
            arrays[f"{owner}.drift"] = np.array(drift)
            arrays[f"{owner}.balance"] = np.array(balance)
            arrays[f"{owner}.coordinates.sentinels"] = np.zeros((0, 2))
            arrays[f"{owner}.columns.scale"] = np.zeros(0)
            arrays[f"{owner}.columns.shift"] = np.zeros(0)
            arrays[f"{owner}.columns.sentinels"] = np.zeros((0, 2))
        else:
            arrays[name] = value
        if last == "mix":
            arrays[f"{owner}.selection"] = np.ones(1)
    return arrays
