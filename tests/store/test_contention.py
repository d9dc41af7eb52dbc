"""Others who hold the store, write to it, or replace it."""

import os
import shutil
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from subprocess import PIPE, Popen

import pytest

from sdk import Retriever, StoreError
from sdk.store import postgres as postgres_store
from sdk.store import schema, waiting
from sdk.store.store import Store
from tests.helpers import python, sample
from tests.store.made_up import MODEL, contents, features, nearest, open_store, write


@pytest.mark.contract
def test_threads_processes_forks_and_failing_streams_lose_nothing(new_location, tiny):
    done = python("-m", "tests.store.chaos", new_location(), tiny, 2)
    assert done.stdout.count("with nothing lost") == 2


@pytest.mark.parametrize("rival", ["add", "remove"])
def test_the_later_of_two_writers_on_one_id_is_stored_whole(new_location, tiny, rival):
    cup, cat = sample("coffee.png"), sample("chelsea.png")
    with Retriever(location := new_location(), tiny) as one, Retriever(location) as other:
        one.add({"x": cup})
        between = (
            (lambda _: other.add({"x": cat})) if rival == "add" else lambda _: other.remove("x")
        )
        report = one.add({"x": cup}, progress=between)
        assert (report.added, report.skipped) == (1, 0) and one.search(cup)[0].verified


HOLD = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.execute(sys.argv[2]), connection.execute("SELECT count(*) FROM images").fetchall()
print(flush=True), sys.stdin.read()
"""


@pytest.mark.parametrize("begin", ["BEGIN", "BEGIN IMMEDIATE"], ids=["a reader", "a writer"])
def test_searches_pass_writers_that_wait_for_another_process(tmp_path, begin):
    with open_store(path := tmp_path / "s.db") as store, open_store(path) as other:
        store.write([write("a", 1)])
        with (
            ThreadPoolExecutor(3) as pool,
            Popen([sys.executable, "-c", HOLD, path, begin], stdin=PIPE, stdout=PIPE) as holder,
        ):
            holder.stdout.readline()
            writers = [pool.submit(store.write, [write(str(n), n)]) for n in range(3)]
            for each in (store, other) * 3:
                threading.Event().wait(0.05)
                assert nearest(each, features(1).vector) == ["a"]
            assert not any(writer.done() for writer in writers)
        assert len(store) == 4


def test_the_time_limit_is_for_the_call_however_many_wait(new_location, monkeypatch):
    with open_store(location := new_location()) as store, open_store(location) as holder:
        monkeypatch.setattr(waiting, "WAIT_SECONDS", 1)
        with holder.writing(), ThreadPoolExecutor(24) as pool:
            writers = [pool.submit(store.remove, ["a"]) for _ in range(24)]
            assert not wait(writers, timeout=15).not_done  # in turn, they would need 24 s
        assert all("try again" in str(writer.exception()) for writer in writers)


def test_the_server_ends_a_writer_that_has_gone_silent(postgres, monkeypatch):
    setting = "idle_in_transaction_session_timeout"
    assert int(postgres_store.WRITER_SETTINGS[setting][:-1]) < waiting.WAIT_SECONDS
    monkeypatch.setitem(postgres_store.WRITER_SETTINGS, setting, "500ms")
    with open_store(url := postgres.new_store()) as silent, open_store(url) as other:
        with pytest.raises(StoreError), silent.writing() as writer:
            writer.write(write("never", 1))
            other.write([write("after", 2)])
        assert contents(silent) == {"after": 2}


def test_an_at_sign_may_stand_in_a_urls_parameters(postgres):
    url = f"postgresql://127.0.0.1:{postgres.port}/postgres?user=me@corp&password=x"
    with pytest.raises(StoreError, match='user "me@corp"'):
        open_store(url)


@pytest.mark.parametrize("how", ["renamed over", "deleted", "emptied", "another model's"])
def test_a_store_that_changes_on_disk_is_noticed(tmp_path, how):
    with Store(other := tmp_path / "other.db") as made:
        made.create(type(MODEL)("other", 1, "0" * 64, "", "rootsift"))
    with open_store(path := tmp_path / "s.db") as store:
        store.write([write("a", 1)])
        {
            "renamed over": lambda: os.replace(other, path),
            "deleted": path.unlink,
            "emptied": lambda: path.write_bytes(b""),
            "another model's": lambda: shutil.copyfile(other, path),
        }[how]()
        for call in (lambda: nearest(store, features(1).vector), lambda: store.remove(["a"])):
            with pytest.raises(StoreError, match=r"replaced|damaged"):
                call()


def test_an_empty_file_is_not_taken_for_a_new_store(tiny, tmp_path):
    (tmp_path / "s.db").touch()
    with pytest.raises(StoreError, match="is empty"):
        Retriever(tmp_path / "s.db", tiny)


def test_the_commit_log_stays_short_and_a_stale_reader_catches_up(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "_KEPT_COMMITS", 10)
    monkeypatch.setattr(schema, "_PRUNED_AT_ONCE", 5)
    with open_store(path := tmp_path / "s.db") as store, open_store(path) as stale:
        store.write([write("old", 1)])
        assert nearest(stale, features(1).vector) == ["old"]
        store.remove(["old"])
        for _ in range(30):
            store.write([write("new", 2)])
        assert nearest(stale, features(1).vector, 1) == ["new"]
    assert sqlite3.connect(path).execute("SELECT count(*) FROM commits").fetchone()[0] < 10
