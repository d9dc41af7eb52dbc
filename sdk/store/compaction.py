"""Compaction of the inverted file, at the end of a write: sealing, merging and thinning segments.

A search pays for each segment, so they are merged, up to the most that a posting can number. That
takes three tiers, which bounds the cost of adding. A large merge is spread over many writes, so
that none holds the store for long; its segment has size 0 until it is whole, and searches skip it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import msgspec
import numpy as np

from sdk.store import inverted
from sdk.store.base import Connection
from sdk.store.inverted import IMAGE, WORDS, Bags
from sdk.store.schema import as_rows

SEALED_IMAGES = 1024
MERGED_IMAGES = 8192
LARGEST_IMAGES = 65_535
_FAN_IN = 4
MERGE = "merge"  # the setting that holds an unfinished one

NewNumber = Callable[[], int]


class _Merge(msgspec.Struct):
    """The `old` segments' words are copied to the `new` one, and then deleted, a chunk a step."""

    old: list[int]
    new: int
    steps: int = 0


def compact(connection: Connection, new_number: NewNumber) -> None:
    """After images were added."""
    while connection.execute("SELECT count(*) FROM bags")[0][0] >= SEALED_IMAGES:
        _seal(connection, new_number())
        sizes = _sizes(connection)
        small = {segment: size for segment, size in sizes.items() if 2 * size <= MERGED_IMAGES}
        if (last := int(np.searchsorted(np.cumsum([*small.values()]), MERGED_IMAGES))) < len(small):
            _merge_now(connection, list(small)[: last + 1], new_number())
        tidy(connection, _sizes(connection), new_number)
        tidy(connection, [], new_number)  # a second step, or merges would fall behind


def tidy(connection: Connection, suspects: Iterable[int], new_number: NewNumber) -> None:
    """Thin those `suspects` that are half deleted, and take a large merge one step further."""
    found = connection.execute("SELECT value FROM settings WHERE key = ?", MERGE)
    merge = msgspec.json.decode(found[0][0], type=_Merge) if found else None
    sizes = _sizes(connection)
    for segment in sorted(set(suspects).difference(merge.old if merge else ())):
        ((alive,),) = connection.execute("SELECT count(*) FROM members WHERE segment = ?", segment)
        if 2 * alive > sizes[segment]:
            continue
        if sizes[segment] <= 2 * MERGED_IMAGES:
            _merge_now(connection, [segment], new_number())
        elif merge is None:
            merge = _begin(connection, [segment], new_number())
    if merge is None and (old := _ripe(_sizes(connection))):
        merge = _begin(connection, old, new_number())
    if merge is not None:
        connection.execute("DELETE FROM settings WHERE key = ?", MERGE)
        if not _step(connection, merge):
            value = msgspec.json.encode(merge).decode()
            connection.execute("INSERT INTO settings VALUES (?, ?)", MERGE, value)


def _sizes(connection: Connection) -> dict[int, int]:
    query = "SELECT segment, size FROM segments WHERE size > 0 ORDER BY segment"
    return dict(connection.execute(query))


def _ripe(sizes: dict[int, int]) -> list[int]:
    """Segments of middle size that nearly fill one of the largest, or else several small ones."""
    fitting, total = [], 0
    for segment, size in sorted(sizes.items(), key=lambda item: -item[1]):
        if MERGED_IMAGES < 2 * size <= LARGEST_IMAGES + 1 and total + size <= LARGEST_IMAGES:
            fitting.append(segment)
            total += size
    if total + MERGED_IMAGES > LARGEST_IMAGES:
        return fitting
    small = [segment for segment in fitting if sizes[segment] < 2 * MERGED_IMAGES]
    return small if len(small) >= _FAN_IN else []


def _seal(connection: Connection, segment: int) -> None:
    """Move the oldest buffered bags into a new segment."""
    query = "SELECT row, data FROM bags ORDER BY row LIMIT ?"
    bags = Bags.of(connection.execute(query, SEALED_IMAGES))
    counts = inverted.insert_postings(
        connection, segment, bags.entries["word"], bags.image_indices, bags.entries["signature"]
    )
    _insert_segment(connection, segment, len(bags.images), bags.images, counts)
    last = int(bags.images["row"][-1])
    connection.execute("INSERT INTO members SELECT row, ? FROM bags WHERE row <= ?", segment, last)
    connection.execute("DELETE FROM bags WHERE row <= ?", last)


def _merge_now(connection: Connection, old: list[int], segment: int) -> None:
    merge = _begin(connection, old, segment)
    for chunk in inverted.word_chunks():  # each frees the pages that the next will take
        _copy(connection, merge, chunk)
        _delete(connection, merge, chunk)
    _swap(connection, merge)


def _step(connection: Connection, merge: _Merge) -> bool:
    """Whether it was the last."""
    chunks = inverted.word_chunks()
    is_whole, number = divmod(merge.steps, len(chunks))
    (_delete if is_whole else _copy)(connection, merge, chunks[number])
    merge.steps += 1
    if merge.steps == len(chunks):
        _swap(connection, merge)
    return merge.steps == 2 * len(chunks)


def _begin(connection: Connection, old: list[int], segment: int) -> _Merge:
    """The new segment leaves out the images that are deleted by now."""
    alive = as_rows(connection.execute("SELECT row FROM members WHERE segment IN ?", old))
    images = np.concatenate([inverted.header(connection, number)[0] for number in old])
    kept = images[np.isin(images["row"], alive)]
    _insert_segment(connection, segment, 0, kept, np.zeros(WORDS))
    return _Merge(old, segment)


def _copy(connection: Connection, merge: _Merge, chunk: range) -> None:
    images, counts = inverted.header(connection, merge.new)
    columns, start = [], 0
    for number in merge.old:
        is_kept = np.isin(inverted.header(connection, number)[0]["row"], images["row"])
        new_index = (start + np.cumsum(is_kept) - 1).astype(np.uint16)
        start += int(is_kept.sum())
        words, lengths, postings = inverted.read_postings(connection, number, chunk)
        kept = is_kept[postings["image"]]
        parts = np.repeat(words, lengths), new_index[postings["image"]], postings["signature"]
        columns.append([part[kept] for part in parts])
    joined = map(np.concatenate, zip(*columns, strict=True))
    counts = counts + inverted.insert_postings(connection, merge.new, *joined)
    update = "UPDATE segments SET counts = ? WHERE segment = ?"
    connection.execute(update, counts.astype("<u2").tobytes(), merge.new)


def _delete(connection: Connection, merge: _Merge, chunk: range) -> None:
    for number in merge.old:
        keys = number * WORDS + chunk[0], number * WORDS + chunk[-1]
        connection.execute("DELETE FROM postings WHERE key BETWEEN ? AND ?", *keys)


def _swap(connection: Connection, merge: _Merge) -> None:
    size = len(inverted.header(connection, merge.new)[0])
    connection.execute("UPDATE segments SET size = ? WHERE segment = ?", size, merge.new)
    connection.execute("UPDATE members SET segment = ? WHERE segment IN ?", merge.new, merge.old)
    gone = merge.old if size else [*merge.old, merge.new]
    connection.execute("DELETE FROM segments WHERE segment IN ?", gone)


def _insert_segment(
    connection: Connection, segment: int, size: int, images: np.ndarray, counts: np.ndarray
) -> None:
    values = segment, size, images.astype(IMAGE).tobytes(), counts.astype("<u2").tobytes()
    connection.execute("INSERT INTO segments VALUES (?, ?, ?, ?)", *values)
