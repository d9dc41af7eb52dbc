"""PostgreSQL with pgvector: a schema for each store, for many readers and writers."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import psycopg
from pgvector import HalfVector
from pgvector.psycopg import register_vector
from psycopg.adapt import Buffer, Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import Format

from sdk._util.forks import ForkAware, never_free
from sdk.errors import Error, InputError, StoreError
from sdk.store import schema
from sdk.store.base import Connection, Spare
from sdk.store.postgres_pool import ConnectionPool, Pooled
from sdk.store.waiting import Turns, busy_remedy

EXACT_UP_TO = 20_000
_MIN_PGVECTOR = [0, 8]  # for iterative scans
_MAX_EF_SEARCH = 1000  # pgvector's limit
_TYPES = {"int": "BIGINT", "blob": "BYTEA", "vector": "halfvec", "keys_only": ""}
_INLINE_COLUMNS = {schema.VECTORS: "vector", schema.TEXT_VECTORS: "vector", "postings": "data"}
_GRANTS_ON_IMAGES = """
SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
WHERE oid = 'images'::regclass
"""
_DEFAULTS = {
    "application_name": "embedx",
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "60000",
}
# Set in each transaction, never for the session: behind a pooler, the next may run in another's.
_SETTINGS = {"jit": "off"}
# The server ends a writer that has lost power or hangs, before those behind it give up.
WRITER_SETTINGS = {
    "synchronous_commit": "on",
    "idle_in_transaction_session_timeout": "40s",
    "tcp_keepalives_idle": "15",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "30s",
}
_REMEDIES = {
    "28": "check the user and the password in the URL",
    "0A": "install pgvector 0.8 or later on the server",
    "25": "this server is read-only, so write to the primary",
    "42501": "grant the right, or have the database's owner run CREATE EXTENSION vector",
    "53100": "free some disk space on the server",
    "54": "use shorter ids",
    "55P03": busy_remedy(),
}


class Postgres(ForkAware):
    """A lost connection is replaced at the next call."""

    def __init__(self, url: str, *, read_only: bool = False) -> None:
        self.read_only = read_only
        self._options, self._schema = _parse(url)
        user, host, port, database = map(self._options.get, ("user", "host", "port", "dbname"))
        server = f"{user}@" * bool(user) + (host or "") + f":{port}" * bool(port)
        self.name = f"postgresql://{server}/{database or ''}?schema={self._schema}"
        self._closed, self._turns = False, Turns(self.name)
        self._pool = ConnectionPool(self.name, self._options)
        self.watch_forks()

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Connection]:
        # The lock blocks writers, not readers.
        with self._in_transaction(write, ["LOCK TABLE commits IN EXCLUSIVE MODE"] * write) as raw:
            yield (connection := _Connection(raw, write))
            for table, dimensions in connection.written.items():
                _ensure_index(connection, table, dimensions)

    def format_version(self) -> int | None:
        with self.transaction() as connection:
            return self.read_version(connection)

    def create(self, fill: Callable[[Connection], None], mode: int) -> None:
        with self._in_transaction(write=True) as raw:
            connection = _Connection(raw, is_writing=True)
            raw.execute("SELECT pg_advisory_xact_lock(hashtext('embedx creates a store'))")
            if self.read_version(connection) is not None:
                return
            raw.execute("CREATE EXTENSION IF NOT EXISTS vector SCHEMA public")
            self._find_pgvector(raw)
            if not connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._schema):
                raw.execute(f'CREATE SCHEMA "{self._schema}"')
            for statement in schema.statements(schema.ALL_TABLES, _TYPES):
                raw.execute(statement)
            # Inline rather than in TOAST: they are read often, and do not compress.
            for table, column in _INLINE_COLUMNS.items():
                raw.execute(f"ALTER TABLE {table} ALTER {column} SET STORAGE MAIN")
            self.write_version(connection, schema.FORMAT_VERSION)
            fill(connection)

    def mode(self) -> int:
        return 0o600  # a server asks who is reading

    def spares(self) -> list[Spare]:
        """On the same connection: a server has few, and another could queue behind our locks."""
        return [contextlib.nullcontext]

    def vector_index(self, table: str) -> _Hnsw:
        return _Hnsw(table)

    def size(self) -> int:
        query = (
            "SELECT sum(pg_total_relation_size(format('%I.%I', schemaname, tablename)))"
            " FROM pg_tables WHERE schemaname = ?"
        )
        with self.transaction() as connection:
            return int(connection.execute(query, self._schema)[0][0])

    def faults(self) -> list[str]:
        return []  # the server checks each page as it reads it

    def close(self) -> None:
        self._closed = True
        self._pool.close()

    def after_fork_in_child(self) -> None:
        never_free(self._pool)  # closing its connections here would cut off the parent
        self._pool = ConnectionPool(self.name, self._options)

    @contextlib.contextmanager
    def _in_transaction(self, write: bool, first: Sequence[str] = ()) -> Iterator[Pooled]:
        """The `first` statements share a round trip with its beginning."""
        if self._closed:
            raise StoreError(f"{self.name} is closed; open a new Retriever on it")
        try:
            with self._turns.take(write=write) as deadline:
                while True:
                    with self._pool.connection(deadline - time.monotonic()) as raw:
                        if self._begin(raw, write, deadline, first):
                            yield raw
                            raw.execute("COMMIT")
                            return
        except Error:
            raise
        except schema.DAMAGE as error:
            raise schema.DamageError(self.name, error) from error
        except psycopg.Error as error:
            state = error.sqlstate or ""
            remedies = [remedy for code, remedy in _REMEDIES.items() if state.startswith(code)]
            remedy = remedies[0] if remedies else "check the server and the URL, and try again"
            cause = " ".join(str(error).split())
            # Not chained: psycopg's error holds the connection, which holds the password.
            raise StoreError(f"{self.name}: {cause}; {remedy}") from None

    def _begin(self, raw: Pooled, write: bool, deadline: float, first: Sequence[str]) -> bool:
        """False if the connection was lost while it was idle, as when the server restarts."""
        settings = _SETTINGS | (WRITER_SETTINGS if write else {})
        settings["lock_timeout"] = f"{max(round(1000 * (deadline - time.monotonic())), 200)}ms"
        level = "READ COMMITTED" if write else "REPEATABLE READ READ ONLY"
        statements = [f"BEGIN ISOLATION LEVEL {level}", self._set_path(raw.pgvector)]
        statements += [f"SET LOCAL {name} = '{value}'" for name, value in settings.items()]
        try:
            raw.execute("; ".join([*statements, *first]))
        except psycopg.OperationalError:
            if raw.was_idle and raw.broken:
                return False
            raise
        # Look again until it is found, since creating the first store installs it.
        raw.pgvector = raw.pgvector or self._find_pgvector(raw)
        return True

    def _set_path(self, pgvector: str | None) -> str:
        return f'SET LOCAL search_path = "{self._schema}"' + (f", {pgvector}" if pgvector else "")

    def _find_pgvector(self, raw: psycopg.Connection) -> str | None:
        """The schema that has it, which this transaction then sees too."""
        found = raw.execute(
            "SELECT extversion, extnamespace::regnamespace::text FROM pg_extension"
            " WHERE extname = 'vector'"
        ).fetchone()
        if found is None:
            return None
        if [int(part) for part in found[0].split(".")[:2]] < _MIN_PGVECTOR:
            raise StoreError(f"{self.name} has pgvector {found[0]}; upgrade it to 0.8 or later")
        raw.execute(self._set_path(found[1]))
        register_vector(raw)
        raw.adapters.register_loader("halfvec", _HalfVectorBytes)
        return found[1]

    def read_version(self, connection: Connection) -> int | None:
        query = "SELECT tablename::text FROM pg_tables WHERE schemaname = ?"
        tables = {name for (name,) in connection.execute(query, self._schema)}
        if not tables:
            return None
        query = "SELECT value FROM settings WHERE key = 'embedx format'"
        if {"settings", "commits", "postings"} <= tables and (found := connection.execute(query)):
            return int(found[0][0])
        raise StoreError(f"{self.name} is not an embedx store; name another ?schema= in the URL")

    def write_version(self, connection: Connection, version: int) -> None:
        insert = "INSERT INTO settings VALUES ('embedx format', ?)"
        connection.execute(
            f"{insert} ON CONFLICT (key) DO UPDATE SET value = excluded.value", str(version)
        )


def _parse(url: str) -> tuple[dict[str, Any], str]:
    """Split a URL into libpq's options and the schema, hiding errors that quote the password."""
    named = re.search(r"(?<=[?&])schema=([^&]*)&?", url)
    try:
        options = conninfo_to_dict(url.replace(named[0], "").rstrip("?&") if named else url)
    except (psycopg.Error, UnicodeError):
        options = None
    # A bare @ or / in a password ends it early, and the rest would be shown as the host.
    if options is None or re.search(
        r"://([^/]*@[^/]*@|[^/]*/[^?]*@|[^/@\[]*:(?!\d+[/,]).*/.*@)", url
    ):
        raise InputError(
            "the store's URL cannot be read; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "with any @, / or % in the password as %40, %2F or %25"
        )
    if named and not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", named[1]):
        raise InputError("the URL's schema= must be of lower-case letters, digits and _")
    return _DEFAULTS | options, named[1] if named else "embedx"


