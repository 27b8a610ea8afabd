"""Σ_ij c_i c_j exp(−|z_i − z_j|²/4), the quadratic form behind the Parzen distance."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

STEP = 1 / 8  # of the grid, in bandwidths
REACH = 10.0  # beyond this many bandwidths the kernel is under 2e-11
PAIRS_PER_BLOCK = 2**21
# Row k holds the coefficients of 1, t, …, t⁵ in the weight of node k − 2, at offset t from node 0.
SPLINE = (
    np.array(
        [
            [1, -5, 10, -10, 5, -1],
            [26, -50, 20, 20, -20, 5],
            [66, 0, -60, 0, 30, -10],
            [26, 50, 20, -20, -20, 10],
            [1, 5, 10, 10, 5, -5],
            [0, 0, 0, 0, 0, 1],
        ]
    )
    / 120
)


def pairwise_energy(points: Array, weights: Array) -> Array:
    """The sum for points of shape (n, d), exactly, in O(n²) time and blocks of bounded memory."""

    @jax.checkpoint
    def field(point: Array) -> Array:
        return jnp.exp(-jnp.sum((points - point) ** 2, axis=1) / 4) @ weights

    block = max(1, min(len(points), PAIRS_PER_BLOCK // points.size))
    return weights @ jax.lax.map(field, points, batch_size=block)


@jax.custom_jvp
def grid_energy(points: Array, weights: Array) -> Array:
    """The sum for points on a line, in O(n) time for each window of the line that holds any."""
    return weights @ _field(points, weights)[0]


@grid_energy.defjvp
def _grid_energy_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    (points, weights), (d_points, d_weights) = primals, tangents
    field, slope = _field(points, weights)
    return weights @ field, 2 * ((weights * slope) @ d_points + field @ d_weights)


def _field(points: Array, weights: Array) -> tuple[Array, Array]:
    """ψ(z_i) = Σ_j c_j exp(−(z_i − z_j)²/4), and ψ′(z_i).

    The weights are spread on a grid with quintic B-splines, convolved by FFT with the splines'
    transform divided out, and read back with the same splines. A window takes in every point
    within REACH of its core, and answers only for the core, so nothing wraps around. Ordinary
    scores fit one window; each far group of points costs one more.
    """
    cells = int(np.clip(2 ** np.ceil(np.log2(len(points) / 2)), 512, 4096))
    margin = int(REACH / STEP) + 4
    frequency = np.fft.rfftfreq(cells)
    transfer = np.exp(-((2 * np.pi * frequency / STEP) ** 2)) * np.sqrt(4 * np.pi) / STEP
    transfer = (transfer / np.sinc(frequency) ** 12).astype(points.dtype)
    spline = SPLINE.astype(points.dtype)

    def window(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        pending, field, slope = carry
        start = jax.lax.stop_gradient(jnp.min(jnp.where(pending, points, jnp.inf)))
        position = (points - start) / STEP + margin
        inside = (position > 3) & (position < cells - 4)
        core = pending & ~(position > cells - margin)  # true of NaN, so the loop always ends
        position = jnp.clip(position, 3, cells - 4)
        cell = position.astype(jnp.int32)
        t = position - cell

        mass = jnp.where(inside, weights, 0)
        powers = jnp.stack([mass * t**k for k in range(6)], axis=1)
        nodes = jnp.zeros((cells, 6), points.dtype).at[cell].add(powers, mode="clip") @ spline.T
        grid = jnp.sum(jnp.stack([jnp.roll(nodes[:, k], k - 2) for k in range(6)]), axis=0)
        grid = jnp.fft.irfft(jnp.fft.rfft(grid) * transfer, cells)
        pieces = jnp.stack([jnp.roll(grid, 2 - k) for k in range(6)], axis=1) @ spline
        value = derivative = jnp.zeros_like(t)
        for k in reversed(range(6)):  # Horner's rule
            derivative = derivative * t + value
            value = value * t + pieces[:, k].take(cell, mode="clip")
        return (
            pending & ~core,
            jnp.where(core, value, field),
            jnp.where(core, derivative / STEP, slope),
        )

    first = jnp.ones(len(points), dtype=bool), jnp.zeros_like(points), jnp.zeros_like(points)
    return jax.lax.while_loop(lambda carry: carry[0].any(), window, first)[1:]
