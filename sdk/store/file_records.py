"""Records of files: the forms of their paths, renames, and files that have vanished."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from sdk._util.files import absolute, stamp_of, volume_of
from sdk.errors import InputError
from sdk.store import derived, schema
from sdk.store.base import Connection, Origin, Record
from sdk.store.store import Store
from sdk.store.writer import Writer

_MAX_CANDIDATES = 16
_PAGE = 4096

Found = tuple[int, Record]
Name = TypeVar("Name")


def find_files(connection: Connection, paths: Sequence[str]) -> dict[str, Found]:
    """The records of the files at absolute `paths`, which may be stored through linked folders."""
    found, reals = schema.find_all(connection, paths), {}
    resolved = functools.cache(os.path.realpath)
    for path in paths:
        with contextlib.suppress(ValueError):  # no file can have this name
            if path not in found:
                reals[path] = derived.real_path(path, resolved)
    if not reals:
        return found
    by_id = schema.find_all(connection, [real for path, real in reals.items() if real != path])
    real_of = {derived.lookup_key(derived.REAL_PATH, real): real for real in reals.values()}
    linked = {row: real_of[key] for key, row in _lookups(connection, list(real_of))}
    by_link = schema.records(connection, list(linked))
    same = [*by_id.items(), *((linked[x[0]], x) for x in by_link.items())]
    # A link may have been pointed elsewhere since. The first record of a file wins.
    by_real = {
        real: x
        for real, x in reversed(same)
        if x[1].is_file and derived.real_path(x[1].id, resolved) == real
    }
    return found | {path: by_real[real] for path, real in reals.items() if real in by_real}


def resolve(connection: Connection, name: object) -> Found | None:
    """The record that a caller means: by its id, or else by any form of its file's path."""
    if isinstance(name, str) and (found := schema.find(connection, name)):
        return found
    return next(iter(_files_meant(connection, [name])), None)


def remove(writer: Writer, names: Sequence[object]) -> int:
    """A removed id never comes to mean the file that it also names, so this can be repeated."""
    connection = writer.connection
    gone = set(writer.remove(name for name in names if isinstance(name, str)))
    rest = [name for name in names if not (isinstance(name, str) and name in gone)]
    rows = sorted({row for row, _ in _files_meant(connection, rest)})
    writer.delete(rows)
    connection.execute_many(
        "INSERT INTO lookups VALUES (?, ?) ON CONFLICT DO NOTHING",
        [(_not_named(name), row) for name, (row, _) in _named_files(connection, [*gone])],
    )
    return len(gone) + len(rows)


def unchanged(connection: Connection, paths: list[str]) -> dict[str, str]:
    """The metadata of those files that are stored under this very path, untouched and whole."""
    if not schema.is_migrated(connection):
        return {}
    select = "SELECT id, origin, metadata FROM images JOIN thumbnails USING (row) WHERE id"
    path_of, found = {schema.as_key(path): path for path in paths}, {}
    for key, text, metadata in schema.select_by_keys(connection, select, path_of):
        path, origin = path_of[key], json.loads(text)
        with contextlib.suppress(OSError, ValueError):
            if (origin["path"], origin["stamp"]) == (path, stamp_of(path)):
                found[path] = metadata
    return found


def renamed_from(connection: Connection, now: Origin) -> Record | None:
    """The record of a file that is gone, and that the file described by `now` may be."""
    query = "SELECT row FROM lookups WHERE key = ? LIMIT ?"
    for key in derived.file_keys(now) if schema.is_migrated(connection) else []:
        rows = [row for (row,) in connection.execute(query, key, _MAX_CANDIDATES)]
        for record in schema.records(connection, rows).values():
            if record.is_file and _is_gone(record.origin, now):
                return record
    return None


def move(store: Store, old: str, new: str) -> int:
    """Rename the paths at or below `old`, which need not exist here. Returns how many."""
    mount_of = functools.cache(lambda folder: volume_of(os.path.join(folder, "file")))
    with store.writing() as writer:
        changes, after = {}, 0
        query = "SELECT row, id, origin, metadata FROM images WHERE row > ? ORDER BY row LIMIT ?"
        while page := writer.connection.execute(query, after, _PAGE):
            for after, *columns in page:
                record = schema.as_record(*columns)
                if (path := record.origin.path) is not None and _is_within(path, old):
                    rest = path[len(old) :].lstrip(os.sep)
                    path = os.path.join(new, rest) if rest else new
                    origin = replace(
                        record.origin, path=path, volume=mount_of(os.path.dirname(path))
                    )
                    moved = Record(path if record.is_file else record.id, origin, record.metadata)
                    changes[after] = record, moved
        _check_free(writer.connection, changes)
        # Into or out of a subfolder, a path may be taken by a record that has yet to move.
        order = sorted(
            changes, key=lambda row: len(changes[row][0].id), reverse=len(new) > len(old)
        )
        writer.rewrite({row: changes[row] for row in order})
    return len(changes)


