import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse
from scipy.special import expit, logit
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import medppl
from medppl import BayesianSVC, contrast

ARMS = ["placebo", "low", "high"]


def true_risk(X):
    treatment = -0.4 * (X["arm"] == "low") - (0.6 + 0.6 * (X["sex"] == "M")) * (X["arm"] == "high")
    return expit(treatment + (X["age"] - 60) / 15 - 0.3).to_numpy()


def trial(rng, n=600):
    X = pd.DataFrame(
        {
            "arm": pd.Categorical(rng.choice(ARMS, n), ARMS),
            "sex": rng.choice(["F", "M"], n),
            "age": rng.normal(60, 12, n).round(),
        }
    )
    outcome = np.where(rng.random(n) < true_risk(X), "case", "control")
    return X, pd.Series(pd.Categorical(outcome, ["control", "case"]))


@pytest.fixture(scope="module")
def fitted():
    X, y = trial(np.random.default_rng(1))
    return BayesianSVC(interactions=[("arm", "sex")]).fit(X, y), X, y


def assert_is_predicted(row, model, X, column, first, second, code):
    """The mean is the change in the mean prediction, within Monte Carlo error."""
    before, after = (model.predict_proba(X.assign(**{column: v})) for v in (first, second))
    assert row["mean"] == pytest.approx(np.mean(after - before, axis=0)[code], abs=0.12 * row["sd"])


@pytest.mark.parametrize(
    ("scale", "measure"),
    [
        ("difference", np.subtract),
        ("ratio", np.divide),
        ("odds ratio", lambda after, before: np.exp(logit(after) - logit(before))),
    ],
)
def test_two_arms_agree_with_the_beta_posterior(rng, scale, measure):
    X = pd.DataFrame({"treated": np.repeat([0, 1], 2000)})
    y = np.repeat([1, 0, 1, 0], [600, 1400, 520, 1480])
    found = contrast(BayesianSVC().fit(X, y), X[:50], "treated", scale=scale, level=0.9).loc[1]
    after = rng.beta(520, 1480, 100_000)
    before = rng.beta(600, 1400, 100_000)
    exact = measure(after, before)
    expected = [exact.mean(), exact.std(), *np.quantile(exact, [0.05, 0.95])]
    assert_allclose(found[:4], expected, atol=0.12 * exact.std())
    assert found["p_increase"] == pytest.approx(np.mean(after > before), abs=0.004)


def test_the_table_follows_the_summary_and_says_what_it_is_of(fitted):
    clf, X, _ = fitted
    table = contrast(clf, X, "arm")
    assert table.index.tolist() == ["low", "high"]
    assert table.columns.tolist() == ["mean", "sd", "lower", "upper", "p_increase"]
    assert "Risk difference of 'case' against arm = placebo" in repr(table)
    assert_is_predicted(table.loc["high"], clf, X, "arm", "placebo", "high", code=0)
    assert_frame_equal(table, contrast(clf, X, "arm"), check_exact=True)
    assert_allclose(contrast(clf, X, "arm", event="control")["mean"], -table["mean"], atol=1e-6)
    shuffled = X.astype({"arm": str})[["age", "sex", "arm"]][::-1]
    assert_allclose(contrast(clf, shuffled, "arm"), table, atol=1e-6)
    assert contrast(clf, X[X["arm"] == "high"], "arm").index.tolist() == ["low", "high"]


def test_a_subgroup_is_the_contrast_of_its_rows(fitted):
    clf, X, _ = fitted
    X = X.assign(sex=X["sex"].mask(X.index < 20))
    table = contrast(clf, X, "arm", by=["sex", (X["age"] > 60).rename("old")])
    assert table.index.names == ["sex", "old", "arm"]
    assert len(table) == 3 * 2 * 2
    old_men = X[(X["sex"] == "M") & (X["age"] > 60)]
    assert_allclose(table.loc["M"].loc[True], contrast(clf, old_men, "arm"), atol=1e-6)
    on_treated = contrast(clf, X, "arm", ["placebo", "high"], by="arm").loc["high"]
    assert_allclose(on_treated, contrast(clf, X[X["arm"] == "high"], "arm")[1:], atol=1e-6)


def test_a_weight_counts_as_copies_of_its_row(fitted):
    clf, X, _ = fitted
    weights = np.where(X["age"] > 70, 4, X.index % 2)
    copies = contrast(clf, X.loc[X.index.repeat(weights)], "arm")
    assert_allclose(contrast(clf, X, "arm", sample_weight=weights), copies, atol=1e-6)


