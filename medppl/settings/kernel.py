"""A kernel's settings: its amplitude, its width, each column's relevance and its linear term."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl.algebra.linalg import squared_norms
from medppl.features.kernels import (
    RBF,
    Custom,
    Kernel,
    Linear,
    Polynomial,
    Rows,
    dense,
    dot,
    stretched,
)
from medppl.hyperparameters import Hyperprior
from medppl.settings.evidence import Evidence, Gram
from medppl.settings.options import Options
from medppl.settings.sample import Sample
from medppl.terms.model import FIXED, Terms
from medppl.terms.priors import WeightPrior

# Amplitudes are sds of log odds, and the inverse width is relative to the typical distance between
# rows.
AMPLITUDE = Hyperprior(2, 1)
INVERSE_WIDTH = Hyperprior(2, 0.75)
RELEVANCE = Hyperprior(1, 0.5)
LINEAR = Hyperprior(1, 1)
POOLED = Hyperprior(0.5, 1)
# A hinge pins each row's score at its margin, and overwrites all that the row's kernel reaches. So
# its kernel stays local: it may grow narrower than this, but not wider.
LOCAL_INVERSE_WIDTH = Hyperprior(2, 1, floor=2)
LOCAL_LINEAR = Hyperprior(0.3, 0.5)
NARROWING = 3.0  # the ratio of one start's width to the next's
SHARPENING = (2.0, 1.6)  # a step in the amplitude and the inverse width: about 2/3 of their log sds


class Chosen(NamedTuple):
    """The kernel, the prior sd of an effect in each block, and the evidence, as it ended."""

    kernel: Kernel
    scales: np.ndarray
    evidence: Evidence


def choose_kernel(
    sample: Sample, typical: Rows, terms: Terms, given: WeightPrior, options: Options
) -> Chosen:
    """The kernel of the highest evidence. `typical` are encoded rows that show the columns' spread.

    A coordinate with a prior of the user's stays out of the kernel, and enters linearly.
    """
    explicit = np.flatnonzero(given.scale[:-1] == FIXED)
    known = dense(sample.columns[:, explicit]) if len(explicit) else np.zeros((len(sample), 0))
    fixed = (known * given.sd[explicit] ** 2) @ known.T + given.sd[-1] ** 2
    mean = known @ given.mean[explicit] + given.mean[-1]
    evidence = Evidence(sample, np.outer(mean, given.contrast))
    if options.kernel == "rbf":
        return _rbf(evidence, fixed, typical, terms, given.scale[:-1] != FIXED, options)

    gamma = options.gamma or float(1 / (squared_norms(typical).mean() or 1.0))

    def scaled(sd: float) -> Kernel:
        if callable(options.kernel):
            return Custom(sd, options.kernel)
        return Polynomial(sd, gamma, options.degree) if options.kernel == "poly" else Linear(sd)

    unit = float(np.sqrt(scaled(1.0).diagonal(typical).mean().clip(0)) or 1.0)
    amplitude = options.prior_sd or AMPLITUDE.median
    if not options.prior_sd and len(sample):
        gram = scaled(1 / unit)(sample.columns, sample.columns)
        if np.linalg.eigvalsh(gram)[0] < -1e-6 * np.abs(gram.trace()):
            raise ValueError(
                "The kernel must be positive semidefinite, and on these rows it is not."
            )
        amplitude = evidence.of_amplitude(gram, fixed, AMPLITUDE.median, AMPLITUDE.log_sd)[0]
    scales = np.full(len(terms.scaled) + 1, amplitude * np.sqrt(gamma))
    return Chosen(scaled(amplitude / unit), scales, evidence)


@dataclass(frozen=True, eq=False)
class RBFFamily:
    """RBF + Linear on rows X, with automatic relevance determination (ARD; Neal, 1996).

    The log scales are those of the amplitude, 1/width, each block's linear term and each column's
    relevance. Coordinate j is in `block`[j] and comes from the column `source`[j]. Only those
    `inside` are in the kernel. Wide sparse rows have one linear scale and no relevances.
    """

    X: Rows
    fixed: np.ndarray | float
    block: np.ndarray
    source: np.ndarray
    inside: np.ndarray

    @property
    def n_blocks(self) -> int:
        return 1 if sparse.issparse(self.X) else self.block.max() + 1

    @property
    def n_columns(self) -> int:
        return 0 if sparse.issparse(self.X) else self.source.max() + 1

    def kernels(self, log_scales: np.ndarray) -> tuple[RBF, Linear]:
        amplitude, inverse_width = np.exp(log_scales[:2])
        linear, relevances = np.split(np.exp(log_scales[2:]), [self.n_blocks])
        if sparse.issparse(self.X):
            return RBF(amplitude, inverse_width**2), Linear(linear[0])
        curved = RBF(amplitude, inverse_width**2, relevances[self.source] * self.inside)
        return curved, Linear(linear[self.block] * self.inside)

    def gram(self, log_scales: np.ndarray) -> Gram:
        X = self.X
        curved, straight = self.kernels(log_scales)
        curved_gram = curved(X, X)
        straight_gram = straight(X, X)

        def traces(Q: np.ndarray) -> np.ndarray:
            # A log relevance has ∂K = −2γ (z_a − z_b)² K, for its stretched coordinate z.
            weighted = Q * curved_gram
            totals = weighted.sum(axis=1)
            Z = stretched(X, curved.relevance)
            if sparse.issparse(X):
                distance = totals @ squared_norms(Z) - np.vdot(weighted, dot(Z, Z))
                by_width = -2 * curved.gamma * distance
                return np.array([totals.sum(), by_width, np.vdot(Q, straight_gram)])
            distances = totals @ Z**2 - np.einsum("ij,ij->j", Z, weighted @ Z)
            by_column = np.bincount(self.source, -2 * curved.gamma * distances)
            by_block = np.bincount(self.block, straight.sd**2 * np.einsum("ij,ij->j", X, Q @ X))
            return np.r_[totals.sum(), by_column.sum(), by_block, by_column]

        each_column = np.full(self.n_columns, 1 / max(self.n_columns, 1))
        shares = np.r_[1 / 4, 1, np.full(self.n_blocks, 1 / 10), each_column]
        return Gram(curved_gram + straight_gram + self.fixed, traces, shares)

    def starts(self, log_scales: np.ndarray) -> list[np.ndarray]:
        """From twice this width, ever narrower while a typical row still reaches its nearest.

        The evidence is flat in the width until that resolves the risk's fastest change.
        """
        narrower = np.arange(len(log_scales)) == 1
        starts = [log_scales - np.log(2) * narrower]
        curved, _ = self.kernels(starts[0])
        correlation = curved(self.X, self.X) / curved.sd**2
        nearest = np.median(np.where(correlation < 1 - 1e-12, correlation, 0).max(axis=1))
        while nearest ** (NARROWING ** (2 * len(starts))) > 1 / 2 and len(starts) < 5:
            starts.append(starts[-1] + np.log(NARROWING) * narrower)
        return starts


def _rbf(
    evidence: Evidence,
    fixed: np.ndarray,
    typical: Rows,
    terms: Terms,
    inside: np.ndarray,
    options: Options,
) -> Chosen:
    block = terms.scale.clip(0)
    family = RBFFamily(evidence.sample.columns, fixed, block, terms.source, inside)
    hyperpriors = _rbf_hyperpriors(family, _total_variance(typical), options)
    log_scales = np.log([each.median for each in hyperpriors])
    if len(evidence.sample):
        starts = [log_scales] if options.gamma else family.starts(log_scales)
        log_scales = evidence.maximised(family.gram, hyperpriors, starts).log_scales
        if options.margin == "logistic":
            log_scales = _sharpened(evidence, family, log_scales, hyperpriors)
    curved, straight = family.kernels(log_scales)
    scales = np.resize(np.exp(log_scales[2 : 2 + family.n_blocks]), block.max() + 1)
    return Chosen(curved + straight, scales, evidence)


def _sharpened(
    evidence: Evidence, family: RBFFamily, log_scales: np.ndarray, hyperpriors: list[Hyperprior]
) -> np.ndarray:
    """Taller and narrower, while that predicts held-out labels better by a standard error.

    The evidence judges the posterior as it is, and so avoids kernels that leave it under-confident.
    Platt's slope makes up for that, and the leave-one-out score can take it into account (Rasmussen
    and Williams, 2006, section 5.5.3).
    """
    step = np.zeros(len(log_scales))
    step[:2] = np.log(SHARPENING) * [each.log_sd > 0 for each in hyperpriors[:2]]
    weights = evidence.sample.weights
    fit = evidence.last
    assert fit
    while step.any() and fit.calibrated != fit.labels.likelihood:
        sharper = evidence(family.gram(log_scales + step)).fit
        gains = weights * (sharper.log_calibrated - fit.log_calibrated)
        if gains.sum() <= np.sqrt(len(gains)) * gains.std() + evidence.least_gain:
            break
        log_scales = log_scales + step
        fit = sharper
    evidence.last = fit
    return log_scales


def _rbf_hyperpriors(family: RBFFamily, variance: float, options: Options) -> list[Hyperprior]:
    """For rows whose coordinates have this `variance` in all."""
    is_local = options.margin != "logistic"
    amplitude = AMPLITUDE
    inverse_width = _over(LOCAL_INVERSE_WIDTH if is_local else INVERSE_WIDTH, np.sqrt(2 * variance))
    linear = [_over(LOCAL_LINEAR if is_local else LINEAR, np.sqrt(variance))]
    linear += [POOLED] * (family.n_blocks - 1)
    relevance = RELEVANCE
    if options.gamma:
        inverse_width = Hyperprior(np.sqrt(options.gamma), 0)
        relevance = Hyperprior(1, 0)
    if options.prior_sd:  # the two terms share it equally
        amplitude = Hyperprior(options.prior_sd / np.sqrt(2), 0)
        linear = [_over(amplitude, np.sqrt(variance))] * family.n_blocks
    return [amplitude, inverse_width, *linear, *[relevance] * family.n_columns]


def _over(hyperprior: Hyperprior, unit: float) -> Hyperprior:
    return Hyperprior(hyperprior.median / unit, hyperprior.log_sd, hyperprior.floor / unit)


def _total_variance(X: Rows) -> float:
    if sparse.issparse(X):
        mean = X.mean(axis=0)
        return float(squared_norms(X).mean() - mean @ mean) or 1.0
    return float(X.var(axis=0).sum()) or 1.0
