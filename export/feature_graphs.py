"""Writes the graphs that come with `sdk`: `python -m export.feature_graphs`.

Run it after any change to `training/local_features` or `training/appearance`.
A test fails until then.
"""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np
import skimage

from engines import APPEARANCE_WEIGHTS, RECIPES
from export.draft import Draft, npz
from export.from_torch import describe, run, to_onnx
from export.networks import Network
from export.variants import Variants
from sdk._util.arrays import Arrays, padded
from sdk.bundle.layout import codebook_file, reference_file
from sdk.bundle.manifest import MAX_BATCH, Manifest
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import ImageSettings
from sdk.features.codebook import Codebook
from sdk.features.extractors import STORED_KEYPOINTS
from sdk.features.graphs import (
    APPEARANCE_GRAPH,
    BUILTIN,
    NEIGHBOURS_GRAPH,
    SIFT_PREFIX,
    WORD_GRAPH,
    WORDS_GRAPH,
)
from sdk.features.sift import QUERY_KEYPOINTS, Canvas
from sdk.matching.alignment import Picture, align
from sdk.matching.geometry import GeometricMatch
from sdk.preprocess.images import Photo, load_photo
from sdk.retriever import DEFAULT_MODEL
from training.appearance.model import Appearance
from training.checkpoint import Checkpoint
from training.local_features.neighbours import Neighbours
from training.local_features.sift import Sift
from training.local_features.words import QUERY_WORDS, Words
from training.state import load_trained_state

# Height, width and keypoints: for small images, for landscapes and portraits, and for squares.
CANVASES = ((320, 384, 750), (480, 640, QUERY_KEYPOINTS), (544, 544, QUERY_KEYPOINTS))
WORDS_BLOCK = 375  # descriptors in one item, so that few keypoints cost little
KEYPOINT_TOLERANCE = 0.02  # pixels and radians, within which the gate takes two for the same

_PHOTOS = ("motorcycle_left.png", "rocket.jpg")  # the second has too few points to fill the rows
_LARGE_BATCH = 4  # a scale space or a table of cosines takes much memory


def networks(codebook: Codebook) -> dict[str, Network]:
    photos, found = (
        [load_photo(Path(skimage.__path__[0], "data", name), max_side=640) for name in _PHOTOS],
        {},
    )
    for height, width, count in CANVASES:
        canvas = Canvas(f"{SIFT_PREFIX}{width}x{height}", height, width)
        found[canvas.graph] = Network(
            Sift(height, width, count),
            canvas.inputs(photos),
            Sift.output_names,
            {"descriptors": "keypoints"},
            tolerance=KEYPOINT_TOLERANCE,
            max_batch=_LARGE_BATCH,
        )
    outputs = run(found[canvas.graph])
    descriptors = _rounded(outputs["descriptors"][0])
    blocks = descriptors.reshape(-1, WORDS_BLOCK, descriptors.shape[1])

    few = blocks[:2, ::3].repeat(3, axis=1)  # repeats compress

    def words(count: int, blocks: np.ndarray) -> Network:
        inputs = codebook.graph_inputs(blocks)
        return Network(Words(count), inputs, Words.output_names, max_batch=2 * MAX_BATCH)

    projected = _rounded(run(words(QUERY_WORDS, blocks))["projected"]).reshape(len(descriptors), -1)
    stored, query = projected[::3], np.delete(projected, np.s_[::3], axis=0)
    # Stored rows are repeated, not padded: padding ties with everything, and engines break ties
    # each in their own way.
    shape = STORED_KEYPOINTS, projected.shape[1]
    pairs = {
        "stored": np.stack([np.resize(rows, shape) for rows in (stored, query)]),
        "query": np.stack([padded(rows, QUERY_KEYPOINTS) for rows in (query, stored)]),
    }
    return found | {
        WORDS_GRAPH: words(QUERY_WORDS, few),
        WORD_GRAPH: words(1, few),
        APPEARANCE_GRAPH: _appearance(photos[0], _rounded(outputs["keypoints"][0, :, :2])),
        NEIGHBOURS_GRAPH: Network(
            Neighbours(), pairs, Neighbours.output_names, max_batch=_LARGE_BATCH
        ),
    }


def _appearance(photo: Photo, keypoints: np.ndarray) -> Network:
    """With pairs from the same to the clearly different, so that the gate sees the whole range."""
    model, pixels, size = Appearance().eval(), np.asarray(photo.pixels), photo.pixels.size
    load_trained_state(model, Checkpoint.load(APPEARANCE_WEIGHTS).part("model"))
    inliers, stored = (
        keypoints[::40].astype(float),
        Picture(pixels[::2, ::2].copy(), size, keypoints),
    )
    match = GeometricMatch(np.eye(3), inliers, inliers + 1, size, verified=True, beyond_chance=0)
    queries = [np.roll(pixels, shift, axis=1) for shift in (0, 12, 24, 200)]
    queries += [pixels // 2, pixels[..., ::-1].copy()]
    aligned = [align(stored, Picture(query, size, keypoints), match) for query in queries]
    inputs = {name: np.stack([each[name] for each in aligned]) for name in aligned[0]}
    return Network(model.requires_grad_(False), inputs, Appearance.output_names)


def write(folder: Path) -> Bundle:
    """The codebook is the default model's. It serves the Verifier, whose models have none."""
    recipe = RECIPES[DEFAULT_MODEL]
    draft = Draft(
        Manifest("local-features", 1, "features", "", recipe.licence, ImageSettings(), {}, {})
    )
    codebook = Checkpoint.load(recipe.checkpoint).part("codebook.rootsift")
    draft.put(codebook_file("rootsift"), npz(codebook))
    for name, network in networks(Codebook.read(draft, "rootsift")).items():
        outputs = run(network)
        draft.manifest.graphs[name] = describe(network, outputs)
        draft.put(reference_file(name), npz(network.inputs | _compact(outputs)))
        model = to_onnx(network.module.eval(), network.inputs, list(network.outputs))
        Variants(draft, name, None, print).validate_and_add("fp32", model)
    shutil.rmtree(folder, ignore_errors=True)
    return draft.publish(folder)


def _rounded(unit_rows: np.ndarray) -> np.ndarray:
    """So that they compress. It costs a cosine 0.00002, a fifth of what the gate allows."""
    return np.round(unit_rows * 512) / 512


def _compact(outputs: Arrays) -> Arrays:
    return {n: _rounded(x) if n in ("descriptors", "projected") else x for n, x in outputs.items()}


if __name__ == "__main__":
    for graph_name, graph in write(BUILTIN).manifest.graphs.items():
        print(graph_name, graph.variants["fp32"]["gate"])
