"""Adaptation by averaging over the posterior of the drift and the class balance."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpyro.diagnostics import split_gelman_rubin

from medppl.adaptation.adapted import Correction
from medppl.adaptation.hypotheses import Hypothesis, Problem
from medppl.adaptation.modes import find_modes
from medppl.adaptation.movement import measure_movement, restandardiser
from medppl.adaptation.reference import Reference
from medppl.estimators.state import State
from medppl.features.kernels import Rows
from medppl.inference.containers import to_arviz
from medppl.inference.nuts import Run

KEPT_DRAWS = 200  # that predictions average over
DISAGREEMENT = 1.05  # in R-hat
DIMS = {"offset": ("score",), "gain": ("score",), "balance": ("class",)}


def infer_drift(
    state: State,
    reference: Reference,
    rows: Rows,
    scores: np.ndarray,
    run: Run,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """The corrections, the corrected scores and balance in the heaviest mode, and the summaries."""
    scaled = state.scaler(rows)
    movement = measure_movement(state, reference, scaled, rng)
    states, views = [state], [scores]
    if movement.size and (scaler := restandardiser(state, reference, scaled)):
        states.append(replace(state, scaler=scaler))
        views.append(states[1].scores(rows))
    problem = Problem(reference, views, movement)
    modes = find_modes(problem, list(problem.hypotheses()), rng)

    coords = {"class": state.classes, "score": state.classes[-len(state.posteriors) :]}
    sampled: list[dict[str, np.ndarray]] = []
    summaries, idata = [], []
    for mode in modes:
        sites, stats = mode.sample(
            replace(run, draws=max(run.draws // 4, 4)) if sampled else run, rng
        )
        with np.errstate(all="ignore"):
            rhat = np.max([np.max(split_gelman_rubin(each)) for each in sites.values()])
        h = mode.hypothesis
        summaries.append((h.drift, h.balance, mode.weight, rhat, stats["diverging"].sum()))
        sites["offset"] = _offset_of_raw_scores(problem, h, sites)
        idata.append(to_arviz({"posterior": sites, "sample_stats": stats}, DIMS, coords))
        sampled.append({name: x.reshape(-1, x.shape[-1]) for name, x in sites.items()})
    table = pd.DataFrame(summaries, columns=["drift", "balance", "weight", "r_hat", "divergences"])
    if (unsure := table["weight"][~(table["r_hat"] < DISAGREEMENT)].sum()) > 0.1:
        warnings.warn(
            f"Chains disagree (R-hat above {DISAGREEMENT}) in modes that hold {unsure:.0%} of the "
            "posterior, so the target fits several readings. See .modes, or raise draws.",
            stacklevel=3,
        )

    parts: dict[int, list[np.ndarray]] = {}
    for mode, sites in zip(modes, sampled, strict=True):
        kept = np.linspace(0, len(sites["gain"]) - 1, round(KEPT_DRAWS * mode.weight)).astype(int)
        # Bayes' rule moves each class's log odds by the change in its share.
        shift = np.log(sites["balance"][kept] / reference.balance) / state.calibration.slope
        shift = shift[:, 1:] - shift[:, :1] if shift.shape[1] == 2 else shift
        pair = np.array([sites["gain"][kept], sites["offset"][kept] + shift])
        parts.setdefault(mode.hypothesis.view, []).append(pair)

    shares = np.concatenate([sites["balance"] for sites in sampled])
    weights = np.concatenate(
        [
            np.full(len(s["gain"]), m.weight / len(s["gain"]))
            for m, s in zip(modes, sampled, strict=True)
        ]
    )
    lower, upper = np.quantile(
        shares, [0.025, 0.975], axis=0, weights=weights, method="inverted_cdf"
    )
    best = {name: x.mean(axis=0) for name, x in sampled[0].items()}
    return {
        "corrections": [
            Correction(states[v], *np.concatenate(p, axis=1)) for v, p in parts.items()
        ],
        "after": best["gain"] * views[modes[0].hypothesis.view] + best["offset"],
        "mix": best["balance"],
        "shares": {"mean": weights @ shares, "2.5%": lower, "97.5%": upper},
        "modes": table.rename_axis("mode"),
        "mode_idata": tuple(idata),
    }


def _offset_of_raw_scores(
    problem: Problem, hypothesis: Hypothesis, sites: dict[str, np.ndarray]
) -> np.ndarray:
    """The c for which gain · f(x) + c is the corrected score, in the classifier's own units."""
    placed = sites["balance"] @ hypothesis.arguments["anchors"] + sites["offset"]
    return problem.origin + problem.unit * placed - sites["gain"] * hypothesis.centre
