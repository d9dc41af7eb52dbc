"""The tables, and the commit log that in-memory indexes replay to stay up to date."""

from __future__ import annotations

import json
import secrets
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from more_itertools import chunked

from sdk._util.arrays import from_fp16
from sdk.errors import InputError, StoreError
from sdk.store.base import Connection, Origin, Record

FORMAT_VERSION = 2
VECTORS, TEXT_VECTORS = "vectors", "text_vectors"
# The column that orders each table by insertion. An old row may gain its text vector late, so that
# table has its own sequence number.
ORDER_OF = {VECTORS: "row", TEXT_VECTORS: "number"}

MAX_ID_BYTES = 2048  # within what a PostgreSQL index takes
_KEYS_AT_ONCE = 512  # an old SQLite takes 999 values
_KEPT_COMMITS = 1000
_PRUNED_AT_ONCE = 100  # commit numbers, so that most writes leave the oldest page alone

LATEST_COMMIT = "number, token, images FROM commits ORDER BY number DESC LIMIT 1"
THUMBNAILS, ORDERED = "thumbnails", "ordered"
# By column of `checksums`, how to select what it covers.
CHECKSUMMED = {
    "copy": "SELECT row, jpeg FROM copies WHERE row IN ?",
    "text": "SELECT row, vector FROM text_vectors WHERE row IN ?",
}
# What reading damaged bytes raises.
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, msgspec.MsgspecError)

Locals = tuple[np.ndarray, tuple[int, int]]


class DamageError(StoreError):
    def __init__(self, name: str, cause: object) -> None:
        super().__init__(name, cause)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is damaged ({self.args[1]}); run `embedx store check`, and remove the "
            "images that it names or restore a backup"
        )


_TABLES = """
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE commits (
    number {int} PRIMARY KEY, token TEXT NOT NULL, images {int} NOT NULL, removed {blob} NOT NULL);
CREATE TABLE images (
    row {int} PRIMARY KEY, id {blob} NOT NULL UNIQUE, version {int} NOT NULL UNIQUE,
    has_text {int} NOT NULL, origin TEXT NOT NULL, metadata TEXT NOT NULL);
CREATE INDEX images_without_text ON images (row) WHERE has_text = 0;
CREATE TABLE attributes (token TEXT, row {int} {owned}, PRIMARY KEY (token, row)) {keys_only};
CREATE INDEX attributes_by_row ON attributes (row);
CREATE TABLE vectors (row {int} PRIMARY KEY {owned}, vector {vector} NOT NULL);
CREATE TABLE text_vectors (
    number {int} PRIMARY KEY, row {int} NOT NULL UNIQUE {owned}, vector {vector} NOT NULL);
CREATE TABLE locals (
    row {int} PRIMARY KEY {owned}, width {int} NOT NULL, height {int} NOT NULL,
    checksum {int} NOT NULL, data {blob} NOT NULL);
CREATE TABLE copies (row {int} PRIMARY KEY {owned}, jpeg {blob} NOT NULL);
CREATE TABLE bags (row {int} PRIMARY KEY {owned}, data {blob} NOT NULL);
CREATE TABLE members (row {int} PRIMARY KEY {owned}, segment {int} NOT NULL);
CREATE INDEX members_by_segment ON members (segment);
CREATE TABLE segments (
    segment {int} PRIMARY KEY, size {int} NOT NULL, images {blob} NOT NULL, counts {blob} NOT NULL);
CREATE TABLE postings (key {int} PRIMARY KEY, data {blob} NOT NULL)
"""


NEW_IN_FORMAT_2 = {
    THUMBNAILS: """
CREATE TABLE thumbnails (
    row {int} PRIMARY KEY {owned}, checksum {int} NOT NULL, jpeg {blob} NOT NULL)""",
    ORDERED: """
CREATE TABLE ordered (entry {blob}, row {int} {owned}, PRIMARY KEY (entry, row)) {keys_only};
CREATE INDEX ordered_by_row ON ordered (row)""",
    "lookups": """
CREATE TABLE lookups (key {blob}, row {int} {owned}, PRIMARY KEY (key, row)) {keys_only};
CREATE INDEX lookups_by_row ON lookups (row)""",
    "checksums": """
CREATE TABLE checksums (row {int} PRIMARY KEY {owned}, record {int}, copy {int}, text {int})""",
}
ALL_TABLES = [_TABLES, *NEW_IN_FORMAT_2.values()]


def statements(tables: Iterable[str], types: dict[str, str]) -> list[str]:
    return ";".join(tables).format(owned="REFERENCES images ON DELETE CASCADE", **types).split(";")


