"""The SQLite file: its transactions, and errors that say what to do."""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import threading
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdk._util.forks import ForkAware, never_free
from sdk.errors import Error, StoreError
from sdk.store import schema
from sdk.store.base import Connection, Spare
from sdk.store.memory_index import MemoryIndex
from sdk.store.waiting import Turns, busy_remedy

APPLICATION_ID = int.from_bytes(b"EMBX", "big")
# A writer that waits inside SQLite keeps new readers out. So it waits briefly, and then pauses.
_ATTEMPT_SECONDS, _PAUSE_SECONDS = 0.2, 0.2
_SPARES = 8
# A transaction that outgrows the page cache syncs the journal each time that it spills.
_WRITER_CACHE_KIB = 16_384
_TYPES = {"int": "INTEGER", "blob": "BLOB", "vector": "BLOB", "keys_only": "WITHOUT ROWID"}

_DAMAGED = ("malformed", "decode", "no such", "constraint", "unsupported file format")
_REMEDIES = {
    "not a database": "it is not an embedx store, so pass another path",
    "readonly": "make the file and its folder writable",
    "full": "free some disk space",
    "I/O error": "check that the disk is sound, and free some disk space",
    "unable to open": "check that its folder exists and is writable",
}


class Sqlite(ForkAware):
    """One connection, shared by threads under a lock, and spares. A forked child opens its own."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.path, self.name, self.read_only = path, str(path), read_only
        self._lock, self._turns = threading.RLock(), Turns(self.name)
        self._connection: sqlite3.Connection | None = None
        self._file: os.stat_result | None = None  # the one that was first opened
        self._closed, self._spares = False, list[Sqlite]()
        self.watch_forks()

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Connection]:
        try:
            with self._turns.take(write=write) as deadline:
                while True:
                    with self._lock:
                        if connection := self._begin(write):
                            with connection:
                                yield _Connection(connection, write)
                            return
                    if time.monotonic() > deadline:
                        raise StoreError(f"{self.path}: {busy_remedy()}")
                    time.sleep(_PAUSE_SECONDS if write else 0.001)
        except Error:
            raise
        except sqlite3.DatabaseError as error:
            if any(fragment in str(error) for fragment in _DAMAGED):
                raise schema.DamageError(self.name, error) from error
            remedies = [remedy for fragment, remedy in _REMEDIES.items() if fragment in str(error)]
            raise StoreError("; ".join([f"{self.path}: {error}", *remedies])) from error
        except schema.DAMAGE as error:
            raise schema.DamageError(self.name, error) from error

    def exclusive(self) -> contextlib.AbstractContextManager[object]:
        """A lock against this process's other threads. It does not block other processes."""
        return self._lock

    def format_version(self) -> int | None:
        if not self.path.exists():
            return None
        # SQLite treats a 1-byte file as empty
        if not self.path.is_file() or self.path.stat().st_size == 1:
            raise self._no_store()
        with self.transaction() as connection:
            return self.read_version(connection)

    def create(self, fill: Callable[[Connection], None], mode: int) -> None:
        """It is made under another name, so that a file at this one is never empty."""
        path = Path(os.path.realpath(self.path))
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            if path.exists():
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.touch(mode & 0o666 | 0o600, exist_ok=False)
            with contextlib.closing(new := Sqlite(partial)), new.transaction(write=True) as tables:
                for statement in schema.statements(schema.ALL_TABLES, _TYPES):
                    tables.execute(statement)
                tables.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                self.write_version(tables, schema.FORMAT_VERSION)
                fill(tables)
            _publish(partial, path)
        except OSError as error:
            raise StoreError(
                f"{self.path}: {error.strerror}; {_REMEDIES['unable to open']}"
            ) from error
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def mode(self) -> int:
        return self.path.stat().st_mode

    def spares(self) -> list[Spare]:
        """Each on its own connection, since a disk serves many reads almost as fast as one."""
        made = [Sqlite(self.path, read_only=True) for _ in range(_SPARES)]
        self._spares += made
        return [each._beside for each in made]

    def vector_index(self, table: str) -> MemoryIndex:
        return MemoryIndex(self, table, self.path.with_name(f"{self.path.name}.{table}.index"))

    def size(self) -> int:
        return self.path.stat().st_size

    def faults(self) -> list[str]:
        """On a connection of its own, so that this process's searches go on meanwhile."""
        with contextlib.closing(own := Sqlite(self.path)), own.transaction() as connection:
            return [
                line for (line,) in connection.execute("PRAGMA integrity_check") if line != "ok"
            ]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._connection is not None:
                self._connection.close()
        for spare in self._spares:
            spare.close()

    def before_fork(self) -> None:
        """Wait for any open transaction: no thread in the child would release its file lock."""
        self._lock.acquire()

    def after_fork_in_parent(self) -> None:
        self._lock.release()

    def after_fork_in_child(self) -> None:
        never_free(self._connection)  # SQLite forbids even closing it in a child
        self._connection = None
        self._lock.release()

    @contextlib.contextmanager
    def _beside(self, _: Connection) -> Iterator[Connection]:
        """The other transaction's lock keeps commits out, so this one sees the same."""
        with self._lock:
            if not (connection := self._begin(write=False)):
                raise StoreError(f"{self.path} has a writer waiting")
            with connection:
                yield _Connection(connection, is_writing=False)

    def _begin(self, write: bool) -> sqlite3.Connection | None:
        """The connection, with all the locks that it will need. None if others hold the file."""
        if self._closed:
            raise StoreError(f"{self.path} is closed; open a new Retriever on it")
        self._check_same_file()
        try:
            connection = self._connection = self._connection or self._connect()
            connection.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
            if not write:
                connection.execute("PRAGMA schema_version").fetchall()  # takes the read lock
        except BaseException as error:
            if self._connection:
                self._connection.rollback()
            if isinstance(error, sqlite3.OperationalError) and "locked" in str(error):
                return None
            raise
        return connection

    def _check_same_file(self) -> None:
        """SQLite would go on with a file that was deleted or replaced, which nobody else sees."""
        try:
            now = self.path.stat()
        except OSError:
            now = None
        self._file = self._file or now
        if self._file and not (now and os.path.samestat(now, self._file)):
            raise StoreError(
                f"{self.path} was replaced or deleted while it was open; open a new Retriever on it"
            )

    def _connect(self) -> sqlite3.Connection:
        # Not `as_uri`, which imports an HTTP client from Python 3.14 on.
        path = urllib.parse.quote(os.fsencode(self.path.as_posix().lstrip("/")), safe="/:")
        connection = sqlite3.connect(
            f"file:///{path}?mode=rw",  # it falls back to reading, and never creates
            timeout=_ATTEMPT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            # The rollback journal, not WAL: the store stays one file that can be copied, and
            # SQLite up to 3.51.2 has a race in WAL checkpoints.
            for pragma in ("synchronous=EXTRA", "foreign_keys=ON", "trusted_schema=OFF"):
                connection.execute(f"PRAGMA {pragma}")
            connection.execute("PRAGMA secure_delete=ON")  # overwrite a removed image's data
            if not self.read_only:
                connection.execute(f"PRAGMA cache_size=-{_WRITER_CACHE_KIB}")
        except sqlite3.DatabaseError:
            connection.close()
            raise
        return connection

    def read_version(self, connection: Connection) -> int | None:
        ((application, version, tables),) = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if application == version == tables == 0:
            raise StoreError(
                f"{self.path} is empty, so it was cut short or is not a store; restore a backup, "
                "or delete it to start a new store"
            )
        if application != APPLICATION_ID:
            raise self._no_store()
        return version

    def write_version(self, connection: Connection, version: int) -> None:
        connection.execute(f"PRAGMA user_version = {version}")

    def _no_store(self) -> StoreError:
        return StoreError(f"{self.path} is not an embedx store; pass a store's file, or a new path")


class _Connection:
    def __init__(self, connection: sqlite3.Connection, is_writing: bool) -> None:
        self._connection, self.is_writing = connection, is_writing

    def execute(self, sql: str, *values: Any) -> list[Any]:
        sql = sql.replace("IN ?", "IN (SELECT value FROM json_each(?))")
        return self._connection.execute(sql, [_to_parameter(value) for value in values]).fetchall()

    def rows(self, select: str, *values: Any) -> np.ndarray:
        query = f"WITH found (number) AS ({select}) SELECT group_concat(number) FROM found"
        return np.fromstring(self.execute(query, *values)[0][0] or "", np.int64, sep=",")

    def joined(self, select: str, *values: Any) -> bytes:
        """In one step, since each row would pass the GIL between threads."""
        if sqlite3.sqlite_version_info < (3, 37):  # its group_concat ends at a zero byte
            return b"".join([data for (data,) in self.execute(select, *values)])
        query = f"WITH found (data) AS ({select}) SELECT CAST(group_concat(data, '') AS BLOB)"
        return self.execute(f"{query} FROM found", *values)[0][0] or b""

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(sql, rows)

    def has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def add_tables(self, tables: Mapping[str, str]) -> None:
        for statement in schema.statements(tables.values(), _TYPES):
            self.execute(statement)


def _publish(source: Path, target: Path) -> None:
    """Give `source` the name `target`, unless another process has just taken that."""
    try:
        os.link(source, target)
    except OSError:
        if not target.exists():  # FAT has no hard links
            source.rename(target)


def _to_parameter(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.astype("<f2").tobytes()
    return json.dumps(value) if isinstance(value, list) else value
