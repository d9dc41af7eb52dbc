"""The inverted file over visual words, inside the SQLite file and its transactions.

A new image's bag waits in `bags`, where a search scans it from memory. Once enough have gathered
they are sealed into a segment: a row of postings per word, of which a search reads only its own.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from sqlite3 import Connection

import numpy as np

from sdk.codebook import Bag, word_similarity

SEGMENT_IMAGES = 1024

_WORDS = 1 << 16
_BAG = np.dtype([("word", "<u2"), ("signature", "<u8")])
_POSTING = np.dtype([("image", "<u2"), ("signature", "<u8")])  # image: a place in the segment


@dataclass(frozen=True)
class Postings:
    rows: np.ndarray  # the store's row for each image
    words: np.ndarray  # sorted, one per entry
    entries: np.ndarray  # of _POSTING

    def scores(self, bag: Bag) -> np.ndarray:
        """For each image, the similarity summed over the words that it shares with `bag`."""
        starts = np.searchsorted(self.words, bag.words, "left")
        counts = np.searchsorted(self.words, bag.words, "right") - starts
        offsets = np.repeat(starts - (np.cumsum(counts) - counts), counts)
        found = self.entries[np.arange(counts.sum()) + offsets]
        similarity = word_similarity(found["signature"], np.repeat(bag.signatures, counts))
        return np.bincount(found["image"], similarity, len(self.rows))


def add(connection: Connection, row: int, bag: Bag) -> None:
    data = np.rec.fromarrays([bag.words, bag.signatures], _BAG).tobytes()
    connection.execute("INSERT INTO bags VALUES (?, ?)", (row, data))
    if connection.execute("SELECT count(*) FROM bags").fetchone()[0] >= SEGMENT_IMAGES:
        _seal(connection)


def segment_of(connection: Connection, row: int) -> int | None:
    found = connection.execute("SELECT segment FROM members WHERE row = ?", (row,)).fetchone()
    return found[0] if found else None


def tidy(connection: Connection, segment: int) -> None:
    """Dissolve a segment that has lost half its images, so that dead postings do not pile up."""
    query = "SELECT row FROM members WHERE segment = ?"
    alive = {row for (row,) in connection.execute(query, (segment,))}
    query = "SELECT rows FROM segments WHERE segment = ?"
    rows = np.frombuffer(connection.execute(query, (segment,)).fetchone()[0], "<i8")
    if 2 * len(alive) > len(rows):
        return
    keys = segment * _WORDS, (segment + 1) * _WORDS - 1
    found = connection.execute(
        "SELECT * FROM postings WHERE key BETWEEN ? AND ? ORDER BY key", keys
    )
    postings = _joined(rows, found.fetchall())
    connection.execute("DELETE FROM postings WHERE key BETWEEN ? AND ?", keys)
    connection.execute("DELETE FROM members WHERE segment = ?", (segment,))
    connection.execute("DELETE FROM segments WHERE segment = ?", (segment,))
    order = np.argsort(postings.entries["image"], kind="stable")
    ends = np.searchsorted(postings.entries["image"][order], np.arange(1, len(rows)))
    for row, own in zip(rows.tolist(), np.split(order, ends), strict=True):
        if row in alive:
            add(connection, row, Bag(postings.words[own], postings.entries["signature"][own]))


def unsealed(connection: Connection) -> Postings:
    found = connection.execute("SELECT row, data FROM bags ORDER BY row").fetchall()
    bags = np.frombuffer(b"".join(data for _, data in found), _BAG)
    images = np.repeat(np.arange(len(found)), [len(data) // _BAG.itemsize for _, data in found])
    order = np.argsort(bags["word"], kind="stable")
    entries = np.empty(len(bags), _POSTING)
    entries["image"], entries["signature"] = images[order], bags["signature"][order]
    return Postings(np.array([row for row, _ in found], "<i8"), bags["word"][order], entries)


def sealed(connection: Connection, bag: Bag) -> Iterator[Postings]:
    """Each segment's postings for the words of `bag`. They may name rows since removed."""
    words = json.dumps(bag.words.tolist())
    for segment, rows in connection.execute("SELECT segment, rows FROM segments").fetchall():
        found = connection.execute(
            "SELECT * FROM postings WHERE key IN (SELECT ? + value FROM json_each(?)) ORDER BY key",
            (segment * _WORDS, words),
        )
        yield _joined(np.frombuffer(rows, "<i8"), found.fetchall())


def _joined(rows: np.ndarray, found: list[tuple[int, bytes]]) -> Postings:
    words = np.array([key % _WORDS for key, _ in found], np.uint16)
    counts = [len(data) // _POSTING.itemsize for _, data in found]
    entries = np.frombuffer(b"".join(data for _, data in found), _POSTING)
    return Postings(rows, np.repeat(words, counts), entries)


def _seal(connection: Connection) -> None:
    postings = unsealed(connection)
    insert = "INSERT INTO segments (rows) VALUES (?)"
    segment = connection.execute(insert, (postings.rows.tobytes(),)).lastrowid or 0
    connection.execute("INSERT INTO members SELECT row, ? FROM bags", (segment,))
    connection.execute("DELETE FROM bags")
    words, starts = np.unique(postings.words, return_index=True)
    data = postings.entries.tobytes()
    bounds = [*(starts * _POSTING.itemsize).tolist(), len(data)]
    connection.executemany(
        "INSERT INTO postings VALUES (?, ?)",
        (
            (segment * _WORDS + word, data[bounds[i] : bounds[i + 1]])
            for i, word in enumerate(words.tolist())
        ),
    )
