"""Local features from RootSIFT or from the network, and the compact form in which they are kept."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from PIL import Image

from sdk.bundle import Arrays
from sdk.codebook import Bag, Codebook, aggregate
from sdk.geometry import LocalFeatures, Rules
from sdk.images import Photo
from sdk.screening import QueryWords, votes, worth_checking
from sdk.timing import stage

STORED_POINTS = 1100  # keeps an image's features, inverted file included, under 32 kB
QUERY_POINTS = 1500
# OpenCV's SIFT doubles its input, which is finer than its first blur needs. With image and blur
# reduced alike, it finds points of the same sizes in 60% of the time.
STORED_SAMPLING = 0.75
_SMALLEST_SIDE = 32  # below it, an image has no local features
_SIGMA = 1.6  # SIFT's first blur
_LEAST_CONTRAST = 3.0  # grey levels around a cell of the network
_WORDS_PER_QUERY_POINT = 5
_FULL_SCALE = 65535
_LOG_SCALE_STEPS = 32
_FRAME_STEPS = np.array([2 * np.pi / 256, 1 / _LOG_SCALE_STEPS], np.float32)


@dataclass(frozen=True)
class Kind:
    source: str  # also the name of its codebook
    rules: Rules
    fields: tuple[tuple[str, str, tuple[int, ...]], ...]  # stored beside position and code

    @functools.cached_property
    def record(self) -> np.dtype:
        common = [("position", "<u2", (2,)), ("word", "<u2"), ("signature", "<u8")]
        return np.dtype([*common, *self.fields])

    def bag(self, packed: bytes) -> Bag:
        records = np.frombuffer(packed, self.record)
        return aggregate(records["word"], records["signature"])


KINDS = {
    "rootsift": Kind("rootsift", Rules(0.95, 0.0125, 4, 12, 0.05), (("frame", "u1", (2,)),)),
    "delg": Kind("delg", Rules(0.95, 0.05, 16, 30, 0.1), (("descriptor", "i1", (128,)),)),
    "delg-binary": Kind("delg", Rules(0.95, 0.05, 16, 30, 0.1), (("bits", "u1", (16,)),)),
}


def unit_rows(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32, copy=False)
    return rows / np.sqrt(np.einsum("...i,...i->...", rows, rows) + np.float32(1e-12))[..., None]


@stage("local features")
def root_sift(photo: Photo, count: int, sampling: float = 1.0) -> LocalFeatures:
    """The `count` strongest points, strongest first."""
    points: Sequence[cv2.KeyPoint] = ()
    width, height = (math.ceil(side * sampling) for side in photo.pixels.size)
    if min(photo.pixels.size) >= _SMALLEST_SIDE:
        grey = photo.pixels.convert("L").resize((width, height), Image.Resampling.LANCZOS)
        # Half of OpenCV's default contrast, or dim and blurred photos get too few points.
        detector = cv2.SIFT.create(count, contrastThreshold=0.02, sigma=_SIGMA * sampling)
        points, raw = detector.detectAndCompute(np.asarray(grey), None)
    if not points:
        raw = np.zeros((0, 128), np.float32)
    table = np.array([(*p.pt, p.angle, p.size, p.response) for p in points]).reshape(-1, 5)
    order = np.lexsort((*table.T[:3], -table[:, 4]))[:count]
    table, raw = table[order], raw[order]
    centred = table[:, :2] + 0.25  # half a pixel to its centre, less SIFT's own bias
    return LocalFeatures(
        size=photo.pixels.size,
        positions=centred / (width, height) * photo.pixels.size,
        descriptors=unit_rows(np.sqrt(raw)),
        frames=np.column_stack([np.radians(table[:, 2]), np.log(table[:, 3] / sampling)]),
    )


@stage("local features")
def attentive(
    photo: Photo, pixels: np.ndarray, outputs: Arrays, threshold: float, turns: int = 0
) -> LocalFeatures:
    """The network's features for `pixels`, which show `photo` after `np.rot90(..., turns)`."""
    positions, side = outputs["positions"], len(pixels)
    # A blank cell's descriptor tells only where it is, so any two blank images would match.
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    grey -= cv2.GaussianBlur(grey, (0, 0), side / 64)
    variance = cv2.blur(grey * grey, (side // 12, side // 12))
    x, y = np.minimum(positions * side, side - 1).astype(int).T
    keep = (outputs["attention"] >= threshold) & (variance[y, x] >= _LEAST_CONTRAST**2)
    keep &= min(photo.pixels.size) >= _SMALLEST_SIDE
    for _ in range(turns):
        positions = np.column_stack([1 - positions[:, 1], positions[:, 0]])
    size = photo.pixels.size
    return LocalFeatures(size, positions[keep] * size, outputs["descriptors"][keep])


class LocalCoder:
    """Packs one kind of local features, and puts a query's into the same space."""

    def __init__(self, kind: Kind, codebook: Codebook) -> None:
        self.kind, self._codebook = kind, codebook
        self._field = kind.fields[0][0]

    @stage("local features")
    def pack(self, features: LocalFeatures) -> tuple[bytes, Bag]:
        descriptors = features.descriptors
        records = np.zeros(len(descriptors), self.kind.record)
        records["position"] = np.rint((features.positions / features.size).clip(0, 1) * _FULL_SCALE)
        words, signatures = self._codebook.encode(self._codebook.project(descriptors))
        records["word"], records["signature"] = words, signatures
        if features.frames is not None:
            angle, scale = features.frames.T
            records["frame"][:, 0] = np.rint(angle / (2 * np.pi) * 256) % 256
            records["frame"][:, 1] = np.rint(scale * _LOG_SCALE_STEPS).clip(0, 255)
        elif self._field == "bits":
            records["bits"] = np.packbits(descriptors > 0, axis=1)
        else:
            peaks = np.abs(descriptors).max(axis=1, keepdims=True, initial=1e-12)
            records["descriptor"] = np.rint(descriptors / peaks * 127)
        return records.tobytes(), aggregate(words, signatures)

    def unpack(self, data: bytes, size: tuple[int, int]) -> LocalFeatures:
        records = np.frombuffer(data, self.kind.record)
        frames = None
        if self._field == "frame":
            descriptors = self._codebook.decode(records["word"], records["signature"])
            frames = records["frame"] * _FRAME_STEPS
        elif self._field == "bits":
            descriptors = np.unpackbits(records["bits"], axis=1) - np.float32(0.5)
        else:
            descriptors = records["descriptor"]
        positions = records["position"] / _FULL_SCALE * size
        return LocalFeatures(size, positions, unit_rows(descriptors), frames)

    @stage("local features")
    def for_query(
        self, views: list[LocalFeatures]
    ) -> tuple[list[LocalFeatures], Bag, QueryWords | None]:
        """A query is not quantised, and looks up several words for each point."""
        projected = [self._codebook.project(view.descriptors) for view in views]
        coded = self._codebook.encode(np.vstack(projected), _WORDS_PER_QUERY_POINT)
        if (frames := views[0].frames) is None:
            return views, aggregate(*coded), None
        words = QueryWords(*coded, np.repeat(frames, _WORDS_PER_QUERY_POINT, axis=0))
        return [replace(views[0], descriptors=unit_rows(projected[0]))], aggregate(*coded), words

    def promising(self, query: QueryWords | None, packed: Sequence[bytes]) -> list[int]:
        """The places of the candidates to check. Features with no frames cannot be screened."""
        if query is None or not packed:
            return list(range(len(packed)))
        records = np.frombuffer(b"".join(packed), self.kind.record)
        sizes = [len(data) // records.itemsize for data in packed]
        frames = records["frame"] * _FRAME_STEPS
        counted = votes(query, records["word"], records["signature"], frames, sizes)
        return worth_checking(counted).tolist()
