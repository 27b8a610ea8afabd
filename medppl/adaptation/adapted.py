"""A classifier after adaptation."""

import copy
import warnings
from collections.abc import Sequence
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
from numpyro.diagnostics import split_gelman_rubin
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin

from medppl import checks, progress
from medppl.adaptation import stored
from medppl.adaptation.correction import Adaptation, Correction
from medppl.adaptation.descent import match_weights
from medppl.adaptation.posterior import infer_drift
from medppl.adaptation.readings import Labelled
from medppl.adaptation.reference import ReferenceSample
from medppl.adaptation.source import Source
from medppl.algebra.linalg import row_blocks
from medppl.estimators.base import StreamingClassifier
from medppl.estimators.predictor import Predictor
from medppl.features.kernels import Rows, dense
from medppl.inference.containers import InferenceData, to_arviz
from medppl.inference.nuts import Run
from medppl.likelihoods.base import ScoreMoments
from medppl.likelihoods.calibration import probabilities_of
from medppl.storage import files
from medppl.tables import labels

MATCHED_ROWS = 2048  # a random sample stands for a larger target
MEAN_DRAWS = 200
INTERVAL_DRAWS = 1000
DISAGREEMENT = 1.05  # in R-hat
SITES = ("offset", "gain", "balance")


class AdaptedClassifier(Predictor, ClassifierMixin, BaseEstimator):
    """What `adapt` returns: `source`, a fitted classifier, with corrections to its log odds.

    `fit` adapts `source` afresh to other rows, and a clone keeps `source` as it is.
    """

    def __init__(
        self,
        source: StreamingClassifier,
        method: str = "posterior",
        *,
        draws: int = 1000,
        warmup: int = 200,
        chains: int = 4,
        seed: int | None = 0,
        progress: bool = True,
    ) -> None:
        self.source = source
        self.method = method
        self.draws = draws
        self.warmup = warmup
        self.chains = chains
        self.seed = seed
        self.progress = progress

    def fit(self, X: Any, y: Any = None) -> Self:
        """Adapt `source` to these rows. y may give the labels of a few."""
        checks.choice("method", self.method, ("posterior", "descent", "boost"))
        run = Run(checks.count("draws", self.draws, least=4), self.warmup, self.chains)
        state = self.source.state_
        rows = self.source._read(X)
        shape = (run.chains, run.warmup + run.draws, 8 * len(state.classes))
        checks.fits("The draws", shape, "Lower draws or chains.")
        if rows.shape[0] == 0:
            raise ValueError("X_new has no rows to adapt to.")
        if np.any(np.abs(rows.data if sparse.issparse(rows) else rows) > 1e50):
            raise ValueError("X_new has values so large that their moments overflow.")
        codes = np.full(rows.shape[0], -1)
        if y is not None:
            given = labels.labels_of(X, len(codes), y, self.unlabeled)
            codes = labels.encode(*given, state.classes)
        rng = np.random.default_rng(self.seed)
        order = rng.permutation(len(codes))
        known = order[codes[order] >= 0]
        if len(known) and self.method != "posterior":
            raise ValueError(f'method="{self.method}" cannot use labels; "posterior" can.')
        reference = ReferenceSample.of(Source(state))
        like_reference = sparse.csr_array if sparse.issparse(reference.rows) else dense
        sample = like_reference(rows[order[:MATCHED_ROWS]])
        with progress.watched(self.progress):
            if self.method == "posterior":
                labelled = Labelled(like_reference(rows[known]), codes[known])
                self._results = [infer_drift(reference, sample, labelled, run, rng)]
            else:
                self._results = match_weights(reference, sample, self.method, rng)
        self._state = state
        unsure = sum(each.weight for each in self._sampled if _r_hat(each) > DISAGREEMENT)
        if unsure > 0.1:
            warnings.warn(
                f"Chains disagree (R-hat above {DISAGREEMENT}) in modes that hold {unsure:.0%} of "
                "the posterior. See .modes, or raise draws.",
                stacklevel=3,
            )
        return self

    @property
    def unlabeled(self) -> Any:  # type: ignore[override]
        return self.source.unlabeled

    @property
    def balance(self) -> pd.DataFrame:
        """The target's class shares; for "posterior", with a 95% interval."""
        shares = self._result.shares
        index = pd.Index(self.classes_, name="class")
        return pd.DataFrame(shares, index, ["mean", "2.5%", "97.5%"][: shares.shape[1]])

    @property
    def modes(self) -> pd.DataFrame | None:
        """For "posterior", the readings of the target that matter, with weights and R-hats."""
        rows = [(each.drift, each.balance, each.weight, _r_hat(each)) for each in self._sampled]
        table = pd.DataFrame(rows, columns=["drift", "balance", "weight", "r_hat"])
        return table.rename_axis("mode") if rows else None

    @property
    def mode_idata(self) -> tuple[InferenceData, ...]:
        """The draws of the offset, gain and balance in each mode."""
        sites = ({name: getattr(c.draws, name) for name in SITES} for c in self._sampled)
        return tuple(map(self._container, sites))

    @property
    def idata(self) -> InferenceData | None:
        """The draws in the heaviest mode. `medppl.sample` mixes the modes."""
        return self.mode_idata[0] if self._sampled else None

    @property
    def distance_before(self) -> float:
        """J between the reference's scores and the target's, summed over the scores."""
        reference = ReferenceSample.of(self._source)
        return reference.distance(self._result.before, reference.balance @ reference.members)[0]

    @property
    def distance_after(self) -> float:
        """J for the corrected scores, with the reference at the balance and selection matched."""
        reference, weights = self._matched_reference()
        return reference.distance(self._result.after, weights)[0]

    @property
    def last(self) -> Self | None:
        """For "boost", the classifier of the last round. This one is the combination of all."""
        last = copy.copy(self)
        last._results = self._results[1:]
        return last if last._results else None

    def save(self, path: str | PathLike[str]) -> None:
        """Write the source and its corrections to one file, which `medppl.load` opens."""
        sizes = np.array([self.draws, self.warmup, self.chains])
        arrays = {"method": np.array(self.method), "sizes": sizes}
        for i, result in enumerate(self._results):
            arrays |= stored.to_arrays(result, f"results.{i}")
        files.save(path, self.source, arrays)

    @classmethod
    def from_arrays(cls, source: StreamingClassifier, arrays: dict[str, np.ndarray]) -> Self:
        """The classifier that `save` wrote. Arrays that do not suit `source` are refused."""
        try:
            draws, warmup, chains = arrays["sizes"].tolist()
            self = cls(source, str(arrays["method"]), draws=draws, warmup=warmup, chains=chains)
            names = ["results.0", "results.1"][: 1 + ("results.1.mix" in arrays)]
            self._results = [stored.from_arrays(arrays, name) for name in names]
            self._state = source.state_
            self._probabilities(self._source.held_out_rows().rows[:1])
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ValueError(f"The file's adaptation does not suit its model: {error}") from error
        return self

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params(deep=False))

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        if not self.__sklearn_is_fitted__():
            return f"AdaptedClassifier({self.source!r}, {self.method!r})"
        tables = (t.round(3).to_string() for t in (self.balance, self.modes) if t is not None)
        return "\n\n".join([f"{self.source!r} adapted by {self.method!r}", *tables])

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        return {"text/plain": repr(self)}

    _repr_html_ = None  # scikit-learn's diagram would hide the tables

    @property
    def _result(self) -> Adaptation:
        return self.state_ and self._results[0]  # type: ignore[return-value]

    @property
    def _source(self) -> Source:
        return Source(self.state_)

    @property
    def _sampled(self) -> list[Correction]:
        return [each for each in self._result.corrections if each.drift]

    def _matched_reference(self) -> tuple[ReferenceSample, np.ndarray]:
        """The reference, and the weights on its rows under the heaviest mode."""
        reference = ReferenceSample.of(self._source)
        return reference, self._result.mix @ reference.reweighted(self._result.selection).members

    def _blocks(self, rows: Rows, n_draws: int) -> list[Rows]:
        width = n_draws * len(self.classes_) + self._source.dense_width
        return [rows[block] for block in row_blocks(rows.shape[0], width)]

    def _probabilities(self, rows: Rows) -> np.ndarray:
        modes = self._result.apportioned(MEAN_DRAWS)
        parts = [
            sum(n * each.probabilities(self._source, block, n) for each, n in modes)
            for block in self._blocks(rows, MEAN_DRAWS)
        ]
        return np.concatenate(parts) / MEAN_DRAWS

    def _decisions(self, rows: Rows) -> np.ndarray:
        scores = np.log(self._probabilities(rows) + 1e-300)
        return np.diff(scores) if scores.shape[1] == 2 else scores

    def _latent(self, rows: Rows) -> ScoreMoments:
        modes = self._result.corrections
        weights = [each.weight for each in modes]
        parts = [[each.moments(self._source, x) for each in modes] for x in self._blocks(rows, 1)]
        means, variances = np.concatenate(parts, axis=2).swapaxes(0, 1)
        mean = np.average(means, 0, weights)
        return ScoreMoments(mean, np.average(variances + (means - mean) ** 2, 0, weights))

    def _quantiles(self, rows: Rows, levels: list[float]) -> np.ndarray:
        modes = self._result.apportioned(INTERVAL_DRAWS)

        def ends(block: Rows) -> np.ndarray:
            rng = np.random.default_rng(0)  # the same draws for every block of rows
            drawn = [
                c.marginal_draws(self._source, block, c.draws.thinned(n), rng) for c, n in modes
            ]
            return np.quantile(probabilities_of(np.concatenate(drawn)), levels, axis=0)

        return np.concatenate([ends(x) for x in self._blocks(rows, INTERVAL_DRAWS)], axis=1)

    def _draws(
        self, run: Run, rng: np.random.Generator, var_names: Sequence[str] | str | None, X: Any
    ) -> InferenceData:
        """For `medppl.sample`: the modes' draws, taken at random in proportion to their weights."""
        if not self._sampled:
            raise ValueError(f'method="{self.method}" gives one boundary, and no draws.')
        names = [var_names] if isinstance(var_names, str) else var_names or (*SITES, "mode")
        known = (*SITES, "mode", *(() if X is None else ("score", "probability")))
        kept = {checks.choice("Each of var_names", name, known) for name in names}
        rows = None if X is None else self._read(X)
        total = run.chains * run.draws
        size = total, len(self.classes_), 4 + (0 if rows is None else 3 * rows.shape[0])
        checks.fits("The draws", size, "Lower draws, or pass fewer rows as X.")
        parts = []
        for mode, (each, n) in enumerate(self._result.apportioned(total)):
            draws = each.draws.shuffled(n, rng)
            sites = draws._asdict() | {"mode": np.full(n, mode)}
            parts.append({name: sites[name] for name in sites if name in kept})
            if rows is not None:
                scores = each.marginal_draws(self._source, rows, draws, rng)
                parts[-1]["score"] = scores if scores.shape[2] > 1 else scores[..., 0]
                parts[-1]["probability"] = probabilities_of(scores)
        order = rng.permutation(total).reshape(run.chains, run.draws)
        return self._container({k: np.concatenate([p[k] for p in parts])[order] for k in parts[0]})

    def _container(self, sites: dict[str, np.ndarray]) -> InferenceData:
        is_binary = len(self.classes_) == 2
        dims = {"offset": ("scored",), "balance": ("class",), "probability": ("row", "class")}
        dims["score"] = ("row",) if is_binary else ("row", "class")
        coords = {"class": self.classes_, "scored": self.classes_[is_binary:]}
        return to_arviz({"posterior": sites}, dims, coords)


def _r_hat(correction: Correction) -> float:
    sites = (getattr(correction.draws, name) for name in SITES)
    return max(split_gelman_rubin(draws).max() for draws in sites)
