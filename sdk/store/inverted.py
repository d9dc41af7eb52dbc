"""Writing the inverted file over visual words, inside the store's own transactions.

It is log-structured. A new image's bag of words is buffered in `bags`. A full buffer is sealed into
an immutable segment with one posting list per word, so that a search reads only its query's words.
Small segments are merged only once, so that the cost of adding an image does not grow with the
store.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sdk.store.asmk import Bag
from sdk.store.base import Connection
from sdk.store.schema import as_rows

SEALED_IMAGES = 1024
MERGED_IMAGES = 8192

WORDS = 1 << 16
BAG = np.dtype([("word", "<u2"), ("signature", "<u8")])
IMAGE = np.dtype([("row", "<i8"), ("words", "<u2")])
POSTING = np.dtype([("image", "<u2"), ("signature", "<u8")])  # image: its index in the segment
_MERGE_CHUNK_WORDS = 4096  # words merged at a time, to bound memory

NewNumber = Callable[[], int]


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


def decode_postings(
    found: Sequence[tuple[int, bytes]],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decode rows of `postings` into their words, each word's count, and all the postings."""
    counts = np.array([len(data) for _, data in found], int) // POSTING.itemsize
    postings = np.frombuffer(b"".join([data for _, data in found]), POSTING)
    return (as_rows(found) % WORDS).astype(np.uint16), counts, postings


def posting_chunks(
    connection: Connection, segment: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """A segment's postings as `decode_postings` gives them, a range of words at a time."""
    for first in range(segment * WORDS, (segment + 1) * WORDS, _MERGE_CHUNK_WORDS):
        query = "SELECT * FROM postings WHERE key BETWEEN ? AND ?"
        yield decode_postings(connection.execute(query, first, first + _MERGE_CHUNK_WORDS - 1))


def pack(bag: Bag) -> bytes:
    entries = np.empty(len(bag.words), BAG)
    entries["word"], entries["signature"] = bag.words, bag.signatures
    return entries.tobytes()


def add(connection: Connection, row: int, bag: Bag) -> None:
    connection.execute("INSERT INTO bags VALUES (?, ?)", row, pack(bag))


def compact(connection: Connection, with_deletions: set[int], new_number: NewNumber) -> None:
    """Compact at the end of a write: rewrite half-deleted segments, seal bags, merge segments.

    `with_deletions` are the segments from which this write deleted images.
    """
    for segment in sorted(with_deletions):
        ((size,),) = connection.execute("SELECT size FROM segments WHERE segment = ?", segment)
        ((alive,),) = connection.execute("SELECT count(*) FROM members WHERE segment = ?", segment)
        if 2 * alive <= size:  # so that deleted images' postings do not pile up
            _merge(connection, [segment], new_number())
    while connection.execute("SELECT count(*) FROM bags")[0][0] >= SEALED_IMAGES:
        _seal(connection, new_number())
        query = "SELECT segment, size FROM segments WHERE 2 * size <= ? ORDER BY segment"
        segments, sizes = zip(*connection.execute(query, MERGED_IMAGES), strict=True)
        if (last := int(np.searchsorted(np.cumsum(sizes), MERGED_IMAGES))) < len(sizes):
            _merge(connection, list(segments[: last + 1]), new_number())


def _seal(connection: Connection, segment: int) -> None:
    """Move the oldest buffered bags into a new segment."""
    query = "SELECT row, data FROM bags ORDER BY row LIMIT ?"
    bags = Bags.of(connection.execute(query, SEALED_IMAGES))
    counts = _insert_postings(
        connection, segment, bags.entries["word"], bags.image_indices, bags.entries["signature"]
    )
    _insert_segment(connection, segment, bags.images, counts)
    last = int(bags.images["row"][-1])
    connection.execute("INSERT INTO members SELECT row, ? FROM bags WHERE row <= ?", segment, last)
    connection.execute("DELETE FROM bags WHERE row <= ?", last)


def _merge(connection: Connection, old: list[int], segment: int) -> None:
    """Merge the `old` segments into a new one, dropping deleted images."""
    alive = as_rows(connection.execute("SELECT row FROM members WHERE segment IN ?", old))
    query = "SELECT segment, images FROM segments WHERE segment IN ?"
    parts = {number: np.frombuffer(data, IMAGE) for number, data in connection.execute(query, old)}
    starts = dict(zip(parts, np.cumsum([0, *map(len, parts.values())]).tolist(), strict=False))
    images = np.concatenate(list(parts.values()))
    is_alive = np.isin(images["row"], alive)
    new_index, counts = np.cumsum(is_alive) - 1, np.zeros(WORDS, int)
    for first in range(0, WORDS, _MERGE_CHUNK_WORDS):
        columns = []
        for number in old:
            keys = number * WORDS + first, number * WORDS + first + _MERGE_CHUNK_WORDS - 1
            found = connection.execute("SELECT * FROM postings WHERE key BETWEEN ? AND ?", *keys)
            connection.execute("DELETE FROM postings WHERE key BETWEEN ? AND ?", *keys)
            words, lengths, postings = decode_postings(found)
            image_indices = postings["image"].astype(int) + starts[number]
            columns.append((np.repeat(words, lengths), image_indices, postings["signature"]))
        words, image_indices, signatures = map(np.concatenate, zip(*columns, strict=True))
        kept = is_alive[image_indices]
        counts += _insert_postings(
            connection, segment, words[kept], new_index[image_indices[kept]], signatures[kept]
        )
    connection.execute("DELETE FROM segments WHERE segment IN ?", old)
    connection.execute("UPDATE members SET segment = ? WHERE segment IN ?", segment, old)
    if len(alive):
        _insert_segment(connection, segment, images[is_alive], counts)


def _insert_postings(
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


def _insert_segment(
    connection: Connection, segment: int, images: np.ndarray, counts: np.ndarray
) -> None:
    values = segment, len(images), images.tobytes(), counts.astype("<u2").tobytes()
    connection.execute("INSERT INTO segments VALUES (?, ?, ?, ?)", *values)
