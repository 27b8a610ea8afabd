"""Adaptation by averaging over the readings of a target, and over the drift within each.

The columns weigh three kinds of reading: selection alone, no drift, and drift. The scores, which
are functions of the same columns, only share out a kind's weight among its modes. Labels do both.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from medppl.adaptation.correction import Adaptation, Correction, DriftDraws, Rescaling
from medppl.adaptation.movement import ColumnMoments
from medppl.adaptation.readings import Labelled, Readings, as_log_odds
from medppl.adaptation.reference import ReferenceSample
from medppl.adaptation.selection import DOUBT, Histograms, Selection
from medppl.adaptation.weights import WeightChange, change_from_labels
from medppl.features.kernels import Rows
from medppl.inference.nuts import Run
from medppl.likelihoods.calibration import logits, probabilities_of
from medppl.models.drift import CHANGE, LEAST, UNSEEN

LEAST_WEIGHT = 0.01  # of a mode that is kept
EVIDENCE_DRAWS = 256  # the fewest that weigh a mode
SHARE_DRAWS = 200
CHANGE_SDS = 0.3, 2.0  # what δ adds to a log odds: from next to nothing to all that a risk spans
TAILS = [0.025, 0.975]


class Candidate(NamedTuple):
    """A mode. `propose(count)` gives draws with log importance weights, and `draws` are some."""

    drift: str
    balance: str
    rescaling: Rescaling
    selection: Selection
    propose: Callable[[int], tuple[DriftDraws, np.ndarray]]
    draws: DriftDraws
    log_weights: np.ndarray

    @property
    def log_evidence(self) -> float:
        return logsumexp(self.log_weights)

    @property
    def mean_balance(self) -> np.ndarray:
        return softmax(self.log_weights) @ self.draws.balance


def infer_drift(
    reference: ReferenceSample, rows: Rows, labelled: Labelled, run: Run, rng: np.random.Generator
) -> Adaptation:
    """The posterior given a sample of the target's `rows`, and its `labelled` rows."""
    source = reference.source
    reference = reference.blanked_like(rows, rng)
    moments = ColumnMoments(reference, rows)
    histograms = Histograms(reference, rows, moments)
    alone = histograms.selection()
    levels = histograms.selection_of_levels()
    if levels.columns:
        moments = ColumnMoments(reference.reweighted(levels.factors), rows)
    readings = Readings(moments, rows, histograms.likeliest_class(levels), rng)
    count = max(run.chains * run.warmup, EVIDENCE_DRAWS)

    def search(labelled: Labelled) -> list[Candidate]:
        selected = _selection_mode(reference, alone, rows, labelled, count, rng)
        return [selected, *_drift_modes(readings, levels, labelled, count, rng)]

    with jax.enable_x64(True):
        modes = search(Labelled(rows[:0], labelled.codes[:0]))
        log_factors = _log_prior_weights(histograms, readings, modes)
        if len(labelled.codes):
            modes = search(labelled)
        weights = softmax([m.log_evidence + log_factors[m.drift, m.balance] for m in modes])
        if alone.columns and levels.columns:  # no drift at the same balance is selection alone
            is_repeat = [(each.drift, each.balance) == ("none", "same") for each in modes]
            weights[0] += weights[is_repeat].sum()
            weights[is_repeat] = 0
        kept = np.argsort(-weights)[: np.sum(weights >= LEAST_WEIGHT)]
        corrections = []
        for k, weight in zip(kept, weights[kept] / weights[kept].sum(), strict=True):
            n_draws = run.draws if weight >= min(0.1, weights.max()) else max(run.draws // 4, 4)
            draws = _resampled(modes[k], run.chains, n_draws, rng)
            unchanged = WeightChange.exactly(np.zeros((draws.offset.shape[-1], 0)))
            names = _names(modes[k], source.column_name)
            correction = Correction(*names, weight, draws, unchanged, modes[k].rescaling)
            if len(labelled.codes):
                correction = _with_change(correction, readings, labelled, is_selection=k == 0)
            corrections.append(correction)

    shares = _shares(readings, modes, weights, rng)
    heaviest = corrections[0].draws.at(slice(None))
    rescaled = source.mean_log_odds(corrections[0].columns(rows))
    return Adaptation(
        tuple(corrections),
        shares,
        before=source.mean_log_odds(rows),
        after=heaviest.gain.mean() * rescaled + heaviest.offset.mean(axis=0),
        mix=heaviest.balance.mean(axis=0),
        selection=modes[kept[0]].selection.factors,
    )


def _log_prior_weights(
    histograms: Histograms, readings: Readings, modes: list[Candidate]
) -> dict[tuple[str, str], float]:
    """The factor on each reading's evidence that gives it its weight, for modes without labels.

    The scores say what the drift would be, if there were one. The columns then judge that drift,
    at its own balance, against selection alone and against no drift at the best balance.
    """
    selection, *others = modes
    levels = others[0].selection
    by_scores = np.array([each.log_evidence for each in others])
    is_same = np.array([each.balance == "same" for each in others])
    is_undrifted = np.array([each.drift == "none" for each in others])
    is_drifted = ~is_undrifted | (not readings.movement.is_seen)
    log_drifted = logsumexp(by_scores[is_drifted])
    if_drifted = softmax(np.where(is_drifted, by_scores, -np.inf))

    same = histograms.log_mixed(levels, None)
    by_columns = np.tile(same, (len(others), 1))
    for k in np.flatnonzero(~is_same):
        by_columns[k] = histograms.log_mixed(levels, others[k].mean_balance)
    selected, refuted = histograms.log_selected(selection.selection)
    tried = [*by_columns[~is_same], histograms.log_mixed(levels, readings.moments.balance)]
    if not selection.selection.columns:
        tried.append(same)
    elif levels.columns:  # at the same balance, that is selection alone too
        selected = max(selected, same[0])
    undrifted, or_drifted = max(tried, key=itemgetter(0))
    # A drift that shows beside the best balance speaks for any drift but a hidden one.
    is_open = np.array([each.drift != "hidden" for each in others])
    refuted = np.logaddexp(refuted, np.where(is_open, np.log(DOUBT / CHANGE) + or_drifted, -np.inf))
    contests = np.broadcast_arrays(selected, undrifted, np.logaddexp(by_columns[:, 1], refuted))
    p_selected, p_undrifted, p_drifted = softmax(contests, axis=0) + DOUBT

    # Without drift a balance must suit the columns too, or a misfit of the scores would choose it.
    suits = np.where(is_undrifted, by_columns[:, 0], -np.inf)
    as_undrifted = np.log(p_undrifted @ if_drifted) + suits - logsumexp(suits + by_scores)
    as_drifted = np.where(is_drifted, np.log(p_drifted) - log_drifted, -np.inf)
    log_factors = np.logaddexp(as_undrifted, as_drifted)
    # Labels may bring out a reading that was negligible without them.
    by_default = np.log(p_drifted @ if_drifted) - log_drifted
    found: defaultdict[tuple[str, str], float] = defaultdict(lambda: by_default)
    for k in np.argsort(by_scores):  # a reading's heaviest mode speaks for it
        found[others[k].drift, others[k].balance] = log_factors[k]
    log_selected = np.log(p_selected @ if_drifted) if selection.selection.columns else -np.inf
    found[selection.drift, selection.balance] = log_selected - selection.log_evidence
    return found


def _flat_weights(modes: list[Candidate], weights: np.ndarray) -> np.ndarray:
    """The weights, had the balance been new for certain, with drift and without."""
    found = np.where(np.arange(len(modes)) == 0, weights, 0)
    is_new = np.array([each.balance == "new" for each in modes])
    is_undrifted = np.array([each.drift == "none" for each in modes])
    for kind in (is_undrifted, ~is_undrifted):
        log_evidences = np.where(kind & is_new, [each.log_evidence for each in modes], -np.inf)
        found += weights[1:] @ kind[1:] * softmax(log_evidences)
    return found


def _drift_modes(
    readings: Readings, levels: Selection, labelled: Labelled, count: int, rng: np.random.Generator
) -> list[Candidate]:
    """The modes of `drift_model`, under each reading's priors."""
    peaks = readings.peaks(labelled)

    def propose(k: int, count: int) -> tuple[DriftDraws, np.ndarray]:
        points, log_weights = peaks[k].mode.proposals(count, peaks[k].rivals(peaks), rng)
        return readings.draws(peaks[k], points), peaks[k].log_prior + log_weights

    return [
        Candidate(*peak.reading[:3], levels, partial(propose, k), *propose(k, count))
        for k, peak in enumerate(peaks)
    ]


def _selection_mode(
    reference: ReferenceSample,
    selection: Selection,
    rows: Rows,
    labelled: Labelled,
    count: int,
    rng: np.random.Generator,
) -> Candidate:
    """Other rows, the same model: no correction, and the balance that the rows' risks imply."""
    log_odds = reference.source.mean_log_odds(rows)
    selected = reference.reweighted(selection.factors)
    size = 1 / (1 / len(log_odds) + 1 / selected.size(selected.balance))
    counts = size * probabilities_of(log_odds).mean(axis=0)
    log_likelihood = 0.0
    if len(labelled.codes):
        log_p = log_softmax(logits(reference.source.mean_log_odds(labelled.rows)), axis=1)
        log_likelihood = np.take_along_axis(log_p, labelled.codes[:, None], axis=1).sum()

    def propose(count: int) -> tuple[DriftDraws, np.ndarray]:
        offset = rng.normal(0, LEAST, (count, log_odds.shape[1]))
        balance = rng.dirichlet(counts + 0.5, count)
        draws = DriftDraws(rng.lognormal(0, LEAST, count), offset, np.zeros_like(offset), balance)
        return draws, np.full(count, log_likelihood)

    return Candidate("none", "as selected", Rescaling(), selection, propose, *propose(count))


def _names(mode: Candidate, column_name: Callable[[int], str]) -> tuple[str, str]:
    if not mode.selection.columns:
        return mode.drift, mode.balance
    columns = " and ".join(map(column_name, mode.selection.columns))
    balance = "as selected" if mode.balance == "same" else mode.balance
    return f"{mode.drift}; rows selected by {columns}", balance


def _resampled(mode: Candidate, chains: int, count: int, rng: np.random.Generator) -> DriftDraws:
    """Importance resampling, with weights truncated at √n times their mean (Ionides, 2008).

    Each chain has proposals of its own, and a draw's copies stay together. So R-hat and the
    effective sample size show uneven weights, as they would a sticky Markov chain.
    """
    draws, log_weights = mode.propose(chains * 2 * count)
    by_chain = softmax(log_weights.reshape(chains, -1), axis=1)
    truncated = np.minimum(by_chain, (2 * count) ** -0.5)
    picks = np.array([_systematic(weights, count, rng) for weights in truncated])
    picks += 2 * count * np.arange(chains)[:, None]
    return DriftDraws(*(each[picks] for each in draws))


def _systematic(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling: positions in order, each as often as its weight says."""
    cumulative = weights.cumsum()
    return np.searchsorted(cumulative, cumulative[-1] * (np.arange(count) + rng.random()) / count)


def _with_change(
    correction: Correction, readings: Readings, labelled: Labelled, is_selection: bool
) -> Correction:
    """With δ given the labels and the typical drift. A priori it is as large as the offset.

    Selection has no offset or balance for the labels to move, so there δ moves the intercept too.
    """
    source = readings.reference.source
    log_odds = correction.typical_log_odds(source, labelled.rows)[0].mean
    shifts = as_log_odds(UNSEEN * readings.movement.shift[:, None] * readings.units.back)
    offset_sd = 0 if is_selection else np.linalg.norm(shifts) / np.sqrt(shifts.shape[1])
    target = source.features(correction.columns(readings.rows))
    known = source.features(correction.columns(labelled.rows))
    typical = np.clip(offset_sd, *CHANGE_SDS)
    change = change_from_labels(target, known, log_odds, labelled.codes, typical, is_selection)
    return correction._replace(change=change)


def _shares(
    readings: Readings,
    modes: list[Candidate],
    weights: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The classes' expected shares of the rows, and an interval, given the modes' `weights`.

    The interval must hold whatever the truth. So it spans those for π and for these rows' shares,
    and that for π under Jeffreys' prior alone. Rounded
    out to whole rows, it can reach 0 and 1.
    """
    n_rows = readings.rows.shape[0]
    within = softmax([each.log_weights for each in modes], axis=1)
    picks = _systematic((weights[:, None] * within).ravel(), SHARE_DRAWS, rng)
    which, where = np.divmod(picks, within.shape[1])
    shares = []
    for k in np.unique(which):
        draws = DriftDraws(*(each[where[which == k]] for each in modes[k].draws))
        log_odds = readings.reference.source.mean_log_odds(modes[k].rescaling(readings.rows))
        shares.extend(probabilities_of(draws.applied(log_odds)).mean(axis=1))
    ends = [np.quantile(shares, TAILS, axis=0)]
    balances = np.vstack([each.draws.balance for each in modes])
    for each in (weights, _flat_weights(modes, weights)):
        masses = (each[:, None] * within).ravel()
        ends.append(np.quantile(balances, TAILS, axis=0, weights=masses, method="inverted_cdf"))
    lower = np.floor(n_rows * np.min(ends, axis=(0, 1))) / n_rows
    upper = np.ceil(n_rows * np.max(ends, axis=(0, 1))) / n_rows
    return np.transpose([np.mean(shares, axis=0), lower, np.minimum(upper, 1)])
