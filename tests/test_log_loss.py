"""Held-out log loss on scikit-learn's packaged tables is no worse than it was in 0.3.0."""

from functools import cache

import numpy as np
import pytest
from sklearn import datasets
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from medppl import BayesianSVC, MEDClassifier

ESTIMATORS = {
    "logistic": BayesianSVC,
    "hinge": lambda kernel: BayesianSVC(kernel, margin="exponential"),
    "med": MEDClassifier,
}
TABLES = ["cancer", "diabetes", "wine", "digits"]
PINNED = {  # in the order of TABLES
    ("logistic", "linear"): [0.073, 0.498, 0.1, 0.154],
    ("logistic", "rbf"): [0.074, 0.491, 0.101, 0.155],
    ("logistic", "poly"): [0.086, 0.49, 0.147, 0.239],
    ("hinge", "linear"): [0.077, 0.501, 0.085, 0.113],
    ("hinge", "rbf"): [0.093, 0.512, 0.098, 0.13],
    ("hinge", "poly"): [0.072, 0.505, 0.101, 0.092],
    ("med", "linear"): [0.094, 0.501, 0.114, 0.117],
    ("med", "rbf"): [0.117, 0.512, 0.099, 0.135],
    ("med", "poly"): [0.116, 0.505, 0.102, 0.058],
}
# A change of defaults may move a loss by this much on a few hundred rows, and be no worse.
MARGIN = 0.02


@cache
def table(name):
    if name == "diabetes":
        X, progression = datasets.load_diabetes(return_X_y=True)
        return X, progression > np.median(progression)
    if name == "digits":
        X, digit = datasets.load_digits(return_X_y=True)
        is_kept = np.isin(digit, [3, 5, 8, 9])
        return X[is_kept][::2], digit[is_kept][::2]
    load = {"cancer": datasets.load_breast_cancer, "wine": datasets.load_wine}[name]
    return load(return_X_y=True)


def held_out_loss(estimator, kernel, name):
    X, y = table(name)
    folds = StratifiedKFold(2, shuffle=True, random_state=0)
    clf = ESTIMATORS[estimator](kernel)
    return log_loss(y, cross_val_predict(clf, X, y, cv=folds, method="predict_proba"))


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(("estimator", "kernel"), list(PINNED))
def test_log_loss_is_no_worse_than_pinned(estimator, kernel, name):
    pinned = PINNED[estimator, kernel][TABLES.index(name)]
    assert held_out_loss(estimator, kernel, name) < pinned + MARGIN
