"""The one image loader: any source in, upright 8-bit sRGB out."""

from __future__ import annotations

import contextlib
import hashlib
import io
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import IO, TypeAlias

import cv2
import numpy as np
from PIL import Image

from sdk._util.timing import stage
from sdk.errors import ImageError, InputError
from sdk.preprocess import decoding
from sdk.preprocess.colour_spaces import HEADER_BYTES, ColourSpace
from sdk.preprocess.flattening import WHITE, Flattening
from sdk.preprocess.sources import (
    ImageSource,
    as_bytes,
    check_source,
    describe,
    in_rgb,
)

Box: TypeAlias = tuple[float, float, float, float]

_DECODE_MARGIN = 1.5  # decode this much larger, so that the final resize decides the quality
_RESAMPLE = "bicubic"
_REDUCING_GAP = 3.0
# Everything besides a model's own settings that affects its input. Fingerprints include it.
PREPROCESSING = {
    "decode_margin": _DECODE_MARGIN,
    "resample": _RESAMPLE,
    "reducing_gap": _REDUCING_GAP,
    "background": WHITE,
}

MIN_STRIP_ASPECT, MAX_STRIP_SIDE = 2.5, 8192
_LARGE_ARRAY = 2_000_000  # pixels, from which OpenCV halves an array before Pillow sees it
_WHOLE_PIXELS, _BAND_PIXELS = 52_000_000, 2_000_000  # a larger image is converted in bands
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Photo:
    """A crop of an upright image, possibly downscaled, with its position in the original."""

    pixels: Image.Image
    box: Box  # what `pixels` shows, in pixels of the upright original
    # Before conversion to sRGB. The digest is of these, so that colour management cannot change it.
    unconverted: Image.Image | None = field(default=None, repr=False)

    @stage("resize")
    def resize_square(
        self, side: int, resample: str = _RESAMPLE, crop_from: int = 0, rounds: bool = False
    ) -> np.ndarray:
        """(side, side, 3) uint8, antialiased: squashed, or cropped as `ImageSettings` says."""
        size, box = np.array(self.pixels.size), None
        if crop_from:
            resized = size * crop_from // size.min()
            corner = (np.round if rounds else np.floor)((resized - side) / 2)
            box = tuple((np.array([corner, corner + side]) * size / resized).ravel().tolist())
        return np.asarray(self.pixels.resize((side, side), Image.Resampling[resample.upper()], box))

    @property
    def original_size(self) -> tuple[int, int]:
        """The crop's width and height before downscaling."""
        x0, y0, x1, y1 = self.box
        return int(x1 - x0), int(y1 - y0)

    def digest(self) -> str:
        pixels = (self.unconverted or self.pixels).tobytes()
        return hashlib.sha256(f"{self.original_size}".encode() + pixels).hexdigest()

    def jpeg(self) -> bytes:
        file = io.BytesIO()
        self.pixels.save(file, "JPEG", quality=90, comment=b"")
        return file.getvalue()

    def to_original(self, points: np.ndarray) -> np.ndarray:
        """Map (n, 2) points from `pixels` to the upright original."""
        x0, y0, x1, y1 = self.box
        return points / self.pixels.size * (x1 - x0, y1 - y0) + (x0, y0)


@dataclass(frozen=True)
class _Reduction:
    max_side: int | None
    square_side: int | None
    max_pixels: int | None
    keep_strips: bool

    def scales(self, region: Box) -> tuple[float, float]:
        """The final scale, and the scale at which the photo is kept until its final resize."""
        shortest, longest = sorted([region[2] - region[0], region[3] - region[1]])
        if self.square_side:
            scale = min(1.0, self.square_side / shortest)
            return scale, min(1.0, 2 ** math.ceil(math.log2(scale * _DECODE_MARGIN)))
        max_side, max_pixels = self.max_side or longest, self.max_pixels or math.inf
        if self.keep_strips and longest > MIN_STRIP_ASPECT * shortest:
            max_side, max_pixels = MAX_STRIP_SIDE, max_side * max_side
        scale = min(1.0, max_side / longest, math.sqrt(max_pixels / (shortest * longest)))
        return scale, scale


@stage("decode")
def load_photo(
    source: ImageSource,
    *,
    max_side: int | None = None,
    square_side: int | None = None,
    max_pixels: int | None = None,
    keep_strips: bool = False,
    box: Sequence[float] | None = None,
    background: int | None = None,
    exact: bool = False,
) -> Photo:
    """Decode `source`, apply its EXIF orientation, crop it to `box`, and downscale it.

    The longer side is reduced to `max_side`, and the area to `max_pixels`. With `keep_strips`, a
    strip or panorama instead keeps the area that a square one would. If the caller will
    resize it to a square, `square_side` is that square's side, and the image is only reduced by
    powers of two, staying larger than the square. Transparency is composited onto `background`:
    by default white, or black behind white artwork. With `exact`, a large array gives the very
    pixels of a lossless file, and so its digest, at several times the cost.
    """
    name, reduction = describe(source), _Reduction(max_side, square_side, max_pixels, keep_strips)
    check_source(source, name)
    try:
        if isinstance(source, np.ndarray):
            return _from_array(source, reduction, box, background, exact)
        if isinstance(source, Image.Image):
            decoding.check_size(source.size, name)
            return _from_image(source, reduction, box, background)
        with contextlib.ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                file = decoding.open_file(source, stack)
            else:
                file = io.BytesIO(as_bytes(source))
            return _from_file(file, name, reduction, box, background)
    except InputError:
        raise
    except Exception as error:  # decoders raise anything from OSError to SyntaxError on bad data
        cause = getattr(error, "strerror", None) or f"damaged or cut off ({error})"
        raise ImageError(name, cause) from error


