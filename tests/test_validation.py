from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, second_update, solve_dual, stream
from sklearn.datasets import load_iris

import medppl
from medppl.algebra.gaussian import Gaussian


def failures(report):
    return set(report.table.index[~report.table["passed"]])


@pytest.mark.parametrize(
    "settings",
    [{}, {"intercept_sd": 10.0}, {"beta": 0.0}, {"beta": "solve", "nu": 5.0}, {"n": 20, "p": 150}],
)
def test_a_right_update_passes(rng, settings):
    report = medppl.validate(second_update(rng, **settings)[-1])
    assert report.passed, report
    assert ("smoothness constraint" in report.table.index) == ("nu" in settings)


def test_an_independent_solution_passes_and_the_printed_dual_fails(rng):
    *problem, posterior = second_update(rng)
    for as_printed in (False, True):
        mean, precision, alpha, b = solve_dual(*problem, as_printed=as_printed)
        report = medppl.validate(
            posterior, mean=mean, precision=precision, alpha=alpha, intercept=b
        )
        assert report.passed != as_printed
    # Its moments agree with MCMC, as they would for any α.
    assert failures(report) == {"margin constraints", "complementary slackness"}


@pytest.mark.parametrize(("n", "p"), [(40, 5), (20, 150)])
def test_wrong_moments_fail(rng, n, p):
    before, *_, posterior = second_update(rng, n, p)
    sd, last = np.sqrt(posterior.covariance.diagonal()), np.arange(p) == p - 1
    stretch = np.where(last, 1.2**0.5, 1)
    for check, claim in [
        ("theta mean", {"mean": posterior.mean + 0.15 * sd * last}),
        ("theta covariance", {"precision": (before.precision + posterior.precision) / 2}),
        ("theta covariance", {"precision": posterior.precision / np.outer(stretch, stretch)}),
        ("theta mean", {"alpha": 0.5 * posterior.alpha}),
    ]:
        report = medppl.validate(posterior, **claim)
        assert report.status == "failed"
        assert check in failures(report)


@pytest.mark.parametrize("intercept_sd", [np.inf, 10.0])
def test_an_intercept_off_by_a_hundredth_fails(rng, intercept_sd):
    *_, posterior = second_update(rng, intercept_sd=intercept_sd)
    report = medppl.validate(posterior, intercept=posterior.intercept + 0.01)
    assert "margin constraints" in failures(report)
    assert report.status == "failed"


def test_short_chains_are_inconclusive(rng):
    report = medppl.validate(second_update(rng)[-1], draws=30)
    assert report.status == "inconclusive"
    assert not report.passed


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_classifiers_pass_in_mid_stream(rng, Classifier, kernel):
    clf = stream(Classifier(kernel, beta=0.05), *blobs(rng, 300, 3, labelled=0.5), size=25)
    report = medppl.validate(clf)
    assert report.passed, report


def test_a_wrong_ep_posterior_fails(rng):
    posterior = medppl.BayesianSVC().fit(*blobs(rng, 100, 3)).posterior_
    right = posterior.gaussian
    wide, moved = Gaussian(right.mean, 1.5 * right.root), right.shifted(right.precision[0] * 0.1)
    assert failures(medppl.validate(replace(posterior, gaussian=wide))) == {"gap in sd"}
    assert failures(medppl.validate(replace(posterior, gaussian=moved))) == {"gap in mean"}


def test_each_class_is_checked_and_names_stay_text():
    X, y = load_iris(return_X_y=True)
    frame = pd.DataFrame(X, columns=[f"<i>{j}" for j in range(4)])
    report = medppl.validate(medppl.MEDClassifier().fit(frame, np.array(["<script>", "b", "c"])[y]))
    assert report.passed
    assert report.idata["posterior"]["theta"].dims == ("chain", "draw", "class", "feature")
    html = report._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<i>" not in html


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
