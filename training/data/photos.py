"""Readers for collections of photos in which a class is one object or place."""

from __future__ import annotations

import collections
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from sdk._util.files import image_files
from sdk.errors import ImageError, InputError
from sdk.preprocess.images import load_photo
from training.data.tables import read_table

Classes = dict[str, list[str]]  # class -> its photos' paths

_UKBENCH = re.compile(r"ukbench(\d{5})")


def read_photos(
    labelled: Sequence[Path], unlabelled: Sequence[Path]
) -> tuple[list[list[str]], list[str]]:
    """Return each class's photos and the unlabelled photos, leaving out unreadable ones."""
    if not labelled and not unlabelled:
        raise InputError("there is nothing to train on; pass labelled data, or --unlabelled FOLDER")
    classes: Classes = collections.defaultdict(list)
    for source in labelled:  # folders of one name are one object; a table's classes are its own
        for name, paths in read_classes(source.absolute()).items():
            classes[name if source.is_dir() else f"{source}/{name}"] += paths
    groups = list(classes.values())
    singles = [path for folder in unlabelled for path in list_photos(folder.absolute())]
    bad = unreadable([path for paths in groups for path in paths] + singles)
    groups = [kept for paths in groups if (kept := [path for path in paths if path not in bad])]
    return groups, [path for path in singles if path not in bad]


def unreadable(paths: Sequence[str]) -> set[str]:
    """Find unreadable photos up front, so that none stops the run hours later."""
    bad = set()
    for path in tqdm(paths, "checking photos", leave=False, disable=None):
        try:
            load_photo(path, max_side=32)
        except ImageError as error:
            tqdm.write(f"left out {error}", file=sys.stderr)
            bad.add(path)
    if bad.issuperset(paths):
        raise InputError("none of the photos can be read; see the causes above")
    return bad


def read_classes(source: Path) -> Classes:
    """A folder per class, UKBench's numbered files, or a Google Landmarks CSV file."""
    if source.is_file():
        return _read_landmarks(source)
    classes: Classes = collections.defaultdict(list)
    for path in list_photos(source):
        parts = Path(path).relative_to(source).parts
        if number := _UKBENCH.fullmatch(Path(path).stem):
            classes[str(int(number[1]) // 4)].append(path)
        elif len(parts) > 1:
            classes[parts[0]].append(path)
        else:
            raise InputError(
                f"{path} is in no class folder; give each object a folder of its own in {source}, "
                "or train on it with --unlabelled"
            )
    return dict(classes)


def label_of(path: str, folder: Path) -> str:
    """A photo's label: its subfolder in `folder` or, if it has none, its file name's stem."""
    first, *rest = Path(path).relative_to(folder).parts
    return first if rest else Path(first).stem


def list_photos(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; pass one that holds photos")
    paths = list(image_files(folder))
    if not paths:
        raise InputError(f"{folder} holds no image files; pass a folder that does")
    return paths


def _read_landmarks(table: Path) -> Classes:
    """`train.csv` or `train_clean.csv`. Photos lie anywhere below its folder, named by their id."""
    files = {Path(path).stem: path for path in list_photos(table.parent)}
    classes: Classes = collections.defaultdict(list)
    for row in read_table(table, photos=("images", "id"), landmark=("landmark_id",)):
        for photo in row["photos"].split():
            if photo not in files:
                raise InputError(f"{table} lists {photo!r}, but no such photo is in {table.parent}")
            classes[row["landmark"]].append(files[photo])
    return dict(classes)
