"""Finding image files, and writing files atomically so that a kill leaves no partial file."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .gif .bmp .tif .tiff .avif .heic .heif .hif"
    " .ppm .pgm .pbm .pnm .jp2".split()
)
# Pictures that cannot be read: cameras' RAW files, and formats that Pillow lacks.
UNREAD_SUFFIXES = frozenset(
    ".3fr .arw .cr2 .cr3 .crw .dcr .dng .erf .iiq .mrw .nef .nrw .orf .pef .raf .raw .rw2 .rwl .sr2"
    " .srf .srw .x3f .dcm .dds .exr .hdr .jxl .jxr .pcx .psb .psd .qoi .svg .tga .wdp .xcf".split()
)
# Where a NAS or a desktop keeps thumbnails, snapshots and deleted files, with no leading dot.
_SYSTEM_FOLDERS = frozenset(
    "@eadir|#recycle|#snapshot|@sharesnap|@recycle|@recently-snapshot|@__thumb|~snapshot|"
    "$recycle.bin|recycler|system volume information|network trash folder|lost+found|"
    "__macosx".split("|")
)


def _reraise(error: OSError) -> None:
    raise error


def image_files(
    folder: str | os.PathLike[str], on_error: Callable[[OSError], object] = _reraise
) -> Iterator[str]:
    """Image files below `folder`, in a stable order. Linked folders are followed, once each.

    A picture that cannot be read is listed too, so that it gets reported, unless a readable one
    has its name: cameras save RAW and JPEG side by side.
    """
    seen = {os.path.realpath(folder)}
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        unseen = []
        # Real folders first, so that a file is listed under its own path, not a symlink's.
        for name in sorted(folders, key=lambda name: (Path(parent, name).is_symlink(), name)):
            real = os.path.realpath(os.path.join(parent, name))
            if not (name.startswith(".") or name.lower() in _SYSTEM_FOLDERS or real in seen):
                seen.add(real)
                unseen.append(name)
        folders[:] = unseen
        parts = {n: os.path.splitext(n.lower()) for n in sorted(names) if not n.startswith(".")}
        readable = {stem for stem, suffix in parts.values() if suffix in IMAGE_SUFFIXES}
        for name, (stem, suffix) in parts.items():
            if suffix in IMAGE_SUFFIXES or (suffix in UNREAD_SUFFIXES and stem not in readable):
                yield os.path.join(parent, name)


def absolute(path: str | os.PathLike[str]) -> str:
    """Links are kept, except before a `..`, which leaves the folder that the link leads to."""
    if os.pardir not in os.fspath(path) or os.pardir not in (parts := Path(path).absolute().parts):
        return os.path.abspath(path)
    last = len(parts) - parts[::-1].index(os.pardir)
    with contextlib.suppress(ValueError):  # no file can have this name
        if os.path.realpath(head := Path(*parts[:last])) != os.path.realpath(os.path.abspath(head)):
            return os.path.join(os.path.realpath(head), *parts[last:])
    return os.path.abspath(path)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def stamp_of(path: str | os.PathLike[str]) -> str:
    """The file's size, mtime and ctime, as a string that changes whenever the file does."""
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def volume_of(path: str) -> str:
    """The mount point of the drive that holds, or would hold, `path`."""
    real = Path(os.path.realpath(path))
    return str(next(folder for folder in real.parents if os.path.ismount(folder)))


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextlib.contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[IO[bytes]]:
    """Yield a temporary file that atomically replaces `path` once it is completely written.

    From the start it has no permission beyond `mode`: by default, those of the file it replaces.
    """
    if mode is None:
        mode = path.stat().st_mode if path.exists() else 0o666
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=mode & 0o777)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
