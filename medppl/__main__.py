"""The demo: MED checked against NUTS, and then a stream's intervals against the truth."""

import arviz as az
import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import medppl


def med_against_nuts() -> bool:
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=169, random_state=0)
    print("1. MED on the breast cancer data: 5 batches of 80 rows, a quarter labelled.\n")
    print("batch  labelled  test accuracy")
    clf = medppl.MEDClassifier(beta=0.01, warmup_rows=0)
    for number, (rows, labels) in enumerate(medppl.datasets.batches(X, y, 80, 0.25), start=1):
        clf.partial_fit(rows, labels, classes=[0, 1])
        accuracy = clf.score(X_test, y_test)
        print(f"{number:5}  {labels.count():8}  {accuracy:13.3f}", flush=True)
    report = medppl.validate(clf)
    print(f"\n{report}\n\nArviZ diagnostics, in the columns' own units:")
    columns = {"feature": list(X.columns[:4])}
    print(az.summary(report.idata, var_names=["theta"], coords=columns).to_string())
    return report.passed


def simulated_patients(rng: np.random.Generator, n: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Patients and their true risks. Age adds 0.05 a year to the log odds, and treatment −0.7."""
    frame = pd.DataFrame({"age": rng.normal(60, 10, n), "arm": rng.choice(["control", "drug"], n)})
    log_odds = 0.05 * frame["age"] - 0.7 * (frame["arm"] == "drug") - 4.5
    return frame, expit(log_odds.to_numpy())


def intervals_against_the_truth(n_streams: int = 50) -> None:
    print("\n2. BayesianSVC on a simulated trial, in which about one patient in six has the event.")
    print(
        f"   Over {n_streams} streams, how often does a 95% interval hold a patient's true risk?\n"
    )
    rng = np.random.default_rng(0)
    streams = [medppl.BayesianSVC() for _ in range(n_streams)]
    print(" rows  interval's width  coverage")
    for size in (200, 300, 500, 1000, 2000):
        widths = []
        held = []
        for clf in streams:
            frame, risk = simulated_patients(rng, size)
            new, truth = simulated_patients(rng, 100)
            clf.partial_fit(frame, rng.random(size) < risk)
            lower, upper = clf.predict_interval(new)
            widths.append(upper[:, 1] - lower[:, 1])
            held.append((lower[:, 1] < truth) & (truth < upper[:, 1]))
        print(f"{clf.history_.n_rows.sum():5}  {np.mean(widths):16.3f}  {np.mean(held):8.0%}")
    print("\nThe last stream's effects, in log odds. The truth is 0.05, -0.7 and -4.5.")
    print(clf.summary().round(3))


if __name__ == "__main__":
    passed = med_against_nuts()
    intervals_against_the_truth()
    raise SystemExit(0 if passed else 1)
