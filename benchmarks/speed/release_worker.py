"""One contender of `benchmarks.speed.release`. It uses only public names.

It reads a call as a line of JSON, and answers with its times, or with null if it lacks that call.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import sdk

Work = Callable[[], object]


class Worker:
    """Each public method prepares a call, and returns the part of it that is timed."""

    def __init__(self, store: str, scratch: Path, threads: int) -> None:
        self._store, self._scratch = store, scratch
        self._options: dict[str, Any] = {"threads": threads, "device": "cpu"}

    @functools.cached_property
    def _filled(self) -> sdk.Retriever:
        return sdk.Retriever(self._store, **self._options)

    @functools.cached_property
    def _new(self) -> sdk.Retriever:
        return sdk.Retriever(self._scratch / "new.db", **self._options)

    @functools.cached_property
    def _with_text(self) -> sdk.Retriever:
        return sdk.Retriever(self._scratch / "text.db", text=True, **self._options)

    @functools.cached_property
    def _verifier(self) -> sdk.Verifier:
        return sdk.Verifier(**self._options)

    @functools.cached_property
    def _embedder(self) -> sdk.Embedder:
        return sdk.Embedder(**self._options)

    def call(self, owner: str, method: str, arguments: list[Any], options: Any = None) -> Work:
        """`owner` names one of the objects above."""
        found = getattr(getattr(self, f"_{owner}"), method)
        return functools.partial(found, *arguments, **options or {})

    def large_array(self, path: str) -> Work:
        array = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000)))
        return self.call("filled", "search", [array])

    def at_once(self, owner: str, method: str, callers: list[list[Any]]) -> Work:
        works = [self.call(owner, method, arguments) for arguments in callers]

        def run() -> None:
            with ThreadPoolExecutor(len(works)) as pool:
                list(pool.map(lambda work: work(), works))

        return run

    def enroll(self, examples: dict[str, str]) -> Work:
        return lambda: setattr(self, "_gallery", self._verifier.enroll(examples))

    def classify(self, path: str) -> Work:
        return self.call("verifier", "classify", [path, vars(self)["_gallery"]])

    def remove(self, *paths: str) -> Work:
        self._filled.add(images := {uuid.uuid4().hex: path for path in paths})
        return self.call("filled", "remove", [list(images)])

    def remove_old(self, *ids: str) -> Work:
        """From a copy of the filled store, if that is a file."""
        if "://" in self._store:
            raise AttributeError
        copy = shutil.copy(self._store, self._scratch / f"{uuid.uuid4().hex}.db")
        os.sync()
        return functools.partial(sdk.Retriever(copy, **self._options).remove, ids)

    def command(self, *words: str) -> Work:
        line = [
            sys.executable,
            "-m",
            "embedx",
            *(self._store if w == "STORE" else w for w in words),
        ]
        return lambda: subprocess.run(line, cwd=self._scratch, capture_output=True, check=True)


def _time_graphs(spans: list[float]) -> None:
    import onnxruntime

    run = onnxruntime.InferenceSession.run

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        results = run(*arguments)
        spans.append(time.perf_counter() - start)
        return results

    onnxruntime.InferenceSession.run = timed


def _figures(work: Work, spans: list[float]) -> dict[str, float]:
    spans.clear()
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    figures = {"ms": 1000 * seconds, "host_ms": 1000 * (seconds - sum(spans))}
    return figures | {"peak_mb": int(peak) * 1024 / 1e6}


def main(store: str, threads: str) -> None:
    spans: list[float] = []
    _time_graphs(spans)
    with tempfile.TemporaryDirectory() as scratch:
        worker = Worker(store, Path(scratch), int(threads))
        for line in sys.stdin:
            (method, *arguments), work = json.loads(line), None
            with contextlib.suppress(AttributeError):
                work = getattr(worker, method)(*arguments)
            print(json.dumps(work and _figures(work, spans)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
