"""Format 3: the statistical model as plain data, and back. docs/saving.md describes each key.

The keys are the format, and the classes are not. A change to a class changes only the code that
writes and reads it. A change to a key needs a new version, and an upgrade from this one.
"""

import math

import numpy as np

from medppl.ep.posteriors import Posterior
from medppl.features.map import FeatureMap
from medppl.storage import distributions, med
from medppl.storage.inputs import read_inputs, write_inputs
from medppl.storage.terms import read_basis, read_terms, write_basis, write_terms
from medppl.storage.values import Data
from medppl.stream.conditioned import Conditioned
from medppl.stream.forgetting import Learner, leader
from medppl.stream.history import Record
from medppl.stream.sequential import Sequential
from medppl.stream.staleness import LastFit, Probes
from medppl.stream.state import State


def write_model(state: State) -> Data:
    features = state.features
    model = write_inputs(state.inputs)
    model["terms"] = write_terms(features.terms)
    model["basis"] = None
    if features.basis:
        model["basis"] = write_basis(features.basis) | {"explicit": features.explicit}
    model["scales"] = {"terms": features.scales, "basis": state.amplitude}
    model["likelihood"] = distributions.write_likelihood(state.likelihood)
    model["history"] = _write_history(state.history)
    if isinstance(state, Sequential):
        return model | _write_med(state)
    assert isinstance(state, Conditioned)
    return model | _write_bayesian(state)


def read_bayesian(model: Data) -> Conditioned:
    inputs = read_inputs(model)
    amplitude = model["scales"]["basis"]
    posterior = distributions.read_gaussian(model["posterior"])
    stream = model["stream"]
    return Conditioned(
        inputs=inputs,
        features=_read_features(model),
        amplitude=amplitude,
        history=_read_history(model["history"]),
        likelihood=distributions.read_likelihood(model["likelihood"], inputs.likelihood),
        prior=distributions.read_prior(model["prior"], amplitude),
        learners=tuple(_read_learner(each, posterior) for each in stream["learners"]),
        last_fit=_read_last_fit(stream["last_fit"]),
    )


def read_med(model: Data) -> Sequential:
    inputs = read_inputs(model)
    stream = model["stream"]
    return Sequential(
        inputs=inputs,
        features=_read_features(model),
        amplitude=model["scales"]["basis"],
        history=_read_history(model["history"]),
        calibration=distributions.read_calibration(model["likelihood"]["calibration"]),
        posteriors=med.read_posteriors(model["posterior"], inputs.options),
        graph_name=stream["graph"],
        reviewed=stream["reviewed"],
        is_settled=stream["settled"],
        factors=tuple(med.read_factors(each) for each in stream["factors"]),
        probes=stream["probes"],
    )


def _write_bayesian(state: Conditioned) -> Data:
    best = leader(state.learners)
    return {
        "prior": distributions.write_prior(state.prior),
        "posterior": distributions.write_gaussian(best.posterior),
        "stream": {
            "learners": [_write_learner(each, each is best) for each in state.learners],
            "last_fit": _write_last_fit(state.last_fit),
        },
    }


def _write_med(state: Sequential) -> Data:
    return {
        "posterior": med.write_posteriors(state.posteriors),
        "stream": {
            "graph": state.graph_name,
            "reviewed": state.reviewed,
            "settled": state.is_settled,
            "factors": [med.write_factors(each) for each in state.factors],
            "probes": state.probes,
        },
    }


def _read_features(model: Data) -> FeatureMap:
    terms = read_terms(model["terms"], model["table"]["width"])
    scales = model["scales"]["terms"]
    basis = model["basis"]
    if basis is None:
        return FeatureMap(terms, scales)
    return FeatureMap(terms, scales, read_basis(basis), basis["explicit"])


def _write_learner(learner: Learner, is_leader: bool) -> Data:
    return {
        "posterior": None if is_leader else distributions.write_gaussian(learner.posterior),
        "rate": learner.rate,
        "span": learner.span,
        "restarts": learner.restarts,
        "since": learner.since,
        "log_weight": learner.log_weight,
        "lost": learner.lost,
    }


def _read_learner(data: Data, leading: Posterior) -> Learner:
    return Learner(
        posterior=distributions.read_gaussian(data["posterior"]) if data["posterior"] else leading,
        rate=data["rate"],
        span=data["span"],
        restarts=data["restarts"],
        since=data["since"],
        log_weight=data["log_weight"],
        lost=data["lost"],
    )


def _write_last_fit(last_fit: LastFit) -> Data:
    probes = None
    if last_fit.probes:
        probes = {
            "features": last_fit.probes.features,
            "weights": last_fit.probes.weights,
            "mean": last_fit.probes.mean,
            "variance": last_fit.probes.variance,
            "gradient": last_fit.probes.gradient,
        }
    return {
        "n_rows": last_fit.n_rows,
        "due_counts": last_fit.due_counts,
        "class_weights": last_fit.class_weights,
        "probes": probes,
    }


def _read_last_fit(data: Data) -> LastFit:
    probes = data["probes"]
    if probes:
        probes = Probes(
            features=probes["features"],
            weights=probes["weights"],
            mean=probes["mean"],
            variance=probes["variance"],
            gradient=probes["gradient"],
        )
    return LastFit(data["n_rows"], data["due_counts"], data["class_weights"], probes)


def _write_history(history: tuple[Record, ...]) -> Data:
    """A column at a time. The weights' shape changes when a class joins."""
    return {
        "batch": [record.batch for record in history],
        "n_rows": [record.n_rows for record in history],
        "n_labelled": [record.n_labelled for record in history],
        "rank": [record.rank for record in history],
        "beta": [record.beta for record in history],
        "forgetting": [record.forgetting for record in history],
        "accuracy": [record.accuracy for record in history],
        "log_score": [record.log_score for record in history],
        "shape": [record.weights.shape for record in history],
        "weights": np.concatenate([record.weights.ravel() for record in history]),
    }


def _read_history(data: Data) -> tuple[Record, ...]:
    ends = np.cumsum([math.prod(shape) for shape in data["shape"]])
    weights = np.split(data["weights"], ends[:-1])
    return tuple(
        Record(
            batch=data["batch"][i],
            n_rows=data["n_rows"][i],
            n_labelled=data["n_labelled"][i],
            rank=data["rank"][i],
            beta=data["beta"][i],
            forgetting=data["forgetting"][i],
            accuracy=data["accuracy"][i],
            log_score=data["log_score"][i],
            weights=weights[i].reshape(shape),
        )
        for i, shape in enumerate(data["shape"])
    )
