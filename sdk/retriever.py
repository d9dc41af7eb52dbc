"""Find this very object in a collection."""

from __future__ import annotations

import contextlib
import json
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sdk.backends.base import BackendInfo
from sdk.backends.select import Request, open_backend
from sdk.bundle import Bundle, NotExportedError, find_bundle, installed_bundles
from sdk.errors import BundleError, InputError, StoreError
from sdk.extractor import GRAPH, Extractor
from sdk.images import ImageSource, Photo, load_photo
from sdk.indexing import Images, Indexing, PathLike, file_id
from sdk.local import KINDS
from sdk.machine import thread_budget
from sdk.metadata import to_filter
from sdk.ranking import Ranked, rank
from sdk.results import AddReport, Hit, Point
from sdk.store.base import ModelRecord, Store
from sdk.store.database import Database
from sdk.store.sqlite import SqliteStore

DEFAULT_MODEL = "dinov2-small"
TASK = "retrieval"


class Retriever:
    """A collection of images in the SQLite file `store`, which is created if it is missing.

    `model` is an exported model's name or a bundle's folder; an existing store opens with its own.
    `local_features` ("rootsift", "delg" or "delg-binary") is fixed when the store is created.
    A `backend`, `precision` or `device` that is named is delivered, or is an error.
    """

    backend: BackendInfo

    def __init__(
        self,
        store: PathLike,
        model: PathLike | None = None,
        *,
        backend: str = "auto",
        precision: str | None = None,
        device: str | int | None = None,
        threads: int | None = None,
        local_features: str | None = None,
    ) -> None:
        request = Request(backend, precision, device, threads)
        if local_features not in (None, *KINDS):
            raise InputError(f"local_features={local_features!r}: choose from {', '.join(KINDS)}")
        self._threads = thread_budget(threads)
        with contextlib.ExitStack() as cleanup:
            database = Database(_store_path(store))
            cleanup.callback(database.close)
            stored = database.model()
            if model is None and stored is not None:
                bundle = _bundle_of(stored, database.path)
            else:
                bundle = find_bundle(DEFAULT_MODEL if model is None else model, TASK)
            manifest = bundle.manifest
            kind = stored.local_features if stored else manifest.settings["local_features"]
            wanted = ModelRecord(
                manifest.name,
                manifest.revision,
                manifest.fingerprint,
                str(bundle.path),
                local_features or kind,
            )
            _check_same(stored or wanted, wanted, database.path)

            runner, self.backend = open_backend(bundle, GRAPH, request)
            cleanup.callback(runner.close)
            self._extractor = Extractor(bundle, runner, wanted.local_features)
            # Last, so that no failure above leaves a new file behind.
            _check_same(stored or database.create(wanted), wanted, database.path)
            self._store: Store = SqliteStore(database)
            cleanup.callback(self._store.close)
            self._cleanup = cleanup.pop_all()

    def add(
        self,
        images: Images,
        metadata: Mapping[Any, Mapping[str, Any]] | None = None,
        *,
        progress: Callable[[AddReport], object] | None = None,
    ) -> AddReport:
        """Add files and folders, `{id: image}`, or a stream of paths or `(id, image)` pairs.

        A file's id is its absolute path. An id that exists gets the new image, and keeps its
        metadata unless `metadata` names it. An unreadable image is reported and stops nothing.
        """
        return Indexing(self._store, self._extractor, metadata, progress).run(images, self._threads)

    def search(
        self,
        image: ImageSource,
        k: int = 10,
        *,
        where: Mapping[str, Any] | None = None,
        box: Sequence[float] | None = None,
        verify: bool = True,
    ) -> list[Hit]:
        """The `k` best images among those whose metadata matches `where`, best first.

        `box` is (x0, y0, x1, y1) and crops the query. `verify=False` skips the geometric check.
        """
        if not isinstance(k, numbers.Integral) or k < 1:
            raise InputError(f"k={k!r}: pass a whole number from 1 up")
        narrowed = to_filter(where)
        photo = load_photo(image, max_side=self._extractor.working_side, box=box)
        query, coder = self._extractor.for_query(photo), self._extractor.coder
        with ThreadPoolExecutor(self._threads, "embedx-check") as pool:
            found = rank(self._store, query, coder, int(k), narrowed, verify=verify, map_=pool.map)
        return [_hit(ranked, photo) for ranked in found]

    def remove(self, ids: PathLike | Iterable[PathLike]) -> int:
        """Remove images by id, or files by any form of their path. Returns how many there were."""
        listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
        return self._store.remove([self._resolve(image_id) for image_id in listed])

    def thumbnail(self, image_id: PathLike, max_side: int = 256) -> Image.Image:
        """The image, upright: from the store's reduced copy if it has one, else from its file."""
        record = self._store.find(self._resolve(image_id))
        if record is None:
            raise InputError(f"{image_id!r} is not in the store; pass the id of a hit")
        source = self._store.copy_of(record.id) or record.origin.path or b""
        return load_photo(source, max_side=max_side).pixels

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Retriever:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __bool__(self) -> bool:
        return True  # an empty store is still a Retriever

    def __len__(self) -> int:
        return len(self._store)

    def __contains__(self, image_id: object) -> bool:
        is_id = isinstance(image_id, str | os.PathLike)
        return is_id and self._store.find(self._resolve(image_id)) is not None

    def _resolve(self, image_id: object) -> str:
        if not isinstance(image_id, str | os.PathLike):
            raise InputError(f"the id {image_id!r} is not usable; ids are text")
        if isinstance(image_id, str) and self._store.find(image_id):
            return image_id
        return file_id(image_id)


