"""Gumbel margins for K classes: P(y | f) = softmax(Cf)_y.

A site's precision is Λ = diag d − ddᵀ/Σd, the shape of the softmax's own Hessian, and its
`curvature` is d. Averages over f use one fixed set of quasi-random points, so results repeat.
Where it is as accurate, EP's match expands them in f's variance instead.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from medppl.algebra.linalg import inverse_root
from medppl.likelihoods.binary import Likelihood, Logistic, Match, ScoreMoments, Sites

EXPANSION_ERROR = 0.005  # in a probability; the points that it saves do no better
# Points that are exact for quadratics suffice while no log odds has a variance above NARROW.
NARROW = 0.3
POINTS_TO_MATCH, POINTS_TO_PREDICT = 128, 512
SLIGHT = 0.01  # a class with less of a row's curvature than this leans on the others' slope
FOLDED = 0.35  # a normal with this share of Gumbel in it has a skewness of only 0.24


class Softmax(Likelihood):
    ties_scores = True

    def bend(self, curvature: np.ndarray, scores: np.ndarray) -> np.ndarray:
        centre = np.einsum("ik,ik->i", curvature, scores) / curvature.sum(axis=1)
        return curvature * (scores - centre[:, None])

    def diagonal(self, curvature: np.ndarray) -> np.ndarray:
        return curvature * (1 - curvature / curvature.sum(axis=1, keepdims=True))

    def separate(self, curvature: np.ndarray) -> np.ndarray:
        # Among m equally confused classes, Λ gives contrasts m / (m − 1) times its diagonal.
        own = self.diagonal(curvature) + 1e-100
        share = np.sum((own / own.sum(axis=1, keepdims=True)) ** 2, axis=1, keepdims=True)
        return own / (1 - np.minimum(share, 0.5))

    def match(self, cavity: ScoreMoments, codes: np.ndarray) -> Match:
        """To first order in the spread S, a label moves the mean by Sg, with g = own − chances."""
        C, own = self.C, np.eye(cavity.mean.shape[1])[codes]
        scores = ScoreMoments(C * cavity.mean, C**2 * cavity.spread)
        chances, _, error = _expanded(scores)
        log_z = np.log(chances[np.arange(len(codes)), codes])
        for _ in range(2):
            centre = scores.mean + scores.times(own - chances)
            chances, delta, tilted_error = _expanded(ScoreMoments(centre, scores.spread))
        freedom = np.einsum("ik,ik->i", chances, delta / (1 + chances * delta))
        sites = Sites(C**2 * np.maximum(chances, 1e-30), C * (own - chances), centre / C)
        if (is_wide := np.maximum(error, tilted_error) > EXPANSION_ERROR).any():
            wide = self._sampled(cavity.taken(is_wide), codes[is_wide])
            for into, part in zip((log_z, freedom, *sites), (*wide[:2], *wide.sites), strict=True):
                into[is_wide] = part
        return Match(log_z, freedom, sites)

    def _sampled(self, cavity: ScoreMoments, codes: np.ndarray) -> Match:
        """EP's site is the least-squares line through ∇ log P(y | f) under the tilted density."""
        root, folded, sharpness = self._scaled(cavity.spread, FOLDED)
        mean = sharpness * cavity.mean
        own = np.eye(mean.shape[1])[codes]
        shift = _towards_own_class(mean, root, own)
        log_z, gains = np.empty((2, len(mean)))
        centre = mean + ScoreMoments(mean, root).times(shift)
        chances, drift, scale = np.empty((3, *mean.shape))
        for rows, z in _blocks(root, POINTS_TO_MATCH):
            spread = _spread(root[rows], z)
            p, log_total = _softmax(spread + centre[rows].T[:, :, None].astype(np.float32))
            log_weight = spread[codes[rows], np.arange(len(rows))] - log_total - shift[rows] @ z
            top = log_weight.max(axis=1)
            weight = np.exp(log_weight - top[:, None]).astype(np.float32)
            total = weight.sum(axis=1)
            weight /= total[:, None]
            log_z[rows] = top + np.log(total / z.shape[1])
            p_bar, f_bar = (np.einsum("kis,is->ik", each, weight) for each in (p, spread))
            spread -= f_bar.T[:, :, None]
            spread -= np.einsum("ik,kis->is", p_bar, spread)
            p -= p_bar.T[:, :, None]
            p *= spread
            gain, size = (np.einsum("kis,is->ik", x, weight) for x in (p, np.square(spread)))
            size *= p_bar
            # Each class has a slope of its own, unless the points barely reach it.
            gains[rows] = gain.sum(axis=1)
            pooled = (gains[rows] + 1e-20) / (size.sum(axis=1) + 1e-20)
            slight = SLIGHT * size.sum(axis=1, keepdims=True) + 1e-20
            scale[rows] = (gain + slight * pooled[:, None]) / (size + slight)
            chances[rows], drift[rows] = p_bar, f_bar
        log_z += np.sum(own * centre - shift**2 / 2, axis=1)
        chances = np.maximum(chances, 1e-30) / chances.sum(axis=1, keepdims=True)
        slope, scale = sharpness * (own - chances), sharpness**2 * scale.clip(1e-6)
        # Take the folded variance back out of the site, along its typical eigenvalue.
        curvature = scale * chances
        shape = self.diagonal(curvature) + 1e-100
        across = curvature**2 / curvature.sum(axis=1, keepdims=True)
        squares = np.sum(shape**2 + across * (across.sum(axis=1, keepdims=True) - across), axis=1)
        curvature /= np.maximum(1 - folded * (squares / shape.sum(axis=1))[:, None], 0.1)
        anchor = (centre + drift) / sharpness + folded * slope
        # Wider scores are a sharper C, which acts on the margins' own share of the noise alone.
        # The sites' shape would miss that identity by enough to drive a learned scale to infinity.
        by_sharpness = np.sum((own - chances) * (centre + drift), axis=1) - gains
        freedom = np.sum(slope * anchor, axis=1) - (sharpness[:, 0] / self.C) ** 2 * by_sharpness
        return Match(log_z, freedom, Sites(curvature, slope, anchor))

    def probabilities(self, scores: ScoreMoments) -> np.ndarray:
        """The classes' probabilities, averaged over the scores."""
        found = np.empty(scores.mean.shape)
        for rows, chances in self._draws(scores, NARROW, FOLDED):
            found[rows] = chances.mean(axis=2).T
        return found / found.sum(axis=1, keepdims=True)

    def quantiles(self, scores: ScoreMoments, levels: list[float]) -> np.ndarray:
        """Quantiles of each class's probability, with axes (level, row, class)."""
        found = np.empty((len(levels), *scores.mean.shape))
        for rows, chances in self._draws(scores, narrow=-1.0, fold=0.0):
            found[:, rows] = np.quantile(chances, levels, axis=2).swapaxes(1, 2)
        return found

    def _draws(
        self, scores: ScoreMoments, narrow: float, fold: float
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        root, _, sharpness = self._scaled(scores.spread, fold)
        mean = sharpness * scores.mean
        for rows, z in _blocks(root, POINTS_TO_PREDICT, narrow):
            yield rows, _softmax(_spread(root[rows], z.astype(float)) + mean[rows].T[:, :, None])[0]

    def _scaled(self, spread: np.ndarray, fold: float) -> tuple[np.ndarray, ...]:
        """Roots of the spread in log odds; the variance s² folded away; and the sharpness left.

        Against wide scores the softmax is a step, which points resolve badly. So a share of the
        variance that all classes have joins the Gumbel margins', whose own is π²/6C².
        """
        size = spread.shape[1]
        if spread.ndim == 2:
            least = spread.min(axis=1, keepdims=True)
        else:  # the scores' common level changes no probability
            spread = spread - spread.mean(axis=1, keepdims=True)
            spread -= spread.mean(axis=2, keepdims=True)
            least = np.linalg.eigvalsh(spread)[:, 1:2].clip(0)
        own = np.pi**2 / (6 * self.C**2)
        folded = fold * least**2 / (least + 2 * own)
        sharpness = self.C / np.sqrt(1 + folded / own)
        if spread.ndim == 2:
            return sharpness * np.sqrt(spread - folded), folded, sharpness
        # A common level changes no probability, and keeps the factor from magnifying rounding.
        level = np.einsum("ikk->i", spread)[:, None, None] / size
        rest = spread - folded[:, :, None] * (np.eye(size) - 1 / size)
        rest += 1e-3 * level + (1e-10 * level + 1e-100) * np.eye(size)
        return sharpness[:, :, None] * np.linalg.cholesky(rest), folded, sharpness


def _expanded(scores: ScoreMoments) -> tuple[np.ndarray, ...]:
    """E softmax(f) ≈ softmax(m + δ/2), with δ_k = Var(f_k − pᵀf); δ; and each row's error.

    A class whose log odds have the variance v errs by about p(1 − p)(exp v − 1 − v) / 10.
    """
    p = _softmax(scores.mean.T.copy())[0].T
    shared = scores.times(p)
    delta = scores.variance - 2 * shared + np.einsum("ik,ik->i", p, shared)[:, None]
    v = np.minimum(delta / np.maximum(1 - p, 0.5) ** 2, 60)
    chances = _softmax((scores.mean + delta / 2).T.copy())[0].T
    error = np.maximum(p * (1 - p), chances * (1 - chances)) * (np.expm1(v) - v)
    return chances, delta, error.max(axis=1) / 10


def _towards_own_class(mean: np.ndarray, root: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Where to centre the points, in whitened units: the tilted mean against one pooled rival."""
    rivals, level = _softmax(np.where(own > 0, -np.inf, mean).T)
    contrast = own - rivals.T
    along = contrast * root if root.ndim == 2 else np.einsum("ik,ikl->il", contrast, root)
    likelihood = np.sum(own * mean, axis=1) - level
    return along * Logistic().averaged(likelihood, np.sum(along**2, axis=1))[1][:, None]


def _blocks(
    root: np.ndarray, count: int, narrow: float = -1.0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Small groups of rows, each with the standard normal points (class, point) that it needs."""
    variance = root**2 if root.ndim == 2 else np.sum(root**2, axis=2)
    is_wide = variance.max(axis=1) > narrow
    for chosen, wanted in ((is_wide, count), (~is_wide, 0)):
        rows, z = np.flatnonzero(chosen), _points(root.shape[1], wanted)
        step = max(2**17 // z.size, 1)
        for start in range(0, len(rows), step):
            yield rows[start : start + step], z


@cache
def _points(size: int, count: int) -> np.ndarray:
    """At least `count` Sobol points in opposite pairs, with mean 0 and covariance I exactly."""
    power = (max(count // 2, size + 1, 8) - 1).bit_length()
    half = ndtri(qmc.Sobol(size, rng=0).random_base2(power))
    half = half @ inverse_root(half.T @ half / len(half))
    return np.vstack([half, -half]).T.astype(np.float32, order="C")


def _spread(root: np.ndarray, z: np.ndarray) -> np.ndarray:
    """root · z, with axes (class, row, point)."""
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
