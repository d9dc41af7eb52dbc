"""Fork safety.

A child has only the thread that forked. It must not use or free what belongs to its parent's other
threads or to its parent's connections: a held lock, a thread pool, a CUDA context, a socket.
"""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  (first: a fork must take its locks after ours)
import ctypes
import functools
import logging  # noqa: F401  (likewise)
import os
import sys
import threading
import time
import traceback
import weakref
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")
_MAX_IMPORT_SECONDS = 10  # a limit, since the import may itself be waiting for the forking thread


class ForkAware:
    """Mixin with fork hooks. Override those needed, and call `watch_forks` once initialised."""

    def watch_forks(self) -> None:
        with _fork_lock:
            _watched.add(self)

    def before_fork(self) -> None:
        pass

    def after_fork_in_parent(self) -> None:
        pass

    def after_fork_in_child(self) -> None:
        pass


class Owner:
    """Records which process created a resource that cannot be used after a fork."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_this_process(self) -> bool:
        return os.getpid() == self._pid


class cached_property(functools.cached_property[_T]):
    """Without the lock that all instances share before Python 3.12, which a fork can leave held."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        return instance.__dict__.setdefault(self.attrname, self.func(instance))


def never_free(thing: object) -> None:
    """Leak `thing` so that its destructor never runs, even when the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_fork_lock = threading.RLock()
_prepared: list[ForkAware] = []


def _before() -> None:
    _fork_lock.acquire()
    for watched in list(_watched):
        watched.before_fork()
        _prepared.append(watched)
    _wait_for_imports()


def _wait_for_imports() -> None:
    """Pillow and numpy import parts on first use. A child would hang on one that was half done."""
    deadline, this = time.monotonic() + _MAX_IMPORT_SECONDS, threading.get_ident()
    while time.monotonic() < deadline and any(
        _is_importing_for_us(frame) for n, frame in sys._current_frames().items() if n != this
    ):
        time.sleep(0.005)


def _is_importing_for_us(innermost: FrameType) -> bool:
    is_importing = False
    for frame, _ in traceback.walk_stack(innermost):
        module = frame.f_globals.get("__name__", "")
        if is_importing and module.startswith("sdk."):
            return True
        is_importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
    return False


def _after(*, in_child: bool) -> None:
    while _prepared:
        watched = _prepared.pop()
        watched.after_fork_in_child() if in_child else watched.after_fork_in_parent()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before,
        after_in_parent=lambda: _after(in_child=False),
        after_in_child=lambda: _after(in_child=True),
    )
