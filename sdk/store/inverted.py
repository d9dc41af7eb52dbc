"""The inverted file over visual words, as it is stored.

It is log-structured. A new image's bag of words is buffered in `bags`. A full buffer is sealed into
an immutable segment with one posting list per word, so that a search reads only its query's words.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sdk.store.asmk import Bag
from sdk.store.base import Connection
from sdk.store.schema import as_rows

WORDS = 1 << 16
BAG = np.dtype([("word", "<u2"), ("signature", "<u8")])
IMAGE = np.dtype([("row", "<i8"), ("words", "<u2")])
POSTING = np.dtype([("image", "<u2"), ("signature", "<u8")])  # image: its index in the segment
_CHUNK_WORDS = 4096  # merged or checked at a time, to bound memory


@dataclass(frozen=True)
class Bags:
    images: np.ndarray  # of IMAGE
    entries: np.ndarray  # of BAG, concatenated in image order

    @classmethod
    def of(cls, found: Sequence[tuple[int, bytes]]) -> Bags:
        images = np.array([(row, len(data) // BAG.itemsize) for row, data in found], IMAGE)
        return cls(images, np.frombuffer(b"".join([data for _, data in found]), BAG))

    @property
    def image_indices(self) -> np.ndarray:
        """For each entry, the index of its image."""
        return np.repeat(np.arange(len(self.images), dtype=np.uint16), self.images["words"])


def word_chunks() -> list[range]:
    return [range(first, first + _CHUNK_WORDS) for first in range(0, WORDS, _CHUNK_WORDS)]


def header(connection: Connection, segment: int) -> tuple[np.ndarray, np.ndarray]:
    """A segment's images, and the number of postings of every word."""
    query = "SELECT images, counts FROM segments WHERE segment = ?"
    ((images, counts),) = connection.execute(query, segment)
    return np.frombuffer(images, IMAGE), np.frombuffer(counts, "<u2")


def read_postings(
    connection: Connection, segment: int, words: range
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those of `words` that a segment has, each one's count, and all their postings."""
    query = "SELECT * FROM postings WHERE key BETWEEN ? AND ? ORDER BY key"
    found = connection.execute(query, segment * WORDS + words[0], segment * WORDS + words[-1])
    counts = np.array([len(data) for _, data in found], int) // POSTING.itemsize
    postings = np.frombuffer(b"".join([data for _, data in found]), POSTING)
    return (as_rows(found) % WORDS).astype(np.uint16), counts, postings


def pack(bag: Bag) -> bytes:
    entries = np.empty(len(bag.words), BAG)
    entries["word"], entries["signature"] = bag.words, bag.signatures
    return entries.tobytes()


def add(connection: Connection, row: int, bag: Bag) -> None:
    connection.execute("INSERT INTO bags VALUES (?, ?)", row, pack(bag))


def insert_postings(
    connection: Connection,
    segment: int,
    words: np.ndarray,
    image_indices: np.ndarray,
    signatures: np.ndarray,
) -> np.ndarray:
    """Write a segment's posting lists, and return the number of postings of every word."""
    order = np.argsort(words, kind="stable")
    postings = np.empty(len(words), POSTING)
    postings["image"], postings["signature"] = image_indices[order], signatures[order]
    counts, data = np.bincount(words, minlength=WORDS), postings.tobytes()
    used = np.flatnonzero(counts)
    ends = (np.cumsum(counts[used]) * POSTING.itemsize).tolist()
    bounds = zip((segment * WORDS + used).tolist(), [0, *ends], ends, strict=False)
    rows = ((key, data[start:end]) for key, start, end in bounds)
    connection.execute_many("INSERT INTO postings VALUES (?, ?)", rows)
    return counts
