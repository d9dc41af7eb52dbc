"""Posting lists that are read on spare threads."""

import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdk import StoreError
from sdk.store import compaction, words
from tests.helpers import python
from tests.store.made_up import by_words, features, open_store, write

pytestmark = pytest.mark.contract

QUERY = features(0).bag


@pytest.fixture
def store(new_location, monkeypatch):
    """Six segments, none cached, and each read in parts."""
    monkeypatch.setattr(compaction, "SEALED_IMAGES", 2)
    monkeypatch.setattr(words, "MAX_CACHED_POSTINGS", 0)
    monkeypatch.setattr(words, "_POSTINGS_PER_READ", 4)
    with open_store(location := new_location()) as opened:
        opened.write(write(str(n), n) for n in range(12))
        opened.location = location
        yield opened


@pytest.fixture
def tried_by_spares(monkeypatch):
    """The caller reads only once a spare has tried, so that the test cannot pass without them."""
    tried, read = threading.Event(), words._Segment.read

    def after_a_spare(*arguments):
        if not threading.current_thread().name.startswith("embedx read"):
            assert tried.wait(30)
        try:
            return read(*arguments)
        finally:
            tried.set()

    monkeypatch.setattr(words._Segment, "read", after_a_spare)
    return tried


@pytest.mark.parametrize("version", [(3, 31, 0), sqlite3.sqlite_version_info])
def test_spares_read_what_the_cache_holds(store, tried_by_spares, monkeypatch, version):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    from_disk = by_words(store, QUERY)
    monkeypatch.setattr(words, "MAX_CACHED_POSTINGS", 10_000)
    assert len(from_disk) == 12 and list(by_words(store, QUERY).items()) == [*from_disk.items()]


def test_segments_that_go_during_a_search_are_read_from_its_snapshot(store, tried_by_spares):
    if store.location.endswith(".db"):
        pytest.skip("nothing commits to a file while it is read")
    with open_store(store.location) as other, store.reading([]) as reader:
        before = reader.by_words(QUERY, 99)
        assert other.remove(map(str, range(12))) == 12
        tried_by_spares.clear()
        assert len(before) == 12 and reader.by_words(QUERY, 99) == before


def test_a_search_never_waits_for_a_spare(store):
    """A file's writer keeps spares out, and waits for this search. A pooler has none to give."""
    expected, is_file = by_words(store, QUERY), store.location.endswith(".db")
    with (
        open_store(store.location) as other,
        ThreadPoolExecutor(1) as pool,
        store.reading([]) as reader,
        contextlib.ExitStack() as rival,
    ):
        if is_file:
            writer = sqlite3.connect(store.location, timeout=30, check_same_thread=False)
            locked = pool.submit(lambda: writer.executescript("BEGIN EXCLUSIVE; END").fetchall())
            threading.Event().wait(0.1)
        else:
            rival.enter_context(other.transaction())
        assert list(reader.by_words(QUERY, 99).values()) == list(expected.values())
    if is_file:
        assert locked.result() == []
        writer.close()


def test_a_damaged_list_is_reported_whoever_reads_it(store, tried_by_spares):
    with store.transaction(write=True) as connection:
        connection.execute("UPDATE postings SET data = ?", b"short")
    with pytest.raises(StoreError, match=r"damaged .a posting list"):
        by_words(store, QUERY)


FORKING = """
import os, sys, threading
from sdk.store import words
from tests.store.made_up import *
words.MAX_CACHED_POSTINGS = 0
store, stop = open_store(sys.argv[1]), threading.Event()
search = lambda: by_words(store, features(0).bag)
def churn():
    while not stop.wait(0.001):
        assert search() == expected
expected = search()
threading.Thread(target=churn).start()
try:
    for _ in range(20):
        if not os.fork():
            os._exit(search() != expected)
        assert os.wait()[1] == 0 and search() == expected
finally:
    stop.set()
"""


def test_a_process_forks_while_spares_read(store):
    assert "Traceback" not in python("-c", FORKING, store.location).stderr


def test_a_search_takes_one_of_a_servers_connections(postgres, monkeypatch, tried_by_spares):
    monkeypatch.setattr(compaction, "SEALED_IMAGES", 2)
    with open_store(f"{postgres.new_store()}&application_name=counted") as store:
        store.write(write(str(n), n) for n in range(12))
        assert len(by_words(store, QUERY)) == 12
        with store.transaction() as connection:
            query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'counted'"
            assert connection.execute(query) == [(1,)]
