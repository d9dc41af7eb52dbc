"""Real photos for calibration, the gate and the demo, from the scikit-image package."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np

from export.errors import ExportError
from sdk.errors import ImageError, InputError
from sdk.files import image_files
from sdk.images import Photo, load_photo

GATE = (
    "astronaut.png",
    "chelsea.png",
    "rocket.jpg",
    "coins.png",
    "brick.png",
    "retina.jpg",
    "page.png",
    "gravel.png",
)
CALIBRATION = (
    "motorcycle_left.png",
    "coffee.png",
    "camera.png",
    "ihc.png",
    "text.png",
    "grass.png",
    "hubble_deep_field.jpg",
    "clock_motion.png",
)
MOST_CALIBRATION_PHOTOS = 64


def sample_path(name: str) -> Path:
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise ExportError(
            "the sample photos come with scikit-image; run `pip install scikit-image`"
        )
    return Path(package.origin).parent / "data" / name


def gate_photos(max_side: int) -> list[Photo]:
    return [load_photo(sample_path(name), max_side=max_side) for name in GATE]


def calibration_photos(
    folder: Path | None, max_side: int, say: Callable[[str], None]
) -> list[Photo]:
    """Photos spread evenly over `folder`, or the sample photos, whole and in close-up."""
    if folder is None:
        whole = [load_photo(sample_path(name), max_side=max_side) for name in CALIBRATION]
        boxes = [np.multiply(photo.pixels.size * 2, (0.3, 0.2, 0.8, 0.7)) for photo in whole]
        return whole + [
            load_photo(p.pixels, box=b.tolist()) for p, b in zip(whole, boxes, strict=True)
        ]
    paths = list(image_files(folder)) if folder.is_dir() else []
    photos = []
    for path in paths[:: max(1, -(-len(paths) // MOST_CALIBRATION_PHOTOS))]:
        try:
            photos.append(load_photo(path, max_side=max_side))
        except ImageError as error:
            say(f"left out {error}")
    if not photos:
        raise InputError(f"{folder} holds no readable photos; calibrate on a folder that does")
    return photos
