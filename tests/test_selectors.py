import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.feature_selection import RFE, SelectFromModel


@pytest.fixture
def table(rng):
    """Only "b" and "d" matter, and every column has gaps."""
    X = pd.DataFrame(rng.normal(size=(300, 4)), columns=list("abcd"))
    y = rng.random(300) < expit(2 * X.b - 2 * X.d)
    return X.mask(rng.random(X.shape) < 0.1), y


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_selectors_find_the_columns_of_a_table_with_gaps(table, Classifier, kernel):
    clf = Classifier(kernel, max_rank=40)
    for selector in (RFE(clf, n_features_to_select=2), SelectFromModel(clf)):
        assert list(selector.fit(*table).get_feature_names_out()) == ["b", "d"]
        assert selector.transform(table[0]).shape == (300, 2)


def test_importances_serve_a_table_with_levels(rng, table, Classifier):
    X, y = table
    X = X.assign(a=rng.choice(["north", "south", "east"], 300))
    selector = RFE(Classifier(), n_features_to_select=2, importance_getter="feature_importances_")
    assert list(selector.fit(X, y).get_feature_names_out()) == ["b", "d"]


def test_coef_gives_the_score_of_a_row_without_gaps(table, Classifier):
    X, y = table
    clf = Classifier().fit(X, y)
    assert clf.coef_names_ == list(X)
    complete = X.dropna()
    assert_allclose(complete @ clf.coef_[0] + clf.intercept_, clf.decision_function(complete))
