"""Reading on several connections at once: a disk serves many requests almost as fast as one."""

from __future__ import annotations

import collections
import contextlib
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from more_itertools import iter_except

from sdk._util.forks import ForkAware
from sdk._util.log import log
from sdk.store.base import Connection, Database

Item = TypeVar("Item")


class Spares(ForkAware):
    """Spare connections, each with a thread that only reads. Both start when first needed.

    A spare takes an item only once its transaction has begun. So the caller never waits for one
    that a writer or a pooler holds up, and that may in turn be waiting for the caller.
    """

    def __init__(self, databases: Sequence[Database]) -> None:
        self._databases = databases
        self.after_fork_in_child()
        self.watch_forks()

    def read(
        self,
        connection: Connection,
        read: Callable[[Item, Connection], bytes],
        items: Sequence[Item],
    ) -> Iterator[tuple[Item, bytes]]:
        """Each item with its bytes, as they arrive.

        A spare may see a later commit than `connection`. If that changes what `read` would give, it
        must raise, and is then repeated on `connection`.
        """
        waiting = collections.deque(items)
        arrived = queue.SimpleQueue[tuple[Item, bytes | None]]()

        def assist(database: Database) -> None:
            try:
                with database.transaction() as spare:
                    for item in iter_except(waiting.popleft, IndexError):
                        data = None
                        try:
                            data = read(item, spare)
                        finally:
                            arrived.put((item, data))
            except Exception as error:
                log.debug("a spare connection gave up: %s", error)

        def next_one() -> tuple[Item, bytes | None]:
            with contextlib.suppress(IndexError):
                if arrived.empty():
                    return waiting.popleft(), None
            return arrived.get()

        helpers: list[Future[None]] = []
        try:
            with contextlib.suppress(RuntimeError):  # the store is closing
                for database in self._databases[: max(len(items) - 1, 0)]:
                    helpers.append(self._executor.submit(assist, database))
            for _ in items:
                item, data = next_one()
                yield item, read(item, connection) if data is None else data
        finally:
            waiting.clear()
            for helper in helpers:
                helper.cancel()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        for database in self._databases:
            database.close()

    def after_fork_in_child(self) -> None:
        self._executor = ThreadPoolExecutor(len(self._databases), "embedx read")
