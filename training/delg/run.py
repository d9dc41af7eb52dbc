"""`embedx train delg`, from folders and files to a checkpoint."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from engines import find_recipe
from sdk.errors import ImageError, InputError
from sdk.images import load_photo
from training.checkpoint import Checkpoint
from training.config import read_config
from training.delg.config import DelgConfig
from training.delg.task import DelgTask
from training.loop import Trained, train
from training.photos import list_photos, read_classes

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
    if not labelled and not unlabelled:
        raise InputError("there is nothing to train on; pass labelled data, or --unlabelled FOLDER")
    recipe = find_recipe(base)
    shipped = read_config(DelgConfig, recipe.config)
    config = read_config(DelgConfig, recipe.config, overrides) if overrides else shipped
    fits = all(getattr(config.model, key) == getattr(shipped.model, key) for key in _SHAPE_OF_HEADS)
    start = Checkpoint.load(recipe.checkpoint) if fits and not from_scratch else None

    groups = [paths for source in labelled for paths in read_classes(source.absolute()).values()]
    singles = [path for folder in unlabelled for path in list_photos(folder.absolute())]
    bad = _unreadable([path for paths in groups for path in paths] + singles)
    groups = [kept for paths in groups if (kept := [path for path in paths if path not in bad])]
    singles = [path for path in singles if path not in bad]
    if not groups and not singles:
        raise InputError("none of the photos can be read; see the causes above")
    return train(DelgTask(config, groups, singles, start), config.loop, out)


def _unreadable(paths: list[str]) -> set[str]:
    """Found now, so that no bad file stops the run hours in."""
    bad = set()
    for path in tqdm(paths, "checking photos", leave=False):
        try:
            load_photo(path, max_side=32)
        except ImageError as error:
            tqdm.write(f"left out {error}", file=sys.stderr)
            bad.add(path)
    return bad
