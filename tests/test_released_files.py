"""Files that 0.3.0 wrote, in every form that it had, seen through public names only."""

import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved.make_forms import RECIPES, batch, learn, rows_to_predict

import medppl

FOLDER = Path(__file__).parent / "saved" / "forms-v2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
each_file = pytest.mark.parametrize("name", RECIPES)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the typed tables hold a 999


def reopened(clf, folder):
    clf.save(folder / "model")
    return medppl.load(folder / "model")


def stream_of(name):
    clf = medppl.load(FOLDER / f"{name}.medppl")
    return clf.source if RECIPES[name].method else clf


@each_file
def test_a_file_gives_what_it_gave_and_does_when_saved_again(name, tmp_path):
    recipe = RECIPES[name]
    expected = EXPECTED[name]
    opened = medppl.load(FOLDER / f"{name}.medppl")
    for clf in (opened, reopened(opened, tmp_path)):
        assert clf.classes_.tolist() == recipe.classes
        assert_allclose(clf.predict_proba(rows_to_predict(recipe)), expected["probabilities"], 1e-7)
        source = clf.source if recipe.method else clf
        assert type(source).__name__ == recipe.classifier
        assert {key: source.get_params()[key] for key in recipe.settings} == recipe.settings
        history = source.history_[list(expected["history"])]
        assert history.to_dict("list") == expected["history"]
        if recipe.method:
            assert clf.method == recipe.method
            assert_allclose(clf.balance["mean"], expected["balance"], 1e-7)


@each_file
def test_a_stream_resumes_and_saves_again(name, tmp_path):
    recipe = RECIPES[name]
    unbroken = stream_of(name)
    resumed = stream_of(name)
    for seed in (50, 52):
        learn(unbroken, recipe, seed)
        resumed = learn(reopened(resumed, tmp_path), recipe, seed)
    X = rows_to_predict(recipe)
    assert_array_equal(resumed.predict_proba(X), unbroken.predict_proba(X))
    pd.testing.assert_frame_equal(resumed.history_, unbroken.history_, check_exact=True)
    assert len(resumed.history_) == recipe.n_batches + 2
    # Two standard errors of an accuracy on 400 rows are at most 0.05.
    assert resumed.score(*batch(recipe, seed=51, n=400)) > EXPECTED[name]["accuracy"] - 0.05
