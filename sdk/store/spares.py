"""Reading on spare threads, so that the disk or the server works while the caller computes."""

from __future__ import annotations

import collections
import contextlib
import queue
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from more_itertools import ilen, iter_except

from sdk._util.forks import ForkAware
from sdk.store.base import Connection, Spare

Item = TypeVar("Item")


class Spares(ForkAware):
    """A thread for each spare, started when first needed.

    A spare takes an item only once it has its connection. So the caller never waits for one that
    is held up by a writer, which is in turn waiting for the caller.
    """

    def __init__(self, spares: Sequence[Spare]) -> None:
        self._spares = spares
        self.after_fork_in_child()
        self.watch_forks()

    def read(
        self,
        connection: Connection,
        read: Callable[[Item, Connection], bytes],
        items: Sequence[Item],
    ) -> Generator[tuple[Item, bytes], None, None]:
        """Each item with its bytes, as they arrive. Close it before the transaction ends."""
        waiting, left = collections.deque(items), len(items)
        arrived = queue.SimpleQueue[tuple[Item, bytes | BaseException]]()

        def read_one(item: Item, on: Connection) -> None:
            try:
                arrived.put((item, read(item, on)))
            except BaseException as error:
                arrived.put((item, error))

        def assist(spare: Spare) -> None:
            with spare(connection) as on:  # if it fails here, the others do its share
                for item in iter_except(waiting.popleft, IndexError):
                    read_one(item, on)

        helpers: list[Future[None]] = []
        try:
            with contextlib.suppress(RuntimeError):  # the store is closing
                for spare in self._spares[: max(left - 1, 0)]:
                    helpers.append(self._executor.submit(assist, spare))
            while left:
                with contextlib.suppress(IndexError):
                    if arrived.empty():
                        read_one(waiting.popleft(), connection)
                (item, data), left = arrived.get(), left - 1
                if isinstance(data, BaseException):
                    raise data
                yield item, data
        finally:
            for helper in helpers:
                helper.cancel()
            for _ in range(left - ilen(iter_except(waiting.popleft, IndexError))):
                arrived.get()  # a spare may be reading on the caller's connection

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def after_fork_in_child(self) -> None:
        self._executor = ThreadPoolExecutor(len(self._spares), "embedx read")
