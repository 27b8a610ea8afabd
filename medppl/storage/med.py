"""MED's posterior, with the update that gave it, as plain data and back."""

from collections.abc import Sequence

import numpy as np

from medppl.algebra.gaussian import Gaussian
from medppl.med.batch import Batch
from medppl.med.factors import Factors
from medppl.med.posterior import MEDPosterior
from medppl.settings.options import Options
from medppl.storage.values import Data


def write_posteriors(posteriors: Sequence[MEDPosterior]) -> Data:
    """The scores share one covariance, one batch and one β."""
    first = posteriors[0]
    batch = first.batch
    assert batch
    priors = [each.previous for each in posteriors if each.previous]
    update = {
        "prior": _write_weights(priors),
        "features": batch.X,
        "labelled": batch.labelled,
        "laplacian": batch.laplacian,
        "centred": batch.centred,
        "y": np.array([each.y for each in posteriors]),
        "alpha": np.array([each.alpha for each in posteriors]),
        "beta": first.beta,
        "nu": first.nu,
    }
    return _write_weights(posteriors) | {"intercept_sd": first.intercept_sd, "update": update}


def read_posteriors(data: Data, options: Options) -> tuple[MEDPosterior, ...]:
    update = data["update"]
    prior = update["prior"]
    batch = Batch(update["features"], update["labelled"], update["laplacian"], update["centred"])
    posteriors = []
    for k, mean in enumerate(data["mean"]):
        previous = MEDPosterior(
            gaussian=Gaussian(prior["mean"][k], prior["root"]),
            intercept=prior["intercept"][k],
            intercept_sd=data["intercept_sd"],
        )
        posterior = MEDPosterior(
            gaussian=Gaussian(mean, data["root"]),
            intercept=data["intercept"][k],
            intercept_sd=data["intercept_sd"],
            previous=previous,
            batch=batch,
            y=update["y"][k],
            alpha=update["alpha"][k],
            C=options.C,
            beta=update["beta"],
            nu=update["nu"],
            margin=options.margin,
        )
        posteriors.append(posterior)
    return tuple(posteriors)


def write_factors(factors: Factors) -> Data:
    return {
        "batch": factors.batch,
        "size": factors.size,
        "theta": factors.theta,
        "intercept": factors.intercept,
        "intercept_sd": factors.intercept_sd,
        "n_labelled": factors.n_labelled,
        "labelled": factors.labelled,
        "alpha": factors.alpha,
        "margin": factors.margin,
        "C": factors.C,
        "beta": factors.beta,
        "nu": factors.nu,
        "roughness": factors.roughness,
    }


def read_factors(data: Data) -> Factors:
    return Factors(
        batch=data["batch"],
        size=data["size"],
        theta=data["theta"],
        intercept=data["intercept"],
        intercept_sd=data["intercept_sd"],
        n_labelled=data["n_labelled"],
        labelled=data["labelled"],
        alpha=data["alpha"],
        margin=data["margin"],
        C=data["C"],
        beta=data["beta"],
        nu=data["nu"],
        roughness=data["roughness"],
    )


def _write_weights(posteriors: Sequence[MEDPosterior]) -> Data:
    return {
        "mean": np.array([each.mean for each in posteriors]),
        "root": posteriors[0].gaussian.root,
        "intercept": [each.intercept for each in posteriors],
    }
