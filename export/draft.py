"""A bundle under construction. Nothing is written to its folder until all of it is validated."""

from __future__ import annotations

import contextlib
import copy
import io
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from export.errors import ExportError
from sdk._util.arrays import Arrays
from sdk._util.files import sha256, write_atomically
from sdk.bundle.layout import MANIFEST, graph_file
from sdk.bundle.manifest import Manifest
from sdk.bundle.reader import Bundle


def npz(arrays: Arrays) -> bytes:
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


class Draft(Bundle):
    """A `Bundle` whose new files are held in memory, overlaid on those of `base`."""

    def __init__(self, manifest: Manifest, base: Bundle | None = None) -> None:
        self.manifest = copy.deepcopy(manifest)
        self._base = base
        self._new: dict[str, bytes] = {}

    def put(self, name: str, data: bytes) -> None:
        self._new[name] = data
        self.manifest.files[name] = sha256(data)

    def keep_only(self, graph: str, variants: list[str]) -> None:
        listed = self.manifest.graphs[graph].variants
        for variant in set(listed) - set(variants):
            del listed[variant], self.manifest.files[graph_file(graph, variant)]
            self._new.pop(graph_file(graph, variant), None)

    def read(self, name: str) -> bytes:
        return self._base.read(name) if self._base and name not in self._new else self._new[name]

    def mapped(self, name: str) -> np.ndarray:
        return np.load(io.BytesIO(self.read(name)), allow_pickle=False)

    def publish(self, folder: Path) -> Bundle:
        """Write the draft to `folder`.

        If the process is killed, the folder holds no bundle, the old one or the new one, never a
        mix.
        """
        if self._base is not None and self._base.path != folder:
            self._new = {name: self.read(name) for name in self.manifest.files}
        if folder.exists():
            if self._new:
                self._withdraw_old_files(folder)
                self._write(folder)
        else:
            staging = _hidden_sibling(folder, "partial")
            shutil.rmtree(staging, ignore_errors=True)  # left by a killed export
            try:
                self._write(staging)
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        return Bundle(folder)

    def _write(self, folder: Path) -> None:
        for name, data in self._new.items():
            write_atomically(folder / name, data)
        write_atomically(folder / MANIFEST, self.manifest.to_json())

    def _withdraw_old_files(self, folder: Path) -> None:
        """Unlist the files about to be replaced: a manifest must never list a changing file."""
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        if self._base is None or self._base.path != folder:
            (folder / MANIFEST).unlink(missing_ok=True)
            for name in self._graph_files(folder):
                (folder / name).unlink()
            return
        reduced = copy.deepcopy(self._base.manifest)
        for name, graph in reduced.graphs.items():
            for variant in [v for v in graph.variants if graph_file(name, v) in self._new]:
                del graph.variants[variant], reduced.files[graph_file(name, variant)]
        write_atomically(folder / MANIFEST, reduced.to_json())

    def _graph_files(self, folder: Path) -> list[str]:
        return [
            path.name
            for graph in self.manifest.graphs
            for path in folder.glob(graph_file(graph, "*"))
        ]


def _hidden_sibling(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}.{suffix}")


def _remove_lock(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Lock `folder` against other exports, and fail before any work if it is not writable."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        sibling_lock = _hidden_sibling(folder, "lock")
        with contextlib.ExitStack() as held:
            # The export that makes the folder keeps this lock until its engines are built.
            if not folder.is_dir() or sibling_lock.exists():
                held.enter_context(filelock.FileLock(sibling_lock))
                held.callback(_remove_lock, sibling_lock)
            if folder.is_dir():
                held.enter_context(filelock.FileLock(folder / ".lock"))
            yield
    except OSError as error:
        raise ExportError(f"cannot write {folder} ({error}); choose another --out") from error
