"""What holds on both databases, against brute force."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from sdk import Retriever, StoreError
from sdk.store import compaction, inverted, memory_index, postgres, reader, words
from sdk.store.asmk import selectivity
from sdk.store.checking import faults
from sdk.store.schema import TEXT_VECTORS
from tests.helpers import python, sample
from tests.store.made_up import (
    KIND,
    by_words,
    contents,
    features,
    nearest,
    open_store,
    shortlist,
    write,
)

pytestmark = pytest.mark.contract

IDS = st.sampled_from([*"abcdefghijkl", "'); DROP TABLE images; --", "caf\udce9", "猫 ?%s\0"])
SHOPS = st.sampled_from(["north", "south", 1, True, None, "\0" + "long " * 2000])


def shared_words(first, second):
    _, i, j = np.intersect1d(first.words, second.words, return_indices=True)
    return selectivity(first.signatures[i], second.signatures[j])[1].sum()


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, location):
        super().__init__()
        self.location, self.expected, self.seed = location, {}, 0
        self.writer, self.reader = open_store(location), open_store(location)

    @rule(ids=st.lists(IDS, min_size=1, max_size=6), shop=SHOPS, keep_metadata=st.booleans())
    def add_or_replace(self, ids, shop, keep_metadata):
        writes = []
        for image_id in ids:
            self.seed += 1
            metadata = None if keep_metadata else {"shop": shop}
            writes.append(write(image_id, self.seed, metadata, text=True))
            self.expected[image_id] = self.seed, metadata or self.expected.get(image_id, (0, {}))[1]
        self.writer.write(writes)

    @rule(image_id=IDS, shop=SHOPS)
    def change_metadata(self, image_id, shop):
        seed, _ = self.expected.get(image_id, (0, None))
        self.writer.write(
            [dataclasses.replace(write(image_id, seed, {"shop": shop}), features=None)]
        )
        if seed:
            self.expected[image_id] = seed, {"shop": shop}

    @rule(ids=st.sets(IDS, max_size=5))
    def remove(self, ids):
        assert self.writer.remove(ids) == sum(bool(self.expected.pop(i, None)) for i in ids)

    @rule()
    def reopen(self):
        self.reader.close()
        self.reader = open_store(self.location)

    @rule(
        where=st.none() | st.fixed_dictionaries({"shop": SHOPS}), count=st.sampled_from([1, 7, 99])
    )
    def search(self, where, count):
        query = features(0)
        allowed = {
            image_id: features(seed)
            for image_id, (seed, metadata) in self.expected.items()
            if where is None or json.dumps(metadata) == json.dumps(where)
        }
        cosines = sorted((f.vector @ query.vector for f in allowed.values()), reverse=True)
        for ids in (
            nearest(self.reader, query.vector, count, where),
            nearest(self.reader, -query.vector, count, where, TEXT_VECTORS),
        ):
            found = [allowed[image_id].vector @ query.vector for image_id in ids]
            assert found == pytest.approx(cosines[:count], abs=2e-3)
        listed = sorted(shortlist(self.reader, query.vector, count, where))
        assert listed == sorted(nearest(self.reader, query.vector, count, where))
        sums = {i: shared_words(f.bag, query.bag) / (200 * 1000) ** 0.5 for i, f in allowed.items()}
        scores = by_words(self.reader, query.bag, count, where)
        assert scores == pytest.approx({image_id: sums[image_id] for image_id in scores})
        best = sorted(filter(None, sums.values()), reverse=True)[:count]
        assert list(scores.values()) == pytest.approx(best)
        assert len(self.reader) == len(self.expected)

    def teardown(self):
        assert contents(self.reader) == {i: seed for i, (seed, _) in self.expected.items()}
        assert not faults(self.reader, KIND.bag, lambda _: None)
        self.writer.close()
        self.reader.close()


@pytest.fixture
def small_segments(monkeypatch):
    """So that segments are sealed, merged and thinned, and filters are narrow or broad."""
    monkeypatch.setattr(compaction, "SEALED_IMAGES", 2)
    monkeypatch.setattr(compaction, "MERGED_IMAGES", 4)
    monkeypatch.setattr(compaction, "LARGEST_IMAGES", 11)
    monkeypatch.setattr(inverted, "_CHUNK_WORDS", 1 << 15)
    monkeypatch.setattr(reader, "MAX_EXACT_ROWS", 2)


def test_any_sequence_of_changes_gives_what_brute_force_does(new_location, small_segments):
    limits = settings(max_examples=15, stateful_step_count=30)
    run_state_machine_as_test(lambda: StoreMachine(new_location()), settings=limits)


def test_a_large_merge_is_spread_over_writes_and_changes_no_score(new_location, small_segments):
    location, alive, query, sizes = new_location(), set(), features(0).bag, set()
    unfinished = 0
    with open_store(location) as store, open_store(location) as other:
        for n in [*range(1, 50), *range(1, 50, 2), *range(2, 50, 2)]:
            if n in alive:
                store.remove([str(n)])
            else:
                store.write([write(str(n), n)])
            alive ^= {n}
            sums = {str(n): shared_words(features(n).bag, query) / 200_000**0.5 for n in alive}
            assert by_words(other, query, 99) == pytest.approx({k: s for k, s in sums.items() if s})
            if store.setting(compaction.MERGE):
                unfinished += 1
                assert not faults(other, KIND.bag, lambda _: None)
            with store.transaction() as connection:
                sizes |= set(connection.rows("SELECT size FROM segments").tolist())
        assert unfinished > 10 and {0, 2, 4, 8} <= sizes and max(sizes) <= 11
        with store.transaction() as connection:
            used = set(connection.rows("SELECT key FROM postings") // inverted.WORDS)
        merge = store.setting(compaction.MERGE)
        assert used <= ({*merge["old"], merge["new"]} if merge else set())


@given(st.lists(st.integers(1, 65_535) | st.sampled_from([1024, 8192, 32_768]), max_size=12))
def test_merges_fit_a_posting_and_come_to_an_end(listed):
    sizes = dict(enumerate(listed))
    while old := compaction._ripe(sizes):
        assert len(old) > 1
        sizes[old[0]] = sum([sizes.pop(segment) for segment in old])
        assert sizes[old[0]] <= 65_535
    assert list(sizes.values()).count(8192) < 4


def test_a_growing_store_keeps_few_segments_and_every_score(tmp_path, small_segments, monkeypatch):
    monkeypatch.setattr(compaction, "LARGEST_IMAGES", 31)
    query, seen = features(0).bag, set()
    with open_store(tmp_path / "s.db") as store:
        for n in range(1, 97):
            store.write([write(str(n), n)])
            with store.transaction() as connection:
                sizes = connection.rows("SELECT size FROM segments WHERE size > 0").tolist()
            assert sizes.count(4) <= 4
            seen |= set(sizes)
        sums = {str(n): shared_words(features(n).bag, query) / 200_000**0.5 for n in range(1, 97)}
        assert by_words(store, query) == pytest.approx({k: s for k, s in sums.items() if s})
        assert seen == {2, 4, 16, 28} and not faults(store, KIND.bag, lambda _: None)


def test_an_approximate_index_finds_the_neighbours_and_k_hits_under_any_filter(
    new_location, monkeypatch
):
    for module, name in (
        (memory_index, "EXACT_UP_TO"),
        (postgres, "EXACT_UP_TO"),
        (reader, "MAX_EXACT_ROWS"),
    ):
        monkeypatch.setattr(module, name, 5)
    with open_store(new_location()) as store:
        store.write(write(str(n), n, {"rare": n % 50 == 0, "odd": n % 2}) for n in range(600))
        vectors, recalls = np.stack([features(n).vector for n in range(600)]), []
        for query in (features(seed).vector for seed in range(1000, 1020)):
            ranked = np.argsort(-vectors @ query)
            recalls.append(len(set(map(int, nearest(store, query))) & set(ranked[:10])) / 10)
            assert len(set(map(int, shortlist(store, query, 50))) & set(ranked[:50])) >= 40
            found = nearest(store, query, where={"rare": True, "odd": 0})
            assert len(found) == 10 and all(int(n) % 50 == 0 for n in found)
        assert np.mean(recalls) >= 0.95 and len(nearest(store, query, 10_000)) == 600


def test_a_large_inverted_file_is_read_by_its_rarest_words(
    new_location, small_segments, monkeypatch
):
    with open_store(new_location()) as store:
        store.write(write(str(n), n) for n in range(40))
        everything = by_words(store, features(7).bag)
        monkeypatch.setattr(words, "MAX_POSTINGS", 60)
        monkeypatch.setattr(words, "MIN_WORDS_READ", 5)
        within_budget = by_words(store, features(7).bag)
    assert len(within_budget) < len(everything)
    assert within_budget["7"] == pytest.approx(everything["7"])


def test_a_write_that_fails_part_way_leaves_nothing(new_location):
    def failing():
        yield write("a", 1)
        raise KeyboardInterrupt

    with open_store(new_location()) as store:
        with pytest.raises(KeyboardInterrupt):
            store.write(failing())
        assert len(store) == 0 and not contents(store)


def test_threads_search_while_others_write(new_location, small_segments):
    location = new_location()

    def fill(first):
        with open_store(location) as own:
            for n in range(first, 60, 2):
                own.write([write(str(n), n), write("replaced", 0)])

    def search(_):
        return [nearest(store, features(0).vector, 1) for _ in range(30)]

    with open_store(location) as store, ThreadPoolExecutor(4) as pool:
        store.write([write("replaced", 0)])
        filling, found = pool.map(fill, (1, 2)), pool.map(search, range(2))
        assert list(found) == [[["replaced"]] * 30] * 2 and len(list(filling)) == 2
        assert contents(store) == {"replaced": 0} | {str(n): n for n in range(1, 60)}


FORKING = """
import os, sys, threading
from sdk.store import memory_index
from tests.store.made_up import KIND
from tests.store.made_up import *
memory_index.EXACT_UP_TO = 5
store, stop = open_store(sys.argv[1]), threading.Event()
store.write(write(str(n), n) for n in range(50))
def churn():
    while not stop.wait(0.02):
        store.write([write("busy", 99)]), nearest(store, features(1).vector)
