"""The manual's gallery of derivations, with vague priors and slips to put into its text."""

import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from medppl.derivations import claims

PAGE = (Path(__file__).parent.parent / "docs" / "derivations.md").read_text(encoding="utf-8")
SNIPPET = re.compile(r"```python\n(.*?)```", re.DOTALL)
_SHARED, *_SECTIONS = PAGE.partition("## Gallery")[2].split("### ")
PREAMBLE = SNIPPET.search(PAGE)[1].partition("def coin")[0] + SNIPPET.search(_SHARED)[1]
SOURCES = {section.partition("\n")[0]: SNIPPET.search(section)[1] for section in _SECTIONS}


class Slip(NamedTuple):
    """`wrong` in place of `right`, and the parameters that it spoils, by site."""

    right: str
    wrong: str
    spoils: dict[str, list[str]]


# Each takes the place of a derivation's first line, which sets its prior.
VAGUE = {
    "Beta-binomial": "a, b = 0.001, 0.001",
    "Gamma-Poisson": "a, b = 0.001, 0.001",
    "Dirichlet": "alpha = np.full(3, 0.001)",
    "Normal-inverse-gamma regression": "a, b, precision = 0.001, 0.001, 1e-6",
    "Normal-inverse-Wishart": "kappa, nu, size = 1e-6, 2.0, 0.001",
    "A Kalman filter's step": "size, R = 1e6, 0.5",
    "A Kalman smoother": "size, phi, Q, R = 1e8, 0.8, 0.3, 0.5",
    "GP regression": "size, noise = 1e4, 0.2",
    "A mixture's Gibbs sampler": "alpha, precision = 0.001, 1e-6",
    "Albert and Chib's probit": "precision = 1e-6",
    "Polson and Scott's Bayesian SVM": "C, precision = 2.0, 1e-6",
    "A mean-field regression": "a, b, precision = 0.001, 0.001, 1e-6",
    "A Laplace logistic regression": "precision = 1e-4",
}

