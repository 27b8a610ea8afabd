import enum

import arviz as az
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, needs
from numpy.testing import assert_array_equal

import medppl


@pytest.mark.parametrize("n", [10, 60])
def test_gamma_is_a_variable_at_any_size(rng, n):
    posterior = medppl.update(medppl.prior(2), *blobs(rng, n, 2))
    idata = medppl.sample(posterior, "exact", draws=100)
    assert az.rhat(idata)["gamma"].shape == (n,)
    assert len(az.summary(idata, var_names=["gamma"])) == n


@needs("h5py")
def test_draws_go_through_netcdf_with_their_labels(rng, tmp_path):
    X, y = blobs(rng, 60, 2)
    Outcome = enum.Enum("Outcome", "ill well")
    frame = pd.DataFrame(X, index=[f"p{i}" for i in range(60)], columns=["age", "dose"])
    clf = medppl.BayesianSVC().fit(frame, np.where(y > 0, Outcome.ill, Outcome.well))
    idata = medppl.sample(clf, "exact", draws=20, X=frame[:3], log_likelihood=True)
    idata.to_netcdf(tmp_path / "draws.nc")
    again = az.from_netcdf(tmp_path / "draws.nc")
    assert_array_equal(again["posterior"]["probability"], idata["posterior"]["probability"])
    assert list(again["posterior"]["class"].values) == ["Outcome.ill", "Outcome.well"]
    assert list(again["log_likelihood"]["labelled"].values) == list(frame.index)
