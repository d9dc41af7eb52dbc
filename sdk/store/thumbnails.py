"""The table of thumbnails, and the cursor of their backfill.

A store of format 1 has no such table: reads then find nothing.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping

from sdk.store import schema
from sdk.store.base import Connection, Record

# A setting: the images after this row have not been tried yet. It is absent once all have been.
_CURSOR = "thumbnail backfill"
_MISSING = "NOT EXISTS (SELECT 1 FROM thumbnails WHERE thumbnails.row = images.row)"


def read(connection: Connection, rows: Iterable[int]) -> dict[int, bytes]:
    """The thumbnails that exist and are intact."""
    return {row: jpeg for row, jpeg in _checked(connection, rows).items() if jpeg is not None}


def damaged(connection: Connection, rows: Iterable[int]) -> list[int]:
    """The `rows` whose thumbnails fail their checksum."""
    return [row for row, jpeg in _checked(connection, rows).items() if jpeg is None]


def write(connection: Connection, jpegs: Mapping[int, bytes]) -> None:
    """Store each, unless its row was removed or already has one."""
    if jpegs:
        insert = "INSERT INTO thumbnails SELECT row, ?, ? FROM images WHERE row = ?"
        values = [(zlib.crc32(jpeg), jpeg, row) for row, jpeg in jpegs.items()]
        connection.execute_many(f"{insert} ON CONFLICT DO NOTHING", values)


def count_missing(connection: Connection, after: int = 0) -> int:
    missing = _MISSING if schema.is_migrated(connection) else "1 = 1"
    query = f"SELECT count(*) FROM images WHERE row > ? AND {missing}"
    return connection.execute(query, after)[0][0]


def is_wanted(connection: Connection, image_id: str) -> bool:
    """Whether the image has no thumbnail, and the store could hold one."""
    query = f"SELECT 1 FROM images WHERE id = ? AND {_MISSING}"
    return schema.is_migrated(connection) and bool(
        connection.execute(query, schema.as_key(image_id))
    )


def schedule_backfill(connection: Connection) -> None:
    if count_missing(connection):
        connection.execute("INSERT INTO settings VALUES (?, '0') ON CONFLICT DO NOTHING", _CURSOR)


def backfill_cursor(connection: Connection) -> int | None:
    found = connection.execute("SELECT value FROM settings WHERE key = ?", _CURSOR)
    return int(found[0][0]) if found else None


def next_to_backfill(connection: Connection, count: int) -> dict[int, Record]:
    if (after := backfill_cursor(connection)) is None:
        return {}
    query = f"SELECT row, id, origin, metadata FROM images WHERE row > ? AND {_MISSING}"
    found = connection.execute(f"{query} ORDER BY row LIMIT ?", after, count)
    return {row: schema.as_record(*rest) for row, *rest in found}


def advance_backfill(connection: Connection, row: int) -> None:
    """Mark the images up to `row` as tried. Another process may be further on, or have finished."""
    if (after := backfill_cursor(connection)) is not None and after < row:
        connection.execute("UPDATE settings SET value = ? WHERE key = ?", str(row), _CURSOR)


def end_backfill(connection: Connection) -> None:
    connection.execute("DELETE FROM settings WHERE key = ?", _CURSOR)


def _checked(connection: Connection, rows: Iterable[int]) -> dict[int, bytes | None]:
    """The thumbnails that exist, with None for a damaged one."""
    if not (rows := list(map(int, rows))) or not schema.is_migrated(connection):
        return {}
    query = "SELECT row, checksum, jpeg FROM thumbnails WHERE row IN ? ORDER BY row"
    return {
        row: jpeg if isinstance(jpeg, bytes) and zlib.crc32(jpeg) == checksum else None
        for row, checksum, jpeg in connection.execute(query, rows)
    }
