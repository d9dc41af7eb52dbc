"""Scoring `find_all` against labelled boxes."""

from __future__ import annotations

import collections
from pathlib import Path

import msgspec
import numpy as np
from tqdm import tqdm

from benchmarks.accuracy.retrieval import Table, index_gallery
from sdk import Hit, InputError, Retriever
from sdk.preprocess.images import Box, load_photo
from training.data.photos import label_of, list_photos
from training.data.tables import read_text

TRUTH_FILE, GALLERY = "ground_truth.json", "database"
MIN_IOU = 0.5


class Object(msgspec.Struct):
    label: str
    box: Box
    difficult: bool = False  # neither right nor wrong
    loose: bool = False  # the object is somewhere in the box, so a hit's centre must be


class Frame(msgspec.Struct):
    objects: list[Object]


def has_boxes(folder: Path) -> bool:
    return (folder / TRUTH_FILE).is_file() and (folder / GALLERY).is_dir()


def read_frames(folder: Path) -> dict[str, Frame]:
    file = folder / TRUTH_FILE
    try:
        return msgspec.json.decode(read_text(file), type=dict[str, Frame])
    except msgspec.MsgspecError as error:
        raise InputError(
            f'{file}: {error}; write {{"scene.jpg": {{"objects": [{{"label": "...", '
            '"box": [x0, y0, x1, y1]}]}}'
        ) from error


def evaluate_boxes(retriever: Retriever, folder: Path, distractors: list[str]) -> Table:
    """Rows for all frames, and for those whose names start alike, up to the first digit."""
    frames, gallery = read_frames(folder), (folder / GALLERY).absolute()
    labels = {photo: label_of(photo, gallery) for photo in list_photos(gallery)}
    where = index_gallery(retriever, [*labels, *distractors])
    counts: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(4, int))
    for name, frame in tqdm(frames.items(), "finding", disable=None):
        hits = retriever.find_all(folder / name, where)
        size = load_photo(folder / name, max_side=8).original_size
        right, wrong = match_boxes([(labels.get(str(h.path)), h) for h in hits], frame, size)
        wanted = sum(not each.difficult for each in frame.objects)
        for row in dict.fromkeys(["all", Path(name).stem.rstrip("0123456789_- ") or "all"]):
            counts[row] += (1, wanted, right, wrong)
    return {
        row: {
            "frames": int(count),
            "objects": int(wanted),
            "recall": 100 * right / max(wanted, 1),
            "precision": 100 * right / max(right + wrong, 1),
        }
        for row, (count, wanted, right, wrong) in counts.items()
    }


def match_boxes(
    hits: list[tuple[str | None, Hit]], frame: Frame, size: tuple[int, int]
) -> tuple[int, int]:
    """How many hits are right and wrong. An object answers one hit, so a second is wrong."""
    free, right, wrong = list(frame.objects), 0, 0
    for label, hit in hits:
        box = np.clip(np.array(hit.box), 0, size * 2)
        fits = {n: _fit(box, each, size) for n, each in enumerate(free) if each.label == label}
        if max(fits.values(), default=0) >= MIN_IOU:
            right += not free.pop(max(fits, key=fits.__getitem__)).difficult
        else:
            wrong += 1
    return right, wrong


def _fit(box: np.ndarray, truth: Object, size: tuple[int, int]) -> float:
    ours, theirs = box.reshape(2, 2), np.clip(truth.box, 0, size * 2).reshape(2, 2)
    if truth.loose:
        return float(((theirs[0] <= ours.mean(axis=0)) & (ours.mean(axis=0) <= theirs[1])).all())
    shared = (np.minimum(ours[1], theirs[1]) - np.maximum(ours[0], theirs[0])).clip(0).prod()
    return shared / (np.ptp(ours, axis=0).prod() + np.ptp(theirs, axis=0).prod() - shared + 1e-9)
