"""Format 1, which medppl 0.1.0 wrote, turned into the plain data of format 2.

Its `BayesianSVC` had the hinge and kept only a sample of its rows. So its posterior becomes the
prior of later batches, and the sample serves `adapt` alone. In a warm-up all rows are at hand, and
the next batch refits.
"""

from typing import Any

import numpy as np
from scipy import sparse

from medppl.features.kernels import Rows
from medppl.storage.values import Data

NO_PAIRS: Data = {"pairs": []}


def upgraded(manifest: Data) -> Data:
    """The manifest that format 2 has for the same model."""
    old = _without_records(manifest["state"])
    is_med = manifest["kind"] == "MEDClassifier"
    is_warming_up = old["buffer"] is not None
    parameters = dict(manifest["parameters"])
    if not is_warming_up:  # a kernel that was set later had no effect
        parameters["kernel"] = old["kernel"]["kind"]
    if not is_med:
        C = old["default_C"] if parameters["C"] == "auto" else parameters["C"]
        parameters |= {"margin": "exponential", "C": C}

    settings = _settings(old, parameters, is_med)
    memory = _memory(old, weight=float(is_med or is_warming_up))
    n_scores = len(old["posteriors"])
    weight_sd = 1.0 if old["basis"] else old["kernel"]["variance"] ** 0.5
    model = {
        "given": _part(
            "given",
            table=_table(old),
            classes=old["classes"],
            declared=True,
            settings=settings,
            memory=memory,
        ),
        "features": _features(old, memory["labelled"][0]["rows"], weight_sd),
        "calibration": _part(
            "calibration",
            **old["calibration"],
            mixing=np.eye(n_scores),
            offset=np.zeros(n_scores),
            weights=np.ones(len(old["calibration"]["scores"])),
            n_unused=0,
            doubt=0.0,
        ),
        "amplitude": 1.0,
        "history": [_record(row, n_scores) for row in old["history"]],
    }
    model |= _med(old) if is_med else _bayesian(old, settings, weight_sd)
    return {
        "version": 2,
        "classifier": "med" if is_med else "bayesian",
        "parameters": parameters,
        "model": model,
        "adaptation": None,
    }


def _part(name: str, /, **keys: Any) -> Data:
    return {"part": name, **keys}


def _without_records(node: Any) -> Any:
    match node:
        case {"record": _, "fields": fields}:
            return {key: _without_records(value) for key, value in fields.items()}
        case list():
            return [_without_records(item) for item in node]
    return node


def _settings(old: Data, parameters: Data, is_med: bool) -> Data:
    settings = {key: None if value == "auto" else value for key, value in parameters.items()}
    del settings["unlabeled"]
    settings["seed"] = settings.pop("random_state") or 0
    settings |= {
        "kernel": old["kernel"]["kind"],
        "margin": "exponential",
        "C": float(settings["C"] or old["default_C"]),
        "forgetting": 0.0,
        "priors": NO_PAIRS,
        "class_weight": None,
        "memory_mb": 0.0 if is_med else 128.0,
    }
    return _part("settings", **settings)


def _table(old: Data) -> Data:
    names = old["feature_names"]
    return _part(
        "table",
        width=len(old["scaler"]["centre"]),
        names=names["objects"] if names else None,
        typed=NO_PAIRS,
        empty={"set": []},
    )


def _memory(old: Data, weight: float) -> Data:
    scaler = old["scaler"]
    reservoir = old["reservoir"]
    if old["buffer"]:
        rows, codes = old["buffer"]
        if sparse.issparse(rows) and not scaler["keeps_sparse"]:
            rows = rows.toarray()
        names = np.flatnonzero(codes >= 0)
    else:
        rows = reservoir["rows"]
        codes = reservoir["codes"]
        names = np.full(len(codes), -1)  # their places in the stream were not recorded
        if not scaler["keeps_sparse"]:
            rows = _unscaled(rows, scaler["centre"], scaler["weight"])
    known = np.flatnonzero(codes >= 0)
    unknown = np.flatnonzero(codes < 0)
    n_labels = int(old["class_counts"].sum())
    n_batches = int(old["history"][-1, 0])
    zeros = np.zeros((len(known), len(old["posteriors"])))
    labelled = _part(
        "rows",
        rows=rows[known],
        codes=codes[known],
        weights=np.full(len(known), weight),
        names=names,
        batch=np.full(len(known), n_batches),
        clock=np.full(len(known), n_labels),
        tilt=zeros,
        optimism=reservoir["optimism"] if len(reservoir["codes"]) == len(known) else zeros,
    )
    return _part(
        "memory",
        labelled=[labelled],
        unlabelled=rows[unknown],
        keys=np.random.default_rng(0).random(len(unknown)),
        counts=old["class_counts"].astype(float),
        n_rows=old["n_rows"],
        n_labels=n_labels,
        n_batches=n_batches,
    )


