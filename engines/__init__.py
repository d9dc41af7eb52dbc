"""The shipped models. Each has a training config and trained heads in this folder."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from sdk.errors import InputError

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Recipe:
    name: str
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
    recipe.name: recipe for recipe in (Recipe("dinov2-small", 1, _HEADS), Recipe("delg", 1, _HEADS))
}


def find_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise InputError(f"no shipped model is called {name!r}; choose from {', '.join(RECIPES)}")
    return RECIPES[name]
