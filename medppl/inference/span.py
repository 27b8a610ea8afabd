"""A smaller problem for NUTS with the same answer, in a few sizes that share compiled code."""

from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist

from medppl.algebra.gaussian import Gaussian

WORTH_REDUCING = 64


@dataclass(frozen=True)
class Span:
    """Coordinates u for the part of θ that some rows can see. A priori, u has covariance I.

    Data reach θ only through their rows' scores, so the rest of θ keeps its prior and is drawn
    directly. Idle coordinates, which no row sees, fill u up to a `padded_size`.
    """

    prior: Gaussian
    axes: np.ndarray  # orthonormal columns in the prior's whitened space, then columns of zeros
    rank: int

    @classmethod
    def of(cls, prior: Gaussian, rows: np.ndarray) -> "Span":
        p = len(prior.mean)
        whole = len(rows) >= p or p <= WORTH_REDUCING
        axes = np.eye(p) if whole else np.linalg.qr((rows @ prior.root).T).Q
        rank = axes.shape[1]
        return cls(prior, padded(axes, p, padded_size(rank, least=16)), rank)

    @property
    def size(self) -> int:
        return self.axes.shape[1]

    def rows(self, X: np.ndarray) -> np.ndarray:
        """Rows whose products with u are the scores Xθ."""
        return X @ (self.prior.root @ self.axes)

    def coordinates(self, theta: np.ndarray) -> np.ndarray:
        """The u of a vector θ, or of each column of a matrix."""
        return self.axes.T @ np.linalg.solve(self.prior.root, theta)

    def distribution(self) -> dist.Distribution:
        """The prior of u."""
        return dist.Normal(self.coordinates(self.prior.mean), np.ones(self.size)).to_event(1)

    def gaussian(self, theta: Gaussian) -> Gaussian:
        """The distribution of u when θ has this one, with a square root of its own size."""
        root = np.eye(self.size)
        root[: self.rank, : self.rank] = lower_root(self.coordinates(theta.root)[: self.rank])
        return Gaussian(self.coordinates(theta.mean), root)

    def theta(self, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws of θ for draws of u."""
        whitened = (u - self.coordinates(self.prior.mean)) @ self.axes.T
        if self.rank < len(self.axes):
            rest = rng.normal(size=whitened.shape)
            whitened += rest - (rest @ self.axes) @ self.axes.T
        return self.prior.mean + whitened @ self.prior.root.T


def lower_root(root: np.ndarray) -> np.ndarray:
    """The Cholesky factor of SSᵀ, without forming that product and squaring its condition."""
    lower = np.transpose(np.linalg.qr(root.T, mode="r"))
    return lower * np.sign(lower.diagonal())


def padded_size(n: int, least: int) -> int:
    """One of a few sizes no less than n, so that nearby sizes share a compiled sampler."""
    power = max(least, 2 ** (n - 1).bit_length())
    return power if power <= 256 else -(-n // (power // 8)) * (power // 8)


def padded(values: np.ndarray, *shape: int, fill: float = 0) -> np.ndarray:
    """The array with `fill` appended up to `shape`."""
    widths = [(0, size - n) for size, n in zip(shape, values.shape, strict=True)]
    return np.pad(values, widths, constant_values=fill)
