"""The two classifiers, which differ only in how a batch updates the posterior."""

from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.ep import hinge as ep
from medppl.estimators import defaults, storage
from medppl.estimators.base import StreamingClassifier
from medppl.estimators.state import Posterior, State
from medppl.features.kernels import Kernel, Rows
from medppl.med import posterior as med

_PARAMETERS = (StreamingClassifier.__doc__ or "").partition("\n")[2]


class MEDClassifier(StreamingClassifier):
    __doc__ = f"""Sequential Laplacian MED (Hou and Hero, 2018): the margins hold on average.

    Labels move the mean of θ and never shrink its covariance. So the model follows the latest
    batches, and its spread is not a calibrated uncertainty. C must exceed 1 and is 10 by default.
    `intercept_sd=np.inf` gives the published flat b.
    {_PARAMETERS}"""

    _update_each = staticmethod(med.update_each)  # type: ignore[assignment]
    _forgets = True
    _default_C = 10.0

    def _priors(self, rank: int, sd: float, count: int) -> tuple[Posterior, ...]:
        theta = Gaussian(np.zeros(rank), sd * np.eye(rank))
        sigma = 1.0 if self.intercept_sd == "auto" else med.checked_intercept_sd(self.intercept_sd)
        return (med.MEDPosterior(theta, 0.0, sigma),) * count

    def _default_sd(self, unit_kernel: Kernel | None, rows: Rows) -> float:
        return 1.0 if unit_kernel is None else defaults.MED_VARIANCE**0.5

    def _retuned(self, state: State, rows: Rows, codes: np.ndarray) -> State:
        # C cannot go below 1, so noisy labels need a narrower prior. Only a first fit can set it.
        few = np.sum(codes >= 0) < defaults.LEAST_LABELS_TO_SOFTEN
        if self.prior_sd != "auto" or state.n_rows or few:
            return state
        flexibility, variance = defaults.flexibility(state, rows, codes)
        if flexibility == defaults.FLEXIBILITIES[0]:
            return state
        shrink = flexibility / state.default_C / variance
        kernel = replace(state.kernel, variance=state.kernel.variance * shrink)
        priors: Any = state.posteriors
        if self.intercept_sd == "auto":  # or b alone would answer each small batch
            priors = tuple(replace(each, intercept_sd=shrink**0.5) for each in priors)
        assert state.basis is not None
        basis = replace(state.basis, kernel=kernel)
        return replace(state, kernel=kernel, basis=basis, posteriors=priors)

    def _checked_C(self, C: Any) -> float:
        return med.margin_prior("exponential", C).C


class BayesianSVC(StreamingClassifier):
    __doc__ = f"""The Bayesian SVM: MED's priors, conditioned on the margins.

    The update is expectation propagation. Labels add precision, so uncertainty shrinks and earlier
    batches are not forgotten. Any C > 0 works. By default it is 1, and for a kernel higher as
    far as held-out error allows, chosen afresh whenever the count of labels has doubled.
    {_PARAMETERS}"""

    _update_each = staticmethod(ep.update_each)  # type: ignore[assignment]
    _forgets = False
    _default_C = 1.0

    def _priors(self, rank: int, sd: float, count: int) -> tuple[Posterior, ...]:
        sigma = checks.number_or_auto("intercept_sd", self.intercept_sd, above=0) or 1.0
        sds = np.append(np.full(rank, sd), sigma)
        return (ep.EPPosterior(Gaussian(np.zeros(rank + 1), np.diag(sds))),) * count

    def _default_sd(self, unit_kernel: Kernel | None, rows: Rows) -> float:
        variance = 1.0 if unit_kernel is None else defaults.conditioned_variance(unit_kernel, rows)
        return variance**0.5

    def _retuned(self, state: State, rows: Rows, codes: np.ndarray) -> State:
        before = int(state.class_counts.sum())
        doubled = (before + int(np.sum(codes >= 0))).bit_length() > before.bit_length()
        if self.C != "auto" or not doubled:
            return state
        flexibility, variance = defaults.flexibility(state, rows, codes)
        return replace(state, default_C=max(flexibility / variance, 1.0))

    def _check_size(self, rank: int, count: int) -> None:
        super()._check_size(rank, count)
        checks.fits("Three covariances for each class", (3, count, rank, rank), "Lower max_rank.")


def load(path: str | PathLike[str]) -> StreamingClassifier:
    """Open a file written by a classifier's `save`. It runs no code from the file."""
    kind, parameters, state = storage.read(path)
    classifier = {"MEDClassifier": MEDClassifier, "BayesianSVC": BayesianSVC}[kind](**parameters)
    classifier._state = state
    return classifier
