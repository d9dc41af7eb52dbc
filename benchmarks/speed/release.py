"""This checkout against another, such as the last release: `python -m benchmarks.speed.release`.

Each exports its own default models and fills its own store. They then take turns, a few calls at
a time, so that noise hits both alike.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from more_itertools import chunked
from tqdm import tqdm

from export.samples import CALIBRATION_TEXTS
from sdk._util.files import image_files

_HERE = Path(__file__).parents[2]
_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
_WARM_UP = 3
_CALLS_PER_TURN = 5
_PAUSE_SECONDS = 0.2  # OpenBLAS's threads spin on after a call, and would slow the other's turn
_ADDED_AT_ONCE, _CALLERS, _TEXTS_AT_ONCE = 20, 16, 32
_FEW = 13  # calls of a slow kind, warm-up included

Call = tuple[Any, ...]  # a method of `release_worker.Worker`, and its arguments


class _Contender:
    def __init__(self, checkout: Path, folder: Path, postgres: str | None) -> None:
        self._store = f"{postgres}?schema={folder.name}" if postgres else str(folder / "filled.db")
        self._environment = os.environ | {
            "PYTHONPATH": str(checkout),
            "EMBEDX_HOME": str(folder),
            # As in an installed package, a command finds its bytecode compiled.
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        }
        for model in ("dinov2-small", "photos", "siglip2-base"):
            command = [sys.executable, "-m", "embedx", "export", model]
            subprocess.run(
                command, cwd=checkout, env=self._environment, stdout=sys.stderr, check=True
            )

    @contextlib.contextmanager
    def process(self, threads: int) -> Iterator[subprocess.Popen[str]]:
        script = Path(__file__).with_name("release_worker.py")
        command = [sys.executable, str(script), self._store, str(threads)]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment, text=True
        ) as process:
            yield process


def _measure(contenders: list[_Contender], threads: int, calls: list[Call]) -> list[list[dict]]:
    """Each contender's figures for each call, in a new process."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(contender.process(threads)) for contender in contenders]
        figures: list[list[dict]] = [[] for _ in processes]
        for turn in tqdm(
            list(chunked(calls, _CALLS_PER_TURN)), "timing", leave=False, disable=None
        ):
            for process, found in zip(processes, figures, strict=True):
                assert process.stdin and process.stdout
                time.sleep(_PAUSE_SECONDS)
                for call in turn:
                    print(json.dumps(call), file=process.stdin, flush=True)
                    found.append(json.loads(process.stdout.readline()))
    return figures


def _jobs(gallery: dict[str, str], photos: list[str], others: list[str]) -> dict[str, list[Call]]:
    """Each runs in a new process. Its first calls are a warm-up, and may prepare the rest."""
    stored, few = list(gallery.values()), photos[:_FEW]
    texts = [f"{text:.60}" for text in CALIBRATION_TEXTS]
    pairs = [[gallery[Path(photo).stem], photo] for photo in photos]

    def calls(owner: str, method: str, each: Iterable[Any], **options: Any) -> list[Call]:
        return [("call", owner, method, x if isinstance(x, tuple) else [x], options) for x in each]

    def groups(items: Sequence[Any], size: int, count: int = 7) -> list[list[Any]]:
        return list(itertools.islice(chunked(itertools.cycle(items), size), count))

    def at_once(owner: str, method: str, arguments: list[list[str]]) -> list[Call]:
        return [("at_once", owner, method, group) for group in groups(arguments, _CALLERS)]

    singles = [[photo] for photo in photos]
    return {
        "search": calls("filled", "search", photos),
        "search, verify=False": calls("filled", "search", photos[:40], verify=False),
        "search, 12 MP array": [("large_array", photo) for photo in few],
        f"search, {_CALLERS} callers": at_once("filled", "search", singles),
        f"search_many of {_CALLERS}": calls("filled", "search_many", groups(photos, _CALLERS)),
        "similar": calls("filled", "similar", stored),
        "find_all": calls("filled", "find_all", few),
        "search_text": calls("with_text", "add", [stored])
        + calls("with_text", "search_text", texts * 8),
        f"add {_ADDED_AT_ONCE} queries": calls("new", "add", chunked(photos, _ADDED_AT_ONCE)),
        f"add {_ADDED_AT_ONCE} distractors": calls(
            "new", "add", groups(others, _ADDED_AT_ONCE, 25)
        ),
        "add 1": calls("new", "add", photos[:40]),
        "add, all unchanged": calls("filled", "add", [others] * _FEW),
        "remove": [("remove", photo) for photo in photos],
        f"remove {_ADDED_AT_ONCE}": [("remove", *x) for x in groups(others, _ADDED_AT_ONCE, _FEW)],
        "remove 200, old and scattered": [("remove_old", *others[::4][:200])] * _FEW,
        "thumbnail": calls("filled", "thumbnail", stored),
        "in": calls("filled", "__contains__", stored),
        "verify": calls("verifier", "verify", map(tuple, pairs[:50])),
        f"verify, {_CALLERS} callers": at_once("verifier", "verify", pairs),
        f"enroll {_CALLERS}": [("enroll", dict(x)) for x in groups([*gallery.items()], _CALLERS)],
        f"classify among {len(gallery)}": [("enroll", gallery)]
        + [("classify", photo) for photo in photos[:30]],
        "embed_images, 1": calls("embedder", "embed_images", photos),
        f"embed_images, {_CALLERS}": calls("embedder", "embed_images", groups(photos, _CALLERS)),
        f"embed_images, {_CALLERS} callers": at_once("embedder", "embed_images", singles),
        "embed_texts, 1": calls("embedder", "embed_texts", texts * 8),
        f"embed_texts, {_TEXTS_AT_ONCE}": calls(
            "embedder", "embed_texts", groups(texts, _TEXTS_AT_ONCE)
        ),
        "locate": calls("embedder", "locate", zip(photos, texts, strict=False)),
        "embedx search": [("command", "search", "STORE", photo) for photo in few[:8]],
        "embedx verify": [("command", "verify", photo, photo) for photo in few[:8]],
        "embedx embed": [("command", "embed", photo) for photo in few[:8]],
        "embedx store info": [("command", "store", "info", "STORE")] * 8,
    }


