from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import MARGINS, blobs, failures, second_update, solve_dual, stream
from sklearn.datasets import load_iris

import medppl
from medppl.algebra.gaussian import Gaussian
from medppl.uncertainty import mixture

EXACT_ONLY = {"mcmc": False}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"intercept_sd": 10.0, "margin": "laplace"},
        {"margin": "gaussian", "beta": "solve", "nu": 5.0},
        {"n": 14, "p": 150},
    ],
)
def test_a_right_update_passes(rng, settings):
    report = medppl.validate(second_update(rng, **settings)[-1])
    assert report.passed, report
    assert not report.hints
    assert "last update alone" in report.covered
    assert ("smoothness constraint" in report.table.index) == ("nu" in settings)
    assert ("b mean" in report.table.index) == ("intercept_sd" in settings)


@pytest.mark.parametrize("margin", MARGINS)
@pytest.mark.parametrize("as_printed", [False, True])
def test_cvxpy_at_its_default_accuracy_passes_and_the_printed_dual_fails(rng, margin, as_printed):
    *problem, posterior = second_update(rng, margin=margin)
    solution = solve_dual(*problem, margin=margin, as_printed=as_printed, tight=False)
    claim = dict(zip(("mean", "precision", "alpha", "intercept"), solution, strict=True))
    report = medppl.validate(posterior, **claim, draws=1500)
    # The printed dual's density is right, as it would be for any α.
    wrong = {"margin constraints", "complementary slackness"}
    assert failures(report) == (wrong if as_printed else set())
    assert ("not the optimum" in repr(report)) == as_printed


def test_nuts_sees_wrong_moments_too(rng):
    before, *_, posterior = second_update(rng)
    sd = np.sqrt(posterior.covariance.diagonal())
    for check, claim in [
        ("theta mean", {"mean": posterior.mean + 0.15 * sd * (np.arange(5) == 4)}),
        ("theta covariance", {"precision": (before.precision + posterior.precision) / 2}),
    ]:
        assert {"density", check} <= failures(medppl.validate(posterior, **claim))


@pytest.mark.parametrize(
    ("n", "p", "scale"), [(40, 5, 1), (40, 5, 1e5), (14, 400, 1), (14, 400, 1e3)]
)
def test_an_error_of_one_percent_fails_at_any_size_and_scale(rng, n, p, scale):
    X, y = blobs(rng, n, p, separation=3)
    posterior = medppl.update(medppl.prior(p), scale * X, y)
    mean = posterior.mean
    G = posterior.precision
    v = rng.normal(size=p)
    v /= np.linalg.norm(v)
    assert medppl.validate(posterior, **EXACT_ONLY).passed
    for claim in [
        {"mean": mean + 0.01 * np.linalg.norm(mean) * v},
        {"precision": G + 0.01 * np.outer(v, v)},
        {"alpha": 0.99 * posterior.alpha},
        {"intercept": posterior.intercept + 0.01},
        {"alpha": 0 * posterior.alpha, "mean": 1.5 * mean, "intercept": 1.5 * posterior.intercept},
    ]:
        assert medppl.validate(posterior, **claim, **EXACT_ONLY).status == "failed", claim.keys()


def test_the_report_names_the_likely_mistake(rng):
    before, X, y, L, posterior = second_update(rng)
    G = posterior.precision
    M = X.T @ L @ X
    known = ~np.isnan(y)
    step = np.linalg.solve(G, (y[known] * posterior.alpha) @ X[known])
    for claim, hint in [
        ({"precision": 2 * G}, "precision is 2 times the model's"),
        ({"precision": before.precision + 0.5 * M}, "1 · G₀ + 1 · βM"),
        ({"precision": G + np.diag([0, 0, 5.0, 0, 0])}, "led by theta[2]"),
        ({"mean": before.mean + step}, "1 · μ₀ + 1 · G⁻¹XᵀYα"),
        ({"mean": posterior.mean - 2 * step}, "1 · G⁻¹G₀μ₀ + -1 · G⁻¹XᵀYα"),
    ]:
        assert hint in repr(medppl.validate(posterior, **claim, **EXACT_ONLY))


def test_a_stream_is_checked_whole(rng):
    posteriors = [medppl.prior(5)]
    for _ in range(2):
        posteriors.append(medppl.update(posteriors[-1], *blobs(rng, 30, 5), beta=0.5))
    last = posteriors[-1]
    unlabelled = (rng.normal(size=(30, 5)), np.full(30, np.nan))
    report = medppl.validate([*posteriors, medppl.update(last, *unlabelled, beta=0.5)], draws=1500)
    assert report.passed, report
    assert "3 updates" in report.covered
    assert not {"margin constraints", "gamma mean"} & set(report.table.loc[3].index)

    flipped = replace(last, gaussian=Gaussian(-last.mean, last.gaussian.root))
    after = medppl.update(flipped, *unlabelled, beta=0.5)
    table = medppl.validate([*posteriors, after], **EXACT_ONLY).table
    assert list(table.index[~table["passed"]]) == [(3, "link")]
    report = medppl.validate([posteriors[1], flipped, after], **EXACT_ONLY)
    assert report.status == "failed"
    assert report.hints[0].startswith("Update 1: The mean is -1 · G⁻¹G₀μ₀")


