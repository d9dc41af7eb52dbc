"""Decoding and embedding images for a store: the part of indexing that runs on workers."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from sdk._util.files import volume_of
from sdk._util.threads import Pool
from sdk.embedder import Embedder
from sdk.errors import ImageError
from sdk.features.inputs import load_image
from sdk.preprocess.images import Photo
from sdk.preprocess.sources import ImageSource
from sdk.preprocess.thumbnails import encode_thumbnail
from sdk.results import Failure
from sdk.retrieval.model import RetrievalModel
from sdk.store.base import Origin, Record, Write

Prepared = list[Write | Failure]


@dataclass(frozen=True)
class Job:
    id: str
    source: str | bytes | Photo
    metadata: str | None
    stamp: str | None = None
    inode: int | None = None
    data: bytes | None = None  # its file's bytes, if they have been read
    stored: Record | None = None  # pixels that match this record's are not embedded again
    moved_from: str | None = None

    @property
    def changes_metadata(self) -> bool:
        if self.stored is None or self.metadata in (None, self.stored.metadata):
            return False
        old, new = (json.loads(text or "") for text in (self.stored.metadata, self.metadata))
        return json.dumps(old, sort_keys=True) != json.dumps(new, sort_keys=True)


@dataclass(frozen=True)
class Workers:
    """Threads or a cluster. `submit` starts a batch, and gives the call that waits for it."""

    submit: Callable[[list[Job]], Callable[[], Prepared]]
    batch_size: int
    depth: int  # the batches in flight that keep them busy


def embed_photos(embedder: Embedder, photos: list[Photo]) -> np.ndarray:
    """An Embedder also takes decoded photos, which its public signature leaves out."""
    return embedder.embed_images(cast(list[ImageSource], photos))


def prepare(
    model: RetrievalModel, embedder: Embedder | None, pool: Pool, batch: Sequence[Job]
) -> Prepared:
    results: Prepared = []
    new: list[tuple[int, Write, Photo]] = []
    for item in batch:
        try:
            photo = load_image(model.settings, item.data or item.source)
        except ImageError as error:
            results.append(Failure(item.id, error.cause))
            continue
        path = item.source if isinstance(item.source, str) else None
        origin = Origin(
            path,
            item.stamp,
            photo.digest(),
            photo.original_size,
            path and volume_of(path),
            item.inode,
        )
        copy = None if path else photo.jpeg()
        write = Write(item.id, origin, None, item.metadata, copy, thumbnail=encode_thumbnail(photo))
        if item.stored is None or origin.digest != item.stored.origin.digest:
            new.append((len(results), write, photo))
        else:
            write = replace(write, moved_from=item.moved_from)
        results.append(write)
    photos = [photo for _, _, photo in new]
    extracted = model.for_store(photos, pool)
    vectors = embed_photos(embedder, photos) if embedder and photos else None
    for index, (result_index, write, _) in enumerate(new):
        vector = None if vectors is None else vectors[index]
        results[result_index] = replace(write, features=extracted[index], text_vector=vector)
    return results