(thread := threading.Thread(target=churn)).start()
for n in range(100, 105):
    nearest(store, features(1).vector)
    if not os.fork():
        store.write([write("child", n)])
        os._exit(nearest(store, features(n).vector, 1) != ["child"])
    assert os.wait()[1] == 0 and nearest(store, features(n).vector, 1) == ["child"]
stop.set()
"""


def test_a_worker_forked_from_a_busy_process_reads_and_writes(new_location):
    assert "Traceback" not in python("-c", FORKING, new_location()).stderr


def test_a_retriever_gives_the_same_hits_on_either(tiny, catalogue, photos, new_location):
    query = sample("motorcycle_right.png", 400)
    with Retriever(catalogue) as reference, Retriever(new_location(), tiny) as other:
        metadata = {hit.id: hit.metadata for hit in reference.search(query)}
        assert other.add(photos, metadata).added == other.add(photos).skipped == len(other) == 5
        assert other.search(query) == reference.search(query)
        assert other.search(query, where={"shelf": 0}) == reference.search(
            query, where={"shelf": 0}
        )
        assert other.remove(os.path.relpath(photos / "coffee.png")) == 1


def test_a_newer_format_is_refused(new_location):
    with (
        open_store(location := new_location()) as store,
        store.database.transaction(write=True) as sql,
    ):
        is_file = location.endswith(".db")
        sql.execute("PRAGMA user_version = 99" if is_file else "UPDATE settings SET value = '99'")
    with pytest.raises(StoreError, match=r"format 99.*upgrade embedx"):
        open_store(location)
