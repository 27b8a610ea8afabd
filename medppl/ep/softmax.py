"""Gumbel margins for K classes: P(y | f) = softmax(Cf)_y.

A site's precision is Λ = diag d − ddᵀ/Σd, the shape of the softmax's own Hessian, and its
`curvature` is d. Averages over f use one fixed set of quasi-random points, so results repeat.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from scipy.special import logsumexp, ndtri
from scipy.stats import qmc

from medppl.algebra.linalg import inverse_root
from medppl.ep.margins import Cavity, Logistic, Margin, Match

# Points that are exact for quadratics suffice while no log odds has a variance above NARROW.
NARROW = 0.3
POINTS_TO_MATCH, POINTS_TO_PREDICT = 128, 512
SLIGHT = 0.01  # a class with less of a row's curvature than this leans on the others' slope
FOLDED = 0.35  # a normal with this share of Gumbel in it has a skewness of only 0.24


class Softmax(Margin):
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

    def match(self, cavity: Cavity, codes: np.ndarray) -> Match:
        """EP's site is the least-squares line through ∇ log P(y | f) under the tilted density."""
        root, folded, sharpness = self._scaled(cavity.spread, FOLDED)
        mean = sharpness * cavity.mean
        own = np.eye(mean.shape[1])[codes]
        shift = _towards_own_class(mean, root, own)
        log_z = np.empty(len(mean))
        chances, centre, scale = np.empty((3, *mean.shape))
        for rows, z in _blocks(root, POINTS_TO_MATCH):
            spread = _spread(root[rows], z, shift[rows])
            p, log_total = _softmax(spread + mean[rows].T[:, :, None].astype(np.float32))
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
            pooled = (gain.sum(axis=1) + 1e-20) / (size.sum(axis=1) + 1e-20)
            slight = SLIGHT * size.sum(axis=1, keepdims=True) + 1e-20
            scale[rows] = (gain + slight * pooled[:, None]) / (size + slight)
            chances[rows], centre[rows] = p_bar, f_bar
        log_z += np.sum(own * mean - shift**2 / 2, axis=1)
        chances = np.maximum(chances, 1e-30) / chances.sum(axis=1, keepdims=True)
        slope, scale = sharpness * (own - chances), sharpness**2 * scale.clip(1e-6)
        # Take the folded variance back out of the site, along its typical eigenvalue.
        curvature = scale * chances
        shape = self.diagonal(curvature) + 1e-100
        across = curvature**2 / curvature.sum(axis=1, keepdims=True)
        squares = np.sum(shape**2 + across * (across.sum(axis=1, keepdims=True) - across), axis=1)
        curvature /= np.maximum(1 - folded * (squares / shape.sum(axis=1))[:, None], 0.1)
        anchor = (mean + centre) / sharpness + folded * slope
        return Match(log_z, curvature, slope, anchor)

    def probabilities(self, scores: Cavity) -> np.ndarray:
        """The classes' probabilities, averaged over the scores."""
        found = np.empty(scores.mean.shape)
        for rows, chances in self._draws(scores, NARROW, FOLDED):
            found[rows] = chances.mean(axis=2).T
        return found / found.sum(axis=1, keepdims=True)

    def quantiles(self, scores: Cavity, levels: list[float]) -> np.ndarray:
        """Quantiles of each class's probability, with axes (level, row, class)."""
        found = np.empty((len(levels), *scores.mean.shape))
        for rows, chances in self._draws(scores, narrow=-1.0, fold=0.0):
            found[:, rows] = np.quantile(chances, levels, axis=2).swapaxes(1, 2)
        return found

    def _draws(
        self, scores: Cavity, narrow: float, fold: float
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        root, _, sharpness = self._scaled(scores.spread, fold)
        mean = sharpness * scores.mean
        for rows, z in _blocks(root, POINTS_TO_PREDICT, narrow):
            spread = _spread(root[rows], z.astype(float), 0 * mean[rows])
            yield rows, _softmax(spread + mean[rows].T[:, :, None])[0]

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


def _towards_own_class(mean: np.ndarray, root: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Where to centre the points, in whitened units: the tilted mean against one pooled rival."""
    rivals = np.where(own > 0, -np.inf, mean)
    level = logsumexp(rivals, axis=1, keepdims=True)
    contrast = own - np.exp(rivals - level)
    along = contrast * root if root.ndim == 2 else np.einsum("ik,ikl->il", contrast, root)
    margin = np.sum(own * mean, axis=1) - level[:, 0]
    return along * Logistic().averaged(margin, np.sum(along**2, axis=1))[1][:, None]


def _blocks(
    root: np.ndarray, count: int, narrow: float = NARROW
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Small groups of rows, each with the standard normal points (class, point) that it needs."""
    size = root.shape[1]
    is_wide = (root**2).reshape(len(root), size, root.shape[-1] ** (root.ndim - 2)).sum(axis=2)
    is_wide = is_wide.max(axis=1) > narrow
    for chosen, wanted in ((is_wide, count), (~is_wide, 0)):
        rows, z = np.flatnonzero(chosen), _points(size, wanted)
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


def _spread(root: np.ndarray, z: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """root · (z + shift), with axes (class, row, point)."""
    root, shift = root.astype(z.dtype), shift.astype(z.dtype)
    if root.ndim == 2:
        return root.T[:, :, None] * (z[:, None] + shift.T[:, :, None])
    return root.swapaxes(0, 1) @ z + np.einsum("ikl,il->ki", root, shift)[:, :, None]


def _softmax(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The softmax along the first axis, in place, and its log normaliser."""
    top = scores.max(axis=0)
    scores -= top
    np.exp(np.maximum(scores, -40, out=scores), out=scores)  # denormal numbers are slow
    total = scores.sum(axis=0)
    scores /= total
    return scores, top + np.log(total)
