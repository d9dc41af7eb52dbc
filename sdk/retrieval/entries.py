"""The forms that `Retriever.add` takes, as a stream of ids and sources."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from sdk._util.files import IMAGE_SUFFIXES, absolute, image_files
from sdk.errors import InputError
from sdk.preprocess.sources import ImageSource, check_source, is_one_image

PathLike: TypeAlias = str | os.PathLike[str]
Images: TypeAlias = (
    PathLike
    | tuple[str, ImageSource]
    | Mapping[str, ImageSource]
    | Iterable[PathLike | tuple[str, ImageSource]]
)


class Entry(NamedTuple):
    id: str
    source: ImageSource
    is_file: bool  # its id is its path


def is_stream(images: Images) -> bool:
    """Whether reading it may block or fail, and cannot be repeated."""
    return not (isinstance(images, dict | list | tuple) or is_one_image(images))


def entries_of(images: Images, on_error: Callable[[OSError], object]) -> Iterator[Entry]:
    listed: Iterable[Any]
    if isinstance(images, Mapping):
        listed = images.items()
    elif isinstance(images, Iterable) and not is_one_image(images) and not _is_pair(images):
        listed = images
    else:
        listed = [images]
    checked = map(_checked, listed)
    for entry in checked if is_stream(images) else list(checked):  # so a bad entry adds nothing
        if isinstance(entry, tuple):
            yield Entry(*entry, is_file=False)
        else:
            for path in image_files(entry, on_error) if os.path.isdir(entry) else [entry]:
                yield Entry(path, path, is_file=True)


def _is_pair(images: object) -> bool:
    """Whether it is one (id, image), and not a tuple of two entries."""
    if not (isinstance(images, tuple) and len(images) == 2 and isinstance(images[0], str)):
        return False
    first, second = images
    if isinstance(second, str | os.PathLike):
        is_path = os.path.exists(first) or os.path.splitext(first)[1].lower() in IMAGE_SUFFIXES
        return not is_path and not os.path.isdir(second)
    return not isinstance(second, tuple)


def _checked(entry: object) -> str | tuple[str, Any]:
    if isinstance(entry, str | os.PathLike):
        if not os.fspath(entry):
            raise InputError("a path is empty; for the current folder, pass '.'")
        return absolute(entry)
    if not (isinstance(entry, tuple) and len(entry) == 2):
        raise InputError(
            f"cannot add a {type(entry).__name__} with no id; "
            "pass paths of files and folders, {id: image}, or (id, image) pairs"
        )
    if not (isinstance(entry[0], str) and entry[0]):
        raise InputError(f"the id {entry[0]!r:.80} is not usable; ids are text, and not empty")
    check_source(entry[1], entry[0])
    return entry
