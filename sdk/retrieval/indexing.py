"""The pipeline behind `Retriever.add`: streams images into the store, in bounded memory."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from sdk._util.files import image_files, stamp_of
from sdk.bundle.settings import ImageSettings
from sdk.errors import ImageError, InputError
from sdk.features.inputs import load_image
from sdk.preprocess.sources import (
    Channels,
    ImageSource,
    as_bytes,
    check_source,
    is_one_image,
)
from sdk.results import AddReport, Failure
from sdk.retrieval.preparing import Item, Prepared
from sdk.store.base import Write
from sdk.store.metadata import to_json
from sdk.store.store import Store

Preparing: TypeAlias = Callable[[Iterable[Item]], Generator[Prepared, None, None]]
PathLike: TypeAlias = str | os.PathLike[str]
Images: TypeAlias = (
    PathLike | Mapping[str, ImageSource] | Iterable[PathLike | tuple[str, ImageSource]]
)

_COMMIT_IMAGES = 64
_COMMIT_SECONDS = 2.0


def file_id(path: PathLike) -> str:
    return os.path.abspath(path)


class Indexing:
    def __init__(
        self,
        store: Store,
        settings: ImageSettings,
        channels: Channels,
        metadata: Mapping[Any, Mapping[str, Any]] | None,
        progress: Callable[[AddReport], object] | None,
    ) -> None:
        if not isinstance(metadata, Mapping | None):
            raise InputError(f"metadata={metadata!r} is not a dict; pass {{id: {{key: value}}}}")
        self._store, self._settings, self._progress = store, settings, progress
        self._channels = channels
        self._metadata: dict[str, str] = {}
        for key, value in (metadata or {}).items():
            if not isinstance(key, str | os.PathLike):
                raise InputError(f"metadata has the key {key!r}; its keys are ids, which are text")
            self._metadata[os.fspath(key)] = to_json(os.fspath(key), value)
        self._key_of_file = {file_id(key): key for key in self._metadata}
        self._unused_keys = set(self._metadata)
        self._report = AddReport()
        self._pending: dict[str, list[Item]] = {}  # by id, oldest first
        self._writes: list[Write] = []
        self._committed_at = time.monotonic()

    def run(self, images: Images, preparing: Preparing) -> AddReport:
        """Workers decode and embed, while this thread reads ahead and commits."""
        try:
            with contextlib.closing(preparing(self._changed(images))) as prepared:
                for results in prepared:
                    self._collect(results)
        finally:
            self._commit()  # after Ctrl-C too, so that the next run resumes from here
        for key in sorted(self._unused_keys):
            self._fail(Failure(key, "metadata was given for this id, but no image"))
        return self._report

    def _changed(self, images: Images) -> Iterator[Item]:
        """Yield the items that are new or may have changed, and count the rest as skipped."""
        for image_id, source, key in self._entries(images):
            self._unused_keys.discard(key)
            try:
                item = self._snapshot(image_id, source, self._metadata.get(key))
            except (ImageError, OSError) as error:
                self._fail(_failure(image_id, error))
                continue
            pending = self._pending.get(image_id)
            stored = None if pending else self._store.find(image_id)
            if pending:
                unchanged = item.stamp is not None and item == replace(
                    pending[-1], stored_digest=None
                )
            else:
                unchanged = (
                    stored is not None
                    and item.stamp is not None
                    and (item.source, item.stamp) == (stored.origin.path, stored.origin.stamp)
                    and item.metadata in (None, stored.metadata)
                    and not self._store.wants_thumbnail(image_id)
                )
            if unchanged:
                self._report.skipped += 1
                self._report_progress()
                continue
            item = replace(item, stored_digest=stored.origin.digest if stored else None)
            self._pending.setdefault(image_id, []).append(item)
            yield item

    def _entries(self, images: Images) -> Iterator[tuple[str, ImageSource, str]]:
        """Each image's id, its source, and its key in `metadata`."""
        entries: Iterable[Any]
        if isinstance(images, Mapping):
            entries = images.items()
        elif isinstance(images, Iterable) and not is_one_image(images):
            entries = images
        else:
            entries = [images]
        if isinstance(images, dict | list | tuple):  # validate first, so a bad entry adds nothing
            for entry in entries:
                _check_entry(entry)
        for each in map(_check_entry, entries):
            if isinstance(each, tuple):
                yield each[0], each[1], each[0]
                continue
            paths: Iterable[str] = [each]
            if os.path.isdir(each):
                paths = image_files(each, lambda error: self._fail(_failure(error.filename, error)))
            for path in paths:
                yield path, path, self._key_of_file.get(path, path)

    def _snapshot(self, image_id: str, source: ImageSource, metadata: str | None) -> Item:
        if isinstance(source, str | os.PathLike):
            # Stamp the file before reading it, so that a write in between is detected next time.
            return Item(image_id, file_id(source), metadata, stamp_of(source))
        if isinstance(source, np.ndarray | Image.Image):
            # Read it now: a camera loop reuses its array, and a generator closes its image.
            photo = load_image(self._settings, source, channels=self._channels, exact=True)
            return Item(image_id, photo, metadata)
        return Item(image_id, as_bytes(source), metadata)

    def _collect(self, results: Prepared) -> None:
        for result in results:
            if isinstance(result, Failure):
                self._drop_pending(result.id)
                self._fail(result)
                continue
            self._writes.append(result)
            self._report.added += result.features is not None
            self._report.skipped += result.features is None
            self._report_progress()
        overdue = time.monotonic() - self._committed_at > _COMMIT_SECONDS
        if overdue or len(self._writes) >= _COMMIT_IMAGES:
            self._commit()

    def _commit(self) -> None:
        writes, self._writes = self._writes, []
        if writes:
            self._store.write(writes)
        for write in writes:
            self._drop_pending(write.id)
        self._committed_at = time.monotonic()

    def _drop_pending(self, image_id: str) -> None:
        del self._pending[image_id][0]
        if not self._pending[image_id]:
            del self._pending[image_id]

    def _fail(self, failure: Failure) -> None:
        self._report.failed.append(failure)
        self._report_progress()

    def _report_progress(self) -> None:
        if self._progress is not None:
            self._progress(self._report)


def _check_entry(entry: object) -> str | tuple[str, Any]:
    if isinstance(entry, str | os.PathLike):
        if not os.fspath(entry):
            raise InputError("a path is empty; for the current folder, pass '.'")
        return file_id(entry)
    if not (isinstance(entry, tuple) and len(entry) == 2):
        raise InputError(
            f"cannot add a {type(entry).__name__} with no id; "
            "pass paths of files and folders, {id: image}, or (id, image) pairs"
        )
    if not (isinstance(entry[0], str) and entry[0]):
        raise InputError(f"the id {entry[0]!r} is not usable; ids are text, and not empty")
    check_source(entry[1], entry[0])
    return entry


def _failure(image_id: str, error: ImageError | OSError) -> Failure:
    return Failure(image_id, error.cause if isinstance(error, ImageError) else str(error.strerror))
