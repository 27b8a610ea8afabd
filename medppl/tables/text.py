"""Text that may not mean what it seems to: numbers, dates, IDs, markers and other spellings."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

MARKERS = {"nan", "none", "<na>", "na", "n/a", "#n/a", "null", "nat", "?", "-1", "-1.0"}
FEW_ROWS = 30  # fewer cannot show that a column repeats no level, or has none but numbers
FEW_LEVELS = 12  # a scale such as 0, 1, 2, 3+ has no more steps
MOST_LISTED = 10  # words that one message lists

_NUMBER = re.compile(r"[-+−(]?[$€£]? ?[-−]?[.,]?\d[\d.,'’ ]*(e[-+]?\d+)? ?[%$€£)-]?")
# With a leading zero, such as "007", digits are a code.
_PLAIN_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WITH_SEPARATORS = re.compile(r"[-+]?[0-9.,]+([eE][-+]?[0-9]+)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d\d(\d\d)?"
    rf"|\d\d?[- ]?{_MONTH}[- ]?\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})([t ,].*)?"
)
_INSIST = "If the values are levels, give the column a categorical dtype."


def spelling(value: Any) -> str:
    """A value as a file would hold it, so that 1, 1.0 and "1" are one level."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def folded(value: Any) -> str:
    """A spelling without its case, its spare spaces, a last full stop or Unicode's variants."""
    plain = unicodedata.normalize("NFKC", spelling(value)).casefold()
    return " ".join(plain.rstrip("\0. ").split())


def twins(known: Iterable[Any], new: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each new value that is another spelling of an earlier one, after that one."""
    seen = {folded(value): value for value in known}
    for value in new:
        twin = seen.setdefault(folded(value), value)
        if twin is not value:
            yield twin, value


def is_number(value: Any) -> bool:
    """Whether a person would read the value as a number, in any country's notation."""
    return _NUMBER.fullmatch(folded(value)) is not None


def is_plain_number(value: Any) -> bool:
    """Whether the value is a number as a program would write it, such as "-1234.5"."""
    return _PLAIN_NUMBER.fullmatch(str(value).strip()) is not None


def is_blank(value: Any) -> bool:
    """Whether the value is text with nothing in it but spaces."""
    return isinstance(value, str) and not value.strip()


def doubt(
    name: Any, levels: Collection[Any], blanks: Sequence[str], n_new: int, n_rows: int
) -> str | None:
    """Why a text column may not be a category, if `n_new` of its levels came in `n_rows` rows."""
    words = {folded(level): level for level in levels}
    dates = [level for word, level in words.items() if _DATE.fullmatch(word)]
    if 2 * len(dates) > len(words):
        gaps = [level for word, level in words.items() if not _DATE.fullmatch(word)] + [*blanks]
        coerce = f", and with errors='coerce' to make a gap of {gaps[0]!r}" if gaps else ""
        return (
            f"holds dates as text, such as {dates[0]!r}. Convert it with pandas.to_datetime, "
            f"naming the format{coerce}. {_INSIST}"
        )
    if _are_measurements(words, n_rows):
        return f"{numbers_as_text(name, levels, blanks)} {_INSIST}"
    if n_rows >= FEW_ROWS and n_new >= 0.95 * n_rows:
        return (
            f"has {n_new:,} new values in {n_rows:,} rows, as an ID or free text would. Drop it, "
            "or give it a categorical dtype if its values will recur."
        )
    return None


def numbers_as_text(name: Any, values: Collection[Any], blanks: Sequence[str]) -> str:
    """What keeps the values of a column from being numbers, and a remedy for that column alone."""
    words = [value for value in values if not is_number(value)]
    if words:
        if len(words) > MOST_LISTED:
            remedy = "convert the column with pandas.to_numeric and errors='coerce'"
        else:
            remedy = f"read the file with na_values={ {name: words}!r}"
        return (
            f"holds text among its numbers: {words[0]!r}. Correct it, or if such text marks a "
            f"gap, {remedy}."
        )
    spellings = [str(value).strip() for value in values]
    adorned = [each for each in spellings if not _WITH_SEPARATORS.fullmatch(each)]
    commas = [each for each in spellings if "," in each]
    if commas and not adorned:
        # pandas applies neither option to a column that has a blank cell.
        gaps = f", and with na_values={ {name: [*blanks]}!r}" if blanks else ""
        return (
            f"holds numbers as text, such as {commas[0]!r}. Read the file with "
            f"{_separators(commas)}{gaps}."
        )
    odd = adorned or [each for each in spellings if not is_plain_number(each)]
    if odd:
        return (
            f"holds numbers as text, such as {odd[0]!r}. Write each plainly, as in -1234.5, and "
            "convert the column with pandas.to_numeric and errors='coerce'."
        )
    return f"holds numbers as text, such as {spellings[0]!r}. Convert it with pandas.to_numeric."


def _are_measurements(words: Collection[str], n_rows: int) -> bool:
    """Whether folded words are numbers, perhaps with some text, and not a scale like 1, 2, 3+."""
    numbers = [word for word in words if _NUMBER.fullmatch(word)]
    others = [word for word in words if not _NUMBER.fullmatch(word)]
    if not numbers:
        return False
    is_scale = len(numbers) <= FEW_LEVELS and all(word.isdigit() for word in numbers)
    only_gaps = all(word in MARKERS or not any(map(str.isalnum, word)) for word in others)
    if is_scale:
        return only_gaps and (bool(others) or n_rows >= FEW_ROWS)
    return only_gaps or len(numbers) > 2 * len(others)


def _separators(numbers: list[str]) -> str:
    """The options of `read_csv` for numbers with commas. Beside a point, the last is decimal."""
    for number in numbers:
        if "." in number:
            point_is_last = number.rindex(".") > number.rindex(",")
            return "thousands=','" if point_is_last else "decimal=',' and thousands='.'"
    return "decimal=',' or thousands=',', whichever the comma is"
