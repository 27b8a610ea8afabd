"""Errors planted in EP's own source. A comparison with quadrature must catch each one."""

import inspect
import textwrap

import numpy as np
import pytest
from scipy import sparse
from scipy.special import logsumexp, softmax

from medppl.algebra import regression
from medppl.checks import ConvergenceError
from medppl.ep import grouped, sweeps
from medppl.ep.fit import EPFit, Labels
from medppl.ep.posteriors import fit_ep, independent_prior
from medppl.likelihoods.base import MarginLikelihood
from medppl.likelihoods.hinge import Hinge
from medppl.likelihoods.logistic import Logistic

# The function, its text before and after, the quantity that must be wrong, and the problem.
MUTANTS = [
    (EPFit.cavity.func, "self.scores.mean - shift", "self.scores.mean", "held out", "dense"),
    (EPFit.cavity.func, "covariance / self._variance_ratio", "covariance", "evidence", "dense"),
    (EPFit._copy.func, "np.minimum(", "np.maximum(", "held out", "dense"),
    (EPFit.log_evidence.func, "self.log_det / 2", "self.log_det / 2.1", "evidence", "dense"),
    (EPFit.log_evidence.func, "(self._copy - 0.5)", "self._copy", "evidence", "dense"),
    (EPFit.log_evidence.func, "+ log_tilt", "- log_tilt", "evidence", "dense"),
    (sweeps._all_copies, "natural_mean - at_prior", "natural_mean", "mean", "dense"),
    (sweeps._all_copies, "+ labels.tilt", "- labels.tilt", "mean", "dense"),
    (sweeps._next_move, "return max(", "return 0 * max(", "mean", "dense"),
    (MarginLikelihood.match, "curvature / variance_left", "curvature", "mean", "dense"),
    (MarginLikelihood.match, "gradient / variance_left", "gradient", "mean", "dense"),
    (Logistic.averaged, "self.C**2 * curvature", "self.C * curvature", "sd", "dense"),
    (Logistic.averaged, "self.C**2 * v", "0 * v", "mean", "dense"),
    (Hinge.averaged, "(m - 1)", "(m - 0.8)", "mean", "hinge"),
    (Hinge.averaged, "-a - self.C * sd", "-a", "mean", "hinge"),
    (regression.narrowed, "extra, 1.0", "extra, 1.5", "sd", "dense"),
    (grouped.Grouped.solver, "prior_cross - B", "prior_cross + B", "mean", "pooled"),
    (grouped.Grouped.solver, "- prior_log_det", "+ prior_log_det", "evidence", "pooled"),
    (grouped._score_covariance, "half + half.swapaxes(1, 2)", "half", "held out", "pooled"),
]


def wrong_quantities(problem):
    """Those of a slope and an intercept, given a dozen weighted labels, that miss the truth."""
    rng = np.random.default_rng(3)
    X = np.column_stack([rng.normal(0.5, 1, 12), np.ones(12)])
    codes = 1 * (X[:, 0] + rng.logistic(size=12) > 0)
    likelihood = Hinge(1.5) if problem == "hinge" else Logistic(1.5)
    labels = Labels(likelihood, codes, rng.choice([1.0, 2.0], 12), rng.normal(size=(12, 1)) / 5)
    prior_mean = np.array([-0.5, 0.5])
    prior_sd = np.array([0.7, 1.2])

    axis = np.linspace(-5, 5, 201)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    scores = grid @ X.T
    terms = likelihood.log_prob(scores[:, :, None], codes)
    log_density = terms @ labels.weights + scores @ labels.tilt[:, 0]
    log_density -= np.sum(((grid - prior_mean) / prior_sd) ** 2, axis=1) / 2
    mass = softmax(log_density)
    mean = mass @ grid
    sd = np.sqrt(mass @ (grid - mean) ** 2)
    evidence = logsumexp(log_density) + np.log(0.05**2 / (2 * np.pi * prior_sd.prod()))
    held_out = -logsumexp(np.log(mass)[:, None] - terms, axis=0)

    groups = np.array([[0]]) if problem == "pooled" else None
    prior = independent_prior(prior_mean, prior_sd, labels, groups)
    rows = sparse.csr_array(X) if problem == "pooled" else X
    try:
        posterior, fit = fit_ep(prior, rows, labels, tolerance=1e-3)
    except ConvergenceError:
        return {"convergence"}
    errors = {
        "mean": np.abs((posterior.mean - mean) / sd).max(),
        "sd": np.abs(np.log(np.sqrt(posterior.variance) / sd)).max() / 2,
        "evidence": abs(fit.log_evidence - evidence),
        "held out": np.abs(fit.log_held_out - held_out).max(),
    }
    return {name for name, error in errors.items() if error > 0.045}  # EP's own are less


@pytest.mark.parametrize("problem", ["dense", "hinge", "pooled"])
def test_ep_is_right_without_one(problem):
    assert wrong_quantities(problem) == set()


@pytest.mark.parametrize(
    ("function", "right", "wrong", "quantity", "problem"),
    MUTANTS,
    ids=[f"{each[0].__qualname__}: {each[2]}" for each in MUTANTS],
)
def test_a_planted_error_is_caught(monkeypatch, function, right, wrong, quantity, problem):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    made = {}
    exec(source[source.index("def ") :].replace(right, wrong), function.__globals__, made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)
    assert quantity in wrong_quantities(problem)
