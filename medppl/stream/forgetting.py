"""Forgetting: old labels count for less. With "auto", several ways compete by their forecasts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from scipy.special import logsumexp

from medppl.ep.fit import Labels
from medppl.ep.posteriors import Posterior, fit_ep
from medppl.features.kernels import Rows
from medppl.stream.memory import LabelledRows, Memory

SPANS = (np.inf, 2560, 1280, 640, 320, 160, 80, 40)  # labels over which a weight falls by e
LABELS_BETWEEN_CHANGES = 5000  # the prior mean
FORGOTTEN = 1e-4  # a weight below this share of what it was is taken as zero


@dataclass(frozen=True, eq=False)
class Learner:
    """A posterior in which each batch takes `rate` of a label's weight, and each later label
    1/`span`. One that `restarts` also drops all labels up to the count `since`, the last change.

    `log_weight` is its posterior probability among its rivals, and `lost` the share of its
    evidence that the last batch took.
    """

    posterior: Posterior
    rate: float = 0.0
    span: float = np.inf
    restarts: bool = False
    since: int = 0
    log_weight: float = 0.0
    lost: float = 0.0

    def retention(self, kept: LabelledRows, memory: Memory) -> np.ndarray:
        """The share of its weight that each kept row still has."""
        share = self._share(memory.n_batches - kept.batch, memory.n_labels - kept.clock)
        return np.where((kept.clock > self.since) & (share > FORGOTTEN), share, 0.0)

    def aged(self, n_labels: int) -> Learner:
        """With `lost` set for a batch of this many labels."""
        lost = 1 - float(self._share(1, n_labels)) if self.rate or self.span < np.inf else 0.0
        return self if lost == self.lost else replace(self, lost=lost)

    def _share(self, n_batches: np.ndarray | int, n_labels: np.ndarray | int) -> np.ndarray:
        return (1 - self.rate) ** n_batches * np.exp(-n_labels / self.span)


def learners_for(forgetting: float | None, posterior: Posterior) -> tuple[Learner, ...]:
    """One learner for a rate; or for "auto", one that never forgets and one for each span."""
    if forgetting is not None:
        return (Learner(posterior, rate=forgetting),)
    rivals = (Learner(posterior, span=span, restarts=True) for span in SPANS)
    return (Learner(posterior, log_weight=np.log(len(SPANS))), *rivals)


def leader(learners: Sequence[Learner]) -> Learner:
    """The most probable learner."""
    return max(learners, key=attrgetter("log_weight"))


def learned(
    learners: Sequence[Learner], prior: Posterior | None, X: Rows, labels: Labels, clock: int
) -> tuple[Learner, ...]:
    """Each learner after a batch with the features X, which follows `clock` earlier labels.

    Only forgetting needs the `prior`.
    """
    n, after = len(labels.codes), []
    change = -np.expm1(-n / LABELS_BETWEEN_CHANGES) if len(learners) > 1 else 0.0
    fresh = _conditioned(prior, X, labels, True) if prior and change else None
    for learner in (each.aged(n) for each in learners):
        posterior = learner.posterior
        if prior and learner.lost:
            is_left = learner.lost < 1 - FORGOTTEN
            posterior = posterior.faded(prior, 1 - learner.lost) if is_left else prior
        posterior, stayed = _conditioned(posterior, X, labels, bool(change))
        if fresh:
            changed = -np.inf
            if learner.restarts:
                stayed, changed = stayed + np.log1p(-change), fresh[1] + np.log(change)
            if changed > stayed:
                learner, posterior = replace(learner, since=clock, lost=1.0), fresh[0]
            log_weight = learner.log_weight + np.logaddexp(stayed, changed)
            learner = replace(learner, log_weight=log_weight)
        after.append(replace(learner, posterior=posterior))
    if not change:
        return tuple(after)
    # The pace of drift can change too, so no learner is ever ruled out.
    weights = np.array([each.log_weight for each in after])
    weights = (1 - change) * np.exp(weights - logsumexp(weights)) + change / len(after)
    after = [replace(e, log_weight=float(np.log(w))) for e, w in zip(after, weights, strict=True)]
    # A learner that restarted a while ago drops those labels only now, when it takes the lead.
    new, since = after[best := int(weights.argmax())], leader(learners).since
    after[best] = replace(new, lost=max(new.lost, (new.since - since) / max(clock - since, 1)))
    return tuple(after)


def _conditioned(
    posterior: Posterior, X: Rows, labels: Labels, is_scored: bool
) -> tuple[Posterior, float]:
    """The belief given a batch, and if that `is_scored`, the log evidence of its labels."""
    if len(labels.codes) == 0:
        return posterior, 0.0
    posterior, info = fit_ep(posterior, X, labels)
    return posterior, info.log_evidence if is_scored else np.nan
