import matplotlib.pyplot as plt
import pytest
from helpers import blobs
from numpy.testing import assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import medppl

FROZEN = {
    "whole": FrozenEstimator,
    "last step": lambda pipeline: make_pipeline(pipeline[0], FrozenEstimator(pipeline[1])),
    "every step": lambda pipeline: make_pipeline(*map(FrozenEstimator, pipeline)),
}


@pytest.mark.parametrize("freeze", FROZEN.values(), ids=FROZEN)
def test_a_frozen_estimator_serves_as_the_pipeline_does(rng, freeze):
    X, y = blobs(rng, 60, 2)
    X = 10 * X + 5
    pipeline = make_pipeline(StandardScaler(), medppl.BayesianSVC()).fit(X, y)
    scores = []
    curves = []
    for model in (pipeline, freeze(pipeline)):
        scores.append(medppl.sample(model, "exact", draws=10, X=X[:3])["posterior"]["score"])
        curves.append(medppl.plots.risk(model, X, 0).lines[0].get_xydata())
        plt.close("all")
    assert_array_equal(*scores)
    assert_array_equal(*curves)
