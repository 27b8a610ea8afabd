"""`summary` holds fixed truths in repeated studies, and says what its log odds are of."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_expit, softmax
from scipy.stats import norm

import medppl
from medppl.ep import posteriors
from medppl.stream import review


def outcome(rng, log_odds):
    return np.asarray(log_odds) > rng.logistic(size=len(log_odds))


def strong_effect(rng):
    X = np.c_[rng.integers(2, size=400), rng.normal(size=(400, 20))]
    return medppl.BayesianSVC().fit(X, outcome(rng, -2.5 * X[:, 0] - 1)), -2.5


def null_treatment(rng):
    Z = rng.normal(size=(500, 30))
    X = np.c_[outcome(rng, 2.25 * Z[:, 0]), Z]
    return medppl.BayesianSVC().fit(X, outcome(rng, 1.5 * Z[:, 0])), 0.0


def missing_confounder(rng):
    z = rng.normal(size=1500)
    X = np.c_[outcome(rng, 1.5 * z), np.where(rng.random(1500) < 0.3, np.nan, z)]
    return medppl.BayesianSVC().fit(X, outcome(rng, z - 1)), 0.0


def missing_labels(rng):
    X = np.c_[rng.normal(60, 10, 900), rng.integers(2, size=900)]
    y = 1.0 * outcome(rng, 0.02 * (X[:, 0] - 60) - 1.5 * X[:, 1] + 0.5)
    y[300:] = np.nan
    return medppl.BayesianSVC().fit(X, y), 0.02


def rare_outcome(rng):
    X = rng.normal(size=(1500, 2))
    return X, outcome(rng, X[:, 0] - 3.5)


def balanced(rng):
    return medppl.BayesianSVC(class_weight="balanced").fit(*rare_outcome(rng)), 1.0


def survey(rng):
    X, y = rare_outcome(rng)
    return medppl.BayesianSVC().fit(X, y, sample_weight=1000 * rng.lognormal(0, 0.5, 1500)), 1.0


def six_clinics(rng):
    clinic = np.repeat(np.arange(6), 80)
    y = outcome(rng, 0.7 * rng.normal(size=6)[clinic] - 0.5)
    return medppl.BayesianSVC(pooled=[1]).fit(np.c_[clinic % 2, clinic], y), 0.0


@pytest.mark.parametrize(
    "study",
    [
        strong_effect,
        null_treatment,
        missing_confounder,
        missing_labels,
        balanced,
        survey,
        six_clinics,
    ],
)
def test_intervals_hold_a_fixed_effect(study):
    repeats, held, errors = 120, [], []
    for seed in range(repeats):
        clf, truth = study(np.random.default_rng(seed))
        mean, sd, lower, upper = clf.summary().iloc[0]
        held.append(lower < truth < upper)
        errors.append((mean - truth) / sd)
    assert np.mean(held) > 0.95 - 3 * np.sqrt(0.95 * 0.05 / repeats)
    assert np.std(errors) > 0.7  # or the intervals are needlessly wide


def test_six_clinics_get_the_interval_of_the_exact_average_over_their_sd(rng):
    """With 2,000 rows a clinic, each one's log odds is known to a normal error."""
    clinic = np.repeat(np.arange(6), 2000)
    y = outcome(rng, 0.7 * rng.normal(size=6)[clinic])
    clf = medppl.BayesianSVC(pooled=[1], priors={"x0": (0, 3)})
    table = clf.fit(np.c_[clinic % 2, clinic], y).summary()

    share, arm = y.reshape(6, -1).mean(axis=1), np.arange(6) % 2 - 0.5
    log_odds, noise = np.log(share / (1 - share)), 1 / (2000 * share * (1 - share))
    log_sds, effects = np.linspace(-4, 3, 300), np.linspace(-8, 8, 1601)
    log_density = norm.logpdf(log_sds, np.log(0.5))[:, None] + norm.logpdf(effects, 0, 3)
    residuals = log_odds - effects[:, None] * arm
    for k, log_sd in enumerate(log_sds):
        covariance = 25 + np.diag(noise + np.exp(2 * log_sd))
        log_density[k] -= np.vecdot(residuals @ np.linalg.inv(covariance), residuals) / 2
        log_density[k] -= np.linalg.slogdet(covariance).logabsdet / 2
    mass = softmax(log_density)
    for name, axis, values in ("x0", 0, effects), ("sd(x1)", 1, np.exp(log_sds)):
        ends = np.interp([0.025, 0.975], np.cumsum(mass.sum(axis=axis)), values)
        found = table.loc[name]
        assert_allclose(found[["lower", "upper"]], ends, atol=0.15 * found["sd"])


@pytest.mark.parametrize("events", [10, 0])
def test_an_exposure_with_one_outcome_gets_the_skewed_interval_of_its_exact_posterior(events):
    exposed = np.arange(300) < 10
    y = np.where(exposed, np.arange(300) < events, np.arange(300) % 5 == 0)
    clf = medppl.BayesianSVC(priors={"x0": (0, 3), "intercept": (0, 5)})
    found = clf.fit(exposed[:, None], y).summary().loc["x0"]

    effect, b = np.linspace(-15, 15, 1501)[:, None], np.linspace(-2.5, -0.5, 101)
    log_density = norm.logpdf(effect, 0, 3) + norm.logpdf(b, 0, 5)
    log_density += events * log_expit(effect + b) + (10 - events) * log_expit(-effect - b)
    log_density += 58 * log_expit(b) + 232 * log_expit(-b)
    ends = np.interp([0.025, 0.975], np.cumsum(softmax(log_density).sum(axis=1)), effect[:, 0])
    assert_allclose(found[["lower", "upper"]], ends, atol=0.2 * found["sd"])
    lower = clf.predict_interval([[1]])[0][0, 1]
    assert lower > 0.7 if events else lower < 0.001


