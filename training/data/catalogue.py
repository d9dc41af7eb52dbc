"""A spreadsheet of images and their metadata, for `embedx index --metadata`."""

from __future__ import annotations

from pathlib import Path

from sdk._util.files import absolute
from sdk.errors import InputError
from training.data.captions import ImageFinder
from training.data.numbers import Number, typed_columns
from training.data.tables import read_table

Values = dict[str, str | Number]

_KINDS = "image", "photo", "picture", "img"
_NAMES = "file", "filename", "path", "filepath"
_IMAGE_COLUMN = (
    "image",
    *_NAMES,
    *_KINDS,
    *(f"{kind} {name}" for kind in _KINDS for name in (*_NAMES, "name")),
)


def read_catalogue(table: Path, folder: Path) -> dict[str, Values]:
    """Metadata by path. Columns of numbers give numbers, and empty cells are dropped."""
    finder, described = ImageFinder(folder, table), dict[str, Values]()
    rows = read_table(table, keep_others=True, image=_IMAGE_COLUMN)
    columns = {name: [row[name] for row in rows] for name in rows[0] if name != "image"}
    try:
        # Spreadsheets save with semicolons where the comma is the decimal mark.
        numbers = typed_columns(columns, None if rows.delimiter == ";" else ".")
    except InputError as error:
        raise InputError(f"{table}: {error}") from None
    for row in rows:
        name = row.pop("image")
        values: Values = {k: numbers.get(k, {}).get(cell, cell) for k, cell in row.items() if cell}
        if described.setdefault(absolute(finder.find(name)), values) != values:
            raise InputError(f"{table} has two different rows for {name!r}; keep one")
    return described
