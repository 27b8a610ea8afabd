"""Forgetting: old labels count for less. With "auto", several ways compete by their forecasts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from scipy.special import softmax

from medppl.ep.fit import EPFit, Labels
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

    def faded(self, prior: Posterior | None) -> Learner:
        """With the share `lost` of its evidence taken out of the posterior."""
        if not (prior and self.lost):
            return self
        if self.lost >= 1 - FORGOTTEN:
            return replace(self, posterior=prior)
        return replace(self, posterior=self.posterior.faded(prior, 1 - self.lost))

    def _share(self, n_batches: np.ndarray | int, n_labels: np.ndarray | int) -> np.ndarray:
        return np.power(1 - self.rate, n_batches) * np.exp(-n_labels / self.span)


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
    n_labels = len(labels.codes)
    faded = [each.aged(n_labels).faded(prior) for each in learners]
    if n_labels == 0:
        return tuple(faded)
    if len(learners) == 1:
        (only,) = faded
        return (replace(only, posterior=fit_ep(only.posterior, X, labels)[0]),)

    assert prior
    hazard = -np.expm1(-n_labels / LABELS_BETWEEN_CHANGES)
    fresh = fit_ep(prior, X, labels)
    after = [
        _scored(each, fit_ep(each.posterior, X, labels), fresh, hazard, clock) for each in faded
    ]
    # The pace of drift can change too, so no learner is ever ruled out: the fixed share of
    # Herbster and Warmuth (1998).
    weights = softmax([each.log_weight for each in after])
    log_weights = np.log((1 - hazard) * weights + hazard / len(after)).tolist()
    after = [replace(each, log_weight=w) for each, w in zip(after, log_weights, strict=True)]
    # A learner that restarted a while ago drops those labels only now, when it takes the lead.
    best = int(np.argmax(log_weights))
    since = leader(learners).since
    dropped = (after[best].since - since) / max(clock - since, 1)
    after[best] = replace(after[best], lost=max(after[best].lost, dropped))
    return tuple(after)


def _scored(
    learner: Learner,
    continued: tuple[Posterior, EPFit],
    fresh: tuple[Posterior, EPFit],
    hazard: float,
    clock: int,
) -> Learner:
    """With the batch's evidence in its weight, and the likelier of its own fit and a fresh start.

    `hazard` is the prior probability of a change. This is Bayesian online changepoint detection
    (Adams and MacKay, 2007), keeping only the most probable run.
    """
    posterior, fit = continued
    log_evidence = fit.log_evidence
    if learner.restarts:
        stayed = fit.log_evidence + np.log1p(-hazard)
        changed = fresh[1].log_evidence + np.log(hazard)
        log_evidence = np.logaddexp(stayed, changed)
        if changed > stayed:
            learner = replace(learner, since=clock, lost=1.0)
            posterior = fresh[0]
    return replace(learner, posterior=posterior, log_weight=learner.log_weight + log_evidence)
