import datetime as dt
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from medppl.tables.frames import check_aligned, row_labels
from medppl.tables.schema import Schema

NAN = np.nan
CELLS = {
    "age": [61.5, None, 40.0, 52.0],
    "sex": ["M", "F", None, "M"],
    "smokes": [True, None, False, True],
    "seen": [dt.datetime(1970, 1, 2, 12), dt.datetime(1970, 1, 1), None, dt.datetime(1971, 1, 1)],
    "stay": [dt.timedelta(hours=6), None, dt.timedelta(2), dt.timedelta(0)],
}
ROWS = [[61.5, 0, 1, 1.5, 0.25], [NAN, 1, NAN, 0, NAN], [40, NAN, 0, NAN, 2], [52, 0, 1, 365, 0]]
FRAMES = {
    "pandas": pd.DataFrame,
    "nullable": lambda cells: pd.DataFrame(cells).convert_dtypes(),
    "arrow-backed": lambda cells: pa.table(cells).to_pandas(types_mapper=pd.ArrowDtype),
    "objects": lambda cells: pd.DataFrame(cells, dtype=object),
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "pyarrow": pa.table,
    "record batch": pa.record_batch,
}


def column(values, dtype=None):
    return pd.DataFrame({"c": pd.Series(values, dtype=dtype)})


def shown(column):
    return [column.levels[code] for code in column.order]


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_every_library_gives_the_same_rows_in_any_order_of_columns(frame):
    schema = Schema.of(frame(CELLS))
    assert schema == Schema.of(pd.DataFrame(CELLS))
    assert (schema.width, schema.names, list(schema.categories)) == (5, tuple(CELLS), [1])
    assert (schema.categories[1].levels, shown(schema.categories[1])) == (("M", "F"), ["F", "M"])
    assert_array_equal(schema.read(frame(dict(reversed(CELLS.items())))), ROWS)
    for i in range(4):
        assert_array_equal(
            schema.read(frame({k: v[i : i + 1] for k, v in CELLS.items()})), [ROWS[i]]
        )


def test_lists_and_arrays():
    listed = [list(row) for row in zip(*CELLS.values(), strict=True)]
    for X in (listed, np.array(listed, dtype=object)):
        assert_array_equal(Schema.of(X).read(X), ROWS)
    mixed = [[1.5, "a", Decimal("0.5")], [2, " ", Decimal(1)]]
    assert_array_equal(Schema.of(mixed).read(mixed), [[1.5, 0, 0.5], [2, NAN, 1]])
    plain = np.ones((2, 4))
    assert Schema.of(plain).read(plain) is plain
    assert (Schema.of(plain).names, Schema.of(plain).label(3)) == (None, "x3")
    masked = np.ma.masked_equal([[1, 9], [9, 2]], 9)
    assert_array_equal(Schema.of(masked).read(masked), [[1, NAN], [NAN, 2]])


@pytest.mark.parametrize("names", [[0, 1, 2], list(np.array(["a", "b", "c"])), [("a", 1), 2, "b"]])
def test_columns_are_matched_by_name(names):
    X = pd.DataFrame(np.arange(6.0).reshape(2, 3), columns=names)
    schema = Schema.of(X)
    assert_array_equal(schema.read(X.iloc[:, [2, 0, 1]]), X)
    with pytest.raises(ValueError, match="yet now missing"):
        schema.read(X.iloc[:, :2])
    with pytest.raises(ValueError, match="unseen at fit time:\n- other"):
        schema.read(X.assign(other=1))


def test_rows_without_names_are_matched_by_position_with_a_warning():
    X = pd.DataFrame(np.eye(2), columns=["a", "b"])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        Schema.of(X).read(np.eye(2))
    with pytest.raises(ValueError, match="X has 3 features, but medppl is expecting 2"):
        Schema.of(np.eye(2)).read(np.eye(3))


def test_time_is_read_in_days_whatever_its_resolution_or_zone():
    when = pd.Series(pd.to_datetime(["2024-03-01", None, "2024-08-01"]))
    schema = Schema.of(column(when))
    aware = when.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for same in (when.astype("M8[ns]"), when.astype("M8[s]"), aware, when.dt.date):
        for X in (column(same), pl.from_pandas(column(same))):
            assert_allclose(schema.read(X)[:, 0], [19783, NAN, 19936], rtol=1e-15)
    assert schema.read(column(when.dt.to_period("M")))[0, 0] == 19783
    with pytest.raises(ValueError, match="'c' of X held dates or durations before"):
        schema.read(column(when.astype("int64")))