@pytest.mark.parametrize(
    "settings", [{"forgetting": 0.05}, {"kernel": "rbf", "beta": 0.05}, {"margin": "exponential"}]
)
def test_a_bayesian_stream_passes_on_all_kept_rows(rng, settings):
    X, y = blobs(rng, 200, 3, labelled=0.5)
    report = medppl.validate(stream(medppl.BayesianSVC(max_rank=60, **settings), X, y, size=25))
    assert report.passed, report
    assert f"all {np.isfinite(y).sum()} kept labels" in report.covered


def test_classes_that_nearly_separate_pass_though_ep_alone_is_too_narrow(monkeypatch):
    X, y = load_iris(return_X_y=True)
    report = medppl.validate(medppl.BayesianSVC().fit(X, y))
    assert report.passed, report
    monkeypatch.setattr(mixture.Skewness, "of", lambda *_: None)
    assert "gap in sd" in failures(medppl.validate(medppl.BayesianSVC().fit(X, y)))


def test_a_separated_effects_interval_has_the_right_ends(rng, monkeypatch):
    X = pd.DataFrame({"exposed": np.arange(120) < 10})
    clf = medppl.BayesianSVC().fit(X, (rng.random(120) < 0.2) | X["exposed"])
    report = medppl.validate(clf, draws=4000)
    assert report.passed, report
    effect = clf.summary().loc["exposed"]
    ends = np.quantile(report.idata["posterior"]["theta"], [0.025, 0.975])
    assert np.max(np.abs(ends - effect[["lower", "upper"]])) < 0.15 * effect["sd"]

    monkeypatch.setattr(mixture, "skewed_quantile", lambda z, skewness: z)
    report = medppl.validate(clf)
    assert failures(report) == {"gap in interval"}
    assert report.table.loc["gap in interval", "where"].endswith("lower end")


def test_a_wrong_ep_posterior_fails(rng):
    clf = medppl.BayesianSVC().fit(*blobs(rng, 100, 3))
    state = clf.state_
    right = state.posterior
    for check, wrong in [
        ("gap in sd", replace(right, root=1.5 * right.root)),
        ("gap in mean", replace(right, mean=right.mean + 0.5 * right.root[:, 0])),
    ]:
        clf._state = replace(state, learners=(replace(state.learners[0], posterior=wrong),))
        assert failures(medppl.validate(clf)) == {check, "gap in interval"}


def test_a_smoothed_prior_whose_graph_is_lost_is_sampled_as_it_was_saved():
    clf = medppl.load(Path(__file__).parent / "saved/v1/BayesianSVC-smoothed-warm-up.medppl")
    # Its 18 labels skew the posterior, and the hinge's intervals are not corrected for that.
    assert failures(medppl.validate(clf)) <= {"gap in interval"}


def test_a_model_without_labels_has_nothing_to_check(rng):
    clf = stream(medppl.BayesianSVC(), rng.normal(size=(20, 3)), np.full(20, np.nan), size=20)
    with pytest.raises(ValueError, match="no labels"):
        medppl.validate(clf)


def test_each_class_is_checked_and_names_stay_text():
    X, y = load_iris(return_X_y=True)
    frame = pd.DataFrame(X[::2], columns=[f"<i>{j}" for j in range(4)])
    clf = medppl.MEDClassifier().fit(frame, np.array(["<script>", "b", "c"])[y[::2]])
    report = medppl.validate(clf, draws=1500)
    assert report.passed
    assert report.idata["posterior"]["theta"].dims == ("chain", "draw", "class", "feature")
    html = report._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<i>" not in html
    assert len(medppl.plots.densities(report, label="b").get_yticklabels()) == 4
    with pytest.raises(ValueError, match="not a stream"):
        medppl.validate(clf.posterior_)


def test_the_plots_show_a_failure(rng):
    *_, posterior = second_update(rng)
    shift = 2 * np.sqrt(posterior.covariance[3, 3]) * (np.arange(5) == 3)
    report = medppl.validate(posterior, mean=posterior.mean + shift, draws=1500)
    ax = medppl.plots.densities(report, count=1)
    assert ax.get_yticklabels()[0].get_text() == "theta[3]"
    heights, edges, _ = ax.patches[0].get_data()
    assert np.average(edges[1:], weights=heights) == pytest.approx(-2, abs=0.2)
    ax = medppl.plots.errors(report)
    past = next(line for line in ax.lines if line.get_label() == "past the limit")
    assert {ax.get_yticklabels()[i].get_text() for i in past.get_ydata()} == failures(report)
    plt.close("all")


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"mean": [0.0]}, "shape"),
        ({"precision": -np.eye(5)}, "definite"),
        ({"intercept": np.nan}, "finite"),
    ],
)
def test_malformed_claims_are_refused(rng, claim, message):
    with pytest.raises(ValueError, match=message):
        medppl.validate(second_update(rng)[-1], **claim)


@pytest.mark.parametrize("given", [[], [1], [medppl.prior(2)], medppl.prior(2), "model"])
def test_what_holds_no_update_is_refused(given):
    with pytest.raises(ValueError, match=r"medppl\.update"):
        medppl.validate(given)
