import os

# Each worker has a core, and BLAS threads would only fight over them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import matplotlib as mpl
import numpy as np
import pytest
from hypothesis import settings

import medppl

mpl.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _array_api_check(request, monkeypatch):
    """scikit-learn skips its check of the array API unless this variable is set."""
    if "check_array_api" in request.node.name:
        monkeypatch.setenv("SCIPY_ARRAY_API", "1")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["MEDClassifier", "BayesianSVC"])
def Classifier(request):
    return getattr(medppl, request.param)
