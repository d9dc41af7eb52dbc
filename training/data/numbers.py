"""Telling a spreadsheet's numbers from its codes, with decimal points or commas."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from sdk.errors import InputError

Number = int | float
Readings = dict[str, Number]  # a cell's value, by decimal mark

_MAX_DIGITS = 15  # a spreadsheet keeps no more, so a longer run is a code
_CURRENCY = re.compile(r"[$€£¥₹]")
_PATTERNS = {
    mark: re.compile(
        rf"-?(0|[1-9]\d*|[1-9]\d{{0,2}}([{group} '\u2019\xa0\u202f])\d{{3}}(\2\d{{3}})*"
        rf"|(?=[{mark}]))([{mark}]\d+)?",
        re.ASCII,
    )
    for mark, group in ((".", ","), (",", "."))
}


def typed_columns(
    columns: Mapping[str, Sequence[str]], usual_mark: str | None
) -> dict[str, dict[str, Number]]:
    """For each column of numbers, the value of each of its cells that is one.

    A cell such as 1,234 takes the decimal mark of its column, or else of the table. Failing that,
    one with `usual_mark` takes that.
    """
    numeric = {name: found for name, cells in columns.items() if (found := _column(cells))}
    marks = {name: _marks(found) for name, found in numeric.items()}
    of_table = set[str]().union(*marks.values())
    return {
        name: {
            cell: _value(name, cell, each, marks[name] or of_table, usual_mark)
            for cell, each in found.items()
        }
        for name, found in numeric.items()
    }


def _column(cells: Sequence[str]) -> dict[str, Readings]:
    """Empty unless it holds numbers, with perhaps a few words such as n/a, and no codes."""
    filled = [cell for cell in cells if cell]
    found = {cell: _readings(cell) for cell in filled}
    others = [cell for cell in filled if not found[cell]]
    has_codes = any(re.search(r"\d", cell) for cell in others)
    currencies = {sign for cell in found for sign in _CURRENCY.findall(cell)}
    if has_codes or 2 * len(others) > len(filled) or len(currencies) > 1:
        return {}
    return {cell: readings for cell, readings in found.items() if readings}


def _readings(cell: str) -> Readings:
    text, readings = _CURRENCY.sub("", cell.replace("\u2212", "-"), 1).strip(), Readings()
    for mark, pattern in _PATTERNS.items():
        if pattern.fullmatch(text):
            whole, _, fraction = (re.sub(r"[^\d-]", "", part) for part in text.partition(mark))
            if len(whole) <= _MAX_DIGITS:
                readings[mark] = float(f"{whole}.{fraction}") if fraction else int(whole)
    return readings


def _marks(column: Mapping[str, Readings]) -> set[str]:
    return {mark for readings in column.values() if len(readings) == 1 for mark in readings}


def _value(
    column: str, cell: str, readings: Readings, marks: set[str], usual_mark: str | None
) -> Number:
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if len(marks) == 1:
        return readings[next(iter(marks))]
    if usual_mark and usual_mark in cell:
        return readings[usual_mark]
    raise InputError(
        f"{cell!r} in the column {column!r} may be {' or '.join(map(str, readings.values()))}; "
        "save it with no thousands separator or with other than three decimals, or as .xlsx"
    )
