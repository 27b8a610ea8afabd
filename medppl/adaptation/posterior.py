"""Adaptation by averaging over the readings of a target, and over the drift within each."""

from dataclasses import replace

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from medppl.adaptation.correction import Adaptation, Correction, Draws
from medppl.adaptation.modes import Mode
from medppl.adaptation.readings import Peak, Readings
from medppl.adaptation.reference import Reference
from medppl.adaptation.weights import Move, move_from_labels
from medppl.features.kernels import Rows
from medppl.inference.nuts import Run
from medppl.models.drift import UNSEEN

NEGLIGIBLE = 15.0  # nats below the highest peak
LEAST_WEIGHT = 0.01  # of a mode that is sampled
PILOT_DRAWS, EVIDENCE_DRAWS, SHARE_DRAWS = 256, 512, 200
MOVE_SDS = 0.3, 2.0  # what δ adds to a log odds: from next to nothing to all that a risk spans
TAILS = [0.025, 0.975]


def infer_drift(
    reference: Reference,
    rows: Rows,
    labelled: Rows,
    codes: np.ndarray,
    run: Run,
    rng: np.random.Generator,
) -> Adaptation:
    """The posterior given a sample of the target's `rows`, and its `labelled` rows."""
    terms = reference.state.features.terms
    readings = Readings(reference, terms(rows), terms(labelled), codes, rng)
    with jax.enable_x64(True):
        peaks = _distinct(readings.peaks())
        peaks = [
            p._replace(mode=p.mode.refined(PILOT_DRAWS, _rivals(p, peaks), rng)) for p in peaks
        ]
        drawn = [p.mode.proposals(EVIDENCE_DRAWS, _rivals(p, peaks), rng) for p in peaks]
        log_weights = np.array([p.log_prior + w for p, (_, w) in zip(peaks, drawn, strict=True)])
        weights = softmax(logsumexp(log_weights, axis=1))
        kept = np.argsort(-weights)[: np.sum(weights >= LEAST_WEIGHT)]
        corrections = []
        for i, weight in zip(kept, weights[kept] / weights[kept].sum(), strict=True):
            size = (
                run
                if weight >= min(0.1, weights.max())
                else replace(run, draws=max(run.draws // 4, 4))
            )
            rivals = _rivals(peaks[i], peaks)
            mode = peaks[i].mode.refined(max(run.chains * run.warmup, PILOT_DRAWS), rivals, rng)
            points = mode.chains(size, rivals, rng)
            corrections.append(_correction(readings, peaks[i], weight, points))
    if len(codes):
        corrections = [_moved(each, readings, rows, labelled, codes) for each in corrections]

    shares = _shares(readings, peaks, np.array([x for x, _ in drawn]), log_weights, rng)
    view, (gain, offset, _, mix) = corrections[0].view, corrections[0].draws.pooled()
    before, viewed = (reference.log_odds(each) for each in (readings.rows, view(readings.rows)))
    after = gain.mean() * viewed + offset.mean(axis=0)
    return Adaptation(tuple(corrections), shares, before, after, mix.mean(axis=0))


def _distinct(peaks: list[Peak]) -> list[Peak]:
    """The peaks that matter, overall or among those of a new balance, each once."""
    kept: list[Peak] = []
    for peak in sorted(peaks, key=_height, reverse=True):
        is_new = peak.reading.balance == "new"
        top = max(_height(p) for p in peaks if p.reading.balance == "new" or not is_new)
        is_known = any(mode.holds(peak.mode) for mode in _rivals(peak, kept))
        if _height(peak) > top - NEGLIGIBLE and not is_known:
            kept.append(peak._replace(mode=peak.mode.curved()))
    return kept


def _height(peak: Peak) -> float:
    return peak.log_prior + peak.mode.height


def _rivals(peak: Peak, peaks: list[Peak]) -> list[Mode]:
    """The other modes of the same reading."""
    return [p.mode for p in peaks if p is not peak and p.reading[:2] == peak.reading[:2]]


def _correction(readings: Readings, peak: Peak, weight: float, points: np.ndarray) -> Correction:
    """A mode's draws, from standard units to log odds."""
    sites, units, reference = peak.mode.sites(points), readings.units, readings.reference
    gain = sites["gain"][..., None]
    offset = (readings.centre + sites["offset"] - gain * peak.reading.pivot) @ units.back
    shifts = offset + (1 - gain) * units.origin, np.log(sites["balance"] / reference.balance)
    n_scores = reference.scores.shape[1]
    offset, tilt = (np.diff(each) if n_scores == 1 else each for each in shifts)
    draws = Draws(sites["gain"], offset, tilt, sites["balance"])
    unmoved = Move.exactly(np.zeros((n_scores, 0)))
    return Correction(
        np.array(peak.reading[:2]), np.array(weight), peak.reading.view, unmoved, draws
    )


def _moved(
    correction: Correction, readings: Readings, rows: Rows, labelled: Rows, codes: np.ndarray
) -> Correction:
    """With δ given the labels and the mean drift. A priori it is as large as the offset."""
    state = readings.reference.state
    log_odds = correction.typical(state, labelled)[0].mean
    shifts = UNSEEN * readings.moved.shift[:, None] * readings.units.back
    shifts = np.diff(shifts) if log_odds.shape[1] == 1 else shifts
    typical = np.clip(np.linalg.norm(shifts) / np.sqrt(shifts.shape[1]), *MOVE_SDS)
    target, known = (
        state.features.of_encoded(correction.view(state.features.terms(each)))
        for each in (rows, labelled)
    )
    return correction._replace(move=move_from_labels(target, known, log_odds, codes, typical))


def _shares(
    readings: Readings,
    peaks: list[Peak],
    points: np.ndarray,
    log_weights: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The classes' expected shares of the rows, and an interval, from each peak's weighted points.

    The interval must hold whatever the truth. So it spans those for π and for these rows' shares,
    and that for π under the flat prior alone. Rounded out to whole rows, it can reach 0 and 1.
    """
    n, weights = readings.rows.shape[0], softmax(log_weights)
    picks = np.searchsorted(weights.cumsum(), (np.arange(SHARE_DRAWS) + rng.random()) / SHARE_DRAWS)
    which, where = np.divmod(picks, points.shape[1])
    counts = np.vstack(
        [_counts(readings, peaks[i], points[i, where[which == i]]) for i in {*which}]
    )
    balances = np.vstack([p.mode.sites(x)["balance"] for p, x in zip(peaks, points, strict=True)])
    is_new = np.array([[p.reading.balance == "new"] for p in peaks])
    ends = [np.quantile(counts, TAILS, axis=0)] + [
        n * np.quantile(balances, TAILS, axis=0, weights=w.ravel(), method="inverted_cdf")
        for w in (weights, softmax(np.where(is_new, log_weights, -np.inf)))
    ]
    lower, upper = np.floor(np.min(ends, axis=(0, 1))), np.ceil(np.max(ends, axis=(0, 1)))
    return np.transpose([counts.mean(axis=0), lower, np.minimum(upper, n)]) / n


def _counts(readings: Readings, peak: Peak, points: np.ndarray) -> np.ndarray:
    """Each class's expected number of the rows, at each point."""
    sites, density = peak.mode.sites(points), readings.density
    logits = peak.reading.scores @ density.slopes
    biases = (readings.centre + sites["offset"]) @ density.slopes + density.biases
    pairs = zip(sites["gain"], biases + np.log(sites["balance"]), strict=True)
    return np.array([softmax(gain * logits + bias, axis=1).sum(axis=0) for gain, bias in pairs])
