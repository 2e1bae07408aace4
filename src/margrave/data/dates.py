"""Dates as people write them, counted in days since 1970."""

import re
from datetime import UTC, datetime, timedelta

from dateutil import parser

from margrave.data.numbers import Cell, text_of

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
TIME = r"(?P<time>(?:[T ]|, )\s*\d{1,2}:\d\d.{0,24})?"
YEAR_FIRST = re.compile(rf"(\d{{4}})([-/.])(\d\d?)\2(\d\d?){TIME}", re.ASCII)
YEAR_LAST = re.compile(rf"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){TIME}", re.ASCII)
DAY, MONTH = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<month>[a-z]{3,9})\.?"
WITH_MONTH_NAME = [
    re.compile(rf"(?:[a-z]{{3,9}},? )?{start},?[-/ ](?P<year>\d{{4}}|\d\d){TIME}", re.I | re.ASCII)
    for start in (rf"{DAY}[-/ ]{MONTH}", rf"{MONTH}[-/ ]{DAY}")
]
NAMES = parser.parserinfo()


def days(cell: Cell, day_first: bool | None) -> float | None:
    """Return the days since 1970-01-01 in UTC, or None if the cell is no date.

    ``day_first`` says how to read 01/02/2024. With None, such a date is not read.
    """
    try:
        moment = _moment(text_of(cell), day_first)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) / timedelta(days=1)
    except (ValueError, OverflowError):
        return None


def is_date(cell: Cell) -> bool:
    return days(cell, True) is not None or days(cell, False) is not None


def date_text(count: float) -> str:
    return (EPOCH + timedelta(days=count)).date().isoformat()


def _moment(text: str, day_first: bool | None) -> datetime:
    # The shapes are ours because dateutil takes "3" for a date, and swaps day and month unasked.
    if match := YEAR_FIRST.fullmatch(text):
        year, month, day = match[1], match[3], match[4]
    elif (match := YEAR_LAST.fullmatch(text)) and (day_first is not None or match[1] == match[3]):
        year, (day, month) = match[4], (match[1], match[3])[:: 1 if day_first else -1]
    elif match := WITH_MONTH_NAME[0].fullmatch(text) or WITH_MONTH_NAME[1].fullmatch(text):
        year, month, day = match["year"], str(NAMES.month(match["month"])), match["day"]
    else:
        return datetime.fromisoformat(text)
    if len(year) == 2:  # As POSIX has it, whatever today's date is.
        year = ("19" if year >= "69" else "20") + year
    date = datetime(int(year), int(month), int(day))
    if not (time := (match["time"] or "").lstrip("T, ")):
        return date
    try:
        return datetime.fromisoformat(f"{date.date()}T{time}")
    except ValueError:
        return parser.parse(time, default=date, tzinfos=_offset)


def _offset(name: str | None, seconds: int | None) -> int:
    """Refuse a zone that has only a name: its meaning would depend on the machine."""
    if name and seconds is None:
        raise ValueError(name)
    return seconds or 0
