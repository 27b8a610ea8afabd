import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from medppl import BayesianSVC, compare, sample


@pytest.fixture(scope="module")
def study():
    """Sorted by class, as case-control files are, so that the labels show no other order."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"])
    frame["ward"] = rng.choice(["north", "south", "east"], 300)
    frame["flag"] = rng.integers(2, size=300)
    frame["y"] = rng.random(300) < expit(frame.a + 0.6 * frame.b + frame.flag)
    return frame.sort_values("y", ignore_index=True)


def fitted(frame, columns, form=lambda X: X):
    return BayesianSVC().fit(form(frame[columns]), frame["y"].to_numpy())


def reordered(frame):
    return frame.sample(frac=1, random_state=0).sort_values("y", kind="stable")


def assert_same_table(one, other):
    assert list(one.index) == list(other.index)
    assert_allclose(one, other, rtol=0.01, atol=0.01)


FORMS = {
    "index": lambda X: X,
    "index reset": lambda X: X.reset_index(drop=True),
    "index repeats": lambda X: X.set_axis([0] * len(X)),
    "polars": pl.from_pandas,
    "array": lambda X: X.to_numpy(),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    ("few", "many"),
    [(["a"], ["b", "a"]), (["a", "ward"], ["ward", "b", "a"]), (["a", "flag"], ["a", "b"])],
)
def test_rows_in_two_orders_give_the_table_of_one_order(study, form, few, many):
    first = fitted(study, few, form)
    expected = compare({"few": first, "many": fitted(study, many, form)})
    found = compare({"few": first, "many": fitted(reordered(study), many, form)})
    assert_same_table(found, expected)


@pytest.mark.parametrize(
    ("few", "many", "form"),
    [
        (["a"], ["b"], FORMS["index"]),
        (["ward", "flag"], ["ward", "flag", "a"], FORMS["index reset"]),
        (["a"], ["a", "b"], lambda X: sparse.csr_array(X.to_numpy())),
    ],
    ids=["no shared column", "tied rows", "sparse"],
)
def test_other_tables_are_paired_in_any_order_of_the_classes(study, few, many, form):
    first = fitted(study, few, form)
    expected = compare({"few": first, "many": fitted(study, many, form)})
    for frame in (reordered(study), study.sample(frac=1, random_state=1)):
        assert_same_table(compare({"few": first, "many": fitted(frame, many, form)}), expected)


def test_rows_are_paired_through_a_scaler_and_a_frozen_pipeline(study):
    other = reordered(study)
    scaled = make_pipeline(StandardScaler(), BayesianSVC()).fit(other[["a", "b"]], other.y)
    first = fitted(study, ["a"])
    expected = compare({"a": first, "ab": fitted(study, ["a", "b"])})
    assert_same_table(compare({"a": first, "ab": FrozenEstimator(scaled)}), expected)


@pytest.mark.parametrize(
    ("few", "many", "form"),
    [(["flag", "a"], ["flag", "b"], "index reset"), (["flag"], ["flag", "b"], "array")],
)
def test_rows_that_cannot_be_paired_are_refused_until_they_have_one_order(study, few, many, form):
    first = fitted(study, few, FORMS[form])
    with pytest.raises(ValueError, match="in two orders"):
        compare({"few": first, "many": fitted(reordered(study), many, FORMS[form])})
    assert len(compare({"few": first, "many": fitted(study, many, FORMS[form])})) == 2


def test_different_flags_with_the_same_counts_are_not_taken_for_one(study):
    frame = study.assign(other=reordered(study)["flag"].to_numpy())
    table = compare({name: fitted(frame, [name]) for name in ("flag", "other")})
    assert_allclose(table["elpd_diff"], 0, atol=1e-3)
    assert table["dse"].max() > 1


def test_the_table_is_arvizs(study):
    models = {"b": fitted(study, ["b"]), "both": fitted(study, ["a", "flag"])}
    ours = compare(models)
    draws = {k: sample(clf, "exact", draws=500, log_likelihood=True) for k, clf in models.items()}
    theirs = az.compare(draws, round_to="none")
    assert list(ours.index) == list(theirs.index) == ["both", "b"]
    for name in ("rank", "elpd_diff", "dse", "p_worse", "elpd", "se", "weight"):
        assert_allclose(ours[name], theirs[name], rtol=0.03, atol=0.02, err_msg=name)
    assert ours["elpd_loo"].equals(ours["elpd"])
    for is_relative, column in [(True, "elpd_diff"), (False, "elpd")]:
        az.plot_compare(ours, relative_scale=is_relative)
        points = plt.gca().collections[-1].get_offsets()
        assert_allclose(points[:, 0], ours[column])
        plt.close("all")
