"""The SQLite file: its schema, its transactions, and errors that say what to do."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from sdk.errors import StoreError
from sdk.store.base import ModelRecord

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"EMBX", "big")
_BUSY_SECONDS = 60

_SCHEMA = """
CREATE TABLE settings (key TEXT PRIMARY KEY, value NOT NULL);
CREATE TABLE images (
    row INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB NOT NULL UNIQUE,
    origin TEXT NOT NULL, metadata TEXT NOT NULL);
CREATE TABLE attributes (
    key TEXT, value TEXT, row INTEGER REFERENCES images ON DELETE CASCADE,
    PRIMARY KEY (key, value, row)) WITHOUT ROWID;
CREATE INDEX attributes_by_row ON attributes (row);
CREATE TABLE vectors (
    row INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE,
    words INTEGER NOT NULL, vector BLOB NOT NULL);
CREATE TABLE text_vectors (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    row INTEGER NOT NULL UNIQUE REFERENCES images ON DELETE CASCADE, vector BLOB NOT NULL);
CREATE TABLE locals (
    row INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE,
    width INTEGER NOT NULL, height INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE copies (
    row INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE, jpeg BLOB NOT NULL);
CREATE TABLE bags (
    row INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE, data BLOB NOT NULL);
CREATE TABLE members (
    row INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE, segment INTEGER NOT NULL);
CREATE INDEX members_by_segment ON members (segment);
CREATE TABLE segments (segment INTEGER PRIMARY KEY AUTOINCREMENT, rows BLOB NOT NULL);
CREATE TABLE postings (key INTEGER PRIMARY KEY, data BLOB NOT NULL)
"""

_REMEDIES = {
    "not a database": "it is not an embedx store, so pass another path",
    "malformed": "it is damaged, so restore it from a backup or index the images again",
    "readonly": "make the file and its folder writable",
    "full": "free some disk space",
    "locked": f"another process has held it for {_BUSY_SECONDS} s, so try again",
    "unable to open": "check that its folder exists and is writable",
}


class Database:
    """One connection, which threads take in turn. A forked child opens its own."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._closed = False
        _LIVE.add(self)

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._closed:
                raise StoreError(f"{self.path} is closed; open a new Retriever on it")
            try:
                connection = self._connection = self._connection or self._connect()
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                with connection:
                    yield connection
            except sqlite3.DatabaseError as error:
                remedies = [remedy for sign, remedy in _REMEDIES.items() if sign in str(error)]
                raise StoreError("; ".join([f"{self.path}: {error}", *remedies])) from error

    def model(self) -> ModelRecord | None:
        """The model that filled the store, or None if there is no store yet. Writes nothing."""
        if not self.path.exists():
            return None
        if not self.path.is_file() or self.path.stat().st_size == 1:  # SQLite takes 1 byte for 0
            raise self._no_store()
        with self.transaction() as connection:
            return self._model(connection)

    def create(self, model: ModelRecord) -> ModelRecord:
        """Returns the store's model, which is another process's if that came first."""
        with contextlib.suppress(OSError):  # connecting reports it
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.transaction(write=True) as connection:
            if existing := self._model(connection):
                return existing
            for statement in _SCHEMA.split(";"):
                connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            connection.execute(
                "INSERT INTO settings VALUES ('model', ?), ('removals', 0), ('writes', 0)",
                [json.dumps(asdict(model))],
            )
            return model

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._connection is not None:
                self._connection.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            # The rollback journal, not WAL: the store stays one file that can be copied, and
            # SQLite up to 3.51.2 has a race in WAL checkpoints.
            for pragma in ("synchronous=EXTRA", "foreign_keys=ON", "trusted_schema=OFF"):
                connection.execute(f"PRAGMA {pragma}")
            connection.execute("PRAGMA secure_delete=ON")  # a removed picture leaves the file
        except sqlite3.DatabaseError:
            connection.close()
            raise
        return connection

    def _model(self, connection: sqlite3.Connection) -> ModelRecord | None:
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application == version == tables == 0:
            return None
        if application != APPLICATION_ID:
            raise self._no_store()
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{self.path} is a store of format {version}, and this embedx reads up to "
                f"{FORMAT_VERSION}; upgrade embedx"
            )
        (model,) = connection.execute("SELECT value FROM settings WHERE key = 'model'").fetchone()
        return ModelRecord(**json.loads(model))

    def _no_store(self) -> StoreError:
        return StoreError(f"{self.path} is not an embedx store; pass a store's file, or a new path")


_LIVE: weakref.WeakSet[Database] = weakref.WeakSet()


def _abandon_connections() -> None:
    """Closing the parent's connection in a child could roll back the parent's transaction."""
    for database in _LIVE:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(database._connection))
        database._connection, database._lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_connections)
