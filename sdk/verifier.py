"""Same thing or not, and one-shot classification."""

from __future__ import annotations

import math
import numbers
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from more_itertools import chunked, flatten

from sdk._util.threads import Pool
from sdk._util.timing import logged
from sdk.backends.base import BackendInfo, finite
from sdk.backends.select import BackendName, Request, open_backend
from sdk.bundle.installed import find_bundle
from sdk.bundle.layout import HEAD_FILE, VERIFICATION, VERIFICATION_GRAPH, Precision
from sdk.bundle.settings import VerificationSettings
from sdk.errors import ImageError, InputError
from sdk.features.graphs import FeatureGraphs
from sdk.features.inputs import image_batch, load_image
from sdk.features.local import LocalFeatures
from sdk.gallery import Gallery
from sdk.matching import verdict
from sdk.matching.geometry import evidence
from sdk.matching.matchers import Map
from sdk.matching.pairs import PairMatcher, Side
from sdk.matching.word_matches import Candidate
from sdk.preprocess.images import Photo
from sdk.preprocess.sources import Channels, ImageSource, checked_channels
from sdk.preprocess.thumbnails import decode_thumbnail, encode_thumbnail
from sdk.results import Classification, Verdict

DEFAULT_MODEL = "photos"
DEFAULT_THRESHOLD = 0.5
CANDIDATES = 100  # examples whose geometry is checked for one query

Examples: TypeAlias = Mapping[str, ImageSource | Sequence[ImageSource]]


class _Described(NamedTuple):
    vector: np.ndarray
    side: Side | None  # None if the model checks no geometry


