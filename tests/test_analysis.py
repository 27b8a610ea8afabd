"""From a raw frame to effects, priors, weights and comparisons."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import medppl


@pytest.fixture
def study(rng):
    """A frame, its outcome, and the 30 centres' true effects, whose sd is 0.8."""
    n, effects = 3000, rng.normal(0, 0.8, 30)
    age, male, centre = rng.normal(60, 10, n), rng.random(n) < 0.4, rng.integers(30, size=n)
    untested = rng.random(n) < 0.2
    frame = pd.DataFrame(
        {
            "age": age,
            "sex": np.where(male, "M", "F"),
            "centre": [f"c{k:02}" for k in centre],
            "marker": np.where(untested, np.nan, rng.normal(size=n)),
        }
    )
    log_odds = 0.05 * age - 4 + 0.7 * male + effects[centre] + 1.0 * untested
    return frame, rng.random(n) < expit(log_odds), effects


def test_effects_come_in_the_columns_own_units_and_levels_are_pooled(study):
    frame, y, effects = study
    clf = medppl.BayesianSVC().fit(frame, y)
    table = clf.summary()
    truth = pd.Series({"age": 0.05, "sex[M]": 0.7, "marker": 0, "marker[missing]": 1.0})
    assert np.max(np.abs(table["mean"] - truth).dropna() / table.sd[truth.index]) < 3
    assert table.index[:7].tolist() == [*truth.index, "intercept", "sd(centre)", "centre[c00]"]
    complete = table.loc[[*clf.coef_names_, "intercept"]]
    assert len(complete) == len(table) - 2
    # The weights that predict are at the most probable scale, and the table averages over it.
    assert (
        np.max(np.abs(complete["mean"] - np.append(clf.coef_, clf.intercept_)) / complete.sd) < 0.1
    )
    assert clf.settings_["level_sd"]["centre"] == pytest.approx(effects.std(), rel=0.25)
    levels = table.filter(like="centre[", axis=0)
    assert np.mean(np.abs(levels["mean"] - (effects - effects.mean())) < 2 * levels.sd) > 0.85


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_new_level_and_a_first_gap_widen_a_prediction(study, kernel):
    frame, y, _ = study
    clf = medppl.BayesianSVC(kernel, max_rank=150).fit(frame[:600], y[:600])
    rows = frame[:50]
    known, new, gap = (
        clf.latent_mean_and_variance(each)[1].mean()
        for each in (rows, rows.assign(centre="new"), rows.assign(age=np.nan))
    )
    assert new > clf.settings_["level_sd"]["centre"] ** 2
    assert min(new, gap) > (known if kernel == "linear" else 0.8 * known)


def test_a_stream_whose_levels_and_gaps_come_late_ends_as_one_fit(study, Classifier):
    frame, y, _ = study
    order = np.lexsort((frame["centre"][:2000] > "c14", frame["marker"][:2000].isna()))
    clf, expected = Classifier(), Classifier().fit(frame[:2000], y[:2000])
    for rows in np.split(order, 10):
        clf.partial_fit(frame.iloc[rows], y[rows])
    assert clf.coef_names_ == expected.coef_names_
    losses = [log_loss(y[2000:], model.predict_proba(frame[2000:])) for model in (clf, expected)]
    assert losses[0] < (1.002 if Classifier is medppl.BayesianSVC else 1.15) * losses[1]


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_prior_combines_with_the_data_by_precision(study, kernel):
    frame, y = study[0][:800], study[1][:800]
    vague, informed = (
        medppl.BayesianSVC(kernel, priors={"age": prior}, max_rank=100)
        .fit(frame, y)
        .summary()
        .loc["age"]
        for prior in ((0, 10), (0.02, 0.01))
    )
    precision = vague.sd**-2 + 0.01**-2
    expected = (vague["mean"] / vague.sd**2 + 0.02 / 0.01**2) / precision
    assert informed["mean"] == pytest.approx(expected, abs=0.2 * informed.sd)
    assert informed.sd == pytest.approx(precision**-0.5, rel=0.05)


