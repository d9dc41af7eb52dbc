"""Bringing a store of an older format up to date, in place."""

from __future__ import annotations

from collections.abc import Callable

from sdk._util.log import log
from sdk.errors import StoreError
from sdk.store import derived, schema, thumbnails
from sdk.store.base import Connection, Database


def _to_format_2(connection: Connection) -> None:
    connection.add_tables(schema.NEW_IN_FORMAT_2)
    derived.backfill(connection)
    thumbnails.schedule_backfill(connection)


# Keyed by the format that each step leads to. A step must work on both databases, and not commit.
# Every older format must stay readable as it is, since a read-only store cannot be migrated.
STEPS: dict[int, Callable[[Connection], None]] = {2: _to_format_2}


def migrate(database: Database, version: int) -> None:
    """All steps share one transaction, so a kill or an error leaves the store as it was.

    `version` is the format that the caller has just seen.
    """
    if version < schema.FORMAT_VERSION:
        with database.transaction(write=True) as connection:
            # Read it again under the write lock: another process may have migrated first.
            version = database.read_version(connection) or version
            for target in range(version + 1, schema.FORMAT_VERSION + 1):
                log.info("migrating %s to format %d", database.name, target)
                STEPS[target](connection)
                database.write_version(connection, target)
    check_readable(database, version)


def check_readable(database: Database, version: int) -> None:
    if version > schema.FORMAT_VERSION:
        raise StoreError(
            f"{database.name} is a store of format {version}, and this embedx reads up to "
            f"{schema.FORMAT_VERSION}; upgrade embedx"
        )
