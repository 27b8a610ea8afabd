"""What the user asked for, checked. None stands for "auto"."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from medppl import checks
from medppl.terms.building import Request

KERNELS = ("linear", "rbf", "poly")


@dataclass(frozen=True)
class Options:
    """The classifiers' parameters of the same names. `forgetting` is a rate for each batch.

    A saved model may have taken its class weights as counts. Its next batch rescales them.
    """

    kernel: str | Callable[..., Any]
    margin: str
    C: float
    beta: float | None
    gamma: float | None
    degree: int
    prior_sd: float | None
    intercept_sd: float | None
    n_neighbors: int
    max_rank: int
    standardize: bool
    warmup_rows: int
    seed: int
    forgetting: float | None = 0.0
    priors: dict[str, tuple[float, float]] = field(default_factory=dict)
    class_weight: str | dict[Any, float] | None = None
    memory_mb: float = 0.0
    pooled: tuple[str, ...] | None = None
    smooth: tuple[str, ...] = ()
    interactions: tuple[tuple[str, str], ...] = ()
    rescales_class_weights: bool = True

    @classmethod
    def checked(cls, given: Mapping[str, Any], **more: Any) -> Options:
        """From the parameters that both classifiers have, and `more` that are checked already."""
        kernel = given["kernel"]
        sigma = given["intercept_sd"]
        if not callable(kernel):
            checks.choice("kernel, if not a callable,", kernel, KERNELS)
        return cls(
            kernel=kernel,
            beta=checks.number_or_auto("beta", given["beta"], least=0),
            gamma=checks.number_or_auto("gamma", given["gamma"], above=0),
            degree=checks.count("degree", given["degree"]),
            prior_sd=checks.number_or_auto("prior_sd", given["prior_sd"], above=0),
            intercept_sd=np.inf
            if sigma == np.inf
            else checks.number_or_auto("intercept_sd", sigma, above=0),
            n_neighbors=checks.count("n_neighbors", given["n_neighbors"]),
            max_rank=checks.count("max_rank", given["max_rank"]),
            standardize=bool(given["standardize"]),
            warmup_rows=checks.count("warmup_rows", given["warmup_rows"], least=0),
            **more,
        )

    @property
    def reports_effects(self) -> bool:
        """Whether the weights are log odds ratios, which no default may bias."""
        return self.kernel == "linear" and self.margin == "logistic"

    @property
    def request(self) -> Request:
        """What shapes the terms."""
        return Request(
            pooled=self.pooled,
            smooth=self.smooth,
            interactions=self.interactions,
            named=tuple(self.priors),
            standardize=self.standardize,
            reports_effects=self.reports_effects,
            eliminates=self.reports_effects and not self.beta,
            widest=self.widest,
        )

    @property
    def budget(self) -> float:
        """The bytes that kept rows may take."""
        return self.memory_mb * 2**20

    @property
    def widest(self) -> int:
        """The most columns that get a full covariance of their own."""
        return 2 * self.max_rank
