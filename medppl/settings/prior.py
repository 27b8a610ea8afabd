"""The features and the prior of their weights, with every setting that is "auto" chosen."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.algebra.gaussian import Gaussian, add_precision
from medppl.ep.beliefs import Belief, prior_belief, widened_root
from medppl.ep.margins import Cavity
from medppl.ep.sweeps import Labels
from medppl.features.basis import Basis
from medppl.features.encoding import Encoding
from medppl.features.kernels import Rows, stack
from medppl.features.map import FeatureMap
from medppl.settings.evidence import Evidence
from medppl.settings.given import Given, given_priors
from medppl.settings.kernel import choose_kernel
from medppl.settings.options import Options
from medppl.settings.sample import Sample, spread_out
from medppl.settings.scales import Guess, choose_scales
from medppl.settings.smoothing import (
    GRAPH_ROWS,
    Scores,
    Smoothing,
    choose_smoothing,
    laplacian_of,
    roughness,
)
from medppl.tables.schema import Schema

INTERCEPT_SD = 5.0  # in log odds, which allows for an outcome as rare as 1 in 20,000
JUDGED_ROWS = 500  # a kernel's settings cost the cube of this
MAX_FEATURE_ENTRIES = 2**27


class Graph(NamedTuple):
    """The factor exp(−β fᵀLf) on the centred scores f of these encoded rows.

    It acts on the first `rank` weights, those that there were when it was chosen.
    """

    name: str
    columns: Rows
    laplacian: sparse.csr_array
    beta: float
    rank: int

    @classmethod
    def over(
        cls, columns: Rows, smoothing: Smoothing, n_rows: int, options: Options, rank: int
    ) -> "Graph":
        """The graph of these rows, whose roughness stands for that of `n_rows` if they are more."""
        laplacian = laplacian_of(smoothing.graph, columns, options.n_neighbors)
        return cls(
            smoothing.graph,
            columns,
            laplacian * max(n_rows / columns.shape[0], 1),
            smoothing.beta,
            rank,
        )


@dataclass(frozen=True, eq=False)
class Prior:
    """Each score's weights are independent N(mean, sd²), times the graph's factor if there is one.

    `joint` is then that product. `amplitude` is the sd of the weights of a basis.
    """

    mean: np.ndarray
    sd: np.ndarray
    amplitude: float = 1.0
    graph: Graph | None = None
    joint: Gaussian | None = None

    def belief(self, features: FeatureMap, labels: Labels) -> Belief:
        if self.joint:
            return prior_belief(self.joint.mean, self.joint.root, labels)
        return prior_belief(self.mean, self.sd if features.is_sparse else np.diag(self.sd), labels)

    def scaled(self, factor: float, intercept_sd: float) -> "Prior":
        """The prior of `factor` times the score, before smoothing."""
        graph = self.graph and self.graph._replace(beta=self.graph.beta / factor**2)
        sd = np.append(factor * self.sd[:-1], intercept_sd)
        return Prior(factor * self.mean, sd, factor * self.amplitude, graph)

    def smoothed(self, features: FeatureMap) -> "Prior":
        """With `joint` worked out: precision = prior + 2β · roughness."""
        if not self.graph:
            return self
        penalty = (
            2 * self.graph.beta * roughness(self.graph_features(features), self.graph.laplacian)
        )
        narrow = Gaussian(self.mean, add_precision(np.diag(self.sd), penalty))
        return replace(self, joint=narrow.shifted(-penalty @ self.mean))

    def graph_features(self, features: FeatureMap) -> np.ndarray:
        """The centred features of the graph's rows, with zeros for weights that it leaves alone."""
        assert self.graph
        found = features.of_encoded(self.graph.columns)
        found[:, self.graph.rank :] = 0
        return found - found.mean(axis=0)

    def detail(self, variance: np.ndarray) -> np.ndarray:
        """The prior variance of a part of the score that one row has alone, given the kernel's.

        Such a bump has a roughness of its square times L's diagonal.
        """
        bend = 2 * self.graph.beta * self.graph.laplacian.diagonal().mean() if self.graph else 0
        return self.amplitude**2 * variance / (1 + bend * self.amplitude**2 * variance)

    def widened(self, sds: np.ndarray) -> "Prior":
        """With independent N(0, sd²) weights added before the intercept."""
        places = [-1] * len(sds)
        joint = self.joint and Gaussian(
            np.insert(self.joint.mean, places, 0), widened_root(self.joint.root, sds)
        )
        mean, sd = np.insert(self.mean, places, 0), np.insert(self.sd, places, sds)
        return replace(self, mean=mean, sd=sd, joint=joint)


class Choice(NamedTuple):
    """The features, the prior before smoothing, and a guess at the sample's cavities if any."""

    features: FeatureMap
    prior: Prior
    cavity: Cavity | None


