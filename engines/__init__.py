"""The shipped models, by name and revision: their configs and their trained weights.

TensorRT engines are not here: `embedx export` builds those into a bundle, on the device.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from sdk.bundle.manifest import revision_name
from sdk.errors import InputError

_FOLDER = Path(__file__).parent
GRAPHS = _FOLDER / "graphs"  # each revision's, without its weights
APPEARANCE_WEIGHTS = _FOLDER / "appearance.safetensors"  # of the check that all models share


SIGLIP_WEIGHT = 0.15  # SigLIP's share of a cosine in dinov2-siglip2; above 0 and below 1


@dataclass(frozen=True)
class Joint:
    """Two shipped revisions whose image vectors are concatenated into one global vector."""

    instance: str  # a retrieval model, which also gives the local features and codebooks
    semantic: str  # a SigLIP model
    weight: float  # of `semantic`

    def __post_init__(self) -> None:
        if not 0 < self.weight < 1:
            raise InputError(f"weight={self.weight!r}: choose a value above 0 and below 1")


@dataclass(frozen=True)
class Recipe:
    name: str
    paper: str  # which code trains and exports it
    revision: int  # goes up with every change to the weights or the preprocessing
    licence: str
    # Earlier revisions of a Verifier with this very tower, whose galleries it therefore reads.
    same_vectors: tuple[str, ...] = ()
    joint: Joint | None = None  # its checkpoint holds only the mean of its semantic vectors

    @property
    def config(self) -> Path:
        """For training. A checkpoint holds the config that it was trained with."""
        return _FOLDER / f"{self.name}.toml"

    @property
    def checkpoint(self) -> Path:
        return _FOLDER / f"{revision_name(self.name, self.revision)}.safetensors"


_RESEARCH = "Apache-2.0 backbone; heads trained on UKBench and Flickr8k, which are research data"
_OPEN = "Apache-2.0 backbone; heads trained on Flickr photos under CC BY 2.0"

# Oldest first. A released revision stays for good, since the stores that it filled need it.
_REVISIONS = (
    Recipe("dinov2-small", "delg", 1, _RESEARCH),
    Recipe("delg", "delg", 1, _RESEARCH),
    Recipe("siglip2-base", "siglip", 1, "Apache-2.0"),
    Recipe("photos", "siamese", 1, _RESEARCH),
    Recipe("omniglot", "siamese", 1, "trained on Omniglot, which is under the MIT licence"),
    Recipe("dinov2-small", "delg", 2, _OPEN),
    Recipe("photos", "siamese", 2, _OPEN, same_vectors=("photos-r1",)),
    Recipe("delg", "delg", 2, _OPEN.replace("Apache-2.0", "BSD-3-Clause")),
    Recipe(
        "dinov2-siglip2",
        "joint",
        1,
        "Apache-2.0 backbones; heads trained on Flickr photos under CC BY 2.0",
        joint=Joint("dinov2-small-r2", "siglip2-base-r1", SIGLIP_WEIGHT),
    ),
)
RECIPES = {recipe.name: recipe for recipe in _REVISIONS}  # each model's newest revision
REVISIONS = {revision_name(recipe.name, recipe.revision): recipe for recipe in _REVISIONS}
SHIPPED = RECIPES | REVISIONS


def find_recipe(name: str, paper: str) -> Recipe:
    names = [recipe.name for recipe in RECIPES.values() if recipe.paper == paper]
    if name in SHIPPED and (joint := SHIPPED[name].joint):
        raise InputError(
            f"{name} cannot be trained: it joins {joint.instance} and {joint.semantic}, and has no "
            f"weights of its own; choose from {', '.join(names)}"
        )
    if name not in names:
        raise InputError(
            f"no shipped {paper} model is called {name!r}; choose from {', '.join(names)}"
        )
    return RECIPES[name]
