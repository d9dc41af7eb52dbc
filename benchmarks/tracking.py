"""A tracker's accuracy and cost on a video of one flat object, and the cost of `find_all`.

python -m benchmarks.tracking video.mp4 lid.jpg ground_truth.json --distractors ukbench
"""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import cv2
import numpy as np

from benchmarks.video import Video
from sdk import Retriever

_PATH = click.Path(exists=True, path_type=Path)
_EVERY = 10  # frames, of which one is also searched


@click.command()
@click.argument("video", type=_PATH)
@click.argument("reference", type=_PATH)
@click.argument("truth", type=_PATH)
@click.option("--distractors", type=_PATH, multiple=True)
@click.option("--store", type=click.Path(path_type=Path), help="Keep the index in this file.")
def main(
    video: Path, reference: Path, truth: Path, distractors: tuple[Path, ...], store: Path | None
) -> None:
    """TRUTH holds `{"lid_corners": {frame number: four corners}}`."""
    corners, sift = json.loads(truth.read_bytes())["lid_corners"], cv2.SIFT.create()
    times: dict[str, list[float]] = {}

    def timed(name: str, call: Callable[[np.ndarray], list], frame: np.ndarray) -> list:
        start = time.perf_counter()
        result = call(frame)
        times.setdefault(name, []).append(1000 * (time.perf_counter() - start))
        return result

    def extract(frame: np.ndarray) -> list:
        return list(sift.detectAndCompute(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), None))

    with (
        tempfile.TemporaryDirectory() as folder,
        Retriever(store or Path(folder, "store.db"), channels="bgr") as retriever,
    ):
        retriever.add([("wanted", reference), *distractors])
        tracker, found, alone, others, numbers = retriever.tracker(), [], [], 0, set()
        for number, frame in enumerate(Video(video)):
            hits = timed("update", tracker.update, frame)
            wanted = [hit for hit in hits if hit.id == "wanted"]
            found.append(bool(wanted))
            others += len(hits) - len(wanted[:1])
            numbers |= {hit.track for hit in wanted}
            if wanted and str(number) in corners:
                errors = np.linalg.norm(
                    np.subtract(wanted[0].outline, corners[str(number)]), axis=1
                )
                print(
                    f"frame {number}: corners {errors.mean():.1f} px off, worst {errors.max():.1f}"
                )
            if number % _EVERY == 0:
                timed("OpenCV's SIFT", extract, frame)
                timed("search", retriever.search, frame)
                alone.append(
                    any(h.id == "wanted" for h in timed("find_all", retriever.find_all, frame))
                )
    print(
        f"tracked in {np.mean(found):.1%} of frames, as {len(numbers)} tracks; {others} other hits"
    )
    print(f"found by find_all in {np.mean(alone):.1%} of {len(alone)} frames")
    for name, spent in times.items():
        print(f"{name}: mean {np.mean(spent):.1f} ms, median {np.median(spent):.1f} ms")


if __name__ == "__main__":
    main()
