import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_mean, blobs, stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.inspection import DecisionBoundaryDisplay, partial_dependence, permutation_importance
from sklearn.metrics import RocCurveDisplay, log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import medppl
from medppl.adaptation import adapted as adapted_module
from medppl.adaptation.adapted import AdaptedClassifier
from medppl.adaptation.laplace import Approximation
from medppl.adaptation.reference import ReferenceSample
from medppl.adaptation.source import Source
from medppl.datasets import two_gaussians
from medppl.models.drift import drift_model


def adapted(shift, clf=None, method="posterior", **settings):
    clf = (clf or medppl.BayesianSVC()).fit(shift.X, shift.y)
    return clf, medppl.adapt(clf, shift.X_new, method, **settings)


def first(y, count):
    return np.where(np.arange(len(y)) < count, y, np.nan)


def covers(result, label, share):
    return result.balance.loc[label, "2.5%"] <= share <= result.balance.loc[label, "97.5%"]


@pytest.fixture(scope="module")
def split():
    """Too few rows to tell an offset from a new balance, so two readings keep some weight."""
    shift = two_gaussians(offset=(1.5, 0), balance=0.7, n_new=30, seed=1)
    return shift, *adapted(shift)


@pytest.mark.parametrize(
    "change",
    [
        {"balance": 0.9},
        {"offset": 5},
        {"offset": (3, 0)},
        {"gain": 0.5},
        {"offset": -2, "balance": 0.9},  # one class laid exactly over the other
        {"offset": (3, 1), "gain": 1.5, "balance": 0.2},
    ],
)
def test_it_nears_a_model_trained_on_the_targets_labels(change):
    shift = two_gaussians(n=2000, n_new=2000, **change)
    _, result = adapted(shift)
    oracle = medppl.BayesianSVC().fit(*shift[2:])
    assert result.score(*shift[2:]) > oracle.score(*shift[2:]) - 0.015
    assert result.distance_after < result.distance_before / 5
    assert covers(result, 1, shift.y_new.mean())
    assert np.ptp(result.balance.loc[1]) < 0.2
    assert result.modes["r_hat"][0] < 1.01


def test_the_draws_agree_with_nuts_on_the_numpyro_model(monkeypatch):
    sampled, proposals = [], Approximation.proposals

    def recorded(mode, count, *others):
        if count > 4000:
            sampled.append(mode)
        return proposals(mode, count, *others)

    monkeypatch.setattr(Approximation, "proposals", recorded)
    shift = two_gaussians(offset=(2, 0), balance=0.25, n_new=400)
    ours = adapted(shift, y=first(shift.y_new, 5))[1].idata["posterior"]
    arguments = sampled[0].arguments._asdict()
    exact = medppl.sample_model(drift_model, arguments, draws=2000, warmup=200, chains=2)
    for name in ("gain", "balance"):
        theirs = exact["posterior"][name].to_numpy().reshape(ours[name].shape)
        assert_mean(ours[name].to_numpy() - theirs, 0)
        assert_allclose(ours[name].std(("chain", "draw")), theirs.std(axis=(0, 1)), rtol=0.12)


def test_without_drift_the_probabilities_stay(Classifier):
    shift = two_gaussians()
    clf, result = adapted(shift, Classifier())
    assert result.modes.loc[0, ["drift", "balance"]].tolist() == ["none", "same"]
    assert_allclose(result.predict_proba(shift.X_new), clf.predict_proba(shift.X_new), atol=0.03)


@pytest.mark.parametrize(("rows", "balance"), [(1, 0.5), (8, 0.5), (40, 0.1), (300, 0.0)])
def test_it_does_no_harm_and_covers_the_balance(rows, balance):
    clf, changes, covered = medppl.BayesianSVC().fit(*two_gaussians()[:2]), [], []
    for seed in range(4):
        *_, X, y = two_gaussians(seed=seed + 1, n_new=rows, balance=balance)
        result = medppl.adapt(clf, X)
        changes.extend(1.0 * (result.predict(X) == y) - (clf.predict(X) == y))
        covered.append(covers(result, 1, balance))
    assert np.sum(changes) >= -1
    assert all(covered)


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_a_target_of_one_class_is_not_cut_in_two(seed):
    X, y = load_breast_cancer(return_X_y=True)
    train, rest = np.split(np.random.default_rng(seed).permutation(len(y)), [300])
    new = rest[y[rest] == 0]
    clf = medppl.BayesianSVC().fit(X[train], y[train])
    result = medppl.adapt(clf, X[new])
    assert result.score(X[new], y[new]) >= clf.score(X[new], y[new])
    assert covers(result, 0, 1.0)


