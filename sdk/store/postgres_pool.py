"""A bounded pool that connects on the caller's thread, so a refusal comes at once, with its cause.

psycopg_pool connects in the background, and its callers see only a timeout. SQLAlchemy's pool
takes twice as long to import as a search takes to run.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import psycopg

from sdk.errors import StoreError
from sdk.store.waiting import busy_remedy

MAX_CONNECTIONS, IDLE_CONNECTIONS = 16, 4


class Pooled(psycopg.Connection):
    was_idle = False  # if so, the server may have restarted since it was opened
    pgvector: str | None = None  # the schema that has it, once that is known


class ConnectionPool:
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._name, self._options, self._max_idle = name, options, IDLE_CONNECTIONS
        self._free = threading.Semaphore(MAX_CONNECTIONS)
        self._idle = collections.deque[Pooled]()

    @contextlib.contextmanager
    def connection(self, timeout: float) -> Iterator[Pooled]:
        """After an error it is closed, which rolls back."""
        if not self._free.acquire(timeout=timeout):
            raise StoreError(f"{self._name}: no connection is free; {busy_remedy()}")
        try:
            connection = self._take()
            try:
                yield connection
            except BaseException:
                connection.close()
                raise
            if not connection.closed:
                connection.was_idle = True
                self._idle.append(connection)
                self._trim()
        finally:
            self._free.release()

    def close(self) -> None:
        """Those in use are closed as they come back."""
        self._max_idle = 0
        self._trim()

    def _take(self) -> Pooled:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        # No prepared statements: each query is planned for its own values, and poolers lose them.
        return Pooled.connect(autocommit=True, prepare_threshold=None, **self._options)

    def _trim(self) -> None:
        with contextlib.suppress(IndexError):  # another thread took it first
            while len(self._idle) > self._max_idle:
                self._idle.popleft().close()
