"""The member of a claim's family whose log density is a target's, up to a constant.

It minimises the variance of the gap between the two over the family's own parameters. The gap is
then 0 if the family is right.
"""

import math
from collections.abc import Callable

import numpy as np

from medppl.derivations.density import LogDensity
from medppl.derivations.domains import cholesky
from medppl.derivations.families import Finite, MultivariateNormal, Normal
from medppl.derivations.members import Member

MOST_ENTRIES = 2000
MOST_DIMENSIONS = 400  # of a Gaussian, which takes d²/2 evaluations
MOST_PARAMETERS = 250  # of one entry, for least squares
ITERATIONS = 60
LONGEST_STEP = 1.5  # in a parameter's log
BLOCK = 2**22  # numbers in the rows that are built at once

# From values (point, *batch, *event) to each entry's own target, with axes (point, *batch).
type Entrywise = Callable[[np.ndarray], np.ndarray]


def can_fit(member: Member) -> bool:
    """Whether the member has parameters to fit, and few enough of them."""
    if not member.parameters or math.prod(member.batch_shape) > MOST_ENTRIES:
        return False
    if isinstance(member.family, MultivariateNormal):
        return math.prod(member.shape) <= MOST_DIMENSIONS
    return len(member.real_columns()) <= MOST_PARAMETERS


