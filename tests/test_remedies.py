"""Each remedy in a refusal of a table or of labels works when it is followed."""

import ast
import io
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from medppl import BayesianSVC
from medppl.tables.schema import Schema

NAN = np.nan
X = np.arange(8.0)[:, None]


def refusal(call, *arguments):
    with pytest.raises(ValueError, match=r"\.$") as caught:
        call(*arguments)
    return str(caught.value)


def read(cells, **options):
    """A file whose column "bill" has these cells, beside labels that are "no" and "yes"."""
    lines = [f"{cell};{'yes' if i % 2 else 'no'}" for i, cell in enumerate(cells)]
    return pd.read_csv(io.StringIO("\n".join(["bill;y", *lines])), sep=";", **options)


def numbers(frame):
    schema = Schema.of(frame[["bill"]])
    assert not schema.categories
    return schema.read(frame[["bill"]])[:, 0]


def options_in(message, passing_over=None):
    found = re.findall(r"(na_values|decimal|thousands)=(\{.*?\}|'.')", message)
    return {name: ast.literal_eval(value) for name, value in found if name != passing_over}


@pytest.mark.parametrize(
    ("cells", "passing_over", "expected"),
    [
        (["1.5", "no", "2.5", "3.5"], None, [1.5, NAN, 2.5, 3.5]),
        (["1.5", "?", " ?", " ", "-", "2"], None, [1.5, NAN, NAN, NAN, NAN, 2]),
        (["1,5", "2,25"], "thousands", [1.5, 2.25]),
        (["1,500", "250"], "decimal", [1500, 250]),
        (["1,5", " ", "2,25"], "thousands", [1.5, NAN, 2.25]),
        (["1.234,5", "2,25"], None, [1234.5, 2.25]),
        (["1,234.5", " ", "2.25"], None, [1234.5, NAN, 2.25]),
    ],
)
def test_options_for_the_reader_mend_the_column_and_spare_the_labels(cells, passing_over, expected):
    message = refusal(numbers, read(cells))
    frame = read(cells, **options_in(message, passing_over))
    assert_allclose(numbers(frame), expected)
    assert frame["y"].notna().all()


def test_a_word_is_mended_in_rows_to_predict():
    schema = Schema.of(read([1.5, 2.5])[["bill"]])
    message = refusal(schema.read, read(["3", "no"])[["bill"]])
    assert_array_equal(
        schema.read(read(["3", "no"], **options_in(message))[["bill"]]), [[3], [NAN]]
    )


def test_many_words_are_coerced():
    frame = read([*np.arange(40) / 4, *(f"lost on day {i}" for i in range(11))])
    assert "pandas.to_numeric and errors='coerce'" in refusal(numbers, frame)
    frame["bill"] = pd.to_numeric(frame["bill"], errors="coerce")
    assert_allclose(numbers(frame), [*np.arange(40) / 4, *[NAN] * 11])


def test_plain_numbers_as_text_are_converted():
    frame = read([1.5, 2.5]).astype(str)
    assert "Convert it with pandas.to_numeric." in refusal(numbers, frame)
    assert_allclose(numbers(frame.assign(bill=pd.to_numeric(frame["bill"]))), [1.5, 2.5])


def test_a_symbol_is_cited_and_is_not_blamed_on_the_comma():
    message = refusal(numbers, read(["1,100.5", "$1,200", " "]))
    assert "such as '$1,200'. Write each plainly" in message
    assert not options_in(message)


@pytest.mark.parametrize("gap", [None, " ", "?"])
def test_dates_are_converted(gap):
    frame = pd.DataFrame({"seen": ["02/01/1970", "03/01/1970", "01/02/1970", gap]})
    errors = "coerce" if "errors='coerce'" in refusal(Schema.of, frame) else "raise"
    frame["seen"] = pd.to_datetime(frame["seen"], format="%d/%m/%Y", errors=errors)
    assert_array_equal(Schema.of(frame).read(frame)[:, 0], [1, 2, 31, NAN])


def test_labels_are_paired_by_index_only_if_it_is_unique():
    frame = pd.DataFrame(X)
    y = pd.Series(X[:, 0] > 3)[::-1]
    assert "y.loc[X.index]" in refusal(BayesianSVC().fit, frame, y)
    assert BayesianSVC().fit(frame, y.loc[frame.index]).predict([[7.0]])
    message = refusal(BayesianSVC().fit, pd.concat([frame, frame]), pd.concat([y, y]))
    assert ".loc" not in message
    assert "y.to_numpy()" in message


def test_no_remedy_leaves_a_second_marker_as_a_class():
    y = ["a", "a", "?", "a", "b", "N/A", "b", "b"]
    message = refusal(BayesianSVC().fit, X, y)
    assert "['?', 'N/A']" in message
    assert "unlabeled='" not in message
    y = [None if label in ("?", "N/A") else label for label in y]
    assert BayesianSVC().fit(X, y).classes_.tolist() == ["a", "b"]


def test_two_spellings_can_be_kept_as_classes():
    y = ["a", "a", "A", "A", "b", "b", "b", "skip"]
    assert "replace 'skip' in y with None" in refusal(BayesianSVC(unlabeled="skip").fit, X, y)
    assert BayesianSVC(unlabeled=None).fit(X, [*y[:-1], None]).classes_.tolist() == ["A", "a", "b"]
    assert "unlabeled" not in refusal(BayesianSVC().fit, X, [0, 0, 0, 0, 1, 1, "1", "1"])
