"""Damage in any stored part is found, and a search meets it only as a StoreError."""

import contextlib
import math
import shutil
import sqlite3

import numpy as np
import pytest

from sdk import Retriever, StoreError
from sdk.store import compaction
from sdk.store.store import Store
from tests.helpers import sample

PARTS = """images.id images.origin images.metadata attributes.token ordered.entry vectors.vector
text_vectors.vector locals.data copies.jpeg thumbnails.jpeg bags.data segments.images
segments.counts postings.data""".split()
QUERY = sample("coffee.png", 128)


@pytest.fixture(scope="module")
def sound(tiny, tmp_path_factory):
    path, names = tmp_path_factory.mktemp("sound") / "s.db", ["coffee", "chelsea", "camera"]
    with pytest.MonkeyPatch.context() as patch, Retriever(path, tiny) as retriever:
        patch.setattr(compaction, "SEALED_IMAGES", 2)
        images = {name: sample(f"{name}.png", 128) for name in names}
        retriever.add(images, {name: {"name": name, "more": {"nested": 1}} for name in names})
        with Store(path) as store:
            store.write_text({1: np.eye(8)[0]})
        assert retriever.check() == []
    return path


def use(path):
    """Returns the faults that the check finds."""
    with Retriever(path) as retriever:
        for call in (
            lambda: retriever.search(QUERY, where={"name": {"ne": "x"}}),
            lambda: retriever.search(QUERY),
            lambda: retriever.find_all(QUERY),
        ):
            with contextlib.suppress(StoreError):
                assert all(math.isfinite(hit.score + hit.probability) for hit in call())
        with contextlib.suppress(StoreError):
            list(retriever.items())
        return retriever.check()


@pytest.mark.parametrize("damage", ["a bit", "ones", "cut"])
@pytest.mark.parametrize("part", PARTS)
def test_damage_to_a_part_is_found(sound, tmp_path, part, damage):
    (table, column), path = part.split("."), shutil.copy(sound, tmp_path)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        (value,) = connection.execute(f"SELECT {column} FROM {table} LIMIT 1").fetchone()
        data = value.encode() if isinstance(value, str) else value
        data = {
            "a bit": data[:-3] + bytes([data[-3] ^ 1]) + data[-2:],
            "ones": data[:1] + b"\xff" * (len(data) - 1),
            "cut": data[:-1],
        }[damage]
        new = "CAST(? AS TEXT)" if isinstance(value, str) else "?"
        connection.execute(f"UPDATE {table} SET {column} = {new} WHERE {column} = ?", (data, value))
    assert use(path)


def test_no_flipped_bit_in_a_page_gives_a_raw_exception(sound, tmp_path):
    data, rng = sound.read_bytes(), np.random.default_rng(0)
    # Where SQLite keeps its structure: the start of each page, and the cells at its end.
    places = rng.integers(1, len(data) // 4096, 40) * 4096 + rng.integers(-12, 12, 40)
    for number, place in enumerate(places):
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.integers(8)
        (path := tmp_path / f"{number}.db").write_bytes(damaged)
        with contextlib.suppress(StoreError):
            use(path)