class _HalfVectorBytes(Loader):
    """Loads a halfvec as FP16 bytes, as a SQLite store returns it."""

    format = Format.BINARY

    def load(self, data: Buffer) -> bytes:
        return np.frombuffer(data, ">u2", offset=4).astype("<u2").tobytes()  # after its length


class _Connection:
    def __init__(self, raw: psycopg.Connection, is_writing: bool) -> None:
        self._raw, self.is_writing = raw, is_writing
        self.written: dict[str, int] = {}  # the tables that got vectors, and their dimensions

    def execute(self, sql: str, *values: Any) -> list[Any]:
        if values and isinstance(values[-1], np.ndarray) and sql.startswith("INSERT INTO "):
            self.written[sql.split()[2]] = len(values[-1])
        cursor = self._raw.execute(_to_psycopg_sql(sql), list(map(_bound, values)), binary=True)
        return cursor.fetchall() if cursor.description else []

    def rows(self, select: str, *values: Any) -> np.ndarray:
        query = f"SELECT string_agg(int8send(number), '') FROM ({select}) AS found (number)"
        return np.frombuffer(self.execute(query, *values)[0][0] or b"", ">i8").astype(np.int64)

    def joined(self, select: str, *values: Any) -> bytes:
        return b"".join([data for (data,) in self.execute(select, *values)])

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        if rows := list(rows):
            self._raw.cursor().executemany(_to_psycopg_sql(sql), rows)

    def has_table(self, name: str) -> bool:
        query = "SELECT to_regclass(format('%I.%I', current_schema(), ?::text)) IS NOT NULL"
        return self.execute(query, name)[0][0]

    def add_tables(self, tables: Mapping[str, str]) -> None:
        for statement in schema.statements(tables.values(), _TYPES):
            self.execute(statement)
        # Or the other roles that use this store would be locked out.
        for privilege, role in self.execute(_GRANTS_ON_IMAGES):
            self._raw.execute(f"GRANT {privilege} ON {', '.join(tables)} TO {role}")


