"""Format 1, which medppl 0.1.0 wrote, read into the plain data of format 2.

Its `BayesianSVC` had the hinge and kept only a sample of its rows. So its posterior becomes the
prior of later batches, and the sample serves `adapt` alone. In a warm-up all rows are at hand, and
the next batch refits.
"""

from typing import Any

import numpy as np
from scipy import sparse

Data = dict[str, Any]


def upgraded(manifest: Data) -> Data:
    """The manifest that format 2 has for the same model."""
    old, parameters = _without_records(manifest["state"]), dict(manifest["parameters"])
    is_med, warming_up = manifest["kind"] == "MEDClassifier", old["buffer"] is not None
    if not warming_up:  # a kernel that was set later had no effect
        parameters["kernel"] = old["kernel"]["kind"]
    if not is_med:
        C = old["default_C"] if parameters["C"] == "auto" else parameters["C"]
        parameters |= {"margin": "exponential", "C": C}
    settings = {key: None if value == "auto" else value for key, value in parameters.items()}
    del settings["unlabeled"]
    settings |= {
        "kernel": old["kernel"]["kind"],
        "margin": "exponential",
        "C": float(settings["C"] or old["default_C"]),
        "seed": settings.pop("random_state") or 0,
        "memory_mb": 0.0 if is_med else 128.0,
    }
    names, scores = old["feature_names"], old["calibration"]["scores"]
    table = _part("table", width=len(old["scaler"]["centre"]), names=names and names["objects"])
    memory, size = _memory(old, weight=float(is_med or warming_up)), scores.shape[1]
    weight_sd = 1.0 if old["basis"] else old["kernel"]["variance"] ** 0.5
    model = {
        "given": _part(
            "given",
            table=table,
            classes=old["classes"],
            declared=True,
            settings=_part("settings", **settings),
            memory=memory,
        ),
        "features": _features(old, memory["labelled"][0]["rows"], weight_sd),
        "calibration": _part(
            "calibration",
            **old["calibration"],
            mixing=np.eye(size),
            offset=np.zeros(size),
            weights=np.ones(len(scores)),
        ),
        "amplitude": 1.0,
        "history": [_record(row, size) for row in old["history"]],
    }
    model |= _med(old) if is_med else _bayesian(old, settings, weight_sd)
    return {"classifier": "med" if is_med else "bayesian", "parameters": parameters, "model": model}


def _part(name: str, /, **keys: Any) -> Data:
    return {"part": name, **keys}


def _without_records(node: Any) -> Any:
    match node:
        case {"record": _, "fields": fields}:
            return {key: _without_records(value) for key, value in fields.items()}
        case list():
            return [_without_records(item) for item in node]
    return node


def _memory(old: Data, weight: float) -> Data:
    scaler, reservoir = old["scaler"], old["reservoir"]
    if old["buffer"]:
        rows, codes = old["buffer"]
        names = np.flatnonzero(codes >= 0)
        rows = rows.toarray() if sparse.issparse(rows) and not scaler["keeps_sparse"] else rows
    else:
        rows, codes = reservoir["rows"], reservoir["codes"]
        names = np.full(len(codes), -1)  # their places in the stream were not recorded
        if not scaler["keeps_sparse"]:
            rows = _unscaled(rows, scaler["centre"], scaler["weight"])
    known, n_unlabelled = np.flatnonzero(codes >= 0), np.count_nonzero(codes < 0)
    n, n_labels, n_batches = len(known), int(old["class_counts"].sum()), int(old["history"][-1, 0])
    zeros = np.zeros((n, len(old["posteriors"])))
    labelled = _part(
        "rows",
        rows=rows[known],
        codes=codes[known],
        weights=np.full(n, weight),
        names=names,
        batch=np.full(n, n_batches),
        clock=np.full(n, n_labels),
        tilt=zeros,
        optimism=reservoir["optimism"] if len(reservoir["codes"]) == n else zeros,
    )
    return _part(
        "memory",
        labelled=[labelled],
        unlabelled=rows[np.flatnonzero(codes < 0)],
        keys=np.random.default_rng(0).random(n_unlabelled),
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


def _features(old: Data, rows: Any, weight_sd: float) -> Data:
    scaler, basis = old["scaler"], old["basis"]
    width, fill = len(scaler["centre"]), scaler["centre"]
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
        sparse=scaler["keeps_sparse"],
    )
    if basis:
        kernel = basis["kernel"]
        sd, gamma = kernel["variance"] ** 0.5, kernel["gamma"]
        kernels = {
            "linear": _part("linear kernel", sd=sd),
            "rbf": _part("rbf kernel", sd=sd, gamma=gamma),
            "poly": _part("polynomial kernel", sd=sd, gamma=gamma, degree=kernel["degree"]),
        }
        basis = _part("basis", **basis | {"kernel": kernels[kernel["kind"]]})
    unseen_sd = np.array([0.0 if basis else weight_sd])
    return _part("features", encoding=encoding, unseen_sd=unseen_sd, basis=basis)


