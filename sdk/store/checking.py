"""Reading every part of a store, to find what is damaged."""

from __future__ import annotations

import collections
import contextlib
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from sdk.store import derived, inverted, schema, thumbnails
from sdk.store.base import Connection
from sdk.store.copying import BagOf
from sdk.store.store import Store

_PAGE = 256
_SELECT_PAGE = """
SELECT row, id, origin, metadata, has_text, vector, width, height, checksum, data
FROM images LEFT JOIN vectors USING (row) LEFT JOIN locals USING (row)
WHERE row > ? ORDER BY row LIMIT ?
"""
_UNINDEXED = """
SELECT count(*) FROM images WHERE NOT EXISTS (SELECT 1 FROM bags WHERE bags.row = images.row)
AND NOT EXISTS (SELECT 1 FROM members JOIN segments USING (segment) WHERE members.row = images.row)
"""
_PARTS = {"copy": "copy", "text": "vector for text search"}


def faults(store: Store, bag_of: BagOf, progress: Callable[[int], object]) -> list[str]:
    """In short transactions, so that others may write meanwhile."""
    found, digests = store.database.faults(), dict[int, int]()
    try:
        if not found:
            store.text_model()
            found.extend(_check_counts(store))
            found.extend(_check_images(store, bag_of, digests, progress))
            found.extend(_check_segments(store, digests))
    except schema.DamageError as error:
        found.append(str(error))
    return found


def _check_counts(store: Store) -> Iterator[str]:
    with store.transaction() as connection:
        ((images,),) = connection.execute("SELECT count(*) FROM images")
        recorded, ((unindexed,),) = schema.Commit.latest(connection), connection.execute(_UNINDEXED)
    if recorded.images != images:
        yield f"{recorded.images} images were committed, and {images} are there"
    if unindexed:
        yield f"{unindexed} images are missing from the inverted file"


def _check_images(
    store: Store, bag_of: BagOf, digests: dict[int, int], progress: Callable[[int], object]
) -> Iterator[str]:
    """It also fills `digests` with what each row should have in the inverted file."""
    after = 0
    while True:
        with store.transaction() as connection:
            page = connection.execute(_SELECT_PAGE, after, _PAGE)
            damaged = sorted(_damaged_parts(connection, page, bag_of, digests))
        names = {row: bytes(key).decode(errors="replace") for row, key, *_ in page if damaged}
        yield from (f"{names[row]}: its {part}" for row, part in damaged)
        progress(len(page))
        if len(page) < _PAGE:
            return
        after = page[-1][0]


def _damaged_parts(
    connection: Connection, page: list, bag_of: BagOf, digests: dict[int, int]
) -> Iterator[tuple[int, str]]:
    rows, is_current = [row for row, *_ in page], schema.is_migrated(connection)
    bags = dict(connection.execute("SELECT row, data FROM bags WHERE row IN ?", rows))
    blobs = {n: dict(connection.execute(select, rows)) for n, select in schema.CHECKSUMMED.items()}
    indexed: dict[tuple[str, int], set[object]] = collections.defaultdict(set)
    tables = ["attributes", schema.ORDERED][: 1 + is_current]
    for table in tables:
        for key, row in connection.execute(f"SELECT * FROM {table} WHERE row IN ?", rows):
            indexed[table, row].add(key)
    query = "SELECT row, record, copy, text FROM checksums WHERE row IN ?"
    sums = {row: rest for row, *rest in connection.execute(query, rows)} if is_current else {}

    for row, key, origin, metadata, has_text, vector, *size, checksum, local in page:
        record_sum, *blob_sums = sums.get(row, [None] * 3)
        is_sound = False
        with contextlib.suppress(*schema.DAMAGE):
            record, keys = schema.as_record(key, origin, metadata), derived.metadata_rows(metadata)
            is_sound = all(indexed[table, row] == keys[table] for table in tables)
            is_sound &= not is_current or derived.record_checksum(record) == record_sum
        if not is_sound:
            yield row, "id, origin or metadata is damaged"
        with contextlib.suppress(*schema.DAMAGE):
            if schema.checksum(np.frombuffer(vector, "<f2"), local) == checksum:
                bag = bag_of(local)
                if all(0 < side < 1 << 16 for side in size):
                    digests[row] = int(_digests(bag.words, bag.signatures).sum())
                if row in bags and bags[row] != inverted.pack(bag):
                    yield row, "visual words are damaged"
        if row not in digests:
            yield row, "features are damaged"
        for (name, part), expected in zip(_PARTS.items(), blob_sums, strict=True):
            blob = blobs[name].get(row)
            found = zlib.crc32(blob) if isinstance(blob, bytes) else None
            if (is_current and found != expected) or (name == "text" and has_text != bool(blob)):
                yield row, f"{part} is damaged"
    yield from ((row, "thumbnail is damaged") for row in thumbnails.damaged(connection, rows))


def _check_segments(store: Store, digests: dict[int, int]) -> Iterator[str]:
    with store.transaction() as connection:
        segments = connection.rows("SELECT segment FROM segments WHERE size > 0").tolist()
    for segment in segments:
        with store.transaction() as connection:
            is_sound = False
            with contextlib.suppress(*schema.DAMAGE):
                is_sound = _is_sound(connection, segment, digests)
        if not is_sound:
            yield f"segment {segment} of the inverted file is damaged"


def _is_sound(connection: Connection, segment: int, digests: dict[int, int]) -> bool:
    if not connection.execute("SELECT 1 FROM segments WHERE segment = ?", segment):
        return True  # merged meanwhile
    images, counts = inverted.header(connection, segment)
    totals, lengths = np.zeros(len(images), np.uint64), np.zeros(len(images), int)
    found_counts = np.zeros(inverted.WORDS, int)
    for chunk in inverted.word_chunks():
        words, each, postings = inverted.read_postings(connection, segment, chunk)
        found_counts[words] = each
        np.add.at(
            totals, postings["image"], _digests(np.repeat(words, each), postings["signature"])
        )
        lengths += np.bincount(postings["image"], minlength=len(images))
    total_of = dict(zip(images["row"].tolist(), totals.tolist(), strict=True))
    alive = connection.rows("SELECT row FROM members WHERE segment = ?", segment).tolist()
    return (
        np.array_equal(found_counts, counts)
        and np.array_equal(lengths, images["words"])
        and all(total_of[row] == digests.get(row, total_of[row]) for row in alive)
    )


def _digests(words: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    """Their sum, which wraps around, does not depend on their order."""
    mixed = signatures * (2 * words.astype(np.uint64) + np.uint64(1)) + words
    return mixed ^ (mixed >> np.uint64(29))
