"""A network's input from an image or a text. The runtime and export both make it here."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image

from sdk._util.arrays import Arrays, from_fp16
from sdk.bundle.layout import TABLE_FILE, TOKENIZER_FILE
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import EmbeddingSettings, ImageSettings
from sdk.preprocess.drawings import load_strokes, reduced
from sdk.preprocess.images import Photo, load_photo
from sdk.preprocess.sources import Channels, ImageSource, in_rgb
from sdk.preprocess.text import Tokeniser


def load_image(
    settings: ImageSettings,
    source: ImageSource | Photo,
    box: Sequence[float] | None = None,
    *,
    channels: Channels = "rgb",
    exact: bool = False,
) -> Photo:
    """Decode `source` at the size that this model works at. A `Photo` is ready as it is."""
    if isinstance(source, Photo):
        return source
    pixels: ImageSource = in_rgb(source, channels)
    if settings.drawings:
        strokes = Image.fromarray(load_strokes(pixels))
        return Photo(strokes, (0, 0, *strokes.size))
    if settings.uses_working_side:
        return load_photo(
            pixels, max_side=settings.working_side, keep_strips=True, box=box, exact=exact
        )
    return load_photo(pixels, square_side=settings.image_side, box=box)


def image_batch(settings: ImageSettings, photos: Sequence[Photo]) -> np.ndarray:
    """What an image graph takes as `image`: uint8 squares, one for each photo."""
    side = settings.image_side
    if settings.drawings:
        return np.stack([reduced(np.asarray(photo.pixels), side) for photo in photos])
    return np.stack(
        [
            photo.resize_square(side, settings.resample, settings.crop_from, settings.crop_rounds)
            for photo in photos
        ]
    )


class TextInputs:
    """Looks tokens up in the embedding table, which stays in its file, in FP16."""

    def __init__(self, bundle: Bundle) -> None:
        settings = bundle.manifest.settings_as(EmbeddingSettings)
        self.tokeniser = Tokeniser(bundle.read(TOKENIZER_FILE), settings.length, settings.lines)
        self._table, self._masked = bundle.mapped(TABLE_FILE), settings.masked

    def __call__(self, texts: Sequence[str]) -> Arrays:
        ids, mask = self.tokeniser.encode(texts)
        inputs = {"tokens": from_fp16(self._table[ids])}
        return inputs | {"mask": mask} if self._masked else inputs
