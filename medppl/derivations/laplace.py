"""Was a Laplace approximation derived rightly?

Its mean must be a mode of log p, and its precision minus the Hessian there (Bishop, Pattern
Recognition and Machine Learning, section 4.4). Separate entries of a claim are read as marginals of
that Gaussian.
"""

import math

import numpy as np

from medppl.derivations import corrections
from medppl.derivations.density import Verdict, as_rows
from medppl.derivations.domains import cholesky
from medppl.derivations.families import MultivariateNormal, Normal
from medppl.derivations.joint import Joint
from medppl.derivations.members import Member
from medppl.inference.containers import Sites
from medppl.inference.exact import TOLERANCE
from medppl.inference.report import Check

# In sds. The mode comes from an optimiser: one that stops when log p gains less than δ is √(2δ) sds
# away, and SciPy's default δ is about 1e-6 for a thousand rows.
MODE_TOLERANCE = 5e-3
NEWTON_STEPS = 100


def laplace_test(joint: Joint, members: dict[str, Member]) -> Verdict:
    """The Newton step from the claimed mean, in sds, and the worst error in a variance there."""
    for name, member in members.items():
        if not isinstance(member.family, MultivariateNormal | Normal):
            raise ValueError(
                f"A Laplace approximation is normal, but the claim for {name!r} is "
                f"{member.family.name}."
            )
    means = _means(members)
    step = np.inf
    errors = dict.fromkeys(members, np.inf)
    if np.isfinite(joint.log_density(as_rows(means))[0]):
        gradient, hessian = joint.derivatives(means)
        root = cholesky(-hessian)
        if np.isfinite(root).all():
            step = float(np.linalg.norm(np.linalg.solve(root, gradient)))
            blocks = _blocks(joint, members, np.linalg.inv(-hessian))
            errors = {name: _variance_error(q, blocks[name]) for name, q in members.items()}
    where = ", ".join(name for name, error in errors.items() if error > TOLERANCE)
    curvature = Check.exact("curvature", max(errors.values()), TOLERANCE)._replace(where=where)
    return Verdict([Check.exact("mode", step, MODE_TOLERANCE, "sd"), curvature])


def diagnosed(joint: Joint, members: dict[str, Member], verdict: Verdict) -> Verdict:
    """The failed verdict with the mode that Newton's method reaches, and the covariance there."""
    is_at_mode = verdict.rows[0].passed
    mode = _means(members) if is_at_mode else _mode(joint, _means(members))
    if mode is None:
        return Verdict(verdict.rows, ["Newton's method finds no mode from the claimed mean."])
    blocks = _blocks(joint, members, np.linalg.inv(-joint.derivatives(mode)[1]))
    hints = []
    corrected = {}
    for name, member in members.items():
        location, scale = member.family.domains
        block = blocks[name]
        sds = np.sqrt(np.linalg.diagonal(block)).reshape(member.shape)
        true = {location: mode[name], scale: sds}
        if isinstance(member.family, MultivariateNormal):
            true = dict(member.family.with_moments(mode[name], block))
        if np.all(np.abs(mode[name] - member.parameters[location]) <= TOLERANCE * sds):
            del true[location]
        if _variance_error(member, block) <= TOLERANCE:
            del true[scale]
        if true:
            own = {n: corrections.shaped_like(x, member.parameters[n]) for n, x in true.items()}
            corrected[name], lines = corrections.described(name, member, member.changed(own))
            hints += lines
    return Verdict(verdict.rows, hints, corrected)


def _means(members: dict[str, Member]) -> Sites:
    """Each family's first fitted parameter is its mean."""
    return {
        name: np.broadcast_to(q.parameters[next(iter(q.family.domains))], q.shape)
        for name, q in members.items()
    }


def _blocks(joint: Joint, members: dict[str, Member], covariance: np.ndarray) -> Sites:
    """The covariance within each entry of each site's batch, with axes (*batch, d, d)."""
    blocks = {}
    for name, own in _unflattened(joint, np.arange(len(covariance))).items():
        index = own.reshape(*members[name].batch_shape, -1)
        blocks[name] = covariance[index[..., :, None], index[..., None, :]]
    return blocks


def _variance_error(member: Member, covariance: np.ndarray) -> float:
    """The largest relative error in a variance, along any direction."""
    if member.invalid:
        return np.inf
    if isinstance(member.family, MultivariateNormal):
        _, lower = member.family.moments(member.parameters)
    else:
        lower = member.parameters["scale"][..., None, None]
    inverse = np.linalg.inv(lower)
    return float(np.abs(np.linalg.eigvalsh(inverse @ covariance @ inverse.mT) - 1).max())


def _mode(joint: Joint, start: Sites) -> Sites | None:
    """By Newton's method, with each step halved until log p rises."""
    flat = np.concatenate([np.ravel(start[name]) for name in joint.latents])
    lengths = np.append(0.5 ** np.arange(40), 0)
    for _ in range(NEWTON_STEPS):
        gradient, hessian = joint.derivatives(_unflattened(joint, flat))
        if not np.isfinite(hessian).all():
            return None
        curvatures, axes = np.linalg.eigh(-hessian)
        step = axes @ (gradient @ axes / np.abs(curvatures))
        if gradient @ step < 1e-10:
            return _unflattened(joint, flat + step) if curvatures[0] > 0 else None
        tried = flat + lengths[:, None] * step
        flat = tried[np.argmax(joint.log_density(_unflattened(joint, tried)))]
    return None


def _unflattened(joint: Joint, flat: np.ndarray) -> Sites:
    """The last axis of `flat` cut into the latent sites."""
    ends = np.cumsum([math.prod(site.shape) for site in joint.latents.values()])
    parts = np.split(flat, ends[:-1], axis=-1)
    return {
        name: part.reshape(flat.shape[:-1] + site.shape)
        for (name, site), part in zip(joint.latents.items(), parts, strict=True)
    }
