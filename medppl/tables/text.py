"""Text that may not mean what it seems to: numbers, dates, IDs, markers and other spellings."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from typing import Any

MARKERS = {"nan", "none", "<na>", "na", "n/a", "#n/a", "null", "nat", "?", "-1", "-1.0"}
FEW_ROWS = 30  # fewer cannot show that a column repeats no level, or has none but numbers
FEW_LEVELS = 12  # a scale such as 0, 1, 2, 3+ has no more steps

_NUMBER = re.compile(r"[-+−(]?[$€£]? ?[-−]?[.,]?\d[\d.,'’ ]*(e[-+]?\d+)? ?[%$€£)-]?")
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
        if (twin := seen.setdefault(folded(value), value)) is not value:
            yield twin, value


def is_number(value: Any) -> bool:
    """Whether a person would read the value as a number, in any country's notation."""
    return _NUMBER.fullmatch(folded(value)) is not None


def doubt(levels: Collection[Any], n_new: int, n_rows: int) -> str | None:
    """Why a text column may not be a category, if `n_new` of its levels came in `n_rows` rows."""
    words = {folded(level): level for level in levels}
    dates = [level for word, level in words.items() if _DATE.fullmatch(word)]
    if 2 * len(dates) > len(words):
        return (
            f"holds dates as text, such as {dates[0]!r}. Convert it with pandas.to_datetime, "
            f"naming the format. {_INSIST}"
        )
    numbers = [word for word in words if _NUMBER.fullmatch(word)]
    others = [word for word in words if not _NUMBER.fullmatch(word)]
    measured = len(numbers) > FEW_LEVELS or not all(word.isdigit() for word in numbers)
    only_gaps = all(word in MARKERS or not any(map(str.isalnum, word)) for word in others)
    if numbers and (
        (only_gaps and (measured or others or n_rows >= FEW_ROWS))
        or (measured and len(numbers) > 2 * len(others))
    ):
        return numbers_as_text([words[word] for word in numbers + others]) + f" {_INSIST}"
    if n_rows >= FEW_ROWS and n_new >= 0.95 * n_rows:
        return (
            f"has {n_new:,} new values in {n_rows:,} rows, as an ID or free text would. Drop it, "
            "or give it a categorical dtype if its values will recur."
        )
    return None


def numbers_as_text(values: Collection[Any]) -> str:
    """What keeps these values from being numbers, and the remedy."""
    if strays := [value for value in values if not is_number(value)]:
        return (
            f"holds text among its numbers: {strays[0]!r}. Correct it, or if it marks a gap, "
            f"read the file with na_values=[{strays[0]!r}]."
        )
    if commas := [value for value in values if "," in str(value)]:
        return (
            f"holds numbers as text, such as {commas[0]!r}. Read the file with decimal=',' or "
            "thousands=',', whichever the comma is."
        )
    oddest = max(values, key=lambda value: len(re.sub("[0-9.]|^-", "", str(value))))
    return f"holds numbers as text, such as {oddest!r}. Convert it to numbers."
