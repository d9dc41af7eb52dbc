"""Loading a stored image again, to derive more from it."""

from __future__ import annotations

import contextlib

from sdk._util.files import stamp_of
from sdk.bundle.settings import ImageSettings
from sdk.errors import ImageError
from sdk.features.inputs import load_image
from sdk.preprocess.images import Photo, load_photo
from sdk.store.base import Origin, Record
from sdk.store.store import Store


def load_if_unchanged(store: Store, settings: ImageSettings, record: Record) -> Photo | None:
    """From the store's copy, else from the file. None if that is gone, or its pixels changed."""
    origin, copy = record.origin, store.copy_of(record.id)
    try:
        photo = load_image(settings, copy or origin.path or b"")
    except ImageError:
        return None
    return photo if copy or _is_untouched(origin) or photo.digest() == origin.digest else None


def load_as_added(
    store: Store, settings: ImageSettings, row: int, record: Record, side: int
) -> Photo:
    """The image as it was added: from its unchanged file, its copy, or else its thumbnail."""
    origin, from_file = record.origin, None
    with contextlib.suppress(ImageError):
        from_file = load_photo(origin.path, max_side=side) if origin.path else None
    if from_file and _is_untouched(origin):
        return from_file
    if copy := store.copy_of(record.id):
        return load_photo(copy, max_side=side)
    if from_file and load_if_unchanged(store, settings, record):
        return from_file
    with store.reading([], vectors=None) as reader:
        thumbnail = reader.thumbnails([row]).get(row)
    if thumbnail is None:
        raise ImageError(origin.path or record.id, "it is gone or has changed; add the image again")
    return load_photo(thumbnail, max_side=side)


def _is_untouched(origin: Origin) -> bool:
    """Ask after reading the file, so that a write in between is seen."""
    try:
        return origin.path is not None and stamp_of(origin.path) == origin.stamp
    except OSError:
        return False