def test_priors_go_by_level_and_to_the_intercept_and_wrong_names_are_refused(study):
    frame, y, _ = study
    priors = {
        "centre": (0, 1e-4),
        "centre[c03]": (2, 1e-4),
        "sex": (-1, 1e-4),
        "intercept": (-3, 1e-4),
    }
    means = medppl.BayesianSVC(priors=priors).fit(frame, y).summary()["mean"]
    assert_allclose(
        means[["centre[c02]", "centre[c03]", "sex[M]", "intercept"]], [0, 2, -1, -3], atol=1e-3
    )
    for wrong, message in [
        ({"Age": (0, 1)}, "'age'"),
        ({"sex[F]": (0, 1)}, "sex"),
        ({"age": (0, 0)}, "sd"),
    ]:
        with pytest.raises(ValueError, match=message):
            medppl.BayesianSVC(priors=wrong).fit(frame, y)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_weight_is_so_many_copies_of_its_row(rng, kernel):
    (X, y), counts = blobs(rng, 150, 3), rng.integers(4, size=150)
    weighted = medppl.BayesianSVC(kernel).fit(X, y, sample_weight=counts)
    repeated = medppl.BayesianSVC(kernel).fit(np.repeat(X, counts, 0), np.repeat(y, counts))
    assert_allclose(weighted.predict_interval(X), repeated.predict_interval(X), atol=1e-6)
    assert weighted.log_evidence_ == pytest.approx(repeated.log_evidence_)


@pytest.mark.parametrize("class_weight", ["balanced", {True: 3.0}])
def test_class_weights_follow_scikit_learn(rng, class_weight):
    X = rng.normal(size=(4000, 2))
    y = rng.random(4000) < expit(X[:, 0] - 2)
    ours, peer = (
        M(class_weight=class_weight).fit(X, y) for M in (medppl.BayesianSVC, LogisticRegression)
    )
    assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=0.01)


def test_compare_ranks_models_and_refuses_other_labels(study):
    frame, y, _ = study
    without = make_pipeline(
        FunctionTransformer(lambda X: X.drop(columns="centre")), medppl.BayesianSVC()
    )
    models = {"without": without.fit(frame, y), "pooled": medppl.BayesianSVC().fit(frame, y)}
    table = medppl.compare(models)
    assert table.index.tolist() == ["pooled", "without"]
    assert -table.elpd_diff["without"] > 4 * table.dse["without"] > 0
    assert models["pooled"].log_evidence_ > without[-1].log_evidence_
    for other, message in [
        (medppl.BayesianSVC().fit(frame, ~y), "different labels"),
        (medppl.BayesianSVC(memory_mb=0.05).fit(frame, y), "memory_mb"),
    ]:
        with pytest.raises(ValueError, match=message):
            medppl.compare(models | {"other": other})


@pytest.mark.parametrize("clf", [medppl.MEDClassifier(), medppl.BayesianSVC(margin="exponential")])
def test_a_model_without_a_likelihood_names_the_one_that_has_it(rng, clf):
    X, y = blobs(rng, 60, 2)
    clf.fit(X, y)
    for ask in (
        clf.summary,
        lambda: clf.predict_interval(X),
        lambda: clf.log_evidence_,
        lambda: medppl.compare({"a": clf}),
    ):
        with pytest.raises(ValueError, match=r'BayesianSVC.*margin="logistic"'):
            ask()


def test_effects_of_many_classes_are_measured_against_the_first(rng):
    X = rng.normal(size=(3000, 2))
    y = np.argmax(np.outer(X[:, 0], [0, 1, 2]) + rng.gumbel(size=(3000, 3)), axis=1)
    table = medppl.BayesianSVC().fit(X, y).summary().xs("x0", level=1)
    assert np.max(np.abs(table["mean"] - [1, 2]) / table.sd) < 3
    assert table.sd.max() < 0.09


def test_a_column_that_never_varied_has_no_estimate(rng):
    X, y = blobs(rng, 100, 2)
    frame = pd.DataFrame(X).assign(k=1, gap=np.nan)
    table = medppl.BayesianSVC(priors={"k": (0, 1)}).fit(frame, y).summary()
    assert table.index[table["mean"].isna()].tolist() == ["k", "gap", "gap[missing]"]
