import matplotlib as mpl
import numpy as np
import pytest
from hypothesis import settings

import medppl

mpl.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["MEDClassifier", "BayesianSVC"])
def Classifier(request):
    return getattr(medppl, request.param)
