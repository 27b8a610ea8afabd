"""Gumbel margins for K classes: P(y | f) = softmax(Cf)_y.

A site's precision is Λ = diag d − ddᵀ/Σd, the shape of the softmax's own Hessian (Seeger and
Jordan, 2004), and its `precision` is d. Averages over f use one fixed set of quasi-random points,
so results repeat. Where it is as accurate, EP expands them in f's variance instead, which takes
a linear model of many rows a quarter of the time.
"""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import log_softmax, ndtri, softmax
from scipy.stats import qmc

from medppl.algebra.linalg import inverse_root
from medppl.likelihoods.base import LogOddsLikelihood, Match, ScoreMoments, Sites
from medppl.likelihoods.logistic import Logistic

if TYPE_CHECKING:
    from jax import Array
    from numpyro.distributions import Distribution

EXPANSION_ERROR = 0.005  # in a probability; the points that it saves do no better
# Points that are exact for quadratics suffice while no log odds has a variance above NARROW.
NARROW = 0.3
POINTS_TO_MATCH = 128
POINTS_TO_PREDICT = 512
SLIGHT = 0.01  # a class with less of a row's precision than this leans on the others' slope
FOLDED = 0.35  # a normal with this share of Gumbel in it has a skewness of only 0.24
GUMBEL_VARIANCE = np.pi**2 / 6


class _Expansion(NamedTuple):
    """E softmax(f), each Var(f_k − pᵀf), and each row's largest likely error in a probability."""

    probabilities: np.ndarray
    variance: np.ndarray
    error: np.ndarray


class _Folded(NamedTuple):
    """Log odds N(`mean`, RRᵀ) with R = `root`, once the margins have taken some of the variance.

    That is `variance`, and it leaves the softmax this `sharpness`.
    """

    mean: np.ndarray
    root: np.ndarray
    variance: np.ndarray
    sharpness: np.ndarray


class _Tilted(NamedTuple):
    """Under the tilted density: the mean probabilities p and log odds f, and each class's slope.

    `slope` is that of p_k on p̄_k (f_k − p̄ᵀf), and `covariance` is Σ_k Cov(p_k, f_k).
    """

    log_z: np.ndarray
    probabilities: np.ndarray
    mean: np.ndarray
    slope: np.ndarray
    covariance: np.ndarray


