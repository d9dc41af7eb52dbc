import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from sdk import InputError, Retriever
from tests.conftest import CATALOGUE
from tests.helpers import sample


@pytest.fixture(scope="module")
def shop(catalogue):
    with Retriever(catalogue) as retriever:
        yield retriever


def names(hits):
    return [hit.metadata["name"] for hit in hits]


def test_another_view_of_an_object_is_found_and_verified_alone(shop):
    hits = shop.search(sample("motorcycle_right.png", 400), k=99)
    assert names(hits)[0] == "motorcycle_left.png" and len(hits) == len(CATALOGUE)
    assert [hit.verified for hit in hits] == [True] + [False] * 4
    assert [hit.outline for hit in hits[1:]] == [None] * 4
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


def test_features_stand_for_their_image_in_any_store_of_their_model(shop, tiny, bundle, tmp_path):
    photo, box = sample("motorcycle_right.png", 400), (20, 10, 380, 250)
    features = pickle.loads(pickle.dumps(shop.extract(photo, box=box)))
    with Retriever(tmp_path / "other.db", tiny) as other:
        other.add({"cat": sample("chelsea.png"), "bike": sample("motorcycle_left.png")})
        for store in (shop, other):
            direct, kept = store.search(photo, box=box), store.search(features)
            assert [(h.id, h.score) for h in kept] == [(h.id, h.score) for h in direct]
            assert kept[0].verified and np.array_equal(kept[0].outline, direct[0].outline)
    with pytest.raises(InputError, match="pass it to extract"):
        shop.search(features, box=box)
    another = Retriever(tmp_path / "another.db", bundle.path)
    with another, pytest.raises(InputError, match="with the image itself"):
        another.search(features)


@pytest.mark.parametrize("turns", range(4))
def test_a_turned_object_in_clutter_is_outlined_from_its_own_top_left(shop, turns):
    scene = sample("gravel.png").resize((1400, 1000))
    scene.paste(sample("astronaut.png", 480).rotate(90 * turns), (800, 100))
    hit = shop.search(scene)[0]
    expected = np.roll([(800, 100), (1280, 100), (1280, 580), (800, 580)], turns, axis=0)
    assert hit.metadata["name"] == "astronaut.png"
    assert np.abs(hit.outline - expected).max() < 6


def test_a_box_picks_one_object_and_the_outline_stays_in_the_whole_image(shop):
    scene = Image.new("RGB", (640, 320))
    scene.paste(sample("astronaut.png", 320), (0, 0))
    scene.paste(sample("camera.png", 320), (320, 0))
    hits = shop.search(scene, box=(320, 0, 640, 320))
    assert names(hit for hit in hits if hit.verified) == ["camera.png"]
    assert hits[0].outline[0] == pytest.approx((320, 0), abs=2)


@pytest.mark.parametrize("middle, aside", [CATALOGUE[::4], CATALOGUE[::-4]])
def test_of_two_objects_the_one_at_the_centre_comes_first(bundle, tmp_path, middle, aside):
    scene = Image.new("RGB", (640, 400))
    scene.paste(sample(middle, 240), (270, 80))
    scene.paste(sample(aside, 240), (10, 80))
    with Retriever(tmp_path / "s.db") as retriever:
        retriever.add({name: sample(name, 320) for name in (middle, aside)})
        assert [hit.id for hit in retriever.search(scene) if hit.verified] == [middle, aside]


