"""The closed form, the sampler and the Parzen distance against their peers."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import duration, header, overlapping, peak_bytes, ratio, row, timed, typical
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from sklearn.svm import SVC, LinearSVC

import medppl
from medppl import sample  # loaded before the clock starts, as NumPyro is


def clarabel(X, y, gram):
    """The dual, with its quadratic term as a Gram matrix (as printed) or factored."""
    alpha = cp.Variable(len(y))
    Z = X * y[:, None]
    quadratic = cp.quad_form(alpha, cp.psd_wrap(Z @ Z.T)) if gram else cp.sum_squares(Z.T @ alpha)
    objective = cp.sum(alpha + cp.log(1 - alpha / 10)) - quadratic / 2
    cp.Problem(cp.Maximize(objective), [alpha >= 0, y @ alpha == 0]).solve(solver="CLARABEL")
    return Z.T @ alpha.value


def updates(n, p, peers):
    X, y = overlapping(n, p)
    start = medppl.prior(p)
    ours, posterior = typical(lambda: medppl.update(start, X, y))
    for name, peer in peers.items():
        theirs, result = typical(lambda peer=peer: peer(X, y))
        if isinstance(result, np.ndarray):
            np.testing.assert_allclose(result, posterior.mean, atol=2e-3)
        row(f"`update`, {n:,} × {p}", name, duration(ours), duration(theirs), ratio(theirs, ours))
    return peak_bytes(lambda: medppl.update(start, X, y)) / X.nbytes


def by_hand(X, y, alpha, M):
    theta = numpyro.sample("theta", dist.Normal().expand([X.shape[1]]))
    b = numpyro.sample("b", dist.Normal())
    gamma = 1 - numpyro.sample("slack", dist.Exponential(10.0).expand([len(y)]))
    lam = numpyro.sample("lambda", dist.Exponential(1000.0))
    numpyro.factor("margin", alpha @ (y * (X @ theta + b) - gamma))
    numpyro.factor("smoothness", -0.5 * (theta @ M @ theta - lam))


def sampling(case, n):
    X, y = overlapping(n, 30, seed=len(case))
    posterior = medppl.update(medppl.prior(30), X, y, beta=0.5)

    def stock():
        mcmc = MCMC(
            NUTS(by_hand),
            num_warmup=1000,
            num_samples=1000,
            num_chains=4,
            chain_method="sequential",
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), X, y, posterior.alpha, posterior.batch.roughness)
        return jax.device_get(mcmc.get_samples(group_by_chain=True))

    rates = []
    for run in (lambda: sample(posterior)["posterior"], stock):
        seconds, draws = timed(run)
        least = min(effective_sample_size(np.asarray(draws[name])).min() for name in draws)
        rates.append(least / seconds)
    row(
        f"least ESS a second, {case}",
        "NumPyro by hand",
        *(f"{r:,.0f}" for r in rates),
        ratio(*rates),
    )


def parzen(precision):
    def pairwise(s, r, h):
        def mean(a, b):
            return jnp.mean(jax.scipy.stats.norm.pdf(a[:, None], b, 2**0.5 * h))

        return mean(r, r) - 2 * mean(r, s) + mean(s, s)

    s, r = (jnp.asarray(overlapping(n, 1, seed=n)[0][:, 0], precision) for n in (4086, 12198))
    times = []
    for distance in (medppl.parzen_distance, pairwise):
        compiled = jax.jit(jax.value_and_grad(distance))
        compiled(s, r, 0.2)
        times.append(typical(lambda f=compiled: jax.block_until_ready(f(s, r, 0.2)), 3)[0])
    work = f"J and its gradient, 12,198 against 4,086, {precision}"
    row(work, "jitted pairwise sum", *map(duration, times), ratio(*times[::-1]))


if __name__ == "__main__":
    header("Work", "Peer", "medppl", "Peer's", "Ratio")
    cvxpy = {
        "Clarabel, Gram form": lambda X, y: clarabel(X, y, gram=True),
        "Clarabel, factored form": lambda X, y: clarabel(X, y, gram=False),
    }
    updates(100, 200, cvxpy)
    updates(2000, 50, cvxpy | {'`SVC(kernel="linear", C=10)`': SVC(kernel="linear", C=10).fit})
    memory = updates(200_000, 100, {"`LinearSVC`": LinearSVC().fit})
    for case, n in [("first call", 60), ("later call", 60), ("a batch of 67", 67)]:
        sampling(case, n)
    parzen("float32")
    with jax.enable_x64(True):
        parzen("float64")
    print(f"\nThe largest update's peak memory is {memory:.1f} times its data.")
