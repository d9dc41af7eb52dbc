"""The pipeline behind `Retriever.add`: streams images into the store, in bounded memory."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from more_itertools import chunked
from PIL import Image

from sdk._util.files import absolute, stamp_of
from sdk.bundle.settings import ImageSettings
from sdk.errors import BackendError, ImageError, InputError, StoreError
from sdk.features.inputs import load_image
from sdk.preprocess.decoding import read_file
from sdk.preprocess.sources import Channels, as_bytes
from sdk.results import AddReport, Failure
from sdk.retrieval.entries import Entry, Images, entries_of, is_stream
from sdk.retrieval.preparing import Job, Prepared, Workers
from sdk.store import file_records, schema, thumbnails
from sdk.store.base import Origin, Record, Write
from sdk.store.derived import real_path
from sdk.store.metadata import to_json
from sdk.store.store import Store

_COMMIT_IMAGES = 64
_COMMIT_SECONDS = 2.0
_TICK_SECONDS, _IDLE_TICKS = 0.25, 4  # what a stream may keep us waiting before we commit
_REMEMBERED_IDS = 100_000
_CHECKED_AT_ONCE = 128


class Indexing:
    """Workers decode and embed, while the calling thread reads ahead and commits."""

    def __init__(
        self,
        store: Store,
        settings: ImageSettings,
        channels: Channels,
        metadata: Mapping[Any, Mapping[str, Any]] | None,
        progress: Callable[[AddReport], object] | None,
    ) -> None:
        if not isinstance(metadata, Mapping | None):
            raise InputError(
                f"metadata={metadata!r:.80} is not a dict; pass {{id: {{key: value}}}}"
            )
        self._store, self._settings, self._channels = store, settings, channels
        self._metadata: dict[str, str] = {}
        for key, value in (metadata or {}).items():
            if not isinstance(key, str | os.PathLike):
                raise InputError(f"metadata has the key {key!r}; its keys are ids, which are text")
            self._metadata[os.fspath(key)] = to_json(os.fspath(key), value)
        self._key_of_file = {absolute(key): key for key in self._metadata}
        self._unused_keys = set(self._metadata)
        self._report, self._progress, self._unreported = AddReport(), progress, 0
        self._added = collections.OrderedDict[str, None]()  # so that an id counts once
        # An image passes through these three, and is in `_pending` throughout.
        self._batch: list[Job] = []
        self._in_flight = collections.deque[Callable[[], Prepared]]()
        self._writes: list[Write] = []
        self._pending: dict[str, tuple[Job, str]] = {}  # by id, each with its real path
        self._real_paths: dict[str, None] = {}
        self._committed_at = time.monotonic()
        self._turn = threading.Lock()  # the calling thread's, except while it waits for a stream

    def run(self, images: Images, workers: Workers) -> AddReport:
        self._workers, self._is_stream = workers, is_stream(images)
        entries = entries_of(images, lambda error: self._fail(str(error.filename), error))
        with self._turn:
            try:
                if self._is_stream:
                    self._add_stream(entries)
                else:
                    self._add(self._without_unchanged(entries))
                self._finish_pending(report=True)
            finally:
                self._commit()  # after Ctrl-C too, so that the next run resumes from here
        for key in sorted(self._unused_keys):
            self._fail(key, "metadata was given for this id, but no image")
        self._report_progress()
        return self._report

    def _add(self, entries: Iterator[Entry]) -> None:
        for entry in entries:
            try:
                self._take(entry)
            except (InputError, OSError) as error:
                self._fail(entry.id, error)
            while len(self._in_flight) > self._workers.depth:
                self._collect()
            self._report_progress()

    def _without_unchanged(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        """The quick way past files that are stored as they are, a page to a transaction."""
        for page in chunked(entries, _CHECKED_AT_ONCE):
            with self._store.transaction() as connection:
                stored = file_records.unchanged(connection, [x.id for x in page if x.is_file])
            for entry in page:
                key, metadata = self._key_of_file.get(entry.id, entry.id), stored.get(entry.id)
                is_same = metadata and self._metadata.get(key, metadata) == metadata
                was_given = entry.id in self._pending or entry.id in self._added
                if was_given or not (entry.is_file and is_same):
                    yield entry
                    continue
                self._unused_keys.discard(key)
                self._report.skipped += 1
                self._unreported += 1
                self._report_progress()

    def _add_stream(self, entries: Iterator[Entry]) -> None:
        """What a stream has given cannot be read again, so it is stored whatever happens next."""
        ended, errors = threading.Event(), list[BaseException]()

        def commit_while_waiting() -> None:
            ticks = 0
            while not ended.wait(_TICK_SECONDS) and not errors:
                if self._turn.acquire(blocking=False):
                    try:
                        if (ticks := (ticks + 1) % _IDLE_TICKS) == 0:
                            self._finish_pending()
                    except BaseException as error:
                        errors.append(error)
                    finally:
                        self._turn.release()

        def waited_for() -> Iterator[Entry]:
            while True:
                self._turn.release()
                try:
                    entry = next(entries, None)
                finally:
                    self._turn.acquire()
                if errors:
                    raise errors[0]
                if entry is None:
                    return
                yield entry

        (committer := threading.Thread(target=commit_while_waiting, name="embedx commit")).start()
        try:
            self._add(waited_for())
        except BaseException:
            with contextlib.suppress(BackendError, StoreError):  # the first error says more
                self._finish_pending()
            raise
        finally:
            ended.set()
            committer.join()

    def _take(self, entry: Entry) -> None:
        """Queue an image, unless it is stored as it is."""
        key = self._key_of_file.get(entry.id, entry.id) if entry.is_file else entry.id
        self._unused_keys.discard(key)
        schema.check_id(entry.id)
        item = self._snapshot(entry, self._metadata.get(key))
        real = real_path(item.id) if entry.is_file else item.id
        if item.id in self._pending or real in self._real_paths:
            self._finish_pending()  # so that the last one given wins
        stored, is_complete = self._stored(item, entry.is_file)
        if stored and stored.id != item.id and not os.path.exists(stored.id):
            item = replace(item, stored=stored, moved_from=stored.id)
        elif stored:  # a file keeps the form of its path that it was first added by
            item = replace(item, id=stored.id, stored=stored)
            item = replace(item, source=stored.id) if entry.is_file else item
            is_same_file = (item.source, item.stamp) == (stored.origin.path, stored.origin.stamp)
            if item.stamp and is_same_file and is_complete and not item.changes_metadata:
                self._report.skipped += 1
                self._unreported += 1
                return
        if self._is_stream and isinstance(item.source, str):
            # Read it now: a camera's script may write each frame to one file, or delete it.
            item = replace(item, data=read_file(item.source))
        self._pending[item.id], self._real_paths[real] = (item, real), None
        self._batch.append(item)
        if len(self._batch) >= self._workers.batch_size:
            self._submit()

    def _snapshot(self, entry: Entry, metadata: str | None) -> Job:
        image_id, source, _ = entry
        if isinstance(source, str | os.PathLike):
            try:
                # Before it is read, so that a write in between is detected next time.
                stamp, inode = stamp_of(source), os.stat(source).st_ino
            except ValueError as error:
                raise InputError(f"no file can have this name ({error})") from error
            return Job(image_id, absolute(source), metadata, stamp, inode)
        if isinstance(source, np.ndarray | Image.Image):
            # Read it now: a camera loop reuses its array, and a generator closes its image.
            photo = load_image(self._settings, source, channels=self._channels, exact=True)
            return Job(image_id, photo, metadata)
        return Job(image_id, as_bytes(source), metadata)

    def _stored(self, item: Job, is_file: bool) -> tuple[Record | None, bool]:
        """The record that `item` replaces or takes over, and whether that has its thumbnail."""
        with self._store.transaction() as connection:
            find = file_records.find_files if is_file else schema.find_all
            if found := find(connection, [item.id]).get(item.id):
                return found[1], not thumbnails.is_wanted(connection, found[1].id)
            if not is_file:
                return None, False
            now = Origin(item.id, item.stamp, "", (0, 0), inode=item.inode)
            return file_records.renamed_from(connection, now), False

    def _submit(self) -> None:
        batch, self._batch = self._batch, []
        if batch:
            self._in_flight.append(self._workers.submit(batch))

    def _collect(self) -> None:
        """Wait for the oldest batch."""
        for result in self._in_flight.popleft()():
            if isinstance(result, Failure):
                self._fail(result.id, result.cause)
                self._forget(result.id)
            else:
                self._writes.append(result)
                self._count(result, 1)
                self._unreported += 1
        overdue = time.monotonic() - self._committed_at > _COMMIT_SECONDS
        if overdue or len(self._writes) >= _COMMIT_IMAGES:
            self._commit()

    def _finish_pending(self, *, report: bool = False) -> None:
        self._submit()
        while self._in_flight:
            self._collect()
            if report:
                self._report_progress()
        self._commit()

    def _commit(self) -> None:
        writes, self._writes = self._writes, []
        # Another writer may have replaced or removed the pixels that one of ours left as they were.
        if refused := self._store.write(writes) if writes else []:
            items = [replace(self._pending[w.id][0], stored=None, moved_from=None) for w in refused]
            for old, new in zip(refused, self._workers.submit(items)(), strict=True):
                self._count(old, -1)
                if isinstance(new, Failure):
                    self._fail(new.id, new.cause)
                else:
                    self._store.write([new])
                    self._count(new, 1)
        for write in writes:
            self._forget(write.id)
        self._committed_at = time.monotonic()

    def _count(self, write: Write, step: int) -> None:
        report = self._report
        if write.features is not None and write.id not in self._added:
            report.added += step
            self._added[write.id] = None
            if len(self._added) > _REMEMBERED_IDS:
                self._added.popitem(last=False)
        elif write.features is None:
            report.skipped += step
            report.updated += step * self._pending[write.id][0].changes_metadata
            report.moved += step * (write.moved_from is not None)
        else:
            report.skipped += step

    def _forget(self, image_id: str) -> None:
        self._real_paths.pop(self._pending.pop(image_id)[1], None)

    def _fail(self, image_id: str, error: Exception | str) -> None:
        cause = error.cause if isinstance(error, ImageError) else getattr(error, "strerror", error)
        self._report.failed.append(Failure(image_id, str(cause)))
        self._unreported += 1

    def _report_progress(self) -> None:
        """Only the calling thread does this."""
        while self._unreported:
            self._unreported -= 1
            if self._progress is not None:
                self._progress(self._report)
