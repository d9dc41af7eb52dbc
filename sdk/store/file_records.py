"""Records of files: the forms of their paths, renames, and files that have vanished."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
from dataclasses import dataclass, replace

from sdk._util.files import absolute, stamp_of, volume_of
from sdk.errors import InputError
from sdk.store import derived, schema
from sdk.store.base import Connection, Origin, Record
from sdk.store.store import Store
from sdk.store.writer import Writer

_MAX_CANDIDATES = 16
_PAGE = 4096

Found = tuple[int, Record]


def find_file(connection: Connection, path: str) -> Found | None:
    """The record of the file at an absolute `path`, which may be stored through a linked folder."""
    if found := schema.find(connection, path):
        return found
    try:
        real = derived.real_path(path)
    except ValueError:  # no file can have this name
        return None
    same = [schema.find(connection, real)] if real != path else []
    same += _look_up(connection, derived.lookup_key(derived.REAL_PATH, real))
    # A link may have been pointed elsewhere since.
    return next(
        (x for x in same if x and x[1].is_file and derived.real_path(x[1].id) == real), None
    )


def resolve(connection: Connection, name: object) -> Found | None:
    """The record that a caller means: by its id, or else by any form of its file's path."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"the id {name!r:.80} is not usable; ids are text")
    if isinstance(name, str) and (found := schema.find(connection, name)):
        return found
    if (found := _named_file(connection, name)) and isinstance(name, str):
        shadowed = _look_up(connection, derived.lookup_key(derived.NOT_NAMED, name))
        return None if found in shadowed else found
    return found


def remove(writer: Writer, name: object) -> bool:
    """A removed id never comes to mean the file that it also names, so this can be repeated."""
    connection = writer.connection
    if isinstance(name, str) and writer.remove(name):  # it need not be readable
        if file := _named_file(connection, name):
            insert = "INSERT INTO lookups VALUES (?, ?) ON CONFLICT DO NOTHING"
            connection.execute(insert, derived.lookup_key(derived.NOT_NAMED, name), file[0])
        return True
    if found := resolve(connection, name):
        writer.delete(found[0])
    return bool(found)


def unchanged(connection: Connection, paths: list[str]) -> dict[str, str]:
    """The metadata of those files that are stored under this very path, untouched and whole."""
    query = "SELECT origin, metadata FROM images JOIN thumbnails USING (row) WHERE id = ?"
    found = {}
    for path in paths if schema.is_migrated(connection) else []:
        for text, metadata in connection.execute(query, schema.as_key(path)):
            origin = json.loads(text)
            with contextlib.suppress(OSError, ValueError):
                if (origin["path"], origin["stamp"]) == (path, stamp_of(path)):
                    found[path] = metadata
    return found


def renamed_from(connection: Connection, now: Origin) -> Record | None:
    """The record of a file that is gone, and that the file described by `now` may be."""
    for key in derived.file_keys(now):
        for _, record in _look_up(connection, key):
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


def _named_file(connection: Connection, name: str | os.PathLike[str]) -> Found | None:
    path = absolute(name)
    if (found := find_file(connection, path)) or not os.path.islink(path):
        return found
    return find_file(connection, os.path.realpath(path))


def _look_up(connection: Connection, key: bytes) -> list[Found]:
    if not schema.is_migrated(connection):
        return []
    rows = connection.execute("SELECT row FROM lookups WHERE key = ? LIMIT ?", key, _MAX_CANDIDATES)
    query = "SELECT row, id, origin, metadata FROM images WHERE row IN ? ORDER BY row"
    found = connection.execute(query, [row for (row,) in rows]) if rows else []
    return [(row, schema.as_record(*rest)) for row, *rest in found]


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
