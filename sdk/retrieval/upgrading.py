"""Upgrading a store as a Retriever opens it: the migration, then its images' thumbnails."""

from __future__ import annotations

import time

from sdk._util.log import log
from sdk._util.threads import Pool
from sdk.bundle.settings import ImageSettings
from sdk.errors import StoreError
from sdk.preprocess.thumbnails import encode_thumbnail
from sdk.retrieval.stored_photos import load_if_unchanged
from sdk.store import thumbnails
from sdk.store.base import Record
from sdk.store.store import Store

PROGRESS = "thumbnail_progress"  # the attribute of a log record that holds (done, total)
_COMMIT_IMAGES = 64
_LOG_SECONDS = 2.0


def upgrade(store: Store, settings: ImageSettings, pool: Pool) -> None:
    """A store that cannot be written is left as it is: searching needs none of this."""
    try:
        store.migrate()
        _backfill_thumbnails(store, settings, pool)
    except StoreError as error:
        log.warning("the store is not upgraded, so images may lack thumbnails: %s", error)


def _backfill_thumbnails(store: Store, settings: ImageSettings, pool: Pool) -> None:
    """Try each image once. The cursor is in the store, so any process can go on from it."""
    transaction = store.transaction
    with transaction() as connection:
        if (after := thumbnails.backfill_cursor(connection)) is None:
            return
        total = thumbnails.count_missing(connection, after)

    def encode(record: Record) -> bytes | None:
        photo = load_if_unchanged(store, settings, record)
        return None if photo is None else encode_thumbnail(photo)

    def report(done: int) -> float:
        message = "making thumbnails for %s: %d of %d images"
        log.info(message, store.name, done, total, extra={PROGRESS: (done, total)})
        return time.monotonic()

    done, reported_at = 0, report(0)
    while True:
        with transaction() as connection:
            page = thumbnails.next_to_backfill(connection, _COMMIT_IMAGES)
        if not page:
            break
        made = zip(page, pool.each(encode, page.values()), strict=True)
        with transaction(write=True) as connection:
            thumbnails.write(connection, {row: jpeg for row, jpeg in made if jpeg})
            thumbnails.advance_backfill(connection, max(page))
        done += len(page)
        if done < total and time.monotonic() - reported_at > _LOG_SECONDS:
            reported_at = report(done)
    with transaction(write=True) as connection:
        thumbnails.end_backfill(connection)
    report(total)
    if missing := store.count_without_thumbnail():
        log.warning(
            "%d images of %s have no thumbnail, since their files are gone or have changed; "
            "add the files again",
            missing,
            store.name,
        )
