"""Validating metadata, and the forms in which its values are indexed."""

from __future__ import annotations

import datetime
import decimal
import hashlib
import json
import os
import struct
import sys
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sdk.errors import InputError

MAX_METADATA_BYTES, MAX_DEPTH, MAX_VALUES = 1_000_000, 32, 10_000  # for one image
MAX_ORDERED_TEXT = 256  # bytes of a text that a range compares
NUMBER, TEXT, OTHER = b"n", b"t", b"z"  # kinds of value, in the ordered index

Scalar = str | int | float | bool | None


def plain(value: object, depth: int = 0) -> Any:
    """`value` in JSON's own types. Raises TypeError with the reason if it has no such form."""
    if depth > MAX_DEPTH:
        raise TypeError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, np.floating | decimal.Decimal):
        return float(str(value))  # as it prints: a float32's 9.99 is not 9.9899997711
    if isinstance(value, np.generic):
        return plain(value.item(), depth + 1)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: plain(member, depth + 1) for key, member in value.items()}
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return plain(value[()], depth + 1)
    if isinstance(value, list | tuple | np.ndarray):
        if len(value) > MAX_METADATA_BYTES:
            raise TypeError(f"a list has {len(value):,} members")
        return [plain(member, depth + 1) for member in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    raise TypeError(f"{value!r:.80} is a {type(value).__name__}")


def to_json(image_id: str, metadata: object) -> str:
    try:
        if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
            raise TypeError(f"{metadata!r:.80} is not a dict with text keys")
        text = json.dumps(values := plain(metadata), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the metadata of {image_id!r} cannot be stored: {error}; pass "
            "metadata={id: {key: value}}, with text, finite numbers, booleans, None, lists or dicts"
        ) from None
    count = sum(1 for _ in members(values))
    if len(text) > MAX_METADATA_BYTES or count > MAX_VALUES:
        raise InputError(
            f"the metadata of {image_id!r} has {len(text):,} bytes and {count:,} values, past the "
            f"limit of {MAX_METADATA_BYTES:,} and {MAX_VALUES:,}; keep the rest elsewhere"
        )
    return text


def members(metadata: Mapping[str, Any]) -> Iterator[tuple[str, Scalar]]:
    """Each key with each value that a filter can match. A list is matched by any member."""
    for key, value in metadata.items():
        for member in value if isinstance(value, list) else [value]:
            if not isinstance(member, list | dict):
                yield key, member


def token(key: str, value: Scalar) -> str:
    """Hash a key and value to a short token. 2 and 2.0 are equal; 1, True and "1" all differ."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    pair = [normalise(part) if isinstance(part, str) else part for part in (key, whole)]
    return hashlib.blake2b(json.dumps(pair, allow_nan=False).encode(), digest_size=12).hexdigest()


def key_prefix(key: str) -> bytes:
    """What all of a key's entries in the ordered index begin with."""
    return hashlib.blake2b(_utf8(key), digest_size=8).digest()


def ordered_value(value: Scalar) -> bytes:
    """The value's kind, then bytes that sort as values of that kind do."""
    if isinstance(value, str):
        return TEXT + _utf8(value)[:MAX_ORDERED_TEXT]
    if isinstance(value, bool) or value is None:
        return OTHER
    nearest = float(min(max(value, -sys.float_info.max), sys.float_info.max)) + 0.0  # not -0.0
    (bits,) = struct.unpack(">Q", struct.pack(">d", nearest))
    # Whole numbers past 2**53, such as times in nanoseconds, differ by what a float drops.
    rest = value - int(nearest) if isinstance(value, int) else 0
    rest = min(max(rest + (1 << 31), 0), (1 << 32) - 1)
    return NUMBER + struct.pack(">QI", bits ^ ((1 << 64) - 1 if nearest < 0 else 1 << 63), rest)


def normalise(text: str) -> str:
    """Unify look-alike text: macOS decomposes accents, and web pages bring no-break spaces."""
    # Marks that stand in their thousands take quadratic time to put in order.
    if not text.isascii() and not _has_run_of_marks(text):
        text = unicodedata.normalize("NFC", text)
    return text.replace("\xa0", " ").replace("\u202f", " ")


def _has_run_of_marks(text: str, length: int = 1000) -> bool:
    blocks = (text[start : start + length] for start in range(0, len(text) - length, length))
    return any(all(map(unicodedata.combining, block)) for block in blocks)


def _utf8(text: str) -> bytes:
    return normalise(text).encode("utf-8", "surrogatepass")
