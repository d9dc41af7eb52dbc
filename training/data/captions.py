"""Readers for captioned images: COCO, Karpathy, Flickr token files, Recipe1M, and a user's CSV."""

from __future__ import annotations

import functools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import msgspec
import numpy as np

from sdk._util.files import image_files
from sdk.errors import InputError
from sdk.preprocess.text import checked_text
from training.data.recipes import recipe_text, title_classes
from training.data.tables import read_plain_pickle, read_table, read_text

_TOKEN_LINE = re.compile(r"(\S.*?)#\d+[ \t]+(.*)")


@dataclass
class Captioned:
    image: str
    captions: list[str] = field(default_factory=list)
    label: str = ""


class _Row(NamedTuple):
    image: str
    caption: str
    label: str = ""
    split: str = ""


def read_captions(
    file: Path, images: Path | None, split: str | None, default_splits: Collection[str]
) -> list[Captioned]:
    """Images lie anywhere below `images`, or below the file's own folder.

    `split` names a part of the data, or is a text file that lists the images to keep.
    """
    file = (file / "layer1.json" if file.is_dir() else file).absolute()
    if not file.is_file():
        raise InputError(f"there is no {file}; pass a file of captions, or Recipe1M's folder")
    rows = _chosen(list(_read_rows(file)), file, split, default_splits)
    finder = ImageFinder((images or file.parent).absolute(), file)
    items: dict[str, Captioned] = {}
    for row in rows:
        if row.caption.strip():
            path = finder.find(row.image)
            item = items.setdefault(path, Captioned(path))
            item.captions.append(unicodedata.normalize("NFKC", checked_text(row.caption.strip())))
            if item.label and row.label and item.label != row.label:
                raise InputError(
                    f"{file} puts {row.image} in {item.label!r} and {row.label!r}; keep one"
                )
            item.label = item.label or row.label
    if not items:
        raise InputError(f"{file} holds no captions; pass a file that does")
    return list(items.values())


