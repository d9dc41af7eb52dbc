"""The store's contract, against brute force."""

import contextlib
import json
import sqlite3
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from sdk import StoreError
from sdk.codebook import aggregate, word_similarity
from sdk.extractor import StoredFeatures
from sdk.local import unit_rows
from sdk.metadata import to_filter
from sdk.store import inverted
from sdk.store.base import ModelRecord, Origin, Write
from sdk.store.database import Database
from sdk.store.sqlite import SqliteStore

MODEL = ModelRecord("test", 1, "f" * 64, "nowhere", "rootsift")
IDS = st.sampled_from([*"abcdefgh", "'); DROP TABLE images; --", "caf\udce9", "猫"])
SHOPS = st.sampled_from(["north", "south", 1, True, None])


def open_store(path):
    database = Database(path)
    database.create(MODEL)
    return SqliteStore(database)


def features(seed):
    rng = np.random.default_rng(seed)
    bag = aggregate(rng.integers(0, 30, 12, np.uint16), rng.integers(0, 1 << 20, 12, np.uint64))
    return StoredFeatures(unit_rows(rng.normal(size=8)), (64, 48), f"local {seed}".encode(), bag)


def write(image_id, seed, metadata=None):
    origin = Origin(None, None, str(seed), (640, 480))
    return Write(image_id, origin, features(seed), metadata and json.dumps(metadata), None)


def shared_words(first, second):
    _, i, j = np.intersect1d(first.words, second.words, return_indices=True)
    return word_similarity(first.signatures[i], second.signatures[j]).sum()


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        patch = self.cleanup.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(inverted, "SEGMENT_IMAGES", 3)  # so that segments are sealed and dissolved
        self.path = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()), "s.db")
        self.writer, self.reader = open_store(self.path), open_store(self.path)
        self.expected = {}
        self.seed = 0

    @rule(ids=st.lists(IDS, min_size=1, max_size=5), shop=SHOPS, keep_metadata=st.booleans())
    def add(self, ids, shop, keep_metadata):
        writes = []
        for image_id in ids:
            self.seed += 1
            metadata = None if keep_metadata else {"shop": shop}
            writes.append(write(image_id, self.seed, metadata))
            self.expected[image_id] = self.seed, metadata or self.expected.get(image_id, (0, {}))[1]
        self.writer.write(writes)

    @rule(ids=st.sets(IDS, max_size=4))
    def remove(self, ids):
        assert self.writer.remove(ids) == sum(bool(self.expected.pop(i, None)) for i in ids)

    @rule()
    def reopen(self):
        self.reader.close()
        self.reader = open_store(self.path)

    @rule(where=st.none() | st.fixed_dictionaries({"shop": SHOPS}))
    def search(self, where):
        query = features(0)
        allowed = {
            image_id: features(seed)
            for image_id, (seed, metadata) in self.expected.items()
            if where is None or json.dumps(metadata) == json.dumps(where)
        }
        with self.reader.reading(to_filter(where)) as reader:
            rows = reader.nearest(query.vector, 99).tolist()
            found = [allowed[reader.record(row).id] for row in rows]
            assert [reader.local(row)[0] for row in rows] == [f.local for f in found]
            words = {reader.record(r).id: s for r, s in reader.by_words(query.bag, 99).items()}
        cosines = sorted((f.vector @ query.vector for f in allowed.values()), reverse=True)
        assert [f.vector @ query.vector for f in found] == pytest.approx(cosines, abs=2e-3)
        sums = {name: shared_words(f.bag, query.bag) for name, f in allowed.items()}
        assert words == pytest.approx({n: s / (200 * 1000) ** 0.5 for n, s in sums.items() if s})
        assert len(self.reader) == len(self.expected)

    def teardown(self):
        self.writer.close()
        self.reader.close()
        self.cleanup.close()


TestStore = StoreMachine.TestCase
TestStore.settings = settings(max_examples=25, stateful_step_count=25)


def test_a_write_that_fails_part_way_leaves_nothing(tmp_path):
    def failing():
        yield write("a", 1)
        raise KeyboardInterrupt

    store = open_store(tmp_path / "s.db")
    with pytest.raises(KeyboardInterrupt):
        store.write(failing())
    assert len(store) == 0


def test_a_full_disk_says_so_and_keeps_what_was_stored(tmp_path):
    store = open_store(tmp_path / "s.db")
    store.write([write("kept", 1)])
    with store._database.transaction() as connection:
        connection.execute("PRAGMA max_page_count = 1")
    with pytest.raises(StoreError, match="free some disk space"):
        store.write([write(str(n), n) for n in range(500)])
    assert len(store) == 1 and store.find("kept")


def test_a_newer_format_is_refused(tmp_path):
    open_store(tmp_path / "s.db").close()
    with contextlib.closing(sqlite3.connect(tmp_path / "s.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match=r"format 99.*upgrade embedx"):
        open_store(tmp_path / "s.db")
