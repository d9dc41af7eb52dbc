"""Learning the visual words of `sdk.codebook`."""

from __future__ import annotations

import dataclasses

import cv2
import numpy as np

from sdk.codebook import BITS, CENTROIDS, Codebook
from sdk.errors import InputError


def learn_codebook(descriptors: np.ndarray, seed: int) -> Codebook:
    if not len(descriptors):
        raise InputError(
            "the photos gave no local features to learn visual words from; "
            "train on photos with more detail"
        )
    if len(descriptors) < CENTROIDS:  # from a few small photos; k-means needs one for each
        descriptors = np.resize(descriptors, (CENTROIDS, descriptors.shape[1]))
    rng = np.random.default_rng(seed)
    mean = descriptors.mean(axis=0)
    principal = np.linalg.eigh(np.cov(descriptors.T))[1][:, ::-1][:, :BITS]
    # Alternate axes go to each half, and a rotation spreads the variance evenly over its bits.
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
    residuals = projected - codebook.centres(codebook.nearest_words(projected, 1)[:, 0])
    return dataclasses.replace(codebook, steps=np.abs(residuals).mean(axis=0))
