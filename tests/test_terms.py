"""Each kind of term, against the truth or a peer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit, logit

import medppl
from medppl.stream import review
from medppl.stream.conditioned import Conditioned
from medppl.terms import building
from medppl.terms.gaps import Imputation

pytestmark = pytest.mark.filterwarnings("ignore:Cells far beyond")


def outcome(rng, log_odds):
    return np.asarray(log_odds) > rng.logistic(size=len(log_odds))


def maximum_likelihood(X, y):
    """Logistic regression by Newton's method: the estimates and their errors, intercept last."""
    X = np.column_stack([X, np.ones(len(y))]).astype(float)
    weights = np.zeros(X.shape[1])
    for _ in range(25):
        p = expit(X @ weights)
        information = (X.T * p * (1 - p)) @ X
        weights += np.linalg.solve(information, X.T @ (y - p))
    return weights, np.sqrt(np.linalg.inv(information).diagonal())


def assert_agrees(table, X, y):
    estimates, errors = maximum_likelihood(X, np.asarray(y))
    assert np.abs((table["mean"] - estimates) / errors).max() < 0.25
    assert_allclose(table["sd"], errors, rtol=0.05)


@pytest.fixture
def trial(rng):
    arms = ["placebo", "low", "high"]
    X = pd.DataFrame({"arm": pd.Categorical(rng.choice(arms, 3000), arms)})
    X["sex"] = rng.choice(["F", "M"], 3000)
    X["age"] = rng.normal(60, 10, 3000)
    is_high = X.arm == "high"
    return X, outcome(rng, is_high * (-1 + 0.8 * (X.sex == "M")) + 0.04 * (X.age - 60))


def visits(rng, n_patients, slope_sd=0.0):
    patient = np.repeat(np.arange(n_patients), 8)
    X = pd.DataFrame({"drug": patient % 2, "time": np.tile(np.arange(8.0), n_patients)})
    slopes = rng.normal(0.2, slope_sd, n_patients)[patient]
    y = outcome(rng, rng.normal(0, 1.5, n_patients)[patient] + slopes * (X.time - 3.5))
    return X.assign(patient=pd.Categorical(patient)), y


def test_a_few_levels_are_each_compared_with_the_first(trial):
    X, y = trial
    table = medppl.BayesianSVC().fit(X, y).summary()
    assert list(table.index) == ["arm[low]", "arm[high]", "sex[M]", "age", "intercept"]
    assert_agrees(table, np.c_[X.arm == "low", X.arm == "high", X.sex == "M", X.age], y)
    assert "arm[placebo], sex[F]" in repr(table)


def test_a_prior_on_an_arm_is_one_on_its_effect(trial):
    plain = medppl.BayesianSVC().fit(*trial).summary().loc["arm[high]"]
    found = medppl.BayesianSVC(priors={"arm[high]": (0, 0.1)}).fit(*trial).summary()
    share = 0.1**2 / (0.1**2 + plain["sd"] ** 2)
    assert found.loc["arm[high]", "mean"] == pytest.approx(share * plain["mean"], abs=0.01)


def test_a_prior_on_a_level_without_rows_holds_unless_that_level_is_first(rng):
    X = pd.DataFrame({"g": pd.Categorical(rng.choice(list("bcd"), 600), list("abcde"))})
    y = outcome(rng, 1.0 * (X.g == "b"))
    clf = medppl.BayesianSVC(priors={"g[e]": (2, 0.01)}).fit(X, y)
    scores = clf.decision_function(pd.DataFrame({"g": ["b", "e"]}))
    assert scores[1] - scores[0] == pytest.approx(2, abs=1e-6)
    with pytest.raises(ValueError, match="against the first"):
        medppl.BayesianSVC(priors={"g[a]": (2, 0.1)}).fit(X, y)


@pytest.mark.parametrize(("n_levels", "is_pooled"), [(5, False), (6, True)])
def test_six_levels_are_pooled_and_pooled_overrules_the_count(rng, n_levels, is_pooled):
    numbers = 10 * rng.integers(n_levels, size=400)
    X, y = pd.DataFrame({"site": pd.Categorical(numbers)}), rng.random(400) < 0.5
    assert ("sd(site)" in medppl.BayesianSVC().fit(X, y).summary().index) == is_pooled
    assert "sd(site)" not in medppl.BayesianSVC(pooled=[]).fit(X, y).summary().index
    named = medppl.BayesianSVC(pooled=["site"]).fit(X, y).summary()
    assert list(named.index[:4]) == ["intercept", "sd(site)", "site[0]", "site[10]"]
    as_numbers = medppl.BayesianSVC(pooled=["site"]).fit(X.astype(int), y).summary()
    pd.testing.assert_frame_equal(as_numbers, named, atol=0.01)


