"""`embedx train delg`, from folders and files to a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from engines import find_recipe
from training.checkpoint import Checkpoint
from training.config import read_config
from training.delg.config import DelgConfig
from training.delg.task import DelgTask
from training.loop import Trained, train
from training.photos import read_photos

# With these as shipped, the shipped heads fit the model and are a better start than random ones.
_SHAPE_OF_HEADS = ("backbone", "taps", "whitening_rank", "attention_width")


def train_delg(
    labelled: Sequence[Path],
    unlabelled: Sequence[Path],
    out: Path,
    *,
    base: str,
    overrides: Path | None = None,
    from_scratch: bool = False,
) -> Trained | None:
    """Train with the config of the shipped model `base`, changed by the file `overrides`."""
    recipe = find_recipe(base, "delg")
    shipped = read_config(DelgConfig, recipe.config)
    config = read_config(DelgConfig, recipe.config, overrides) if overrides else shipped
    fits = all(getattr(config.model, key) == getattr(shipped.model, key) for key in _SHAPE_OF_HEADS)
    start = Checkpoint.load(recipe.checkpoint) if fits and not from_scratch else None

    groups, singles = read_photos(labelled, unlabelled)
    return train(DelgTask(config, groups, singles, start), config.loop, out)
