"""An image's local features, from any extractor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MIN_IMAGE_SIDE = 32  # a smaller image has no local features


@dataclass(frozen=True)
class LocalFeatures:
    """Keypoints and their descriptors, strongest first."""

    size: tuple[int, int]  # width and height of the image that the positions refer to
    positions: np.ndarray  # (n, 2) x and y; the image spans (0, 0) to `size`
    descriptors: np.ndarray  # (n, d) float32, unit rows
    angle_scale: np.ndarray | None = None  # (n, 2) orientation in radians and log of the size

    def __len__(self) -> int:
        return len(self.positions)

    def strongest(self, count: int) -> LocalFeatures:
        return self.subset(slice(count))

    def subset(self, rows: np.ndarray | slice) -> LocalFeatures:
        angle_scale = None if self.angle_scale is None else self.angle_scale[rows]
        return LocalFeatures(self.size, self.positions[rows], self.descriptors[rows], angle_scale)


@dataclass(frozen=True)
class QuantisedFeatures:
    """Local features with their nearest visual words, the nearest first."""

    features: LocalFeatures
    projected: np.ndarray  # (n, 64) the descriptors in the codebook's space, as unit rows
    words: np.ndarray  # (n, k) uint16
    signatures: np.ndarray  # (n, k) uint64, one for each word
