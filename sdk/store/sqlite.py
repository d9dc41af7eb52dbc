"""The store in one SQLite file, searched exactly."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from sqlite3 import Connection

import msgspec
import numpy as np

from sdk.codebook import Bag
from sdk.local import unit_rows
from sdk.metadata import Filter, attributes
from sdk.store import inverted
from sdk.store.base import ModelRecord, Origin, Reader, Record, Write
from sdk.store.database import Database

# Scores are divided by the root of the word counts; with few words, chance would score high.
_FEWEST_WORDS = 200


def _key(image_id: str) -> bytes:
    """Bytes, since a file's name need not be valid Unicode."""
    return image_id.encode("utf-8", "surrogatepass")


def _record(key: bytes, origin: str, metadata: str) -> Record:
    image_id = key.decode("utf-8", "surrogatepass")
    return Record(image_id, msgspec.convert(json.loads(origin), Origin), metadata)


class SqliteStore:
    def __init__(self, database: Database) -> None:
        self.name = str(database.path)
        self._database = database
        self._cache, self._texts = _Cache(), _TextCache()

    def __len__(self) -> int:
        with self._database.transaction() as connection:
            return connection.execute("SELECT count(*) FROM images").fetchone()[0]

    def find(self, image_id: str) -> Record | None:
        with self._database.transaction() as connection:
            query = "SELECT id, origin, metadata FROM images WHERE id = ?"
            found = connection.execute(query, (_key(image_id),)).fetchone()
        return _record(*found) if found else None

    def copy_of(self, image_id: str) -> bytes | None:
        with self._database.transaction() as connection:
            query = "SELECT jpeg FROM copies JOIN images USING (row) WHERE id = ?"
            found = connection.execute(query, (_key(image_id),)).fetchone()
        return found[0] if found else None

    def write(self, writes: Sequence[Write]) -> None:
        with self._database.transaction(write=True) as connection:
            for write in writes:
                _write(connection, write)
            _count(connection, "writes")

    def remove(self, ids: Iterable[str]) -> int:
        removed = 0
        with self._database.transaction(write=True) as connection:
            for image_id in ids:
                query = "SELECT row FROM images WHERE id = ?"
                if found := connection.execute(query, (_key(image_id),)).fetchone():
                    _delete(connection, found[0])
                    removed += 1
            _count(connection, "writes")
        return removed

    def text_model(self, new: ModelRecord | None = None) -> ModelRecord | None:
        with self._database.transaction(write=new is not None) as connection:
            if new is not None:
                insert = "INSERT OR IGNORE INTO settings VALUES ('text model', ?)"
                connection.execute(insert, (json.dumps(asdict(new)),))
            query = "SELECT value FROM settings WHERE key = 'text model'"
            found = connection.execute(query).fetchone()
        return ModelRecord(**json.loads(found[0])) if found else None

    def without_text(self, after: int, count: int) -> dict[int, Record]:
        with self._database.transaction() as connection:
            found = connection.execute(
                "SELECT row, id, origin, metadata FROM images"
                " WHERE row > ? AND row NOT IN (SELECT row FROM text_vectors) ORDER BY row LIMIT ?",
                (after, count),
            )
            return {row: _record(*rest) for row, *rest in found}

    def write_text(self, vectors: Mapping[int, np.ndarray]) -> None:
        with self._database.transaction(write=True) as connection:
            for row, vector in vectors.items():
                _write_text(connection, row, vector)

    @contextlib.contextmanager
    def reading(self, where: Filter) -> Iterator[Reader]:
        with self._database.transaction() as connection:
            self._cache = self._cache.refreshed(connection)
            yield _Reader(connection, self._cache, self._texts, where)

    def close(self) -> None:
        self._database.close()
        self._cache, self._texts = _Cache(), _TextCache()


def _count(connection: Connection, counter: str) -> None:
    connection.execute("UPDATE settings SET value = value + 1 WHERE key = ?", (counter,))


