"""One write transaction. Rows, versions, segments and commits share one increasing sequence."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

import numpy as np

from sdk.store import compaction, derived, inverted, schema, thumbnails
from sdk.store.base import Connection, Record, Write

_INSERT_IMAGE = """
INSERT INTO images (row, id, version, has_text, origin, metadata) VALUES (?, ?, ?, 0, ?, ?)"""
_INSERT_LOCALS = "INSERT INTO locals (row, width, height, checksum, data) VALUES (?, ?, ?, ?, ?)"
_SEGMENT = "SELECT segment FROM members WHERE row = images.row"  # quicker to plan than a join
_UPDATE_IMAGE = "UPDATE images SET id = ?, version = ?, origin = ?, metadata = ? WHERE row = ?"


class Writer:
    def __init__(self, connection: Connection, latest: schema.Commit) -> None:
        self.connection = connection
        self._first_number, _, self._images = latest
        self._number = self._first_number
        self._removed: list[int] = []
        self._segments_with_deletions: set[int] = set()
        # By row. They are written at the end, each table in one statement.
        self._records: dict[int, Record] = {}
        self._metadata: dict[int, str] = {}
        self._thumbnails: dict[int, bytes] = {}
        self._checksummed: dict[str, dict[int, bytes]] = {name: {} for name in schema.CHECKSUMMED}

    def write(self, write: Write) -> bool:
        """False if it has no features, and the pixels that it expects are no longer stored."""
        execute, found = self.connection.execute, schema.find(self.connection, write.id)
        found = found or (
            schema.find(self.connection, write.moved_from) if write.moved_from else None
        )
        metadata = write.metadata or (found[1].metadata if found else "{}")
        record = Record(write.id, write.origin, metadata)
        if (features := write.features) is not None:
            if found:
                self.delete([found[0]])
            row, self._images = self._new_number(), self._images + 1
            execute(_INSERT_IMAGE, row, schema.as_key(write.id), row, _origin(record), metadata)
            execute("INSERT INTO vectors VALUES (?, ?)", row, features.vector)
            checksum = schema.checksum(features.vector, features.local)
            execute(_INSERT_LOCALS, row, *features.size, checksum, features.local)
            inverted.add(self.connection, row, features.bag)
            self._records[row], self._metadata[row] = record, metadata
            if write.text_vector is not None:
                self.write_text(row, write.text_vector)
        elif found and found[1].origin.digest == write.origin.digest:
            row = found[0]
            self.rewrite({row: (found[1], record)})
        else:
            return False
        if write.copy is not None:
            insert = "INSERT INTO copies VALUES (?, ?) ON CONFLICT (row) DO UPDATE SET jpeg = ?"
            execute(insert, row, write.copy, write.copy)
            self._checksummed["copy"][row] = write.copy
        if write.thumbnail is not None:
            self._thumbnails[row] = write.thumbnail
        return True

    def rewrite(self, changes: Mapping[int, tuple[Record, Record]]) -> None:
        """Change rows from their old records to new ones, in order. Their features stay."""
        values = []
        for row, (old, new) in changes.items():
            values.append(
                (schema.as_key(new.id), self._new_number(), _origin(new), new.metadata, row)
            )
            self._records[row] = new
            if new.metadata != old.metadata:
                self._metadata[row] = new.metadata
                for table in ("attributes", schema.ORDERED):
                    self.connection.execute(f"DELETE FROM {table} WHERE row = ?", row)
        self.connection.execute_many(_UPDATE_IMAGE, values)

    def write_text(self, row: int, vector: np.ndarray) -> None:
        """Store a row's text vector, unless the row was removed or already has one."""
        execute = self.connection.execute
        if execute("SELECT 1 FROM images WHERE row = ? AND has_text = 0", row):
            number = self._new_number()
            execute("UPDATE images SET has_text = 1, version = ? WHERE row = ?", number, row)
            execute("INSERT INTO text_vectors VALUES (?, ?, ?)", number, row, vector)
            self._checksummed["text"][row] = vector.astype("<f2").tobytes()

    def remove(self, ids: Iterable[str]) -> list[str]:
        """Returns those that were stored. Their records need not be readable."""
        id_of = {schema.as_key(image_id): image_id for image_id in ids}
        select = f"SELECT id, row, ({_SEGMENT}) FROM images WHERE id"
        found = schema.select_by_keys(self.connection, select, id_of)
        self._delete({row: segment for _, row, segment in found})
        return [id_of[key] for key, _, _ in found]

    def delete(self, rows: list[int]) -> None:
        query = f"SELECT row, ({_SEGMENT}) FROM images WHERE row IN ?"
        self._delete(dict(self.connection.execute(query, rows) if rows else []))

    def finish(self) -> None:
        has_written = self._number != self._first_number
        if not (has_written or self._removed):
            return
        if self._segments_with_deletions:
            compaction.tidy(self.connection, self._segments_with_deletions, self._new_number)
        if has_written:
            derived.index_metadata(self.connection, self._metadata)
            derived.index_records(self.connection, self._records)
            for column, blobs in self._checksummed.items():
                derived.write_checksums(self.connection, column, blobs)
            thumbnails.write(self.connection, self._thumbnails)
            compaction.compact(self.connection, self._new_number)
        numbers = self._first_number, self._new_number()
        schema.add_commit(self.connection, *numbers, self._images, self._removed)

    def _delete(self, segment_of: Mapping[int, int | None]) -> None:
        if segment_of:
            self.connection.execute("DELETE FROM images WHERE row IN ?", list(segment_of))
        for row, segment in segment_of.items():
            if segment is not None:
                self._segments_with_deletions.add(segment)
            self._records.pop(row, None)
            self._metadata.pop(row, None)
        self._removed += segment_of
        self._images -= len(segment_of)

    def _new_number(self) -> int:
        self._number += 1
        return self._number


def _origin(record: Record) -> str:
    return json.dumps(vars(record.origin))
