"""Σ_ij c_i c_j exp(−|x_i − x_j|²/4h²), the quadratic form behind the Parzen distance."""

from math import comb, factorial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

STEP = 1 / 8  # of the grid, in bandwidths
REACH = 10.0  # beyond this many bandwidths the kernel is under 2e-11
PAIRS_PER_BLOCK = 2**21


def pairwise_energy(points: Array, weights: Array, h: Array) -> Array:
    """The sum for points of shape (n, d), exactly, in O(n²) time and blocks of bounded memory."""

    @jax.checkpoint
    def field(point: Array) -> Array:
        return jnp.exp(-jnp.sum(((points - point) / h) ** 2, axis=1) / 4) @ weights

    block = max(1, min(len(points), PAIRS_PER_BLOCK // points.size))
    return weights @ jax.lax.map(field, points, batch_size=block)


@jax.custom_jvp
def grid_energy(points: Array, weights: Array, h: Array) -> Array:
    """The sum for points on a line, in O(n) time for each window of the line that holds any."""
    return weights @ _field(points, weights, h)[0]


@grid_energy.defjvp
def _grid_energy_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    points, weights, h = primals
    d_points, d_weights, d_h = tangents
    field, slope, packed = _field(points, weights, h)
    force = 2 * weights * slope / h
    return weights @ field, force @ d_points + 2 * field @ d_weights - (force @ packed) * d_h


def _field(points: Array, weights: Array, h: Array) -> tuple[Array, Array, Array]:
    """With z = x/h: ψ(z_i) = Σ_j c_j exp(−(z_i − z_j)²/4), ψ′(z_i), and z with its gaps closed.

    Closing the gaps that the kernel cannot cross changes no sum, and keeps a far outlier's distance
    from multiplying the rounding error in the derivative for h.

    The weights are spread on a grid with B-splines, convolved by FFT with the splines' transform
    divided out, and read back with the same splines. A window takes in every point within REACH of
    its core, and answers only for the core, so nothing wraps around. Ordinary scores fit one
    window; each far group of points costs one more.
    """
    # Cubic splines are about as exact as single precision; double deserves quintic ones.
    order, width = (6, 8) if points.dtype == np.float64 else (4, 4)
    spline = _spline_pieces(order, width).astype(points.dtype)
    nodes = list(enumerate(range(1 - order // 2, 1 + order // 2)))
    cells = int(np.clip(2 ** np.ceil(np.log2(len(points) / 16)), 512, 4096))
    margin = int(REACH / STEP) + 4
    frequency = np.fft.rfftfreq(cells)
    transfer = np.exp(-((2 * np.pi * frequency / STEP) ** 2)) * np.sqrt(4 * np.pi) / STEP
    transfer = (transfer / np.sinc(frequency) ** (2 * order)).astype(points.dtype)

    def window(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        pending, field, slope, packed, last_start, packed_start = carry
        start = jax.lax.stop_gradient(jnp.min(jnp.where(pending, points, jnp.inf)))
        packed_start += jnp.minimum((start - last_start) / h, cells * STEP)
        z = (points - jax.lax.optimization_barrier(start)) / h
        position = z / STEP + margin
        inside = (position > 3) & (position < cells - 4)
        core = pending & ~(position > cells - margin)  # true of NaN, so the loop always ends
        position = jnp.clip(position, 3, cells - 4)
        cell = position.astype(jnp.int32)
        t = position - cell

        powers = jnp.where(inside, weights, 0)[:, None]
        for bit in (1, 2, 4):  # c·t^k by the binary digits of k, which XLA fuses and a stack not
            powers *= jnp.where(np.arange(width) & bit, t[:, None] ** bit, 1)
        spread = jnp.zeros((cells, width), t.dtype).at[cell].add(powers, mode="clip") @ spline.T
        grid = sum(jnp.roll(spread[:, k], node) for k, node in nodes)
        smooth = jnp.fft.irfft(jnp.fft.rfft(grid) * transfer, cells)
        pieces = jnp.stack([jnp.roll(smooth, -node) for _, node in nodes], axis=1) @ spline
        coefficients = pieces.take(cell, axis=0, mode="clip")
        value = rise = jnp.zeros_like(t)
        for k in reversed(range(order)):  # Horner's rule
            rise = rise * t + value
            value = value * t + coefficients[:, k]
        field = jnp.where(core, value, field)
        slope = jnp.where(core, rise / STEP, slope)
        packed = jnp.where(core, packed_start + z, packed)
        return pending & ~core, field, slope, packed, start, packed_start

    zeros = jnp.zeros_like(points)
    before_all = jnp.array([-jnp.inf, -cells * STEP], points.dtype)
    first = jnp.ones(len(points), dtype=bool), zeros, zeros, zeros, *before_all
    _, field, slope, packed, *_ = jax.lax.while_loop(lambda carry: carry[0].any(), window, first)
    return field, slope, packed


def _spline_pieces(order: int, width: int) -> np.ndarray:
    """Row k: the coefficients of 1, t, t², … in the weight of the k-th node around offset t."""
    pieces = np.zeros((order, width))
    degree = order - 1
    for k in range(order):
        for j in range(order - k):
            power = np.polynomial.polynomial.polypow([degree - k - j, 1], degree)
            pieces[k, :order] += (-1) ** j * comb(order, j) * power / factorial(degree)
    return pieces
