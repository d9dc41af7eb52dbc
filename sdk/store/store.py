"""A collection of images, with the same interface on SQLite and PostgreSQL."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sdk.errors import InputError, StoreError
from sdk.store import migrations, schema, thumbnails
from sdk.store.asmk import Bag
from sdk.store.base import Connection, Database, ModelRecord, Record, VectorIndex, Write
from sdk.store.filters import Filter, rows_passing
from sdk.store.reader import Reader
from sdk.store.spares import Spares
from sdk.store.sqlite import Sqlite
from sdk.store.words import WordIndex
from sdk.store.writer import Writer

MODEL, TEXT_MODEL, UNFINISHED = "model", "text model", "unfinished copy"
_SELECT_MODEL = f"SELECT value FROM settings WHERE key = '{MODEL}'"
_KEPT_FILTERS = 8


class Store:
    """`location` is a file's path or a PostgreSQL URL. Nothing is written before `create`."""

    _words: WordIndex
    _filtered: dict[object, np.ndarray]

    def __init__(self, location: str | os.PathLike[str], *, read_only: bool = False) -> None:
        self.database = _database(os.fspath(location), read_only)
        self.name, self._is_migrated = self.database.name, False
        self._model_text: str | None = None  # as first read
        self._spares = Spares(self.database.spares())
        self._reset_indexes()

    def model(self, *, unfinished: bool = False) -> ModelRecord | None:
        """The model that the store was built with, or None if there is no store yet."""
        if (version := self.database.format_version()) is None:
            return None
        migrations.check_readable(self.database, version)
        if not unfinished and self.setting(UNFINISHED):
            raise StoreError(f"{self.name} is an unfinished copy; repeat the command that began it")
        return self._record(MODEL, ModelRecord)

    def migrate(self) -> None:
        """Bring a store of an older format up to date. Until then it can only be read."""
        self.check_writable()
        if not self._is_migrated and (version := self.database.format_version()) is not None:
            migrations.migrate(self.database, version)
            self._is_migrated = True

    def check_writable(self) -> None:
        if self.database.read_only:
            raise StoreError(f"{self.name} was opened with read_only=True; open it without that")

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Connection]:
        """It refuses a store that another model's has replaced, as by a restore."""
        if write:
            self.migrate()
        with self.database.transaction(write=write) as connection:
            self._check_model(connection.execute(_SELECT_MODEL)[0][0])
            yield connection

    def existing_model(self) -> ModelRecord:
        if (model := self.model()) is None:
            raise StoreError(f"there is no store at {self.name}; make one with `embedx index`")
        return model

    def create(
        self, model: ModelRecord, settings: Mapping[str, Any] | None = None, mode: int = 0o644
    ) -> ModelRecord:
        """Create the store and return its model, which may differ if another process was first."""

        def fill(connection: Connection) -> None:
            for key, value in {MODEL: vars(model), **(settings or {})}.items():
                connection.execute("INSERT INTO settings VALUES (?, ?)", key, json.dumps(value))
            schema.add_commit(connection, 0, 0, 0, [])

        self.check_writable()
        self.database.create(fill, mode)
        return self._record(MODEL, ModelRecord)

    def setting(self, key: str) -> Any:
        with self.transaction() as connection:
            found = connection.execute("SELECT value FROM settings WHERE key = ?", key)
            return json.loads(found[0][0]) if found else None

    def text_model(self, new: ModelRecord | None = None) -> ModelRecord | None:
        """The text search model, or None if text search is off. `new` sets it, unless it is set."""
        if new is not None:
            with self.transaction(write=True) as connection:
                insert = "INSERT INTO settings VALUES (?, ?) ON CONFLICT DO NOTHING"
                connection.execute(insert, TEXT_MODEL, json.dumps(vars(new)))
        return self._record(TEXT_MODEL, ModelRecord | None)

    def version(self) -> schema.Commit:
        """The latest commit, which changes with every write."""
        with self.transaction() as connection:
            return schema.Commit.latest(connection)

    def __len__(self) -> int:
        return self.version().images

    def find(self, image_id: str) -> Record | None:
        with self.transaction() as connection:
            found = schema.find(connection, image_id)
        return found[1] if found else None

    def copy_of(self, image_id: str) -> bytes | None:
        with self.transaction() as connection:
            query = "SELECT jpeg FROM copies JOIN images USING (row) WHERE id = ?"
            found = connection.execute(query, schema.as_key(image_id))
        return found[0][0] if found else None

    def count_without_text(self) -> int:
        with self.transaction() as connection:
            return schema.count_without_text(connection)

    def count_without_thumbnail(self) -> int:
        with self.transaction() as connection:
            return thumbnails.count_missing(connection)

    def records(self, *, without_text: bool = False) -> Iterator[tuple[int, Record]]:
        """Every row, read in short transactions."""
        condition = "has_text = 0 AND " * without_text
        query = f"SELECT row, id, origin, metadata FROM images WHERE {condition} row > ?"
        after = 0
        while True:
            with self.transaction() as connection:
                found = connection.execute(f"{query} ORDER BY row LIMIT 256", after)
                page = {row: schema.as_record(*rest) for row, *rest in found}
            if not page:
                return
            yield from page.items()
            after = max(page)

    def write(self, writes: Iterable[Write]) -> list[Write]:
        """Add, replace or update images in one transaction.

        Returns those that were refused: they have no features, and others' pixels are stored now.
        """
        with self.writing() as writer:
            return [write for write in writes if not writer.write(write)]

    def write_text(self, vectors: Mapping[int, np.ndarray]) -> None:
        with self.writing() as writer:
            for row, vector in vectors.items():
                writer.write_text(row, vector)

    def remove(self, ids: Iterable[str]) -> int:
        with self.writing() as writer:
            return len(writer.remove(ids))

    def remove_matching(self, where: Filter, page: int) -> int:
        """A `page` of images to each transaction, so that others get the store in between."""
        count = 0
        while True:
            with self.writing() as writer:
                writer.delete(rows := rows_passing(writer.connection, where)[:page].tolist())
            count += len(rows)
            if len(rows) < page:
                return count

    def index(self, table: str = schema.VECTORS) -> VectorIndex:
        """The table's vector index, brought up to date. For a large store this may build it."""
        self._indexes[table].refresh()
        return self._indexes[table]

    @contextlib.contextmanager
    def reading(self, where: Filter, vectors: str | None = schema.VECTORS) -> Iterator[Reader]:
        """`vectors` names the table to search. With None, no vector index is loaded."""
        table = vectors or schema.VECTORS
        index = self.index(table) if vectors else self._indexes[table]
        with self.transaction() as connection:
            yield Reader(
                connection, table, index, self._word_scores, self._allowed(connection, where)
            )

    def close(self) -> None:
        self.database.close()
        self._spares.close()
        self._reset_indexes()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Writer]:
        self.migrate()
        with self.database.transaction(write=True) as connection:
            query = f"SELECT ({_SELECT_MODEL}), {schema.LATEST_COMMIT}"
            ((model, *latest),) = connection.execute(query)
            self._check_model(model)
            yield (writer := Writer(connection, schema.Commit(*latest)))
            writer.finish()

    def _check_model(self, model: str) -> None:
        self._model_text = self._model_text or model
        if model != self._model_text:
            raise StoreError(
                f"{self.name} was replaced while it was open; open a new Retriever on it"
            )

    def _record(self, key: str, kind: Any) -> Any:
        try:
            return msgspec.convert(self.setting(key), kind)
        except msgspec.ValidationError as error:
            raise schema.DamageError(self.name, error) from error

    def _allowed(self, connection: Connection, where: Filter) -> np.ndarray | None:
        """The last few are kept, since one search reads several times, and filters recur."""
        if not where:
            return None
        key, known = (schema.Commit.latest(connection), *where), self._filtered
        if (rows := known.get(key)) is None:
            rows = rows_passing(connection, where)
            self._filtered = dict([*known.items(), (key, rows)][-_KEPT_FILTERS:])
        return rows

    def _word_scores(self, connection: Connection, bag: Bag) -> tuple[np.ndarray, np.ndarray]:
        words = self._words = self._words.updated(connection)
        return words.scores(connection, bag, self._spares)

    def _reset_indexes(self) -> None:
        """Indexes start empty and load at the first search, so that adding uses constant memory."""
        self._indexes = {table: self.database.vector_index(table) for table in schema.ORDER_OF}
        self._words, self._filtered = WordIndex(), {}


def _database(location: str, read_only: bool) -> Database:
    scheme, is_url, _ = location.partition("://")
    if is_url and scheme in ("postgresql", "postgres"):
        try:
            from sdk.store.postgres import Postgres
        except ImportError as error:
            raise StoreError(
                "PostgreSQL needs the postgres extra: pip install 'psycopg[binary]' pgvector"
            ) from error
        return Postgres(location, read_only=read_only)
    # pathlib collapses a URL's // to /. An address is never echoed, since it may hold a password.
    is_address = (
        is_url or "password=" in location or scheme.startswith(("postgresql:", "postgres:"))
    )
    if is_address or location in ("", ":memory:"):
        raise InputError(
            f"{'that address' if is_address else repr(location)} is not a store; pass a path, such "
            "as 'catalog.db', or a URL as text, such as 'postgresql://user@host/database'"
        )
    return Sqlite(Path(location).expanduser().absolute(), read_only=read_only)
