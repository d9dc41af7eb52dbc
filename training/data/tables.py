"""Users' data files: text, tables as a spreadsheet saves them, and pickles of plain values."""

from __future__ import annotations

import contextlib
import csv
import datetime
import decimal
import io
import pickle
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import chardet

from sdk.errors import InputError

_LINES_ABOVE_HEADER = 20
_DELIMITERS = ",;\t|"
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# Unicode, and the code pages in which Excel saves its default CSV. Central Europe's is left out,
# since it would take a lone £ for a letter.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp932", "gb18030", "cp949"]

Line = tuple[int, list[str]]  # its number, and its cells


class Table(list[dict[str, str]]):
    delimiter = ""  # none in a workbook


def read_text(file: Path) -> str:
    data = file.read_bytes()
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)[
        "encoding"
    ]
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8").read()
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f"{file} is not text that can be read; save it as UTF-8, or as 'CSV UTF-8'"
        )
    if "utf" not in str(encoding).lower() and (word := re.search(r"\w*[^\0-\x7f]\w*", text)):
        message = f"{file} is read as {encoding}; if {word[0]!r:.40} is wrong, save it as UTF-8"
        warnings.warn(message, UserWarning, stacklevel=2)
    return text


class _PlainUnpickler(pickle.Unpickler):
    """Some data sets come as pickles. With no globals to call, a pickle cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


def read_plain_pickle(file: Path) -> Any:
    try:
        return _PlainUnpickler(io.BytesIO(file.read_bytes())).load()
    except Exception as error:  # unpickling raises almost anything on bad bytes
        raise InputError(
            f"{file} is refused ({error}); it must hold plain lists and dicts"
        ) from error


def read_table(
    file: Path,
    optional: Collection[str] = (),
    *,
    keep_others: bool = False,
    **columns: tuple[str, ...],
) -> Table:
    """Read a CSV file's or a workbook's rows, keyed like `columns`: the accepted header names.

    With `keep_others`, the remaining columns are included under their own names, and a row that
    lacks a required cell is left out with a warning.
    """
    required, found = [key for key in columns if key not in optional], []
    for delimiter, lines in _readings(file):
        for _, cells in _first(lines):
            if set(indices := _indices(cells, columns)) >= set(required):
                found.append((cells, indices, delimiter, lines))
                break
    if not found:
        wanted = "; ".join(" or ".join(columns[key][:6]) for key in required)
        raise InputError(f"{file} has no header; its first line must name the columns: {wanted}")
    if len(found) > 1 and file.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{file} has {len(found)} sheets with these columns; keep one")
    header, indices, delimiter, lines = max(found, key=lambda each: len(each[0]))

    names = [" ".join(cell.split()) for cell in header]
    alike = list(map(_normalised, header))
    twice = [names[index] for index in indices.values() if alike.count(alike[index]) > 1]
    others = {name: n for n, name in enumerate(names) if name and n not in indices.values()}
    if keep_others:
        twice += [name for name in others if names.count(name) > 1 or name in indices]
        indices |= others
    if twice:
        raise InputError(f"{file} has two columns called {twice[0]}; rename or remove one")
    try:
        table = Table(_rows(file, lines, names, indices, required, lenient=keep_others))
    except csv.Error as error:
        raise InputError(f"{file}, {error}") from error
    if not table:
        raise InputError(f"{file} has a header and no rows; add some")
    table.delimiter = delimiter
    return table


def _readings(file: Path) -> Iterator[tuple[str, Iterator[Line]]]:
    """Each way to read the file, with its delimiter: a workbook's sheets, or text by each one."""
    if file.suffix.lower() not in _WORKBOOKS:
        text = read_text(file)
        # Google Landmarks puts all of a landmark's ids in one field, which can exceed csv's limit.
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        yield from ((delimiter, _csv_lines(text, delimiter)) for delimiter in _DELIMITERS)
        return
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(file) as book:
            sheets = [book.get_sheet_by_name(name).to_python(False) for name in book.sheet_names]
    except CalamineError as error:
        raise InputError(
            f"{file} is not a workbook that can be read ({error}); save it again"
        ) from error
    for sheet in sheets:
        yield "", enumerate((list(map(_as_text, row)) for row in sheet), 1)


def _csv_lines(text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True
    )
    try:
        yield from ((reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num}: {error}") from error


def _first(lines: Iterator[Line]) -> Iterator[Line]:
    """Those that may be the header. With the wrong delimiter, quotes seem out of place."""
    with contextlib.suppress(csv.Error):
        for _ in range(_LINES_ABOVE_HEADER):
            if line := next(lines, None):
                yield line


def _as_text(cell: object) -> str:
    """A workbook's cell as its CSV file would have it."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return format(decimal.Decimal(f"{cell:.15g}"), "f")
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)


def _normalised(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _indices(header: list[str], columns: dict[str, tuple[str, ...]]) -> dict[str, int]:
    alike = list(map(_normalised, header))
    return {
        key: alike.index(name)
        for key, names in columns.items()
        for name in map(_normalised, reversed(names))
        if name in alike
    }


def _rows(
    file: Path,
    lines: Iterator[Line],
    header: list[str],
    indices: dict[str, int],
    required: list[str],
    *,
    lenient: bool,
) -> Iterator[dict[str, str]]:
    left_out: dict[str, int] = {}  # what was, and the first line on which
    for number, cells in lines:
        cells = [cell.strip() for cell in cells]
        if not any(cells) or [" ".join(cell.split()) for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            raise csv.Error(f"line {number}: more cells than columns; put such text in quotes")
        row = {key: "".join(cells[index : index + 1]) for key, index in indices.items()}
        if empty := [header[indices[key]] for key in required if not row[key]]:
            if not lenient:
                raise csv.Error(
                    f"line {number}: {cells} has no {empty[0]}; fill it in, or remove it"
                )
            left_out.setdefault(f"rows with no {empty[0]} are", number)
            continue
        for column, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
            if lenient and cell and not name:
                left_out.setdefault(f"column {column} has no heading, and is", number)
        yield row
    for what, number in left_out.items():
        warnings.warn(f"{file}, line {number}: {what} left out", UserWarning, stacklevel=2)
