"""`embedx train siamese`, from folders to a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from engines import find_recipe
from sdk.errors import InputError
from training.config import read_config, read_recipe
from training.data.photos import read_photos
from training.loop import Trained, train
from training.siamese.calibration import WAYS
from training.siamese.config import SiameseConfig
from training.siamese.omniglot import RUN_ALPHABETS, Alphabet, read_alphabets
from training.siamese.task import SiameseTask

KOCH = Path(__file__).with_name("koch.toml")
_KOCH_CONFIGS = {"koch": [KOCH], "koch-quick": [KOCH, KOCH.with_name("koch-quick.toml")]}
_SHAPE = ("tower", "side", "filters", "kernels", "width")


def train_siamese(
    labelled: Sequence[Path],
    unlabelled: Sequence[Path],
    out: Path,
    *,
    base: str,
    overrides: Path | None = None,
    from_scratch: bool = False,
    trials: int = 0,
) -> Trained | None:
    """Train with Koch's config or a shipped model's, changed by the file `overrides`.

    With `trials`, search for the settings, and return the best run.
    """
    if base in _KOCH_CONFIGS:
        config, start = read_config(SiameseConfig, *_KOCH_CONFIGS[base], overrides), None
    else:
        recipe = find_recipe(base, "siamese")
        config, start = read_recipe(
            SiameseConfig, recipe, overrides, _SHAPE, from_scratch=from_scratch
        )
    training, held_out = _read(labelled, unlabelled, config)
    if trials:
        from training.siamese.search import search

        return search(config, training, held_out, out, trials)
    task = SiameseTask(config, training, held_out, start)
    return train(task, config.loop, out)


def _read(
    labelled: Sequence[Path], unlabelled: Sequence[Path], config: SiameseConfig
) -> tuple[list[Alphabet], list[Alphabet]]:
    """Return the training alphabets and the validation alphabets."""
    training: list[Alphabet] = []
    held_out: list[Alphabet] = []
    folders = []
    for source in (path.absolute() for path in labelled):
        if not (background := read_alphabets(source, "background")):
            folders.append(source)
            continue
        if not config.model.takes_drawings:
            raise InputError(f"{source} holds drawings; pass --model omniglot, or --model koch")
        training += background.values()
        evaluation = read_alphabets(source, "evaluation")
        held_out += [classes for name, classes in evaluation.items() if name not in RUN_ALPHABETS]
        if not held_out:
            raise InputError(f"validation needs images_evaluation; put it in {source} too")
    if folders or unlabelled or not training:
        groups, singles = read_photos(folders, unlabelled)
        rng = np.random.default_rng(config.loop.seed)
        for classes in filter(None, (groups, [[path] for path in singles])):
            if len(classes) < 4:
                raise InputError(
                    f"there are {len(classes)} classes or unlabelled images; give at least 4, "
                    "so that 2 can be held out for validation"
                )
            shuffled: Alphabet = [list(classes[i]) for i in rng.permutation(len(classes))]
            max_held = min(len(classes) - 2, WAYS * config.data.validation_runs)
            held = int(np.clip(len(classes) * config.data.validation_share, 2, max_held))
            held_out.append(shuffled[:held])
            training.append(shuffled[held:])
    return training, held_out
