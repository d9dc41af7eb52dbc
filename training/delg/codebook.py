"""Learning the visual words of `sdk.features.codebook`."""

from __future__ import annotations

import dataclasses

import cv2
import numpy as np
import torch

from sdk.errors import InputError
from sdk.features.codebook import BITS, CENTROIDS, Codebook
from training.local_features.words import Words

_CHUNKS = 16


def learn_codebook(descriptors: np.ndarray, seed: int) -> Codebook:
    if not len(descriptors):
        raise InputError(
            "the photos gave no local features to learn visual words from; "
            "train on photos with more detail"
        )
    if len(descriptors) < CENTROIDS:  # from a few small photos; k-means needs one per centroid
        descriptors = np.resize(descriptors, (CENTROIDS, descriptors.shape[1]))
    rng = np.random.default_rng(seed)
    mean = descriptors.mean(axis=0)
    principal = np.linalg.eigh(np.cov(descriptors.T))[1][:, ::-1][:, :BITS]
    # PCA axes alternate between the two halves. A random rotation then spreads each half's variance
    # evenly over its bits.
    rotations = np.linalg.qr(rng.normal(size=(2, BITS // 2, BITS // 2)))[0]
    projection = np.hstack([principal[:, half::2] @ rotations[half] for half in (0, 1)])
    projected = ((descriptors - mean) @ projection).astype(np.float32)

    cv2.setRNGSeed(seed)
    stop = (cv2.TERM_CRITERIA_MAX_ITER, 15, 0.0)
    centroids = [
        cv2.kmeans(half.copy(), CENTROIDS, np.empty(0), stop, 1, cv2.KMEANS_PP_CENTERS)[2]
        for half in np.hsplit(projected, 2)
    ]
    codebook = Codebook(mean, projection, np.stack(centroids), np.zeros(BITS))
    words = [_nearest_words(codebook, rows) for rows in np.array_split(descriptors, _CHUNKS)]
    residuals = projected - codebook.centres(np.concatenate(words))
    return dataclasses.replace(codebook, steps=np.abs(residuals).mean(axis=0))


def _nearest_words(codebook: Codebook, descriptors: np.ndarray) -> np.ndarray:
    inputs = codebook.graph_inputs(descriptors[None]).values()
    with torch.autocast("cpu", enabled=False):
        return Words(1)(*(torch.tensor(x, dtype=torch.float32) for x in inputs))[1][0, :, 0].numpy()
