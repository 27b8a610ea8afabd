"""Files that each release wrote, in every form that it had, seen through public names only."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved import make_summaries, make_terms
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


def summarised(name):
    folder = FOLDER.parent / "summaries-v2"
    expected = json.loads((folder / "expected.json").read_text())[name]
    return medppl.load(folder / f"{name}.medppl"), expected


@pytest.mark.parametrize("name", make_summaries.MODELS)
def test_summary_is_of_the_model_as_it_was_saved(name, tmp_path):
    opened, expected = summarised(name)
    for clf in (opened, reopened(opened, tmp_path)):
        table = clf.summary()
        if len(clf.classes_) == 2:
            own = table.loc[expected["effects"]]
            assert_allclose(own["mean"], expected["mean"], 1e-7)
            assert_allclose(own["sd"], expected["sd"], 0.02)  # EP finds their correction again
        else:  # each class was measured against the mean of all, and is now against the first
            means = pd.Series(expected["mean"], pd.MultiIndex.from_tuples(expected["effects"]))
            contrasts = means[2] - means[0]
            assert_allclose(table.loc[2].loc[contrasts.index, "mean"], contrasts, 1e-7, 1e-9)


@pytest.mark.parametrize("name", make_summaries.MODELS)
def test_a_resumed_model_becomes_the_one_that_its_rows_give_today(name):
    resumed, _ = summarised(name)
    fresh = medppl.BayesianSVC(**resumed.get_params()).fit(**make_summaries.batch(name, seed=0))
    for clf in (resumed, fresh):
        clf.partial_fit(**make_summaries.batch(name, seed=1))
    table = fresh.summary()
    assert resumed.summary().index.equals(table.index)
    errors = (resumed.summary() - table)[["mean", "sd"]].div(table["sd"], axis=0)
    assert np.nanmax(errors.abs()) < 0.1


@pytest.mark.parametrize(
    ("name", "effect"), [("first-level", "dose[low]"), ("later-level", "dose[high]")]
)
def test_a_prior_on_one_of_a_few_levels_keeps_its_meaning(name, effect):
    clf, _ = summarised(name)
    table = clf.partial_fit(**make_summaries.batch(name, seed=1)).summary()
    assert clf.pooled == ("dose",)
    assert table.loc[effect, "mean"] == pytest.approx(1.0, abs=0.3)  # its prior is N(1, 0.2²)


def test_a_prior_on_the_gaps_that_far_values_made_lapses():
    clf, _ = summarised("far-values")
    assert clf.priors == {"age": (0.0, 0.1)}
    assert "age[missing]" in clf.summary().index
    clf.partial_fit(**make_summaries.batch("far-values", seed=1))
    assert "age[missing]" not in clf.summary().index


def test_a_small_batch_refits_no_file_whose_settings_are_read_as_before():
    clf, _ = summarised("first-level")
    scales = clf.settings_["level_sd"]
    rows = make_summaries.batch("first-level", seed=0)
    clf.partial_fit(rows["X"][:1], rows["y"][:1])
    assert clf.settings_["level_sd"] == scales


@pytest.mark.parametrize("name", make_terms.MODELS)
def test_a_file_of_format_3_gives_what_it_gave_and_resumes(name):
    folder = FOLDER.parent / "terms-v3"
    expected = json.loads((folder / "expected.json").read_text())[name]
    clf = medppl.load(folder / f"{name}.medppl")
    X = make_terms.rows_to_predict(name)
    assert_allclose(clf.predict_proba(X), expected["probabilities"], 1e-7)
    assert clf.history_.to_dict("list") == expected["history"]
    clf.partial_fit(**make_terms.batch(name, seed=50, n=10))
    assert 0 < np.abs(clf.predict_proba(X) - expected["probabilities"]).mean() < 0.1