def test_numbers_and_dates_are_compared_at_their_quartiles(fitted):
    clf, X, y = fitted
    table = contrast(clf, X, "age")
    assert [table.attrs["reference"], *table.index] == X["age"].quantile([0.25, 0.5, 0.75]).tolist()
    assert contrast(clf, X[:1], "age").index.equals(table.index)

    start = pd.Timestamp("2020-01-01", tz="Asia/Tokyo")
    dated = X.assign(age=start + pd.to_timedelta(X["age"], "D"))
    by_date = BayesianSVC(interactions=[("arm", "sex")]).fit(dated, y)
    expected = contrast(clf, X, "age", [31, 60])
    for frame in dated, pl.from_pandas(dated):
        assert_allclose(contrast(by_date, frame, "age"), table, atol=1e-3)
    assert_allclose(
        contrast(by_date, dated, "age", ["2020-02-01", "2020-03-01"]), expected, atol=1e-3
    )


def test_every_kind_of_table_gives_one_answer(fitted):
    clf, X, y = fitted
    expected = contrast(clf, X, "arm", by="sex")
    polars = pl.from_pandas(X).with_columns(pl.col("arm").cast(pl.String).cast(pl.Enum(ARMS)))
    for table in polars, polars.lazy(), pa.Table.from_pandas(X):
        assert_allclose(contrast(FrozenEstimator(clf), table, "arm", by="sex"), expected)
    cells = X.to_numpy()
    unnamed = BayesianSVC(interactions=[("x0", "x1")]).fit(cells, y)
    assert_allclose(contrast(unnamed, cells, 0, ARMS, by="x1")["mean"], expected["mean"], atol=0.01)

    numbers = np.column_stack([X["arm"] == "high", X["age"]]).astype(int)
    plain = BayesianSVC().fit(numbers, y)
    expected = contrast(plain, numbers, 1, [50.5, 60])
    for table in numbers.tolist(), sparse.coo_matrix(numbers):
        assert_allclose(contrast(plain, table, 1, [50.5, 60]), expected)


def test_a_pipeline_is_asked_in_its_own_columns(fitted):
    _, X, y = fitted
    columns = make_column_transformer(
        (FunctionTransformer(np.log), ["age"]), (OneHotEncoder(drop="first"), ["arm", "sex"])
    )
    model = make_pipeline(columns, BayesianSVC()).fit(X, y)
    assert_is_predicted(contrast(model, X, "arm").loc["low"], model, X, "arm", "placebo", "low", 0)
    assert_is_predicted(contrast(model, X, "age", [40, 70]).loc[70], model, X, "age", 40, 70, 0)


def test_many_classes_each_have_a_risk(fitted):
    _, X, y = fitted
    grade = np.where(y == "control", "well", np.where(X.index % 3, "mild", "grave"))
    clf = BayesianSVC(C=2.0).fit(X, grade, classes=["well", "mild", "grave"])
    table = contrast(clf, X, "sex")
    assert table.index.tolist() == [("well", "M"), ("mild", "M"), ("grave", "M")]
    assert table["mean"].sum() == pytest.approx(0, abs=1e-6)
    assert_is_predicted(table.loc["grave", "M"], clf, X, "sex", "F", "M", code=0)
    assert_allclose(contrast(clf, X, "sex", event="mild"), table.loc[["mild"]], atol=1e-6)


def test_a_missing_confounder_does_not_move_with_the_treatment(rng):
    n = 6000
    severity = rng.normal(size=n)
    X = pd.DataFrame({"treated": 2 * severity > rng.logistic(size=n), "severity": severity})
    y = 1.5 * severity > rng.logistic(size=n)
    X.loc[rng.random(n) < 0.3, "severity"] = np.nan
    clf = BayesianSVC().fit(X, y)
    found = contrast(clf, X, "treated").iloc[0]
    assert abs(found["mean"]) < 2 * found["sd"]
    moved = clf.predict_proba(X.assign(treated=True)) - clf.predict_proba(X.assign(treated=False))
    assert moved[:, 1].mean() > 4 * found["sd"]


def test_rows_of_a_new_level_share_its_draw(rng):
    site = rng.integers(40, size=4000)
    X = pd.DataFrame({"treated": rng.integers(2, size=4000), "site": [f"s{k}" for k in site]})
    y = 1.5 * X["treated"] + 1.5 * rng.normal(size=40)[site] > rng.logistic(size=4000)
    clf = BayesianSVC().fit(X, y)
    one = contrast(clf, X[:1].assign(site="new"), "treated").iloc[0]
    shared = contrast(clf, X[:500].assign(site="new"), "treated").iloc[0]
    apart = contrast(clf, X[:500].assign(site=[f"n{k}" for k in range(500)]), "treated").iloc[0]
    assert_allclose(shared, one, atol=1e-5)
    assert shared["p_increase"] == 1  # both values have the same draw
    assert apart["sd"] < shared["sd"] / 3
    assert_is_predicted(shared, clf, X[:1].assign(site="new"), "treated", 0, 1, code=1)

    new = X[:2].assign(site=["new", "newer"])
    assert contrast(clf, new, "site", ["new", "newer"])["sd"].item() > 0.2


