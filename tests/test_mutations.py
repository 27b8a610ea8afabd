"""Errors planted in the closed form's own source. `validate` must catch each one."""

import inspect
import textwrap

import pytest
from helpers import blobs, failures

import medppl
from medppl.algebra import gaussian
from medppl.med import batch, margins, posterior, solver, update

Batch, Posterior = batch.Batch, posterior.MEDPosterior
LAPLACE, GAUSSIAN = {"margin": "laplace"}, {"margin": "gaussian"}

# The function, its text before and after, the check that must fail, and the update's settings.
MUTANTS = [
    (Batch.roughness.func, "total.T) / 2", "total.T) * 1.5", "density", {}),
    (Batch.roughness.func, "total.T) / 2", "total.T) / 2.05", "density", {}),
    (Batch.graph, "if self.centred and", "if not self.centred and", "density", {}),
    (Batch.X_labelled.func, "frozen(self.X[self.labelled])", "self.X[:n]", "density", {}),
    (Batch.smooth, "2 * beta * self.roughness", "beta * self.roughness", "density", {}),
    (Batch.smooth, "shifted(-2 * beta", "shifted(-0 * beta", "stationarity", {}),
    (Batch.smooth, "np.sqrt(2 * beta) *", "4 * beta *", "density", {"n": 6, "p": 14}),
    (batch._factor, "cholesky(dense).T", "cholesky(dense)", "density", {"n": 6, "p": 14}),
    (gaussian.Gaussian.shifted, "self.root @ (", "self.root.T @ (", "density", {}),
    (update.update_each, "theta.mean + design", "theta.mean + 1.01 * design", "density", {}),
    (update.update_each, "(design, theta.mean,", "(design, before.mean,", "slackness", {}),
    (update.update_each, "alpha=frozen(alpha)", "alpha=0.99 * alpha", "density", {}),
    (update.update_each, "theta.mean, b0,", "theta.mean, 0.0,", "label balance", {}),
    (
        update.update_each,
        "MEDPosterior(before.gaussian, b0",
        "MEDPosterior(Gaussian(theta.mean, root), b0",
        "link",
        {},
    ),
    (
        Batch.expected_roughness,
        "np.vdot(root,",
        "0 * np.vdot(root,",
        "smoothness",
        {"beta": "solve"},
    ),
    (Posterior.lambda_mean.fget, "self.nu - self.beta", "self.nu + self.beta", "density", {}),
    (Posterior.decision_function, "+ self.intercept", "- self.intercept", "margin", {}),
    (solver.solve_margins, "intercept_sd**-2.0", "intercept_sd**-1.0", "label balance", {}),
    (margins.ExponentialMargin.mean, "1 - 1 / (", "1.01 - 1 / (", "slackness", {}),
    (margins.ExponentialMargin.posterior, "self.C - alpha", "self.C + alpha", "density", {}),
    (margins.LaplaceMargin.posterior, "above / below", "below / above", "density", LAPLACE),
    (
        margins.LaplaceMargin.multiplier,
        "fall = 2 * alpha",
        "fall = 2.1 * alpha",
        "slackness",
        LAPLACE,
    ),
    (margins.GaussianMargin.posterior, "1 / self.C)", "1.01 / self.C)", "density", GAUSSIAN),
    (margins.GaussianMargin.multiplier, "(self.C**-2.0", "(1.1 * self.C**-2.0", "margin", GAUSSIAN),
]


def checked_stream(rng, n=30, p=4, **settings):
    stream = [medppl.prior(p, intercept=0.3, intercept_sd=0.5)]
    for _ in range(2):
        X, y = blobs(rng, n, p)
        y[2] = float("nan")
        stream.append(medppl.update(stream[-1], X + 0.5, y, **{"beta": 0.5, "nu": 5.0} | settings))
    return medppl.validate(stream, mcmc=False)


@pytest.mark.parametrize(
    ("function", "right", "wrong", "check", "settings"),
    MUTANTS,
    ids=[f"{each[0].__qualname__}: {each[2]}" for each in MUTANTS],
)
def test_a_planted_error_is_caught(rng, monkeypatch, function, right, wrong, check, settings):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    made = {}
    source = source[source.index("def ") :].replace(right, wrong)
    exec(f"from __future__ import annotations\n{source}", function.__globals__, made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)
    report = checked_stream(rng, **settings)
    assert report.status == "failed"
    assert any(check in name for name in failures(report)), report


@pytest.mark.parametrize("settings", {str(each[-1]): each[-1] for each in MUTANTS}.values())
def test_the_same_streams_meet_every_exact_check_without_one(rng, settings):
    table = checked_stream(rng, **settings).table
    assert table.loc[table["kind"] == "exact", "passed"].all()