class Verifier:
    """Tells whether two images show the same object, and classifies from one example each.

    It tells objects and scenes apart, and is not a face recogniser. It is a context manager, and
    is safe to use from several threads.

    Args:
        model: "photos" (the default), "omniglot" for drawn characters, or a bundle's folder.
        threshold: The least probability that counts as the same. With none, `verify` takes 0.5
            and `classify` always names a label.
        backend: "auto" takes the fastest that works here. A named backend, precision or device
            is either used or an error: there is no fallback from it.
        precision: By default, the fastest that passes the accuracy gate on this machine.
        device: "cpu", "cuda", "cuda:N" or a GPU's number. By default, the first GPU if any.
        threads: CPU threads to use. By default, as many as affinity and quotas allow.
        channels: The order of an array's channels: "rgb", or "bgr" for OpenCV's frames.

    Attributes:
        backend: What runs the network, and why.

    Raises:
        InputError: An option has a wrong value.
        BundleError: The model is not exported, or its bundle is damaged.
        BackendError: The named backend, precision or device cannot run here.
    """

    backend: BackendInfo

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        threshold: float | None = None,
        backend: BackendName = "auto",
        precision: Precision | None = None,
        device: str | int | None = None,
        threads: int | None = None,
        channels: Channels = "rgb",
    ) -> None:
        self._channels = checked_channels(channels)
        request = Request(backend, precision, device, threads)
        self._threshold = None if threshold is None else _checked_threshold(threshold)
        self._pool = Pool(threads)
        self.bundle = find_bundle(DEFAULT_MODEL if model is None else model, VERIFICATION)
        self._settings = self.bundle.manifest.settings_as(VerificationSettings)
        self._head = self.bundle.arrays(HEAD_FILE)
        self._runner, self.backend = open_backend(
            self.bundle, VERIFICATION_GRAPH, request, paired=True
        )
        self._graphs = FeatureGraphs(self.bundle, self.backend)
        self._pairs = PairMatcher(self._graphs) if self._settings.geometry else None
        # A gallery's visual words, by row, are found when first needed and kept while it lives.
        self._candidates = weakref.WeakKeyDictionary[Gallery, dict[int, Candidate]]()

    @property
    def threshold(self) -> float:
        """The least probability that counts as the same: as given, or as `calibrate` set it."""
        return DEFAULT_THRESHOLD if self._threshold is None else self._threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        self._threshold = _checked_threshold(value)

    @logged("Verifier.verify")
    def verify(
        self,
        first: ImageSource | Gallery,
        second: ImageSource | Gallery,
        *,
        threshold: float | None = None,
    ) -> Verdict:
        """Decide whether two images show the same object.

        Args:
            first: An image, or a gallery of one example, so that a reference is embedded once.
            second: The same for the other side. The order does not matter.
            threshold: For this call, in place of the Verifier's own.

        Returns:
            The verdict, with a probability that is calibrated for equal priors.

        Raises:
            ImageError: An image cannot be read.
            InputError: A gallery has several examples, or was enrolled by another model.
        """
        threshold = _checked_threshold(self.threshold if threshold is None else threshold)
        log_odds, inliers = self._pool.run(self._verify, first, second)
        probability = verdict.probability(log_odds)
        return Verdict(probability >= threshold, probability, threshold, inliers)

    @logged("Verifier.enroll")
    def enroll(self, examples: Examples) -> Gallery:
        """Embed examples once, for many calls of `classify`.

        Args:
            examples: `{label: image}` or `{label: [images]}`.

        Returns:
            A gallery, which can be saved.

        Raises:
            ImageError: An example cannot be read.
            InputError: There are no examples, or a label has none.
        """
        labelled = list(_labelled(examples))
        batches = chunked(labelled, self._runner.batch_size)
        embedded = self._pool.ordered_map(self._embed_examples, batches)
        vectors, features, thumbnails = (
            list(flatten(part)) for part in zip(*embedded, strict=True)
        )
        manifest, labels = self.bundle.manifest, [label for label, _ in labelled]
        return Gallery(
            manifest.name, manifest.fingerprint, labels, np.stack(vectors), features, thumbnails
        )

    @logged("Verifier.classify")
    def classify(
        self, image: ImageSource, gallery: Examples | Gallery, *, threshold: float | None = None
    ) -> Classification:
        """Find which of a gallery's labels an image shows. A label scores as its best example.

        Args:
            image: The query.
            gallery: What `enroll` returned, or examples to enroll now.
            threshold: Below this probability, the label is None. By default, the Verifier's own
                if it was given or calibrated one.

        Returns:
            The best label and its probability, and the ranking of all labels.

        Raises:
            ImageError: An image cannot be read.
            InputError: The gallery is empty, or was enrolled by another model.
        """
        least = self._threshold or 0.0 if threshold is None else _checked_threshold(threshold)
        gallery = gallery if isinstance(gallery, Gallery) else self.enroll(gallery)
        self._check_enrolled(gallery)
        logits = self._pool.run(self._classify, image, gallery)
        best: dict[str, float] = {}
        for row in np.argsort(-logits, kind="stable").tolist():
            best.setdefault(gallery.labels[row], verdict.probability(logits[row]))
        label, probability = next(iter(best.items()))
        return Classification(label if probability >= least else None, probability, [*best.items()])

    def calibrate(
        self, pairs: Iterable[tuple[ImageSource, ImageSource, bool]], false_accept_rate: float
    ) -> float:
        """Set `threshold` from your own labelled pairs.

        Args:
            pairs: `(first, second, same)`. Only the different pairs decide the threshold.
            false_accept_rate: The fraction of different pairs that may pass, such as 0.01.

        Returns:
            The new threshold.

        Raises:
            InputError: There are too few different pairs for this rate.
        """
        different = []
        for first, second, same in pairs:
            if not isinstance(same, bool | np.bool_ | numbers.Integral):
                raise InputError(f"a pair is labelled {same!r}; pass True or False")
            different += [] if same else [self.verify(first, second).probability]
        self.threshold = threshold_for(different, false_accept_rate)
        return self.threshold

    def head_logits(self, vector: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Apply the weighted-L1 head alone, with no geometry, to compare it with the whole.

        Args:
            vector: A row of a gallery's `vectors`.
            others: One or more such rows.

        Returns:
            The log odds that `vector` and each of `others` show the same object.
        """
        return np.abs(others - vector).astype(float) @ self._head["weights"] + self._head["bias"]

    def close(self) -> None:
        """Free the model. Later calls raise an error."""
        self._pool.close()
        self._graphs.close()
        self._runner.close()

    def __enter__(self) -> Verifier:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _verify(
        self, first: ImageSource | Gallery, second: ImageSource | Gallery
    ) -> tuple[float, int]:
        sides = [first] if first is second else [first, second]  # an open file is read once
        described = self._pool.each(self._describe, sides)
        one, other = described[0], described[-1]
        prior = float(self.head_logits(one.vector, other.vector))
        if one.side and other.side:
            return self._compare(prior, one.side, other.side, self._pool.each)
        return prior, 0

    def _classify(self, image: ImageSource, gallery: Gallery) -> np.ndarray:
        query = self._describe(image)
        priors = self.head_logits(query.vector, gallery.vectors)
        return self._compare_examples(priors, query.side, gallery) if query.side else priors

    def _compare(self, prior: float, first: Side, second: Side, map_: Map) -> tuple[float, int]:
        """The log odds, given the head's, and the number of inliers."""
        assert self._pairs is not None
        found = self._pairs.compare(first, second, map_)
        inliers = found.match.inliers if found.match else 0
        if first.thumbnail is None or second.thumbnail is None:
            return prior + float(self._head["geometry"]) * evidence(found.match), inliers
        keypoints = min(len(side.local.features) for side in (first, second))
        return verdict.log_odds(prior, keypoints, found.match, found.appearance), inliers

    def _compare_examples(self, priors: np.ndarray, query: Side, gallery: Gallery) -> np.ndarray:
        """Each example's log odds. Only those that pass the check by visual words are matched."""
        pairs, known = self._pairs, self._candidates.setdefault(gallery, {})
        assert pairs is not None
        rows = np.argsort(-priors, kind="stable")[:CANDIDATES].tolist()
        new = [row for row in rows if row not in known]
        candidates = self._pool.each(pairs.candidate, [gallery.features[row] for row in new])
        known.update(zip(new, candidates, strict=True))
        passed = [rows[n] for n in pairs.matcher.screen(query.local, [known[row] for row in rows])]

        def compare(row: int) -> float:
            return self._compare(priors[row], self._example(gallery, row), query, map)[0]

        counts = np.minimum([len(f) for f in gallery.features], len(query.local.features))
        counts *= bool(gallery.thumbnails)  # as in `_compare`
        log_odds = np.array(list(map(verdict.log_odds, priors, counts)))
        log_odds[passed] = self._pool.each(compare, passed)
        return log_odds

    def _embed_examples(
        self, batch: list[tuple[str, ImageSource]]
    ) -> tuple[np.ndarray, list[LocalFeatures], list[bytes]]:
        photos = []
        for label, image in batch:
            try:
                photos.append(load_image(self._settings, image, channels=self._channels))
            except ImageError as error:
                raise ImageError(f"{error.source}, an example of {label!r}", error.cause) from None
        if self._pairs is None:
            return self._embed(photos), [], []
        return self._embed(photos), self._pairs.extract(photos), list(map(encode_thumbnail, photos))

    def _example(self, gallery: Gallery, row: int) -> Side:
        assert self._pairs is not None
        thumbnail = decode_thumbnail(gallery.thumbnails[row]) if gallery.thumbnails else None
        return Side(self._pairs.quantise(gallery.features[row]), thumbnail)

    def _describe(self, image: ImageSource | Gallery) -> _Described:
        pairs = self._pairs
        if isinstance(image, Gallery):
            self._check_enrolled(image)
            if len(image) != 1:
                raise InputError(
                    f"the gallery has {len(image)} examples; pass one, or use classify"
                )
            return _Described(image.vectors[0], self._example(image, 0) if pairs else None)
        photo = load_image(self._settings, image, channels=self._channels)
        if pairs is None:
            return _Described(self._embed([photo])[0], None)

        def side() -> Side:
            local = pairs.quantise(pairs.extract([photo])[0])
            return Side(local, decode_thumbnail(encode_thumbnail(photo)), np.asarray(photo.pixels))

        vectors, found = self._pool.both(lambda: self._embed([photo]), side)
        return _Described(vectors[0], found)

    def _check_enrolled(self, gallery: Gallery) -> None:
        manifest = self.bundle.manifest
        if gallery.fingerprint not in (manifest.fingerprint, *self._settings.same_vectors):
            raise InputError(
                f"the gallery was enrolled by {gallery.model} ({gallery.fingerprint[:12]}), not by "
                f"this {manifest.name}; use that model, or enroll the examples again"
            )

    def _embed(self, photos: list[Photo]) -> np.ndarray:
        return finite(self._runner.run({"image": image_batch(self._settings, photos)})["vector"])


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
