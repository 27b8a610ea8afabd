"""The demo: stream the breast cancer data with most labels hidden, and check the last update."""

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import medppl
from medppl.inference.containers import import_arviz


def main() -> None:
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=169, random_state=0)
    print("Breast cancer data: 5 batches of 80 rows, a quarter labelled, and 169 test rows.\n")
    print("batch  labelled  support vectors  test accuracy")
    clf = medppl.MEDClassifier(warmup_rows=0)
    stream = medppl.datasets.batches(X, y, size=80, labelled=0.25)
    for number, (rows, labels) in enumerate(stream, start=1):
        clf.partial_fit(rows, labels, classes=[0, 1])
        support, accuracy = len(clf.state_.posteriors[0].support), clf.score(X_test, y_test)
        print(f"{number:5}  {labels.count():8}  {support:15}  {accuracy:13.3f}", flush=True)

    report = medppl.validate(clf)
    print(f"\n{report}\n\nArviZ diagnostics, in the columns' own units:")
    columns = {"feature": list(X.columns[:6])}
    print(
        import_arviz().summary(report.idata, var_names=["theta", "b"], coords=columns).to_string()
    )
    raise SystemExit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
