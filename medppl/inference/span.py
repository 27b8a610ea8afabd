"""A smaller problem for NUTS with the same answer, in a few sizes that share compiled code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
from jax.experimental.sparse import BCSR
from scipy import sparse

from medppl.algebra.gaussian import Gaussian


@dataclass(frozen=True)
class Span:
    """Coordinates u = `readers` · θ for the part of θ that some rows can see. A priori, Cov(u) = I.

    Data reach θ only through their rows' scores, so the rest of θ keeps its prior and is drawn
    directly. Past `rank` come idle coordinates, which no row sees, up to a `padded_size`. The
    prior's mean may have a row for each score.
    """

    prior: Gaussian
    axes: np.ndarray  # orthonormal columns in the prior's whitened space, then columns of zeros
    readers: np.ndarray
    rank: int

    @classmethod
    def of(cls, prior: Gaussian, rows: np.ndarray, guesses: Sequence[np.ndarray]) -> Span:
        """Along the principal axes of the covariances with roots `guesses`, narrowest first."""
        p = len(prior.root)
        axes = np.linalg.qr((rows @ prior.root).T).Q if 0 < len(rows) < p else np.eye(p)
        readers = np.linalg.solve(prior.root.T, axes).T
        roots = np.hstack([readers @ root for root in guesses])
        turn = np.linalg.svd(roots, full_matrices=False).U
        turn = padded(turn[:, ::-1], len(turn), padded_size(len(turn), least=16))
        return cls(prior, axes @ turn, turn.T @ readers, len(turn))

    @property
    def size(self) -> int:
        return len(self.readers)

    def rows(self, X: np.ndarray) -> np.ndarray:
        """Rows whose products with u are the scores Xθ."""
        return X @ (self.prior.root @ self.axes)

    def distribution(self) -> dist.Distribution:
        """The prior of u."""
        return _white(self.prior.mean @ self.readers.T)

    def theta(self, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws of θ for draws of u."""
        deviation = u - self.prior.mean @ self.readers.T
        whitened = deviation.reshape(-1, self.size) @ self.axes.T
        if self.rank < len(self.axes):
            rest = rng.normal(size=whitened.shape)
            whitened += rest - (rest @ self.axes) @ self.axes.T
        return self.prior.mean + (whitened @ self.prior.root.T).reshape(*u.shape[:-1], -1)


@dataclass(frozen=True)
class Scaled:
    """In place of a `Span`, for wide sparse rows: u = θ / `sd`, which keeps them sparse."""

    mean: np.ndarray
    sd: np.ndarray

    @property
    def size(self) -> int:
        return len(self.sd)

    rank = size

    @property
    def readers(self) -> sparse.csr_array:
        return sparse.diags_array(1 / self.sd, format="csr")

    def rows(self, X: sparse.csr_array) -> sparse.csr_array:
        return X @ sparse.diags_array(self.sd, format="csr")

    def distribution(self) -> dist.Distribution:
        return _white(self.mean / self.sd)

    def theta(self, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return u * self.sd


class GroupedRows(NamedTuple):
    """Sparse rows that have one level each, in a form that JAX multiplies quickly.

    They hold `x` at the `columns`, and `z` at the `places` of each row's own level.
    """

    x: np.ndarray
    columns: np.ndarray
    z: np.ndarray
    places: np.ndarray

    @classmethod
    def of(cls, X: sparse.csr_array, groups: np.ndarray) -> GroupedRows:
        """`groups` holds the levels' coordinates, a level to a row."""
        columns = np.delete(np.arange(X.shape[1]), groups.ravel())
        entries = X[:, groups.ravel()].tocoo()
        levels, slots = np.divmod(entries.col, groups.shape[1])
        z = np.zeros((X.shape[0], groups.shape[1]))
        z[entries.row, slots] = entries.data
        places = np.zeros(z.shape, dtype=np.int32)
        places[entries.row] = groups[levels]
        return cls(X[:, columns].toarray(), columns, z, places)

    def __matmul__(self, weights: jax.Array) -> jax.Array:
        z = self.z if weights.ndim == 1 else self.z[..., None]
        return self.x @ weights[self.columns] + (z * weights[self.places]).sum(axis=1)


def by_class(values: np.ndarray) -> np.ndarray:
    """Values with a row for each score, as the models take them: one score has no such axis."""
    return values[0] if len(values) == 1 else values


def _white(mean: np.ndarray) -> dist.Distribution:
    mean = by_class(np.atleast_2d(mean))
    return dist.Normal(mean, np.ones(mean.shape)).to_event(mean.ndim)


def lower_root(root: np.ndarray) -> np.ndarray:
    """The Cholesky factor of SSᵀ, without forming that product and squaring its condition."""
    lower = np.transpose(np.linalg.qr(root.T, mode="r"))
    return lower * np.sign(lower.diagonal())


def for_jax(X: Any) -> Any:
    """Dense rows as they are, and sparse ones in JAX's sparse type."""
    with jax.enable_x64(True):
        return BCSR.from_scipy_sparse(X) if sparse.issparse(X) else X


def padded_rows(arguments: dict[str, Any]) -> dict[str, Any]:
    """A classifier's model arguments, with rows of no weight added up to a `padded_size`."""
    X = arguments["X"]
    tilt = arguments["tilt"]
    if sparse.issparse(X):
        return arguments | {"X": for_jax(X)}
    n = padded_size(len(X), least=128)
    return arguments | {
        "X": padded(X, n, X.shape[1]),
        "y": padded(arguments["y"], n, fill=1),
        "weights": padded(arguments["weights"], n),
        "tilt": tilt if tilt is None else padded(tilt, n, *tilt.shape[1:]),
    }


def padded_size(n: int, least: int) -> int:
    """One of a few sizes no less than n, so that nearby sizes share a compiled sampler."""
    power = max(least, 2 ** (n - 1).bit_length())
    if power <= 256:
        return power
    step = power // 8
    return math.ceil(n / step) * step


def padded(values: np.ndarray, *shape: int, fill: float = 0) -> np.ndarray:
    """The array with `fill` appended up to `shape`."""
    widths = [(0, size - n) for size, n in zip(shape, values.shape, strict=True)]
    return np.pad(values, widths, constant_values=fill)
