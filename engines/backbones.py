"""Pretrained backbones, pinned by revision and checksum."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from sdk._util.files import sha256
from sdk.errors import InputError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
SIGLIP_TABLE = "text_model.embeddings.token_embedding.weight"
_FILES = (".safetensors", ".onnx")


@dataclass(frozen=True)
class Backbone:
    repository: str
    revision: str
    sha256: str
    licence: str
    tokenizer_sha256: str = ""


BACKBONES = {
    "dinov2-small": Backbone(
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        "Apache-2.0",
    ),
    "dinov2-base": Backbone(
        "facebook/dinov2-base",
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
        "Apache-2.0",
    ),
    "resnet50": Backbone(
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        "Apache-2.0",
    ),
    "resnet50-tv": Backbone(
        "timm/resnet50.tv_in1k",
        "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
        "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
        "BSD-3-Clause",
    ),
    "siglip2-base": Backbone(
        "google/siglip2-base-patch16-224",
        "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
        "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b",
        "Apache-2.0",
        "cb9140fae3ac5122c972d37adf83e1248471a38147ad76f8215c8872c6fd8322",
    ),
}


def is_hub_model(name: str) -> bool:
    """Whether `name` is a Hugging Face or timm model's folder, or its name on the hub."""
    if Path(name).exists():
        return Path(name, "config.json").is_file()
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not name.endswith(_FILES)


def hub_folder(name: str) -> Path:
    """With its configs and safetensors, and none of its code or pickles."""
    from huggingface_hub import snapshot_download

    try:
        patterns = ["config.json", "preprocessor_config.json", "model*.safetensors*"]
        folder = Path(
            name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns)
        )
    except Exception as error:  # the hub passes on whatever its HTTP client raises
        raise InputError(
            f"{name!r} is no path here, and cannot be downloaded from huggingface.co ({error}); "
            "check the name, or pass the model's folder"
        ) from error
    if not any(folder.glob("model*.safetensors")):
        raise InputError(f"{name} has no model.safetensors; save its weights as safetensors")
    return folder


def read_backbone(name: str, expected_sha256: str | None = None) -> bytes:
    """The safetensors of a pinned backbone, of a model on the hub, or at the path `name`."""
    if pinned := BACKBONES.get(name):
        return _checked(_download(pinned, "model.safetensors"), pinned.sha256)
    paths = (
        sorted(hub_folder(name).glob("model*.safetensors")) if is_hub_model(name) else [Path(name)]
    )
    if not paths[0].is_file():
        raise InputError(
            f"the backbone {name!r} is no file; give a safetensors file's path, a model's name on "
            f"the hub, or one of {', '.join(BACKBONES)}"
        )
    data = b"".join(path.read_bytes() for path in paths)
    if expected_sha256 not in (None, sha256(data)):
        raise InputError(
            f"{name} does not have the SHA-256 {expected_sha256}; restore the file trained with"
        )
    return data


def siglip_tokenizer(name: str, length: int) -> str:
    """The published tokenizer, set to lower-case and truncate as in the model's training."""
    pinned = BACKBONES[name]
    settings = json.loads(_checked(_download(pinned, "tokenizer.json"), pinned.tokenizer_sha256))
    steps = [{"type": "Lowercase"}, settings["normalizer"]]
    settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
    settings["truncation"] = {"max_length": length, "strategy": "LongestFirst", "stride": 0}
    settings["padding"]["strategy"] = {"Fixed": length}
    return json.dumps(settings, ensure_ascii=False)


def _checked(path: Path, expected: str) -> bytes:
    """A wrong download is deleted, so that the next attempt fetches it again."""
    if sha256(data := path.read_bytes()) != expected:
        with contextlib.suppress(OSError):
            path.resolve().unlink()
            path.unlink(missing_ok=True)
        raise InputError(
            f"the download of {path} does not have the SHA-256 {expected}; repeat the command, "
            "and if that fails too, check any proxy or mirror"
        )
    return data


def _download(backbone: Backbone, file: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    where = backbone.repository, file
    cached = try_to_load_from_cache(*where, revision=backbone.revision)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(hf_hub_download(*where, revision=backbone.revision))
    except Exception as error:  # the hub passes on whatever its HTTP client raises
        raise InputError(
            f"cannot download {backbone.repository} from huggingface.co ({error}); repeat the "
            "command, or export on a machine with a network and copy the bundle here"
        ) from error
