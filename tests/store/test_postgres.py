import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from sdk import Error, StoreError
from sdk.store import postgres_pool, waiting
from sdk.store.postgres_pool import IDLE_CONNECTIONS, MAX_CONNECTIONS
from tests.helpers import embedx
from tests.store.made_up import contents, open_store, write


def test_it_reconnects_after_a_restart_and_says_so_while_the_server_is_down(postgres):
    with open_store(postgres.new_store()) as store:
        store.write([write("before", 1)])
        postgres.control("restart")
        store.write([write("after", 2)])
        postgres.control("stop")
        try:
            with pytest.raises(StoreError, match="check the server"):
                len(store)
        finally:
            postgres.control("start")
        assert contents(store) == {"before": 1, "after": 2}


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:sesame@127.0.0.1:{port}/postgres",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=sesame",
        "postgresql://tester:open@sesame@127.0.0.1:{port}/postgres",
        "postgresql://127.0.0.1:sesame/open@127.0.0.1:{port}/postgres",
        "postgresql://tester:sesame%zz@127.0.0.1:{port}/postgres",
        "postgresql://tester:sesame@127.0.0.1:{port}/postgres?typo=1",
        "postgresql+psycopg://tester:sesame@127.0.0.1:{port}/postgres",
        "postgresql:/tester:sesame@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 port={port} password=sesame",
    ],
)
def test_no_error_shows_the_password(postgres, url):
    url = url.format(port=postgres.port)
    with pytest.raises(Error) as refusal:
        open_store(url)
    assert "sesame" not in "".join(traceback.format_exception(refusal.value))
    assert "sesame" not in embedx("search", url, "query.jpg", status=1).output


def test_no_result_shows_the_password(postgres, tiny, photos):
    url = postgres.new_store()
    outputs = [
        embedx("index", url, photos / "coffee.png", "--model", tiny).output,
        embedx("search", url, photos / "coffee.png").output,
        embedx("store", "info", url, "--json").output,
    ]
    assert "1 in postgresql://tester@127.0.0.1" in outputs[0] and "yes" in outputs[1]
    assert "sesame" not in "".join(outputs)


def test_someone_elses_tables_are_left_alone(postgres):
    postgres.execute("CREATE SCHEMA shop; CREATE TABLE shop.images (name text)")
    with pytest.raises(StoreError, match="not an embedx store"):
        open_store(f"{postgres.url()}?schema=shop")


def test_a_burst_of_threads_takes_few_connections_and_keeps_fewer(postgres):
    def connections():
        query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'burst'"
        return watcher.execute(query).fetchone()[0]

    def read(_):
        with store.database.transaction() as connection:
            connection.execute("SELECT pg_sleep(0.05)")
            return connections()

    with (
        open_store(f"{postgres.new_store()}&application_name=burst") as store,
        psycopg.connect(postgres.url(), autocommit=True) as watcher,
        ThreadPoolExecutor(60) as pool,
    ):
        assert IDLE_CONNECTIONS < max(pool.map(read, range(60))) <= MAX_CONNECTIONS
        watcher.execute("SELECT pg_sleep(0.5)")  # for the server to see the others close
        assert connections() == IDLE_CONNECTIONS


def test_a_caller_that_finds_no_free_connection_is_told_so(postgres, monkeypatch):
    monkeypatch.setattr(postgres_pool, "MAX_CONNECTIONS", 1)
    with open_store(postgres.new_store()) as store:
        monkeypatch.setattr(waiting, "WAIT_SECONDS", 0.2)
        with store.transaction(), pytest.raises(StoreError, match="no connection is free"):
            len(store)
        with pytest.raises(ZeroDivisionError), store.writing() as writer:
            writer.write(write("never", 1))
            raise ZeroDivisionError
        assert len(store) == 0
