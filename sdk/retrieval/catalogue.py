"""Reading, editing and looking after a store: all that needs no model."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from more_itertools import chunked

from sdk._util.files import absolute
from sdk.errors import InputError
from sdk.results import Item, PruneReport
from sdk.retrieval.entries import PathLike
from sdk.retrieval.store_models import codec_of
from sdk.store import checking, file_records, schema
from sdk.store.copying import copy_store
from sdk.store.filters import Filter, likely_mistake, to_filter
from sdk.store.metadata import to_json
from sdk.store.reader import Reader
from sdk.store.store import Store

Where = Mapping[str, Any]
Progress = Callable[[int], object]

_PAGE = 1024  # images in one transaction


class Catalogue:
    """The part of `Retriever` that the store's commands use without loading a model."""

    def __init__(self, store: Store) -> None:
        self._store, self.name = store, store.name

    def get(self, image_id: PathLike) -> Item | None:
        """Look up one stored image.

        Args:
            image_id: Its id. A file may be named by any form of its path.

        Returns:
            The item, or None if it is not stored.

        Raises:
            InputError: The id is not text.
        """
        with self._store.reading([], vectors=None) as reader:
            found = file_records.resolve(reader.connection, image_id)
            return _items(reader, [found[0]])[0] if found else None

    def items(self, where: Where | None = None) -> Iterator[Item]:
        """List stored images in the order of their ids, a page at a time.

        Others may write meanwhile. An image that is there throughout comes exactly once.

        Args:
            where: Metadata that an image must have.

        Returns:
            A stream of items.

        Raises:
            InputError: `where` is of the wrong kind.
        """
        return self._stream(self._filter(where))

    def count(self, where: Where | None = None) -> int:
        """Count stored images.

        Args:
            where: Metadata that an image must have.

        Returns:
            How many there are.

        Raises:
            InputError: `where` is of the wrong kind.
        """
        with self._store.reading(self._filter(where), vectors=None) as reader:
            allowed = reader.allowed
        return len(self) if allowed is None else len(allowed)

    def update(
        self, image_id: PathLike, metadata: Mapping[str, Any], *, remove: Iterable[str] = ()
    ) -> None:
        """Merge values into an image's metadata. It needs neither the image nor its file.

        Args:
            image_id: Its id. A file may be named by any form of its path.
            metadata: The keys to set. The others stay as they are.
            remove: Keys to delete.

        Raises:
            InputError: The id is not stored, or the metadata is of the wrong kind.
            StoreError: The store cannot be written.
        """
        new = json.loads(to_json(str(image_id), metadata))
        dropped = {remove} if isinstance(remove, str) else set(remove)
        with self._store.writing() as writer:
            row, record = self._required(
                file_records.resolve(writer.connection, image_id), image_id
            )
            kept = {k: v for k, v in json.loads(record.metadata).items() if k not in dropped}
            if (merged := to_json(record.id, kept | new)) != record.metadata:
                writer.rewrite({row: (record, replace(record, metadata=merged))})

    def remove(
        self, ids: PathLike | Iterable[PathLike] | None = None, *, where: Where | None = None
    ) -> int:
        """Remove images from the store, by id or by metadata. Their files are left alone.

        Args:
            ids: One id or several. A file may be named by any form of its path.
            where: In place of `ids`: metadata that an image must have. It may not be empty.

        Returns:
            How many images were removed.

        Raises:
            InputError: An id is not text, `where` is empty, or both or neither are given.
            StoreError: The store cannot be written.
        """
        if (ids is None) == (where is None):
            raise InputError("pass either ids or where=, to say what to remove")
        if ids is None:
            return self._remove_matching(where)
        is_many = isinstance(ids, Iterable) and not isinstance(ids, str | bytes)
        # Read first, since a stream such as `items` needs the store.
        names: list[Any] = list(ids) if is_many else [ids]  # type: ignore[arg-type]
        with self._store.writing() as writer:
            return sum(file_records.remove(writer, page) for page in chunked(names, _PAGE))

    def move(self, old: PathLike, new: PathLike) -> int:
        """Rename the records of a folder's files, in one transaction. No file is read or moved.

        Args:
            old: The folder or file as it is stored. It need not exist here.
            new: Where it is now.

        Returns:
            How many records were changed. Those with ids of your own keep them.

        Raises:
            InputError: A new path is stored already.
            StoreError: The store cannot be written.
        """
        return file_records.move(self._store, _checked_path(old), _checked_path(new))

    def backup(self, target: PathLike, *, progress: Progress | None = None) -> None:
        """Copy the store while it is in use. Call it again to resume.

        Args:
            target: A new file or `postgresql://` URL. A file is as private as the store.
            progress: Called with the number of images done since its last call.

        Raises:
            StoreError: `target` holds a store already, or cannot be written.
        """
        with Store(target) as made:
            copy_store(self._store, made, codec_of(self._store).bag, progress or _ignore)

    def check(self, *, progress: Progress | None = None) -> list[str]:
        """Read all of the store, to find damage.

        Args:
            progress: Called with the number of images done since its last call.

        Returns:
            A line for each fault, so none for a sound store.
        """
        return checking.faults(self._store, codec_of(self._store).bag, progress or _ignore)

    def prune(self, folder: PathLike, *, dry_run: bool = False, force: bool = False) -> PruneReport:
        """Remove the images whose files have vanished from a folder.

        Args:
            folder: Only files below it are looked for.
            dry_run: Report, and change nothing.
            force: Also remove those whose drive may be unmounted.

        Returns:
            The ids that were dropped, and the doubtful ones that were kept.

        Raises:
            InputError: The folder is not there.
            StoreError: The store cannot be written.
        """
        missing = file_records.missing_files(self._store, _checked_path(folder))
        dropped = missing.vanished + (missing.doubtful if force else [])
        for ids in chunked([] if dry_run else dropped, _PAGE):
            self._store.remove(ids)
        return PruneReport(dropped, [] if force else missing.doubtful)

    def __bool__(self) -> bool:
        return True  # an empty store is still a store

    def __len__(self) -> int:
        return len(self._store)

    def __contains__(self, image_id: object) -> bool:
        if not isinstance(image_id, str | os.PathLike):
            return False
        with self._store.transaction() as connection:
            is_id = isinstance(image_id, str) and schema.has_id(connection, image_id)
            return is_id or file_records.resolve(connection, image_id) is not None

    def _find(self, image_id: object) -> file_records.Found | None:
        with self._store.transaction() as connection:
            return file_records.resolve(connection, image_id)

    @staticmethod
    def _required(found: file_records.Found | None, image_id: object) -> file_records.Found:
        if found is None:
            raise InputError(
                f"{image_id!r:.200} is not in the store; pass the id of a hit or an item"
            )
        return found

    def _filter(self, where: Where | None, group_by: str | None = None) -> Filter:
        """It warns of a key that no image has. That is no error, since none may have it yet."""
        if not isinstance(group_by, str | None):
            raise InputError(f"group_by={group_by!r:.80}: pass the name of one metadata key")
        conditions = to_filter(where)
        keys = {each.key: each.kinds for each in conditions}
        for mistake in self._mistakes(({group_by: frozenset()} if group_by else {}) | keys):
            warnings.warn(mistake, UserWarning, stacklevel=3)
        return conditions

    def _mistakes(self, kinds: Mapping[str, frozenset[bytes]]) -> list[str]:
        if not kinds:
            return []
        with self._store.transaction() as connection:
            return list(filter(None, (likely_mistake(connection, *each) for each in kinds.items())))

    def _remove_matching(self, where: Where | None) -> int:
        if not (conditions := to_filter(where)) or all(
            c.negated and not c.tokens for c in conditions
        ):
            raise InputError(f"where={where!r} would remove every image; name a key, or pass ids")
        self._store.migrate()
        # With a mistyped key, `ne` would match every image.
        if mistakes := self._mistakes({c.key: c.kinds for c in conditions if c.negated}):
            raise InputError(f"nothing was removed: {mistakes[0]}")
        return self._store.remove_matching(self._filter(where), _PAGE)

    def _stream(self, where: Filter) -> Iterator[Item]:
        after: bytes | None = b""
        while after is not None:
            with self._store.reading(where, vectors=None) as reader:
                rows, after = reader.page_by_id(after, _PAGE)
                page = _items(reader, rows)
            yield from page


def _items(reader: Reader, rows: list[int]) -> list[Item]:
    if not rows:
        return []
    records, (found, vectors) = reader.records(rows), reader.vectors(np.array(rows))
    vector_of = dict(zip(found.tolist(), vectors, strict=True))
    return [
        Item(r.id, json.loads(r.metadata), r.origin.path, r.origin.size, vector_of[row].copy())
        for row in rows
        for r in [records[row]]
    ]


def _checked_path(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise InputError(f"{path!r:.200} is not a path; pass a folder, or '.' for the current one")
    return absolute(path)


def _ignore(_: int) -> None:
    pass
