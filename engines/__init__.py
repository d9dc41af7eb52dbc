"""The shipped models. Those trained here have their config and their weights in this folder."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from sdk.errors import InputError

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Recipe:
    name: str
    paper: str  # which code trains and exports it
    revision: int  # goes up with every change to the weights or the preprocessing
    licence: str

    @property
    def config(self) -> Path:
        return _FOLDER / f"{self.name}.toml"

    @property
    def checkpoint(self) -> Path:
        return _FOLDER / f"{self.name}.safetensors"


_HEADS = "Apache-2.0 backbone; heads trained on UKBench and Flickr8k, which are research data"

RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("dinov2-small", "delg", 1, _HEADS),
        Recipe("delg", "delg", 1, _HEADS),
        Recipe("siglip2-base", "siglip", 1, "Apache-2.0"),
        Recipe("photos", "siamese", 1, _HEADS),
        Recipe("omniglot", "siamese", 1, "trained on Omniglot, which is under the MIT licence"),
    )
}


def find_recipe(name: str, paper: str) -> Recipe:
    names = [recipe.name for recipe in RECIPES.values() if recipe.paper == paper]
    if name not in names:
        raise InputError(
            f"no shipped {paper} model is called {name!r}; choose from {', '.join(names)}"
        )
    return RECIPES[name]
