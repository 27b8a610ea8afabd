"""A preconditioner for the hierarchical model: a map from N(0, I) to roughly its posterior.

EP's Gaussian holds at one value s₀ of each scale. Take a weight of prior variance s₀², of which the
labels leave the share r. If the labels' precision stays as it is, then at another scale s its mean
and its variance are both multiplied by

    ρ = 1 / (1 + r (s₀²/s² − 1)).

So each weight is centred as far as the labels determine it, and non-centred as far as they do not:
the partial non-centring of Papaspiliopoulos, Roberts and Sköld (2007). The map is invertible and
its Jacobian is known, so a poor one would slow NUTS down and leave its target alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import helmert

from medppl.ep.posteriors import FullCovariance, Grouped, Posterior
from medppl.inference.problem import Problem

WIDEST_LOG_SD = 0.5  # a log scale's density can be flat on one side and steep on the other


class Block(NamedTuple):
    """Coordinates `mean` + `root` · z at the scales s₀, with r in `variance_left`.

    The first axis counts independent copies. `scale_of` is each coordinate's scale, or −1.
    """

    mean: np.ndarray
    root: np.ndarray
    variance_left: np.ndarray
    scale_of: np.ndarray

    def moved(
        self, z: jax.Array, ratios: jax.Array, shift: jax.Array | float = 0.0
    ) -> tuple[jax.Array, jax.Array]:
        """The coordinates where s₀²/s² is `ratios`, and the log Jacobian. `shift` moves `mean`."""
        rho = 1 / (1 + self.variance_left * (jnp.append(ratios, 1.0)[self.scale_of] - 1))
        deviation = jnp.sum(self.root * z.reshape(self.mean.shape)[:, None], axis=-1)
        return rho * (self.mean + shift) + jnp.sqrt(rho) * deviation, jnp.log(rho).sum() / 2


class Transport(NamedTuple):
    """z holds the log scales, then the `others`, and then the `levels` of an eliminated block.

    The classes' scores are turned by the orthogonal `rotation` so that they are nearly independent.
    The other weights of a turned score are its `axes` times its coordinates, and the levels' means
    follow the other weights by their `coupling`. `order` puts all weights in their places.
    """

    log_scales: np.ndarray
    log_sds: np.ndarray
    rotation: np.ndarray
    others: Block
    axes: np.ndarray
    levels: Block | None
    coupling: np.ndarray | None
    order: np.ndarray

    @classmethod
    def of(cls, problem: Problem, posterior: Posterior) -> Transport:
        hierarchy = problem.hierarchy
        prior_variance = problem.prior_sd**2
        rotation = _rotation(posterior, problem)
        columns = np.arange(len(prior_variance))
        dense = posterior
        levels = None
        coupling = None
        order = columns
        if isinstance(posterior, Grouped):
            columns = posterior.other_columns
            dense = posterior.others
            levels, coupling = _levels(posterior, rotation, prior_variance, hierarchy.scale_of)
            order = np.argsort(np.append(columns, posterior.groups))
        others, axes = _others(
            dense, rotation, prior_variance[columns], hierarchy.scale_of[columns]
        )

        # The Fisher information in a log scale is 2 Σ (1 − r)², over its weights.
        precision = hierarchy.log_sds**-2.0
        for block in filter(None, (others, levels)):
            information = 2 * np.sum((1 - block.variance_left) ** 2, axis=0)
            precision += np.bincount(block.scale_of + 1, information, len(precision) + 1)[1:]
        # With many levels the scales mix slowest, and short steps leave room to move them further.
        stride = 1.5 if levels else 1.0
        log_sds = np.minimum(stride * precision**-0.5, WIDEST_LOG_SD)
        log_scales = np.log(hierarchy.chosen)
        return cls(log_scales, log_sds, rotation, others, axes, levels, coupling, order)

    @property
    def size(self) -> int:
        return len(self.log_scales) + len(self.rotation) * len(self.order)

    def __call__(self, z: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The weights (score, weight) and scales at z, and the log Jacobian up to a constant."""
        n_scales = len(self.log_scales)
        z_scales, z_others, z_levels = jnp.split(z, [n_scales, n_scales + self.others.mean.size])
        log_change = self.log_sds * z_scales
        ratios = jnp.exp(-2 * log_change)

        coordinates, log_jacobian = self.others.moved(z_others, ratios)
        weights = self.rotation.T @ jnp.matvec(self.axes, coordinates)
        if self.levels and self.coupling is not None:
            shift = (self.coupling @ weights.ravel()).reshape(self.levels.mean.shape)
            levels, own_jacobian = self.levels.moved(z_levels, ratios, shift)
            by_score = levels.reshape(len(levels), len(weights), -1).swapaxes(0, 1)
            weights = jnp.hstack([weights, self.rotation.T @ by_score.reshape(len(weights), -1)])
            log_jacobian += own_jacobian
        scales = jnp.exp(self.log_scales + log_change)
        return weights[:, self.order], scales, log_jacobian + log_change.sum()


