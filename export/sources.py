"""What a bundle is made from: a shipped model or a checkpoint. Nothing here needs torch."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from engines import SHIPPED
from engines.backbones import BACKBONES, IMAGENET_DEVIATION, IMAGENET_MEAN
from sdk._util.files import sha256
from sdk.errors import InputError
from sdk.preprocess.images import PREPROCESSING
from training.checkpoint import CHECKPOINT_FILE, Checkpoint


@dataclass(frozen=True)
class Source:
    name: str
    revision: int
    licence: str
    checkpoint: Checkpoint
    same_vectors: tuple[str, ...] = ()  # fingerprints of models whose galleries this one reads

    @classmethod
    def shipped(cls, name: str) -> Source:
        """`name` is a model (its newest revision) or one revision, such as "photos-r1"."""
        recipe = SHIPPED[name]
        name = recipe.name
        if recipe.paper == "siglip":  # used as published, so there are no weights of ours
            pinned = BACKBONES[name]
            notes = {"paper": "siglip", "config": {"model": {"backbone": name}}}
            hashes = {"backbone_sha256": pinned.sha256 + pinned.tokenizer_sha256}
            return cls(name, recipe.revision, recipe.licence, Checkpoint(notes | hashes, {}))
        if joint := recipe.joint:
            instance, semantic = cls.shipped(joint.instance), cls.shipped(joint.semantic)
            joined = {
                "backbone": semantic.checkpoint.notes["config"]["model"]["backbone"],
                "fingerprint": semantic.fingerprint,
                "weight": joint.weight,
            }
            notes = instance.checkpoint.notes | {"paper": recipe.paper, "joined": joined}
            own = Checkpoint.load(recipe.checkpoint).arrays
            checkpoint = Checkpoint(notes, instance.checkpoint.arrays | own)
            return cls(name, recipe.revision, recipe.licence, checkpoint)
        earlier = tuple(cls.shipped(revision).fingerprint for revision in recipe.same_vectors)
        checkpoint = Checkpoint.load(recipe.checkpoint)
        return cls(name, recipe.revision, recipe.licence, checkpoint, earlier)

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
        used = [
            BACKBONES[v]
            for v in checkpoint.notes["config"]["model"].values()
            if str(v) in BACKBONES
        ]
        licence = "; ".join(
            ["trained by you", *{f"{b.repository} is {b.licence}": 0 for b in used}]
        )
        name = path.parent.name if path.name == CHECKPOINT_FILE else path.stem
        return cls(f"{name}-trained" if name in SHIPPED else name, 1, licence, checkpoint)

    @property
    def fingerprint(self) -> str:
        """A hash of the weights and preprocessing: the same on any machine, in any precision."""
        notes = self.checkpoint.notes
        parts = notes | {
            "config": notes["config"]["model"],
            "arrays": {name: sha256(a.tobytes()) for name, a in self.checkpoint.arrays.items()},
        }
        # The first release's models keep the fingerprints that their stores hold.
        if self.revision > 1 or "joined" in notes:
            normalisation = {"mean": IMAGENET_MEAN, "deviation": IMAGENET_DEVIATION}
            parts |= {"revision": self.revision, "preprocessing": PREPROCESSING | normalisation}
        return sha256(json.dumps(parts, sort_keys=True).encode())
