"""Converting to sRGB as a viewer would: by an ICC profile, or by the code points of ITU-T H.273."""

from __future__ import annotations

import functools
import io
import re
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageCms

_PQ, _HLG = 16, 18  # transfer characteristics
# Linear light to sRGB's primaries, from BT.2020's and Display P3's.
_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_REFERENCE_WHITE, _HLG_PEAK = 203, 1000  # cd/m², as in ITU-R BT.2408
_KNEE = 0.75  # above which highlights are compressed
_PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
# Pillow reports neither AVIF's colour box nor PNG's chunk.
_CODE_POINTS = re.compile(rb"colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.DOTALL)
HEADER_BYTES = 16_384


@dataclass(frozen=True)
class ColourSpace:
    profile: bytes | None = None
    primaries: int = 1
    transfer: int = 13
    gamma: float | None = None  # a PNG's

    @classmethod
    def of(cls, image: Image.Image, header: bytes) -> ColourSpace:
        """`header` is the start of the image's file, if it has one."""
        info, primaries, transfer = image.info, 1, 13
        if nclx := info.get("nclx_profile"):
            primaries, transfer = nclx["color_primaries"], nclx["transfer_characteristics"]
        elif image.format in ("AVIF", "PNG") and (found := _CODE_POINTS.search(header)):
            primaries, transfer = b"".join(found.groups(b""))
        profile = None if transfer in (_PQ, _HLG) else info.get("icc_profile")
        gamma = None if "srgb" in info else info.get("gamma")
        return cls(profile if isinstance(profile, bytes) else None, primaries, transfer, gamma)

    @property
    def takes_cmyk(self) -> bool:
        return self.profile is not None and self.profile[16:20] == b"CMYK"

    def to_srgb(self, image: Image.Image) -> Image.Image:
        """`image` is in RGB, or in CMYK if `takes_cmyk`."""
        if self.profile:
            transform = _transform(self.profile)
            if transform and (image.mode == "CMYK") == self.takes_cmyk:
                return transform.apply(image.convert(transform.input_mode))
        elif self.transfer in (_PQ, _HLG) or self.primaries in _TO_SRGB:
            return Image.fromarray(self._by_code_points(np.asarray(image)))
        elif self.gamma and abs(self.gamma * 2.2 - 1) > 0.05:
            levels = _encode_srgb((np.arange(256) / 255) ** (1 / self.gamma))
            return image.point(levels.tolist() * 3)
        return image if image.mode == "RGB" else image.convert("RGB")

    def _by_code_points(self, pixels: np.ndarray) -> np.ndarray:
        light = _linear_levels(self.transfer)[pixels]
        if self.primaries in _TO_SRGB:
            light = (light @ np.array(_TO_SRGB[self.primaries], np.float32).T).clip(0)
        if self.transfer in (_PQ, _HLG):  # on the brightest channel, which keeps the hue
            peak = np.maximum(light.max(axis=2, keepdims=True), _KNEE)
            light *= (_KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))) / peak
        return _encode_srgb(light)


@functools.lru_cache(8)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is unusable, which viewers ignore too, or that is sRGB's."""
    try:
        mode = _PROFILE_MODES[profile[16:20]]
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
        # No cache, since threads share the transform.
        transform = ImageCms.ImageCmsTransform(
            source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (KeyError, OSError, ValueError):
        return None
    cube = Image.fromarray((np.indices((6, 6, 6)).reshape(3, -1, 1).T * 51).astype(np.uint8))
    change = np.asarray(transform.apply(cube.convert(mode)), int) - np.asarray(cube)
    return transform if np.abs(change).max() > 2 else None


def _linear_levels(transfer: int) -> np.ndarray:
    """The light of each 8-bit level, with 1 for diffuse white."""
    signal = np.arange(256, dtype=np.float32) / 255
    if transfer == _PQ:  # SMPTE ST 2084
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        return 10_000 / _REFERENCE_WHITE * ratio ** (1 / 0.1593017578125)
    if transfer == _HLG:  # ITU-R BT.2100
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return _HLG_PEAK / _REFERENCE_WHITE * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _encode_srgb(light: np.ndarray) -> np.ndarray:
    light = light.clip(0, 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(255 * signal).astype(np.uint8)
