"""COLMAP's retrieval as a peer: SIFT, a vocabulary tree with Hamming embedding, vote-and-verify.

Its published vocabulary is a download, so one is learned from the stored photos, which favours it.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from benchmarks.speed.contenders import Jobs, Setting, cycling_job
from sdk._util.machine import thread_budget

SIDE, MAX_KEYPOINTS = 480, 1500  # every photo is brought to this side, and not doubled
VERIFIED = 20  # of the best images by their words
_MAX_WORDS, _SAMPLES_PER_WORD = 8192, 20


class Colmap:
    label = "COLMAP, vocabulary tree with spatial verification"

    def __init__(self, setting: Setting) -> None:
        import pycolmap

        pycolmap.logging.minloglevel = pycolmap.logging.ERROR
        self._colmap, self._workload = pycolmap, setting.workload
        self._threads = {"num_threads": thread_budget(setting.request.threads)}
        self._folder = Path(tempfile.mkdtemp(dir=setting.workload.folder))
        sift = {"max_num_features": MAX_KEYPOINTS, "first_octave": 0}
        options = pycolmap.FeatureExtractionOptions(sift=sift, **self._threads)
        self._sift = pycolmap.FeatureExtractor.create(options, pycolmap.Device.cpu)
        self._extract(setting.workload.small[0])

    def jobs(self) -> Jobs:
        kind = self._colmap.VisualIndex
        self._stored = [self._extract(path) for path in self._workload.small]
        index = self._learn_vocabulary([each.to_float() for _, each in self._stored])
        index.write(self._folder / "vocabulary")
        for number, (keypoints, descriptors) in enumerate(self._stored):
            index.add(kind.IndexOptions(**self._threads), number, keypoints, descriptors.to_float())
        index.prepare()
        options = kind.QueryOptions(
            max_num_images=VERIFIED, num_images_after_verification=VERIFIED, **self._threads
        )

        def search(files: list[str]) -> None:
            keypoints, descriptors = self._extract(files[0])
            index.query(options, keypoints, descriptors.to_float(), [])

        return {("search", 1): cycling_job(self._workload.queries, 1, search)}

    def first_hits(self) -> list[str | None]:
        """`query` gives Python no result, so they come from COLMAP's own pairing, which calls it.

        That indexes the queries too, so it is asked for as many more images, and they are skipped.
        """
        colmap, stored = self._colmap, self._workload.small
        features = [*self._stored, *map(self._extract, self._workload.queries)]
        count = VERIFIED + len(self._workload.queries)
        options = colmap.VocabTreePairingOptions(
            num_images=count,
            num_images_after_verification=count,
            vocab_tree_path=self._folder / "vocabulary",
            **self._threads,
        )
        with colmap.Database.open(self._folder / "images.db") as database:
            camera = colmap.Camera(model="SIMPLE_PINHOLE", width=1, height=1, params=[1, 0, 0])
            camera_id, ids = database.write_camera(camera), []
            for number, (keypoints, descriptors) in enumerate(features):
                image = database.write_image(colmap.Image(name=str(number), camera_id=camera_id))
                database.write_keypoints(image, colmap.keypoints_to_matrix(keypoints))
                database.write_descriptors(image, descriptors)
                ids.append(image)
            paths, asked = dict(zip(ids, stored, strict=False)), ids[len(stored) :]
            pairs = colmap.VocabTreePairGenerator(options, database, asked).all_pairs()
        firsts = {query: paths[hit] for query, hit in reversed(pairs) if hit in paths}
        return [firsts.get(query) for query in asked]

    def accuracy(self) -> None:
        """It runs no network."""

    def _learn_vocabulary(self, descriptors: list[Any]) -> Any:
        rows = np.random.default_rng(0).permutation(np.vstack([x.data for x in descriptors]))
        words = min(_MAX_WORDS, len(rows) // _SAMPLES_PER_WORD)
        sample = self._colmap.FeatureDescriptorsFloat(
            descriptors[0].type, rows[: words * _SAMPLES_PER_WORD]
        )
        index = self._colmap.VisualIndex.create(128, 64)
        settings = {"num_visual_words": words, "num_iterations": 10, "num_rounds": 1}
        index.build(self._colmap.VisualIndex.BuildOptions(**settings, **self._threads), sample)
        return index

    def _extract(self, path: str) -> tuple[Any, Any]:
        with Image.open(path) as image:
            grey = ImageOps.contain(image.convert("L"), (SIDE, SIDE), Image.Resampling.BILINEAR)
        return self._sift.extract_from_uint8_array(np.asarray(grey))
