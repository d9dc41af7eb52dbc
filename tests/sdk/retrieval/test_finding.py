"""`find_all` and trackers, on frames in which the true outlines are known."""

import tracemalloc

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdk import Retriever
from sdk.features.tiles import OVERLAP, tile_grid
from sdk.matching.geometry import corners, project
from sdk.retrieval import tracking
from tests.helpers import sample

NAMES = {"bike": "motorcycle_left.png", "astronaut": "astronaut.png", "cup": "coffee.png"}


def placed(x, y, width, angle=0.0, tilt=1.0):
    """From a 400-pixel picture to a frame."""
    turn = cv2.getRotationMatrix2D((0, 0), angle, width / 400)
    return np.array([[1, 0, x], [0, tilt, y], [0, 0, 1]]) @ np.vstack([turn, [0, 0, 1]])


def frame_of(objects, size=(640, 480)):
    frame = np.full((size[1], size[0], 3), 110, np.uint8)
    for name, transform in objects:
        pixels = np.asarray(sample(NAMES.get(name, name), 400))
        blurred = cv2.GaussianBlur(pixels, (0, 0), 0.4 / np.hypot(*transform[0, :2]))
        cv2.warpPerspective(blurred, transform, size, frame, borderMode=cv2.BORDER_TRANSPARENT)
    return frame


def assert_shows(hits, objects, tolerance=4):
    assert sorted(hit.id for hit in hits) == sorted(name for name, _ in objects)
    for name, transform in objects:
        truth = project(transform, corners(sample(NAMES[name], 400).size))
        errors = [np.abs(hit.outline - truth).max() for hit in hits if hit.id == name]
        assert min(errors) < tolerance


@pytest.fixture
def shop(retriever):
    pictures = {name: sample(file, 400) for name, file in NAMES.items()}
    retriever.add(pictures, {name: {"name": name} for name in NAMES})
    return retriever


def test_each_stored_object_is_found_once_repeats_too_and_others_stay_unnamed(shop):
    objects = [
        ("bike", placed(20, 20, 240)),
        ("bike", placed(280, 60, 240, 10)),
        ("astronaut", placed(30, 260, 180)),
    ]
    frame = frame_of([*objects, ("chelsea.png", placed(330, 270, 260))])
    hits = shop.find_all(frame)
    assert_shows(hits, objects)
    for hit in hits:
        assert hit.verified and hit.probability > 0.9 and hit.track is None
        assert np.allclose(project(hit.homography, corners(hit.size)), hit.outline, atol=0.01)
        assert hit.box == (*np.min(hit.outline, axis=0), *np.max(hit.outline, axis=0))
    assert_shows(shop.find_all(frame, where={"name": "astronaut"}), objects[2:])


def test_several_photos_of_one_object_give_one_hit_for_its_place(shop):
    shop.add({"bike again": sample("motorcycle_right.png", 400)})
    assert len(shop.find_all(frame_of([("bike", placed(100, 100, 350))]))) == 1


def test_a_recoloured_twin_is_told_from_its_original(shop, tmp_path):
    shop.add({"twin": np.asarray(sample("astronaut.png", 400))[..., ::-1]})
    frame = frame_of([("astronaut", placed(20, 100, 280)), ("astronaut", placed(330, 100, 280))])
    frame[:, 320:] = frame[:, 320:, ::-1].copy()
    assert [hit.id for hit in sorted(shop.find_all(frame), key=lambda hit: hit.box)] == [
        "astronaut",
        "twin",
    ]


@pytest.mark.parametrize(
    "size, transform",
    [
        ((3000, 2000), placed(2100, 1300, 200)),
        ((640, 480), placed(400, 300, 70)),
        ((640, 480), placed(150, 200, 330, 5, tilt=0.33)),
    ],
    ids=["small in a large photo", "tiny", "steep"],
)
def test_a_hard_view_is_found(shop, size, transform):
    objects = [("astronaut", transform)]
    assert_shows(shop.find_all(frame_of(objects, size)), objects)


@pytest.mark.parametrize("shape", [(1, 1, 3), (480, 640), (3, 5000, 3), (40, 30, 4)])
def test_a_frame_with_nothing_in_it_has_no_hits(shop, shape):
    assert shop.find_all(np.zeros(shape, np.uint8)) == []
    assert shop.tracker().update(np.full(shape, 200, np.uint8)) == []


def test_a_search_verifies_an_object_that_is_there_twice(shop):
    frame = Image.new("RGB", (1280, 720), "grey")
    for x in (100, 740):
        frame.paste(sample("astronaut.png", 400), (x, 100))
    best = shop.search(frame)[0]
    assert best.id == "astronaut" and best.verified