def test_a_very_dark_photo_is_verified(shop):
    hit = shop.search(sample("motorcycle_right.png", 400).point(lambda value: value // 16))[0]
    assert hit.metadata["name"] == "motorcycle_left.png" and hit.verified and hit.inliers > 100


def test_the_check_can_be_skipped(shop):
    hit = shop.search(sample("coffee.png"), verify=False)[0]
    assert (hit.metadata["name"], hit.verified, hit.inliers) == ("coffee.png", False, 0)


def test_a_filter_still_gives_all_its_hits(shop):
    query = sample("coffee.png")
    assert set(names(shop.search(query, where={"shelf": 1}))) == set(CATALOGUE[1::2])
    assert names(shop.search(query, where={"shelf": 0, "name": CATALOGUE[1:4]})) == ["coffee.png"]
    assert shop.search(query, where={"name": "' OR 1=1 --"}) == []


@pytest.mark.parametrize("batch_size", [1, 3])
def test_many_queries_give_what_each_gives_alone(shop, photos, batch_size, monkeypatch):
    monkeypatch.setattr(shop._model, "batch_size", batch_size)  # as on a GPU
    queries = [photos / "coffee.png", Image.new("RGB", (9, 9)), sample("motorcycle_right.png", 600)]
    queries += [np.rot90(sample("chelsea.png")), (photos / "camera.png").read_bytes()]
    options = {"k": 2, "where": {"name": CATALOGUE[1:]}}
    assert shop.search_many(iter(queries), **options) == [
        shop.search(q, **options) for q in queries
    ]
    assert shop.search_many([]) == []


def test_many_queries_may_come_in_one_reused_buffer(shop):
    def frames(buffer):
        for name in CATALOGUE:
            buffer[:] = sample(name).resize((256, 256))
            yield buffer

    found = shop.search_many(frames(np.zeros((256, 256, 3), np.uint8)), verify=False)
    assert names(hits[0] for hits in found) == CATALOGUE


def test_many_queries_name_a_lone_or_unreadable_image(shop, photos):
    with pytest.raises(InputError, match="is one image"):
        shop.search_many(str(photos / "coffee.png"))
    with pytest.raises(InputError, match=r"gone\.jpg"):
        shop.search_many([photos / "coffee.png", "gone.jpg"])


@pytest.mark.parametrize("name", ["rocket.jpg", "brick.png", "coins.png"])
def test_a_thing_that_is_not_stored_gets_no_verified_hit(shop, name):
    assert not any(hit.verified for hit in shop.search(sample(name)))


@pytest.mark.parametrize("options", [{"k": 0}, {"k": 1.5}, {"where": "a"}, {"where": {"a": {}}}])
def test_a_wrong_argument_is_named(shop, options):
    with pytest.raises(InputError, match=f"{next(iter(options))}="):
        shop.search(sample("coffee.png"), **options)


def test_an_empty_store_gives_no_hits(retriever):
    assert retriever.search(sample("coffee.png")) == []


@pytest.mark.parametrize("local_features", ["rootsift", "delg", "delg-binary"])
def test_each_kind_of_feature_finds_a_turned_photo_and_no_blank(bundle, tmp_path, local_features):
    blanks = {"grey": Image.new("RGB", (300, 300), "grey"), "dot": Image.new("RGB", (1, 1))}
    with Retriever(tmp_path / "s.db", local_features=local_features) as retriever:
        retriever.add(blanks | {name: sample(name) for name in CATALOGUE[:2]})
        for name, blank in blanks.items():
            hits = retriever.search(blank)
            assert hits[0].id == name and not any(hit.inliers for hit in hits)
        hits = retriever.search(sample("astronaut.png").rotate(90))
    assert [hit.id for hit in hits if hit.verified] == ["astronaut.png"]
    assert hits[0].outline[0] == pytest.approx((0, 256), abs=12)


def test_the_papers_model_serves_through_the_same_class(export, tmp_path):
    export("delg")
    with Retriever(tmp_path / "s.db", "delg") as retriever:
        retriever.add({name: sample(name) for name in CATALOGUE[2:4]})
        hit = retriever.search(sample("motorcycle_right.png"))[0]
        turned = retriever.search(sample("motorcycle_right.png").rotate(90, expand=True))
    assert hit.id == "motorcycle_left.png" and hit.verified
    assert [each.id for each in turned if each.verified] == [hit.id]


def test_a_store_filled_in_one_precision_is_searched_in_another(catalogue, photos):
    with Retriever(catalogue, precision="fp32") as retriever:
        hit = retriever.search(photos / "chelsea.png")[0]
    assert hit.metadata["name"] == "chelsea.png" and hit.similarity > 0.98


def test_threads_search_while_one_adds_and_removes(catalogue, tmp_path):
    with Retriever(shutil.copy(catalogue, tmp_path)) as retriever, ThreadPoolExecutor(3) as pool:
        searches = [pool.submit(retriever.search, sample(name)) for name in CATALOGUE]
        for _ in range(3):
            retriever.add({"new": sample("rocket.jpg")})
            retriever.remove("new")
        assert names(search.result()[0] for search in searches) == CATALOGUE
