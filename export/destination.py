"""What an export may do with the folder that it was given."""

from __future__ import annotations

from pathlib import Path

from export.errors import ExportError
from export.foreign.source import ForeignSource
from export.sources import Source
from sdk.bundle.layout import MANIFEST, are_bundle_files
from sdk.bundle.manifest import NewerBundleError
from sdk.bundle.reader import Bundle
from sdk.errors import BundleError


def existing_bundle(
    source: Source | ForeignSource | Bundle, out: Path, replace: bool
) -> Bundle | None:
    """The intact bundle of this model in `out`, if any. Raises if `out` holds something else."""
    fingerprint = (source.manifest if isinstance(source, Bundle) else source).fingerprint
    try:
        existing = Bundle(out)
    except BundleError as error:
        manifest = (out / MANIFEST).read_bytes() if (out / MANIFEST).is_file() else b""
        is_ours = fingerprint.encode() in manifest and not isinstance(error, NewerBundleError)
        if manifest and not replace and not is_ours:
            raise ExportError(f"{error}. To overwrite it, pass --replace") from error
        if out.exists() and not _is_overwritable(out):
            raise ExportError(
                f"{out} exists and is not a bundle; choose a new or empty folder"
            ) from None
        return None
    if existing.manifest.fingerprint == fingerprint:
        return existing if _is_intact(existing) else None
    if not replace:
        raise ExportError(
            f"{out} holds another model, {existing.manifest.name}, which stores may need; "
            "choose another --out, or pass --replace"
        )
    return None


def _is_intact(bundle: Bundle) -> bool:
    try:
        bundle.check()
    except BundleError:
        return False
    return True


def _is_overwritable(folder: Path) -> bool:
    """Whether `folder` is empty or holds only leftover bundle files."""
    if not folder.is_dir():
        return False
    names = {path.name for path in folder.glob("[!.]*")}
    return not names or are_bundle_files(names)
