"""`embedx train delg`, from folders and files to a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from engines import find_recipe
from sdk.errors import InputError
from training.config import read_config, read_recipe
from training.data.photos import read_photos
from training.delg.config import DelgConfig
from training.delg.task import DelgTask
from training.delg.tuning import TuningTask
from training.loop import Trained, train

# If these keys are unchanged, the shipped heads fit, and are a better start than random weights.
_SHAPE_OF_HEADS = ("backbone", "taps", "whitening_rank", "whitening_symmetric", "attention_width")
_TUNING = Path(__file__).with_name("tuning.toml")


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
    config, start = read_recipe(
        DelgConfig, recipe, overrides, _SHAPE_OF_HEADS, from_scratch=from_scratch
    )
    groups, singles = read_photos(labelled, unlabelled)
    tuning = read_config(DelgConfig, recipe.config, _TUNING, overrides)
    model = tuning.model
    is_plain = model.local_features == "rootsift" and not (model.trainable_stages or singles)
    if start and model.adapter and is_plain:
        return train(TuningTask(tuning, groups, start), tuning.loop, out)
    if config.model.adapter:
        raise InputError(
            "model.adapter needs labelled photos alone, and a shipped model's weights as they are, "
            "with RootSIFT; leave it out"
        )
    return train(DelgTask(config, groups, singles, start), config.loop, out)
