"""Decoding and embedding images for a store: the part of indexing that runs on workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from sdk._util.files import volume_of
from sdk.embedder import Embedder
from sdk.errors import ImageError
from sdk.features.inputs import load_image
from sdk.preprocess.images import Photo
from sdk.preprocess.sources import ImageSource
from sdk.preprocess.thumbnails import encode_thumbnail
from sdk.results import Failure
from sdk.retrieval.model import RetrievalModel
from sdk.store.base import Origin, Write

Prepared = list[Write | Failure]


@dataclass(frozen=True)
class Item:
    id: str
    source: str | bytes | Photo
    metadata: str | None
    stamp: str | None = None
    stored_digest: str | None = None  # pixels that match it are not embedded again


def embed_photos(embedder: Embedder, photos: list[Photo]) -> np.ndarray:
    """An Embedder also takes decoded photos, which its public signature leaves out."""
    return embedder.embed_images(cast(list[ImageSource], photos))


def prepare(model: RetrievalModel, embedder: Embedder | None, batch: Sequence[Item]) -> Prepared:
    results: Prepared = []
    new: list[tuple[int, Write, Photo]] = []
    for item in batch:
        try:
            photo = load_image(model.settings, item.source)
        except ImageError as error:
            results.append(Failure(item.id, error.cause))
            continue
        path = item.source if isinstance(item.source, str) else None
        origin = Origin(
            path, item.stamp, photo.digest(), photo.original_size, path and volume_of(path)
        )
        copy = None if path else photo.jpeg()
        write = Write(item.id, origin, None, item.metadata, copy, thumbnail=encode_thumbnail(photo))
        if origin.digest != item.stored_digest:
            new.append((len(results), write, photo))
        results.append(write)
    photos = [photo for _, _, photo in new]
    extracted = model.for_store(photos)
    vectors = embed_photos(embedder, photos) if embedder and photos else None
    for index, (result_index, write, _) in enumerate(new):
        vector = None if vectors is None else vectors[index]
        results[result_index] = replace(write, features=extracted[index], text_vector=vector)
    return results
