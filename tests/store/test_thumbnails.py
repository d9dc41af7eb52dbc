"""Thumbnails, and the upgrade of a store that has none."""

import logging
import signal
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from sdk import Retriever
from sdk.preprocess.images import load_photo
from sdk.preprocess.thumbnails import MAX_THUMBNAIL_BYTES, encode_thumbnail
from sdk.retrieval import upgrading
from sdk.store.store import Store
from tests.helpers import embedx, python, sample
from tests.store.made_up import open_store, thumbnail, thumbnails, to_format_1, write

NAMES = ["astronaut.png", "camera.png", "chelsea.png", "coffee.png"]
QUALITIES = (85, 70, 50, 30, 10)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in NAMES:
        sample(name, 160).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


@pytest.mark.parametrize("name", [*NAMES, "moon.png", "rocket.jpg", "gravel.png"])
def test_a_thumbnail_has_the_best_quality_that_fits(name):
    photo = load_photo(sample(name, 224))
    options = ([cv2.IMWRITE_JPEG_QUALITY, q, cv2.IMWRITE_JPEG_OPTIMIZE, 1] for q in QUALITIES)
    jpegs = (cv2.imencode(".jpg", np.asarray(photo.pixels)[..., ::-1], x)[1] for x in options)
    best = next(jpeg for jpeg in jpegs if len(jpeg) <= MAX_THUMBNAIL_BYTES)
    assert encode_thumbnail(photo) == best.tobytes()


def fill_format_1(location, tiny, folder):
    with Retriever(location, tiny) as retriever:
        retriever.add([folder, ("sku", sample("rocket.jpg", 160))])
    return to_format_1(location)


@pytest.fixture
def old(new_location, tiny, folder):
    return fill_format_1(new_location(), tiny, folder)


@pytest.fixture
def loads(monkeypatch):
    """The ids that an upgrade tries to load."""
    ids, load = [], upgrading.load_if_unchanged
    monkeypatch.setattr(upgrading, "load_if_unchanged", lambda *a: ids.append(a[2].id) or load(*a))
    return ids


def version(location):
    with Store(location) as store:
        return store.database.format_version()


def test_a_thumbnail_follows_its_image(new_location):
    with open_store(location := new_location()) as store:
        store.write([write("a", 1), write("b", 2), write("c", 3), write("c", 4)])
        store.write([write("a", 5)])
        store.remove(["b"])
    assert thumbnails(location) == {"a": thumbnail(5), "c": thumbnail(4)}


def test_a_removed_images_thumbnail_leaves_the_file(tmp_path):
    with open_store(path := tmp_path / "s.db") as store:
        store.write([write("a", 1), write("b", 2)])
        store.remove(["a"])
    assert thumbnail(1) not in path.read_bytes() and thumbnail(2) in path.read_bytes()


def test_a_damaged_thumbnail_is_reported_never_served_and_remade_in_a_copy(
    new_location, tiny, folder
):
    with Retriever(location := new_location(), tiny) as retriever:
        retriever.add(folder)
    whole = thumbnails(location)
    with Store(location) as store, store.database.transaction(write=True) as connection:
        connection.execute("UPDATE thumbnails SET jpeg = ? WHERE row = 1", b"noise")
    said = embedx("store", "check", location, status=1).stdout
    assert said == f"{folder / NAMES[0]}: its thumbnail is damaged\n"
    embedx("store", "copy", location, copy := new_location())
    assert len(thumbnails(location)) == len(thumbnails(copy)) == 3
    Retriever(copy).close()
    assert thumbnails(copy) == whole


def test_old_images_are_tried_once_and_a_later_add_fills_the_gaps(old, folder, loads, caplog):
    caplog.set_level(logging.INFO, "embedx")
    sample("coins.png", 160).save(folder / "camera.png")
    Retriever(old).close()
    assert "5 of 5 images" in caplog.text and version(old) == 2
    made = thumbnails(old)
    assert len(made) == 4 and "sku" in made and str(folder / "camera.png") not in made
    assert made[str(folder / "coffee.png")] == encode_thumbnail(load_photo(folder / "coffee.png"))
    sample("camera.png", 160).save(folder / "camera.png")
    with Retriever(old) as retriever:
        assert len(loads) == 5 and len(thumbnails(old)) == 4
        report = retriever.add(folder)
    assert (report.added, report.skipped, len(thumbnails(old))) == (0, 4, 5)


