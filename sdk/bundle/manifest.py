"""A bundle's manifest: its model, its graphs, and the checksum of each file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sdk._util.arrays import Arrays
from sdk._util.files import sha256
from sdk.bundle.layout import MANIFEST
from sdk.bundle.settings import SETTINGS_OF_TASK, ImageSettings
from sdk.errors import BundleError

FORMAT_VERSION = 1
MAX_BATCH = 8  # of a network's graph

Settings = TypeVar("Settings", bound=ImageSettings)


class NewerBundleError(BundleError):
    """A later release wrote it."""


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]  # without the batch axis

    @classmethod
    def describe(cls, batches: Arrays) -> dict[str, Tensor]:
        return {name: cls(array.dtype.name, array.shape[1:]) for name, array in batches.items()}


@dataclass(frozen=True)
class Graph:
    """One network of a bundle, in all its variants."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    # Output -> the output that holds its rows' keypoint positions. Top-k orders rows differently in
    # each precision, so the accuracy gate pairs rows by position, not by index.
    located_by: dict[str, str]
    max_batch: int
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)  # name -> export metrics
    tolerance: float = 2e-5  # two positions that differ by less than this count as equal


@dataclass(frozen=True)
class Manifest:
    name: str
    revision: int
    task: str
    fingerprint: str
    licence: str
    settings: ImageSettings
    graphs: dict[str, Graph]
    files: dict[str, str]  # name -> SHA-256

    @property
    def names(self) -> tuple[str, str]:
        """The names that select this model: without and with its revision."""
        return self.name, revision_name(self.name, self.revision)

    def settings_as(self, kind: type[Settings]) -> Settings:
        """The settings, narrowed to `kind`. The caller must have checked the task."""
        assert isinstance(self.settings, kind)
        return self.settings

    def to_json(self) -> bytes:
        content = json.loads(json.dumps({"format": FORMAT_VERSION, **asdict(self)}))
        return json.dumps({**content, "checksum": _checksum(content)}, indent=1).encode()

    @classmethod
    def read(cls, path: Path) -> Manifest:
        try:
            return cls.parse(path.read_bytes(), path)
        except OSError as error:
            raise BundleError(
                f"{path.parent} is not a bundle ({MANIFEST}: {error.strerror}); "
                "pass a folder that `embedx export` wrote"
            ) from error

    @classmethod
    def parse(cls, data: bytes, path: Path) -> Manifest:
        try:
            content = json.loads(data)
            if content["format"] > FORMAT_VERSION:
                raise NewerBundleError(
                    f"{path.parent} is a bundle of format {content['format']}, and this embedx "
                    f"reads up to {FORMAT_VERSION}; upgrade embedx"
                )
            if content.pop("checksum") != _checksum(content):
                raise ValueError("its checksum does not match")
            kind = SETTINGS_OF_TASK.get(content["task"], ImageSettings)
            settings = msgspec.convert(content["settings"], kind)
            return replace(msgspec.convert(content, cls), settings=settings)
        except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
            raise BundleError(
                f"{path} is damaged ({error}); copy or export the bundle again"
            ) from error


def _checksum(content: dict[str, Any]) -> str:
    return sha256(json.dumps(content, sort_keys=True).encode())


def revision_name(name: str, revision: int) -> str:
    """The name that pins one revision. The bare model name means the newest revision."""
    return f"{name}-r{revision}"
