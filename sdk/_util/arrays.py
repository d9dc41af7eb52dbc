"""Small array operations that numpy lacks."""

from __future__ import annotations

import cv2
import numpy as np

Arrays = dict[str, np.ndarray]  # by name
_CV_SCALAR = 4  # OpenCV may take an array of up to this many values for a scalar


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """L2-normalised along the last axis, as float32."""
    rows = rows.astype(np.float32, copy=False)
    return rows / np.sqrt(np.einsum("...i,...i->...", rows, rows) + np.float32(1e-12))[..., None]


def from_fp16(halves: np.ndarray) -> np.ndarray:
    """`astype(np.float32)` in OpenCV's SIMD code, which on x86 is some 20 times as fast."""
    if halves.size <= _CV_SCALAR:
        return halves.astype(np.float32)
    row = np.ascontiguousarray(halves, np.float16).reshape(1, -1)
    if hasattr(cv2, "convertFp16"):  # OpenCV 4, whose arithmetic takes no FP16
        return cv2.convertFp16(row.view(np.int16)).reshape(halves.shape)
    return cv2.multiply(row, np.ones(1), dtype=cv2.CV_32F).reshape(halves.shape)


def padded(rows: np.ndarray, count: int) -> np.ndarray:
    """Pad `rows` with zeros to `count` rows, as float32."""
    result = np.zeros((count, *rows.shape[1:]), np.float32)
    result[: len(rows)] = rows
    return result


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, concatenated."""
    ends = np.cumsum(lengths)
    return np.arange(ends[-1] if len(ends) else 0) + np.repeat(starts - ends + lengths, lengths)


def hamming_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Element-wise Hamming distance between uint64 values."""
    x = first ^ second
    if hasattr(np, "bitwise_count"):  # numpy 2 and later
        return np.bitwise_count(x)
    u = np.uint64
    x = x - ((x >> u(1)) & u(0x5555555555555555))
    x = (x & u(0x3333333333333333)) + ((x >> u(2)) & u(0x3333333333333333))
    x = (x + (x >> u(4))) & u(0x0F0F0F0F0F0F0F0F)
    return ((x * u(0x0101010101010101)) >> u(56)).astype(np.uint8)


def unpack_bits(values: np.ndarray) -> np.ndarray:
    """(n,) uint64 -> (n, 64) zeros and ones, in the order in which `pack_bits` takes them."""
    return np.unpackbits(np.ascontiguousarray(values, "<u8").view(np.uint8)).reshape(-1, 64)


def pack_bits(bits: np.ndarray) -> np.ndarray:
    return np.packbits(bits).view("<u8")