def _delete(connection: Connection, row: int) -> None:
    segment = inverted.segment_of(connection, row)
    connection.execute("DELETE FROM images WHERE row = ?", (row,))
    _count(connection, "removals")
    if segment is not None:
        inverted.tidy(connection, segment)


def _write_text(connection: Connection, row: int, vector: np.ndarray) -> None:
    insert = (
        "INSERT OR IGNORE INTO text_vectors (row, vector) SELECT row, ? FROM images WHERE row = ?"
    )
    connection.execute(insert, (vector.astype("<f2").tobytes(), row))


def _write(connection: Connection, write: Write) -> None:
    query = "SELECT row, metadata FROM images WHERE id = ?"
    row, kept = connection.execute(query, (_key(write.id),)).fetchone() or (None, "{}")
    metadata, origin = write.metadata or kept, json.dumps(asdict(write.origin))
    if (features := write.features) is not None:
        if row is not None:
            _delete(connection, row)
        insert = "INSERT INTO images (id, origin, metadata) VALUES (?, ?, ?)"
        row = connection.execute(insert, (_key(write.id), origin, metadata)).lastrowid or 0
        vector = features.vector.astype("<f2").tobytes()
        words = len(features.bag.words)
        connection.execute("INSERT INTO vectors VALUES (?, ?, ?)", (row, words, vector))
        local = (row, *features.size, features.local)
        connection.execute("INSERT INTO locals VALUES (?, ?, ?, ?)", local)
        inverted.add(connection, row, features.bag)
        if write.text_vector is not None:
            _write_text(connection, row, write.text_vector)
    elif row is None:
        return  # removed by someone else meanwhile
    else:
        update = "UPDATE images SET origin = ?, metadata = ? WHERE row = ?"
        connection.execute(update, (origin, metadata, row))
        connection.execute("DELETE FROM attributes WHERE row = ?", (row,))
    pairs = [(key, value, row) for key, value in attributes(metadata)]
    connection.executemany("INSERT INTO attributes VALUES (?, ?, ?)", pairs)
    if write.copy is not None:
        connection.execute("INSERT OR REPLACE INTO copies VALUES (?, ?)", (row, write.copy))


