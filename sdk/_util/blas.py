"""Holding BLAS to one thread while the library works, since its own threads share the cores."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl

from sdk._util.forks import ForkAware, cached_property


class _Blas(ForkAware):
    """Its thread count is the process's: the first to come lowers it, the last restores it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.RLock(), 0
        self._counts: list[int] = []
        self.watch_forks()

    @cached_property
    def _libraries(self) -> list[Any]:
        # Not those on OpenMP, such as faiss's: their count is each thread's own, and would stay
        # lowered on the first thread if another came last.
        shared = ["pthreads", "intel", "gnu"]  # OpenBLAS and BLIS, then MKL
        return threadpoolctl.ThreadpoolController().select(threading_layer=shared).lib_controllers

    @contextlib.contextmanager
    def on_one_thread(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._counts = [library.get_num_threads() for library in self._libraries]
                self._set([1] * len(self._counts))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users = max(self._users - 1, 0)  # already 0 in a child forked meanwhile
                if not self._users:
                    self._set(self._counts)

    def _set(self, counts: list[int]) -> None:
        for library, count in zip(self._libraries, counts, strict=True):
            # From 3.8, threadpoolctl ignores every thread but the one that set a count first.
            release = getattr(library, "clear_controlling_thread", lambda force: None)
            release(force=True)
            library.set_num_threads(count)
            release(force=True)

    def before_fork(self) -> None:
        """OpenBLAS stops its threads at a fork, and hangs if they are being started."""
        self._lock.acquire()

    def after_fork_in_parent(self) -> None:
        self._lock.release()

    def after_fork_in_child(self) -> None:
        if self._users:  # the parent's other threads, which will not finish here
            self._set(self._counts)
        self._lock, self._users = threading.RLock(), 0


blas = _Blas()