def cross_modal_ranks(
    items: Sequence[Captioned], images: np.ndarray, texts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """1-based ranks of each image's best caption and each caption's image. Ties rank last."""
    owners = np.repeat(np.arange(len(items)), [len(item.captions) for item in items])
    to_text, to_image = [], []
    for number, vector in enumerate(images):
        similarity, own = texts @ vector, owners == number
        to_text.append(1 + (similarity[~own] >= similarity[own].max()).sum())
    for owner, vector in zip(owners, texts, strict=True):
        similarity = images @ vector
        to_image.append((similarity >= similarity[owner]).sum())
    return np.array(to_text), np.array(to_image)


class ImageFinder:
    """Resolves an image name from a table: a path from `folder` or from the table, or a file name
    that is unique in `folder`."""

    def __init__(self, folder: Path, table: Path) -> None:
        self._folder, self._table = folder, table

    def find(self, name: str) -> str:
        path = self._folder / name.replace("\\", "/")
        if path.is_file():
            return str(path)
        beside = self._table.parent / name.replace("\\", "/")
        if beside.is_file() and beside.resolve().is_relative_to(self._folder.resolve()):
            return str(self._folder / beside.resolve().relative_to(self._folder.resolve()))
        ending = _folded("/" + name.replace("\\", "/").removeprefix("./"))
        named = self._by_name.get(_folded(path.name), [])
        found = [other for other in named if _folded(other).endswith(ending)]
        # A path on another machine matches by as much of its end as any file has.
        while not found and PureWindowsPath(name).anchor and ending.count("/") > 1:
            ending = ending[ending.index("/", 1) :]
            found = [other for other in named if _folded(other).endswith(ending)]
        if len(found) != 1:
            fault = f"{len(found)} files" if found else "no file"
            raise InputError(
                f"{self._table} lists {name!r}, which matches {fault} below {self._folder}; "
                "give its path from there, or pass the right folder of images"
            )
        return found[0]

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for path in image_files(self._folder):
            paths.setdefault(_folded(Path(path).name), []).append(path)
        return paths


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _chosen(
    rows: list[_Row], file: Path, split: str | None, defaults: Collection[str]
) -> list[_Row]:
    if split and Path(split).is_file():
        listed = {line.strip() for line in read_text(Path(split)).splitlines()} - {""}
        kept = [row for row in rows if {row.image, Path(row.image).name} & listed]
        if absent := listed - {name for row in kept for name in (row.image, Path(row.image).name)}:
            raise InputError(f"{split} lists {min(absent)!r}, which {file} has no caption for")
        return kept
    splits = {row.split for row in rows} - {""}
    wanted = {split} if split else set(defaults)
    if (split or splits) and not wanted & splits:
        raise InputError(
            f"{file} has no split {' or '.join(sorted(wanted))}; as --split, give "
            + (f"one of {', '.join(sorted(splits))}, or " if splits else "")
            + "a text file that lists images"
        )
    return [row for row in rows if not splits or row.split in wanted]


def _read_rows(file: Path) -> Iterator[_Row]:
    if reader := {".json": _json_rows, ".jsonl": _recipe_lines}.get(file.suffix.lower()):
        try:
            yield from reader(file)
        except (ValueError, LookupError, TypeError, msgspec.MsgspecError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"{file} is not in the COCO, Karpathy or recipe layout ({error!r})"
            ) from error
        return
    lines = [line.strip() for line in read_text(file).split("\n") if line.strip()]
    if not lines or not _TOKEN_LINE.fullmatch(lines[0]):
        for row in read_table(
            file,
            optional=["label"],
            image=("image", "file", "filename", "path", "image path", "image name", "photo"),
            caption=("caption", "text", "description"),
            label=("class", "label", "category"),
        ):
            yield _Row(**row)
        return
    for line in lines:
        if not (found := _TOKEN_LINE.fullmatch(line)):
            raise InputError(f"{file}: {line!r} is not IMAGE#NUMBER, a tab and a caption")
        yield _Row(found[1], found[2])


def _json_rows(file: Path) -> Iterator[_Row]:
    content: Any = json.loads(read_text(file))
    if isinstance(content, list):
        yield from _recipes(content, file.parent)
    elif "annotations" in content:
        names = {image["id"]: image["file_name"] for image in content["images"]}
        for note in content["annotations"]:
            yield _Row(names[note["image_id"]], note["caption"])
    else:
        for image in content["images"]:
            for sentence in image["sentences"]:
                yield _Row(image["filename"], sentence["raw"], split=image["split"])


@dataclass
class _Recipe:
    title: str
    ingredients: list[str]
    instructions: list[str]
    image: str
    split: str = ""


def _recipe_lines(file: Path) -> Iterator[_Row]:
    recipes = msgspec.json.Decoder(_Recipe).decode_lines(read_text(file))
    is_trained_on = [each.split in ("", "train") for each in recipes]
    labels = title_classes([each.title for each in recipes], is_trained_on)
    for each, label in zip(recipes, labels, strict=True):
        yield _Row(each.image, recipe_text(each.ingredients, each.instructions), label, each.split)


def _recipes(recipes: list[Any], folder: Path) -> Iterator[_Row]:
    """Each recipe with its first photo. Its text: ingredients, an empty line, and steps."""
    if not (folder / "layer2.json").is_file():
        raise InputError(f"{folder} has no layer2.json; put it beside Recipe1M's layer1.json")
    photos = {r["id"]: r["images"] for r in json.loads(read_text(folder / "layer2.json"))}
    pickled = folder / "classes1M.pkl"
    classes = read_plain_pickle(pickled) if pickled.is_file() else {}
    for recipe in recipes:
        if photos.get(recipe["id"]):
            parts = recipe["ingredients"], recipe["instructions"]
            text = recipe_text(*([line["text"] for line in part] for part in parts))
            label = str(classes.get(recipe["id"]) or "")  # class 0 is the background
            yield _Row(photos[recipe["id"]][0]["id"], text, label, recipe["partition"])
