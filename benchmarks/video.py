"""Reading a video file, frame by frame."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from sdk.errors import InputError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".wmv")
_MIN_DURATION = 0.9  # of what the header states, which some containers only estimate
_REMEDY = "copy it again, or convert it to MP4"


class Video:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"there is no file {path}; pass a picture or a video")
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # the errors below say it plainly
        self._path, self._capture = path, cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
        if not self._capture.isOpened():
            raise InputError(f"{path} is damaged, or is not a video that OpenCV reads; {_REMEDY}")
        self.fps = self._capture.get(cv2.CAP_PROP_FPS) or 30.0
        self.count = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Frames in BGR. A video that ends early raises an error after its last good frame."""
        read, seconds = 0, 0.0
        try:
            while (frame := self._capture.read()[1]) is not None:
                read, seconds = read + 1, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                yield frame
        finally:
            self._capture.release()
        if not read or max(read, seconds * self.fps + 1) < _MIN_DURATION * self.count:
            raise InputError(
                f"{self._path} is damaged or cut off: {read} of its {self.count} frames could be "
                f"read; {_REMEDY}"
            )