def _report(name: str, figures: list[list[dict]], key: str = "ms") -> None:
    before, after = (
        np.array([f[key] if f else math.nan for f in each[_WARM_UP:]]) for each in figures
    )
    # A bootstrap over whole turns, since the machine's speed drifts.
    starts = range(0, len(before), _CALLS_PER_TURN if len(before) > _FEW else 1)
    turns = np.add.reduceat([before, after], starts, axis=1)
    drawn = turns[:, np.random.default_rng(0).integers(len(starts), size=(1000, len(starts)))]
    low, high = np.percentile(np.divide(*drawn.sum(axis=2)), [2.5, 97.5])
    means = f"{before.mean():9.2f} {after.mean():9.2f} {before.mean() / after.mean():7.2f}"
    print(f"{name:32} {means}  {low:.2f} to {high:.2f}", flush=True)


@click.command()
@click.argument("other", type=_FOLDER)
@click.argument("stored", type=_FOLDER)
@click.option("--queries", type=_FOLDER, multiple=True, required=True, help="Named as in STORED.")
@click.option("--distractors", type=_FOLDER, required=True)
@click.option("--work", type=click.Path(resolve_path=True, path_type=Path), required=True)
@click.option("--postgres", help="A database's URL, to search its schemas `other` and `this`.")
@click.option("--only", default="", help="A regular expression that a row's name must start with.")
@click.option("--threads", default=2)
def main(
    other: Path,
    stored: Path,
    queries: tuple[Path, ...],
    distractors: Path,
    work: Path,
    postgres: str | None,
    only: str,
    threads: int,
) -> None:
    """OTHER is the other checkout. Bundles and stores are kept in --work, for the next run."""
    contenders = [
        _Contender(other, work / "other", postgres),
        _Contender(_HERE, work / "this", postgres),
    ]
    gallery = {Path(path).stem: path for path in image_files(stored)}
    photos = [path for folder in queries for path in image_files(folder)]
    _measure(contenders, threads, [("call", "filled", "add", [[str(stored), str(distractors)]])])

    print(f"{'mean ms':32} {'other':>9} {'this':>9} {'ratio':>7}  its 95% interval")
    for name, calls in _jobs(gallery, photos, list(image_files(distractors))).items():
        if not re.match(only, name):
            continue
        _report(name, figures := _measure(contenders, threads, calls))
        if name == "search":
            _report("  peak MB", [[each[-1]] * (_WARM_UP + 1) for each in figures], "peak_mb")
            _report("  on one thread", figures := _measure(contenders, 1, calls))
            _report("  of that, outside the graphs", figures, "host_ms")


if __name__ == "__main__":
    main()