def choose_prior(
    schema: Schema,
    encoding: Encoding,
    sample: Sample,
    unlabelled: Rows,
    n_rows: int,
    options: Options,
    guess: Guess | None,
) -> Choice:
    """The settings of the highest evidence under the logistic likelihood.

    `unlabelled` are encoded rows in random order, which with the sample stand for `n_rows` in all.
    """
    given = given_priors(options.priors, schema, encoding)
    if np.isnan(given.sd[-1]):
        given.sd[-1] = options.intercept_sd or INTERCEPT_SD
    needs_basis = options.kernel != "linear" or len(encoding) > options.widest
    may_smooth = options.beta is None and (
        unlabelled.shape[0] > max(2 * options.n_neighbors, min(len(sample), JUDGED_ROWS) / 2)
        and len(np.unique(sample.codes)) > 1
        # The graph's rows must all be in the basis, where they would crowd out so many labels.
        and not (needs_basis and len(sample) > options.max_rank / 2)
    )
    stays_sparse = (
        encoding.is_sparse and options.margin == "logistic" and not (may_smooth or options.beta)
    )
    is_linear = options.kernel == "linear" and (stays_sparse or not needs_basis)
    if is_linear:
        choice = _linear(encoding, sample, given, options, guess)
        if not (may_smooth or options.beta):
            return choice
    labelled = sample.columns[spread_out(len(sample))[: max(2 * options.max_rank, GRAPH_ROWS)]]
    judged = sample.judged(int(np.clip(len(sample) // 5, JUDGED_ROWS, 2 * JUDGED_ROWS)))
    if not is_linear:
        typical = stack([labelled[:JUDGED_ROWS], unlabelled[:JUDGED_ROWS]])
        if typical.shape[0] == 0:  # every row so far has a class weight of zero
            typical = np.zeros((1, len(encoding)))
        choice = _curved(encoding, judged, typical, given, options)

    found, joined = None, labelled[:0]
    if options.beta:
        found, joined = Smoothing("L", options.beta), graph_rows(labelled, unlabelled)
    elif may_smooth:
        most = min(GRAPH_ROWS, options.max_rank) if needs_basis else GRAPH_ROWS
        own = labelled if needs_basis else judged.columns
        joined = stack([own, unlabelled])[:most]
        found = _chosen_smoothing(choice, judged, joined[own.shape[0] :], options)
    features, prior, cavity = choice
    max_rank = min(options.max_rank, max(MAX_FEATURE_ENTRIES // max(len(sample), 1), 100))
    grown = features.grown(labelled, max_rank)
    grown = grown.grown(unlabelled, max_rank) if found else grown
    prior = prior.widened(np.ones(grown.rank - features.rank))
    if not found:
        if cavity and features.basis and cavity.mean.shape != (len(sample), sample.n_scores):
            zeros = np.zeros((len(sample), sample.n_scores))
            cavity = Cavity(zeros, zeros + np.median(cavity.variance) / 2)
        return Choice(grown, prior, cavity)
    graph = Graph.over(joined, found, n_rows if options.beta else 0, options, grown.rank)
    prior = replace(prior.scaled(found.gain, prior.sd[-1]), graph=graph)
    return Choice(replace(grown, unseen_sd=found.gain * grown.unseen_sd), prior, None)


def graph_rows(labelled: Rows, unlabelled: Rows) -> Rows:
    """At most GRAPH_ROWS of the rows, which come in random order."""
    return stack([labelled[: max(GRAPH_ROWS - unlabelled.shape[0], JUDGED_ROWS)], unlabelled])[
        :GRAPH_ROWS
    ]


def _chosen_smoothing(
    choice: Choice, judged: Sample, X: Rows, options: Options
) -> Smoothing | None:
    features, prior, cavity = choice
    rows, n = stack([judged.columns, X]), len(judged)
    values = features.of_encoded(rows)[:, :-1] * prior.sd[:-1]
    if features.basis:
        scores = Scores.of_gram(values @ values.T + features.basis.kernel(rows, rows), n)
    else:
        scores = Scores.of_features(values[:n], values[n:])
    evidence = Evidence(judged, np.zeros(n), cavity if features.basis else None)
    rescale = not (options.prior_sd or options.priors)
    return choose_smoothing(evidence, scores, X, options.n_neighbors, prior.sd[-1] ** 2, rescale)


def _linear(
    encoding: Encoding, sample: Sample, given: Given, options: Options, guess: Guess | None
) -> Choice:
    size = len(encoding) + 1
    if not encoding.is_sparse:
        checks.fits("The covariance with its workspace", (5, size, size), "Lower max_rank.")
    rows = FeatureMap(encoding, np.zeros(0)).of_encoded(sample.columns)
    scales, cavity = choose_scales(rows, sample, encoding.block, given, options.prior_sd, guess)
    sd = np.where(np.isnan(given.sd), np.append(scales[encoding.block], 0), given.sd)
    return Choice(FeatureMap(encoding, scales), Prior(given.mean, sd), cavity)


def _curved(
    encoding: Encoding, judged: Sample, typical: Rows, given: Given, options: Options
) -> Choice:
    shape = (5, options.max_rank, options.max_rank)
    checks.fits("The covariance with its workspace", shape, "Lower max_rank.")
    kernel, scales, cavity = choose_kernel(judged, typical, encoding, given, options)
    own = np.flatnonzero(~np.isnan(given.sd))
    basis = Basis(kernel, typical[:0], np.zeros((0, 0)))
    features = FeatureMap(encoding, scales, basis, own[:-1])
    return Choice(features, Prior(given.mean[own], given.sd[own]), cavity)