@pytest.mark.filterwarnings("ignore:Column .x0. has cells")
@pytest.mark.parametrize("dirt", ["a useless column moves", "one cell is wild"])
def test_what_the_score_ignores_is_no_evidence_of_drift(rng, dirt):
    def draw(n, share):
        y = rng.random(n) < share
        return rng.normal(size=(n, 5)) + np.outer(2 * y - 1, np.eye(5)[0]), y * 1

    clf, (X, y) = medppl.BayesianSVC().fit(*draw(2000, 0.5)), draw(1000, 0.1)
    X[(slice(None), -1) if "useless" in dirt else (0, 0)] += 3 if "useless" in dirt else 1e6
    result = medppl.adapt(clf, X)
    assert result.score(X, y) > clf.score(X, y) + 0.05
    assert abs(result.balance.loc[1, "mean"] - 0.1) < 0.05


def test_a_column_that_the_new_site_never_measures_does_no_harm(rng):
    (X, y), (X_new, y_new) = blobs(rng, 300, 2, 1.5), blobs(rng, 300, 2, 1.5)
    clf, X_new[:, 0] = medppl.BayesianSVC().fit(X, y), np.nan
    assert medppl.adapt(clf, X_new).score(X_new, y_new) > clf.score(X_new, y_new) - 0.02


def test_the_interval_reaches_one_among_ten_classes():
    X, y = load_digits(return_X_y=True)
    train, rest = np.split(np.random.default_rng(0).permutation(len(y)), [400])
    clf = medppl.BayesianSVC().fit(X[train], y[train])
    result = medppl.adapt(clf, X[rest[y[rest] == 9]])
    assert all(covers(result, digit, digit == 9) for digit in range(10))
    assert result.balance.loc[9, "mean"] > 0.95


def test_labels_settle_two_readings_that_the_probabilities_show(rng):
    # One heap between the classes, and a column that has moved: it could be either class.
    clf = medppl.BayesianSVC().fit(*two_gaussians()[:2])
    X = rng.normal((3, -1), 1, (300, 2))
    unsure = medppl.adapt(clf, X)
    lower, upper = unsure.predict_interval(X)
    assert 0.05 < np.median(unsure.predict_proba(X)[:, 1]) < 0.95
    assert np.median(upper - lower) > 0.9
    for label in (0, 1):
        settled = medppl.adapt(clf, X, y=first(np.full(300, label), 5))
        assert np.median(settled.predict_proba(X)[:, label]) > 0.95


def test_labels_of_the_larger_class_do_not_drown_the_smaller():
    shift = two_gaussians(offset=-2, balance=0.9)
    assert adapted(shift, y=first(shift.y_new, 5))[1].score(*shift[2:]) > 0.95


def test_labels_move_the_weights(rng):
    X = rng.normal(size=(1400, 3))
    chances = 1 / (1 + np.exp(-3 * np.where(np.arange(1400) < 700, X[:, 0], X[:, 1])))
    y = (rng.random(1400) < chances) * 1  # the rows look the same, and another column matters
    clf, X, y = medppl.BayesianSVC().fit(X[:700], y[:700]), X[700:], y[700:]
    result = medppl.adapt(clf, X, y=first(y, 100))
    assert clf.score(X, y) < 0.6 < 0.78 < result.score(X[100:], y[100:])
    assert log_loss(y[100:], result.predict_proba(X[100:])) < 0.45


def test_intervals_hold_the_true_risk_and_include_the_drift():
    held = []
    for seed in range(4):
        shift = two_gaussians(offset=(3, 0), n_new=100, seed=seed)
        clf, result = adapted(shift)
        truth = 1 / (1 + np.exp(4 - 2 * (shift.X_new - (3, 0)).sum(axis=1)))
        lower, upper = (each[:, 1] for each in result.predict_interval(shift.X_new))
        held.append(np.mean((lower <= truth) & (truth <= upper)))
        undrifted = np.diff(clf.predict_interval(shift.X_new - (3, 0)), axis=0)
        assert np.mean(upper - lower) > 1.5 * undrifted.mean()
    assert np.mean(held) > 0.9


