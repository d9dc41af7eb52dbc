"""How long a call waits for a store that others hold, in all."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from sdk._util.forks import ForkAware
from sdk._util.threads import call_began
from sdk.errors import StoreError

WAIT_SECONDS = 60


def busy_remedy() -> str:
    return f"others have held it for {WAIT_SECONDS} s, so try again"


class Turns(ForkAware):
    """Lets one of this process's writers at a time wait for the store, so the rest hold nothing."""

    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self.watch_forks()

    @contextlib.contextmanager
    def take(self, *, write: bool) -> Iterator[float]:
        """Gives the time by which the call must have the store. Readers need no turn."""
        deadline, lock = call_began() + WAIT_SECONDS, self._lock
        if write and not lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise StoreError(f"{self._name}: {busy_remedy()}")
        try:
            yield deadline
        finally:
            if write:
                lock.release()

    def after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
