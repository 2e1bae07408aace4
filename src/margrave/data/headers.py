"""Which row of a table names its columns, and where its values begin."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice, pairwise
from statistics import median_high, median_low

from margrave.core.errors import InputError
from margrave.data.labels import key_of
from margrave.data.numbers import Cell, is_missing, is_number, is_value, text_of, value
from margrave.data.options import Reading
from margrave.data.sheets import SAMPLED_ROWS, Row, Sheet

LABEL_NAMES = ("label", "class", "target")
# A wide table is judged by this many columns at each end.
COLUMNS_JUDGED = 100
ROWS_TO_JUDGE_NUMBERS = 10


def header_and_body(
    sheet: Sheet, sample: list[Row], known_names: Sequence[str], how: Reading
) -> tuple[list[Cell] | None, list[Row]]:
    """Return the header, if any, and the first rows of values. ``sample`` is the first rows."""
    given = how.option("header")
    if given is not None and not isinstance(given, bool):
        rows = list(islice((row for row in sheet.rows() if row[0] >= given), SAMPLED_ROWS + 1))
        if not rows or rows[0][0] != given:
            raise InputError(f"data.header is {given}, but that row of {sheet.path} is empty.")
        return rows[0][1], rows[1:]
    if given is False:
        return None, sample
    if len(sample) == 1 and not any(map(is_value, sample[0][1])):
        return sample[0][1], []
    header, start = _find(sample, known_names)
    if header is None and start < len(sample):
        trained_without = how.guessed.get("header") is False
        if given or (not trained_without and _names_columns(sheet, sample[start:])):
            header, start = start, start + 1
    if given is None and start < len(sample):
        skipped = (
            ", and the rows above are skipped" if (start if header is None else header) else ""
        )
        if header is None:
            why = f"no row names the columns; the values begin in row {sample[start][0]}{skipped}"
            how.guess(sheet.path, "header", False, why)
        else:
            how.guess(sheet.path, "header", sample[header][0], f"it names the columns{skipped}")
    return None if header is None else sample[header][1], sample[start:]


def _ends(cells: list[Cell]) -> list[Cell]:
    wide = len(cells) > 2 * COLUMNS_JUDGED
    return cells[:COLUMNS_JUDGED] + cells[-COLUMNS_JUDGED:] if wide else cells


def _find(sample: list[Row], known_names: Sequence[str]) -> tuple[int | None, int]:
    """Return the places in ``sample`` of a header of words or known names, and of the values."""
    rows = [_ends(cells) for _, cells in sample]
    known = set(map(key_of, known_names))
    # 12% and True are values in a column of such cells, and names above a column of numbers.
    spelt = Counter(
        at for cells in rows for at, c in enumerate(cells) if not is_number(c) and is_value(c)
    )
    values = [
        [is_value(c) if 2 * spelt[at] >= len(rows) else is_number(c) for at, c in enumerate(cells)]
        for cells in rows
    ]
    filled = [len(cells) - cells.count("") for cells in rows]
    numeric = list(map(sum, values))
    words = [
        sum(not (is_numeric or is_missing(c)) for c, is_numeric in zip(*row, strict=True))
        for row in zip(rows, values, strict=True)
    ]
    usual_filled, usual_numeric = median_high(filled), median_high(numeric)

    def holds_a_name(at: int) -> bool:
        # A word that comes again below is a class, as "target" is beside "nontarget".
        return any(
            (key in known or key in LABEL_NAMES)
            and not is_number(cell)
            and not any(cells[column : column + 1] == [cell] for cells in rows[at + 1 :])
            and not any(cells[column : column + 1] == [cell] for cells in rows[:at] if numeric[at])
            for column, cell in enumerate(rows[at])
            for key in [key_of(text_of(cell))]
        )

    def is_heading(at: int) -> bool:
        texts = [text_of(cell) for cell in sample[at][1] if cell != ""]
        counts_columns = len(texts) > 3 and texts == list(map(str, range(len(texts))))
        mostly_text = 2 * numeric[at] < max(1, usual_numeric) and words[at] > median_low(words)
        names_all = len(known) > 1 and known <= set(map(key_of, texts))
        return mostly_text or names_all or holds_a_name(at) or (counts_columns and at == 0)

    top = next(
        (at for at in range(len(sample)) if filled[at] >= usual_filled and not is_heading(at)),
        len(sample),
    )
    headings = [at for at in range(top) if is_heading(at) and filled[at] >= min(2, usual_filled)]
    if headings:
        at = max(
            headings, key=lambda at: (min(filled[at], usual_filled), not _is_remark(sample[at]))
        )
        return at, at + 1
    return None, next((at for at in range(top) if numeric[at]), top)


def _is_remark(row: Row) -> bool:
    return text_of(row[1][0]).startswith("# ")


def _names_columns(sheet: Sheet, sample: list[Row]) -> bool:
    """Tell whether a first row of numbers is a header, as wavelengths, years and bins are."""
    first, *body = (_ends(cells) for _, cells in sample)
    body = [cells for cells in body if len(cells) == len(first)]
    columns = [at for at, cell in enumerate(first) if _number(cell) is not None]
    rows = [[_number(cells[at]) for at in columns] for cells in body]
    below = [[each for each in row if each is not None] for row in rows if None not in row]
    names = [_number(first[at]) or 0.0 for at in columns]
    if not names:  # In a table of categories, no name comes again below.
        again = any(cell == name for cells in body for cell, name in zip(cells, first, strict=True))
        return len(body) >= ROWS_TO_JUDGE_NUMBERS and not again and not any(map(is_missing, first))
    if len(below) < 2 or len(set(names)) < len(names):
        return False
    apart = [
        not min(column) <= name <= max(column)
        for name, column in zip(names, zip(*below, strict=True), strict=True)
    ]
    ordered = _is_ordered(names) and 2 * sum(map(_is_ordered, below)) <= len(below)
    if _has_a_word_of_its_own(sheet, sample[0]):
        return ordered or (all(apart) and (len(names) > 1 or len(below) >= ROWS_TO_JUDGE_NUMBERS))
    even = len({round(b - a, 9) for a, b in pairwise(names)}) == 1
    enough = len(below) >= ROWS_TO_JUDGE_NUMBERS and len(names) > 3
    return enough and ordered and even and 2 * sum(apart) > len(apart)


def _number(cell: Cell) -> float | None:
    by_point = value(cell, ".")
    return value(cell, ",") if by_point is None else by_point


def _is_ordered(values: Sequence[float]) -> bool:
    return len(values) > 2 and len({(a < b) - (a > b) for a, b in pairwise(values)} - {0}) == 1


def _has_a_word_of_its_own(sheet: Sheet, first: Row) -> bool:
    """Look for a word that never comes again in its column, where numbers or classes follow."""
    start, cells = first
    words = {at: cell for at, cell in enumerate(cells) if not (is_value(cell) or is_missing(cell))}
    if not words:
        return False
    counts: dict[int, Counter[Cell]] = {at: Counter() for at in words}
    for index, row in sheet.rows():
        for at in [at for at in counts if index > start and at < len(row)]:
            counts[at][row[at]] += 1
            if row[at] == words[at]:
                del counts[at]
        if not counts:
            break
    return any(
        2 * len(column) <= column.total() + 1 or all(map(is_value, column))
        for column in counts.values()
    )
