"""`where` filters: checking one, and finding the rows that pass it."""

from __future__ import annotations

import difflib
import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdk.errors import InputError
from sdk.store import metadata, schema
from sdk.store.base import Connection
from sdk.store.metadata import NUMBER, TEXT, Scalar

MAX_KEYS = 256
OPERATORS = ("gt", "gte", "lt", "lte", "ne")
_AFTER = b"\xff"  # above every kind of value


@dataclass(frozen=True)
class Condition:
    """One of `tokens`, or if there are none a value from `low` up to but not including `high`."""

    key: str
    tokens: tuple[str, ...] | None
    low: bytes = b""
    high: bytes = b""
    negated: bool = False
    kinds: frozenset[bytes] = frozenset()  # of the values that it names


Filter = Sequence[Condition]  # all must hold


def to_filter(where: Mapping[str, Any] | None) -> list[Condition]:
    if where is None:
        return []
    if not isinstance(where, Mapping):
        raise InputError(f"where={where!r:.80} is not a dict; pass, say, {{'shop': 'north'}}")
    if len(where) > MAX_KEYS:
        raise InputError(f"where has {len(where):,} keys, past the limit of {MAX_KEYS}; use fewer")
    conditions = []
    for key, value in where.items():
        try:
            if not isinstance(key, str):
                raise TypeError("its key is not text")
            conditions += (
                _operators(key, value) if isinstance(value, Mapping) else [one_of(key, value)]
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"where={{{key!r:.80}: ...}} cannot be matched: {error}; give each key a value, "
                f"a list of values of which one must match, or a dict of {', '.join(OPERATORS)}"
            ) from None
    return conditions


def one_of(key: str, value: object, *, negated: bool = False) -> Condition:
    choices = metadata.plain(list(value) if isinstance(value, set | frozenset) else value)
    choices = choices if isinstance(choices, list) else [choices]
    if any(isinstance(choice, list | dict) for choice in choices):
        raise TypeError("a list holds a list or a dict")
    tokens = tuple(sorted({metadata.token(key, choice) for choice in choices}))
    kinds = frozenset(metadata.ordered_value(choice)[:1] for choice in choices[:100])
    return Condition(key, tokens, negated=negated, kinds=kinds)


def _operators(key: str, operators: Mapping[str, object]) -> list[Condition]:
    if unknown := [name for name in operators if name not in OPERATORS]:
        raise ValueError(f"{unknown[0]!r:.80} is not an operator")
    if not operators:
        raise ValueError("its dict is empty")
    conditions = [one_of(key, operators["ne"], negated=True)] if "ne" in operators else []
    if not (bounds := {name: _bound(value) for name, value in operators.items() if name != "ne"}):
        return conditions
    if len(kinds := frozenset(bound[:1] for bound in bounds.values())) > 1:
        raise TypeError("a range has a number at one end and text at the other")
    (kind,), prefix = kinds, metadata.key_prefix(key)
    # What follows a value in the order of bytes is that value and a zero.
    edges = {name: bound + b"\0" * (name in ("gt", "lte")) for name, bound in bounds.items()}
    low = max(edges.get(name, kind) for name in ("gt", "gte"))
    high = min(edges.get(name, bytes([kind[0] + 1])) for name in ("lt", "lte"))
    return [Condition(key, None, prefix + low, prefix + high, kinds=kinds), *conditions]


def _bound(value: object) -> bytes:
    bound = metadata.plain(value)
    if type(bound) is bool or not isinstance(bound, str | int | float):
        raise TypeError(f"a range ends at a number or a text, not at {bound!r:.80}")
    if isinstance(bound, float) and math.isnan(bound):
        raise ValueError("a range cannot end at NaN")
    if len(ordered := metadata.ordered_value(bound)) > metadata.MAX_ORDERED_TEXT:
        raise ValueError(f"a range's text must be under {metadata.MAX_ORDERED_TEXT} bytes")
    return ordered


def rows_passing(connection: Connection, where: Filter) -> np.ndarray:
    """Sorted. Each condition is one scan of an index, so the cost is linear in their number."""
    wanted = [_rows_with(connection, each) for each in where if not each.negated]
    wanted = wanted or [np.sort(connection.rows("SELECT row FROM images"))]
    rows = functools.reduce(lambda rows, more: rows[np.isin(rows, more)], sorted(wanted, key=len))
    for condition in where:
        if condition.negated:
            rows = rows[~np.isin(rows, _rows_with(connection, condition))]
    return rows


def _rows_with(connection: Connection, condition: Condition) -> np.ndarray:
    if condition.tokens is not None:
        rows = connection.rows("SELECT row FROM attributes WHERE token IN ?", [*condition.tokens])
    elif schema.is_migrated(connection):
        query = "SELECT row FROM ordered WHERE entry >= ? AND entry < ?"
        rows = connection.rows(query, condition.low, condition.high)
    else:  # a read-only store of format 1
        entries = _entries(connection.execute("SELECT row, metadata FROM images"))
        rows = np.array(
            [row for entry, row in entries if condition.low <= entry < condition.high], int
        )
    rows = np.sort(rows)
    return rows[np.diff(rows, prepend=-1) > 0]


def entry(key: str, value: Scalar) -> bytes:
    """A key and value in the ordered index."""
    return metadata.key_prefix(key) + metadata.ordered_value(value)


def _entries(images: Iterable[tuple[int, str]]) -> Iterator[tuple[bytes, int]]:
    for row, text in images:
        yield from ((entry(*member), row) for member in metadata.members(json.loads(text)))


def likely_mistake(connection: Connection, key: str, kinds: frozenset[bytes]) -> str | None:
    """Why a filter or a grouping on `key` is unlikely to be what its author meant, if it is."""
    if not schema.is_migrated(connection) or not schema.Commit.latest(connection).images:
        return None

    def has(low: bytes, high: bytes) -> bool:
        query, prefix = (
            "SELECT 1 FROM ordered WHERE entry >= ? AND entry < ?",
            metadata.key_prefix(key),
        )
        return bool(
            connection.execute(f"{query} ORDER BY entry LIMIT 1", prefix + low, prefix + high)
        )

    if not has(b"", _AFTER):
        newest = connection.execute("SELECT metadata FROM images ORDER BY row DESC LIMIT 200")
        known = sorted({name for (text,) in newest for name in json.loads(text)})
        close = [name for name in known if name.lower() == key.lower()]
        close += difflib.get_close_matches(key[:100], known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"some of the keys are {known[:10]}"
        return f"no image has a value for the key {key!r:.80}; {hint}"
    if kinds == {NUMBER} and not has(NUMBER, TEXT) and has(TEXT, _AFTER):
        return (
            f"no image has a number for {key!r}; filter by text, or store numbers with `update` "
            "or by running `embedx index --metadata` again"
        )
    if kinds == {TEXT} and not has(TEXT, metadata.OTHER) and has(NUMBER, TEXT):
        return f"images have numbers for {key!r}, not text; filter by a number"
    return None
