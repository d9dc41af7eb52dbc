"""Labelled pairs that match geometrically, found and aligned as a search would do it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sdk._util.arrays import Arrays
from sdk.features.extractors import STORED_KEYPOINTS
from sdk.features.graphs import FeatureGraphs
from sdk.matching.alignment import MIN_INLIERS, Picture, align
from sdk.matching.pairs import PairMatcher
from sdk.preprocess.images import load_photo
from sdk.preprocess.thumbnails import decode_thumbnail, encode_thumbnail
from training.appearance import rendering
from training.appearance.designs import Artwork, Design, Kind
from training.data.views import WORKING_SIDE

_KINDS: dict[Kind, float] = {"pack": 0.46, "cover": 0.16, "card": 0.06, "page": 0.05, "scene": 0.27}
_STORED_PER_QUERY = 4
_MEMBERS = 3  # of a family
_GREY_FAMILIES = 0.12  # as a monochrome camera sees them
_MIN_VISIBLE_CHANGE = 0.035  # the fraction of a design that a variant must change


@dataclass(frozen=True)
class Example:
    pixels: np.ndarray
    label: int  # which object it shows
    is_stored: bool


def family(
    photos: Sequence[str], rng: np.random.Generator, grey: bool = False
) -> Iterator[Example]:
    """Pictures of a few look-alike products, some of them before one shelf.

    With `grey`, the products differ in more than colour.
    """

    def tone(pixels: np.ndarray) -> np.ndarray:
        return rendering.monochrome(pixels) if grey else np.asarray(pixels)

    def photo() -> np.ndarray:
        return np.asarray(load_photo(photos[int(rng.integers(len(photos)))]).pixels)

    kind = list(_KINDS)[rng.choice(len(_KINDS), p=list(_KINDS.values()))]
    first = Design.new(kind, rng)
    faces = [tone(Artwork(first, photos).draw())]
    for _ in range(_MEMBERS - 1):
        face = tone(Artwork(first.variant(rng), photos).draw())
        alike = [other for other in faces if other.shape == face.shape]
        changes = (np.abs(face.astype(int) - other).max(axis=2) > 45 for other in alike)
        if all(changed.mean() >= _MIN_VISIBLE_CHANGE for changed in changes):
            faces.append(face)

    if kind == "scene":
        for label, scene in enumerate(faces):
            yield Example(rendering.near_copy(scene, rng), label, True)  # the same stamp
            if not label:
                yield Example(rendering.near_copy(scene, rng), label, False)
            plain = rendering.texture(rng) if rng.random() < 0.2 else photo()
            plain = (
                Artwork(Design.new("scene", rng), photos).draw() if rng.random() < 0.2 else plain
            )
            plain = np.asarray(load_photo(plain).pixels.resize(scene.shape[1::-1]))
            view = rendering.scene_view(plain, photo(), rng)
            views = [
                view,
                rendering.scene_view(plain, photo(), rng),
                rendering.near_copy(plain, rng),
            ]
            if not label:
                views.append(rendering.near_copy(view, rng))
            yield from (Example(each, len(faces) + label, True) for each in views)
        return
    stranger = Artwork(Design.new("pack", rng), photos).draw()
    side, behind = np.rot90(stranger, 2), rendering.shelf([stranger], photo(), rng)
    state = rng.bit_generator.state
    for label, face in enumerate(faces):
        studio = np.random.default_rng()  # a brand's packshots are all taken in one way
        studio.bit_generator.state = state
        yield Example(listed := rendering.catalogue(face, side, studio), label, True)
        if rng.random() < 0.4:
            yield Example(rendering.near_copy(listed, rng), label, False)
        yield Example(rendering.snapshot(face, side, behind, rng), label, True)
        yield Example(rendering.snapshot(face, side, photo(), rng), label, False)
        if rng.random() < 0.2:
            yield Example(rendering.scene_view(face, photo(), rng), label, False)


def generated_pairs(photos: Sequence[str], seed: int) -> list[Arrays]:
    """Those of one new family."""
    rng = np.random.default_rng(seed)
    grey = rng.random() < _GREY_FAMILIES
    examples = list(family(photos, rng, grey))
    if grey:
        examples = [replace(each, pixels=rendering.monochrome(each.pixels)) for each in examples]
    copied = examples[rng.integers(len(examples))]
    return matched_pairs([*examples, replace(copied, is_stored=True)], rng, _STORED_PER_QUERY)


def matched_pairs(
    examples: Sequence[Example], rng: np.random.Generator, most: int | None = None
) -> list[Arrays]:
    """The appearance graph's inputs, and `same`. Each query is tried with `most` stored images."""
    matcher, photos = _matcher(), [load_photo(e.pixels, max_side=WORKING_SIDE) for e in examples]
    extracted, pairs = matcher.extract(photos), []
    candidates = {
        n: matcher.candidate(extracted[n].strongest(STORED_KEYPOINTS))
        for n, e in enumerate(examples)
        if e.is_stored
    }
    thumbnails = [decode_thumbnail(encode_thumbnail(photo)) for photo in photos]
    for number, features in enumerate(extracted):
        others = [n for n in rng.permutation(list(candidates)).tolist() if n != number]
        others = sorted(others, key=lambda n: examples[n].label != examples[number].label)[:most]
        views, listed = [matcher.quantise(features)], [candidates[n] for n in others]
        # The Verifier has only a thumbnail of a query that comes from a gallery.
        pixels = thumbnails[number] if rng.random() < 0.2 else np.asarray(photos[number].pixels)
        assert pixels is not None
        query = Picture(pixels, features.size, features.positions)
        for index, match in matcher.matcher.match(views, listed, map).items():
            other, thumbnail = others[index], thumbnails[others[index]]
            if match.inliers >= MIN_INLIERS and thumbnail is not None:
                keypoints = extracted[other].positions[:STORED_KEYPOINTS]
                stored = Picture(thumbnail, extracted[other].size, keypoints)
                same = np.array(examples[other].label == examples[number].label)
                pairs.append(align(stored, query, match) | {"same": same})
    return pairs


@functools.cache
def _matcher() -> PairMatcher:
    return PairMatcher(FeatureGraphs())
