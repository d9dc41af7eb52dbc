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
from sdk.store.base import Connection, Database, ModelRecord, Record, VectorIndex, Write
from sdk.store.metadata import Filter
from sdk.store.reader import Reader
from sdk.store.sqlite import Sqlite
from sdk.store.words import WordIndex
from sdk.store.writer import Writer

MODEL, TEXT_MODEL, UNFINISHED = "model", "text model", "unfinished copy"


class Store:
    """`location` is a file's path or a PostgreSQL URL. Nothing is written before `create`."""

    _words: WordIndex

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.database = _database(os.fspath(location))
        self.name = self.database.name
        self._reset_indexes()

    def model(self, *, unfinished: bool = False) -> ModelRecord | None:
        """The model that the store was built with, or None if there is no store yet."""
        if (version := self.database.format_version()) is None:
            return None
        migrations.check_readable(self.database, version)
        if not unfinished and self.setting(UNFINISHED):
            raise StoreError(f"{self.name} is an unfinished copy; repeat the command that began it")
        return msgspec.convert(self.setting(MODEL), ModelRecord)

    def migrate(self) -> None:
        """Bring a store of an older format up to date. Until then it is used as it is."""
        if (version := self.database.format_version()) is not None:
            migrations.migrate(self.database, version)

    def existing_model(self) -> ModelRecord:
        if (model := self.model()) is None:
            raise StoreError(f"there is no store at {self.name}; make one with `embedx index`")
        return model

    def create(self, model: ModelRecord, settings: Mapping[str, Any] | None = None) -> ModelRecord:
        """Create the store and return its model, which may differ if another process was first."""

        def fill(connection: Connection) -> None:
            for key, value in {MODEL: vars(model), **(settings or {})}.items():
                connection.execute("INSERT INTO settings VALUES (?, ?)", key, json.dumps(value))
            schema.add_commit(connection, 0, 0, [])

        self.database.create(fill)
        return msgspec.convert(self.setting(MODEL), ModelRecord)

    def setting(self, key: str) -> Any:
        with self.database.transaction() as connection:
            found = connection.execute("SELECT value FROM settings WHERE key = ?", key)
            return json.loads(found[0][0]) if found else None

    def text_model(self, new: ModelRecord | None = None) -> ModelRecord | None:
        """The text search model, or None if text search is off. `new` sets it, unless it is set."""
        if new is not None:
            with self.database.transaction(write=True) as connection:
                insert = "INSERT INTO settings VALUES (?, ?) ON CONFLICT DO NOTHING"
                connection.execute(insert, TEXT_MODEL, json.dumps(vars(new)))
        return msgspec.convert(self.setting(TEXT_MODEL), ModelRecord | None)

    def version(self) -> schema.Commit:
        """The latest commit, which changes with every write."""
        with self.database.transaction() as connection:
            return schema.Commit.latest(connection)

    def __len__(self) -> int:
        return self.version().images

    def find(self, image_id: str) -> Record | None:
        with self.database.transaction() as connection:
            query = "SELECT id, origin, metadata FROM images WHERE id = ?"
            found = connection.execute(query, schema.as_key(image_id))
            return schema.as_record(*found[0]) if found else None

    def copy_of(self, image_id: str) -> bytes | None:
        with self.database.transaction() as connection:
            query = "SELECT jpeg FROM copies JOIN images USING (row) WHERE id = ?"
            found = connection.execute(query, schema.as_key(image_id))
        return found[0][0] if found else None

    def wants_thumbnail(self, image_id: str) -> bool:
        with self.database.transaction() as connection:
            return thumbnails.is_wanted(connection, image_id)

    def count_without_thumbnail(self) -> int:
        with self.database.transaction() as connection:
            return thumbnails.count_missing(connection)

    def records(self, *, without_text: bool = False) -> Iterator[tuple[int, Record]]:
        """Every row, read in short transactions."""
        condition = "has_text = 0 AND " * without_text
        query = f"SELECT row, id, origin, metadata FROM images WHERE {condition} row > ?"
        after = 0
        while True:
            with self.database.transaction() as connection:
                found = connection.execute(f"{query} ORDER BY row LIMIT 256", after)
                page = {row: schema.as_record(*rest) for row, *rest in found}
            if not page:
                return
            yield from page.items()
            after = max(page)

    def write(self, writes: Iterable[Write]) -> None:
        """Add, replace or update images in one transaction."""
        with self._writing() as writer:
            for write in writes:
                writer.write(write)

    def write_text(self, vectors: Mapping[int, np.ndarray]) -> None:
        with self._writing() as writer:
            for row, vector in vectors.items():
                writer.write_text(row, vector)

    def remove(self, ids: Iterable[str]) -> int:
        with self._writing() as writer:
            return sum(map(writer.remove, ids))

    def index(self, table: str = schema.VECTORS) -> VectorIndex:
        """The table's vector index, brought up to date. For a large store this may build it."""
        self._indexes[table].refresh()
        return self._indexes[table]

    @contextlib.contextmanager
    def reading(self, where: Filter, vectors: str | None = schema.VECTORS) -> Iterator[Reader]:
        """`vectors` names the table to search. With None, no vector index is loaded."""
        table = vectors or schema.VECTORS
        index = self.index(table) if vectors else self._indexes[table]
        with self.database.transaction() as connection:
            yield Reader(connection, table, index, self._current_words, where)

    def close(self) -> None:
        self.database.close()
        self._reset_indexes()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Writer]:
        with self.database.transaction(write=True) as connection:
            yield (writer := Writer(connection))
            writer.finish()

    def _current_words(self, connection: Connection) -> WordIndex:
        words = self._words = self._words.updated(connection)
        return words

    def _reset_indexes(self) -> None:
        """Indexes start empty and load at the first search, so that adding uses constant memory."""
        self._indexes = {table: self.database.vector_index(table) for table in schema.ORDER_OF}
        self._words = WordIndex()


def _database(location: str) -> Database:
    scheme, is_url, _ = location.partition("://")
    if is_url and scheme in ("postgresql", "postgres"):
        try:
            from sdk.store.postgres import Postgres
        except ImportError as error:
            raise StoreError(
                "PostgreSQL needs the postgres extra: "
                "pip install 'psycopg[binary]' pgvector sqlalchemy"
            ) from error
        return Postgres(location)
    # pathlib collapses a URL's // to /. An address is never echoed, since it may hold a password.
    is_address = (
        is_url or "password=" in location or scheme.startswith(("postgresql:", "postgres:"))
    )
    if is_address or location in ("", ":memory:"):
        raise InputError(
            f"{'that address' if is_address else repr(location)} is not a store; pass a path, such "
            "as 'catalog.db', or a URL as text, such as 'postgresql://user@host/database'"
        )
    return Sqlite(Path(location).expanduser().absolute())