class Commit(NamedTuple):
    number: int
    token: str  # random, since a store restored from a backup reuses commit numbers
    images: int

    @classmethod
    def latest(cls, connection: Connection) -> Commit:
        return cls(*connection.execute(f"SELECT {LATEST_COMMIT}")[0])

    def is_in(self, connection: Connection) -> bool:
        query = "SELECT 1 FROM commits WHERE number = ? AND token = ?"
        return bool(connection.execute(query, self.number, self.token))

    def removed_since(self, connection: Connection) -> np.ndarray:
        found = connection.execute("SELECT removed FROM commits WHERE number > ?", self.number)
        return np.frombuffer(b"".join(removed for (removed,) in found), "<i8")


def add_commit(
    connection: Connection, previous: int, number: int, images: int, removed: Sequence[int]
) -> None:
    values = number, secrets.token_hex(8), images, np.array(removed, "<i8").tobytes()
    connection.execute("INSERT INTO commits VALUES (?, ?, ?, ?)", *values)
    # An index that is further behind than this is as quickly rebuilt. The first names the store.
    oldest = number - _KEPT_COMMITS - 2 * images
    if oldest > 0 and number // _PRUNED_AT_ONCE > previous // _PRUNED_AT_ONCE:
        connection.execute("DELETE FROM commits WHERE number > 0 AND number < ?", oldest)


def is_migrated(connection: Connection) -> bool:
    """Whether the store has the tables of format 2. It is migrated before anything is written."""
    return connection.is_writing or connection.has_table(THUMBNAILS)


def count_without_text(connection: Connection) -> int:
    return connection.execute("SELECT count(*) FROM images WHERE has_text = 0")[0][0]


def as_key(image_id: str) -> bytes:
    """Bytes, since a file's name need not be valid Unicode."""
    return image_id.encode("utf-8", "surrogatepass")


def as_record(key: bytes, origin: str, metadata: str) -> Record:
    image_id = key.decode("utf-8", "surrogatepass")
    if not isinstance(json.loads(metadata), dict):
        raise TypeError("metadata is not a dict")
    return Record(image_id, msgspec.convert(json.loads(origin), Origin), metadata)


def select_by_keys(connection: Connection, select: str, keys: Iterable[bytes]) -> list[Any]:
    """`select` ends with the column that `keys` are of. `IN ?` takes no bytes."""
    found = []
    for page in chunked(keys, _KEYS_AT_ONCE):
        found += connection.execute(f"{select} IN ({','.join('?' * len(page))})", *page)
    return found


def records(connection: Connection, rows: list[int]) -> dict[int, Record]:
    """Of those `rows` that are stored, oldest first."""
    query = "SELECT row, id, origin, metadata FROM images WHERE row IN ? ORDER BY row"
    found = connection.execute(query, rows) if rows else []
    return {row: as_record(*rest) for row, *rest in found}


def find_all(connection: Connection, ids: Iterable[str]) -> dict[str, tuple[int, Record]]:
    select = "SELECT row, id, origin, metadata FROM images WHERE id"
    found = select_by_keys(connection, select, map(as_key, ids))
    parsed = [(row, as_record(*rest)) for row, *rest in found]
    return {record.id: (row, record) for row, record in parsed}


def find(connection: Connection, image_id: str) -> tuple[int, Record] | None:
    query = "SELECT row, id, origin, metadata FROM images WHERE id = ?"
    found = connection.execute(query, as_key(image_id))
    return (found[0][0], as_record(*found[0][1:])) if found else None


def has_id(connection: Connection, image_id: str) -> bool:
    return bool(connection.execute("SELECT 1 FROM images WHERE id = ?", as_key(image_id)))


def check_id(image_id: str) -> None:
    if (size := len(as_key(image_id))) > MAX_ID_BYTES:
        raise InputError(
            f"an id of {size:,} bytes is past the limit of {MAX_ID_BYTES:,}; shorten it"
        )


def as_rows(found: Iterable[Sequence[Any]]) -> np.ndarray:
    return np.array([row[0] for row in found], np.int64)


def as_vectors(found: Sequence[Sequence[Any]]) -> np.ndarray:
    """Decode the FP16 vectors in the last column, and L2-normalise them."""
    halves = np.frombuffer(b"".join([row[-1] for row in found]), "<f2")
    vectors = from_fp16(halves.reshape(len(found), -1))
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    if not (np.abs(lengths - 1) < 0.05).all():
        raise ValueError("a vector is not of unit length")
    vectors /= lengths[:, None]
    return vectors


def checksum(vector: np.ndarray, local: bytes) -> int:
    return zlib.crc32(local, zlib.crc32(vector.astype("<f2").tobytes()))
