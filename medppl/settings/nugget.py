"""A nugget: a part of the score that equal rows share with one another and with no other row.

Copies of a record always agree. Without a nugget, a kernel takes that as proof of a strong effect
that reaches their neighbours. True replicates disagree as often as their risk says, and get none.
"""

from dataclasses import replace

import numpy as np

from medppl.features.kernels import RBF, Kernel, Linear, Sum
from medppl.hyperparameters import Hyperprior
from medppl.settings.evidence import Evidence, Gram, scaled_gram
from medppl.settings.sample import Sample

NUGGET = Hyperprior(2, 1)  # of its sd, in log odds
ODDS_AGAINST = 20.0  # the prior odds of no nugget
# Noise of variance s² flattens log odds by √(1 + πs²/8) (MacKay, 1992).
FLATTENING = np.pi / 8


def with_nugget(kernel: Kernel, repeated: Sample, intercept_sd: float) -> Kernel:
    """RBF + Linear, with a nugget if the evidence of the `repeated` rows' labels favours one.

    The kernel was chosen with equal rows counted once. It grows with the nugget, so that it still
    says the same of a new row.
    """
    assert isinstance(kernel, Sum)
    curved = kernel.first
    straight = kernel.second
    assert isinstance(curved, RBF)
    assert isinstance(straight, Linear)
    smooth = kernel(repeated.columns, repeated.columns) + intercept_sd**2
    are_equal = repeated.group[:, None] == repeated.group
    evidence = Evidence(repeated, np.zeros(len(repeated)))
    without = evidence(scaled_gram(smooth, 0.0, np.zeros(1))).log_evidence

    def gram(log_sd: np.ndarray) -> Gram:
        return scaled_gram(FLATTENING * smooth + are_equal, smooth, log_sd)

    mode = evidence.maximised(gram, [NUGGET])
    if mode.height - np.log(ODDS_AGAINST) <= without:
        return kernel
    sd = float(np.exp(mode.log_scales[0]))
    growth = np.sqrt(1 + FLATTENING * sd**2)
    return replace(curved, sd=growth * curved.sd, nugget=sd) + Linear(growth * straight.sd)
