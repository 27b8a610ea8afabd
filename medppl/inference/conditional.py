"""A `BayesianSVC` posterior: its NumPyro model on all kept rows, and draws from that or from EP."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from medppl.ep.posteriors import FullCovariance, Grouped
from medppl.estimators.effects import scale_unit
from medppl.inference import ep_checks, preconditioned
from medppl.inference.containers import Sites
from medppl.inference.nuts import Draws, Run
from medppl.inference.problem import Problem
from medppl.inference.report import Findings
from medppl.inference.span import for_jax
from medppl.stream.conditioned import Conditioned
from medppl.stream.review import NoUncertaintyError, Review
from medppl.uncertainty.whitened import symmetric_root


@dataclass(frozen=True)
class Conditional:
    """One `problem` of a classifier's `state`. With `is_prior`, its exact draws are the prior's.

    Its draws are "weights", with the axes (chain, draw, score, weight) and the intercept last, and
    the "scales" that are averaged over.
    """

    state: Conditioned
    problem: Problem
    is_prior: bool = False

    n_margins: ClassVar = 0
    has_flat_prior: ClassVar = False
    default_draws: ClassVar = 1000
    default_tolerance: ClassVar = 0.15

    @classmethod
    def each(cls, state: Conditioned) -> list[Conditional]:
        """The independent parts of a classifier's posterior."""
        return [cls(state, problem) for problem in Problem.each(state)]

    @property
    def sites(self) -> tuple[str, ...]:
        """The names that are reported."""
        return ("theta", "b", "sd") if self.problem.hierarchy.hyperpriors else ("theta", "b")

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of scores and of features, apart from the intercept."""
        return len(self.problem.scores), self.state.features.rank

    @property
    def scaled_terms(self) -> list[str]:
        """The name of the term that each averaged scale belongs to."""
        terms = self.state.features.terms.scaled
        return [terms[n - 1].name(self.state.schema) for n in self.problem.hierarchy.numbers]

    def model(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """The model and its arguments. Nothing that EP found is among them."""
        arguments = self.problem.arguments(lambda X: X[:, :-1])
        arguments["X"] = for_jax(arguments["X"])
        return self.problem.model, arguments | self.problem.priors()

    def prior(self) -> Conditional:
        return replace(self, is_prior=True)

    def exact_draws(self, shape: tuple[int, ...], rng: np.random.Generator) -> Draws:
        """Independent draws from the posterior that `summary` reports."""
        count = math.prod(shape)
        if self.is_prior:
            weights, scales = self.problem.prior_draws(rng, count)
        else:
            weights, scales = self.state.uncertainty.draws(rng, count)
            weights = weights[:, self.problem.scores]
            scales = scales[:, self.problem.hierarchy.numbers]
        weights = weights.reshape(*shape, *weights.shape[1:])
        return Draws({"weights": weights, "scales": scales.reshape(*shape, scales.shape[1])})

    def nuts_draws(self, run: Run, rng: np.random.Generator) -> Draws:
        """NUTS on the model. Under sampling weights, its draws take the sandwich covariance."""
        draws = preconditioned.nuts_draws(self.problem, self.state.posterior, run, rng)
        if not self.state.inputs.has_sampling_weights or not self.problem.likelihood.is_likelihood:
            return draws
        weights = _sandwiched(draws.sites["weights"], self.state.review)
        return replace(draws, sites=draws.sites | {"weights": weights})

    def weights(self, sites: Sites) -> np.ndarray:
        """The draws that give scores, with axes (chain, draw, score, feature)."""
        return sites["weights"]

    def all_scales(self, sites: Sites) -> np.ndarray:
        """The draws (chain, draw, scale) of every term's scale, whether averaged over or given."""
        scales = np.tile(self.state.features.scales, (*sites["scales"].shape[:2], 1))
        scales[..., self.problem.hierarchy.numbers] = sites["scales"]
        return scales

    def reported(self, draws: Draws, wanted: Sequence[str], rng: np.random.Generator) -> Sites:
        """θ and b, and the averaged scales in the units of `summary`."""
        weights = draws.sites["weights"]
        weights = weights if self.shape[0] > 1 else weights[:, :, 0]
        sites = {"theta": weights[..., :-1], "b": weights[..., -1]}
        if "sd" in self.sites:
            units = [scale_unit(self.state, number) for number in self.problem.hierarchy.numbers]
            sites["sd"] = draws.sites["scales"] * units
        return sites

    def findings(
        self,
        names: Sequence[str],
        run: Run | None,
        tolerance: float,
        level: float,
        rng: np.random.Generator,
    ) -> Findings:
        """The averaged posterior against NUTS's. It names its quantities as `summary` does."""
        assert run
        return ep_checks.findings(self.state, self.problem, run, tolerance, level, rng)

    @property
    def covered(self) -> str:
        """What `findings` covers."""
        start = "the prior" if self.problem.fixed_root is None else "the posterior in its file"
        text = (
            f"EP's approximate posterior against NUTS, from {start} through all "
            f"{len(self.problem.codes):,} kept labels."
        )
        if self.scaled_terms:
            scales = ", ".join(f"sd({name})" for name in self.scaled_terms)
            text += f" NUTS samples {scales}. The prior's other settings are taken as given."
        else:
            text += " The prior's settings are taken as given."
        if self.state.inputs.has_sampling_weights:
            text += (
                " This is the model's own posterior, without the sandwich covariance that summary "
                "and sample apply under sampling weights."
            )
        return text


def _sandwiched(weights: np.ndarray, review: Review) -> np.ndarray:
    """Draws moved about their mean, as from the model's covariance to the sandwich covariance.

    This is the adjustment of Williams and Savitsky (2021). Eliminated levels follow the others.
    """
    try:
        robust = review.uncertainty
    except NoUncertaintyError:  # nor has `summary` any sd to agree with
        return weights
    node = int(robust.shares.argmax())
    model = review.model_uncertainty.nodes[node].posterior
    sandwich = robust.nodes[node].posterior
    deviations = weights - weights.mean(axis=(0, 1))
    if isinstance(model, Grouped) and isinstance(sandwich, Grouped):
        shift = _shift(deviations[..., model.other_columns], model.others, sandwich.others)
        by_level = np.tensordot(shift.reshape(*shift.shape[:2], -1), model.coupling, (2, 2))
        by_level = by_level.reshape(*by_level.shape[:3], len(model.mean), -1)
        weights = weights.copy()
        weights[..., model.other_columns] += shift
        weights[..., model.groups] += by_level.swapaxes(2, 3)
        return weights
    assert isinstance(model, FullCovariance)
    assert isinstance(sandwich, FullCovariance)
    return weights + _shift(deviations, model, sandwich)


def _shift(deviations: np.ndarray, model: FullCovariance, sandwich: FullCovariance) -> np.ndarray:
    """The least move, in the `model`'s metric, that takes its covariance to the `sandwich`'s."""
    relative = np.linalg.solve(model.root, sandwich.root)
    stretch = symmetric_root(relative @ relative.T, least=0, most=np.inf)
    flat = deviations.reshape(-1, len(stretch))
    stretched = model.root @ stretch @ np.linalg.solve(model.root, flat.T)
    return stretched.T.reshape(deviations.shape) - deviations
