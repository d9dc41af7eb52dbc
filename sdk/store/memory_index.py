"""The in-memory vector index of a SQLite store: brute force when small, faiss IVF when large.

It is derived from the store and follows its commits. It is rebuilt when it no longer matches the
store's history or size.
"""

from __future__ import annotations

import contextlib
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from sdk._util.log import log
from sdk.store import schema
from sdk.store.base import Connection
from sdk.store.schema import Commit

if TYPE_CHECKING:
    from sdk.store.ivf import Ivf

EXACT_UP_TO = 50_000
_PAGE = 16_384
_RETRAIN_FACTOR = 2  # retrain once the store has grown or shrunk by this factor
_SAVE_FRACTION = 0.05  # save again once this fraction of the vectors has changed


class File(Protocol):
    """What an index needs of its database."""

    read_only: bool

    def mode(self) -> int: ...

    def transaction(self) -> contextlib.AbstractContextManager[Connection]: ...

    def exclusive(self) -> contextlib.AbstractContextManager[object]: ...


class _Exact:
    def __init__(self) -> None:
        self._rows, self._vectors = np.zeros(0, np.int64), np.zeros((0, 0), np.float32)

    def add(self, rows: np.ndarray, vectors: np.ndarray) -> None:
        count, total = len(self._rows), len(self._rows) + len(rows)
        if total > len(self._vectors):  # with room to spare, so that each add need not copy all
            grown = np.empty((total + total // 8 + 64, vectors.shape[1]), np.float32)
            grown[:count] = self._vectors[:count] if count else 0
            self._vectors = grown
        self._vectors[count:total], self._rows = vectors, np.append(self._rows, rows)

    def remove(self, rows: np.ndarray) -> None:
        """The last vectors fill the gaps."""
        gone = np.isin(self._rows, rows)
        count = len(gone) - int(gone.sum())
        gaps, last = np.flatnonzero(gone[:count]), count + np.flatnonzero(~gone[count:])
        self._rows[gaps], self._vectors[gaps] = self._rows[last], self._vectors[last]
        self._rows = self._rows[:count]

    def search(self, vector: np.ndarray, count: int, allowed: np.ndarray | None) -> np.ndarray:
        if not len(self._rows):
            return self._rows
        rows, cosines = self._rows, self._vectors[: len(self._rows)] @ vector
        if allowed is not None:
            passes = np.isin(rows, allowed)
            rows, cosines = rows[passes], cosines[passes]
        if count < len(rows):
            kept = cosines >= np.partition(cosines, -count)[-count]
            rows, cosines = rows[kept], cosines[kept]
        return rows[np.lexsort((rows, -cosines))]


class MemoryIndex:
    def __init__(self, database: File, table: str, saved: Path) -> None:
        self._database, self._table, self._saved = database, table, saved
        self.vectors: _Exact | Ivf = _Exact()
        self._commit: Commit | None = None  # up to which removals are applied
        self._last = 0  # the sequence number of the last vector added
        self._is_complete = False  # whether it holds every vector up to that commit
        self._unsaved = 0

    def refresh(self) -> None:
        """Catch up with the store, in short transactions so that other processes can write."""
        with self._database.exclusive():
            with self._database.transaction() as connection:
                latest = Commit.latest(connection)
                if self._is_complete and latest == self._commit:
                    return
                count = latest.images
                if self._table == schema.TEXT_VECTORS:
                    count -= schema.count_without_text(connection)
                same_history = self._commit is not None and self._commit.is_in(connection)
            if not (same_history and self._fits_size(self.vectors, count)):
                self._rebuild(latest, count)
            self._is_complete = False
            while not self._is_complete:
                with self._database.transaction() as connection:
                    self._catch_up(connection)
            if not isinstance(self.vectors, _Exact) and self._unsaved > _SAVE_FRACTION * count:
                with contextlib.suppress(OSError):  # then the next process does this work again
                    if not self._database.read_only:
                        notes = [self._commit, self._last]
                        self.vectors.save(self._saved, notes, self._database.mode())
                self._unsaved = 0

    def candidates(
        self, connection: Connection, vector: np.ndarray, count: int, allowed: np.ndarray | None
    ) -> np.ndarray:
        while not self._is_complete or Commit.latest(connection) != self._commit:
            self._catch_up(connection)
        return self.vectors.search(vector, count, allowed)

    @staticmethod
    def _fits_size(vectors: _Exact | Ivf, count: int) -> bool:
        if isinstance(vectors, _Exact):
            return count <= EXACT_UP_TO
        return 1 / _RETRAIN_FACTOR < count / vectors.trained_at < _RETRAIN_FACTOR

    def _rebuild(self, latest: Commit, count: int) -> None:
        """Start afresh: brute force if small, else the saved IVF index if valid, else a new one."""
        self.vectors, self._commit, self._last, self._is_complete = _Exact(), None, 0, False
        if count <= EXACT_UP_TO:
            return
        from sdk.store.ivf import Ivf

        with contextlib.suppress(OSError, EOFError, ValueError, LookupError, zipfile.BadZipFile):
            loaded, (commit, last) = Ivf.load(self._saved)
            with self._database.transaction() as connection:
                if Commit(*commit).is_in(connection) and self._fits_size(loaded, count):
                    self.vectors, self._commit, self._last = loaded, Commit(*commit), last
                    return
            del loaded
        log.info("building %s from %d vectors", self._saved, count)
        start = time.perf_counter()
        built = Ivf.build(lambda: self._pages(latest.number), count)
        log.info("built %s in %.1f s", self._saved, time.perf_counter() - start)
        self.vectors, self._commit, self._last = built, latest, latest.number
        self._unsaved = count

    def _pages(self, up_to: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        after = 0
        while True:
            with self._database.transaction() as connection:
                found = self._page(connection, after, up_to)
            if not found:
                return
            after = found[-1][1]
            yield schema.as_rows(found), schema.as_vectors(found)

    def _page(self, connection: Connection, after: int, up_to: int) -> list[tuple[int, int, bytes]]:
        order = schema.ORDER_OF[self._table]
        query = f"SELECT row, {order}, vector FROM {self._table} WHERE {order} BETWEEN ? AND ?"
        return connection.execute(f"{query} ORDER BY {order} LIMIT ?", after + 1, up_to, _PAGE)

    def _catch_up(self, connection: Connection) -> None:
        """Apply all removals since the last commit seen, and at most one page of additions."""
        self._is_complete, latest = False, Commit.latest(connection)
        if self._commit is not None and len(removed := self._commit.removed_since(connection)):
            self.vectors.remove(removed)
            self._unsaved += len(removed)
        self._commit = latest
        if found := self._page(connection, self._last, latest.number):
            self.vectors.add(schema.as_rows(found), schema.as_vectors(found))
            self._last, self._unsaved = found[-1][1], self._unsaved + len(found)
        self._is_complete = len(found) < _PAGE
