"""The JPEG files that every contender works on: generated, or made from the user's photos."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.accuracy.datasets import read_dataset
from sdk._util.files import image_files
from sdk.errors import InputError
from sdk.preprocess.images import load_photo

STORED = 120  # more than a search's shortlist
_SMALL, _LARGE = (640, 480), (4000, 3000)
_QUERIES = 8
_QUALITY = 90
_LEAVES = 3000
_CORNERS = (30, 10), (330, 20), (180, 245)


@dataclass(frozen=True)
class Workload:
    folder: Path
    small: list[str]
    large: list[str]  # 12 megapixels, with a photo's detail all over
    queries: list[str]  # the user's, or small ones that are tilted and dimmed
    answers: list[frozenset[str]]  # for each query, those of `small` that it shows


def make_workload(folder: Path, photos: Sequence[Path], count: int = STORED) -> Workload:
    paths = [path for each in photos for path in image_files(each)]
    if not photos:
        pictures = [_dead_leaves(np.random.default_rng(seed)) for seed in range(count)]
    elif len(paths) >= count:
        chosen = paths[:: len(paths) // count][:count]
        pictures = [load_photo(path, max_side=max(_SMALL)).pixels for path in chosen]
    else:
        raise InputError(f"there are {len(paths)} photos in {photos[0]}; pass at least {count}")

    def saved(kind: str, images: list[Image.Image]) -> list[str]:
        paths = [str(folder / f"{kind}{number}.jpg") for number in range(len(images))]
        for path, image in zip(paths, images, strict=True):
            image.save(path, quality=_QUALITY)
        return paths

    step = max(1, count // _QUERIES)
    queries = [
        picture.rotate(15, Image.Resampling.BICUBIC, fillcolor="grey").point(lambda v: 0.8 * v)
        for picture in pictures[::step]
    ]
    large = saved("large", [_tiled(pictures), _tiled(pictures[::-1])])
    small = saved("small", pictures)
    answers = [frozenset([path]) for path in small[::step]]
    return Workload(folder, small, large, saved("query", queries), answers)


def with_queries(workload: Workload, photos: Sequence[Path], queries: Path) -> Workload:
    """All of `photos` are stored as they are. The first folder has the answers, as for `eval`."""
    dataset = read_dataset(photos[0], [queries], photos[1:])
    asked = [query for query in dataset.queries if query.answers]
    paths, answers = [query.path for query in asked], [query.answers for query in asked]
    return replace(workload, small=dataset.gallery, queries=paths, answers=answers)


def frames(workload: Workload) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Frames that each show three stored pictures, and a loop in which the first one sways."""
    scenes = []
    for first in range(min(_QUERIES, len(workload.small))):
        scene = Image.new("RGB", _SMALL, "grey")
        for path, corner in zip(workload.small[first:], _CORNERS, strict=False):
            picture = load_photo(path, max_side=240).pixels.convert("RGBA")
            picture = picture.rotate(10, Image.Resampling.BICUBIC, expand=True)
            scene.paste(picture, corner, picture)
        scenes.append(np.asarray(scene))
    angles = 8 * np.sin(np.linspace(0, 2 * np.pi, 56, endpoint=False))
    sways = (cv2.getRotationMatrix2D((320, 400), angle, 1) for angle in angles)
    return scenes, [
        cv2.warpAffine(scenes[0], sway, _SMALL, borderValue=(128,) * 3) for sway in sways
    ]


def _dead_leaves(rng: np.random.Generator) -> Image.Image:
    """A dead leaves image: overlapping shapes of all sizes, with photo-like edges and corners."""
    sheet = np.full((_SMALL[1], _SMALL[0], 3), 128, np.uint8)
    radii = np.sort(4 / np.sqrt(rng.uniform(0.001, 1, _LEAVES)))[::-1, None, None]
    shapes = rng.uniform(0, _SMALL, (_LEAVES, 1, 2)) + radii * rng.normal(size=(_LEAVES, 3, 2))
    colours = rng.uniform(30, 225, (_LEAVES, 1)) + rng.normal(0, 20, (_LEAVES, 3))
    for corners, colour in zip(shapes.astype(np.int32), colours.tolist(), strict=True):
        cv2.fillConvexPoly(sheet, corners, colour, cv2.LINE_AA)
    return Image.fromarray(cv2.GaussianBlur(sheet, (0, 0), 0.8))


def _tiled(pictures: list[Image.Image]) -> Image.Image:
    sheet = Image.new("RGB", _LARGE)
    corners = itertools.product(range(0, _LARGE[0], _SMALL[0]), range(0, _LARGE[1], _SMALL[1]))
    for corner, picture in zip(corners, itertools.cycle(pictures)):
        sheet.paste(picture.resize(_SMALL), corner)
    return sheet
