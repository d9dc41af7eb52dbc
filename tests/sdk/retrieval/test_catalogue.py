"""The store as an application's catalogue: files that move, paths, limits and privacy."""

import datetime
import os
import shutil
import threading

import numpy as np
import pytest

from sdk import Embedder, InputError, Retriever, StoreError
from tests.helpers import embedx, sample

CUP, CAT = sample("coffee.png", 128), sample("chelsea.png", 128)


@pytest.fixture
def folder(retriever, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    CUP.save(folder / "cup.png"), CAT.save(folder / "cat.png")
    retriever.add(folder, {folder / "cup.png": {"sku": "A1"}})
    return folder


def stored(retriever):
    return {
        os.path.relpath(x.id, os.path.dirname(retriever.name)): x.metadata
        for x in retriever.items()
    }


@pytest.mark.parametrize("old, new", [("photos/cup.png", "photos/mug.png"), ("photos", "shop")])
def test_a_renamed_file_takes_its_record_along_with_no_embedding(
    retriever, folder, old, new, monkeypatch
):
    before = stored(retriever)
    (folder.parent / old).rename(folder.parent / new)
    monkeypatch.setattr(retriever._model.extractor, "for_store", pytest.fail)
    report = retriever.add(folder.parent)
    assert (report.added, report.skipped, report.moved) == (0, 2, 1 + (old == "photos"))
    assert stored(retriever) == {name.replace(old, new): value for name, value in before.items()}
    assert retriever.check() == []


@pytest.mark.parametrize("original", ["stays", "is unmounted", "is unmounted with its folder"])
def test_a_copy_takes_no_record_from_a_file_that_may_still_be_there(retriever, folder, original):
    copy = shutil.copytree(folder, folder.with_name("copy"))
    if original != "stays":
        folder.rename(folder.with_name(".away"))
    if original == "is unmounted":
        folder.mkdir()
    assert retriever.add(copy).added == 2 and stored(retriever)["photos/cup.png"] == {"sku": "A1"}


def test_moved_records_are_unchanged_at_their_new_place(retriever, folder):
    retriever.add({"mine": folder / "cat.png"})
    copy = shutil.copytree(folder, folder.with_name("device"))
    assert retriever.move(folder, copy) == 3 and retriever.get("mine").path == str(copy / "cat.png")
    assert retriever.add(copy).skipped == 2 and retriever.search(CUP)[0].id == str(copy / "cup.png")


def test_a_report_tells_new_metadata_from_no_change_and_counts_an_id_once(retriever, folder):
    same, new = ({folder / "cup.png": {"sku": sku}} for sku in ("A1", "B2"))
    assert [retriever.add(folder, each).updated for each in (same, new, new)] == [0, 1, 0]
    assert retriever.add([("x", CUP), ("x", CAT)]).added == 1


def test_a_pair_is_one_image_with_its_id(retriever, folder):
    assert retriever.add(("sku", folder / "cup.png")).added == 1 and "sku" in retriever
    assert retriever.add((str(folder / "cup.png"), str(folder / "cat.png"))).skipped == 2


def test_one_file_has_one_record_through_any_link(retriever, folder, tmp_path):
    (tmp_path / "deep").mkdir()
    (link := tmp_path / "deep/link").symlink_to(folder)
    assert retriever.add(link).skipped == 2 and retriever.remove(link / "cup.png") == 1
    assert retriever.add([link, folder]).added == 1 and retriever.remove(folder / "cup.png") == 1
    CUP.save(tmp_path / "b.png"), CAT.save(tmp_path / "deep/b.png")
    retriever.add({"b": f"{link}/../b.png"})
    assert retriever.get("b").path == str(tmp_path / "b.png")


def test_a_repeated_remove_leaves_the_file_of_the_same_name(retriever, folder, monkeypatch):
    monkeypatch.chdir(folder)
    retriever.add({"cup.png": CAT})
    assert [retriever.remove("cup.png") for _ in range(2)] == [1, 0] and len(retriever) == 2
    assert retriever.remove("./cup.png") == 1


def test_a_reused_path_never_gives_an_id_anothers_picture(retriever, tiny, tmp_path):
    def uploads():
        for name, picture in (("alice", CUP), ("bob", CAT)):
            picture.save(tmp_path / "upload.png")
            yield name, tmp_path / "upload.png"

    retriever.add(uploads())
    for name, picture in (("alice", CUP), ("bob", CAT)):
        assert np.abs(np.asarray(retriever.thumbnail(name), int) - picture).mean() < 6
        assert retriever.search(picture)[0].id == name
    command = "store", "reembed", retriever.name, tmp_path / "new.db", "--model", tiny
    assert "no longer holds the picture of 'alice'" in embedx(*command, status=1).stderr


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
def test_what_a_stream_gave_before_it_failed_is_stored(retriever, error):
    def camera():
        yield from ((str(n), CUP) for n in range(7))
        raise error

    with pytest.raises(error):
        retriever.add(camera())
    assert len(retriever) == 7


def test_a_slow_stream_is_committed_while_it_waits(retriever):
    reporters = set()

    def camera():
        yield "first", CUP
        assert any(threading.Event().wait(0.1) or "first" in retriever for _ in range(300))
        yield "second", CAT

    report = retriever.add(camera(), progress=lambda _: reporters.add(threading.current_thread()))
    assert report.added == 2 and reporters == {threading.current_thread()}


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_a_backup_is_as_private_as_its_store(retriever, folder, tmp_path, mode):
    os.chmod(retriever.name, mode)
    retriever.backup(tmp_path / "backup.db")
    assert (tmp_path / "backup.db").stat().st_mode & 0o777 == mode


def test_read_only_creates_and_writes_nothing(retriever, folder, tiny, tmp_path):
    with pytest.raises(StoreError, match="no store at"):
        Retriever(tmp_path / "typo/s.db", tiny, read_only=True)
    before = (tmp_path / "store.db").read_bytes()
    with Retriever(retriever.name, read_only=True) as reading:
        assert reading.search(CUP)[0].verified and reading.check() == []
        for call in (
            lambda: reading.add(folder),
            lambda: reading.update(folder / "cup.png", {"a": 1}),
            lambda: reading.remove(where={"sku": "A1"}),
            lambda: reading.move(folder, tmp_path),
        ):
            with pytest.raises(StoreError, match="read_only=True"):
                call()
    assert (tmp_path / "store.db").read_bytes() == before and not (tmp_path / "typo").exists()


def test_prune_is_a_method(retriever, folder):
    (folder / "cat.png").unlink()
    assert retriever.prune(folder).dropped == [str(folder / "cat.png")] and len(retriever) == 1


def test_values_are_found_as_they_print(retriever):
    day = datetime.date(2026, 5, 1)
    retriever.add({"a": CUP}, {"a": {"price": np.float32(9.99), "day": day}})
    assert retriever.count({"price": 9.99, "day": {"gte": day, "lt": "2026-06"}}) == 1


def test_a_likely_mistake_in_a_filter_is_named(retriever, folder):
    with pytest.warns(UserWarning, match="key 'SKU'; did you mean 'sku'"):
        assert retriever.search(CUP, where={"SKU": "A1"}) == []
    with pytest.warns(UserWarning, match="no image has a number for 'sku'"):
        retriever.count({"sku": {"lt": 3}})
    for where, cause in [
        ({"sku": {"$gt": 1}}, r"'\$gt' is not an operator.*gt, gte"),
        ({}, "every image"),
        ({"sku": {"ne": []}}, "every image"),
        ({"skuu": {"ne": "A1"}}, "nothing was removed"),
    ]:
        with pytest.raises(InputError, match=cause):
            retriever.remove(where=where)
    assert len(retriever) == 2


def test_input_past_a_limit_is_refused_and_a_bad_name_stops_nothing(retriever, folder):
    deep = 1
    for _ in range(2000):
        deep = [deep]
    for value, cause in ((deep, "nested"), ("x" * 2_000_000, "limit"), ([0] * 20_000, "limit")):
        with pytest.raises(InputError, match=cause):
            retriever.add({"a": CUP}, {"a": {"key": value}})
    for where in ({"key": deep}, dict.fromkeys(map(str, range(1000)), 1)):
        with pytest.raises(InputError, match=r"nested|limit"):
            retriever.count(where)
    report = retriever.add(["a\0.jpg", "\ud800.jpg", ("x" * 6000, CUP), ("good", CUP)])
    assert (report.added, len(report.failed)) == (1, 3)
    assert "a\0" not in retriever and retriever.remove(["a\0/b", "\ud800/b"]) == 0


def test_similar_needs_no_file_and_verifies(retriever, tmp_path):
    for name in ("motorcycle_left.png", "motorcycle_right.png", "astronaut.png"):
        sample(name, 800).save(tmp_path / name)
        retriever.add(tmp_path / name)
    expected = retriever.search(tmp_path / "motorcycle_left.png")[1]
    (tmp_path / "motorcycle_left.png").unlink()
    best, other = retriever.similar(tmp_path / "motorcycle_left.png")
    assert best.id == expected.id and best.verified and not other.verified
    assert np.allclose(best.outline, expected.outline, atol=25)


def test_an_embedder_gives_a_retrievers_vectors(retriever, folder, tiny):
    with Embedder(tiny, channels="bgr") as embedder:
        (vector,) = embedder.embed_images(np.asarray(CUP)[..., ::-1])
        assert np.allclose(vector, retriever.get(folder / "cup.png").vector, atol=1e-3)
        with pytest.raises(InputError, match="embeds only images"):
            embedder.embed_texts("a cup")


def test_words_choose_among_the_views_of_an_example(bundle, export, tmp_path):
    export("siglip2-base")
    day = sample("motorcycle_left.png", 400)
    images = {"colour": day, "grey": day.convert("L"), "grey other": sample("camera.png", 400)}
    with Retriever(tmp_path / "s.db", text=True) as retriever:
        retriever.add(images)
        query = sample("motorcycle_right.png", 400)
        for words, first in (("a black and white photo", "grey"), ("a red motorcycle", "colour")):
            hits = retriever.search(query, text=words)
            assert (hits[0].id, hits[2].id) == (first, "grey other") and hits[0].verified
        wide = retriever.search_text("ｍｏｔｏｒｃｙｃｌｅ")  # noqa: RUF001
        assert wide == retriever.search_text("motorcycle")


def test_names_in_one_remove_do_not_change_what_each_means(retriever, folder, tmp_path):
    (link := tmp_path / "link").symlink_to(folder)
    assert retriever.remove(folder / "cup.png") == retriever.add(link / "cup.png").added == 1
    (other := tmp_path / "other").mkdir()
    link.unlink()
    link.symlink_to(other)
    assert retriever.remove([folder / "cup.png", other / "cup.png"]) == 0