def entrywise(target: LogDensity, base: np.ndarray, member: Member) -> Entrywise:
    """The target as each entry of the batch moves alone, with the others held at `base`."""
    entries = math.prod(member.batch_shape)
    held = np.reshape(base, (entries, -1))

    def each(x: np.ndarray) -> np.ndarray:
        flat = x.reshape(len(x), entries, -1)
        result = np.empty(len(x) * entries)
        length = max(1, BLOCK // held.size)
        for start in range(0, len(result), length):
            index = np.arange(start, min(start + length, len(result)))
            point, entry = np.divmod(index, entries)
            rows = np.tile(held.astype(x.dtype), (len(index), 1, 1))
            rows[np.arange(len(index)), entry] = flat[point, entry]
            result[index] = target(rows.reshape(-1, *member.shape))
        return result.reshape(len(x), *member.batch_shape)

    return each


def fitted(member: Member, target: Entrywise, rng: np.random.Generator) -> Member | None:
    """The best member, fitted where `member` has its mass, or None if there is none."""
    member = member.usable
    family = member.family
    if isinstance(family, Finite):
        values = np.arange(family.bounds(member.parameters)[1] + 1)
        log_weights = target(np.add.outer(values, np.zeros(member.shape, dtype=int)))
        found = member.changed(
            family.proportional_to(np.moveaxis(log_weights, 0, -1), member.parameters)
        )
    elif isinstance(family, MultivariateNormal):
        found = _quadratic(member, family, target)
    elif isinstance(family, Normal):
        found = _parabola(member, target)
    elif family.domains:
        x = member.varied_points(rng, 2 * len(member.real_columns()) + 12)
        found = _least_squares(member, x, target(x))
    else:
        found = member
    return None if found.invalid else found


def _parabola(member: Member, target: Entrywise) -> Member:
    """A normal's target is a parabola, which three points fix."""
    mean = np.broadcast_to(member.parameters["loc"], member.shape)
    sd = member.parameters["scale"]
    below, centre, above = target(np.stack([mean - sd, mean, mean + sd]))
    precision = (centre - below) + (centre - above)
    shift = (above - below) / 2 / precision
    return member.changed({"loc": mean + sd * shift, "scale": sd / np.sqrt(precision)})


def _quadratic(member: Member, family: MultivariateNormal, target: Entrywise) -> Member:
    """A Gaussian's target is quadratic, so differences along its whitened axes are exact."""
    mean, lower = family.moments(member.parameters)
    mean = np.broadcast_to(mean, member.shape)
    lower = np.broadcast_to(lower, member.shape + member.event_shape)
    axes = np.moveaxis(lower, -1, 0)
    size = len(axes)
    centre = target(mean[None])[0]
    forward = target(mean + axes) - centre
    backward = target(mean - axes) - centre
    hessian = np.empty((size, size, *member.batch_shape))
    for i in range(size):
        hessian[i, i] = forward[i] + backward[i]
        if i:
            both = target(mean + axes[i] + axes[:i]) - centre
            hessian[i, :i] = both - forward[i] - forward[:i]
            hessian[:i, i] = hessian[i, :i]
    gradient = np.moveaxis(forward - backward, 0, -1) / 2
    precision_root = cholesky(-np.moveaxis(hessian, (0, 1), (-2, -1)))
    if not np.isfinite(precision_root).all():
        return member.changed(dict.fromkeys(family.domains, precision_root))
    inverse = np.linalg.inv(precision_root)
    root = lower @ inverse.mT
    mean = mean + np.matvec(root @ inverse, gradient)
    return member.changed(family.with_moments(mean, root @ root.mT))


def jacobian(
    function: Callable[[np.ndarray], np.ndarray], free: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Central differences of a function from (entry, parameter) to (point, entry).

    Entries are independent, so all of them move at once. The axes are (entry, point, parameter).
    """
    columns = []
    for unit in np.eye(free.shape[1]):
        change = function(free + unit * steps) - function(free - unit * steps)
        columns.append(change / (2 * steps @ unit))
    return np.transpose(columns, (2, 1, 0))


def _least_squares(member: Member, x: np.ndarray, targets: np.ndarray) -> Member:
    """Gauss–Newton on each entry's centred gaps, for all entries side by side."""
    is_used = np.isfinite(targets).reshape(len(x), -1)
    used = np.maximum(is_used.sum(axis=0), 1)

    def residuals(free: np.ndarray) -> np.ndarray:
        log_q = member.family.log_density(x, member.constrained(free).parameters)
        gaps = np.where(is_used, (targets - log_q).reshape(len(x), -1), 0)
        return is_used * (gaps - gaps.sum(axis=0) / used)

    def loss(free: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.mean(residuals(free) ** 2, axis=0), nan=np.inf, posinf=np.inf)

    is_real = member.real_columns()
    best = member.unconstrained()
    least = loss(best)
    # In an exponential family, full steps are Newton's method on the natural parameters. They
    # cross curved valleys along which a descent would crawl. Other families need the descent.
    for must_descend in (False, True):
        free = best.copy()
        current = least.copy()
        steps = 1e-6 * np.maximum(1, np.abs(free))
        for _ in range(ITERATIONS):
            slopes = np.nan_to_num(jacobian(residuals, free, steps), nan=0, posinf=0, neginf=0)
            norms = np.sqrt(np.mean(slopes**2, axis=1))
            norms[norms == 0] = 1
            steps = np.where(is_real, np.maximum(1e-4 / norms, 1e-12 * np.abs(free)), 1e-5)
            inverse = np.linalg.pinv(slopes / norms[:, None], rtol=1e-8)
            move = -np.matvec(inverse, np.nan_to_num(residuals(free).T)) / norms
            excess = np.maximum(1, np.abs(move) * ~is_real / LONGEST_STEP)
            move /= excess.max(axis=1, keepdims=True) if must_descend else excess
            ceiling = current if must_descend else np.inf
            for _ in range(12):
                reached = loss(free + move)
                is_refused = ~(reached <= ceiling) | np.isinf(reached)
                if not np.any(is_refused & (current > 1e-20)):
                    break
                move[is_refused] /= 3
            move[is_refused] = 0
            free += move
            current = np.where(is_refused, current, reached)
            best[current < least] = free[current < least]
            least = np.minimum(least, current)
            if np.max(np.abs(move) * norms) < 1e-8 or least.max() < 1e-22:
                break
        if least.max() < 1e-16:
            break
    return member.constrained(best)


def with_true_bounds(
    member: Member, target: Entrywise, inside: np.ndarray, rng: np.random.Generator
) -> Member:
    """The member with its support moved to the target's, which holds the value `inside`."""
    member = member.usable
    bounds = member.family.bounds(member.parameters)
    if bounds is None or not member.family.bounded_by(*bounds, member.parameters):
        return member
    width = np.ptp(member.varied_points(rng, 16), axis=0) + np.abs(inside) + 1e-300
    found = []
    for side, claimed in zip((-1, 1), bounds, strict=True):
        true = _edge(target, inside, side * width, member.family.is_discrete)
        is_right = np.isclose(true, claimed, rtol=0, atol=1e-9 * width)
        found.append(np.where(is_right, claimed, true))
    lower, upper = found
    if np.all(lower == bounds[0]) and np.all(upper == bounds[1]):
        return member
    moved = member.changed(member.family.bounded_by(lower, upper, member.parameters))
    return moved if moved.has_support else member


def _edge(target: Entrywise, inside: np.ndarray, step: np.ndarray, is_discrete: bool) -> np.ndarray:
    """Where each entry's target first drops to −∞ in the direction of `step`, by bisection."""

    def is_inside(x: np.ndarray) -> np.ndarray:
        return np.isfinite(target((np.rint(x).astype(int) if is_discrete else x)[None])[0])

    near = np.array(inside, dtype=float)
    far = near + 1000 * step
    is_unbounded = is_inside(far)
    if is_unbounded.all():
        return np.sign(step) * np.inf
    for _ in range(56):
        middle = (near + far) / 2
        is_in = is_inside(middle)
        near = np.where(is_in, middle, near)
        far = np.where(is_in, far, middle)
    # Rounding to eleven places of the step gives a bound such as 0 exactly.
    places = 10 ** (11 - np.ceil(np.log10(np.abs(step))))
    edge = np.rint(near) if is_discrete else np.rint(near * places) / places
    return np.where(is_unbounded, np.sign(step) * np.inf, edge + 0.0)
