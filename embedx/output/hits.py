"""Hits and stored items, as table cells and as JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sdk import Hit


def hit_json(hit: Hit) -> dict[str, Any]:
    fields = {name: value for name, value in vars(hit).items() if name != "matches"}
    homography = None if (matrix := hit.homography) is None else matrix.tolist()
    return fields | {"box": hit.box, "homography": homography}


def short_id(image_id: str, path: str | None) -> str:
    """A file's id from the current folder, if it lies below that; else its folder and name."""
    if image_id != path:
        return image_id
    if not (relative := os.path.relpath(path)).startswith(os.pardir):
        return relative
    parts = path.split(os.sep)
    return path if len(parts) <= 3 else os.path.join("...", *parts[-2:])


def with_metadata(
    header: Sequence[str], rows: Sequence[Sequence[str]], metadata: Sequence[Mapping[str, Any]]
) -> tuple[list[str], list[list[str]]]:
    """A table with one more column for each key."""
    keys = list(dict.fromkeys(key for values in metadata for key in values))
    cells = [[_cell(values.get(key, "")) for key in keys] for values in metadata]
    return [*header, *keys], [[*row, *more] for row, more in zip(rows, cells, strict=True)]


def _cell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
