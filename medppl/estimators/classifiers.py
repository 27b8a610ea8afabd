"""The two classifiers, which differ in how a batch updates the posterior."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from medppl import checks
from medppl.estimators.base import StreamingClassifier
from medppl.estimators.weights import Weights
from medppl.med.margins import margin_prior
from medppl.med.posterior import MEDPosterior
from medppl.settings.options import Options
from medppl.stream.conditioned import Conditioned
from medppl.stream.sequential import Sequential

_SHARED = """\
    kernel : "linear", "rbf" (which holds a linear term too), "poly", or a callable k(A, B) on
        standardised rows.
    beta : β, the weight of smoothness along the rows' neighbour graph. "auto" picks it and the
        graph by the evidence, and leaves fully labelled data alone.
    gamma : γ of the "rbf" and "poly" kernels. For "rbf", "auto" learns it and each column's
        relevance.
    degree : the degree of the "poly" kernel.
    prior_sd : the prior sd of each standardised weight, or with a kernel of the score itself.
    intercept_sd : σ, the prior sd of b.
    n_neighbors : k of the graph.
    max_rank : the most landmarks in a kernel's basis. Up to twice as many columns get a full
        covariance of their own.
    standardize : whether to centre and scale the columns.
    warmup_rows : until this many rows have come, each batch refits the model on all of them.
    unlabeled : a further marker of rows without a label, such as -1. None means that there is
        none; "auto" too, but it refuses labels that look like one.
    random_state : a seed or a generator, for the samples of rows that large streams need.
    progress : whether a fit of more than a few seconds shows a bar."""


class BayesianSVC(StreamingClassifier):
    __doc__ = f"""MED's priors conditioned on the margins: P(y | f) = P(γ ≤ yf), by EP.

    It keeps its labelled rows, so their order and the batches' sizes do not matter.

    Parameters
    ----------
    margin : the prior of γ. "logistic" gives the likelihood σ(Cyf), or past two classes the
        softmax. "exponential" gives the Bayesian SVM's hinge, which is no likelihood.
    C : the inverse scale of γ. "auto" is 1, so that a logistic score is a log odds; for the hinge
        with a kernel it is 10.
    pooled : columns whose levels share a learned scale, as random intercepts. Those with over five
        levels do so anyway, unless this is empty.
    smooth : numeric columns whose effect is a penalised spline.
    interactions : pairs of columns. With a pooled column, a pair gives each level its own slope.
    forgetting : the share of their weight that earlier labels lose at each batch, or "auto" to
        follow the forecasts.
    priors : a (mean, sd) in the column's own units for any effect that `summary` names, or for
        all levels of a column.
    class_weight : a weight for each class, or "balanced", as in scikit-learn.
    memory_mb : the budget for kept rows. Past it, a weighted sample stands for them all.
{_SHARED}
    """

    _rule = Conditioned
    _saved_as = "bayesian"
    _takes_new_classes = True

    def __init__(
        self,
        kernel: str | Callable[..., Any] = "linear",
        *,
        margin: str = "logistic",
        C: float | str = "auto",
        beta: float | str = "auto",
        gamma: float | str = "auto",
        degree: int = 3,
        prior_sd: float | str = "auto",
        intercept_sd: float | str = "auto",
        pooled: Sequence[Any] | str = "auto",
        smooth: Sequence[Any] | None = None,
        interactions: Sequence[tuple[Any, Any]] | None = None,
        priors: Mapping[Any, tuple[float, float]] | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        forgetting: float | str = 0.0,
        n_neighbors: int = 7,
        max_rank: int = 1500,
        memory_mb: float = 128,
        standardize: bool = True,
        warmup_rows: int = 0,
        unlabeled: Any = "auto",
        random_state: Any = 0,
        progress: bool = True,
    ) -> None:
        self.kernel = kernel
        self.margin = margin
        self.C = C
        self.beta = beta
        self.gamma = gamma
        self.degree = degree
        self.prior_sd = prior_sd
        self.intercept_sd = intercept_sd
        self.pooled = pooled
        self.smooth = smooth
        self.interactions = interactions
        self.priors = priors
        self.class_weight = class_weight
        self.forgetting = forgetting
        self.n_neighbors = n_neighbors
        self.max_rank = max_rank
        self.memory_mb = memory_mb
        self.standardize = standardize
        self.warmup_rows = warmup_rows
        self.unlabeled = unlabeled
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Start afresh. y may have missing labels.

        Whole-number weights are counts of their rows, and any others are sampling weights.
        """
        return self._learn(X, y, classes, sample_weight, afresh=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch. A new class joins, unless `classes` were named."""
        return self._learn(X, y, classes, sample_weight, afresh=False)

    @property
    def posterior_(self) -> Weights | tuple[Weights, ...]:
        """The posterior in standardised or basis coordinates; one for each class past two."""
        found = tuple(Weights(self.state_, k) for k in range(len(self.state_.posterior.mean)))
        return found[0] if len(found) == 1 else found

    @property
    def log_evidence_(self) -> float:
        """EP's log P(labels | rows), at the settings in use."""
        self._need_likelihood("The evidence and comparisons")
        assert isinstance(self.state_, Conditioned)
        fit = self.state_.review.fit
        return fit.log_evidence if fit else 0.0

    def _options(self, seed: int) -> Options:
        margin = checks.choice("margin", self.margin, ("logistic", "exponential"))
        forgetting = checks.number_or_auto("forgetting", self.forgetting, least=0)
        if forgetting is None and margin == "exponential":
            raise ValueError('forgetting="auto" weighs forecasts, which needs margin="logistic".')
        if forgetting and forgetting >= 1:
            raise ValueError(f"forgetting is a share of each weight, below 1; got {forgetting!r}.")
        # A kernel's part of a row's score that no other row shares would blur a gentle hinge.
        default_C = 10.0 if margin == "exponential" and self.kernel != "linear" else 1.0
        if self.intercept_sd == np.inf:
            raise ValueError("intercept_sd must be a finite number here. Only MED takes a flat b.")
        is_auto = isinstance(self.pooled, str) and self.pooled == "auto"
        smooth = _checked_names("smooth", self.smooth)
        interactions = _checked_pairs(self.interactions)
        if (smooth or interactions) and self.kernel != "linear":
            raise ValueError(
                'smooth and interactions need kernel="linear". Any other kernel has curves and '
                "interactions of its own."
            )
        return Options.checked(
            vars(self),
            pooled=None if is_auto else _checked_names("pooled", self.pooled),
            smooth=smooth,
            interactions=interactions,
            seed=seed,
            margin=margin,
            C=checks.number_or_auto("C", self.C, above=0) or default_C,
            forgetting=forgetting,
            priors=_checked_priors(self.priors),
            class_weight=_checked_class_weight(self.class_weight),
            memory_mb=checks.number("memory_mb", self.memory_mb, above=0),
        )


class MEDClassifier(StreamingClassifier):
    __doc__ = f"""Sequential Laplacian MED (Hou and Hero, 2018): the margins hold on average.

    Labels move the mean of θ and never shrink its covariance. So the model follows the latest
    batches, and offers no intervals. `intercept_sd=np.inf` gives the published flat b.

    Parameters
    ----------
    margin : the prior of γ: "exponential", "laplace" or "gaussian".
    C : the inverse scale of γ, which is the cost of a violated margin. "auto" is 10.
{_SHARED}
    """

    _rule = Sequential
    _saved_as = "med"
    _takes_new_classes = False

    def __init__(
        self,
        kernel: str | Callable[..., Any] = "linear",
        *,
        margin: str = "exponential",
        C: float | str = "auto",
        beta: float | str = "auto",
        gamma: float | str = "auto",
        degree: int = 3,
        prior_sd: float | str = "auto",
        intercept_sd: float | str = "auto",
        n_neighbors: int = 7,
        max_rank: int = 1500,
        standardize: bool = True,
        warmup_rows: int = 200,
        unlabeled: Any = "auto",
        random_state: Any = 0,
        progress: bool = True,
    ) -> None:
        self.kernel = kernel
        self.margin = margin
        self.C = C
        self.beta = beta
        self.gamma = gamma
        self.degree = degree
        self.prior_sd = prior_sd
        self.intercept_sd = intercept_sd
        self.n_neighbors = n_neighbors
        self.max_rank = max_rank
        self.standardize = standardize
        self.warmup_rows = warmup_rows
        self.unlabeled = unlabeled
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Start afresh and learn from all rows in one update. y may have missing labels."""
        return self._learn(X, y, classes, None, afresh=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn from one more batch. Name `classes` at first if a class may come only later."""
        return self._learn(X, y, classes, None, afresh=False)

    @property
    def posterior_(self) -> MEDPosterior | tuple[MEDPosterior, ...]:
        """The posterior in standardised or basis coordinates; one for each class past two."""
        assert isinstance(self.state_, Sequential)
        found = self.state_.posteriors
        return found[0] if len(found) == 1 else found

    @property
    def log_evidence_(self) -> None:
        """Refused: MED has no likelihood."""
        self._need_likelihood("The evidence and comparisons")

    def _options(self, seed: int) -> Options:
        C = checks.number_or_auto("C", self.C)
        prior = margin_prior(self.margin, 10.0 if C is None else C)
        return Options.checked(vars(self), seed=seed, margin=prior.name, C=prior.C)


def _checked_names(argument: str, names: Any) -> tuple[str, ...]:
    """Columns' names as text. One name needs no list."""
    if names is None:
        return ()
    if isinstance(names, bool | Mapping):
        raise ValueError(f"{argument} must be a list of columns' names; got {names!r}.")
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    return (str(names),) if is_one else tuple(map(str, names))


def _checked_pairs(pairs: Any) -> tuple[tuple[str, str], ...]:
    if pairs is None:
        return ()
    checked = []
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError(
                f'interactions must be a list of pairs, such as [("arm", "sex")]; got {pairs!r}.'
            )
        checked.append((str(pair[0]), str(pair[1])))
    return tuple(checked)


def _checked_priors(priors: Any) -> dict[str, tuple[float, float]]:
    if priors is not None and not isinstance(priors, Mapping):
        raise ValueError(f"priors must map names to (mean, sd); got {priors!r}.")
    checked = {}
    for name, pair in (priors or {}).items():
        mean, sd = checks.array(f"priors[{name!r}], a (mean, sd),", pair, (2,))
        checked[str(name)] = float(mean), checks.number(f"The sd in priors[{name!r}]", sd, above=0)
    return checked


def _checked_class_weight(given: Any) -> str | dict[Any, float] | None:
    if isinstance(given, Mapping):
        return {k: checks.number(f"class_weight[{k!r}]", w, least=0) for k, w in given.items()}
    return (
        None
        if given is None
        else checks.choice("class_weight, if not a dict,", given, ["balanced"])
    )
