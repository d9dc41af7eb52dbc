"""The protocol that every store follows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sdk.codebook import Bag
from sdk.extractor import StoredFeatures
from sdk.metadata import Filter


@dataclass(frozen=True)
class ModelRecord:
    """The model that filled a store."""

    name: str
    revision: int
    fingerprint: str
    location: str  # where its bundle was, as a hint
    local_features: str  # empty for the model of text search

    def __str__(self) -> str:
        return f"{self.name} revision {self.revision} (fingerprint {self.fingerprint[:12]})"


@dataclass(frozen=True)
class Origin:
    """Where an image came from, and enough to tell whether it has changed."""

    path: str | None
    stamp: str | None  # the file's size and times
    digest: str  # of the decoded pixels
    size: tuple[int, int]  # of the upright original


@dataclass(frozen=True)
class Write:
    id: str
    origin: Origin
    features: StoredFeatures | None  # None: the pixels are those already stored
    metadata: str | None  # JSON; None keeps what is stored
    copy: bytes | None  # a reduced JPEG, for an image that came from no file
    text_vector: np.ndarray | None = None  # beside `features`, if text search is on


@dataclass(frozen=True)
class Record:
    id: str
    origin: Origin
    metadata: str


class Reader(Protocol):
    """A store at one moment, narrowed by a filter. Images go by row numbers, never reused."""

    def nearest(self, vector: np.ndarray, count: int) -> np.ndarray:
        """The rows with the highest cosine, best first."""

    def by_words(self, bag: Bag, count: int) -> dict[int, float]:
        """The rows with the highest ASMK score, best first, with their scores."""

    def by_text(self, vector: np.ndarray, count: int) -> tuple[dict[int, float], int]:
        """The best rows with their cosines, and how many rows have no vector for text search."""

    def present(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that are stored and pass the filter, once each and in order."""

    def vectors(self, rows: np.ndarray) -> np.ndarray: ...

    def local(self, row: int) -> tuple[bytes, tuple[int, int]]:
        """Packed local features, and the size that their positions refer to."""

    def record(self, row: int) -> Record: ...


class Store(Protocol):
    name: str  # for messages

    def __len__(self) -> int: ...

    def find(self, image_id: str) -> Record | None: ...

    def copy_of(self, image_id: str) -> bytes | None: ...

    def write(self, writes: Sequence[Write]) -> None:
        """Add, replace or update, all or nothing."""

    def remove(self, ids: Iterable[str]) -> int: ...

    def text_model(self, new: ModelRecord | None = None) -> ModelRecord | None:
        """The model of text search, if that is on. `new` turns it on, if it is not."""

    def without_text(self, after: int, count: int) -> dict[int, Record]:
        """The first rows past `after` that have no vector for text search."""

    def write_text(self, vectors: Mapping[int, np.ndarray]) -> None:
        """By row. Rows that are gone are passed over."""

    def reading(self, where: Filter) -> AbstractContextManager[Reader]: ...

    def close(self) -> None: ...