@pytest.mark.parametrize("values", [[1], [1, 1, 1, 2]])
def test_a_rare_flag_or_count_without_events_is_not_significant(rng, values):
    X = np.c_[np.zeros(20_000), rng.normal(size=20_000)]
    y = outcome(rng, X[:, 1] - 4)
    X[np.flatnonzero(~y)[:20], 0] = np.resize(values, 20)
    found = medppl.BayesianSVC().fit(X, y).summary().iloc[0]
    assert -7 < found["lower"] < 0 < found["upper"]  # by quadrature, the flag's starts at -5.7
    surveyed = medppl.BayesianSVC().fit(X, y, sample_weight=rng.uniform(0.5, 2, 20_000))
    for clf in surveyed, medppl.BayesianSVC(class_weight="balanced").fit(X, y):
        found = clf.summary().iloc[0]
        assert found["lower"] < 0 < found["upper"]


def test_sampling_weights_have_no_units_and_give_the_sandwich_errors(rng):
    X = rng.normal(size=(6000, 2))
    y = outcome(rng, X[:, 0] - 1)
    weights = rng.lognormal(0, 0.7, 6000) * np.where(y, 0.2, 1)
    table = medppl.BayesianSVC().fit(X, y, sample_weight=weights).summary()
    scaled = medppl.BayesianSVC().fit(X, y, sample_weight=weights / weights.sum()).summary()
    assert_allclose(scaled, table, atol=1e-6)

    rows = np.c_[X, np.ones(6000)]
    p = expit(rows @ table["mean"])
    bread = np.linalg.inv((rows.T * weights * p * (1 - p)) @ rows)
    meat = (rows.T * (weights * (y - p)) ** 2) @ rows
    assert_allclose(table["sd"], np.sqrt(np.diag(bread @ meat @ bread)), rtol=0.04)

    stream = medppl.BayesianSVC()
    for part in np.array_split(np.arange(6000), 17):
        stream.partial_fit(X[part], y[part], sample_weight=weights[part])
    assert np.abs((stream.summary() - table).div(table["sd"], axis=0)).max(axis=None) < 0.3


@pytest.mark.parametrize("how", ["categorical", "classes"])
def test_the_event_is_the_last_declared_class_for_summary_and_priors(rng, how):
    X = pd.DataFrame({"smoker": rng.integers(2, size=2000)})
    y = np.where(outcome(rng, X.smoker - 1), "<case>", "control")
    order = ["control", "<case>"]
    data = (X, pd.Categorical(y, order)) if how == "categorical" else (X, y, order)
    clf = medppl.BayesianSVC().fit(*data)
    table = clf.summary()
    assert list(clf.classes_) == ["<case>", "control"]
    assert table.loc["smoker", "mean"] == pytest.approx(1, abs=0.3)
    assert "Log odds of '<case>' against 'control', from 2,000 labels" in repr(table.round(2))
    assert "<case>" not in table._repr_html_()
    assert_allclose(clf.summary(event="control")[["mean", "lower"]], -table[["mean", "upper"]])
    tight = medppl.BayesianSVC(priors={"smoker": (2, 0.001)}).fit(*data)
    assert tight.summary().loc["smoker", "mean"] == pytest.approx(2, abs=0.001)
    with pytest.raises(ValueError, match="event must be one of"):
        clf.summary(event="case")


@pytest.fixture
def three_classes():
    X = pd.DataFrame({"trt": np.repeat([0, 1], 3000)})
    return X, np.repeat(list("abcabc"), [1000, 1000, 1000, 2000, 500, 500])


def test_each_class_is_measured_against_the_first_and_so_is_its_prior(three_classes):
    clf = medppl.BayesianSVC().fit(*three_classes)
    assert_allclose(np.exp(clf.summary().xs("trt", level=1)["mean"]), [0.25, 0.25], rtol=0.02)
    found = clf.summary(event="a").loc["a", "trt"]
    assert np.exp(found["mean"]) == pytest.approx(4, rel=0.02)
    assert found["sd"] == pytest.approx(np.sqrt(2 / 1000 + 1 / 2000 + 1 / 500), rel=0.03)
    tight = medppl.BayesianSVC(priors={"trt": (2, 0.001)}).fit(*three_classes).summary()
    assert_allclose(tight.xs("trt", level=1)[["mean", "sd"]], [[2, 0.001]] * 2, rtol=0.02)


def test_a_large_softmax_gives_the_sds_of_a_small_one_or_refuses(rng, monkeypatch):
    X = rng.normal(size=(300, 3))
    y = np.argmax(3 * X + rng.gumbel(size=X.shape), axis=1)
    expected = medppl.BayesianSVC(prior_sd=2).fit(X, y).summary()
    monkeypatch.setattr(posteriors, "JOINT_WEIGHTS", 0)
    clf = medppl.BayesianSVC(prior_sd=2)
    assert_allclose(clf.fit(X, y).summary(), expected, atol=0.02)
    monkeypatch.setattr(review, "JOINT_WEIGHTS", 0)
    with pytest.raises(ValueError, match="True sds and intervals need"):
        clf.fit(X, y).summary()
    assert clf.score(X, y) > 0.7
