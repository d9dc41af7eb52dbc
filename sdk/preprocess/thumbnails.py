"""The small JPEG that is kept of each image, for comparing its appearance with a query's."""

from __future__ import annotations

import cv2
import numpy as np

from sdk._util.timing import stage
from sdk.preprocess.images import Photo

THUMBNAIL_PIXELS = 224 * 224  # at most, in any shape
MAX_THUMBNAIL_BYTES = 8_000
_BEST_QUALITY, _QUALITIES = 85, (70, 50, 30, 10)
_LEAST_GROWTH = 1.2  # of a JPEG, from the first of those qualities to the best


@stage("resize")
def encode_thumbnail(photo: Photo) -> bytes:
    """At the best quality that fits `MAX_THUMBNAIL_BYTES`, or else the worst."""
    width, height = photo.pixels.size
    scale = min(1.0, (THUMBNAIL_PIXELS / (width * height)) ** 0.5)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    small = cv2.resize(np.asarray(photo.pixels), size, interpolation=cv2.INTER_AREA)
    small = cv2.cvtColor(small, cv2.COLOR_RGB2BGR)
    for quality in _QUALITIES:
        if len(jpeg := _encode(small, quality)) <= MAX_THUMBNAIL_BYTES:
            break
    # Few photos fit at the best quality, so it is tried last.
    if quality == _QUALITIES[0] and _LEAST_GROWTH * len(jpeg) <= MAX_THUMBNAIL_BYTES:
        best = _encode(small, _BEST_QUALITY)
        return best if len(best) <= MAX_THUMBNAIL_BYTES else jpeg
    return jpeg


def decode_thumbnail(jpeg: bytes | None) -> np.ndarray | None:
    """(height, width, 3) uint8 RGB. None if there is none, or it is damaged."""
    pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR) if jpeg else None
    return None if pixels is None else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _encode(bgr: np.ndarray, quality: int) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    return cv2.imencode(".jpg", bgr, options)[1].tobytes()
