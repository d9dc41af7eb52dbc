"""A graph's constants, described by the published tensors that they are made from.

The networks join, transpose and scale their weights as they load them. So each large constant is a
stack of runs of published rows, each row times a factor. `find_binding` recovers that from the
numbers alone, so no network's layout is written a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from sdk._util.arrays import Arrays

_PROBED_ROWS = 8
_TOLERANCE = 1e-5  # of a row's peak

Keep = Callable[[np.ndarray], str]  # stores an array with the template, and gives its key


class Run(msgspec.Struct, array_like=True):
    tensor: str
    start: int
    count: int
    factors: str | None  # the key of one for each row


class Binding(msgspec.Struct, array_like=True):
    shape: tuple[int, ...]
    transposed: bool
    runs: list[Run]

    def bind(self, tensors: Arrays, kept: Arrays) -> np.ndarray:
        parts = []
        for run in self.runs:
            rows = _rows(tensors[run.tensor])[run.start : run.start + run.count]
            parts.append(rows * kept[run.factors][:, None] if run.factors else rows)
        stacked = np.concatenate(parts, dtype=np.float32)
        return (stacked.T if self.transposed else stacked).reshape(self.shape)


def find_binding(constant: np.ndarray, tensors: Arrays, keep: Keep) -> Binding | None:
    for transposed in [False, True][: 1 + (constant.ndim == 2)]:
        rest, runs = _rows(constant.T if transposed else constant), []
        while len(rest) and (found := next(_runs_at_start(rest, tensors), None)):
            runs.append(found)
            rest = rest[len(found[2]) :]
        if not len(rest):
            return Binding(
                constant.shape,
                transposed,
                [
                    Run(n, start, len(f), None if (f == 1).all() else keep(f))
                    for n, start, f in runs
                ],
            )
    return None


def _rows(tensor: np.ndarray) -> np.ndarray:
    return tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)


def _runs_at_start(rows: np.ndarray, tensors: Arrays) -> Iterator[tuple[str, int, np.ndarray]]:
    """Whole tensors, or thirds of them, as where Q, K and V are published as one."""
    for name, tensor in tensors.items():
        if tensor.ndim and (source := _rows(tensor)).shape[1] == rows.shape[1]:
            third = len(source) // 3 if len(source) % 3 == 0 else 0
            for start, count in [(0, len(source)), *((n * third, third) for n in range(3))]:
                if 0 < count <= len(rows):
                    theirs, ours = source[start : start + count], rows[:count]
                    step = -(-count // _PROBED_ROWS)
                    may_fit = _factors(ours[::step], theirs[::step]) is not None
                    if may_fit and (factors := _factors(ours, theirs)) is not None:
                        yield name, start, factors


def _factors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray | None:
    """For each row, what theirs is multiplied by to give ours. None if there is no such number."""
    theirs, peaks = theirs.astype(np.float32), np.abs(ours).max(axis=1)
    places = np.arange(len(ours)), np.abs(theirs).argmax(axis=1)
    factors = ours[places] / np.where(theirs[places] == 0, 1, theirs[places])
    errors = np.abs(ours - theirs * factors[:, None]).max(axis=1)
    return factors if peaks.any() and (errors <= _TOLERANCE * peaks + 1e-30).all() else None