@jax.jit
def transported(transport: Transport, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weights and the scales for each row of z."""
    return jax.lax.map(lambda each: transport(each)[:2], z)


def _rotation(posterior: Posterior, problem: Problem) -> np.ndarray:
    """The principal contrasts between a typical row's scores, and last the scores' common level."""
    n_scores = len(posterior.mean)
    if n_scores == 1:
        return np.ones((1, 1))
    typical = posterior.scores(problem.features[:200]).covariance.sum(axis=0)
    typical = typical if typical.ndim == 2 else np.diag(typical)
    contrasts = helmert(n_scores)
    principal = np.linalg.eigh(contrasts @ typical @ contrasts.T).eigenvectors.T @ contrasts
    return np.vstack([principal, np.full(n_scores, n_scores**-0.5)])


def _covariances(posterior: Posterior, rotation: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Of each turned score's weights, whose prior variances are `prior`."""
    if isinstance(posterior, FullCovariance):
        roots = np.tensordot(rotation, posterior.root.reshape(*posterior.mean.shape, -1), axes=1)
        return roots @ roots.mT
    by_class = [posterior.marginal(k).covariance for k in range(len(rotation))]
    covariances = np.tensordot(rotation**2, by_class, axes=1)
    covariances[-1] = np.diag(prior)  # no label speaks of a softmax's common level
    return covariances


def _others(
    posterior: Posterior, rotation: np.ndarray, prior_variance: np.ndarray, scale_of: np.ndarray
) -> tuple[Block, np.ndarray]:
    """The block of a dense posterior, and its axes.

    A term's coordinates lie along the principal axes of its weights, where ρ is exact. The weights
    without a scale are measured from their regression on the rest, and so follow them.
    """
    covariance = _covariances(posterior, rotation, prior_variance)
    scaled = np.flatnonzero(scale_of >= 0)
    unscaled = np.flatnonzero(scale_of < 0)
    readers = np.tile(np.eye(len(scale_of)), (len(rotation), 1, 1))
    for position in np.unique(scale_of[scaled]):
        own = np.flatnonzero(scale_of == position)
        principal = np.linalg.eigh(covariance[:, own[:, None], own]).eigenvectors
        readers[:, own[:, None], own] = principal.mT
    among_scaled = covariance[:, scaled[:, None], scaled]
    regression = np.linalg.solve(among_scaled, covariance[:, scaled[:, None], unscaled])
    readers[:, unscaled[:, None], scaled] = -regression.mT

    mean = np.matvec(readers, rotation @ posterior.mean)
    block = _block(mean, readers @ covariance @ readers.mT, prior_variance, scale_of)
    return block, np.linalg.inv(readers)


def _levels(
    posterior: Grouped, rotation: np.ndarray, prior_variance: np.ndarray, scale_of: np.ndarray
) -> tuple[Block, np.ndarray]:
    """The block of the levels given the other weights, and the coupling with those."""
    turn = np.kron(rotation, np.eye(posterior.groups.shape[1]))
    places = np.tile(posterior.groups, len(rotation))
    covariance = turn @ posterior.conditional @ turn.T
    block = _block(
        posterior.offset @ turn.T, covariance, prior_variance[places], scale_of[places[0]]
    )
    coupling = turn @ posterior.coupling
    return block, coupling.reshape(-1, coupling.shape[-1])


def _block(
    mean: np.ndarray, covariance: np.ndarray, prior_variance: np.ndarray, scale_of: np.ndarray
) -> Block:
    variance_left = np.minimum(np.linalg.diagonal(covariance) / prior_variance, 1)
    return Block(mean, np.linalg.cholesky(covariance), variance_left, scale_of)