def test_a_kernel_model_recovers_from_a_shift(Classifier):
    shift = two_gaussians(n=300, offset=(6, 2))
    clf, result = adapted(shift, Classifier("rbf"))
    assert clf.score(*shift[2:]) < 0.7
    assert result.score(*shift[2:]) > 0.89


@pytest.mark.parametrize("method", ["posterior", "descent", "boost"])
def test_three_classes(rng, method):
    def draw(n, balance):
        y = rng.choice(3, n, p=balance)
        return rng.normal(size=(n, 4)) + 3.5 * np.eye(4)[y], np.array(list("abc"))[y]

    clf = medppl.BayesianSVC().fit(*draw(900, [1 / 3] * 3))
    balance = [0.6, 0.3, 0.1] if method == "posterior" else [1 / 3] * 3
    X, y = draw(900, balance)
    X += [-2, 2, 0, 1]
    labels = np.where(np.arange(900) < 3, y, None) if method == "posterior" else None
    result = medppl.adapt(clf, X, method, y=labels, draws=400)
    assert result.score(X, y) > max(0.93, clf.score(X, y) + 0.1)
    assert_allclose(result.balance["mean"], balance, atol=0.06)
    lower, upper = result.predict_interval(X[:50])
    chances = result.predict_proba(X[:50])
    assert np.all((lower - 0.01 < chances) & (chances < upper + 0.01))  # a mean may be in a tail


def test_descent_follows_an_offset_and_boosting_survives_a_new_balance():
    moved, skewed = two_gaussians(offset=1), two_gaussians(case=3)
    assert adapted(moved, method="descent")[1].score(*moved[2:]) > 0.9
    plain, boosted = (adapted(skewed, method=method)[1] for method in ("descent", "boost"))
    assert plain.score(*skewed[2:]) < 0.85
    assert min(boosted.score(*skewed[2:]), boosted.last.score(*skewed[2:])) > 0.85
    assert plain.last is plain.modes is plain.idata is None


@pytest.mark.parametrize("method", ["posterior", "descent", "boost"])
def test_it_saves_and_pickles_and_leaves_the_original_alone(Classifier, method, tmp_path):
    X, y, X_new, y_new = two_gaussians(n=300, offset=1, n_new=300)
    clf = stream(Classifier(), X, y, 100, classes=[0, 1])
    before = clf.predict_proba(X_new)
    result = medppl.adapt(clf, X_new, method, y=first(y_new, 5 * (method == "posterior")))
    chances = result.predict_proba(X_new)
    assert_array_equal(clf.predict_proba(X_new), before)
    clf.fit(X, 1 - y)
    result.save(tmp_path / "model")
    for same in (result, medppl.load(tmp_path / "model"), pickle.loads(pickle.dumps(result))):
        assert_array_equal(same.predict_proba(X_new), chances)
        assert repr(same) == repr(result)
        assert (same.last is None) == (method != "boost")
    assert_array_equal(result.predict(X_new), chances.argmax(axis=1))
    mean, variance = result.latent_mean_and_variance(X_new)
    assert np.mean((mean > 0) == result.predict(X_new)) > 0.97
    assert variance.min() > 0


def test_arrays_that_do_not_suit_the_model_are_refused(split):
    with pytest.raises(ValueError, match="does not suit"):
        AdaptedClassifier.from_arrays(split[1], {"sizes": np.ones(3), "method": np.array("boost")})


def test_sample_gives_the_modes_in_proportion(split):
    shift, _, result = split
    draws = medppl.sample(result, X=shift.X_new)["posterior"]
    assert result.modes["weight"][1] > 0.1
    assert_allclose(
        np.bincount(draws["mode"].values.ravel()) / 4000, result.modes.weight, atol=1e-3
    )
    assert_mean(draws["probability"], result.predict_proba(shift.X_new), limit=6)
    mean, variance = result.latent_mean_and_variance(shift.X_new)
    assert_mean(draws["score"], mean)
    assert_allclose(draws["score"].var(("chain", "draw")), variance, rtol=0.15)
    assert len(result.mode_idata) == len(result.modes)
    assert result.idata["posterior"]["balance"].shape == (4, 1000, 2)


def test_scikit_learn_takes_it_as_a_classifier(split):
    (*_, X, y), _, result = split
    assert RocCurveDisplay.from_estimator(result, X, y).roc_auc > 0.9
    assert np.ptp(DecisionBoundaryDisplay.from_estimator(result, X, grid_resolution=9).response) > 1
    assert np.all(np.diff(partial_dependence(result, X, [0], grid_resolution=5)["average"]) > 0)
    assert permutation_importance(result, X, y, random_state=0).importances_mean.min() > 0
    assert_array_equal(make_pipeline(result).predict(X), result.predict(X))
    assert_array_equal(clone(result).fit(X).predict_proba(X), result.predict_proba(X))


