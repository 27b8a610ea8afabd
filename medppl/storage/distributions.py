"""Priors, likelihoods and Gaussian posteriors as plain data, and back."""

from dataclasses import replace

from medppl.algebra.gaussian import Gaussian
from medppl.ep.posteriors import ByClass, Diagonal, FullCovariance, Grouped, Posterior
from medppl.likelihoods.base import Likelihood, LogOddsLikelihood
from medppl.likelihoods.calibration import Calibration
from medppl.likelihoods.hinge import Hinge
from medppl.settings.prior import FixedPrior, Graph, Prior
from medppl.storage.values import Data


def write_gaussian(gaussian: Posterior) -> Data:
    match gaussian:
        case FullCovariance():
            return {"kind": "full", "mean": gaussian.mean, "root": gaussian.root}
        case ByClass():
            return {
                "kind": "by class",
                "mean": gaussian.mean,
                "root": gaussian.root,
                "explained": gaussian.explained,
            }
        case Diagonal():
            return {"kind": "diagonal", "mean": gaussian.mean, "variance": gaussian.variance}
        case Grouped():
            return {
                "kind": "grouped",
                "mean": gaussian.others.mean,
                "root": gaussian.others.root,
                "groups": gaussian.groups,
                "offset": gaussian.offset,
                "coupling": gaussian.coupling,
                "conditional": gaussian.conditional,
            }
    raise TypeError(f"The format has no Gaussian {type(gaussian).__name__}.")


def read_gaussian(data: Data) -> Posterior:
    match data["kind"]:
        case "full":
            return FullCovariance(data["mean"], data["root"])
        case "by class":
            return ByClass(data["mean"], data["root"], tuple(data["explained"]))
        case "diagonal":
            return Diagonal(data["mean"], data["variance"])
        case "grouped":
            return Grouped(
                others=FullCovariance(data["mean"], data["root"]),
                groups=data["groups"],
                offset=data["offset"],
                coupling=data["coupling"],
                conditional=data["conditional"],
            )
    raise ValueError(f"there is no Gaussian of the kind {data['kind']!r}")


def write_prior(prior: Prior | FixedPrior) -> Data:
    if isinstance(prior, FixedPrior):
        return {"kind": "fixed", "gaussian": write_gaussian(prior.posterior)}
    joint = prior.joint
    return {
        "kind": "normal",
        "mean": prior.mean,
        "sd": prior.sd,
        "contrast": prior.contrast,
        "fixed_scales": prior.has_fixed_scales,
        "graph": _write_graph(prior.graph) if prior.graph else None,
        # Working this out again in a basis that has since grown would round otherwise.
        "smoothed": {"mean": joint.mean, "root": joint.root} if joint else None,
    }


def read_prior(data: Data, amplitude: float) -> Prior | FixedPrior:
    if data["kind"] == "fixed":
        return FixedPrior(read_gaussian(data["gaussian"]))
    smoothed = data["smoothed"]
    return Prior(
        mean=data["mean"],
        sd=data["sd"],
        contrast=data["contrast"],
        amplitude=amplitude,
        graph=_read_graph(data["graph"]) if data["graph"] else None,
        joint=Gaussian(smoothed["mean"], smoothed["root"]) if smoothed else None,
        has_fixed_scales=data["fixed_scales"],
    )


def write_likelihood(likelihood: Likelihood) -> Data:
    """Its calibration alone, since the settings and the classes say the rest."""
    match likelihood:
        case LogOddsLikelihood():
            return {"slope": likelihood.slope}
        case Hinge(calibration=None):
            return {"calibration": None}
        case Hinge(calibration=Calibration() as calibration):
            return {"calibration": _write_calibration(calibration)}
    raise TypeError(f"The format has no likelihood {type(likelihood).__name__}.")


def read_likelihood(data: Data, uncalibrated: Likelihood) -> Likelihood:
    if isinstance(uncalibrated, LogOddsLikelihood):
        return replace(uncalibrated, slope=data["slope"])
    calibration = read_calibration(data["calibration"]) if data["calibration"] else None
    return Hinge(uncalibrated.C, uncalibrated.n_scores, calibration)


def read_calibration(data: Data) -> Calibration:
    return Calibration(
        slope=data["slope"],
        mixing=data["mixing"],
        offset=data["offset"],
        scores=data["scores"],
        codes=data["codes"],
        weights=data["weights"],
        n_unused=data["n_unused"],
        doubt=data["doubt"],
    )


def _write_calibration(calibration: Calibration) -> Data:
    return {
        "slope": calibration.slope,
        "mixing": calibration.mixing,
        "offset": calibration.offset,
        "scores": calibration.scores,
        "codes": calibration.codes,
        "weights": calibration.weights,
        "n_unused": calibration.n_unused,
        "doubt": calibration.doubt,
    }


def _write_graph(graph: Graph) -> Data:
    return {
        "name": graph.name,
        "rows": graph.columns,
        "laplacian": graph.laplacian,
        "beta": graph.beta,
        "rank": graph.rank,
    }


def _read_graph(data: Data) -> Graph:
    return Graph(data["name"], data["rows"], data["laplacian"], data["beta"], data["rank"])