def _rows(found: Iterable[tuple[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(found), np.int64)


def _vectors(blobs: Sequence[bytes]) -> np.ndarray:
    return unit_rows(np.frombuffer(b"".join(blobs), "<f2").reshape(len(blobs), -1))


@dataclass(frozen=True)
class _Cache:
    """What a search needs in memory. Filled by the first search, so that adding stays flat."""

    writes: int = -1
    removals: int = -1
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # ascending
    words: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    vectors: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    unsealed: tuple[inverted.Postings, ...] = ()

    def refreshed(self, connection: Connection) -> _Cache:
        counters = dict(connection.execute("SELECT key, value FROM settings"))
        if counters["writes"] == self.writes:
            return self
        rows, words, vectors = self.rows, self.words, self.vectors
        if counters["removals"] != self.removals and len(rows):
            alive = np.isin(rows, _rows(connection.execute("SELECT row FROM images")))
            rows, words, vectors = rows[alive], words[alive], vectors[alive]
        query = "SELECT row, words, vector FROM vectors WHERE row > ? ORDER BY row"
        if new := connection.execute(query, (int(self.rows.max(initial=0)),)).fetchall():
            new_rows, new_words, blobs = zip(*new, strict=True)
            added = _vectors(blobs)
            vectors = np.vstack([vectors, added]) if len(rows) else added
            rows, words = np.append(rows, new_rows), np.append(words, new_words)
        unsealed = (inverted.unsealed(connection),)
        return _Cache(counters["writes"], counters["removals"], rows, words, vectors, unsealed)


class _TextCache:
    """The vectors for text search, filled by the first such search. Old rows may gain one."""

    def __init__(self) -> None:
        self._state = 0, np.zeros(0, np.int64), np.zeros((0, 0), np.float32)

    def refreshed(self, connection: Connection, alive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        last, rows, vectors = self._state
        if not (kept := np.isin(rows, alive)).all():
            rows, vectors = rows[kept], vectors[kept]
        query = "SELECT number, row, vector FROM text_vectors WHERE number > ? ORDER BY number"
        if new := connection.execute(query, (last,)).fetchall():
            numbers, new_rows, blobs = zip(*new, strict=True)
            vectors = np.vstack([vectors, _vectors(blobs)]) if len(rows) else _vectors(blobs)
            last, rows = numbers[-1], np.append(rows, new_rows)
        self._state = last, rows, vectors
        return rows, vectors


class _Reader:
    def __init__(
        self, connection: Connection, cache: _Cache, texts: _TextCache, where: Filter
    ) -> None:
        self._connection, self._cache, self._texts = connection, cache, texts
        allowed = np.ones(len(cache.rows), bool)
        for key, values in where.items():
            found = connection.execute(
                "SELECT row FROM attributes"
                " WHERE key = ? AND value IN (SELECT value FROM json_each(?))",
                (key, json.dumps(values)),
            )
            allowed &= np.isin(cache.rows, _rows(found))
        self._allowed = np.flatnonzero(allowed)

    def nearest(self, vector: np.ndarray, count: int) -> np.ndarray:
        if not len(self._allowed):
            return self._allowed
        return self._cache.rows[self._best(self._cache.vectors @ vector, count)]

    def by_words(self, bag: Bag, count: int) -> dict[int, float]:
        cache = self._cache
        scores = np.zeros(len(cache.rows))
        for postings in itertools.chain(cache.unsealed, inverted.sealed(self._connection, bag)):
            places = np.searchsorted(cache.rows, postings.rows)
            alive = np.append(cache.rows, -1)[places] == postings.rows
            scores[places[alive]] = postings.scores(bag)[alive]
        scores /= np.sqrt(cache.words.clip(_FEWEST_WORDS) * max(len(bag.words), 5 * _FEWEST_WORDS))
        best = [place for place in self._best(scores, count) if scores[place] > 0]
        return dict(zip(cache.rows[best].tolist(), scores[best].tolist(), strict=True))

    def by_text(self, vector: np.ndarray, count: int) -> tuple[dict[int, float], int]:
        cache = self._cache
        rows, vectors = self._texts.refreshed(self._connection, cache.rows)
        scores = np.full(len(cache.rows), -np.inf)
        scores[np.searchsorted(cache.rows, rows)] = vectors @ vector if len(rows) else []
        best = [place for place in self._best(scores, count) if scores[place] > -np.inf]
        found = dict(zip(cache.rows[best].tolist(), scores[best].tolist(), strict=True))
        return found, int(np.isinf(scores[self._allowed]).sum())

    def present(self, rows: np.ndarray) -> np.ndarray:
        rows = np.unique(rows)
        return rows[np.isin(rows, self._cache.rows[self._allowed])]

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        return self._cache.vectors[np.searchsorted(self._cache.rows, rows)]

    def local(self, row: int) -> tuple[bytes, tuple[int, int]]:
        query = "SELECT data, width, height FROM locals WHERE row = ?"
        data, width, height = self._connection.execute(query, (row,)).fetchone()
        return data, (width, height)

    def record(self, row: int) -> Record:
        query = "SELECT id, origin, metadata FROM images WHERE row = ?"
        return _record(*self._connection.execute(query, (row,)).fetchone())

    def _best(self, scores: np.ndarray, count: int) -> np.ndarray:
        """Places of the highest allowed scores; among equals, the oldest first."""
        places = self._allowed
        if count < len(places):
            places = places[scores[places] >= np.partition(scores[places], -count)[-count]]
        return places[np.argsort(-scores[places], kind="stable")[:count]]
