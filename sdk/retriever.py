"""Find this very object in a collection."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from more_itertools import chunked, flatten
from PIL import Image

from sdk import embedder
from sdk._util.machine import thread_budget
from sdk._util.threads import Pool, ordered_map, workers
from sdk._util.timing import logged
from sdk.backends.base import BackendInfo
from sdk.backends.select import BackendName, Request
from sdk.bundle.installed import find_bundle
from sdk.bundle.layout import EMBEDDING, RETRIEVAL, Precision
from sdk.bundle.settings import LocalFeatureName, RetrievalSettings
from sdk.errors import BackendError, InputError
from sdk.features.inputs import load_image
from sdk.matching.feature_types import FEATURE_TYPES
from sdk.preprocess.images import Photo, load_photo
from sdk.preprocess.sources import (
    Channels,
    ImageSource,
    checked_channels,
    describe,
    is_in_memory,
    is_one_image,
)
from sdk.results import AddReport, Hit
from sdk.retrieval.frames import FrameSearch
from sdk.retrieval.hits import make_hit
from sdk.retrieval.indexing import Images, Indexing, PathLike, Preparing, file_id
from sdk.retrieval.model import RetrievalModel
from sdk.retrieval.preparing import prepare
from sdk.retrieval.ranking import Ranked, rank, score_words
from sdk.retrieval.store_models import check_same, choose_bundle, record_of
from sdk.retrieval.text_search import TextSearch
from sdk.retrieval.tracker import Tracker
from sdk.retrieval.upgrading import upgrade
from sdk.store.metadata import Filter, to_filter
from sdk.store.schema import TEXT_VECTORS
from sdk.store.store import Store

DEFAULT_MODEL = "dinov2-small"


class Retriever:
    """Finds the very object that a photo shows in a collection of images.

    Candidates from a global vector and from visual words are verified by geometry and appearance.
    It is a context manager, and is safe to use from several threads.

    Args:
        store: A SQLite file or a `postgresql://` URL. It is created if it is missing. One of an
            older format is upgraded in place, if it can be written.
        model: An exported model's name, or a bundle's folder. A store opens with its own.
        text: Turns on `search_text` permanently, with the default Embedder or the one named.
        backend: "auto" takes the fastest that works here. A named backend, precision or device
            is either used or an error: there is no fallback from it.
        precision: By default, the fastest that passes the accuracy gate on this machine.
        device: "cpu", "cuda", "cuda:N" or a GPU's number. By default, the first GPU if any.
        threads: CPU threads to use. By default, as many as affinity and quotas allow.
        channels: The order of an array's channels: "rgb", or "bgr" for OpenCV's frames.
        local_features: The kind that a new store keeps. It cannot be changed later.

    Attributes:
        backend: What runs the network, and why.
        name: The store's path, or its URL without the password.

    Raises:
        InputError: An option has a wrong value.
        BundleError: The model is not exported, or its bundle is damaged.
        BackendError: The named backend, precision or device cannot run here.
        StoreError: The store cannot be opened, or was filled by another model.
    """

    backend: BackendInfo
    name: str

    def __init__(
        self,
        store: PathLike,
        model: PathLike | None = None,
        *,
        text: bool | PathLike = False,
        backend: BackendName = "auto",
        precision: Precision | None = None,
        device: str | int | None = None,
        threads: int | None = None,
        local_features: LocalFeatureName | None = None,
        channels: Channels = "rgb",
    ) -> None:
        self._channels = checked_channels(channels)
        self._request = request = Request(backend, precision, device, threads)
        if local_features not in (None, *FEATURE_TYPES):
            raise InputError(
                f"local_features={local_features!r}: choose from {', '.join(FEATURE_TYPES)}"
            )
        self._threads = thread_budget(threads)
        with contextlib.ExitStack() as cleanup:
            self._store = cleanup.enter_context(Store(store))
            self.name = name = self._store.name
            stored = self._store.model()
            if model is None:
                model = stored.name if stored else DEFAULT_MODEL
            bundle = choose_bundle(model, RETRIEVAL, stored, name)
            kind = (
                stored.local_features
                if stored
                else bundle.manifest.settings_as(RetrievalSettings).local_features
            )
            wanted = record_of(bundle, local_features or kind)
            check_same(stored or wanted, wanted, name)
            self._record = wanted
            self._text: TextSearch | None = None
            cleanup.callback(lambda: self._text.close() if self._text else None)
            if text and stored is None:
                find_bundle(embedder.DEFAULT_MODEL if text is True else text, EMBEDDING)

            self._model = RetrievalModel(bundle, wanted.local_features, request)
            cleanup.callback(self._model.close)
            self.backend = self._model.backend
            # Last, so that no failure above leaves a new file behind.
            check_same(stored or self._store.create(wanted), wanted, name)
            upgrade(self._store, self._model.settings, self._threads)
            if text:
                self.enable_text(None if text is True else text)
            self._cleanup = cleanup.pop_all()

    def enable_text(
        self, model: PathLike | None = None, *, progress: Callable[[int], object] | None = None
    ) -> None:
        """Turn on `search_text`, as `text=` does, and embed the images that were added before.

        Args:
            model: An Embedder's name or bundle. By default, the store's own or the default one.
            progress: Called with the number of images done since its last call.

        Raises:
            BundleError: The model is not exported.
            StoreError: Text search is already on with another model.
        """
        stored = self._store.text_model()
        if model is not None or stored is None:
            model = model or embedder.DEFAULT_MODEL
            wanted = record_of(choose_bundle(model, EMBEDDING, stored, self._store.name))
            check_same(stored or self._store.text_model(wanted) or wanted, wanted, self._store.name)
            stored = wanted  # its bundle may be in a new place
        self._text = TextSearch(self._store, stored, self._request, self._model.settings)
        self._text.embedder  # noqa: B018  (a missing bundle is an error now)
        self._text.complete(progress)

    @logged("Retriever.add")
    def add(
        self,
        images: Images,
        metadata: Mapping[Any, Mapping[str, Any]] | None = None,
        *,
        progress: Callable[[AddReport], object] | None = None,
        ray: str | None = None,
    ) -> AddReport:
        """Add or replace images. An unreadable one is reported, and does not stop the rest.

        Args:
            images: Files and folders, `{id: image}`, or a stream of paths and `(id, image)`
                pairs. A file's id is its absolute path.
            metadata: `{id: {key: value}}`. An id that is not named keeps the metadata it has.
            progress: Called with the report so far, after each image.
            ray: The address of a Ray cluster to decode and embed on.

        Returns:
            How many images were added and skipped, and those that failed.

        Raises:
            InputError: An id, an array or the metadata is of the wrong kind.
            StoreError: The store cannot be written.
        """
        indexing = Indexing(self._store, self._model.settings, self._channels, metadata, progress)
        return indexing.run(images, self._on_threads() if ray is None else self._on_cluster(ray))

    def build_index(self) -> None:
        """Build the vector index of a large store now, so that the next search need not.

        Raises:
            StoreError: The store cannot be read.
        """
        self._store.index()
        if self._text_with_own_vectors():
            self._store.index(TEXT_VECTORS)

    @logged("Retriever.search")
    def search(
        self,
        image: ImageSource,
        k: int = 10,
        *,
        where: Mapping[str, Any] | None = None,
        box: Sequence[float] | None = None,
        verify: bool = True,
    ) -> list[Hit]:
        """Find the stored images that show the object in `image`.

        Args:
            image: The query.
            k: The number of hits to return.
            where: Metadata that a hit must have. A list means any of its values.
            box: (x0, y0, x1, y1) to crop the query to.
            verify: False skips spatial verification, so that no hit is verified.

        Returns:
            Up to `k` hits, best first.

        Raises:
            ImageError: The image cannot be read.
            InputError: `k`, `where` or `box` is of the wrong kind.
            StoreError: The store cannot be read.
        """
        k, narrowed = _checked_k(k), to_filter(where)
        photo = load_image(self._model.settings, image, box, channels=self._channels)
        with workers(self._threads) as pool:
            return self._search([photo], k, narrowed, verify, pool)[0]

    @logged("Retriever.search_many")
    def search_many(
        self,
        images: Iterable[ImageSource],
        k: int = 10,
        *,
        where: Mapping[str, Any] | None = None,
        verify: bool = True,
    ) -> list[list[Hit]]:
        """Search with several images. They go through the graphs in batches, which suits a GPU.

        Args:
            images: The queries, as a list or a stream.
            k: The number of hits to return.
            where: Metadata that a hit must have. A list means any of its values.
            verify: False skips spatial verification, so that no hit is verified.

        Returns:
            For each image in order, what `search` returns.

        Raises:
            ImageError: An image cannot be read.
            InputError: `images` is a single image, or `k` or `where` is of the wrong kind.
            StoreError: The store cannot be read.
        """
        k, narrowed, settings = _checked_k(k), to_filter(where), self._model.settings
        if is_one_image(images):
            raise InputError(f"images={describe(images)} is one image; pass a list, or use search")

        def search_batch(batch: list[ImageSource | Photo]) -> list[list[Hit]]:
            photos = [load_image(settings, image) for image in batch]
            return self._search(photos, k, narrowed, verify, None)

        taken = (
            load_image(settings, x, channels=self._channels) if is_in_memory(x) else x
            for x in images
        )
        batches = chunked(taken, self._model.batch_size)
        return list(flatten(ordered_map(search_batch, batches, self._threads)))

    @logged("Retriever.find_all")
    def find_all(self, image: ImageSource, where: Mapping[str, Any] | None = None) -> list[Hit]:
        """Find every stored object in a frame, repeats too.

        Args:
            image: The frame. It is searched at its real resolution.
            where: Metadata that a hit must have.

        Returns:
            A verified hit for each object, the surest first. One place has one hit.

        Raises:
            ImageError: The image cannot be read.
            InputError: `where` is of the wrong kind, or the store holds DELG's local features.
            StoreError: The store cannot be read.
        """
        search = self._frame_search(where)
        with workers(self._threads) as pool:
            scene = search.load(image)
            found = search.finder(scene, pool.each).find()
            return search.hits(scene, sorted(found, key=lambda each: -each.score))

    def tracker(self, where: Mapping[str, Any] | None = None) -> Tracker:
        """Start following stored objects through one stream of frames.

        Args:
            where: Metadata that a hit must have.

        Returns:
            A tracker, whose `update` takes each frame. It works while this Retriever is open.

        Raises:
            InputError: `where` is of the wrong kind, or the store holds DELG's local features.
        """
        return Tracker(self._frame_search(where), self._threads)

    @logged("Retriever.search_text")
    def search_text(
        self, text: str, k: int = 10, *, where: Mapping[str, Any] | None = None
    ) -> list[Hit]:
        """Find the stored images that fit a description.

        Args:
            text: The description, in any language.
            k: The number of hits to return.
            where: Metadata that a hit must have. A list means any of its values.

        Returns:
            Up to `k` hits, best first. A score is a cosine, and no hit is verified.

        Raises:
            InputError: Text search is not on, or the text is empty.
            BundleError: The store's text model is not exported.
        """
        if (search := self._text_search()) is None:
            raise InputError(
                f"{self._store.name} has no text search; open it with Retriever(..., text=True), "
                "or run `embedx index STORE --text`"
            )
        return [
            _hit(ranked, None) for ranked in search.search(text, _checked_k(k), to_filter(where))
        ]

    def remove(self, ids: PathLike | Iterable[PathLike]) -> int:
        """Remove images from the store. Their files are left alone.

        Args:
            ids: One id or several. A file may be named by any form of its path.

        Returns:
            How many of them were stored.

        Raises:
            InputError: An id is not text.
            StoreError: The store cannot be written.
        """
        listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
        return self._store.remove([self._resolve(image_id) for image_id in listed])

    def thumbnail(self, image_id: PathLike, max_side: int = 256) -> Image.Image:
        """Get a stored image, upright and reduced.

        Args:
            image_id: The id of a hit.
            max_side: The greatest width and height, in pixels.

        Returns:
            The image, from the store's own copy if it has one, else from its file.

        Raises:
            InputError: The id is not in the store.
            ImageError: The image's file cannot be read.
        """
        record = self._store.find(self._resolve(image_id))
        if record is None:
            raise InputError(f"{image_id!r} is not in the store; pass the id of a hit")
        source = self._store.copy_of(record.id) or record.origin.path or b""
        return load_photo(source, max_side=max_side).pixels

    def close(self) -> None:
        """Close the store and free the model. Later calls raise an error."""
        self._cleanup.close()

    def __enter__(self) -> Retriever:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __bool__(self) -> bool:
        return True  # an empty store is still a Retriever

    def __len__(self) -> int:
        return len(self._store)

    def __contains__(self, image_id: object) -> bool:
        is_id = isinstance(image_id, str | os.PathLike)
        return is_id and self._store.find(self._resolve(image_id)) is not None

    def _search(
        self, photos: list[Photo], k: int, where: Filter, verify: bool, pool: Pool | None
    ) -> list[list[Hit]]:
        map_, hits = pool.each if pool else map, []
        by_words = functools.partial(score_words, self._store, where)
        queries = self._model.extractor.for_query(photos, by_words, pool)
        for photo, query in zip(photos, queries, strict=True):
            found = rank(self._store, self._model, photo, query, k, where, verify=verify, map_=map_)
            hits.append([_hit(ranked, photo) for ranked in found])
        return hits

    def _frame_search(self, where: Mapping[str, Any] | None) -> FrameSearch:
        return FrameSearch(self._store, self._model, to_filter(where), self._channels)

    def _on_threads(self) -> Preparing:
        text, size = self._text_with_own_vectors(), self._model.batch_size
        work = functools.partial(prepare, self._model, text.embedder if text else None)
        return lambda items: ordered_map(work, chunked(items, size), self._threads)

    def _on_cluster(self, address: str) -> Preparing:
        try:
            from sdk.retrieval.cluster import prepare_on_cluster
        except ImportError as error:
            raise BackendError("ray= needs the ray extra: pip install ray") from error
        text = self._text_with_own_vectors()
        models = self._record, text.model if text else None
        return functools.partial(prepare_on_cluster, address, *models, self._request)

    def _text_search(self) -> TextSearch | None:
        """Asked each time, since another process may have turned it on."""
        if self._text is None and (model := self._store.text_model()):
            self._text = TextSearch(self._store, model, self._request, self._model.settings)
        return self._text

    def _text_with_own_vectors(self) -> TextSearch | None:
        text = self._text_search()
        return text if text and text.has_own_vectors else None

    def _resolve(self, image_id: object) -> str:
        if not isinstance(image_id, str | os.PathLike):
            raise InputError(f"the id {image_id!r} is not usable; ids are text")
        if isinstance(image_id, str) and self._store.find(image_id):
            return image_id
        return file_id(image_id)


def _checked_k(k: int) -> int:
    if not isinstance(k, numbers.Integral) or k < 1:
        raise InputError(f"k={k!r}: pass a whole number from 1 up")
    return int(k)


def _hit(ranked: Ranked, query: Photo | None) -> Hit:
    scored, checked = (
        (ranked.record, ranked.score, ranked.similarity, ranked.probability),
        ranked.checked,
    )
    if checked is None or query is None:
        return make_hit(*scored)
    return make_hit(*scored, checked.match, query.to_original, verified=checked.verified)