def _record(row: np.ndarray, n_scores: int) -> Data:
    counts = dict(zip(("batch", "n_rows", "n_labelled", "rank"), map(int, row), strict=False))
    figures = dict(zip(("beta", "accuracy", "log_score"), row[4:7].tolist(), strict=True))
    weights = row[7:].reshape(2, n_scores, -1)
    return _part("record", **counts, **figures, forgetting=0.0, weights=weights)


def _med(old: Data) -> Data:
    def posterior(fields: Data | None) -> Data | None:
        if fields is None:
            return None
        fields, batch = dict(fields), fields["batch"] and dict(fields["batch"])
        fields["theta"] = _part("gaussian", **fields.pop("gaussian"))
        fields["batch"] = batch and _part("batch", features=batch.pop("X"), **batch)
        return _part("med posterior", **fields | {"previous": posterior(fields["previous"])})

    return _part(
        "med model",
        posteriors=[posterior(each) for each in old["posteriors"]],
        graph="unrecorded" if old["posteriors"][0]["beta"] else None,
        reviewed=old["n_rows"],
        settled=old["buffer"] is None,
    )


def _bayesian(old: Data, settings: Data, weight_sd: float) -> Data:
    gaussians = [each["gaussian"] for each in old["posteriors"]]
    mean, roots = np.array([g["mean"] for g in gaussians]), [g["root"] for g in gaussians]
    posterior = _part("joint gaussian", mean=mean, root=roots[0])
    if len(roots) > 1:
        # A correlation matrix's eigenvalues are at most its size, so every covariance is below SSᵀ.
        sd = np.max([np.linalg.norm(root, axis=1) for root in roots], axis=0)
        sd *= np.sqrt(len(sd) + 1)
        shares = (root / sd[:, None] for root in roots)
        explained = [np.linalg.cholesky(np.eye(len(sd)) - s @ s.T).T.copy() for s in shares]
        posterior = _part("gaussian by class", mean=mean, root=np.diag(sd), explained=explained)
    sd = np.append(np.full(mean.shape[1] - 1, weight_sd), settings["intercept_sd"] or 1.0)
    return _part(
        "bayesian model",
        prior=_part("prior", mean=0 * sd, sd=sd),
        learners=[_part("learner", posterior=posterior)],
        inherited=_smoothed_prior(old["posteriors"], sd) if old["buffer"] else posterior,
        last_fit=_part(
            "last fit",
            n_rows=0 if old["buffer"] else old["n_rows"],
            due_counts=old["class_counts"].astype(float),
        ),
    )


def _smoothed_prior(posteriors: list[Data], sd: np.ndarray) -> Data | None:
    """What the labels of a warm-up were conditioned on, if it was not the plain prior."""
    beta, batch, size = posteriors[0]["beta"], posteriors[0]["batch"], len(posteriors)
    if not beta:
        return None
    joined = np.diff(batch["laplacian"].indptr) > 0
    X = np.pad(batch["X"] - batch["X"][joined].mean(axis=0), ((0, 0), (0, 1)))
    precision = np.diag(sd**-2) + 2 * beta * X.T @ (batch["laplacian"] @ X)
    root, mean = np.linalg.inv(np.linalg.cholesky(precision)).T.copy(), np.zeros((size, len(sd)))
    if size == 1:
        return _part("joint gaussian", mean=mean, root=root)
    return _part("gaussian by class", mean=mean, root=root, explained=[root[:0]] * size)
