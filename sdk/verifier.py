"""Same thing or not, and one-shot classification."""

from __future__ import annotations

import functools
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from more_itertools import chunked

from sdk import geometry
from sdk.backends.base import BackendInfo, finite
from sdk.backends.select import Request, open_backend
from sdk.bundle import find_bundle
from sdk.drawings import load_strokes, reduced
from sdk.errors import ImageError, InputError
from sdk.gallery import Gallery
from sdk.geometry import LocalFeatures
from sdk.images import ImageSource, load_photo
from sdk.local import KINDS, QUERY_POINTS, root_sift, unit_rows
from sdk.machine import thread_budget
from sdk.parallel import ordered_map
from sdk.results import Classification, Verdict

DEFAULT_MODEL = "photos"
TASK = "verification"
GRAPH = "tower"
HEAD_FILE = "head.npz"
CHECKED = 100  # examples whose geometry is checked for one query

Examples: TypeAlias = Mapping[str, ImageSource | Sequence[ImageSource]]
_Described: TypeAlias = tuple[np.ndarray, LocalFeatures | None]


class Verifier:
    """`model` is "photos", "omniglot" for drawn characters, or a bundle's folder.

    It tells objects and scenes apart, and is not a face recogniser. A `backend`, `precision` or
    `device` that is named is delivered, or is an error.
    """

    backend: BackendInfo

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        threshold: float = 0.5,
        backend: str = "auto",
        precision: str | None = None,
        device: str | int | None = None,
        threads: int | None = None,
    ) -> None:
        request = Request(backend, precision, device, threads)
        self.threshold = _checked_threshold(threshold)
        self._threads = thread_budget(threads)
        self.bundle = find_bundle(DEFAULT_MODEL if model is None else model, TASK)
        self._settings = self.bundle.manifest.settings
        self._head = self.bundle.arrays(HEAD_FILE)
        self._runner, self.backend = open_backend(self.bundle, GRAPH, request)

    def verify(
        self,
        first: ImageSource | Gallery,
        second: ImageSource | Gallery,
        *,
        threshold: float | None = None,
    ) -> Verdict:
        """The probability is for a pair that was as likely to be the same as not.

        Either side may be a gallery of one example, so that a reference is embedded only once.
        """
        threshold = _checked_threshold(self.threshold if threshold is None else threshold)
        (vector, features), (other, other_features) = map(self._describe, (first, second))
        fit = _check(features, other_features)
        probability = self._probability(self.head_logits(vector, other), fit)
        return Verdict(probability >= threshold, probability, threshold, fit.inliers if fit else 0)

    def enroll(self, examples: Examples) -> Gallery:
        """Embed `{label: image}` or `{label: [images]}` once, for many `classify` calls."""
        labelled = list(_labelled(examples))
        vectors, features = [], []
        for vector, local in self._describe_examples(labelled):
            vectors.append(vector)
            features += [local] if local else []
        manifest, labels = self.bundle.manifest, [label for label, _ in labelled]
        return Gallery(manifest.name, manifest.fingerprint, labels, np.stack(vectors), features)

    def classify(
        self, image: ImageSource, gallery: Examples | Gallery, *, threshold: float | None = None
    ) -> Classification:
        """A label scores as its closest example. Below a `threshold`, the label is None."""
        least = 0.0 if threshold is None else _checked_threshold(threshold)
        gallery = gallery if isinstance(gallery, Gallery) else self.enroll(gallery)
        self._check_enrolled(gallery)
        vector, features = self._describe(image)
        logits = self.head_logits(vector, gallery.vectors)
        checked = np.argsort(-logits, kind="stable")[: CHECKED if features else 0].tolist()
        others = [gallery.features[row] for row in checked]
        fits = ordered_map(functools.partial(_check, features), others, self._threads)
        logits[checked] += [self._head["geometry"] * geometry.evidence(fit) for fit in fits]
        best: dict[str, float] = {}
        for row in np.argsort(-logits, kind="stable").tolist():
            best.setdefault(gallery.labels[row], self._probability(logits[row]))
        label, probability = next(iter(best.items()))
        return Classification(label if probability >= least else None, probability, [*best.items()])

    def calibrate(
        self, pairs: Iterable[tuple[ImageSource, ImageSource, bool]], false_accept_rate: float
    ) -> float:
        """Set and return `threshold`, from your own (first, second, same) pairs."""
        different = []
        for first, second, same in pairs:
            if not isinstance(same, bool | np.bool_ | numbers.Integral):
                raise InputError(f"a pair is labelled {same!r}; pass True or False")
            different += [] if same else [self.verify(first, second).probability]
        self.threshold = threshold_for(different, false_accept_rate)
        return self.threshold

    def head_logits(self, vector: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The weighted-L1 head alone, on a gallery's vectors: calibrated log odds."""
        return np.abs(others - vector).astype(float) @ self._head["weights"] + self._head["bias"]

    def close(self) -> None:
        self._runner.close()

    def __enter__(self) -> Verifier:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _probability(self, logit: float | np.ndarray, fit: geometry.Fit | None = None) -> float:
        logit = float(logit + self._head["geometry"] * geometry.evidence(fit))
        # Never quite 1, so that some threshold lies above every probability.
        return 1 / (1 + math.exp(-min(max(logit, -700), 36)))

    def _describe_examples(self, labelled: list[tuple[str, ImageSource]]) -> Iterator[_Described]:
        def describe(batch: list[tuple[str, ImageSource]]) -> list[_Described]:
            prepared = []
            for label, image in batch:
                try:
                    prepared.append(self._prepare(image))
                except ImageError as error:
                    raise ImageError(
                        f"{error.source}, an example of {label!r}", error.cause
                    ) from None
            return self._embed(prepared)

        batches = chunked(labelled, self._runner.batch_size)
        for described in ordered_map(describe, batches, self._threads):
            yield from described

    def _describe(self, image: ImageSource | Gallery) -> _Described:
        if not isinstance(image, Gallery):
            return self._embed([self._prepare(image)])[0]
        self._check_enrolled(image)
        if len(image) != 1:
            raise InputError(f"the gallery has {len(image)} examples; pass one, or use classify")
        return image.vectors[0], image.features[0] if image.features else None

    def _check_enrolled(self, gallery: Gallery) -> None:
        if gallery.fingerprint != self.bundle.manifest.fingerprint:
            raise InputError(
                f"the gallery was enrolled by {gallery.model} ({gallery.fingerprint[:12]}), not by "
                f"this {self.bundle.manifest.name}; use that model, or enroll the examples again"
            )

    def _prepare(self, image: ImageSource) -> _Described:
        """The network's input, and the local features."""
        settings = self._settings
        if settings["drawings"]:
            return reduced(load_strokes(image), settings["image_side"]), None
        photo = load_photo(image, max_side=settings["working_side"])
        features = root_sift(photo, QUERY_POINTS) if settings["geometry"] else None
        if features is not None:  # a quarter of the size in a gallery
            features = replace(
                features, descriptors=np.rint(features.descriptors * 255).astype("u1")
            )
        return photo.squashed(settings["image_side"]), features

    def _embed(self, prepared: list[_Described]) -> list[_Described]:
        outputs = self._runner.run({"image": np.stack([pixels for pixels, _ in prepared])})
        return list(zip(finite(outputs["vector"]), [local for _, local in prepared], strict=True))


def threshold_for(different: Sequence[float], false_accept_rate: float) -> float:
    """The lowest threshold at which a new different pair is accepted no more often than asked."""
    if not isinstance(false_accept_rate, numbers.Real) or not 0 < false_accept_rate < 1:
        raise InputError(f"false_accept_rate={false_accept_rate!r}: pass a share, such as 0.01")
    # A new pair is as likely as each of the n known ones to rank anywhere among the n + 1.
    rank = math.floor(false_accept_rate * (len(different) + 1) + 1e-9)
    if rank < 1:
        raise InputError(
            f"a false-accept rate of {false_accept_rate} needs "
            f"{math.ceil(1 / false_accept_rate - 1 - 1e-9)} different pairs, and there are "
            f"{len(different)}; add pairs, or ask for a higher rate"
        )
    return math.nextafter(sorted(different)[-rank], 1)


def _check(first: LocalFeatures | None, second: LocalFeatures | None) -> geometry.Fit | None:
    if first is None or second is None:
        return None
    first, second = (replace(f, descriptors=unit_rows(f.descriptors)) for f in (first, second))
    return geometry.check_both_ways(first, second, KINDS["rootsift"].rules)


def _checked_threshold(threshold: float) -> float:
    if not isinstance(threshold, numbers.Real) or not 0 <= threshold <= 1:
        raise InputError(f"threshold={threshold!r}: pass a probability, from 0 to 1")
    return float(threshold)


def _labelled(examples: Examples) -> Iterator[tuple[str, ImageSource]]:
    if not isinstance(examples, Mapping):
        raise InputError(
            f"a {type(examples).__name__} is not a gallery; pass {{label: image or [images]}}, "
            "or what enroll() or Gallery.load() returned"
        )
    if not examples:
        raise InputError("the gallery is empty; pass {label: image} for at least one label")
    for label, images in examples.items():
        if not isinstance(label, str):
            raise InputError(f"the label {label!r} is not usable; labels are text")
        if not isinstance(images, list | tuple):
            yield label, images  # type: ignore[misc]
        elif images:
            yield from ((label, image) for image in images)
        else:
            raise InputError(f"the label {label!r} has no example; give it an image, or drop it")
