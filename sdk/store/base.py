"""What a store holds, and the protocol that each database follows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from sdk.store.asmk import Bag


@dataclass(frozen=True)
class ModelRecord:
    """The model that a store was built with."""

    name: str
    revision: int
    fingerprint: str
    location: str  # where its bundle was, as a hint
    local_features: str  # empty for the text search model

    def __str__(self) -> str:
        return f"{self.name} revision {self.revision} (fingerprint {self.fingerprint[:12]})"


@dataclass(frozen=True)
class Origin:
    """Where an image came from, and enough to tell whether it has changed."""

    path: str | None
    stamp: str | None  # the file's size and times
    digest: str  # of the decoded pixels
    size: tuple[int, int]  # of the upright original
    volume: str | None = None  # where the file's drive was mounted
    inode: int | None = None


@dataclass(frozen=True)
class StoredFeatures:
    vector: np.ndarray
    size: tuple[int, int]  # of the image that the local features' positions refer to
    local: bytes
    bag: Bag


@dataclass(frozen=True)
class Write:
    id: str
    origin: Origin
    features: StoredFeatures | None  # None: the pixels are those already stored
    metadata: str | None  # JSON; None keeps what is stored
    copy: bytes | None  # a downscaled JPEG, for an image that did not come from a file
    text_vector: np.ndarray | None = None  # beside `features`, if text search is on
    thumbnail: bytes | None = None  # a JPEG; without `features`, it is stored only if none is
    moved_from: str | None = None  # the id of a record to take over, if `id` is not stored


@dataclass(frozen=True)
class Record:
    id: str
    origin: Origin
    metadata: str

    @property
    def is_file(self) -> bool:
        """Whether its id is its file's path."""
        return self.id == self.origin.path


class Connection(Protocol):
    """Runs SQL on either database.

    Use `?` for a value and `IN ?` for a list. A vector is bound as an array, and returned as the
    bytes of its FP16 values.
    """

    is_writing: bool

    def execute(self, sql: str, *values: Any) -> list[Any]: ...

    def rows(self, select: str, *values: Any) -> np.ndarray:
        """The one column of whole numbers that `select` gives, in any order. Quick for many."""

    def joined(self, select: str, *values: Any) -> bytes:
        """The one column of bytes that `select` gives, concatenated in its order."""

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def has_table(self, name: str) -> bool: ...

    def add_tables(self, tables: Mapping[str, str]) -> None:
        """Add tables to an existing store. Their SQL has the placeholders of `schema`."""


# Given an open read transaction: a connection on its snapshot, which another thread can use.
Spare = Callable[[Connection], AbstractContextManager[Connection]]


class VectorIndex(Protocol):
    def refresh(self) -> None:
        """Bring the index up to date. This may be slow, so call it outside a transaction."""

    def candidates(
        self, connection: Connection, vector: np.ndarray, count: int, allowed: np.ndarray | None
    ) -> np.ndarray:
        """The approximate `count` nearest rows among `allowed`, roughly nearest first."""


class Database(Protocol):
    name: str  # for messages; it never holds a password
    read_only: bool

    def transaction(self, *, write: bool = False) -> AbstractContextManager[Connection]:
        """A transaction on a consistent snapshot.

        Writers are serialised, so sequence numbers are committed in order.
        """

    def format_version(self) -> int | None:
        """The store's format version, or None if there is no store yet. Writes nothing."""

    def read_version(self, connection: Connection) -> int | None:
        """Like `format_version`, inside a transaction."""

    def write_version(self, connection: Connection, version: int) -> None: ...

    def create(self, fill: Callable[[Connection], None], mode: int) -> None:
        """Create the tables and call `fill`, unless another process has already created them.

        A file gets no permission beyond `mode`.
        """

    def mode(self) -> int:
        """The permissions that a file with this store's contents may have."""

    def spares(self) -> Sequence[Spare]:
        """One for each thread that should help with a large read."""

    def vector_index(self, table: str) -> VectorIndex: ...

    def size(self) -> int:
        """The size on disk, in bytes."""

    def faults(self) -> list[str]:
        """The problems that the database's own integrity check finds."""

    def close(self) -> None: ...