SLIPS = {
    "Beta-binomial": [
        Slip('b + 20 - data["heads"]', "b + 20", {"p": ["concentration0"]}),
        Slip('a + data["heads"]', 'a + data["heads"] - 1', {"p": ["concentration1"]}),
        Slip(
            'Beta(a + data["heads"], b',
            'Beta(b + data["heads"], a',
            {"p": ["concentration1", "concentration0"]},
        ),
    ],
    "Gamma-Poisson": [
        Slip("scale=1 / (b + exposure.sum())", "scale=b + exposure.sum()", {"rate": ["scale"]}),
        Slip(
            "scale=1 / (b + exposure.sum())", "1 / (b + exposure.sum())", {"rate": ["loc", "scale"]}
        ),
        Slip('data["counts"].sum()', 'data["counts"].mean()', {"rate": ["a"]}),
    ],
    "Dirichlet": [
        Slip("alpha + counts", "1 + counts", {"shares": ["concentration"]}),
        Slip("alpha + counts", "alpha + counts / 15", {"shares": ["concentration"]}),
        Slip("alpha + counts", "alpha + counts - 1", {"shares": ["concentration"]}),
    ],
    "Normal-inverse-gamma regression": [
        Slip("loc=m", "loc=V @ X.T @ y", {"w": ["loc"]}),
        Slip(" + precision * np.sum((m - m0) ** 2)", "", {"s2": ["rate"]}),
        Slip("=s2 * V", "=V", {"w": ["covariance_matrix"]}),
    ],
    "Normal-inverse-Wishart": [
        Slip("kappa * n / (kappa + n) *", "0 *", {"Sigma": ["scale"]}),
        Slip("nu + n", "nu + n - 1", {"Sigma": ["df"]}),
        Slip("/ (n + kappa)", "/ n", {"mu": ["cov"]}),
    ],
    "A Kalman filter's step": [
        Slip("H @ P @ H + R", "H @ P @ H + R**0.5", {"x": ["loc", "covariance_matrix"]}),
        Slip('(data["y"] - H @ m)', 'data["y"]', {"x": ["loc"]}),
        Slip("P - np.outer", "P + np.outer", {"x": ["covariance_matrix"]}),
    ],
    "A Kalman smoother": [
        Slip("m[t + 1] - phi * m[t]", "m[t + 1] - m[t]", {"x": ["mean"]}),
        Slip("P[t, t] += gain**2", "P[t, t] += gain**3", {"x": ["cov"]}),
        Slip("gain = phi * P", "gain = P", {"x": ["mean", "cov"]}),
    ],
    "GP regression": [
        Slip("noise**2", "noise", {"f": ["loc", "covariance_matrix"]}),
        Slip('1 + gain @ (data["y"] - 1)', 'gain @ data["y"]', {"f": ["loc"]}),
        Slip("K - gain @ K", "K - gain @ K + noise**2 * np.eye(30)", {"f": ["covariance_matrix"]}),
    ],
    "A mixture's Gibbs sampler": [
        Slip('np.log(state["shares"]) -', "-", {"z": ["probs"]}),
        Slip("np.sqrt(variance))", "variance)", {"means": ["scale"]}),
        Slip("dirichlet(alpha +", "dirichlet(alpha / 3 +", {"shares": ["alpha"]}),
    ],
    "Albert and Chib's probit": [
        Slip("low - mean, high - mean", "low, high", {"z": ["a", "b"]}),
        Slip('V @ X.T @ state["z"]', 'V @ X.T @ state["y"]', {"w": ["mean"]}),
        Slip("precision * np.eye(3)", "np.eye(3) / precision", {"w": ["mean", "cov"]}),
    ],
    "Polson and Scott's Bayesian SVM": [
        Slip("1 / abs(u))", "abs(u))", {"omega": ["mu"]}),
        Slip("np.sqrt(V[3, 3])", "P[3, 3] ** -0.5", {"b": ["scale"]}),
        Slip("h[:3] - P", "h[:3] + P", {"theta": ["mean"]}),
    ],
    "A mean-field regression": [
        Slip("np.sqrt(variances))", "np.sqrt(np.diag(np.linalg.inv(P))))", {"w": ["scale"]}),
        Slip("dist.Normal(m, np", "dist.Normal(np.linalg.lstsq(X, y)[0], np", {"w": ["loc"]}),
        Slip("dist.Gamma(shape, rate)", "dist.Gamma(shape, 1 / rate)", {"tau": ["rate"]}),
    ],
    "A Laplace logistic regression": [
        Slip("[:, None]) + precision * np.eye(3)", "[:, None])", {"w": ["cov"]}),
        Slip("np.linalg.inv(P)", "P", {"w": ["cov"]}),
        Slip("normal(mode,", "normal(0.95 * mode,", {"w": ["mean"]}),
    ],
}


def source(title, *, vague=False, slip=None, datasets=200):
    """A derivation's text, without its closing assertion."""
    text = SOURCES[title].partition("assert ")[0].replace("datasets=200", f"{datasets=}")
    if vague:
        text = VAGUE[title] + text[text.index("\n") :]
    if slip:
        assert text.count(slip.right) == 1, slip
        text = text.replace(slip.right, slip.wrong)
    return text


def run(text):
    """The names that a derivation's text defines, among them its `report`."""
    names = {}
    exec(PREAMBLE + text, names)
    return names


def correction_error(title, report, *, vague=False):
    """The worst relative error in `report.corrected`, against the right derivation's own values."""
    right = run(source(title, vague=vague).partition("report = ")[0])
    rng = np.random.default_rng(0)
    errors = []
    for site, parameters in report.corrected.items():
        with jax.enable_x64(True), np.errstate(divide="ignore"):
            if "update" in right:
                stated = right["update"](report.observed)
            else:
                block, function = next(
                    (block, function)
                    for block, function in right["conditionals"].items()
                    if site in np.atleast_1d(block)
                )
                stated = function(report.state) if site != block else {site: function(report.state)}
            claim, point = claims.read(stated, {}, rng)
            held = {
                name: np.array([report.state.get(name, x[0])]) for name, x in point.values.items()
            }
            member = claim.points(rng, 1, held).member(site, 0)
        for name, value in parameters.items():
            true = member.family.stated(member.parameters)[name]
            is_finite = np.isfinite(true)
            assert np.array_equal(np.asarray(value)[~is_finite], true[~is_finite])
            gaps = np.abs(np.asarray(value)[is_finite] - true[is_finite])
            errors.append(gaps.max() / (np.abs(true[is_finite]).max() or 1))
    return max(errors)
