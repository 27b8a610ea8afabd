"""The features and the prior of their weights, with every setting that is "auto" chosen."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from medppl import checks
from medppl.algebra.linalg import row_blocks
from medppl.ep.fit import Start
from medppl.features.basis import Basis
from medppl.features.kernels import RBF, Kernel, Rows, Sum, stack
from medppl.features.map import FeatureMap, affordable_rank
from medppl.likelihoods.base import ScoreMoments
from medppl.settings.evidence import Evidence
from medppl.settings.kernel import choose_kernel
from medppl.settings.linear import Guess, choose_scales
from medppl.settings.nugget import with_nugget
from medppl.settings.options import Options
from medppl.settings.prior import Graph, Prior
from medppl.settings.sample import Sample, spread_out
from medppl.settings.smoothing import GRAPH_ROWS, Scores, Smoothing, choose_smoothing
from medppl.terms.model import FIXED, Terms
from medppl.terms.priors import WeightPrior

JUDGED_ROWS = 500  # a kernel's settings cost the cube of this


class Choice(NamedTuple):
    """The features, the prior before smoothing, and a start for EP on the sample, if any."""

    features: FeatureMap
    prior: Prior
    start: Start | None


def choose_prior(
    terms: Terms,
    given: WeightPrior,
    sample: Sample,
    unlabelled: Rows,
    n_rows: int,
    options: Options,
    guess: Guess | None,
) -> Choice:
    """The settings of the highest evidence under the logistic likelihood.

    `unlabelled` are encoded rows in random order, which with the sample stand for `n_rows` in all.
    """
    needs_basis = options.kernel != "linear" or len(terms) > options.widest
    # In a linear model the graph is one more ridge, which would bias the effects.
    may_smooth = (
        options.beta is None
        and not options.reports_effects
        and (
            unlabelled.shape[0] > max(2 * options.n_neighbors, min(len(sample), JUDGED_ROWS) / 2)
            and len(np.unique(sample.codes)) > 1
            # The graph's rows must all be in the basis, where they would crowd out so many labels.
            and not (needs_basis and len(sample) > options.max_rank / 2)
        )
    )
    # A calibration needs exact held-out scores while the labels are few.
    can_stay_sparse = terms.is_sparse and options.kernel == "linear"
    can_stay_sparse &= options.margin == "logistic" or len(sample) > JUDGED_ROWS
    if not (may_smooth or options.beta) and (can_stay_sparse or not needs_basis):
        return _linear(terms, sample, given, options, guess)

    labelled = sample.columns[spread_out(len(sample))[: max(2 * options.max_rank, GRAPH_ROWS)]]
    judged = sample.judged(int(np.clip(len(sample) // 5, JUDGED_ROWS, 2 * JUDGED_ROWS)))
    evidence = None
    if needs_basis:
        typical = stack([labelled[:JUDGED_ROWS], unlabelled[:JUDGED_ROWS]])
        choice, evidence = _curved(terms, sample, judged, typical, given, options)
    else:
        choice = _linear(terms, sample, given, options, guess)
    features, prior, start = choice
    found = None
    joined = labelled[:0]
    if options.beta:
        found = Smoothing("L", options.beta)
        joined = graph_rows(labelled, unlabelled)
    elif may_smooth:
        own = labelled if needs_basis else judged.columns
        most = min(GRAPH_ROWS, options.max_rank) if needs_basis else GRAPH_ROWS
        joined = stack([own, unlabelled])[:most]
        evidence = Evidence(judged, np.zeros(len(judged)), evidence.last if evidence else None)
        narrower = _narrowed(features, options)
        found = _smoothing(choice, narrower, evidence, joined[own.shape[0] :], options)
        features = narrower if found else features

    max_rank = affordable_rank(len(sample), options.max_rank)
    grown = features.grown(labelled, max_rank)
    grown = grown.grown(unlabelled, max_rank) if found else grown
    prior = prior.widened(np.ones(grown.rank - features.rank))
    if not found:
        return Choice(grown, prior, start)
    graph = Graph.over(joined, found, n_rows if options.beta else 0, options, grown.rank)
    prior = replace(prior.scaled(found.gain, prior.sd[-1]), graph=graph)
    return Choice(replace(grown, scales=found.gain * grown.scales), prior, None)


def graph_rows(labelled: Rows, unlabelled: Rows) -> Rows:
    """At most GRAPH_ROWS of the rows, which come in random order."""
    room = max(GRAPH_ROWS - unlabelled.shape[0], JUDGED_ROWS)
    return stack([labelled[:room], unlabelled])[:GRAPH_ROWS]


def _linear(
    terms: Terms, sample: Sample, given: WeightPrior, options: Options, guess: Guess | None
) -> Choice:
    size = len(terms) + 1
    if not terms.is_sparse:
        checks.fits("The covariance with its workspace", (5, size, size), "Lower max_rank.")
    scales, start = choose_scales(
        terms, sample.columns, sample.labels, given, options.prior_sd, guess
    )
    prior = Prior(given.mean, given.sds(scales), given.contrast)
    return Choice(FeatureMap(terms, scales), prior, start)


def _curved(
    terms: Terms,
    sample: Sample,
    judged: Sample,
    typical: Rows,
    given: WeightPrior,
    options: Options,
) -> tuple[Choice, Evidence]:
    """A kernel with an empty basis, and the evidence of the judged rows that chose it."""
    shape = (5, options.max_rank, options.max_rank)
    checks.fits("The covariance with its workspace", shape, "Lower max_rank.")
    if typical.shape[0] == 0:  # every row so far has a class weight of zero
        typical = np.zeros((1, len(terms)))
    kernel, scales, evidence = choose_kernel(judged, typical, terms, given, options)
    # Only a landmark can have a score of its own.
    if options.kernel == "rbf" and options.margin == "logistic" and not options.prior_sd:
        repeated = sample.repeated(JUDGED_ROWS // 2)
        if len(repeated) and len(sample) <= options.max_rank:
            kernel = with_nugget(kernel, repeated, given.sd[-1])
    own = np.flatnonzero(given.scale == FIXED)
    features = FeatureMap(terms, scales, Basis.empty(kernel, typical), own[:-1])
    start = _extrapolated(evidence, kernel, given.sd[-1], sample)
    return Choice(features, Prior(given.mean[own], given.sd[own], given.contrast), start), evidence


def _extrapolated(
    evidence: Evidence, kernel: Kernel, intercept_sd: float, sample: Sample
) -> Start | None:
    """A start for the whole sample, from the fit to the judged rows."""
    if not evidence.last:
        return None
    cavity = evidence.last.cavity
    alpha = evidence.sample.weights[:, None] * evidence.last.gradient
    mean = np.zeros((len(sample), sample.n_scores))
    if cavity.mean.shape == mean.shape:
        return evidence.last.resumed
    if alpha.shape[1] == sample.n_scores:
        for block in row_blocks(len(sample), len(alpha)):
            mean[block] = kernel.times(sample.columns[block], evidence.sample.columns, alpha)
        mean += intercept_sd**2 * alpha.sum(axis=0)
    variance = np.full(mean.shape, np.median(cavity.variance) / 2)
    return Start.at(ScoreMoments(mean, variance), sample.labels)


def _narrowed(features: FeatureMap, options: Options) -> FeatureMap:
    """With half the RBF kernel's width, if that was free. Smoothing lengthens a kernel's reach.

    A hinge's kernel is narrow already.
    """
    match features.basis:
        case Basis(Sum(RBF() as curved, straight)) as basis if (
            options.margin == "logistic" and not options.gamma
        ):
            kernel = replace(curved, gamma=4 * curved.gamma) + straight
            return replace(features, basis=replace(basis, kernel=kernel))
    return features


def _smoothing(
    choice: Choice, smoothed: FeatureMap, evidence: Evidence, X: Rows, options: Options
) -> Smoothing | None:
    """The best smoothing of these features along a graph of the rows X, if it beats the choice."""
    judged = evidence.sample.columns
    sd = choice.prior.sd

    def gram(features: FeatureMap, rows: Rows) -> np.ndarray:
        values = features.of_encoded(rows)[:, :-1] * sd[:-1]
        return values @ values.T + (features.basis.kernel(rows, rows) if features.basis else 0)

    if smoothed.basis:
        scores = Scores.of_gram(gram(smoothed, stack([judged, X])), judged.shape[0])
    else:
        scores = Scores.of_features(
            *(smoothed.of_encoded(x)[:, :-1] * sd[:-1] for x in (judged, X))
        )
    plain = gram(choice.features, judged)
    rescale = not (options.prior_sd or options.priors)
    return choose_smoothing(evidence, plain, scores, X, options.n_neighbors, sd[-1] ** 2, rescale)
