"""Log loss on 28 small tables and five raw frames, on default settings, beside tuned peers."""

import numpy as np
import pandas as pd
from common import duration, header, row, timed
from protocols import DATA, tables
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import medppl

KINDS = "binary", "rare", "multi"
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)  # some files are sorted


def tuned_logistic():
    grid = {"C": np.logspace(-4, 4, 10)}
    return GridSearchCV(LogisticRegression(max_iter=300), grid, scoring="neg_log_loss", cv=FOLDS)


class TunedSVC:
    """A 3 × 3 grid search, then calibrated."""

    def fit(self, X, y):
        grid = {"C": [1, 10, 100], "gamma": np.array([0.3, 1, 3]) / X.shape[1]}
        best = GridSearchCV(SVC(), grid, refit=False).fit(X, y).best_params_
        return CalibratedClassifierCV(SVC(**best), ensemble=False).fit(X, y)


def loss(model, X, y):
    return -np.log(model.predict_proba(X)[np.arange(len(y)), y].clip(1e-6)).mean()


def small_tables(models):
    header("Log loss, 28 tables", *KINDS, "All", "A fit")
    for name, make in models.items():
        losses = {}
        times = []
        for key, (X, y, X_test, y_test) in tables():
            if "`" not in name:
                scaler = StandardScaler().fit(X)
                X, X_test = scaler.transform(X), scaler.transform(X_test)
            seconds, model = timed(lambda make=make, X=X, y=y: make().fit(X, y))
            losses[key] = float(loss(model, X_test, y_test))
            times.append(seconds)
        means = [np.mean([v for k, v in losses.items() if k.startswith(kind)]) for kind in KINDS]
        row(name, *means, f"{np.mean([*losses.values()]):.4f}", duration(np.median(times)))


def raw_frames():
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    models = medppl.BayesianSVC(), make_pipeline(encoder, tuned_logistic())
    header("Log loss, raw frames", "`BayesianSVC`", "Encoded, imputed and tuned logistic")
    for name in ("flchain", "nwtco", "indo_rct", "contraception", "credit"):
        frame = pd.read_csv(DATA / f"{name}.csv")
        X, y = frame.iloc[:, :-1], frame.iloc[:, -1]
        scores = (cross_val_score(m, X, y, cv=FOLDS, scoring="neg_log_loss") for m in models)
        row(name, *(f"{-each.mean():.4f}" for each in scores))


MODELS = {
    "`BayesianSVC()`": medppl.BayesianSVC,
    '`BayesianSVC("rbf")`': lambda: medppl.BayesianSVC("rbf"),
    "`MEDClassifier()`": medppl.MEDClassifier,
    '`MEDClassifier("rbf")`': lambda: medppl.MEDClassifier("rbf"),
    "tuned logistic regression": tuned_logistic,
    "tuned and calibrated SVC": TunedSVC,
}

if __name__ == "__main__":
    small_tables(MODELS)
    raw_frames()
