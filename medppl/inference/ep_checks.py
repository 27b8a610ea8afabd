"""The posterior that `BayesianSVC` reports, against NUTS on its hierarchical model."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.estimators.effects import ClassContrasts
from medppl.features.kernels import Rows, stack
from medppl.inference import comparisons, predictive
from medppl.inference.comparisons import Gaps
from medppl.inference.containers import Sites
from medppl.inference.nuts import Run
from medppl.inference.preconditioned import nuts_draws, span_of
from medppl.inference.problem import Problem
from medppl.inference.report import Findings, Marginals
from medppl.stream.conditioned import Conditioned
from medppl.tables.labels import as_list
from medppl.uncertainty.mixture import Marginal, Mixture

LEAST_ESS = 400
COMPARED_ROWS = 50
COMPARED_LEVELS = 200  # of the pooled levels, and of a basis's weights
COMPARED_EFFECTS = 1_000
ENDS = [0.025, 0.975]
WINDOW = np.array([-0.015, 0, 0.015])  # the levels about an end that give the density there


class _Quantities(NamedTuple):
    """The scores of some `rows`, combined by each of the `contrasts` in turn.

    `is_read` marks those whose intervals a user reads.
    """

    labels: list[str]
    is_read: np.ndarray
    rows: Rows
    contrasts: np.ndarray

    def of_draws(self, weights: np.ndarray, scores: list[int]) -> np.ndarray:
        """Their draws (chain, draw, quantity), given those of the weights of these `scores`."""
        values = predictive.scores(self.rows, weights) @ self.contrasts[:, scores].T
        return values.swapaxes(2, 3).reshape(*weights.shape[:2], -1)


def findings(
    state: Conditioned,
    problem: Problem,
    run: Run,
    tolerance: float,
    level: float,
    rng: np.random.Generator,
) -> Findings:
    """The worst gaps in means, in sds and in the ends of 95% intervals, and the chains' health."""
    if len(problem.codes) == 0:
        raise ValueError("The model keeps no labels to check it against. Fit it to some first.")
    claim = state.review.model_uncertainty
    quantities = _quantities(state, problem, rng)
    numbers = problem.hierarchy.numbers
    scaled = state.features.terms.scaled
    labels = quantities.labels + [f"sd({scaled[n - 1].name(state.schema)})" for n in numbers]
    is_read = np.append(quantities.is_read, np.ones(len(numbers), dtype=bool))
    claimed = _claimed(claim, quantities, numbers)

    def standardised(sites: Sites) -> np.ndarray:
        values = quantities.of_draws(sites["weights"], problem.scores)
        return (np.concatenate([values, sites["scales"]], axis=2) - claimed.mean) / claimed.sd

    draws = nuts_draws(problem, state.posterior, run, rng)
    values = standardised(draws.sites)
    ends = (claimed.quantiles - claimed.mean) / claimed.sd
    read_labels = [labels[j] for j in np.flatnonzero(is_read)]
    gaps = {
        "gap in mean": comparisons.means(labels, values),
        "gap in sd": comparisons.spreads(labels, values),
        "gap in interval": _ends(read_labels, values[..., is_read], ends[:, is_read]),
    }
    rows = comparisons.judged(gaps, level, tolerance)
    rows += comparisons.chain_checks(draws.coordinates, draws.stats["diverging"], LEAST_ESS)

    own = None
    if claim.skewness or claim.levels or claim.densities:  # or the plots would show a Gaussian
        weights, scales = claim.draws(rng, run.chains * run.draws)
        own = standardised({"weights": weights[None], "scales": scales[None][..., numbers]})[0]
    return Findings(rows, [], draws, Marginals(labels, np.concatenate(values), own))


def _ends(labels: list[str], values: np.ndarray, ends: np.ndarray) -> Gaps:
    """The draws' quantiles less the claimed `ends`.

    A quantile's error is that of the mass below it, over the density there.
    """
    found = []
    for name, level, end in zip(("lower", "upper"), ENDS, ends, strict=True):
        at = [f"{label}, {name} end" for label in labels]
        before, quantile, after = np.quantile(values, level + WINDOW, axis=(0, 1))
        mass = comparisons.means(at, 1.0 * (values < quantile))
        errors = mass.errors * (after - before) / np.ptp(WINDOW)
        found.append(Gaps(at, quantile - end, errors, mass.batches))
    return found[0] + found[1]


def _claimed(claim: Mixture, quantities: _Quantities, numbers: np.ndarray) -> Marginal:
    """The means, sds and ends of the quantities, and then of the scales with these numbers."""
    parts = claim.marginals(quantities.rows, quantities.contrasts, ENDS)
    for number in numbers:
        density = claim.densities[number]
        mean, sd = density.mean_and_sd()
        parts.append(Marginal(np.array([mean]), np.array([sd]), density.quantiles(ENDS)[:, None]))
    return Marginal(*(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)))


def _quantities(state: Conditioned, problem: Problem, rng: np.random.Generator) -> _Quantities:
    """The effects or weights, some rows' scores, and the best determined directions."""
    X = problem.features
    labels, effects = _effects(state, rng)
    some = np.sort(rng.permutation(X.shape[0])[:COMPARED_ROWS])
    parts = [effects if sparse.issparse(X) else effects.toarray(), X[some]]
    is_read = [state.features.basis is None] * len(labels) + [True] * len(some)
    labels += [f"score of row {name}" for name in problem.names[some]]
    if not sparse.issparse(X):
        span = span_of(problem, state.posterior)
        count = min(span.rank, comparisons.MAX_DIRECTIONS)
        parts.append(span.readers[:count])
        labels += [f"direction {i}" for i in range(count)]
        is_read += [False] * count

    contrasts = ClassContrasts.of(state)
    matrix = contrasts.matrix
    if len(problem.scores) < len(state.posterior.mean):  # one class against the rest
        matrix = np.eye(len(state.posterior.mean))[problem.scores]
    elif len(matrix) > 1:
        events = as_list(state.classes[contrasts.events])
        labels = [f"{label}, class {event}" for event in events for label in labels]
    return _Quantities(labels, np.tile(is_read, len(matrix)), stack(parts), matrix)


def _effects(state: Conditioned, rng: np.random.Generator) -> tuple[list[str], sparse.csr_array]:
    """The names of θ's entries and of b, and the rows whose scores they are. Of many, a sample."""
    features = state.features
    if features.basis:
        names = [str(j) for j in range(features.rank)]
        matrix = sparse.eye_array(features.rank, format="csr")
        origin = np.zeros(features.rank)
        is_part = np.ones(features.rank, dtype=bool)
    else:
        names, matrix, term = features.terms.effects(state.schema)
        origin = features.terms.origin
        is_part = np.array([each.hyperprior is not None for each in features.terms.all])[term]
    has_varied = abs(matrix).sum(axis=1) > 0
    main = rng.permutation(np.flatnonzero(has_varied & ~is_part))[:COMPARED_EFFECTS]
    parts = rng.permutation(np.flatnonzero(has_varied & is_part))[:COMPARED_LEVELS]
    chosen = np.sort(np.append(main, parts))
    rows = sparse.block_array([[matrix[chosen], None], [origin[None], np.ones((1, 1))]])
    return [*(f"theta[{names[j]}]" for j in chosen), "b"], sparse.csr_array(rows)