def test_levels_keep_their_codes_as_they_grow():
    first = Schema.of(column(["york", "bath"]))
    assert_array_equal(first.read(column(["ayr", "bath", None]))[:, 0], [-1, 1, NAN])
    second, rows = first.extended(column(["ayr", "bath"]))
    assert_array_equal(rows[:, 0], [2, 1])
    assert first.categories[0].levels == ("york", "bath")
    assert shown(second.categories[0]) == ["ayr", "bath", "york"]


def test_declared_order_is_kept_and_other_levels_are_sorted():
    doses = ["low", "mid", "high"]
    for X in (
        column(["high", "low"], pd.CategoricalDtype(doses)),
        pl.DataFrame({"c": pl.Series(["high", "low"], dtype=pl.Enum(doses))}),
    ):
        assert shown(Schema.of(X).extended(column(["mid"]))[0].categories[0]) == doses
    by_batch = Schema.of(column([10, 9], "category")).extended(column([2], "category"))[0]
    assert shown(by_batch.categories[0]) == [2, 9, 10]
    bins = column(pd.cut([15, 5], [0, 8, 10, 20]))
    assert shown(Schema.of(bins).categories[0]) == ["(0, 8]", "(10, 20]"]
    assert_array_equal(Schema.of(bins).read(bins)[:, 0], [0, 1])


def test_a_file_that_lacks_the_one_text_level_is_still_read_as_levels():
    schema = Schema.of(column(["3+", "0", "1", "02"] * 20))
    assert_array_equal(schema.read(column([1, None, 0, 2]))[:, 0], [2, NAN, 1, 3])
    flags = Schema.of(column([True, False], "category"))
    assert_array_equal(flags.read(column([False, True]))[:, 0], [1, 0])
    with pytest.raises(ValueError, match="held text or levels before, and now holds numbers"):
        Schema.of(column(["F", "M"])).read(column([0, 1]))


def test_a_column_of_gaps_takes_its_kind_later():
    schema = Schema.of(column([NAN, NAN]))
    assert schema.read(column(["a"]))[0, 0] == -1
    assert schema.extended(column(["a"]))[0].categories[0].levels == ("a",)
    with pytest.raises(ValueError, match="held numbers before"):
        schema.extended(column([1.0]))[0].extended(column(["a"]))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,5", "2,25", "3"], "numbers as text, such as '1,5'.*decimal=','"),
        (["0", "1", "?"], r"among its numbers: '\?'"),
        ([1.5, 2.5, "?"], r"among its numbers: '\?'"),
        (["0.4", "1.2", "0.9", "<0.1"], "among its numbers: '<0.1'"),
        ([*map(str, range(20)), "unknown"], "among its numbers: 'unknown'"),
        (["12%", "7%"], "numbers as text"),
        (["1", "2"] * 20, "numbers as text"),
        (["2024-01-31", "2024-02-01T10:00"], "dates as text"),
        (["01/02/2024", "3 Feb 2024"], "dates as text"),
        ([f"patient {i}" for i in range(50)], "ID or free text"),
        (["male", "female", "Male"], "'male' and 'Male', which differ only in case"),
        (["male", "male "], "differ only in case, spaces"),
        (["caf\u00e9", "cafe\u0301"], "how they were typed"),
        (["1.5", "(2.5)"], r"such as '\(2.5\)'"),
    ],
)
def test_doubtful_text_is_refused_unless_it_is_declared_categorical(values, message):
    with pytest.raises(ValueError, match=f"Column 'c' of X .*{message}"):
        Schema.of(column(values))
    assert len(Schema.of(column(values, "category")).categories[0].levels) == len(set(values))


def test_doubts_are_raised_in_prediction_too():
    with pytest.raises(ValueError, match="differ only in case"):
        Schema.of(column(["M", "F"])).read(column(["m"], "category"))
    with pytest.raises(ValueError, match=r"held numbers before.*'\?'"):
        Schema.of(column([1.0])).read(pd.read_csv(io.StringIO("c\n1\n?")))