@pytest.mark.parametrize("upright", [False, True])
def test_each_panel_of_a_stored_strip_is_verified(retriever, upright):
    panels = [sample(name, 600).crop((0, 0, 400, 400)) for name in NAMES.values()]
    filler = [Image.effect_noise((40, 40), 90).resize((400, 400)).convert("RGB") for _ in range(9)]
    retriever.add({"strip": np.concatenate([*filler[:4], *panels, *filler[4:]], int(not upright))})
    for number, panel in enumerate(panels, 4):
        hit = retriever.search(panel)[0]
        assert hit.verified and len(retriever.find_all(panel)) == 1
        centre = project(np.linalg.inv(hit.homography), np.array([[200, 200]]))[0]
        assert centre[int(upright)] == pytest.approx(400 * number + 200, abs=5)


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_tiles_cover_an_image_with_overlaps(width, height):
    tiles = np.array(tile_grid((width, height), (640, 480)))
    for axis, (length, side) in enumerate([(width, 640), (height, 480)]):
        starts, ends = np.unique(tiles[:, axis]), np.unique(tiles[:, axis + 2])
        assert (starts[0], ends[-1]) == (0, length) and (ends - starts <= side).all()
        assert (ends[:-1] - starts[1:] >= OVERLAP).all()


def moving(number):
    return [
        ("bike", placed(20 + 2 * number, 30 + number, 240 + number, number / 3)),
        ("bike", placed(380 - number, 290, 220)),
    ]


def test_tracks_keep_their_numbers_and_do_not_drift_in_a_reused_buffer(shop):
    tracker, buffer, seen = shop.tracker(), np.zeros((480, 640, 3), np.uint8), set()
    for number in [*range(30), *range(30, -1, -1)]:
        buffer[:] = frame_of(moving(number)) * (1 - number / 100)
        hits = tracker.update(buffer)
        assert_shows(hits, moving(number), tolerance=3)
        seen.add(tuple(hit.track for hit in sorted(hits, key=lambda hit: hit.box[1])))
    assert len(seen) == 1 and sorted(seen.pop()) == [1, 2]


def test_an_object_is_dropped_as_it_leaves_and_found_within_15_frames_as_it_comes(shop):
    tracker, stays = shop.tracker(), [("bike", placed(20, 20, 260))]
    for comer in (placed(350, 220, 220), placed(450, 50, 75)):
        tracker.update(frame_of(stays))
        frame = frame_of(both := [*stays, ("astronaut", comer)])
        assert_shows([tracker.update(frame) for _ in range(15)][-1], both)
        assert [(hit.id, hit.track) for hit in tracker.update(frame_of(stays))] == [("bike", 1)]


def test_a_track_outlasts_a_black_frame_and_a_change_of_size(shop):
    tracker, frame = shop.tracker(), frame_of([("bike", placed(100, 100, 300))])
    (first,) = tracker.update(frame)
    assert tracker.update(np.zeros_like(frame)) == []
    (back,) = tracker.update(frame)
    (large,) = tracker.update(cv2.resize(frame, None, fx=2, fy=2))
    assert first.track == back.track == large.track
    assert np.allclose(large.outline, np.multiply(first.outline, 2), atol=3)


def test_a_look_alike_that_takes_an_objects_place_ends_its_track(shop):
    tracker, frame = shop.tracker(), frame_of([("astronaut", placed(100, 100, 300))])
    assert tracker.update(frame) and not tracker.update(frame[..., ::-1])


def test_a_tracker_follows_the_store(shop):
    tracker, frame = shop.tracker({"name": "bike"}), frame_of([("bike", placed(100, 100, 300))])
    assert tracker.update(frame) and shop.remove("bike") and not tracker.update(frame)
    shop.add({"new": sample(NAMES["bike"], 400)}, {"new": {"name": "bike"}})
    assert [hit.id for hit in [tracker.update(frame) for _ in range(15)][-1]] == ["new"]


def test_a_tracker_keeps_nothing_of_objects_long_gone(shop, monkeypatch):
    monkeypatch.setattr(tracking, "LOST_FRAMES", 1)
    monkeypatch.setattr(tracking, "IDLE_SCAN_FRAMES", 3)
    tracker, frame = shop.tracker(), frame_of([("bike", placed(10, 10, 200))], (240, 160))
    numbers, used = set(), []
    tracemalloc.start()
    for _ in range(12):
        for each in (frame, frame * 0, frame * 0):
            numbers |= {hit.track for hit in tracker.update(each)}
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert len(numbers) >= 6 and used[-1] - used[2] < 300_000  # one track holds 150 kB


def test_opencvs_frames_give_what_rgb_does(shop, tiny):
    frame = frame_of([("astronaut", placed(100, 100, 300))])
    padded = np.dstack([frame[..., ::-1], np.zeros_like(frame[..., 0])])
    with Retriever(shop.name, tiny, channels="bgr") as other:
        for bgr in (frame[..., ::-1], np.asfortranarray(frame[..., ::-1]), padded):
            assert other.find_all(bgr) == shop.find_all(frame) != []
            assert other.search(bgr) == other.search_many([bgr])[0] == shop.search(frame)
        assert other.search(Image.fromarray(frame)) == shop.search(frame)
        assert other.add({"cup": np.asarray(sample(NAMES["cup"], 400))[..., ::-1]}).skipped == 1
        assert other.find_all(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY))[0].id == "astronaut"
