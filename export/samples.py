"""Inputs for calibration, the gate and the demo."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sdk._util.arrays import Arrays
from sdk._util.files import image_files
from sdk.bundle.manifest import Graph
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import ImageSettings
from sdk.errors import ImageError, InputError
from sdk.features.inputs import TextInputs, image_batch, load_image
from sdk.preprocess.images import load_photo
from sdk.preprocess.sources import ImageSource

GATE = ("astronaut", "cat", "coins", "bricks", "retina", "gravel", "cell", "text")
CALIBRATION = ("rocket", "coffee", "camera", "tissue", "grass", "galaxies", "clock", "horse")
MAX_CALIBRATION_PHOTOS = 64

_GATE_GLYPHS = "Ag3k&?Rx"
_CALIBRATION_GLYPHS = "BEHMQSWaefjmrtz2457@#%"

GATE_TEXTS = (
    "a dog",
    "Two children play football on a wet street.",
    "the red door of an old stone church",
    "a bowl of tomato soup with bread and butter",
    "ein gelbes Fahrrad vor einem Laden",
    "雪の中を走る電車",
    "blue running shoes, size 42",
    "A woman in a green coat waits under an umbrella while a bus passes behind her at night.",
)
CALIBRATION_TEXTS = (
    "cat",
    "a man",
    "the sky",
    "A black and white bird sits on a wooden fence.",
    "Three people are climbing a rocky hill above the sea.",
    "a little girl in a pink dress jumps into a swimming pool",
    "a plate of fried rice with egg, onion and peas",
    "stainless steel kettle 1.7 l",
    "a screenshot of a table with numbers",
    "un cheval brun dans un champ",
    "una playa al atardecer con dos barcos",
    "старый мост через реку",
    "一只在沙发上睡觉的猫",
    "a crowd watches a band on a stage lit in purple",
    "close-up of a scratched circuit board",
    "An old man with a white beard and a straw hat sells oranges, lemons and flowers from a cart "
    "at the corner of a busy market, while two boys on bicycles stop to look and a brown dog "
    "sleeps in the shade beneath it.",
)


def sample_path(name: str) -> Path:
    return Path(__file__).with_name("photos") / f"{name}.jpg"


def gate_images(settings: ImageSettings) -> Arrays:
    samples = _glyphs(_GATE_GLYPHS) if settings.drawings else map(sample_path, GATE)
    return {"image": image_batch(settings, [load_image(settings, sample) for sample in samples])}


def calibration_inputs(
    bundle: Bundle, graph: Graph, folder: Path | None, say: Callable[[str], None]
) -> Arrays:
    """Images spread evenly over `folder`, or the samples. A text tower always takes the samples."""
    if "image" not in graph.inputs:
        return sample_texts(bundle, CALIBRATION_TEXTS)
    settings = bundle.manifest.settings
    samples: Iterable[ImageSource] = _sample_photos()
    if folder is not None:
        paths = list(image_files(folder)) if folder.is_dir() else []
        samples = paths[:: max(1, -(-len(paths) // MAX_CALIBRATION_PHOTOS))]
    elif settings.drawings:
        samples = _glyphs(_CALIBRATION_GLYPHS)
    images = []
    for sample in samples:
        try:
            images.append(load_image(settings, sample))
        except ImageError as error:
            say(f"left out {error}")
    if not images:
        raise InputError(f"{folder} holds no readable photos; calibrate on a folder that does")
    return {"image": image_batch(settings, images)}


def sample_texts(bundle: Bundle, texts: Sequence[str]) -> Arrays:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a short-context model truncates some
        return TextInputs(bundle)(texts)


def _sample_photos() -> Iterator[Image.Image]:
    """Each calibration photo, then a close-up crop of each."""
    whole = [load_photo(sample_path(name)).pixels for name in CALIBRATION]
    yield from whole
    for image in whole:
        yield image.crop(tuple(np.multiply(image.size * 2, (0.3, 0.2, 0.8, 0.7))))


def _glyphs(characters: str) -> Iterator[Image.Image]:
    font = ImageFont.load_default(80)
    for character in characters:
        sheet = Image.new("L", (128, 128), 255)
        ImageDraw.Draw(sheet).text((24, 12), character, font=font)
        yield sheet
