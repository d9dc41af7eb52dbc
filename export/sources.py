"""What a bundle is made from: a shipped model or a checkpoint. Nothing here needs torch."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from engines import RECIPES
from engines.backbones import BACKBONES
from sdk.bundle import sha256
from sdk.errors import InputError
from training.checkpoint import Checkpoint

CHECKPOINT_FILE = "model.safetensors"


@dataclass(frozen=True)
class Source:
    name: str
    revision: int
    licence: str
    checkpoint: Checkpoint

    @classmethod
    def shipped(cls, name: str) -> Source:
        recipe = RECIPES[name]
        return cls(name, recipe.revision, recipe.licence, Checkpoint.load(recipe.checkpoint))

    @classmethod
    def trained(cls, path: Path) -> Source:
        """`path` is a checkpoint or a training run's folder, and gives the model its name."""
        path = path.absolute() / CHECKPOINT_FILE if path.is_dir() else path.absolute()
        checkpoint = Checkpoint.load(path)
        if "paper" not in checkpoint.notes:
            raise InputError(
                f"{path} is the state of an unfinished run; repeat its `embedx train` command "
                f"to finish it, then export the {CHECKPOINT_FILE} beside it"
            )
        backbone = BACKBONES.get(checkpoint.notes["config"]["model"]["backbone"])
        licence = f"{backbone.licence if backbone else 'your own'} backbone; heads trained by you"
        name = path.parent.name if path.name == CHECKPOINT_FILE else path.stem
        return cls(f"{name}-trained" if name in RECIPES else name, 1, licence, checkpoint)

    @property
    def fingerprint(self) -> str:
        """Of weights and preprocessing, so it is the same on every machine and in any precision."""
        notes = self.checkpoint.notes
        model = notes["config"]["model"]
        parts = {
            "backbone": notes["backbone_sha256"],
            "shapes": [notes["working_side"], model["sizes"], model["taps"], model["local_count"]],
            "arrays": {name: sha256(a.tobytes()) for name, a in self.checkpoint.arrays.items()},
        }
        return sha256(json.dumps(parts, sort_keys=True).encode())
