"""The bounded record of a stream: a row of numbers for each of the latest batches."""

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from medppl.algebra.linalg import squared_norms
from medppl.estimators.calibration import logits
from medppl.estimators.state import State

MAX_BATCHES = 500
MAX_WEIGHTS = 50
COUNTS = ("batch", "n_rows", "n_labelled", "rank")
FIELDS = (*COUNTS, "beta", "accuracy", "log_score")


def extended(
    history: np.ndarray, state: State, n_rows: int, log_odds: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """The history with a row for the batch that led to `state`, given its held-out log odds.

    After FIELDS come the means and then the sds of a linear model's first weights, class by class.
    """
    accuracy = log_score = np.nan
    if len(codes):
        log_chances = log_softmax(logits(log_odds), axis=1)
        accuracy = np.mean(log_chances.argmax(axis=1) == codes)
        log_score = log_chances[np.arange(len(codes)), codes].mean()
    number = history[-1, 0] + 1 if len(history) else 1
    beta = state.posteriors[0].beta
    row = np.array([number, n_rows, len(codes), len(state.means), beta, accuracy, log_score])
    if state.basis is None:
        unit = state.scaler.weight[:MAX_WEIGHTS]
        sds = [np.sqrt(squared_norms(each.gaussian.root[: len(unit)])) for each in state.posteriors]
        row = np.append(row, np.array([state.means.T[:, : len(unit)], sds]) * unit)
    if history.shape[1] != len(row):  # the kernel was changed during the warm-up
        history = np.pad(history[:, : len(FIELDS)], ((0, 0), (0, len(row) - len(FIELDS))))
    return np.vstack([history[1 - MAX_BATCHES :], row])


def as_frame(history: np.ndarray) -> pd.DataFrame:
    """FIELDS, indexed by the batch's number from 1."""
    frame = pd.DataFrame(history[:, : len(FIELDS)], columns=list(FIELDS))
    return frame.astype(dict.fromkeys(COUNTS, int)).set_index("batch")


def weights(state: State) -> np.ndarray:
    """The recorded weights in the user's units, with axes (mean or sd, batch, class, column)."""
    shape = len(state.history), 2, len(state.posteriors), -1
    return state.history[:, len(FIELDS) :].reshape(shape).swapaxes(0, 1)
