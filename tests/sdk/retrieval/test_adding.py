import os
import shutil
import sqlite3
import subprocess
import sys
import weakref

import numpy as np
import pytest

from sdk import InputError, Retriever
from sdk.features.inputs import load_image
from tests.helpers import sample


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("astronaut.png", "chelsea.png", "coffee.png"):
        sample(name, 160).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def counts(report):
    return report.added, report.skipped, len(report.failed)


def test_adding_again_reads_only_new_and_changed_files(retriever, folder, monkeypatch):
    assert counts(retriever.add(folder)) == (3, 0, 0)
    with monkeypatch.context() as patch:
        patch.setattr(
            "sdk.retrieval.preparing.load_image", lambda *_, **__: pytest.fail("read again")
        )
        patch.chdir(folder.parent)
        assert counts(retriever.add("photos/")) == (0, 3, 0)

    before = (folder / "coffee.png").stat()
    sample("rocket.jpg", 160).save(folder / "coffee.png")
    os.utime(folder / "coffee.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder / "chelsea.png").touch()
    sample("coins.png", 160).save(folder / "é 猫.JPG")
    assert counts(retriever.add(folder)) == (2, 2, 0)
    assert len(retriever) == 4 and str(folder / "é 猫.JPG") in retriever
    assert retriever.search(sample("rocket.jpg"))[0].id == str(folder / "coffee.png")


def test_a_bad_file_stops_nothing_shifts_no_id_and_is_tried_again(retriever, folder):
    whole = (folder / "chelsea.png").read_bytes()
    (folder / "chelsea.png").write_bytes(whole[: len(whole) // 2])
    report = retriever.add([folder, folder / "gone.jpg"])
    assert {os.path.basename(f.id) for f in report.failed} == {"chelsea.png", "gone.jpg"}
    assert retriever.search(folder / "coffee.png")[0].id == str(folder / "coffee.png")
    assert counts(retriever.add(folder)) == (0, 2, 1)
    (folder / "chelsea.png").write_bytes(whole)
    assert counts(retriever.add(folder)) == (1, 2, 0)


def test_a_file_named_twice_is_added_once(retriever, folder):
    assert counts(retriever.add([folder / "coffee.png", folder])) == (3, 1, 0)


def test_an_id_keeps_its_metadata_until_it_is_given_more(retriever):
    retriever.add({"sku": sample("coffee.png")}, {"sku": {"price": np.float32(2.5)}})
    retriever.add({"sku": sample("chelsea.png")})
    (hit,) = retriever.search(sample("chelsea.png"))
    assert hit.verified and hit.metadata == {"price": 2.5}
    assert counts(retriever.add({"sku": sample("chelsea.png")}, {"sku": {"new": 1}})) == (0, 1, 0)
    assert retriever.search(sample("chelsea.png"), where={"new": 1})[0].metadata == {"new": 1}
    assert retriever.search(sample("chelsea.png"), where={"price": 2.5}) == []


def test_the_last_image_given_for_an_id_wins(retriever):
    coffee, cat = sample("coffee.png"), sample("chelsea.png")
    retriever.add({"a": coffee})
    retriever.add([("a", cat), ("a", coffee)])
    assert retriever.search(coffee)[0].verified


def test_metadata_that_names_no_image_is_reported(retriever):
    (failure,) = retriever.add({"a": sample("coffee.png")}, {"typo": {"shop": "north"}}).failed
    assert failure.id == "typo"


@pytest.mark.parametrize(
    "images, metadata",
    [
        ({"b": np.zeros((8, 8, 3))}, None),
        ({7: np.zeros((8, 8, 3), np.uint8)}, None),
        ({}, {"a": {"price": float("nan")}}),
        ({}, {"a": "north"}),
    ],
)
def test_a_mistake_in_the_call_changes_nothing(retriever, images, metadata):
    with pytest.raises(InputError):
        retriever.add({"a": sample("coffee.png")} | images, metadata)
    assert len(retriever) == 0


def test_a_camera_loop_may_reuse_its_array(retriever):
    def frames():
        frame = np.zeros((128, 128, 3), np.uint8)
        for name in ("coffee.png", "chelsea.png", "astronaut.png"):
            frame[:] = sample(name).resize((128, 128))
            yield name, frame

    retriever.add(frames())
    assert retriever.search(sample("coffee.png").resize((128, 128)))[0].id == "coffee.png"
    assert retriever.thumbnail("coffee.png", 32).size == (32, 32)


def test_remove_takes_ids_and_any_form_of_a_path(retriever, folder, monkeypatch):
    retriever.add([folder, ("sku", sample("rocket.jpg"))])
    monkeypatch.chdir(folder)
    assert retriever.remove(["sku", "./coffee.png", "never there"]) == 2
    assert retriever.remove(folder / "chelsea.png") == 1
    assert [hit.id for hit in retriever.search(sample("rocket.jpg"))] == [
        str(folder / "astronaut.png")
    ]


def test_decoded_images_are_freed_while_more_stream_through(tiny, tmp_path, monkeypatch):
    decoded, alive = [], []

    def watched(*arguments, **options):
        photo = load_image(*arguments, **options)
        decoded.append(weakref.ref(photo.pixels))
        alive.append(sum(pixels() is not None for pixels in decoded))
        return photo

    monkeypatch.setattr("sdk.retrieval.indexing.load_image", watched)
    with Retriever(tmp_path / "s.db", tiny, device="cpu", threads=2) as retriever:
        retriever.add((str(n), np.full((48, 64, 3), n, np.uint8)) for n in range(150))
    # Those that wait for a commit, and those in flight.
    assert len(alive) == 150 and max(alive) <= 64 + 8


def test_a_stream_is_read_only_a_little_ahead(tiny, tmp_path):
    done, ahead = [], []

    def frames():
        for number in range(30):
            ahead.append(number - len(done))
            yield str(number), np.full((8, 8, 3), number, np.uint8)

    with Retriever(tmp_path / "s.db", tiny, device="cpu", threads=2) as retriever:
        retriever.add(frames(), progress=done.append)
    assert max(ahead) <= 6


def test_an_interrupted_run_keeps_what_it_had_done(retriever, folder):
    def interrupt(report):
        if report.added == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        retriever.add(folder, progress=interrupt)
    assert counts(retriever.add(folder)) == (1, 2, 0)


KILLED_INSIDE_A_TRANSACTION = """
import os, sys, sdk, sdk.retrieval.indexing
from sdk.store import inverted
sdk.retrieval.indexing._COMMIT_IMAGES = 1
def add(connection, row, bag, real=inverted.add):
    return os.kill(os.getpid(), 9) if row > 1 else real(connection, row, bag)
inverted.add = add
sdk.Retriever(sys.argv[1], sys.argv[3]).add(sys.argv[2])
"""


def test_a_killed_run_resumes_and_each_image_finds_itself(tiny, folder, tmp_path):
    store = tmp_path / "s.db"
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_INSIDE_A_TRANSACTION, store, folder, tiny]
    )
    assert killed.returncode == -9
    with Retriever(store) as retriever:
        assert counts(retriever.add(folder)) == (2, 1, 0)
        assert all(retriever.search(path)[0].id == str(path) for path in folder.iterdir())


def test_searching_needs_only_the_one_file(retriever, folder, tmp_path):
    retriever.add(folder)
    copy = shutil.copy(tmp_path / "store.db", tmp_path / "copy.db")
    shutil.rmtree(folder)
    with Retriever(copy) as copied:
        assert copied.search(sample("coffee.png"))[0].verified


def test_a_busy_image_takes_at_most_40_kb(retriever, tmp_path):
    retriever.add({"busy": sample("gravel.png", 512)})
    query = """SELECT length(vector) + length(locals.data) + length(bags.data) + length(jpeg)
        FROM vectors JOIN locals USING (row) JOIN bags USING (row) JOIN thumbnails USING (row)"""
    (size,) = sqlite3.connect(tmp_path / "store.db").execute(query).fetchone()
    assert 30_000 < size <= 40_000


def test_remove_counts_an_image_once_however_it_is_named(retriever, folder, monkeypatch):
    monkeypatch.setattr("sdk.store.schema._KEYS_AT_ONCE", 2)
    retriever.add([folder, ("astronaut.png", sample("rocket.jpg"))])
    monkeypatch.chdir(folder)
    coffee = [folder / "coffee.png", "coffee.png", str(folder / "coffee.png")]
    assert retriever.remove([*coffee, "astronaut.png", "astronaut.png"]) == 2
    assert retriever.remove(["chelsea.png", "./chelsea.png", "astronaut.png"]) == 1
    assert [item.id for item in retriever.items()] == [str(folder / "astronaut.png")]
