"""Copying a live store to a file or a server, unchanged or re-embedded with another model."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from more_itertools import chunked

from sdk.errors import StoreError
from sdk.store import schema, thumbnails
from sdk.store.asmk import Bag
from sdk.store.base import ModelRecord, StoredFeatures, Write
from sdk.store.store import UNFINISHED, Store

PAGE = 256
BagOf = Callable[[bytes], Bag]  # an image's visual words, from its stored local features

_SELECT_PAGE = """
SELECT version, row, id, origin, metadata, vectors.vector, text_vectors.vector, jpeg,
    width, height, checksum, data
FROM images LEFT JOIN vectors USING (row) LEFT JOIN text_vectors USING (row)
    LEFT JOIN copies USING (row) LEFT JOIN locals USING (row)
WHERE version > ? ORDER BY version LIMIT ?
"""


def image_pages(store: Store, bag_of: BagOf, after: int = 0) -> Iterator[tuple[int, list[Write]]]:
    """Yield (last version in the page, page of images with all their data), from version `after`.

    An image that changes during the iteration is yielded again. One whose features are damaged or
    missing has `features=None`, and likewise for its thumbnail.
    """
    while True:
        page = []
        with store.transaction() as connection:
            found = connection.execute(_SELECT_PAGE, after, PAGE)
            jpegs = thumbnails.read(connection, [row for _, row, *_ in found])
            for _, row, key, origin, metadata, vector, text, copy, *size, checksum, local in found:
                record, features = schema.as_record(key, origin, metadata), None
                vector = np.frombuffer(vector or b"", "<f2")
                if local is not None and schema.checksum(vector, local) == checksum:
                    features = StoredFeatures(vector, tuple(size), local, bag_of(local))
                text = None if text is None else np.frombuffer(text, "<f2")
                extras = copy, text, jpegs.get(row)
                page.append(Write(record.id, record.origin, features, metadata, *extras))
        if page:
            yield (after := found[-1][0]), page
        if len(page) < PAGE:
            return


def copy_store(
    source: Store,
    target: Store,
    bag_of: BagOf,
    progress: Callable[[int], object],
    model: ModelRecord | None = None,
    convert: Callable[[list[Write]], list[Write]] | None = None,
) -> None:
    """Copy `source` to `target`, which must be new or an unfinished copy of the same store.

    `target` cannot be opened until the copy is complete. With `model`, `convert` replaces each
    page's features with that model's.
    """
    model = model or source.existing_model()
    target.model(unfinished=True)  # refuses a file that is not a store
    with source.transaction() as connection:
        ((identity,),) = connection.execute("SELECT token FROM commits WHERE number = 0")
    state = {"of": identity, "after": 0}
    target_model = target.create(model, {UNFINISHED: state}, source.database.mode())
    state = target.setting(UNFINISHED) or {}
    if state.get("of") != identity or replace(target_model, location=model.location) != model:
        raise StoreError(f"{target.name} holds a store already; name a new one, or delete that")

    for after, page in image_pages(source, bag_of, state["after"]):
        writes = convert(page) if convert else page
        if damaged := [write.id for write in writes if write.features is None]:
            raise StoreError(
                f"{source.name} has damaged features for {damaged[0]}; remove that image and add "
                "it again, or use `embedx store reembed`"
            )
        target.write(writes)
        with target.transaction(write=True) as connection:
            checkpoint = json.dumps(state | {"after": after})
            connection.execute(
                "UPDATE settings SET value = ? WHERE key = ?", checkpoint, UNFINISHED
            )
        progress(len(page))

    for records in chunked(target.records(), PAGE):
        if gone := [record.id for _, record in records if source.find(record.id) is None]:
            target.remove(gone)
    target.text_model(source.text_model())
    with target.transaction(write=True) as connection:
        thumbnails.schedule_backfill(connection)
        connection.execute("DELETE FROM settings WHERE key = ?", UNFINISHED)