def test_a_file_read_with_the_wrong_separator_is_refused():
    with pytest.raises(ValueError, match="another sep="):
        Schema.of(pd.read_csv(io.StringIO("sex;stage\nF;I\nM;II")))
    with pytest.raises(ValueError, match=r"no columns.*another sep="):
        Schema.of(pd.read_csv(io.StringIO("sex;y\nF;1\nM;0")).iloc[:, :-1])


def test_infinity_is_refused_with_its_place():
    X = pd.DataFrame({"sex": ["M", "F"], "ratio": [1, -np.inf]})
    with pytest.raises(ValueError, match="infinity at row 1, column 'ratio'"):
        Schema.of(X)
    with pytest.raises(ValueError, match=r"NaN or infinity.* at row 2, column 1"):
        Schema.of(sparse.csr_matrix([[1, 0], [0, 0], [0, NAN]]))


def test_wide_sparse_rows_need_no_record_for_each_column():
    X = sparse.csr_matrix(([1], ([0], [7])), (2, 5_000_000))
    schema, rows = Schema.of(X).extended(X)
    assert schema == Schema(5_000_000)
    assert (type(rows), rows.dtype, rows[0, 7]) == (sparse.csr_array, float, 1)


def test_an_index_in_another_order_is_refused():
    X = pd.DataFrame({"a": [1, 2, 3]}, index=[7, 8, 9])
    y = pd.Series([0, 1, 0], index=[9, 8, 7])
    with pytest.raises(ValueError, match=r"y.loc\[X.index\]"):
        check_aligned(X, y, "y")
    for paired in (y.loc[X.index], y.to_numpy(), y.reset_index(drop=True), None):
        check_aligned(X, paired, "y")
    assert (row_labels(X).tolist(), row_labels(X.to_numpy())) == ([7, 8, 9], None)


def arrow_backed(table):
    return table.to_pandas(types_mapper=pd.ArrowDtype)


@pytest.mark.parametrize("frame", [pa.table, arrow_backed], ids=["pyarrow", "arrow-backed"])
@pytest.mark.parametrize(
    "declared",
    [
        pa.array([30, 10, 20]),
        pa.array(["low", "mid", "high"]),
        pa.array(["low", "mid", "high"], pa.string_view()),
    ],
    ids=["numbers", "string", "string_view"],
)
def test_an_arrow_dictionary_is_a_category_in_its_own_order(frame, declared):
    chunks = [pa.DictionaryArray.from_arrays(codes, declared) for codes in ([2, None], [0, 1, 2])]
    X = frame(pa.table({"c": pa.chunked_array(chunks)}))
    schema = Schema.of(X)
    assert shown(schema.categories[0]) == declared.to_pylist()
    assert_array_equal(schema.read(X)[:, 0], [0, NAN, 1, 2, 0])


@pytest.mark.parametrize("frame", [pa.table, arrow_backed], ids=["pyarrow", "arrow-backed"])
def test_arrow_views_and_runs_are_read_as_their_values(frame):
    words = pa.array(["b", None, "a"], pa.string_view())
    runs = pa.RunEndEncodedArray.from_arrays([2, 3], [5, None])
    X = frame(pa.table({"words": words, "runs": runs}))
    assert_array_equal(Schema.of(X).read(X), [[0, 5], [NAN, 5], [1, NAN]])


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_integers_of_128_bits_are_numbers(dtype):
    X = pl.DataFrame({"c": pl.Series([2**100, None, 3], dtype=dtype)})
    assert_array_equal(Schema.of(X).read(X)[:, 0], [2.0**100, NAN, 3])


@pytest.mark.parametrize("blank", ["", " ", "\t", "\xa0"])
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_blank_text_among_numbers_is_a_gap(frame, blank):
    X = frame({"bill": ["10.5", blank, " -3", "2e3", None], "visits": ["0", "1", blank, "1", "2"]})
    schema = Schema.of(X)
    assert not schema.categories
    assert_array_equal(schema.read(X).T, [[10.5, NAN, -3, 2000, NAN], [0, 1, NAN, 1, 2]])
    assert_array_equal(schema.read(X[:1]), [[10.5, 0]])  # still text, but with no blank


def test_a_blank_makes_no_numbers_of_levels():
    for X in (column(["1", "2", " "], "category"), column(["01", "02", " "])):
        assert len(Schema.of(X).categories[0].levels) == 2
    scale = Schema.of(column(["3+", "0", "1"]))
    assert_array_equal(scale.extended(column(["1", " ", "0"]))[1][:, 0], [2, NAN, 1])
