"""One MED update of a classifier: the basis that it needs, and the scores that it holds out."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.algebra.wide import used_columns
from medppl.features.basis import Basis
from medppl.features.kernels import Linear, Rows, stack, stretched
from medppl.features.map import FeatureMap, affordable_rank
from medppl.med.batch import Batch
from medppl.med.design import Design
from medppl.med.leave_one_out import leave_one_out
from medppl.med.margins import MARGINS
from medppl.med.posterior import MEDPosterior
from medppl.med.solver import solve_margins
from medppl.med.update import update_each, widened
from medppl.settings.choice import JUDGED_ROWS
from medppl.settings.prior import Graph
from medppl.stream.inputs import Inputs
from medppl.tables.labels import signs

WIDE_TOLERANCE = 1e-2  # of the margin; the update within the basis goes on from there


class Updated(NamedTuple):
    """Each score's posterior, held-out scores, optimism, and sum of the rows' leverages."""

    features: FeatureMap
    posteriors: tuple[MEDPosterior, ...]
    held_out: np.ndarray
    optimism: np.ndarray
    degrees_of_freedom: np.ndarray


@dataclass(frozen=True, eq=False)
class Step:
    """Each score's prior, and a batch's labelled rows, encoded, with their class codes.

    A new coordinate of the basis has the prior N(0, `amplitude`²).
    """

    inputs: Inputs
    features: FeatureMap
    priors: tuple[MEDPosterior, ...]
    amplitude: float
    columns: Rows
    codes: np.ndarray
    graph: Graph | None = None

    @cached_property
    def is_wide(self) -> bool:
        """Whether this is a linear model of many wide sparse rows, and nothing smooths it."""
        basis = self.features.basis
        root = self.priors[0].gaussian.root
        inputs = self.inputs
        return (
            sparse.issparse(self.columns)
            and isinstance(basis and basis.kernel, Linear)
            and inputs.memory.n_labels > JUDGED_ROWS
            and not (self.graph or inputs.options.beta)
            and np.allclose(root / self.amplitude, np.eye(len(root)))
        )

    def with_room(self, labelled: Rows, unlabelled: Rows) -> Self:
        """With these encoded rows in the basis, if there is one, and the labelled ones first."""
        if not self.features.basis or self.is_wide:
            return self
        max_rank = self.inputs.options.max_rank
        n = labelled.shape[0]
        budget = affordable_rank(n, max_rank)
        remedy = "Lower max_rank, or pass the rows to partial_fit in smaller batches."
        most = max(budget, min(self.features.rank, max_rank))
        checks.fits("This batch's features", (n, most), remedy)

        step = self
        wanted = n + min(unlabelled.shape[0], max_rank // 4)
        if self.features.rank + wanted > max_rank:
            # A batch with too few coordinates of its own would overwrite the old ones, so the least
            # useful landmarks make way. Enough stay for three quarters of a basis of labelled rows.
            least = min(self.inputs.memory.n_labels - n, max_rank * 3 // 4)
            step = self._pruned(max(max_rank - max(wanted, max_rank // 8), least))
        features = step.features.grown(labelled, budget).grown(unlabelled, budget)
        if features.rank == step.features.rank:
            return step
        root = widened(step.priors[0].gaussian, features.rank, self.amplitude).root
        means = np.pad(step._means, ((0, 0), (0, features.rank - step.features.rank)))
        return step._in(features, means, root)

    def taken(self) -> Updated:
        """The update."""
        n = len(self.codes)
        options = self.inputs.options
        y = signs(self.codes, len(self.inputs.classes))
        step, wide = self._spanned(y) if self.is_wide else (self, None)
        columns = self.columns
        laplacian = None
        beta = 0.0
        if self.graph:
            columns = stack([columns, self.graph.columns])
            blocks = [sparse.csr_array((n, n)), self.graph.laplacian]
            laplacian = sparse.block_diag(blocks, format="csr")
            beta = self.graph.beta
        X = step.features.basis.features(columns) if step.features.basis else columns
        batch = Batch(X, np.arange(len(X)) < n, laplacian, centred=True)
        found = update_each(list(step.priors), batch, y, options.C, beta, margin=options.margin)

        left_out = [leave_one_out(each, wide) for each in found]
        held_out = np.column_stack([each.scores for each in left_out])
        fitted = np.column_stack([batch.X_labelled @ each.mean + each.intercept for each in found])
        degrees_of_freedom = np.array([each.degrees_of_freedom for each in left_out])
        return Updated(step.features, tuple(found), held_out, fitted - held_out, degrees_of_freedom)

    def _pruned(self, rank: int) -> Self:
        """With θ's priors marginalised to the best `rank` landmarks."""
        basis = self.features.basis
        assert basis
        if basis.rank <= rank:
            return self
        basis, project = basis.pruned(self._means.T, rank)
        wide_root = project(self.priors[0].gaussian.root.T).T
        root = np.linalg.cholesky(wide_root @ wide_root.T)
        return self._in(replace(self.features, basis=basis), project(self._means), root)

    def _spanned(self, signs: np.ndarray) -> tuple[Self, sparse.csr_array]:
        """In a basis of the old means and their moves alone; and the rows, whitened.

        Without smoothing θ keeps its prior's covariance, and the update has the same solution in
        any subspace that holds those. They are found among all the columns, by iteration.
        """
        basis = self.features.basis
        options = self.inputs.options
        assert basis
        assert isinstance(basis.kernel, Linear)
        sd = self.amplitude * basis.kernel.sd
        margin = MARGINS[options.margin](options.C)
        old = sparse.csr_array(self._means @ basis.whitener.T) @ basis.landmarks  # f = k(·, old)
        used, rows = used_columns(stretched(self.columns, sd))
        design = Design(rows, sparse.eye_array(len(used)))
        to_white = sd / self.amplitude**2
        problems = zip(stretched(old, to_white)[:, used].toarray(), self.priors, signs, strict=True)
        solve = partial(solve_margins, design, margin=margin, tolerance=WIDE_TOLERANCE)
        moves = sparse.csr_array(
            [solve(m, p.intercept, p.intercept_sd, y).w for m, p, y in problems]
        )
        moves = sparse.csr_array((moves.data, used[moves.indices], moves.indptr), old.shape)
        landmarks = stack([old, stretched(moves, 1 / to_white)])
        basis = Basis.empty(basis.kernel, landmarks).grown(landmarks, 2 * len(signs))
        root = self.amplitude * np.eye(basis.rank)
        return self._in(replace(self.features, basis=basis), basis.features(old), root), rows

    @property
    def _means(self) -> np.ndarray:
        return np.array([each.mean for each in self.priors])

    def _in(self, features: FeatureMap, means: np.ndarray, root: np.ndarray) -> Self:
        """With θ's priors restated in other features."""
        pairs = zip(means, self.priors, strict=True)
        priors = (MEDPosterior(Gaussian(m, root), p.intercept, p.intercept_sd) for m, p in pairs)
        return replace(self, features=features, priors=tuple(priors))