def test_interactions_are_products_with_the_reference_level_and_the_mean_at_zero(trial):
    X, y = trial
    clf = medppl.BayesianSVC(interactions=[("arm", "sex"), ("sex", "age")]).fit(X, y)
    low, high, male = X.arm == "low", X.arm == "high", X.sex == "M"
    products = np.c_[low * male, high * male, male * (X.age - X.age.mean())]
    table = clf.summary()
    assert list(table.index[4:7]) == ["arm[low]:sex[M]", "arm[high]:sex[M]", "sex[M]:age"]
    assert_agrees(table, np.c_[low, high, male, X.age, products], y)
    coded = medppl.BayesianSVC(interactions=[("arm", "sex"), ("sex", "age")])
    assert_allclose(coded.fit(X.assign(sex=1 * male), y).summary(), table, atol=0.01)


def test_each_level_gets_a_slope_of_its_own(rng):
    X, y = visits(rng, 600, slope_sd=0.4)
    table = medppl.BayesianSVC(interactions=[("patient", "time")]).fit(X, y).summary()
    for name, truth in {"time": 0.2, "sd(patient)": 1.5, "sd(patient:time)": 0.4}.items():
        assert abs(table.loc[name, "mean"] - truth) < 3 * table.loc[name, "sd"] < truth
    assert "patient[7]:time" in table.index


def test_a_curve_is_found_and_goes_on_as_a_line_in_a_widening_band(rng):
    x = rng.uniform(-2, 2, (4000, 1))
    clf = medppl.BayesianSVC(smooth=[0]).fit(x, outcome(rng, np.sin(2.5 * x[:, 0])))
    grid = np.linspace(-1.9, 1.9, 30)[:, None]
    mean, variance = clf.latent_mean_and_variance(grid)
    assert np.abs((mean - np.sin(2.5 * grid[:, 0])) / np.sqrt(variance)).max() < 3.5
    assert np.sqrt(variance).mean() < 0.15
    mean, variance = clf.latent_mean_and_variance(np.array([[2.0], [3], [4], [9], [10]]))
    assert mean[4] - mean[3] == pytest.approx(mean[1] - mean[0])
    assert np.all(np.diff(variance) > 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"smooth": ["aeg"]}, r"smooth names 'aeg'.*nearest are \['age'"),
        ({"pooled": "arms"}, r"pooled names 'arms'.*nearest are \['arm'"),
        ({"interactions": [("arm", "Sex")]}, r"nearest are \['sex'"),
        ({"interactions": ("arm", "sex")}, "list of pairs"),
        ({"interactions": [("age", "age")]}, "with itself"),
        ({"interactions": [("arm", "sex")], "pooled": ["arm", "sex"]}, "both pooled"),
        ({"smooth": ["sex"]}, "holds levels"),
        ({"smooth": ["age"], "kernel": "rbf"}, "kernel"),
    ],
)
def test_a_term_that_cannot_be_is_refused(trial, settings, message):
    with pytest.raises(ValueError, match=message):
        medppl.BayesianSVC(**settings).fit(*trial)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_stream_of_every_term_with_gaps_new_levels_and_a_wider_range_ends_as_one_fit(
    rng, n_classes
):
    X, _ = visits(rng, 100)
    X["age"] = np.sort(rng.uniform(20, 80, 800))
    X["arm"] = pd.Series(rng.choice(list("abc"), 800)).mask(rng.random(800) < 0.1)
    scores = np.outer(np.sin(X.age / 10) + rng.normal(size=100)[X.patient], np.arange(n_classes))
    y = np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
    X["age"] = X.age.mask(rng.random(800) < 0.1)
    settings = {"smooth": ["age"], "interactions": [("arm", "drug"), ("patient", "time")]}
    whole = medppl.BayesianSVC(**settings).fit(X, y).summary()
    stream = medppl.BayesianSVC(**settings)
    for rows in np.array_split(np.arange(800), 25):
        stream.partial_fit(X.iloc[rows], y[rows], classes=range(n_classes))
    found = stream.summary()
    shared = [name for name in whole.index if "s(age)" not in str(name)]
    gaps = (found.loc[shared, "mean"] - whole.loc[shared, "mean"]) / whole.loc[shared, "sd"]
    assert np.abs(gaps).max() < 0.5
    assert_allclose(found.loc[shared, "sd"], whole.loc[shared, "sd"], rtol=0.15)


@pytest.mark.parametrize("weighted", [False, True])
def test_eliminating_the_pooled_block_changes_no_effect(rng, monkeypatch, weighted):
    X, y = visits(rng, 60)
    weights = rng.uniform(0.5, 2, len(y)) if weighted else None
    eliminated = medppl.BayesianSVC().fit(X, y, sample_weight=weights)
    monkeypatch.setattr(building, "DENSE_LEVELS", 1000)
    full = medppl.BayesianSVC().fit(X, y, sample_weight=weights)
    assert type(eliminated.state_.posterior) is not type(full.state_.posterior)
    assert_allclose(eliminated.predict_proba(X), full.predict_proba(X), atol=1e-3)
    found, expected = eliminated.summary(), full.summary()
    assert np.abs((found - expected).div(expected["sd"], axis=0).iloc[:4]).max(axis=None) < 0.12


