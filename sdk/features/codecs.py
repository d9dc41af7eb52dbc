"""The stored forms of local features: a fixed-size record for each keypoint."""

from __future__ import annotations

import abc
from dataclasses import replace

import numpy as np

from sdk._util.arrays import unit_rows
from sdk.features.codebook import Codebook
from sdk.features.local import LocalFeatures, QuantisedFeatures
from sdk.store.asmk import Bag, aggregate

_COMMON = [("position", "<u2", (2,)), ("word", "<u2"), ("signature", "<u8")]
_POSITION_STEPS = 65535
_ANGLE_SCALE_STEPS = np.array([2 * np.pi / 256, 1 / 32], np.float32)


class Codec(abc.ABC):
    """Every record starts with the keypoint's position, nearest visual word and signature."""

    record: np.dtype

    def encode(self, quantised: QuantisedFeatures) -> np.ndarray:
        features = quantised.features
        records = np.zeros(len(features), self.record)
        relative = (features.positions / features.size).clip(0, 1)
        records["position"] = np.rint(relative * _POSITION_STEPS)
        records["word"], records["signature"] = quantised.words[:, 0], quantised.signatures[:, 0]
        self._fill(records, features)
        return records

    def parse(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, self.record)

    def bag(self, data: bytes) -> Bag:
        records = self.parse(data)
        return aggregate(records["word"], records["signature"])

    @staticmethod
    def positions(records: np.ndarray, size: tuple[int, int] | np.ndarray) -> np.ndarray:
        return records["position"] / _POSITION_STEPS * size

    @abc.abstractmethod
    def decode(
        self, records: np.ndarray, size: tuple[int, int], codebook: Codebook
    ) -> LocalFeatures: ...

    def as_query(
        self, records: np.ndarray, size: tuple[int, int], codebook: Codebook
    ) -> QuantisedFeatures:
        """Stored features, to search with."""
        features = self.decode(records, size, codebook)
        words, signatures = (records[name][:, None].copy() for name in ("word", "signature"))
        return QuantisedFeatures(features, features.descriptors, words, signatures)

    def comparable(self, query: QuantisedFeatures) -> LocalFeatures:
        """A query's features, unquantised, in the space of those that `decode` gives."""
        return query.features

    @abc.abstractmethod
    def _fill(self, records: np.ndarray, features: LocalFeatures) -> None: ...


class SiftCodec(Codec):
    """Adds a byte each of orientation and scale. Word and signature stand for the descriptor."""

    record = np.dtype([*_COMMON, ("angle_scale", "u1", (2,))])

    @staticmethod
    def angle_scale(records: np.ndarray) -> np.ndarray:
        return records["angle_scale"] * _ANGLE_SCALE_STEPS

    def decode(
        self, records: np.ndarray, size: tuple[int, int], codebook: Codebook
    ) -> LocalFeatures:
        descriptors = unit_rows(codebook.decode(records["word"], records["signature"]))
        positions = self.positions(records, size)
        return LocalFeatures(size, positions, descriptors, self.angle_scale(records))

    def comparable(self, query: QuantisedFeatures) -> LocalFeatures:
        return replace(query.features, descriptors=query.projected)

    def _fill(self, records: np.ndarray, features: LocalFeatures) -> None:
        assert features.angle_scale is not None
        angle, scale = np.rint(features.angle_scale / _ANGLE_SCALE_STEPS).T
        records["angle_scale"] = np.column_stack([angle % 256, scale.clip(0, 255)])


class Int8Codec(Codec):
    """Adds the descriptor, scaled to its peak, in 128 bytes."""

    record = np.dtype([*_COMMON, ("descriptor", "i1", (128,))])

    def decode(
        self, records: np.ndarray, size: tuple[int, int], codebook: Codebook
    ) -> LocalFeatures:
        return LocalFeatures(size, self.positions(records, size), unit_rows(records["descriptor"]))

    def _fill(self, records: np.ndarray, features: LocalFeatures) -> None:
        peaks = np.abs(features.descriptors).max(axis=1, keepdims=True, initial=1e-12)
        records["descriptor"] = np.rint(features.descriptors / peaks * 127)


class BinaryCodec(Codec):
    """Adds the descriptor's signs, in 16 bytes."""

    record = np.dtype([*_COMMON, ("bits", "u1", (16,))])

    def decode(
        self, records: np.ndarray, size: tuple[int, int], codebook: Codebook
    ) -> LocalFeatures:
        signs = np.unpackbits(records["bits"], axis=1) - np.float32(0.5)
        return LocalFeatures(size, self.positions(records, size), unit_rows(signs))

    def _fill(self, records: np.ndarray, features: LocalFeatures) -> None:
        records["bits"] = np.packbits(features.descriptors > 0, axis=1)