def test_what_a_basis_misses_is_shared_by_like_rows(rng):
    X = rng.normal(size=(400, 2))
    clf = BayesianSVC("rbf", max_rank=12).fit(X, np.sin(2 * X[:, 0]) * 3 > rng.logistic(size=400))
    far = np.array([[0.0, 5.0]])
    one = contrast(clf, far, 0, [-1, 1]).iloc[0]
    many = contrast(clf, far + 1e-3 * rng.normal(size=(900, 2)), 0, [-1, 1]).iloc[0]
    assert many["sd"] == pytest.approx(one["sd"], rel=0.1)
    change = np.diff(clf.predict_proba([[-1, 5], [1, 5]])[:, 1]).item()
    assert one["mean"] == pytest.approx(change, abs=0.1 * one["sd"])

    assert contrast(clf, far, 0, [1, 1.001])["sd"].item() < one["sd"] / 50


def test_platts_slope_is_in_the_risks(rng):
    X = pd.DataFrame(rng.normal(size=(300, 4))).add_prefix("c")
    clf = BayesianSVC(prior_sd=0.05).fit(X, 2 * X["c0"] > rng.logistic(size=300))
    assert clf.state_.likelihood.slope > 1.5
    assert_is_predicted(contrast(clf, X, "c0", [-1, 1]).loc[1], clf, X, "c0", -1, 1, code=1)


@pytest.mark.parametrize("method", ["descent", "posterior"])
def test_an_adapted_model_answers_for_its_target(method):
    X, y, X_new, y_new = medppl.datasets.two_gaussians(n=300, n_new=300, offset=2, balance=0.8)
    X, X_new = (pd.DataFrame(each, columns=["a", "b"]) for each in (X, X_new))
    few = np.where(X_new.index < 30, y_new, np.nan) if method == "posterior" else None
    adapted = medppl.adapt(BayesianSVC().fit(X, y), X_new, method, y=few, draws=200, chains=2)
    found = contrast(adapted, X_new, "a", [0, 2]).loc[2]
    assert_is_predicted(found, adapted, X_new, "a", 0, 2, code=1)
    assert abs(contrast(adapted.source, X_new, "a", [0, 2])["mean"].item() - found["mean"]) > 0.03


def test_thousands_of_levels_take_little_memory(rng):
    patient = np.repeat(np.arange(6000), 2)
    X = pd.DataFrame({"id": patient, "visit": np.tile([0, 1], 6000)})
    y = X["visit"] + rng.normal(size=6000)[patient] > rng.logistic(size=12_000)
    clf = BayesianSVC(pooled=["id"]).fit(X, y)
    clf.summary()
    tracemalloc.start()
    found = contrast(clf, X[:2000], "visit").loc[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 250e6
    assert_is_predicted(found, clf, X[:2000], "visit", 0, 1, code=1)
    with pytest.raises(ValueError, match=r"6,000 levels\. Name those"):
        contrast(clf, X, "id")


def test_intervals_hold_a_fixed_truth():
    """With 120 studies, a share has a standard error of at most 0.037 at the level of 0.8."""
    held = []
    for seed in range(120):
        X, y = trial(np.random.default_rng(seed), 300)
        clf = BayesianSVC(interactions=[("arm", "sex")]).fit(X, y)
        X = X[:60]
        change = true_risk(X.assign(arm="high")) - true_risk(X.assign(arm="placebo"))
        table = contrast(clf, X, "arm", ["placebo", "high"], by="sex", level=0.8)
        truth = pd.Series(change).groupby(X["sex"]).mean().to_numpy()
        held.append((table["lower"] < truth) & (truth < table["upper"]))
    assert_allclose(np.mean(held, axis=0), 0.8, atol=2.5 * 0.037)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"column": "amr"}, r"no column 'amr'. The nearest are \['arm'"),
        ({"column": "arm", "by": "sx"}, r"The nearest are \['sex'"),
        ({"column": "arm", "by": np.arange(3)}, "a label for each of 600 rows"),
        ({"column": "arm", "values": ["placebo", "hihg"]}, r"no level 'hihg'.*\['high'"),
        ({"column": "arm", "values": "high"}, "two or more different"),
        ({"column": "age", "values": [50, 50]}, "two or more different"),
        ({"column": "age", "values": [50, np.nan]}, "no value"),
        ({"column": "age", "values": [50, "old"]}, "holds finite numbers"),
        ({"column": "arm", "scale": "odds"}, "scale must be one of"),
        ({"column": "arm", "event": "dead"}, "event must be one of"),
        ({"column": "arm", "level": 95}, "level must lie"),
        ({"column": "arm", "sample_weight": 0}, "no average"),
    ],
)
def test_a_wrong_argument_is_named(fitted, arguments, message):
    with pytest.raises(ValueError, match=message):
        contrast(*fitted[:2], **arguments)


@pytest.mark.parametrize("model", [medppl.MEDClassifier(), BayesianSVC(margin="exponential")])
def test_a_model_without_a_likelihood_refuses(fitted, model):
    _, X, y = fitted
    with pytest.raises(ValueError, match="Contrasts need a likelihood"):
        contrast(model.fit(X, y), X, "arm")
