"""One step of a stream: from a state and a batch to the next state."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from medppl.estimators import smoothing
from medppl.estimators.landmarks import make_room
from medppl.estimators.reservoir import Reservoir
from medppl.estimators.state import Posterior, State
from medppl.features.graph import knn_laplacian
from medppl.features.kernels import Rows, stack
from medppl.med.batch import Batch
from medppl.tables import labels

FIXED_BETA_GRAPH_ROWS = 20_000


@dataclass(frozen=True)
class Rule:
    """How to learn from a batch. A `beta` of None is chosen from the data."""

    update_each: Callable[..., list[Posterior]]
    forgets: bool
    C: float
    beta: float | None
    n_neighbors: int
    max_rank: int
    seed: int


def learn(state: State, X: Rows, codes: np.ndarray, rule: Rule) -> tuple[State, np.ndarray]:
    """The state after a batch, and the leave-one-out scores of the batch's labelled rows."""
    rng = np.random.default_rng([rule.seed, state.n_rows])
    scaler = state.scaler.awakened(X)
    labelled, n_classes = np.flatnonzero(codes >= 0), len(state.classes)
    known, signs = scaler(X[labelled]), labels.signs(codes[labelled], n_classes)

    joined = _graph_rows(codes, rule, rng)
    graph_rows = scaler(X[joined])
    laplacian, beta, errors = _smoothness(state, graph_rows, codes[joined], len(codes), rule)
    extra = np.flatnonzero(codes[joined] < 0) if beta else np.zeros(0, dtype=int)

    changed = make_room(state, known, graph_rows[extra], rule.max_rank, rule.forgets, rng)
    rows = stack([known, graph_rows[extra]]) if beta else known
    features = rows if changed.basis is None else changed.basis.features(rows)
    if beta:
        places = np.searchsorted(labelled, joined)
        places[extra] = len(labelled) + np.arange(len(extra))
        laplacian = _embedded(laplacian, places, len(features))
    batch = Batch(features, np.arange(len(features)) < len(labelled), laplacian, centred=True)
    posteriors = rule.update_each(list(changed.posteriors), batch, signs, rule.C, beta)

    left_out, constraints = zip(*(each.leave_one_out() for each in posteriors), strict=True)
    held_out = np.column_stack(left_out)
    after = replace(changed, scaler=scaler, posteriors=tuple(posteriors))
    optimism = batch.X_labelled @ after.means + after.intercepts - held_out
    # Each constraint overwrites about one old coordinate, or half of one if it brought its own.
    added = max(len(after.means) - len(state.means), 0)
    retention = np.clip(1 - (np.array(constraints) - added / 2) / (len(after.means) + 1), 0, 1)
    arrivals = Reservoir(known, codes[labelled], rng.random(len(labelled)), optimism)
    after = replace(
        after,
        reservoir=state.reservoir.extended(arrivals, n_classes, retention),
        class_counts=state.class_counts + np.bincount(codes[labelled], minlength=n_classes),
        smoothing_errors=errors,
        n_rows=state.n_rows + len(codes),
    )
    return after, held_out


def _graph_rows(codes: np.ndarray, rule: Rule, rng: np.random.Generator) -> np.ndarray:
    """The rows to build the graph on: all of them or a sample, with labelled ones first."""
    # Smoothing shrinks the scores, and only labels of two classes can restore the margins.
    unusable = rule.beta is None and (codes.min() >= 0 or len(np.unique(codes)) < 3)
    if rule.beta == 0 or unusable:
        return np.zeros(0, dtype=int)
    order = rng.permutation(len(codes))
    first = np.flatnonzero(codes[order] >= 0)[: smoothing.JUDGED_LABELS]
    most = smoothing.GRAPH_ROWS if rule.beta is None else FIXED_BETA_GRAPH_ROWS
    return np.append(order[first], np.delete(order, first))[:most]


def _smoothness(
    state: State, rows: Rows, codes: np.ndarray, n_batch: int, rule: Rule
) -> tuple[sparse.csr_array | None, float, np.ndarray]:
    """The Laplacian over the graph's rows, β, and the candidates' running errors."""
    errors = state.smoothing_errors
    if rule.beta:
        # The sample's roughness stands for the whole batch's.
        return knn_laplacian(rows, rule.n_neighbors) * (n_batch / len(codes)), rule.beta, errors
    if len(codes) <= 2 * rule.n_neighbors:
        return None, 0.0, errors
    candidates = smoothing.Candidates(rows, state.kernel, rule.n_neighbors, rule.max_rank)
    judged = codes[codes >= 0][: smoothing.JUDGED_LABELS]
    past, n_classes = state.reservoir, len(state.classes)
    some = past.sample(smoothing.JUDGED_LABELS)
    earlier = past.rows[some], labels.signs(past.codes[some], n_classes)
    errors = 0.9 * errors + candidates.errors(labels.signs(judged, n_classes), *earlier, rule.C)
    # Smoothing is all the precision that MED ever gains, so too much of it harms MED most.
    n_earlier = state.class_counts.sum() if rule.forgets else 0
    if (best := smoothing.best_candidate(errors, n_earlier)) == 0:
        return None, 0.0, errors
    laplacian, beta = candidates.penalty(best)
    # β was judged as if these were all the rows and labels. Penalties add up over a stream, and
    # are needed less as labels arrive, so it is cut to keep their sum growing as a square root.
    n_labels = state.class_counts.sum() + np.mean(codes >= 0) * n_batch
    share = min(n_batch / (state.n_rows + n_batch), smoothing.JUDGED_LABELS / max(n_labels, 1))
    return laplacian, float(beta * np.sqrt(share)), errors


def _embedded(laplacian: sparse.csr_array, places: np.ndarray, size: int) -> sparse.csr_array:
    """The Laplacian among `size` rows, of which those at `places` are the graph's."""
    edges = laplacian.tocoo()
    return sparse.csr_array((edges.data, (places[edges.row], places[edges.col])), (size, size))