def test_a_treatments_sd_among_thousands_of_patients_is_that_of_their_means(rng):
    X, y = visits(rng, 3100)
    found = medppl.BayesianSVC().fit(X, y).summary()
    # Its least possible value, were each patient's own log odds known; and lme4's, 0.062.
    assert 1.5 * np.sqrt(4 / 3100) < found.loc["drug", "sd"] == pytest.approx(0.062, rel=0.06)


def test_new_patients_do_not_force_a_refit(rng, monkeypatch):
    X, y = visits(rng, 400)
    clf = medppl.BayesianSVC().fit(X[:2400], y[:2400])
    with monkeypatch.context() as patch:
        patch.setattr(Conditioned, "_afresh", None)
        for start in range(2400, 3200, 40):
            clf.partial_fit(X[start : start + 40], y[start : start + 40])
    whole = medppl.BayesianSVC().fit(X, y)
    assert np.abs(clf.predict_proba(X) - whole.predict_proba(X)).max() < 0.03
    found, expected = clf.summary(), whole.summary()
    assert np.abs((found - expected).div(expected["sd"], axis=0)).max(axis=None) < 0.15


def test_gaps_that_depend_on_other_columns_get_their_true_expectation(rng):
    covariance = np.array([[1, 0.7, 0.3], [0.7, 1, 0.5], [0.3, 0.5, 1]])
    X = rng.multivariate_normal([1, 2, 3], covariance, 20_000)
    X[(X[:, 0] > 1) & (rng.random(20_000) < 0.7), 1] = np.nan
    X[rng.random(20_000) < 0.2, 2] = np.nan
    model = Imputation.fitted(X, np.ones(20_000))
    assert_allclose(model.mean, [1, 2, 3], atol=0.03)
    assert_allclose(model.covariance, covariance, atol=0.04)
    rows = np.array([[2, np.nan, np.nan], [np.nan, np.nan, np.nan]])
    model.fill(rows)
    assert_allclose(rows, [[2, 2.7, 3.3], [1, 2, 3]], atol=0.05)


def test_a_real_top_dose_keeps_its_risk_and_so_do_the_doses_below_it(rng):
    dose = rng.choice([0.0, 5, 500], 4000, p=[0.6, 0.3, 0.1])
    clf = medppl.BayesianSVC().fit(dose[:, None], outcome(rng, 0.006 * dose - 1.5))
    new = np.array([250, 400, 499, 500.0])
    assert_allclose(logit(clf.predict_proba(new[:, None])[:, 1]), 0.006 * new - 1.5, atol=0.35)


def test_very_high_values_that_all_had_the_event_have_a_high_and_continuous_risk(rng):
    X, y = rng.uniform(1, 14, (3000, 1)), outcome(rng, np.full(3000, -3))
    X[:6, 0], y[:6] = [850, 1400, 2500, 3200, 3300, 4000], True
    risk = medppl.BayesianSVC().fit(X, y).predict_proba([[2499], [2500], [2501]])[:, 1]
    assert risk.min() > 0.8
    assert np.ptp(risk) < 0.001


def test_sentinels_of_several_sizes_leave_the_slope_and_get_their_own_risks(rng):
    age = rng.normal(60, 10, 6000)
    y = outcome(rng, 0.08 * (age - 60))
    age[:300], age[300:600], age[600:900] = 999, 99_999, -999
    y[:300], y[300:600] = rng.random(300) < 0.1, rng.random(300) < 0.9
    clf = medppl.BayesianSVC().fit(age[:, None], y)
    assert_agrees(clf.summary().loc[["x0", "intercept"]], age[900:], y[900:])
    risks = clf.predict_proba([[999], [99_999], [-999]])[:, 1]
    assert_allclose(risks, y[:900].reshape(3, -1).mean(axis=1), atol=0.01)


def test_wide_sparse_rows_have_the_sds_of_the_same_rows_held_densely(rng, monkeypatch):
    X = sparse.random_array((150, 60), density=0.2, rng=rng, format="csr")
    y = outcome(rng, X @ rng.normal(size=60))
    settings = {"prior_sd": 1.0, "standardize": False}
    wide = medppl.BayesianSVC(max_rank=10, **settings).fit(X, y)
    full = medppl.BayesianSVC(**settings).fit(X.toarray(), y)
    assert_allclose(wide.summary(), full.summary(), atol=0.05)
    monkeypatch.setattr(review, "SPANNED_ROWS", 100)
    with pytest.raises(ValueError, match="true sds and intervals only up to"):
        wide.fit(X, y).predict_interval(X)
