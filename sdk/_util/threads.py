"""The thread budget: each object's work runs on its own fixed pool, whoever calls."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import cv2
from more_itertools import iter_except

from sdk._util.blas import blas
from sdk._util.forks import ForkAware
from sdk._util.machine import thread_budget
from sdk._util.timing import WAITING, stage
from sdk.errors import BackendError

Item = TypeVar("Item")
Result = TypeVar("Result")
Other = TypeVar("Other")

_working: set[int] = set()  # the busy threads
_queued_at = contextvars.ContextVar[float | None]("queued at", default=None)


def call_began() -> float:
    """When the call that this thread serves joined its queue, or now. Timeouts count from it."""
    return _queued_at.get() or time.monotonic()


@contextlib.contextmanager
def busy_thread() -> Iterator[int]:
    """Counts this thread as busy, and gives the number of busy threads."""
    thread = threading.get_ident()
    was_busy = thread in _working
    try:
        _working.add(thread)
        yield len(_working)
    finally:
        if not was_busy:
            _working.discard(thread)


class Pool(ForkAware):
    """At most `threads` threads compute, and callers are served in order.

    So memory does not grow with the number of callers. A task shares its own work only with
    threads that are free, and does the rest itself, so tasks never wait for the queue.
    """

    def __init__(self, threads: int | None = None) -> None:
        self.threads = thread_budget(threads)
        # Permanent, since OpenCV's count must not change while it works. It already respects
        # affinity and quotas, so this happens only if the application asked for fewer threads.
        if self.threads < cv2.getNumThreads():
            cv2.setNumThreads(self.threads)
        self._executor, self._closed = ThreadPoolExecutor(self.threads, "embedx"), False
        self.watch_forks()

    def submit(self, work: Callable[..., Result], *args: Any) -> Future[Result]:
        began = call_began()

        def task() -> Result:
            _queued_at.set(began)
            with busy_thread(), blas.on_one_thread():
                return work(*args)

        try:
            return self._executor.submit(contextvars.copy_context().run, task)
        except RuntimeError as error:
            if self._closed:
                raise BackendError("the model is closed; open a new one") from error
            raise

    def run(self, work: Callable[..., Result], *args: Any) -> Result:
        """Do `work` in its turn. A pool's thread already has its turn, and does it at once."""
        if _queued_at.get() is not None:
            return work(*args)
        future = self.submit(work, *args)
        try:
            return result_of(future)
        finally:
            settle([future])  # after Ctrl-C, the caller's buffers must no longer be read

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """`map`, on as many threads as are free."""
        waiting, results = collections.deque(enumerate(items)), dict[int, Result]()

        def drain() -> None:
            for number, item in iter_except(waiting.popleft, IndexError):
                results[number] = work(item)

        def share() -> list[Result]:
            helpers: list[Future[None]] = []
            try:
                with contextlib.suppress(BackendError):  # closing, and this call must finish
                    count = min(self.threads, len(waiting)) - 1
                    helpers += (self.submit(drain) for _ in range(count))
                drain()
            finally:
                waiting.clear()
                settle(helpers)
            for helper in helpers:
                if not helper.cancelled():
                    helper.result()
            return [results[number] for number in range(len(results))]

        return self.run(share)

    def both(
        self, first: Callable[[], Result], second: Callable[[], Other]
    ) -> tuple[Result, Other]:
        """At once if a thread is free. This thread takes `second`."""
        calls: list[Callable[[], Any]] = [second, first]
        other, result = self.each(lambda call: call(), calls)
        return result, other

    def ordered_map(
        self, work: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        """`items` is read on the calling thread. Closing the generator drops what has not begun."""
        if _queued_at.get() is not None:
            yield from map(work, items)
            return
        in_flight: collections.deque[Future[Result]] = collections.deque()
        try:
            for item in items:
                in_flight.append(self.submit(work, item))
                if len(in_flight) > 2 * self.threads:
                    yield result_of(in_flight.popleft())
            while in_flight:
                yield result_of(in_flight.popleft())
        finally:
            settle(in_flight)

    def close(self) -> None:
        """Calls that are queued or running finish first."""
        self._closed = True
        self._executor.shutdown(wait=_queued_at.get() is None)

    def after_fork_in_child(self) -> None:
        _working.clear()
        if not self._closed:
            self._executor = ThreadPoolExecutor(self.threads, "embedx")


@stage(WAITING)
def result_of(future: Future[Result]) -> Result:
    return future.result()


@stage(WAITING)
def settle(futures: Iterable[Future[Any]]) -> None:
    """Drop what has not begun, and wait for the rest."""
    if running := [future for future in futures if not (future.done() or future.cancel())]:
        wait(running)
