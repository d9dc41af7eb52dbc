"""The rows that follow from an image's record: its filters' indexes, lookups and checksums."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from sdk.store import filters, metadata, schema
from sdk.store.base import Connection, Origin, Record

# Kinds of lookup. Each leads from a hash to rows.
REAL_PATH, SAME_FILE, LIKE_FILE, NOT_NAMED = b"r", b"i", b"s", b"x"
_PAGE = 1024


def lookup_key(kind: bytes, text: str) -> bytes:
    return kind + hashlib.blake2b(schema.as_key(text), digest_size=10).digest()


def file_keys(origin: Origin) -> list[bytes]:
    """By what a rename keeps: the size and mtime, with the inode and without."""
    if origin.stamp is None:
        return []
    kept = origin.stamp.rpartition(" ")[0]
    return [lookup_key(SAME_FILE, f"{kept} {origin.inode}"), lookup_key(LIKE_FILE, kept)]


def real_path(path: str, resolve: Callable[[str], str] = os.path.realpath) -> str:
    """With linked folders resolved. A link to a file is a name of its own."""
    folder, name = os.path.split(path)
    return os.path.join(resolve(folder), name)


def metadata_rows(text: str) -> dict[str, set[Any]]:
    """By table, the keys under which an image with this metadata is indexed."""
    members = list(metadata.members(json.loads(text)))
    return {
        "attributes": {metadata.token(*member) for member in members},
        schema.ORDERED: {filters.entry(*member) for member in members},
    }


def record_checksum(record: Record) -> int:
    return zlib.crc32(json.dumps([record.id, vars(record.origin), record.metadata]).encode())


def index_metadata(connection: Connection, texts: Mapping[int, str], *tables: str) -> None:
    keys = {row: metadata_rows(text) for row, text in texts.items()}
    for table in tables or ("attributes", schema.ORDERED):
        values = [(key, row) for row, by_table in keys.items() for key in by_table[table]]
        connection.execute_many(f"INSERT INTO {table} VALUES (?, ?)", values)


def index_records(connection: Connection, records: Mapping[int, Record]) -> None:
    """Write their lookups and checksums, in place of any that they have."""
    query = "DELETE FROM lookups WHERE row IN ? AND key < ?"
    connection.execute(query, list(records), NOT_NAMED)
    resolve, lookups = functools.cache(os.path.realpath), []
    for row, record in records.items():
        if record.is_file:
            keys = file_keys(record.origin)
            if (real := real_path(record.id, resolve)) != record.id:
                keys.append(lookup_key(REAL_PATH, real))
            lookups += [(key, row) for key in keys]
    connection.execute_many("INSERT INTO lookups VALUES (?, ?)", lookups)
    connection.execute_many(
        "INSERT INTO checksums (row, record) VALUES (?, ?)"
        " ON CONFLICT (row) DO UPDATE SET record = excluded.record",
        [(row, record_checksum(record)) for row, record in records.items()],
    )


def write_checksums(connection: Connection, column: str, blobs: Mapping[int, bytes]) -> None:
    values = [(zlib.crc32(blob), row) for row, blob in blobs.items()]
    connection.execute_many(f"UPDATE checksums SET {column} = ? WHERE row = ?", values)


def backfill(connection: Connection) -> None:
    """Fill the tables that format 1 lacks."""
    after = 0
    query = "SELECT row, id, origin, metadata FROM images WHERE row > ? ORDER BY row LIMIT ?"
    while found := connection.execute(query, after, _PAGE):
        records = {}
        for after, *columns in found:
            with contextlib.suppress(*schema.DAMAGE):  # the check reports it, and it can be removed
                records[after] = schema.as_record(*columns)
        index_metadata(connection, {r: x.metadata for r, x in records.items()}, schema.ORDERED)
        index_records(connection, records)
        for column, select in schema.CHECKSUMMED.items():
            write_checksums(connection, column, dict(connection.execute(select, list(records))))