def test_files_that_come_back_untouched_get_thumbnails_from_add(old, folder):
    away = folder.rename(folder.with_name("unmounted"))
    with Retriever(old) as retriever:
        assert retriever.search(away / "coffee.png")[0].verified
        assert "without thumbnail 4" in embedx("store", "info", old).stdout
        away.rename(folder)
        report = retriever.add(folder)
    assert (report.added, report.skipped, len(thumbnails(old))) == (0, 4, 5)


KILLED = """
import os, signal, sys, sdk
from sdk.retrieval import upgrading
from sdk.store import thumbnails
upgrading._COMMIT_IMAGES = 2
def advance(connection, row, real=thumbnails.advance_backfill):
    return os.kill(os.getpid(), signal.SIGKILL) if row > 2 else real(connection, row)
thumbnails.advance_backfill = advance
sdk.Retriever(sys.argv[1])
"""


def test_a_killed_upgrade_resumes_where_it_stopped(old, folder, loads):
    (folder / NAMES[0]).unlink()
    python("-c", KILLED, old, status=-signal.SIGKILL)
    assert len(thumbnails(old)) == 1
    Retriever(old).close()
    assert len(loads) == 3 and len(thumbnails(old)) == 4


OPENING = """
import logging, sys, sdk
from sdk.retrieval import upgrading
logging.basicConfig()
upgrading._COMMIT_IMAGES = 1
sdk.Retriever(sys.argv[1])
"""


def test_several_processes_upgrade_at_once(old):
    with ThreadPoolExecutor(3) as pool:
        said = "".join(pool.map(lambda _: python("-c", OPENING, old).stderr, range(3)))
    assert "WARNING" not in said and len(thumbnails(old)) == 5


def test_upkeep_leaves_an_old_store_alone_and_its_copies_get_thumbnails(old, new_location, tiny):
    embedx("store", "check", old), embedx("store", "info", old)
    embedx("store", "backup", old, copy := new_location())
    embedx("store", "reembed", old, reembedded := new_location(), "--model", tiny)
    Retriever(copy).close()
    assert version(old) == 1 and len(thumbnails(copy)) == 5
    assert thumbnails(copy) == thumbnails(reembedded)


READ_ONLY = """
import os, shutil, sys, tempfile, sdk
from tests.store.made_up import thumbnails
old, tiny, query, locked = sys.argv[1:]
picture = open(query, "rb").read()
with tempfile.TemporaryDirectory() as folder:
    path, model = shutil.copy(old, f"{folder}/s.db"), shutil.copytree(tiny, f"{folder}/model")
    with sdk.Retriever(old, model) as retriever:  # imports what nobody could not
        retriever.search(picture)
    before = open(path, "rb").read()
    os.chmod(path, 0o444 if locked == "file" else 0o666)
    os.chmod(folder, 0o777 if locked == "file" else 0o555)
    if not os.fork():
        os.geteuid() or os.seteuid(65534)
        with sdk.Retriever(path, model) as retriever:
            print(retriever.search(picture)[0].verified, thumbnails(path), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0 and open(path, "rb").read() == before
"""


@pytest.mark.parametrize("locked", ["file", "folder"])
def test_an_old_file_that_cannot_be_written_is_searched(tiny, folder, tmp_path, locked):
    old = fill_format_1(tmp_path / "s.db", tiny, folder)
    assert python("-c", READ_ONLY, old, tiny, folder / "coffee.png", locked).stdout == "True {}\n"


def test_an_old_store_on_a_read_only_server_is_searched(postgres, tiny, folder):
    old = fill_format_1(postgres.new_store(), tiny, folder)
    with Retriever(f"{old}&options=-c%20default_transaction_read_only%3Don") as retriever:
        assert retriever.search(folder / "coffee.png")[0].verified
    assert version(old) == 1 and not thumbnails(old)


def test_a_reading_role_searches_before_and_after_the_owner_upgrades(postgres, tiny, folder):
    old = fill_format_1(postgres.new_store(), tiny, folder)
    name = old.rpartition("=")[2]
    postgres.execute(
        f"CREATE ROLE viewer; GRANT USAGE ON SCHEMA {name} TO viewer;"
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {name} TO viewer"
    )
    with Retriever(as_viewer := f"{old}&options=-c%20role%3Dviewer") as retriever:
        assert retriever.search(folder / "coffee.png")[0].verified and version(old) == 1
    Retriever(old).close()
    assert len(thumbnails(as_viewer)) == 5
