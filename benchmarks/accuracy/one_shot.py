"""One-shot classification: Lake's runs within Omniglot's alphabets, and transfer to MNIST."""

from __future__ import annotations

import gzip
import zlib
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks.accuracy.retrieval import Table
from sdk import InputError, Verifier
from sdk.preprocess.sources import ImageSource
from training.siamese.omniglot import read_zip

# One example for each label, and the queries with their labels.
Run = tuple[dict[str, ImageSource], list[tuple[ImageSource, str]]]

_MNIST_RUNS = 400  # of ten trials: ten times the paper's number, for less noise


def read_runs(folder: Path) -> list[Run]:
    if digits := sorted(folder.glob("t10k-images*")):
        return _mnist_runs(digits[0])
    if (folder / "all_runs.zip").is_file():
        files = read_zip(folder / "all_runs.zip")
    else:
        paths = [*folder.rglob("run*/class_labels.txt"), *folder.rglob("run*/*/*.png")]
        files = {path.as_posix(): path.read_bytes() for path in paths}
    runs: list[Run] = []
    for name in sorted(name for name in files if name.endswith("/class_labels.txt")):
        above = name[: name.rfind("run")]
        lines = [line.split() for line in files[name].decode().splitlines() if line.strip()]
        try:
            supports: dict[str, ImageSource] = {label: files[above + label] for _, label in lines}
            runs.append((supports, [(files[above + query], label) for query, label in lines]))
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{name} does not fit its images ({error}); unpack it again"
            ) from error
    if not runs:
        raise InputError(f"{folder} holds neither Omniglot's all_runs nor MNIST's t10k files")
    return runs


def _mnist_runs(images_file: Path) -> list[Run]:
    def read(path: Path, header: int) -> np.ndarray:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return np.frombuffer(data, np.uint8, offset=header)

    name = images_file.name.replace("images", "labels").replace("idx3", "idx1")
    try:
        labels = read(images_file.with_name(name), 8)
        images = read(images_file, 16).reshape(len(labels), 28, 28, 1).repeat(3, axis=3)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{images_file} and {name} are not MNIST's test set ({error})") from error
    rng, runs = np.random.default_rng(0), []
    for _ in range(_MNIST_RUNS):
        drawn = {
            str(d): rng.choice(np.flatnonzero(labels == d), 2, replace=False) for d in range(10)
        }
        supports: dict[str, ImageSource] = {d: images[rows[0]] for d, rows in drawn.items()}
        runs.append((supports, [(images[rows[1]], d) for d, rows in drawn.items()]))
    return runs


def evaluate_runs(verifier: Verifier, runs: list[Run]) -> Table:
    """Each query is classified on its own."""
    right = []
    for supports, queries in tqdm(runs, "classifying", disable=None):
        gallery = verifier.enroll(supports)
        right += [verifier.classify(query, gallery).label == label for query, label in queries]
    return {"all": {"trials": len(right), "accuracy": 100 * float(np.mean(right))}}
