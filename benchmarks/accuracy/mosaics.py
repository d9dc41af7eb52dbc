"""Writes 9-megapixel mosaics of phone photos for `embedx eval`.

python -m benchmarks.accuracy.mosaics covers/Reference covers/Palm mosaics
"""

from __future__ import annotations

import shutil
from pathlib import Path

import click
import msgspec
import numpy as np
from PIL import Image, ImageOps

from benchmarks.accuracy.boxes import GALLERY, TRUTH_FILE, Frame, Object
from sdk._util.files import image_files
from sdk.preprocess.images import load_photo

COLUMNS, ROWS, CELL = 4, 3, 866
ABSENT = 3  # of each mosaic's photos show what is not stored, and one is there twice
_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("stored", type=_PATH)
@click.argument("photos", type=_PATH)
@click.argument("out", type=_PATH)
@click.option("--count", default=10)
def main(stored: Path, photos: Path, out: Path, count: int) -> None:
    """PHOTOS are named like the STORED images that they show. A quarter of those are left out."""
    rng, frames = np.random.default_rng(0), {}
    names = rng.permutation([Path(path).name for path in image_files(stored)]).tolist()
    absent, present = names[: len(names) // 4], names[len(names) // 4 :]
    (out / GALLERY).mkdir(parents=True)
    for name in present:
        shutil.copy(stored / name, out / GALLERY)
    for number in range(count):
        chosen = rng.choice(present, COLUMNS * ROWS - ABSENT - 1, replace=False).tolist()
        chosen += [chosen[0], *rng.choice(absent, ABSENT, replace=False)]
        sheet, frame = Image.new("RGB", (COLUMNS * CELL, ROWS * CELL)), Frame([])
        for cell, name in enumerate(rng.permutation(chosen).tolist()):
            x, y = cell % COLUMNS * CELL, cell // COLUMNS * CELL
            sheet.paste(ImageOps.pad(load_photo(photos / name).pixels, (CELL, CELL)), (x, y))
            if name in present:
                frame.objects.append(
                    Object(Path(name).stem, (x, y, x + CELL, y + CELL), loose=True)
                )
        sheet.save(out / f"{number}.jpg", quality=90)
        frames[f"{number}.jpg"] = frame
    (out / TRUTH_FILE).write_bytes(msgspec.json.encode(frames))


if __name__ == "__main__":
    main()
