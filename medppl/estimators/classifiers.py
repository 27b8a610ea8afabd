"""The two classifiers, which differ only in how a batch updates the posterior."""

from os import PathLike
from typing import Any

import numpy as np

from medppl import checks
from medppl.conjugate import ep, med
from medppl.conjugate.gaussian import Gaussian
from medppl.conjugate.kernels import Kernel, Rows
from medppl.estimators import defaults, storage
from medppl.estimators.base import StreamingClassifier
from medppl.estimators.state import Posterior

_PARAMETERS = (StreamingClassifier.__doc__ or "").partition("\n")[2]


class MEDClassifier(StreamingClassifier):
    __doc__ = f"""Sequential Laplacian MED (Hou and Hero, 2018): the margins hold on average.

    Labels move the mean of θ and never shrink its covariance. So the model follows the latest
    batches, and its spread is not a calibrated uncertainty. C must exceed 1 and is 10 by default.
    `intercept_sd=np.inf` gives the published flat b.
    {_PARAMETERS}"""

    _update_each = staticmethod(med.update_each)  # type: ignore[assignment]
    _forgets = True

    def _priors(self, rank: int, sd: float, count: int) -> tuple[Posterior, ...]:
        theta = Gaussian(np.zeros(rank), sd * np.eye(rank))
        return (med.MEDPosterior(theta, 0.0, med.checked_intercept_sd(self.intercept_sd)),) * count

    def _defaults(self, unit_kernel: Kernel | None, rows: Rows) -> tuple[float, float]:
        return 1.0 if unit_kernel is None else defaults.MED_VARIANCE**0.5, 10.0

    def _checked_C(self, C: Any) -> float:
        return med.checked_margin_rate(C)


class BayesianSVC(StreamingClassifier):
    __doc__ = f"""The Bayesian SVM: MED's priors, conditioned on the margins.

    The update is expectation propagation. Labels add precision, so uncertainty shrinks and earlier
    batches are not forgotten. Any C > 0 works. By default it is 1, and higher for a kernel over
    many columns.
    {_PARAMETERS}"""

    _update_each = staticmethod(ep.update_each)  # type: ignore[assignment]
    _forgets = False

    def _priors(self, rank: int, sd: float, count: int) -> tuple[Posterior, ...]:
        sds = np.append(
            np.full(rank, sd), checks.number("intercept_sd", self.intercept_sd, above=0)
        )
        return (ep.EPPosterior(Gaussian(np.zeros(rank + 1), np.diag(sds))),) * count

    def _defaults(self, unit_kernel: Kernel | None, rows: Rows) -> tuple[float, float]:
        if unit_kernel is None:
            return 1.0, 1.0
        variance = defaults.conditioned_variance(unit_kernel, rows)
        return variance**0.5, defaults.FLEXIBILITY / variance

    def _check_size(self, rank: int, count: int) -> None:
        super()._check_size(rank, count)
        checks.fits("Three covariances for each class", (3, count, rank, rank), "Lower max_rank.")


def load(path: str | PathLike[str]) -> StreamingClassifier:
    """Open a file written by a classifier's `save`. It runs no code from the file."""
    kind, parameters, state = storage.read(path)
    classifier = {"MEDClassifier": MEDClassifier, "BayesianSVC": BayesianSVC}[kind](**parameters)
    classifier._state = state
    return classifier