def _store_path(store: PathLike) -> Path:
    scheme, is_url, _ = os.fspath(store).partition("://")
    if is_url or scheme in ("", ":memory:"):
        shown = f"{scheme}://..." if is_url else scheme  # a URL may hold a password
        raise InputError(f"the store {shown!r} is not a path; pass one, such as 'catalog.db'")
    return Path(store).expanduser().absolute()


def _bundle_of(stored: ModelRecord, store: Path) -> Bundle:
    candidates = installed_bundles()
    with contextlib.suppress(BundleError):
        candidates.insert(0, Bundle(stored.location))
    for bundle in candidates:
        if bundle.manifest.fingerprint == stored.fingerprint:
            return bundle
    if Path(stored.location).name == f"{stored.name}-r{stored.revision}" and not any(
        bundle.manifest.name == stored.name for bundle in candidates
    ):
        raise NotExportedError(stored.name)
    raise BundleError(
        f"{store} was filled by {stored}, whose bundle was at {stored.location} and cannot be "
        "read there; pass that bundle's folder as the model"
    )


def _check_same(stored: ModelRecord, wanted: ModelRecord, store: Path) -> None:
    if stored.fingerprint != wanted.fingerprint:
        raise StoreError(
            f"{store} was filled by {stored}, not by {wanted}; "
            "leave the model out to use the store's own, or index into a new store"
        )
    if stored.local_features != wanted.local_features:
        raise StoreError(
            f"{store} holds {stored.local_features} features, not {wanted.local_features}; "
            "leave local_features out, or index into a new store"
        )


def _points(array: np.ndarray) -> tuple[Point, ...]:
    return tuple((x, y) for x, y in array.round(2).tolist())


def _hit(ranked: Ranked, query: Photo) -> Hit:
    record, fit = ranked.record, ranked.fit
    outline: tuple[Point, ...] | None = None
    matches: tuple[tuple[Point, Point], ...] = ()
    if fit is not None:
        in_stored = fit.stored / fit.stored_size * record.origin.size
        matches = tuple(zip(_points(query.to_original(fit.query)), _points(in_stored), strict=True))
        if fit.verified:
            outline = _points(query.to_original(fit.outline))
    return Hit(
        id=record.id,
        score=ranked.score,
        similarity=ranked.similarity,
        verified=outline is not None,
        inliers=len(matches),
        outline=outline,
        metadata=json.loads(record.metadata),
        path=record.origin.path,
        size=record.origin.size,
        matches=matches,
    )
