"""Which of a batch's rows join the kernel basis, and when old landmarks make way."""

from dataclasses import replace

import numpy as np

from medppl import checks
from medppl.estimators.state import State
from medppl.features.basis import rebase
from medppl.features.kernels import Rows

CANDIDATE_ROWS = 2_000
MAX_FEATURE_ENTRIES = 2**27
UNLABELLED_RANK = 256
NOVELTY_ALLOWED, NOVELTY_ALARM = 0.1, 8.0


def make_room(
    state: State,
    labelled: Rows,
    unlabelled: Rows,
    max_rank: int,
    forgets: bool,
    rng: np.random.Generator,
) -> State:
    """The state with its basis, and the posteriors in it, ready for a batch's rows.

    Rows join until the basis is full, labelled ones first. Its least useful quarter then makes way
    at once if the update rule `forgets`: a batch with no coordinates of its own would overwrite the
    old ones. Otherwise swapping landmarks only discards evidence, and waits until a running count
    (a CUSUM) shows that over a tenth of the labelled rows are novel.
    """
    if state.basis is None:
        return state
    basis, kept, novelty, n = state.basis, None, state.novelty, labelled.shape[0]
    budget = min(max_rank, max(MAX_FEATURE_ENTRIES // max(n, 1), 100))
    checks.fits(
        "This batch's features",
        (n, max(budget, min(basis.rank, max_rank))),
        "Lower max_rank, or pass the rows to partial_fit in smaller batches.",
    )
    candidates = labelled[rng.permutation(n)[: max(CANDIDATE_ROWS, max_rank)]]
    if basis.rank >= max_rank and n:
        surprise = np.inf if forgets else np.sum(basis.is_novel(candidates) - NOVELTY_ALLOWED)
        novelty = max(state.novelty + surprise, 0)
    if novelty > NOVELTY_ALARM or basis.rank > max_rank:
        basis, kept = basis.pruned(state.means, max_rank * 3 // 4)
        novelty = 0.0

    # Pivoting among all candidates would favour outliers, so a random set that fits goes first.
    room = max(budget - basis.rank, 0)
    for rows in (candidates[:room], candidates[room:]):
        basis = basis.grown(rows, budget - basis.rank)
    if state.basis.rank:  # by now unlabelled landmarks would only crowd out labelled ones
        budget = min(budget, UNLABELLED_RANK)
    basis = basis.grown(unlabelled[:CANDIDATE_ROWS], budget - basis.rank)

    gaussians = rebase([p.gaussian for p in state.posteriors], state.basis.rank, kept, basis.rank)
    posteriors = (replace(p, gaussian=g) for p, g in zip(state.posteriors, gaussians, strict=True))
    return replace(state, basis=basis, posteriors=tuple(posteriors), novelty=float(novelty))