class Softmax(LogOddsLikelihood):
    ties_scores = True

    def log_prob(self, scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
        return log_softmax(self.C * scores, axis=-1)[..., np.arange(len(codes)), codes]

    def distribution(self, scores: Array) -> Distribution:
        from numpyro.distributions import CategoricalLogits  # slow to import

        return CategoricalLogits(self.C * scores)

    def precision_times(self, precision: np.ndarray, scores: np.ndarray) -> np.ndarray:
        centre = np.einsum("ik,ik->i", precision, scores) / precision.sum(axis=1)
        return precision * (scores - centre[:, None])

    def precision_matrices(self, precision: np.ndarray) -> np.ndarray:
        shares = precision / precision.sum(axis=1, keepdims=True)
        return precision[:, :, None] * (np.eye(precision.shape[1]) - shares[:, None])

    def diagonal(self, precision: np.ndarray) -> np.ndarray:
        return precision * (1 - precision / precision.sum(axis=1, keepdims=True))

    def separate(self, precision: np.ndarray) -> np.ndarray:
        # Among m equally confused classes, Λ gives contrasts m / (m − 1) times its diagonal.
        diagonal = self.diagonal(precision) + 1e-100
        shares = diagonal / diagonal.sum(axis=1, keepdims=True)
        one_over_m = np.sum(shares**2, axis=1, keepdims=True)
        return diagonal / (1 - np.minimum(one_over_m, 0.5))

    def match(self, cavity: ScoreMoments, codes: np.ndarray) -> Match:
        """To first order in the covariance S, a label moves the mean by S · (its one-hot − p)."""
        own = np.eye(cavity.mean.shape[1])[codes]
        log_odds = ScoreMoments(self.C * cavity.mean, self.C**2 * cavity.covariance)
        tilted = before = _expanded(log_odds)
        for _ in range(2):
            mean = log_odds.mean + log_odds.times(own - tilted.probabilities)
            tilted = _expanded(ScoreMoments(mean, log_odds.covariance))
        p = np.maximum(tilted.probabilities, 1e-30)
        log_z = np.log(before.probabilities[np.arange(len(codes)), codes])
        gradient = self.C * (own - p)
        leverage = np.einsum("ik,ik->i", p, tilted.variance / (1 + p * tilted.variance))
        precision = self.C**2 * p
        natural_mean = gradient + self.precision_times(precision, mean / self.C)

        is_wide = np.maximum(before.error, tilted.error) > EXPANSION_ERROR
        if is_wide.any():
            sampled = self._sampled(cavity.taken(is_wide), codes[is_wide])
            log_z[is_wide] = sampled.log_z
            gradient[is_wide] = sampled.gradient
            leverage[is_wide] = sampled.leverage
            precision[is_wide], natural_mean[is_wide] = sampled.sites
        return Match(log_z, gradient, leverage, Sites(precision, natural_mean))

    def _sampled(self, cavity: ScoreMoments, codes: np.ndarray) -> Match:
        """EP's site is the least-squares line through ∇ log P(y | f) under the tilted density."""
        log_odds = ScoreMoments(self.C * cavity.mean, self.C**2 * cavity.covariance)
        folded = _folded(log_odds, FOLDED)
        sharpness = self.C * folded.sharpness
        folded_variance = folded.variance / self.C**2
        tilted = _tilted(folded.mean, folded.root, codes)
        residual = np.eye(cavity.mean.shape[1])[codes] - tilted.probabilities
        gradient = sharpness * residual
        mean = tilted.mean / sharpness + folded_variance * gradient
        precision = sharpness**2 * tilted.slope.clip(1e-6) * tilted.probabilities
        # Take the folded variance back out of the site, along its typical eigenvalue.
        precision /= np.maximum(1 - folded_variance * self._typical_eigenvalue(precision), 0.1)
        # Wider scores are a sharper C, which acts on the margins' own share of the noise alone.
        # The sites' shape would miss that identity by enough to drive a learned scale to infinity.
        by_sharpness = np.sum(residual * tilted.mean, axis=1) - tilted.covariance
        leverage = np.sum(gradient * mean, axis=1) - folded.sharpness[:, 0] ** 2 * by_sharpness
        sites = Sites(precision, gradient + self.precision_times(precision, mean))
        return Match(tilted.log_z, gradient, leverage, sites)

    def probabilities(self, scores: ScoreMoments) -> np.ndarray:
        folded = _folded(self.log_odds(scores), FOLDED)
        variance = folded.root**2 if folded.root.ndim == 2 else np.sum(folded.root**2, axis=2)
        is_wide = variance.max(axis=1) > NARROW
        found = np.empty(scores.mean.shape)
        for is_chosen, count in ((is_wide, POINTS_TO_PREDICT), (~is_wide, 0)):
            chosen = np.flatnonzero(is_chosen)
            for rows, draws in _draws(folded.mean[chosen], folded.root[chosen], count):
                found[chosen[rows]] = draws.mean(axis=2).T
        return found / found.sum(axis=1, keepdims=True)

    def rough_probabilities(self, scores: ScoreMoments) -> np.ndarray:
        found, _, error = _expanded(self.log_odds(scores))
        is_wide = error > EXPANSION_ERROR
        found[is_wide] = self.probabilities(scores.taken(is_wide))
        return found

    def quantiles(self, scores: ScoreMoments, levels: list[float]) -> np.ndarray:
        found = np.empty((len(levels), *scores.mean.shape))
        mean, root, _, _ = _folded(self.log_odds(scores), 0.0)
        for rows, draws in _draws(mean, root, POINTS_TO_PREDICT):
            found[:, rows] = np.quantile(draws, levels, axis=2).swapaxes(1, 2)
        return found

    def _inverse_link(self, log_odds: np.ndarray) -> np.ndarray:
        return softmax(log_odds, axis=-1)

    def _typical_eigenvalue(self, precision: np.ndarray) -> np.ndarray:
        """tr Λ² / tr Λ."""
        diagonal = self.diagonal(precision) + 1e-100
        outer = precision**2 / precision.sum(axis=1, keepdims=True)
        off_diagonal = outer * (outer.sum(axis=1, keepdims=True) - outer)
        squares = np.sum(diagonal**2 + off_diagonal, axis=1, keepdims=True)
        return squares / diagonal.sum(axis=1, keepdims=True)


def _expanded(log_odds: ScoreMoments) -> _Expansion:
    """E softmax(f) ≈ softmax(m + δ/2), with δ_k = Var(f_k − pᵀf) and p = softmax(m).

    A class whose log odds have the variance v errs by about p(1 − p)(exp v − 1 − v) / 10.
    """
    p = _softmax(log_odds.mean.T.copy())[0].T
    with_mean = log_odds.times(p)
    delta = log_odds.variance - 2 * with_mean + np.einsum("ik,ik->i", p, with_mean)[:, None]
    averaged = _softmax((log_odds.mean + delta / 2).T.copy())[0].T
    v = np.minimum(delta / np.maximum(1 - p, 0.5) ** 2, 60)
    error = np.maximum(p * (1 - p), averaged * (1 - averaged)) * (np.expm1(v) - v)
    return _Expansion(averaged, delta, error.max(axis=1) / 10)


def _folded(log_odds: ScoreMoments, share: float) -> _Folded:
    """Against wide scores the softmax is a step, which points resolve badly.

    So up to this share of the variance that all classes have joins the Gumbel margins' own.
    """
    covariance = log_odds.covariance
    size = covariance.shape[1]
    if covariance.ndim == 2:
        least = covariance.min(axis=1, keepdims=True)
    else:  # the scores' common level changes no probability
        covariance = covariance - covariance.mean(axis=1, keepdims=True)
        covariance -= covariance.mean(axis=2, keepdims=True)
        least = np.linalg.eigvalsh(covariance)[:, 1:2].clip(0)
    folded = share * least**2 / (least + 2 * GUMBEL_VARIANCE)
    sharpness = 1 / np.sqrt(1 + folded / GUMBEL_VARIANCE)
    if covariance.ndim == 2:
        root = sharpness * np.sqrt(covariance - folded)
    else:
        # A little of a common level keeps the factor from magnifying rounding.
        level = np.einsum("ikk->i", covariance)[:, None, None] / size
        rest = covariance - folded[:, :, None] * (np.eye(size) - 1 / size)
        rest += 1e-3 * level + (1e-10 * level + 1e-100) * np.eye(size)
        root = sharpness[:, :, None] * np.linalg.cholesky(rest)
    return _Folded(sharpness * log_odds.mean, root, folded, sharpness)


def _tilted(mean: np.ndarray, root: np.ndarray, codes: np.ndarray) -> _Tilted:
    """By importance sampling, from the cavity moved towards the row's own class."""
    own = np.eye(mean.shape[1])[codes]
    shift = _towards_own_class(mean, root, own)
    centre = mean + ScoreMoments(mean, root).times(shift)
    log_z = np.sum(own * centre - shift**2 / 2, axis=1)
    covariance = np.empty(len(mean))
    probabilities, offset, slope = np.empty((3, *mean.shape))
    for rows, z in _blocks(root, POINTS_TO_MATCH):
        # Arrays of points have the axes (class, row, point).
        deviations = _deviations(root[rows], z)
        p, log_total = _softmax(deviations + centre[rows].T[:, :, None].astype(np.float32))
        log_weight = (
            deviations[codes[rows], np.arange(len(log_total))] - log_total - shift[rows] @ z
        )
        top = log_weight.max(axis=1)
        weight = np.exp(log_weight - top[:, None]).astype(np.float32)
        total = weight.sum(axis=1)
        weight /= total[:, None]
        log_z[rows] += top + np.log(total / z.shape[1])

        mean_p = np.einsum("kis,is->ik", p, weight)
        mean_deviation = np.einsum("kis,is->ik", deviations, weight)
        probabilities[rows] = mean_p
        offset[rows] = mean_deviation
        deviations -= mean_deviation.T[:, :, None]
        deviations -= np.einsum("ik,kis->is", mean_p, deviations)
        p -= mean_p.T[:, :, None]
        p *= deviations
        products = np.einsum("kis,is->ik", p, weight)
        squares = mean_p * np.einsum("kis,is->ik", np.square(deviations), weight)
        covariance[rows] = products.sum(axis=1)

        # Each class has a slope of its own, unless the points barely reach it.
        common = (products.sum(axis=1) + 1e-20) / (squares.sum(axis=1) + 1e-20)
        slight = SLIGHT * squares.sum(axis=1, keepdims=True) + 1e-20
        slope[rows] = (products + slight * common[:, None]) / (squares + slight)
    probabilities = np.maximum(probabilities, 1e-30) / probabilities.sum(axis=1, keepdims=True)
    return _Tilted(log_z, probabilities, centre + offset, slope, covariance)


def _towards_own_class(mean: np.ndarray, root: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Where to centre the points, in whitened units: the tilted mean against one pooled rival."""
    rivals, level = _softmax(np.where(own > 0, -np.inf, mean).T)
    contrast = own - rivals.T
    along = contrast * root if root.ndim == 2 else np.einsum("ik,ikl->il", contrast, root)
    margin = np.sum(own * mean, axis=1) - level
    _, slope, _ = Logistic().averaged(margin, np.sum(along**2, axis=1))
    return along * slope[:, None]


def _draws(mean: np.ndarray, root: np.ndarray, count: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Small groups of rows, each with its probabilities at the points."""
    for rows, z in _blocks(root, count):
        deviations = _deviations(root[rows], z.astype(float))
        yield rows, _softmax(deviations + mean[rows].T[:, :, None])[0]


def _blocks(root: np.ndarray, count: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Groups of rows that fit a cache, with standard normal points of the axes (class, point)."""
    z = _points(root.shape[1], count)
    step = max(2**16 // z.size, 1)
    for start in range(0, len(root), step):
        yield slice(start, start + step), z


@cache
def _points(size: int, count: int) -> np.ndarray:
    """At least `count` Sobol points in opposite pairs, with mean 0 and covariance I exactly."""
    power = (max(count // 2, size + 1, 8) - 1).bit_length()
    half = ndtri(qmc.Sobol(size, rng=0).random_base2(power))
    half = half @ inverse_root(half.T @ half / len(half))
    return np.vstack([half, -half]).T.astype(np.float32, order="C")


def _deviations(root: np.ndarray, z: np.ndarray) -> np.ndarray:
    """root · z, with the axes (class, row, point)."""
    root = root.astype(z.dtype)
    return root.T[:, :, None] * z[:, None] if root.ndim == 2 else root.swapaxes(0, 1) @ z


def _softmax(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The softmax along the first axis, in place, and its log normaliser."""
    top = scores.max(axis=0)
    scores -= top
    np.exp(np.maximum(scores, -40, out=scores), out=scores)  # denormal numbers are slow
    total = scores.sum(axis=0)
    scores /= total
    return scores, top + np.log(total)
