"""Readers for collections of photos in which a class is one object or place."""

from __future__ import annotations

import collections
import csv
import re
from pathlib import Path

from sdk.errors import InputError
from sdk.files import image_files

Classes = dict[str, list[str]]  # class -> its photos' paths

_UKBENCH = re.compile(r"ukbench(\d{5})")


def read_classes(source: Path) -> Classes:
    """A folder per class, UKBench's numbered files, or a Google Landmarks CSV file."""
    if source.is_file():
        return _read_landmarks(source)
    classes: Classes = collections.defaultdict(list)
    for path in list_photos(source):
        parts = Path(path).relative_to(source).parts
        if number := _UKBENCH.fullmatch(Path(path).stem):
            classes[str(int(number[1]) // 4)].append(path)
        elif len(parts) > 1:
            classes[parts[0]].append(path)
        else:
            raise InputError(
                f"{path} is in no class folder; give each object a folder of its own in {source}, "
                "or train on it with --unlabelled"
            )
    return dict(classes)


def list_photos(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; pass one that holds photos")
    paths = list(image_files(folder))
    if not paths:
        raise InputError(f"{folder} holds no image files; pass a folder that does")
    return paths


def _read_landmarks(table: Path) -> Classes:
    """`train.csv` or `train_clean.csv`. Photos lie anywhere below its folder, named by their id."""
    files = {Path(path).stem: path for path in list_photos(table.parent)}
    classes: Classes = collections.defaultdict(list)
    try:
        lines = table.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeError as error:
        raise InputError(f"{table} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    lines = [line for line in lines if line.strip(" ,;\t\r\n")]
    # `train_clean.csv` puts all of a landmark's ids in one field, which can pass csv's default.
    csv.field_size_limit(max([csv.field_size_limit(), *map(len, lines)]))
    delimiter = max(",;\t", key="".join(lines[:1]).count)
    rows = csv.reader(lines, delimiter=delimiter)
    header = [name.strip().lower() for name in next(rows, [])]
    ids = "images" if "images" in header else "id"
    if not {ids, "landmark_id"} <= set(header):
        raise InputError(
            f"{table} starts with {header}; its first line must name the columns "
            "landmark_id and either id or images"
        )
    for row in rows:
        fields = dict(zip(header, map(str.strip, row), strict=False))
        if len(row) > len(header) or not fields.get("landmark_id") or not fields.get(ids):
            raise InputError(f"{table}: the row {row} does not fit the columns {header}")
        for photo in fields[ids].split():
            if photo not in files:
                raise InputError(f"{table} lists {photo!r}, but no such photo is in {table.parent}")
            classes[fields["landmark_id"]].append(files[photo])
    return dict(classes)