def _bound(value: Any) -> Any:
    if isinstance(value, list) and set(map(type, value)) == {int}:
        return f"{{{','.join(map(str, value))}}}"  # as text, which is far quicker to send
    return HalfVector(value) if isinstance(value, np.ndarray) else value


def _to_psycopg_sql(sql: str) -> str:
    return sql.replace("%", "%%").replace("IN ?", "= ANY(?)").replace("?", "%s")


def _ensure_index(connection: Connection, table: str, dimensions: int) -> None:
    """Create the HNSW index at the first write, since it needs the vectors' dimensions."""
    query = "SELECT 1 FROM pg_indexes WHERE schemaname = current_schema() AND indexname = ?"
    if not connection.execute(query, f"{table}_hnsw"):
        column = f"(vector::halfvec({dimensions})) halfvec_ip_ops"
        connection.execute(f"CREATE INDEX {table}_hnsw ON {table} USING hnsw ({column})")


class _Hnsw:
    def __init__(self, table: str) -> None:
        self._table = table

    def refresh(self) -> None:
        """The server keeps its index up to date."""

    def candidates(
        self, connection: Connection, vector: np.ndarray, count: int, allowed: np.ndarray | None
    ) -> np.ndarray:
        query, where = f"SELECT row FROM {self._table} ORDER BY", []
        if allowed is not None:
            query = f"SELECT row FROM {self._table} WHERE row IN ? ORDER BY"
            where = [allowed.tolist()]
        images = schema.Commit.latest(connection).images if allowed is None else len(allowed)
        if images > EXACT_UP_TO:
            ef_search = int(np.clip(count, 200, _MAX_EF_SEARCH))
            connection.execute("SET LOCAL hnsw.iterative_scan = relaxed_order")
            connection.execute(f"SET LOCAL hnsw.ef_search = {ef_search}")
            indexed = f"{query} vector::halfvec({len(vector)}) <#> ? LIMIT ?"
            if len(found := connection.execute(indexed, *where, vector, count)) == count:
                return schema.as_rows(found)
        # Without the cast the index does not apply, so this is an exact scan of the filtered rows.
        exact = f"{query} vector <#> ?, row LIMIT ?"
        return schema.as_rows(connection.execute(exact, *where, vector, count))