@dataclass(frozen=True)
class Missing:
    """Ids of the stored files below a folder that are not there."""

    vanished: list[str]
    doubtful: list[str]  # their drive may be unmounted, or the store a copy from another machine


def missing_files(store: Store, folder: str) -> Missing:
    """Find the stored files below `folder` that no longer exist.

    A file counts as vanished only if its drive is mounted where it was, and another stored file on
    it, below `folder`, still has its recorded stamp. The stamp includes the ctime, which no copy
    preserves, so this proves that it is the same drive.
    """
    if not os.path.isdir(folder):
        raise InputError(f"there is no folder {folder}; if it is on a drive, mount that")
    resolved = functools.cache(os.path.realpath)
    confirmed_volumes, absent = set(), []
    for _, record in store.records():
        if (path := record.origin.path) is None or not (
            _is_within(path, folder)
            or _is_within(derived.real_path(path, resolved), resolved(folder))
        ):
            continue
        try:
            if stamp_of(path) == record.origin.stamp:
                confirmed_volumes.add(record.origin.volume)
        except (FileNotFoundError, NotADirectoryError):
            absent.append((record.id, path, record.origin.volume))
    missing = Missing([], [])
    for image_id, path, volume in absent:
        is_sure = volume in confirmed_volumes and volume_of(path) == volume
        (missing.vanished if is_sure else missing.doubtful).append(image_id)
    return missing


def _named_files(connection: Connection, names: Sequence[Name]) -> list[tuple[Name, Found]]:
    """The names that are stored files' paths, with their records."""
    paths = []
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise InputError(f"the id {name!r:.80} is not usable; ids are text")
        paths.append(absolute(name))
    found = find_files(connection, paths) if paths else {}
    links = {x: os.path.realpath(x) for x in paths if x not in found and os.path.islink(x)}
    targets = find_files(connection, list(links.values())) if links else {}
    found |= {path: targets[target] for path, target in links.items() if target in targets}
    return [(name, found[path]) for name, path in zip(names, paths, strict=True) if path in found]


def _files_meant(connection: Connection, names: Sequence[object]) -> list[Found]:
    """Not by a name that was the id of an image that has been removed."""
    files = _named_files(connection, names)
    keys = [_not_named(name) if isinstance(name, str) else None for name, _ in files]
    shadows = set(_lookups(connection, list(filter(None, keys))))
    return [x for key, (_, x) in zip(keys, files, strict=True) if (key, x[0]) not in shadows]


def _not_named(name: str) -> bytes:
    return derived.lookup_key(derived.NOT_NAMED, name)


def _lookups(connection: Connection, keys: list[bytes]) -> list[tuple[bytes, int]]:
    if not (keys and schema.is_migrated(connection)):
        return []
    return schema.select_by_keys(connection, "SELECT key, row FROM lookups WHERE key", keys)


def _is_gone(old: Origin, now: Origin) -> bool:
    """Whether the old file is missing from a drive that is there, and not just unmounted."""
    assert old.path is not None and now.path is not None
    try:
        os.stat(old.path)
        return False
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR) or volume_of(old.path) != old.volume:
            return False
    if old.stamp == now.stamp or (old.inode == now.inode and old.volume == volume_of(now.path)):
        return True  # the very same file: a copy keeps neither its ctime nor its inode
    with contextlib.suppress(OSError), os.scandir(os.path.dirname(old.path)) as others:
        return any(others)  # an empty folder may be a mount point
    return False


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def _check_free(connection: Connection, changes: dict[int, tuple[Record, Record]]) -> None:
    vacated = {old.id for old, new in changes.values() if old.id != new.id}
    for old, new in changes.values():
        if new.id != old.id and new.id not in vacated:
            schema.check_id(new.id)
            if schema.has_id(connection, new.id):
                raise InputError(
                    f"{new.id} is stored already, so nothing was moved; remove the records of the "
                    "new folder, and move again"
                )
