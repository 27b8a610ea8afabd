"""One MED update of a classifier: the basis that it needs, and the scores that it holds out."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from medppl import checks
from medppl.algebra.gaussian import Gaussian
from medppl.algebra.wide import used_columns
from medppl.ep.posteriors import widened_root
from medppl.features.basis import Basis
from medppl.features.kernels import Linear, Rows, stack, stretched
from medppl.features.map import FeatureMap, affordable_rank
from medppl.med.batch import Batch
from medppl.med.design import Design
from medppl.med.leave_one_out import leave_one_out
from medppl.med.margins import MARGINS
from medppl.med.posterior import MEDPosterior
from medppl.med.update import update_each
from medppl.med.solver import solve_margins
from medppl.settings.choice import JUDGED_ROWS
from medppl.settings.prior import Graph
from medppl.stream.inputs import Inputs
from medppl.tables.labels import signs

UNLABELLED_RANK = 256  # past this, unlabelled landmarks would only crowd out labelled ones
WIDE_TOLERANCE = 1e-2  # of the margin; the update within the basis goes on from there


class Updated(NamedTuple):
    """For each score: a posterior, the rows' held-out scores and optimism, and the constraints."""

    features: FeatureMap
    posteriors: tuple[MEDPosterior, ...]
    held_out: np.ndarray
    optimism: np.ndarray
    constraints: np.ndarray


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
        basis, root, inputs = self.features.basis, self.priors[0].gaussian.root, self.inputs
        return (
            sparse.issparse(self.columns)
            and isinstance(basis and basis.kernel, Linear)
            and inputs.memory.n_labels > JUDGED_ROWS
            and not (self.graph or inputs.options.beta)
            and np.allclose(root / self.amplitude, np.eye(len(root)))
        )

    def with_room(self, labelled: Rows, unlabelled: Rows) -> Self:
        """With these encoded rows in the basis, if there is one.

        A full basis gives up its least useful quarter first: a batch with no coordinates of its own
        would overwrite the old ones.
        """
        features, max_rank = self.features, self.inputs.options.max_rank
        if not features.basis or self.is_wide:
            return self
        n, rank = labelled.shape[0], features.rank
        budget = affordable_rank(n, max_rank)
        remedy = "Lower max_rank, or pass the rows to partial_fit in smaller batches."
        checks.fits("This batch's features", (n, max(budget, min(rank, max_rank))), remedy)
        means, root = self._means, self.priors[0].gaussian.root
        if rank + n > max_rank and rank > max_rank * 3 // 4:
            basis, kept = features.basis.pruned(means.T, max_rank * 3 // 4)
            features, means, root = replace(features, basis=basis), means @ kept, kept.T @ root
            root = np.linalg.cholesky(root @ root.T)
        features = features.grown(labelled, budget).grown(unlabelled, min(budget, UNLABELLED_RANK))
        if added := features.rank - len(root):
            means = np.pad(means, ((0, 0), (0, added)))
            root = widened_root(np.pad(root, (0, 1)), np.full(added, self.amplitude))[:-1, :-1]
        return self._in(features, means, np.ascontiguousarray(root))

    def taken(self, copies: np.ndarray | float = 1.0) -> Updated:
        """The update. When a row is held out, so many `copies` of it leave."""
        n, options, graph = len(self.codes), self.inputs.options, self.graph
        y, columns, laplacian = signs(self.codes, len(self.inputs.classes)), self.columns, None
        step, wide = self._spanned(y) if self.is_wide else (self, None)
        if graph:
            columns = stack([columns, graph.columns])
            laplacian = sparse.block_diag([sparse.csr_array((n, n)), graph.laplacian], format="csr")
        X = step.features.basis.features(columns) if step.features.basis else columns
        batch = Batch(X, np.arange(len(X)) < n, laplacian, centred=True)
        beta = graph.beta if graph else 0.0
        found = update_each(list(step.priors), batch, y, options.C, beta, margin=options.margin)
        left_out, counts = zip(*(leave_one_out(each, copies, wide) for each in found), strict=True)
        fitted = np.array([batch.X_labelled @ each.mean + each.intercept for each in found]).T
        held_out = np.column_stack(left_out)
        return Updated(step.features, tuple(found), held_out, fitted - held_out, np.array(counts))

    def _spanned(self, signs: np.ndarray) -> tuple[Self, sparse.csr_array]:
        """In a basis of the old means and their moves alone; and the rows, whitened.

        Without smoothing θ keeps its prior's covariance, and the update has the same solution in
        any subspace that holds those. They are found among all the columns, by iteration.
        """
        basis, options = self.features.basis, self.inputs.options
        assert basis
        assert isinstance(basis.kernel, Linear)
        sd, margin = self.amplitude * basis.kernel.sd, MARGINS[options.margin](options.C)
        old = sparse.csr_array(self._means @ basis.whitener.T) @ basis.landmarks  # f = k(·, old)
        used, rows = used_columns(stretched(self.columns, sd))
        design, to_white = Design(rows, sparse.eye_array(len(used))), sd / self.amplitude**2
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