def _from_array(
    array: np.ndarray,
    reduction: _Reduction,
    box: Sequence[float] | None,
    background: int | None,
    exact: bool,
) -> Photo:
    size = array.shape[1], array.shape[0]
    decoding.check_size(size, describe(array))
    array, region = in_rgb(array, "rgb"), _clip(box, size)
    if array.shape[2:] == (4,) and np.ptp(array[..., 3]) == 0:  # opaque, or a BGRx's padding
        array = cv2.cvtColor(array, cv2.COLOR_RGBA2RGB)
    step, needed = 1, reduction.scales(region)[0] * _DECODE_MARGIN
    if math.prod(size) >= _LARGE_ARRAY and array.shape[2:] != (4,) and not exact:
        while 2 * step * needed <= 1 and min(array.shape[:2]) > 1:
            down, across = (side % 2 for side in array.shape[:2])
            if down or across:
                array = cv2.copyMakeBorder(array, 0, down, 0, across, cv2.BORDER_REPLICATE)
            array, step = cv2.resize(array, None, None, 0.5, 0.5, cv2.INTER_AREA), 2 * step
    image = Image.fromarray(array)
    flat, extent = Flattening.of(image, background)(image), (size[0] / step, size[1] / step)
    return Photo(_crop_and_resize(flat, extent, size, region, reduction.scales(region)[1]), region)


def _from_file(
    file: IO[bytes],
    name: str,
    reduction: _Reduction,
    box: Sequence[float] | None,
    background: int | None,
) -> Photo:
    header = file.read(HEADER_BYTES)
    file.seek(0)
    image = decoding.identify(file, name)
    decoding.check_size(image.size, name, decoding.pixel_limit(image))
    try:
        return _from_image(image, reduction, box, background, header)
    except OSError:
        if image.format not in ("JPEG", "MPO") or not (ended := decoding.with_end_marker(file)):
            raise
    return _from_image(decoding.identify(ended, name), reduction, box, background, header)


def _from_image(
    image: Image.Image,
    reduction: _Reduction,
    box: Sequence[float] | None,
    background: int | None,
    header: bytes = b"",
) -> Photo:
    """With a `header`, the image is ours, and may be changed."""
    if image.format not in ("JPEG", "MPO"):
        image.load()  # first, since a PNG's EXIF may follow its pixels, and a TIFF turns itself
    turn = decoding.orientation(image)
    size = (image.height, image.width) if turn in (5, 6, 7, 8) else image.size
    region = _clip(box, size)
    target_scale, scale = reduction.scales(region)
    if header:  # JPEGs decode far faster at 1/2, 1/4 or 1/8
        width, height = (math.ceil(side * target_scale * _DECODE_MARGIN) for side in image.size)
        image.draft(None, (width, height))
    image.load()

    def resized(convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
        step = max(image.size) / max(size) / scale
        converted, extent = _converted(image, convert, step)
        if turn in _TO_UPRIGHT:
            converted = converted.transpose(_TO_UPRIGHT[turn])
            extent = converted.size
        return _crop_and_resize(converted, extent, size, region, scale)

    space, pixels = ColourSpace.of(image, header), resized(Flattening.of(image, background))
    is_cmyk = space.takes_cmyk and image.mode == "CMYK"
    shown = space.to_srgb(resized(lambda band: band) if is_cmyk else pixels)
    return Photo(shown, region, None if shown is pixels else pixels)


def _converted(
    image: Image.Image, convert: Callable[[Image.Image], Image.Image], step: float
) -> tuple[Image.Image, tuple[float, float]]:
    """The image, and the extent of its pixels. `step` of them will become one.

    A very large image is converted and reduced band by band, since each whole copy of it would
    take up to a gigabyte.
    """
    width, height = image.size
    if width * height <= _WHOLE_PIXELS:
        return convert(image), image.size
    factor = max(int(step / _REDUCING_GAP), min(int(step), 2), 1)
    rows = max(_BAND_PIXELS // (width * factor), 1) * factor
    size = math.ceil(width / factor), math.ceil(height / factor)
    reduced = Image.new(convert(image.crop((0, 0, 1, 1))).mode, size)
    for top in range(0, height, rows):
        band = convert(image.crop((0, top, width, min(top + rows, height))))
        reduced.paste(band.reduce(factor), (0, top // factor))
    return reduced, (width / factor, height / factor)


def _clip(box: Sequence[float] | None, size: tuple[int, int]) -> Box:
    if box is None:
        return (0, 0, *size)
    try:
        x0, y0, x1, y1 = np.clip(np.asarray(box, float), 0, size * 2).tolist()
    except (TypeError, ValueError):
        raise InputError(f"box={box!r} is not four numbers (x0, y0, x1, y1)") from None
    if not (x1 - x0 >= 1 and y1 - y0 >= 1):
        raise InputError(
            f"box={box!r} holds no pixel of the {size[0]} x {size[1]} image; "
            "give (x0, y0, x1, y1) in pixels of the upright image"
        )
    return x0, y0, x1, y1


@stage("resize")
def _crop_and_resize(
    image: Image.Image,
    extent: tuple[float, float],
    size: tuple[int, int],
    region: Box,
    scale: float,
) -> Image.Image:
    """`image` shows an original of this `size` from (0, 0) to `extent`."""
    x0, y0, x1, y1 = region
    target = max(1, round((x1 - x0) * scale)), max(1, round((y1 - y0) * scale))
    width, height = extent
    decoded = (
        min(x0 * width / size[0], image.width),
        min(y0 * height / size[1], image.height),
        min(x1 * width / size[0], image.width),
        min(y1 * height / size[1], image.height),
    )
    return image.resize(target, Image.Resampling[_RESAMPLE.upper()], decoded, _REDUCING_GAP)
