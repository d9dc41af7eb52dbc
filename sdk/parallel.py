"""Work on a stream in threads, in order, reading only a little ahead."""

from __future__ import annotations

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def ordered_map(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """`items` is read on the calling thread. Closing the generator drops what has not begun."""
    in_flight: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(threads, "embedx")
    try:
        for item in items:
            in_flight.append(pool.submit(work, item))
            if len(in_flight) > 2 * threads:
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
