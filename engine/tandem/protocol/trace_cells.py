"""The numbers and times in a trace, as programs and spreadsheets spell them.

A column is read as a whole, since its other cells say what `1.000` or `01/02/2024` means. Where they do not,
and the meaning matters, the cell is refused.
"""

import re
from datetime import UTC, datetime

GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,.'\u2019\s])\d{3})(?:\1\d{3})*(?:(?!\1)[.,]0+)?")
DECIMAL = re.compile(r"\+?\d+(?:[.,]\d+)?(?:[eE][-+]?\d{1,2})?")
MINUTES = re.compile(r"(\d\d):(\d\d[.,]\d+)")
LOCAL_DATE = re.compile(
    r"(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4}),?\s+(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AP]M)?",
    re.IGNORECASE,
)
NAMED_MONTH = re.compile(r"(\d\d?)[- ]([A-Za-z]{3})[a-z]*[- ]")
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
SPREADSHEET_DAYS = range(36_526, 73_051)  # the years 2000 to 2099, as a spreadsheet counts them
WANTED = "save times as 2024-01-31 18:15:46.680"


class BadCell(ValueError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def read_counts(cells: list[str]) -> list[int]:
    numbers = _numbers(cells, "a count of tokens", grouped=True)
    for row, number in enumerate(numbers):
        if not number.is_integer():
            raise BadCell(row, f"{cells[row]!r} is not a whole number of tokens")
    return [int(number) for number in numbers]


def read_seconds(cells: list[str], milliseconds: bool) -> list[float]:
    """Times in seconds, from any origin. `milliseconds` is the unit of bare numbers."""
    if MINUTES.fullmatch(cells[0]):
        return _minutes(cells)
    if re.search(r"\d[-/:]\d", cells[0]):
        return _dates(cells)
    numbers = _numbers(cells, "a time", grouped=milliseconds)
    if milliseconds or numbers[0] > 1e11:  # as seconds since 1970, that would be the year 5000
        return [number / 1000 for number in numbers]
    if all(int(number) in SPREADSHEET_DAYS for number in numbers):
        return [number * 86_400 for number in numbers]
    return numbers


def _numbers(cells: list[str], meaning: str, grouped: bool) -> list[float]:
    # A column of thousands has short cells too. With three digits after every mark, they are decimals.
    if all(re.fullmatch(r"\d+[.,]000", cell) for cell in cells):
        grouped = False
    numbers = []
    for row, cell in enumerate(cells):
        if grouped and (match := GROUPED.fullmatch(cell)):
            cell = cell.replace(match[1], "")
        if not DECIMAL.fullmatch(cell):
            raise BadCell(row, f"{cell[:40]!r} is not {meaning}")
        numbers.append(float(cell.replace(",", ".")))
    return numbers


def _minutes(cells: list[str]) -> list[float]:
    """Excel saves a time with fractions as `15:46.7`. The hour turns when the minutes start over."""
    times: list[float] = []
    for row, cell in enumerate(cells):
        if not (match := MINUTES.fullmatch(cell)):
            raise BadCell(row, f"{cell[:40]!r} is not a time like those above it")
        time = int(match[1]) * 60 + float(match[2].replace(",", "."))
        times.append(time + 3600 * round((times[-1] - time) / 3600) if times else time)
    return times


def _dates(cells: list[str]) -> list[float]:
    readings, errors = [], []
    for day_first in (False, True):
        try:
            times = [_date(row, cell, day_first) for row, cell in enumerate(cells)]
            readings.append([(time - times[0]).total_seconds() for time in times])
        except BadCell as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.row)
    for row, (one, other) in enumerate(zip(readings[0], readings[-1], strict=True)):
        if one != other:
            raise BadCell(row, f"{cells[row]!r} may have the day or the month first: {WANTED}")
    return readings[0]


def _date(row: int, cell: str, day_first: bool) -> datetime:
    text = cell.removesuffix(" UTC")
    if (named := NAMED_MONTH.match(text)) and named[2].lower() in MONTHS:
        text = f"{named[1]}.{MONTHS.index(named[2].lower()) + 1}.{text[named.end() :]}"
    if match := LOCAL_DATE.fullmatch(text):
        first, second, third, hour, minute, seconds, half = match.groups()
        day_first = day_first or text.startswith(f"{first}.")  # nobody writes month.day.year
        month, day = (second, first) if day_first else (first, second)
        year, month, day = (first, second, third) if len(first) == 4 else (third, month, day)
        hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
        text = f"{'20' * (len(year) == 2)}{year}-{month:0>2}-{day:0>2} {hours:02}:{minute}:{seconds or '00'}"
    try:
        time = datetime.fromisoformat(text if ":" in text else "")  # a day alone gives no pace
    except ValueError:
        raise BadCell(row, f"{cell[:40]!r} is not a date with a time: {WANTED}") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
