"""Labelled outlines, drawn on a picture or on a video's frames."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click
import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from embedx.output.terminal import printable
from sdk import Hit

_COLOURS = "#00e070", "#ff4fd8", "#00c8ff", "#ffd400", "#ff7a30", "#b48cff"


def draw_outlines(picture: Image.Image, hits: Sequence[Hit], names: Sequence[str]) -> Image.Image:
    """Draws on `picture`, which is the query at its own size. One id always has one colour."""
    draw, unit = ImageDraw.Draw(picture), max(max(picture.size) // 400, 2)
    for hit, name in zip(hits, names, strict=True):
        assert hit.outline and hit.box
        colour = _COLOURS[zlib.crc32(hit.id.encode(errors="replace")) % len(_COLOURS)]
        draw.line([*hit.outline, hit.outline[0]], colour, unit, "curve")
        label = printable(name if hit.track is None else f"{hit.track}: {name}")
        x0, _, x1, _ = hit.box
        font = ImageFont.load_default(np.clip(1.8 * (x1 - x0) / len(label), 9, 8 * unit))
        x, y = min(hit.outline, key=sum)  # the corner at the top left, however it is turned
        place = max(x, 0) + unit, max(y, 0) + unit
        draw.rectangle(draw.textbbox(place, label, font, stroke_width=2), "black")
        draw.text(place, label, colour, font)
    return picture


@contextlib.contextmanager
def video_writer(path: Path, fps: float) -> Iterator[Callable[[Image.Image], None]]:
    """Gives a function that adds a frame. `path` is replaced only by a finished video."""
    partial, writer = path.with_name(f".partial.{path.name}"), cv2.VideoWriter()

    def write(frame: Image.Image) -> None:
        codec = cv2.VideoWriter.fourcc(*("MJPG" if path.suffix.lower() == ".avi" else "mp4v"))
        if not writer.isOpened() and not writer.open(
            str(partial.absolute()), codec, fps, frame.size
        ):
            raise click.ClickException(f"cannot write {path}; check that its folder is writable")
        writer.write(cv2.cvtColor(np.asarray(frame), cv2.COLOR_RGB2BGR))

    try:
        yield write
        writer.release()
        partial.replace(path)
    finally:
        writer.release()
        partial.unlink(missing_ok=True)
