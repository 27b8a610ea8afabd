"""The checks of a derivation: their speed and verdicts on the manual's gallery, and against SBC.

python benchmarks/derivations.py [times | verdicts | calibration]
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from common import duration, header, ratio, row
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from scipy import stats

import medppl

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import gallery

DATASETS = 200
ERRORS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
LEVEL = 0.001
# Seconds on the clock, or of CPU time where the machine is busy.
clock = time.process_time if os.environ.get("CPU_TIME") else time.perf_counter


def timed(work):
    start = clock()
    result = work()
    return clock() - start, result


def first_call(title, count):
    """In a new process, after the imports: `count` data sets, or states of a Gibbs sampler."""
    gallery.run("medppl.validate_update, medppl.validate_conditionals, medppl.models")
    text = gallery.source(title, datasets=count).replace("conditionals)", f"conditionals, {count})")
    seconds, names = timed(lambda: gallery.run(text))
    assert names["report"].passed
    print(seconds)


def times():
    header("Derivation", "A first call", f"{DATASETS} data sets or states")
    for title in gallery.SOURCES:
        commands = [[sys.executable, __file__, "first", title, str(n)] for n in (1, DATASETS)]
        row(title, *(duration(float(subprocess.check_output(each))) for each in commands))


def verdicts():
    header("Derivation", "Right", "Right, vague", "Slips caught", "Named", "Worst correction")
    for title, slips in gallery.SLIPS.items():
        texts = [gallery.source(title, vague=vague) for vague in (False, True)]
        texts = [text.replace("conditionals)", f"conditionals, {DATASETS})") for text in texts]
        right = [gallery.run(text)["report"].status for text in texts]
        reports = [gallery.run(gallery.source(title, slip=slip))["report"] for slip in slips]
        named = [{site: list(x) for site, x in each.corrected.items()} for each in reports]
        row(
            title,
            *right,
            sum(each.status == "failed" for each in reports),
            sum(found == slip.spoils for found, slip in zip(named, slips, strict=True)),
            f"{max(gallery.correction_error(title, each) for each in reports):.0e}",
        )


def simulated_and_sampled(model, name, example):
    """Each data set, the values that made it, and 100 thinned draws of NUTS. One compilation."""

    def one(key):
        simulating, sampling = jax.random.split(key)
        prior = handlers.trace(handlers.seed(model, simulating)).get_trace(example)
        observed = prior[name]["fn"].expand(example.shape).sample(jax.random.fold_in(key, 0))
        mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000, thinning=10, progress_bar=False)
        mcmc.run(sampling, observed)
        return observed, {n: site["value"] for n, site in prior.items()}, mcmc.get_samples()

    keys = jax.random.split(jax.random.key(0), DATASETS)
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(lambda keys: jax.lax.map(one, keys))(keys))


def one_plain_run(model, observed):
    """The seconds for NUTS as a loop over data sets usually calls it, compiling each time."""
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000, thinning=10, progress_bar=False)

    def run():
        mcmc.run(jax.random.key(0), observed)
        return jax.device_get(mcmc.get_samples())

    with jax.enable_x64(True):
        return timed(run)[0]


def calibration():
    """One parameter is out by a share. SBC ranks values under the claim, and tests uniformity."""
    cases = {
        "Gamma-Poisson": ("counts", np.zeros(4, int), "rate", "scale=1 / (b + exposure.sum())"),
        "Normal-inverse-gamma regression": ("y", np.zeros(20), "s2", "b + squares / 2"),
    }
    header(
        "Derivation",
        "Ours",
        "SBC with NUTS",
        "Ratio",
        "A plain MCMC.run, for each data set",
        "Least error caught: ours",
        "by ranks of the true value",
        "by ranks of NUTS's draws",
    )
    for title, (name, example, site, right) in cases.items():
        ours, names = timed(lambda title=title: gallery.run(gallery.source(title)))
        sample = lambda: simulated_and_sampled(names["model"], name, example)  # noqa: B023, E731
        theirs, (observed, truth, draws) = timed(sample)
        plain = np.median([one_plain_run(names["model"], each) for each in observed[:3]])
        caught = {"ours": [], "truth": [], "draws": []}
        for error in (0.0, *ERRORS):
            key, _, value = right.rpartition("=")
            wrong = f"{key and key + '='}{1 + error} * ({value})"
            names = gallery.run(gallery.source(title, slip=gallery.Slip(right, wrong, {})))
            claims = [marginal(names["update"]({name: each}), site) for each in observed]
            for kind, values in ("truth", truth[site]), ("draws", draws[site]):
                ranks = np.ravel([q.cdf(x) for q, x in zip(claims, values, strict=True)])
                if stats.kstest(ranks, "uniform").pvalue < LEVEL:
                    caught[kind].append(error)
            if not names["report"].passed:
                caught["ours"].append(error)
        least = [f"{min(each):.2%}" if each else "none" for each in caught.values()]
        row(title, duration(ours), duration(theirs), ratio(theirs, ours), duration(plain), *least)


def marginal(claim, site):
    """The claim's distribution for its first site, in SciPy."""
    if isinstance(claim, dict):
        return claim[site]
    fixed = handlers.substitute(claim, {"s2": 1.0, "w": np.zeros(3)})
    first = handlers.trace(fixed).get_trace()[site]["fn"]
    return stats.invgamma(first.concentration, scale=first.rate)


if __name__ == "__main__":
    part, *rest = sys.argv[1:] or ["times"]
    if part == "first":
        first_call(rest[0], int(rest[1]))
    else:
        medppl.validate_update  # noqa: B018  (it loads on first use)
        {"times": times, "verdicts": verdicts, "calibration": calibration}[part]()
