"""Images and text in one space, and where a phrase is in a picture."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
from more_itertools import chunked

from sdk._util.arrays import Arrays
from sdk._util.forks import cached_property
from sdk._util.threads import Pool
from sdk._util.timing import logged
from sdk.backends.base import Backend, BackendInfo, finite
from sdk.backends.select import BackendName, Request, open_backend
from sdk.bundle.installed import find_bundle
from sdk.bundle.layout import (
    EMBEDDING,
    IMAGE_GRAPH,
    RETRIEVAL,
    RETRIEVAL_GRAPH,
    TEXT_GRAPH,
    VERIFICATION,
    VERIFICATION_GRAPH,
    Precision,
)
from sdk.bundle.settings import EmbeddingSettings
from sdk.errors import BackendError, InputError
from sdk.features.heatmap import find_spot, patch_scores
from sdk.features.inputs import TextInputs, image_batch, load_image
from sdk.preprocess.images import Photo
from sdk.preprocess.sources import (
    Channels,
    ImageSource,
    checked_channels,
    is_in_memory,
    is_one_image,
)
from sdk.preprocess.text import checked_text
from sdk.results import Spot

DEFAULT_MODEL = "siglip2-base"
_IMAGE_GRAPHS = {
    EMBEDDING: IMAGE_GRAPH,
    RETRIEVAL: RETRIEVAL_GRAPH,
    VERIFICATION: VERIFICATION_GRAPH,
}


class Embedder:
    """Embeds images and text in one vector space, and finds where a phrase is in an image.

    Each of its two networks loads on first use. It is a context manager, and is safe to use from
    several threads.

    Args:
        model: An exported model's name, or a bundle's folder. A Retriever's or a Verifier's
            model gives its image vectors, and takes no text.
        backend: "auto" takes the fastest that works here. A named backend, precision or device
            is either used or an error: there is no fallback from it.
        precision: By default, the fastest that passes the accuracy gate on this machine.
        device: "cpu", "cuda", "cuda:N" or a GPU's number. By default, the first GPU if any.
        threads: CPU threads to use. By default, as many as affinity and quotas allow.
        channels: The order of an array's channels: "rgb", or "bgr" for OpenCV's frames.

    Attributes:
        dimensions: The length of a vector.

    Raises:
        InputError: An option has a wrong value.
        BundleError: The model is not exported, or its bundle is damaged.
        BackendError: The named backend, precision or device cannot run here.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        backend: BackendName = "auto",
        precision: Precision | None = None,
        device: str | int | None = None,
        threads: int | None = None,
        channels: Channels = "rgb",
    ) -> None:
        self._channels = checked_channels(channels)
        self._request = Request(backend, precision, device, threads)
        self._request.check_gpu()
        self.bundle = find_bundle(DEFAULT_MODEL if model is None else model)
        manifest = self.bundle.manifest
        self._graph = _IMAGE_GRAPHS[manifest.task]
        self._output, vector = next(iter(manifest.graphs[self._graph].outputs.items()))
        self.dimensions: int = vector.shape[0]
        self._settings, self._pool = manifest.settings, Pool(threads)
        self._towers: dict[str, tuple[Backend, BackendInfo]] = {}
        self._loading = threading.Lock()
        self._closed = False

    @property
    def backend(self) -> BackendInfo:
        """What runs the image tower, or the text tower while only that has been used."""
        return self._tower(TEXT_GRAPH if list(self._towers) == [TEXT_GRAPH] else self._graph)[1]

    @logged("Embedder.embed_images")
    def embed_images(self, images: ImageSource | Iterable[ImageSource]) -> np.ndarray:
        """Embed images.

        Args:
            images: One image or several, as a list, a stream or a 4-D array.

        Returns:
            A float32 array of shape (n, dimensions), with unit rows.

        Raises:
            ImageError: An image cannot be read.
        """
        sources: Any = [images] if is_one_image(images) else images
        taken = (self._pool.run(self._load, x) if is_in_memory(x) else x for x in sources)
        batches = chunked(taken, self._tower(self._graph)[0].batch_size)
        return self._joined(self._pool.ordered_map(self._vectors, batches))

    @logged("Embedder.embed_texts")
    def embed_texts(self, texts: str | Iterable[str]) -> np.ndarray:
        """Embed texts. One that is too long is cut, with a warning.

        Args:
            texts: One text or several.

        Returns:
            A float32 array of shape (n, dimensions), with unit rows.

        Raises:
            InputError: A text is empty, or is not a `str`.
        """
        is_many = isinstance(texts, Iterable) and not isinstance(texts, str | bytes)
        checked = [checked_text(text) for text in (texts if is_many else [texts])]
        if not checked:
            return self._joined([])
        self._text_settings()
        tower = self._tower(TEXT_GRAPH)[0]
        batches = map(self._text_inputs, chunked(checked, tower.batch_size))
        return self._joined(
            self._pool.ordered_map(lambda x: finite(tower.run(x)["vector"]), batches)
        )

    @overload
    def locate(self, image: ImageSource, phrases: str) -> Spot: ...  # type: ignore[overload-overlap]

    @overload
    def locate(self, image: ImageSource, phrases: Sequence[str]) -> list[Spot]: ...

    @logged("Embedder.locate")
    def locate(self, image: ImageSource, phrases: str | Sequence[str]) -> Spot | list[Spot]:
        """Find where phrases are in an image, in one pass over the image.

        Args:
            image: The image to look in.
            phrases: One phrase or a list.

        Returns:
            A spot for one phrase, or a list of spots for a list.

        Raises:
            ImageError: The image cannot be read.
            InputError: A phrase is empty.
        """
        listed = [phrases] if isinstance(phrases, str) else list(phrases)
        spots = self._pool.run(self._spots, image, listed, self.embed_texts(listed))
        return spots[0] if isinstance(phrases, str) else spots

    def close(self) -> None:
        """Free the model. Later calls raise an error."""
        self._pool.close()
        with self._loading:
            self._closed = True
            self.__dict__.pop("_text_inputs", None)
            for runner, _ in self._towers.values():
                runner.close()

    def __enter__(self) -> Embedder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tower(self, graph: str) -> tuple[Backend, BackendInfo]:
        if graph not in self._towers:
            with self._loading:
                if self._closed:
                    raise BackendError("the Embedder is closed; open a new one")
                if graph not in self._towers:
                    self._towers[graph] = open_backend(self.bundle, graph, self._request)
        return self._towers[graph]

    def _text_settings(self) -> EmbeddingSettings:
        if not isinstance(self._settings, EmbeddingSettings):
            name = self.bundle.manifest.name
            raise InputError(f"{name} embeds only images; for text, use {DEFAULT_MODEL}")
        return self._settings

    @cached_property
    def _text_inputs(self) -> TextInputs:
        return TextInputs(self.bundle)

    def _load(self, image: ImageSource | Photo) -> Photo:
        return load_image(self._settings, image, channels=self._channels)

    def _vectors(self, images: Sequence[ImageSource | Photo]) -> np.ndarray:
        return self._run_image_tower(images, details=False)[self._output]

    def _run_image_tower(self, images: Sequence[ImageSource | Photo], details: bool) -> Arrays:
        pixels = image_batch(self._settings, [self._load(image) for image in images])
        outputs = self._tower(self._graph)[0].run({"image": pixels}, details=details)
        finite(outputs[self._output])
        return outputs

    def _spots(self, image: ImageSource, phrases: list[str], vectors: np.ndarray) -> list[Spot]:
        photo = self._load(image)
        seen = self._run_image_tower([photo], details=True)
        return [
            find_spot(
                phrase,
                patch_scores(seen["patches"][0], vector, self._text_settings().heatmap),
                float(seen["vector"][0] @ vector),
                photo.original_size,
            )
            for phrase, vector in zip(phrases, vectors, strict=True)
        ]

    def _joined(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros((0, self.dimensions), np.float32), *batches])
