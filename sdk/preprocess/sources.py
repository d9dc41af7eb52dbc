"""What callers may pass as an image: a path, bytes, an open file, a PIL image or an array."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import IO, Any, Literal, TypeAlias, get_args

import cv2
import numpy as np
from PIL import Image

from sdk.errors import ImageError, InputError

ImageSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | IO[bytes] | Image.Image | np.ndarray
)
Channels: TypeAlias = Literal["rgb", "bgr"]

_TO_RGB = {3: cv2.COLOR_BGR2RGB, 4: cv2.COLOR_BGRA2RGBA}


def checked_channels(channels: Channels) -> Channels:
    if channels not in get_args(Channels):
        raise InputError(f"channels={channels!r}: pass 'rgb', or 'bgr' for OpenCV's frames")
    return channels


def is_file_object(source: object) -> bool:
    return callable(getattr(source, "read", None))


def is_one_image(images: object) -> bool:
    """Whether an argument that takes several images was given one. A 4-D array is several."""
    if isinstance(images, np.ndarray):
        return images.ndim != 4
    is_sequence = isinstance(images, str | bytes | bytearray)
    return is_sequence or is_file_object(images) or not isinstance(images, Iterable)


def is_in_memory(source: object) -> bool:
    """Whether the caller can still modify or close `source`, so that it must be read at once."""
    return isinstance(source, np.ndarray | Image.Image | bytearray) or is_file_object(source)


def describe(source: object) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return f"<{type(source).__name__}>"


def check_source(source: object, name: str) -> None:
    """Reject a wrong type, dtype or shape: a mistake in the calling program, not a bad file."""
    if isinstance(source, np.ndarray):
        is_picture = source.ndim == 2 or (source.ndim == 3 and source.shape[2] in (1, 3, 4))
        if source.dtype != np.uint8 or not is_picture:
            raise ImageError(
                name,
                f"an array of dtype {source.dtype} and shape {source.shape}; pass uint8 from 0 to "
                "255, of shape (height, width), or (height, width, 1, 3 or 4 channels)",
            )
    elif not (isinstance(source, str | os.PathLike | bytes) or is_in_memory(source)):
        raise ImageError(
            name,
            f"a {type(source).__name__} is not an image; "
            "pass a path, bytes, an open file, a PIL image or a uint8 array",
        )


def as_bytes(file: Any) -> bytes:
    """An open file is read from its start, since an upload just written stands at its end."""
    if isinstance(file, bytes | bytearray):
        return bytes(file)
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        data = file.read()
    except (OSError, ValueError) as error:  # closed, or opened as text
        raise ImageError(
            describe(file), f"{error}; pass a file that is open in mode 'rb'"
        ) from error
    if not isinstance(data, bytes | bytearray):
        raise ImageError(describe(file), "it gives no bytes; pass a file that is open in mode 'rb'")
    return bytes(data)


def in_rgb(source: Any, channels: Channels) -> Any:
    """An array in RGB order and with its rows in one piece. Any other source as it is."""
    if not isinstance(source, np.ndarray):
        return source
    check_source(source, describe(source))
    if source.ndim == 2 or source.shape[2] == 1:
        return np.ascontiguousarray(source.reshape(source.shape[:2]))
    swap = channels == "bgr"
    if source.shape[2] == 3 and source.strides[2] < 0:  # `frame[..., ::-1]`, which copies slowly
        source, swap = source[..., ::-1], not swap
    if swap and source.size:
        return cv2.cvtColor(source, _TO_RGB[source.shape[2]])
    return np.ascontiguousarray(source)
