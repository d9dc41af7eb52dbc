"""Re-embedding a store with another model, keeping its ids, metadata and text vectors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace

from more_itertools import chunked, flatten, side_effect

from sdk._util.files import stamp_of
from sdk._util.threads import Pool
from sdk.backends.select import Request
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import RetrievalSettings
from sdk.errors import StoreError
from sdk.results import Failure
from sdk.retrieval.model import RetrievalModel
from sdk.retrieval.preparing import Job, prepare
from sdk.retrieval.store_models import codec_of, record_of
from sdk.store.base import Write
from sdk.store.copying import copy_store
from sdk.store.store import Store


def reembed(
    source: Store,
    target: Store,
    bundle: Bundle,
    local_features: str | None,
    request: Request,
    progress: Callable[[int], object],
) -> None:
    """Copy `source` to `target` with the features of `bundle`'s model.

    It stops at an unreadable image, so that no id is lost. Running it again resumes there.
    """
    model = record_of(
        bundle, local_features or bundle.manifest.settings_as(RetrievalSettings).local_features
    )
    with (
        contextlib.closing(RetrievalModel.open(bundle, model.local_features, request)) as loaded,
        contextlib.closing(Pool(request.threads)) as pool,
    ):
        text = source.text_model()
        holds_text = text is not None and loaded.settings.part_from(text.fingerprint) is not None

        def embed(batch: list[Write]) -> list[Write]:
            prepared = prepare(loaded, None, pool, [_item(old) for old in batch])
            merged = [_merged(old, new) for old, new in zip(batch, prepared, strict=True)]
            return [replace(write, text_vector=None) for write in merged] if holds_text else merged

        def convert(page: list[Write]) -> list[Write]:
            batches = chunked(page, loaded.batch_size)
            parts = pool.ordered_map(embed, batches)
            return list(side_effect(lambda _: progress(1), flatten(parts)))

        copy_store(source, target, codec_of(source).bag, lambda _: None, model, convert)


def _item(old: Write) -> Job:
    if old.origin.path is None:
        return Job(old.id, old.copy or b"", old.metadata)
    stamp = inode = None
    with contextlib.suppress(OSError):  # loading the image will report the error
        stamp, inode = stamp_of(old.origin.path), os.stat(old.origin.path).st_ino
    return Job(old.id, old.origin.path, old.metadata, stamp, inode)


def _merged(old: Write, new: Write | Failure) -> Write:
    if isinstance(new, Failure):
        raise StoreError(
            f"cannot embed {new}; restore its file, or drop it with `embedx store prune`, "
            "then repeat the command, which goes on from here"
        )
    if old.origin.path is None:
        # Keep the origin: the stored copy is downscaled.
        return replace(old, features=new.features, thumbnail=old.thumbnail or new.thumbnail)
    is_unchanged = old.origin.stamp == new.origin.stamp or old.origin.digest == new.origin.digest
    if not is_unchanged and old.id != old.origin.path:  # the path may be reused, as for uploads
        raise StoreError(
            f"{old.origin.path} no longer holds the picture of {old.id!r}; add that image again, "
            "or remove it, then repeat the command, which goes on from here"
        )
    return replace(new, text_vector=old.text_vector if is_unchanged else None)