def test_the_figure_shows_the_target_moved_onto_the_reference():
    _, result = adapted(two_gaussians(offset=2))
    before, after = medppl.plots.score_densities(result).lines
    means = [np.average(each.get_xdata(), weights=each.get_ydata()) for each in (before, after)]
    assert_allclose(means, [8, 0], atol=1)


def test_a_pipeline_comes_back_as_one():
    X, y, X_new, y_new = two_gaussians(offset=(3, 0))
    result = medppl.adapt(make_pipeline(StandardScaler(), medppl.BayesianSVC()).fit(X, y), X_new)
    assert result.score(X_new, y_new) > 0.9
    assert covers(result[-1], 1, 0.5)


def test_a_raw_frame_with_gaps_and_a_new_level(rng):
    def frame(X, sites):
        gappy = np.where(rng.random(len(X)) < 0.05, np.nan, X[:, 0])
        return pd.DataFrame({"a": gappy, "b": X[:, 1], "site": rng.choice(sites, len(X))})

    X, y, X_new, y_new = two_gaussians(offset=(0, 3), n_new=400)
    names = np.array(["ill", "well"])
    clf = medppl.BayesianSVC().fit(frame(X, ["p", "q", "r"]), names[y])
    new, truth = frame(X_new, ["s"]), pd.Series(names[y_new])
    result = medppl.adapt(clf, new, y=truth.where(truth.index < 6))
    assert clf.score(new, truth) < 0.7 < 0.87 < result.score(new, truth)


@pytest.mark.parametrize("method", ["posterior", "descent"])
def test_wide_sparse_rows(rng, method):
    X, y = blobs(rng, 600, 50, separation=2.5)
    X = sparse.csr_array(X + (np.arange(600) >= 300)[:, None] * np.r_[[0.6] * 25, [0] * 25])
    clf = medppl.BayesianSVC(max_rank=24).fit(X[:300], y[:300])
    labels = first(y[300:], 4) if method == "posterior" else None
    result = medppl.adapt(clf, X[300:], method, y=labels)
    assert clf.score(X[300:], y[300:]) + 0.04 < result.score(X[300:], y[300:])


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_the_reference_looks_like_fresh_rows(rng, Classifier, kernel):
    (X, y), (X_test, y_test) = blobs(rng, 400, 30), blobs(rng, 4000, 30)
    clf = stream(Classifier(kernel).fit(X[:200], y[:200]), X[200:], y[200:], 50)
    reference = ReferenceSample.of(Source(clf.state_))
    held_out = reference.log_odds[:, 0] * (2 * reference.codes - 1)
    fresh = reference.source.mean_log_odds(X_test)[:, 0] * y_test
    assert abs(held_out.mean() - fresh.mean()) < 4 * held_out.std() / np.sqrt(len(held_out))


def test_disagreeing_chains_are_reported(monkeypatch):
    monkeypatch.setattr(adapted_module, "DISAGREEMENT", 0.9)
    with pytest.warns(UserWarning, match="Chains disagree"):
        adapted(two_gaussians())


@pytest.mark.filterwarnings("ignore:Column .x0. has cells")
def test_bad_input_is_refused():
    X, y, X_new, y_new = two_gaussians()
    clf = medppl.BayesianSVC().fit(X, y)
    one_class = medppl.BayesianSVC().partial_fit(X[y == 0], y[y == 0], classes=[0, 1])
    for arguments, labels, message in [
        ((clf, X_new, "em"), None, "method"),
        ((clf, X_new, y_new), None, "y="),
        ((clf, X_new[:0]), None, "no rows"),
        ((clf, X_new * np.inf), None, "row 0"),
        ((clf, X_new * 1e200), None, "overflow"),
        ((clf, X_new[:, :1]), None, "features"),
        ((clf, X_new), y_new[:5], "5"),
        ((clf, X_new), y_new + 1, "not among"),
        ((clf, X_new, "boost"), y_new, "cannot use labels"),
        ((one_class, X_new), None, "each class"),
        ((clf.posterior_, X_new), None, "MEDClassifier"),
    ]:
        with pytest.raises(ValueError, match=message):
            medppl.adapt(*arguments, y=labels)
