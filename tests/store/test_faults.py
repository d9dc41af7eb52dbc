"""Kills, full disks, read-only folders and damage."""

import os
import shutil

import pytest

from sdk import StoreError
from sdk.store import ivf, memory_index
from tests.helpers import embedx, python
from tests.store.made_up import contents, features, nearest, open_store, write


def test_kills_at_random_moments_lose_nothing_that_was_confirmed(new_location, request):
    kills = request.config.getoption("kills")
    done = python("-m", "tests.store.kills", new_location(), kills)
    assert done.stdout.startswith(f"{kills} kills")


@pytest.mark.parametrize("name", ["50% off?mode=ro#1.db", "a b:c%41.db", "猫.db", "caf\udce9.db"])
def test_a_store_is_the_file_that_was_named(tmp_path, name):
    with open_store(f"/{tmp_path}/{name}") as store:
        store.write([write("a", 1)])
        assert len(store) == 1 and os.listdir(tmp_path) == [name]


def test_a_full_disk_says_so_and_keeps_what_was_stored(tmp_path):
    store = open_store(tmp_path / "s.db")
    store.write([write("kept", 1)])
    with store.database.transaction() as connection:
        connection.execute("PRAGMA max_page_count = 1")
    with pytest.raises(StoreError, match="free some disk space"):
        store.write([write(str(n), n) for n in range(500)])
    assert contents(store) == {"kept": 1}


REFUSED_WRITE = """
import os, resource, sys, tempfile
from sdk import StoreError
from sdk.store import ivf, memory_index
from tests.store.made_up import *
memory_index.EXACT_UP_TO = 5
with tempfile.TemporaryDirectory() as folder:
    with open_store(path := f"{folder}/s.db") as store:
        store.write(write(str(n), n) for n in range(20))
    before = open(path, "rb").read()
    if not os.fork():
        if sys.argv[1] == "size limit":
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(before),) * 2)
        else:
            nearest(open_store(path), features(1).vector)  # imports what nobody could not
            os.remove(f"{path}.vectors.index")
            os.chmod(folder, 0o555)
            os.geteuid() or os.seteuid(65534)
        store = open_store(path)
        try:
            store.write(write(str(n), n) for n in range(500))
        except StoreError as error:
            print(error, nearest(store, features(1).vector, 1), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0 and open(path, "rb").read() == before
"""


@pytest.mark.parametrize("fault, remedy", [("size limit", "disk space"), ("read-only", "writable")])
def test_a_refused_write_says_why_changes_nothing_and_searches_go_on(fault, remedy):
    said = python("-c", REFUSED_WRITE, fault).stdout
    assert remedy in said and said.endswith("['1']\n")


@pytest.mark.parametrize("damage", ["cut", "page", "features", "origin", "thumbnail"])
def test_damage_is_found_and_the_file_left_as_it_is(tmp_path, damage):
    with open_store(path := tmp_path / "s.db") as store:
        store.write(write(str(n), n) for n in range(200))
    assert embedx("store", "check", path).stdout == "no faults\n"
    data, local = path.read_bytes(), features(7).local
    damaged = {
        "cut": data[: len(data) // 2],
        "page": data[:-8192] + b"\xff" * 8192,
        "features": data.replace(local, local[::-1]),
        "thumbnail": data.replace(b"thumbnail of 7>", b"thumbnail of 8>"),
        "origin": data.replace(b'"digest": "7"', b'"digest"! "7"'),
    }[damage]
    path.write_bytes(damaged)
    assert "damaged" in embedx("store", "check", path, status=1).stderr
    assert path.read_bytes() == damaged


@pytest.fixture
def builds(monkeypatch):
    """The size of the store at each training of its index."""
    sizes, build = [], ivf.Ivf.build
    monkeypatch.setattr(memory_index, "EXACT_UP_TO", 50)
    monkeypatch.setattr(memory_index, "_PAGE", 32)
    monkeypatch.setattr(ivf.Ivf, "build", lambda pages, n: sizes.append(n) or build(pages, n))
    return sizes


def finds(path, seed):
    with open_store(path) as store:
        return nearest(store, features(seed).vector, 1) == [str(seed)]


def test_the_index_is_saved_caught_up_and_retrained_by_itself(tmp_path, builds):
    store = open_store(path := tmp_path / "s.db")
    for start, end, expected in [
        (0, 50, []),
        (50, 100, [100]),
        (100, 170, [100]),
        (170, 220, [100, 220]),
    ]:
        store.write(write(str(n), n) for n in range(start, end))
        store.remove([str(start + 1)]), store.write([write(f"was {start}", 1000 + start)])
        assert finds(path, end - 1) and not finds(path, start + 1) and builds == expected


def test_an_index_that_is_damaged_or_ahead_of_a_restored_store_is_rebuilt(tmp_path, builds):
    path, index = tmp_path / "s.db", tmp_path / "s.db.vectors.index"
    with open_store(path) as store:
        store.write(write(str(n), n) for n in range(100))
        shutil.copy(path, tmp_path / "backup")
        store.write([write("100", 100)])
    assert finds(path, 100)
    shutil.copy(tmp_path / "backup", path)
    with open_store(path) as store:
        store.write([write("500", 500)])  # under the very numbers that "100" had
    assert finds(path, 500) and len(builds) == 2
    data = index.read_bytes()
    for damaged in (data[:-99], data[:400] + bytes(8) + data[408:], b""):
        index.write_bytes(damaged)
        assert finds(path, 500)
    assert len(builds) == 5