def _unscaled(rows: np.ndarray, centre: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The rows as they were read. Rounding makes a 0 a 0 again, and equal to those yet to come."""
    raw = rows / np.where(weight, weight, 1) + centre
    size = np.maximum(np.maximum(np.abs(raw), np.abs(centre)), 1e-280)
    shift = 10 ** (14 - np.ceil(np.log10(size)))
    return np.where(centre == 0, raw, np.round(raw * shift) / shift)


def _features(old: Data, rows: Rows, weight_sd: float) -> Data:
    scaler = old["scaler"]
    width = len(scaler["centre"])
    fill = scaler["centre"]
    reach = np.broadcast_to(np.inf, width)
    if not scaler["keeps_sparse"] and len(rows):
        fill = rows.mean(axis=0)
        reach = np.abs(rows - fill).max(axis=0)
    encoding = _part(
        "encoding",
        source=np.arange(width),
        level=np.broadcast_to(-2, width),
        block=np.broadcast_to(0, width),
        centre=scaler["centre"],
        weight=scaler["weight"],
        fill=fill,
        reach=reach,
        baseline=NO_PAIRS,
        strays=NO_PAIRS,
        sparse=scaler["keeps_sparse"],
    )
    basis = old["basis"]
    if basis:
        basis = _part("basis", **basis | {"kernel": _kernel(basis["kernel"])})
    return _part(
        "features",
        encoding=encoding,
        unseen_sd=np.array([0.0 if basis else weight_sd]),
        basis=basis,
        explicit=np.zeros(0, dtype=int),
    )


def _kernel(old: Data) -> Data:
    sd = old["variance"] ** 0.5
    kernels = {
        "linear": _part("linear kernel", sd=sd),
        "rbf": _part("rbf kernel", sd=sd, gamma=old["gamma"], relevance=1.0),
        "poly": _part("polynomial kernel", sd=sd, gamma=old["gamma"], degree=old["degree"]),
    }
    return kernels[old["kind"]]


def _record(row: np.ndarray, n_scores: int) -> Data:
    counts = dict(zip(("batch", "n_rows", "n_labelled", "rank"), map(int, row), strict=False))
    figures = dict(zip(("beta", "accuracy", "log_score"), row[4:7].tolist(), strict=True))
    weights = row[7:].reshape(2, n_scores, -1)
    return _part("record", **counts, **figures, forgetting=0.0, weights=weights)


def _med(old: Data) -> Data:
    return _part(
        "med model",
        posteriors=[_med_posterior(each) for each in old["posteriors"]],
        graph="unrecorded" if old["posteriors"][0]["beta"] else None,
        reviewed=old["n_rows"],
        settled=old["buffer"] is None,
    )


def _med_posterior(old: Data) -> Data:
    posterior = _part("med posterior", **old, margin="exponential")
    posterior["theta"] = _part("gaussian", **posterior.pop("gaussian"))
    if old["batch"]:
        batch = _part("batch", **old["batch"])
        batch["features"] = batch.pop("X")
        posterior["batch"] = batch
    if old["previous"]:
        posterior["previous"] = _med_posterior(old["previous"])
    return posterior


def _bayesian(old: Data, settings: Data, weight_sd: float) -> Data:
    posterior = _gaussian([each["gaussian"] for each in old["posteriors"]])
    rank = posterior["mean"].shape[1] - 1
    sd = np.append(np.full(rank, weight_sd), settings["intercept_sd"] or 1.0)
    prior = _part("prior", mean=0 * sd, sd=sd, amplitude=1.0, graph=None, smoothed=None)
    if old["buffer"] and old["posteriors"][0]["beta"]:
        prior["smoothed"] = _smoothed_prior(old["posteriors"][0], sd)
    learner = _part(
        "learner",
        posterior=posterior,
        rate=0.0,
        span=np.inf,
        restarts=False,
        since=0,
        log_weight=0.0,
        lost=0.0,
    )
    last_fit = _part(
        "last fit",
        n_rows=0 if old["buffer"] else old["n_rows"],
        due_counts=old["class_counts"].astype(float),
        **dict.fromkeys(("probe", "weights", "mean", "variance", "pull"), np.zeros((0, 0))),
    )
    return _part(
        "bayesian model",
        prior=prior,
        learners=[learner],
        inherited=None if old["buffer"] else posterior,
        last_fit=last_fit,
    )


def _gaussian(scores: list[Data]) -> Data:
    """One Gaussian for all the scores, which were independent."""
    mean = np.array([each["mean"] for each in scores])
    roots = [each["root"] for each in scores]
    if len(roots) == 1:
        return _part("joint gaussian", mean=mean, root=roots[0])
    # A correlation matrix's eigenvalues are at most its size, so every covariance is below SSᵀ.
    sd = np.max([np.linalg.norm(root, axis=1) for root in roots], axis=0)
    sd *= np.sqrt(len(sd) + 1)
    shares = (root / sd[:, None] for root in roots)
    explained = [np.linalg.cholesky(np.eye(len(sd)) - s @ s.T).T.copy() for s in shares]
    return _part("gaussian by class", mean=mean, root=np.diag(sd), explained=explained)


def _smoothed_prior(posterior: Data, sd: np.ndarray) -> Data:
    """What the labels of a warm-up were conditioned on. The file lacks the rows of its graph."""
    batch = posterior["batch"]
    is_joined = np.diff(batch["laplacian"].indptr) > 0
    X = np.pad(batch["X"] - batch["X"][is_joined].mean(axis=0), ((0, 0), (0, 1)))
    precision = np.diag(sd**-2) + 2 * posterior["beta"] * X.T @ (batch["laplacian"] @ X)
    root = np.linalg.inv(np.linalg.cholesky(precision)).T.copy()
    return _part("gaussian", mean=np.zeros(len(sd)), root=root)
