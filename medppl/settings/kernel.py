"""A kernel's settings: its amplitude, its width, each column's relevance and its linear term."""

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
from medppl.settings.ascent import Slope, ascend
from medppl.settings.evidence import Evidence
from medppl.settings.options import Options
from medppl.settings.sample import Sample
from medppl.terms.model import FIXED, Terms
from medppl.terms.priors import WeightPrior

# Hyperpriors of logs, as (median, sd). Amplitudes are sds of log odds, and the inverse width is
# relative to the typical distance between rows.
AMPLITUDE, LINEAR, POOLED, INVERSE_WIDTH, RELEVANCE = (2, 1), (1, 1), (0.5, 1), (2, 0.75), (1, 0.5)
# A hinge pins each row's score at its margin, and overwrites all that the row's kernel reaches. So
# its kernel stays local: it may grow narrower than this, but not wider.
LOCAL_LINEAR, LOCAL_INVERSE_WIDTH = (0.3, 0.5), (2, 1)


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
    evidence = Evidence(
        sample, np.outer(known @ given.mean[explicit] + given.mean[-1], given.contrast)
    )
    if options.kernel == "rbf":
        return _rbf(evidence, fixed, typical, terms, given.scale[:-1] != FIXED, options)

    gamma = options.gamma or float(1 / (squared_norms(typical).mean() or 1.0))

    def scaled(sd: float) -> Kernel:
        if callable(options.kernel):
            return Custom(sd, options.kernel)
        return Polynomial(sd, gamma, options.degree) if options.kernel == "poly" else Linear(sd)

    unit = float(np.sqrt(scaled(1.0).diagonal(typical).mean().clip(0)) or 1.0)
    amplitude = options.prior_sd or AMPLITUDE[0]
    if not options.prior_sd and len(sample):
        gram = scaled(1 / unit)(sample.columns, sample.columns)
        if np.linalg.eigvalsh(gram)[0] < -1e-6 * np.abs(gram.trace()):
            raise ValueError(
                "The kernel must be positive semidefinite, and on these rows it is not."
            )
        amplitude = evidence.of_amplitude(gram, fixed, *AMPLITUDE)[0]
    scales = np.full(len(terms.scaled) + 1, amplitude * np.sqrt(gamma))
    return Chosen(scaled(amplitude / unit), scales, evidence)


def _rbf(
    evidence: Evidence,
    fixed: np.ndarray,
    typical: Rows,
    terms: Terms,
    inside: np.ndarray,
    options: Options,
) -> Chosen:
    """RBF + Linear. h is the logs of the amplitude, 1/width, the linear scales and the relevances.

    Wide sparse rows have too many columns for a relevance each, and one linear scale.
    """
    X, block, source = evidence.sample.columns, terms.scale.clip(0), terms.source
    by_column = not sparse.issparse(X)
    n_blocks, n_columns = (block.max() + 1, source.max() + 1) if by_column else (1, 0)
    middle = typical.mean(axis=0)
    total = float(squared_norms(typical).mean() - middle @ middle) if not by_column else 0.0
    total = (float(np.sum(typical.var(axis=0))) if by_column else total) or 1.0
    is_local = options.margin != "logistic"
    shape = [LOCAL_INVERSE_WIDTH, LOCAL_LINEAR] if is_local else [INVERSE_WIDTH, LINEAR]
    hyperpriors = [AMPLITUDE, *shape, *[POOLED] * (n_blocks - 1)]
    median, sd = np.array(hyperpriors + [RELEVANCE] * n_columns, dtype=float).T
    median[1:3] /= np.sqrt([2 * total, total])
    linear, relevances = slice(2, 2 + n_blocks), slice(2 + n_blocks, None)
    if options.gamma:
        median[1], sd[1], sd[relevances] = np.sqrt(options.gamma), 0, 0
    if options.prior_sd:  # the two terms share it equally
        median[0], median[linear] = options.prior_sd / np.sqrt([2, 2 * total])
        sd[0] = sd[linear] = 0

    def parts(h: np.ndarray) -> tuple[RBF, Linear]:
        scales = np.exp(h)
        if not by_column:
            return RBF(scales[0], scales[1] ** 2), Linear(scales[2])
        relevance = scales[relevances][source] * inside
        return RBF(scales[0], scales[1] ** 2, relevance), Linear(scales[linear][block] * inside)

    def slope(h: np.ndarray) -> Slope:
        curved, straight = parts(h)
        gram, flat = curved(X, X), straight(X, X)
        Q, freedom = evidence.sensitivity(gram + flat + fixed)
        if by_column:
            by_block = np.bincount(block, straight.sd**2 * np.einsum("ij,ij->j", X, Q @ X))
        else:
            by_block = np.array([np.vdot(Q, flat)])
        Q *= gram
        totals, Z = Q.sum(axis=1), stretched(X, curved.relevance)
        if by_column:
            apart = totals @ Z**2 - np.einsum("ij,ij->j", Z, Q @ Z)
        else:
            apart = np.array([totals @ squared_norms(Z) - np.vdot(Q, dot(Z, Z))])
        apart *= -2 * curved.gamma
        each = np.bincount(source, apart) if by_column else np.zeros(0)
        gradient = np.r_[totals.sum(), apart.sum(), by_block, each]
        shares = np.r_[1 / 4, 1, [1 / 10] * n_blocks, np.ones(n_columns) / max(n_columns, 1)]
        return Slope(gradient, freedom * shares, evidence.least_gain)

    h = np.log(median)
    lowest = np.where(is_local & (np.arange(len(h)) == 1), h, -np.inf)
    if len(evidence.sample):
        start = h - np.log(2) * (np.arange(len(h)) == 1)  # too narrow a kernel has no slope
        h = ascend(slope, h, sd, lowest, start)
    curved, straight = parts(h)
    scales = np.exp(h[linear])[np.arange(block.max() + 1) % n_blocks]
    return Chosen(curved + straight, scales, evidence)
