"""Find this very object in a collection."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from more_itertools import chunked, flatten
from PIL import Image

from sdk import embedder
from sdk._util.blas import blas
from sdk._util.threads import Pool, result_of, settle
from sdk._util.timing import logged
from sdk.backends.base import BackendInfo
from sdk.backends.select import BackendName, Request
from sdk.bundle.installed import find_bundle
from sdk.bundle.layout import EMBEDDING, RETRIEVAL, Precision
from sdk.bundle.settings import LocalFeatureName, RetrievalSettings
from sdk.errors import BackendError, InputError
from sdk.features.inputs import load_image
from sdk.matching.feature_types import FEATURE_TYPES
from sdk.preprocess.images import Photo
from sdk.preprocess.sources import (
    Channels,
    ImageSource,
    checked_channels,
    describe,
    is_in_memory,
    is_one_image,
)
from sdk.results import AddReport, Hit
from sdk.retrieval.catalogue import Catalogue, Where
from sdk.retrieval.entries import Images, PathLike
from sdk.retrieval.frames import FrameSearch
from sdk.retrieval.indexing import Indexing
from sdk.retrieval.model import RetrievalModel
from sdk.retrieval.preparing import Job, Prepared, Workers, prepare
from sdk.retrieval.query_features import Features, unpack
from sdk.retrieval.searching import Searching
from sdk.retrieval.store_models import check_same, choose_bundle, record_of
from sdk.retrieval.stored_photos import load_as_added
from sdk.retrieval.text_search import TextQuery, TextSearch
from sdk.retrieval.tracker import Tracker
from sdk.retrieval.upgrading import upgrade
from sdk.store.schema import TEXT_VECTORS
from sdk.store.store import Store

DEFAULT_MODEL = "dinov2-small"
_MAX_HITS = 1 << 30  # more than any store holds, and within what a database counts to
_SMALL_PIXELS = 1_000_000  # decoded by the caller: they take little memory, and need not queue


class Retriever(Catalogue):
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
        read_only: Create, upgrade and write nothing. A missing store is then an error.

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
        read_only: bool = False,
    ) -> None:
        self._channels = checked_channels(channels)
        self._request = request = Request(backend, precision, device, threads)
        if local_features not in (None, *FEATURE_TYPES):
            raise InputError(
                f"local_features={local_features!r}: choose from {', '.join(FEATURE_TYPES)}"
            )
        with contextlib.ExitStack() as cleanup:
            super().__init__(cleanup.enter_context(Store(store, read_only=read_only)))
            name = self.name
            stored = self._store.existing_model() if read_only else self._store.model()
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

            self._model = RetrievalModel.open(bundle, wanted.local_features, request)
            cleanup.callback(self._model.close)
            self.backend, self._pool = self._model.backend, Pool(threads)
            cleanup.callback(self._pool.close)
            # Last, so that no failure above leaves a new file behind.
            check_same(stored or self._store.create(wanted), wanted, name)
            if not read_only:
                upgrade(self._store, self._model.settings, self._pool)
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
        if not self._store.database.read_only:
            self._text.complete(self._pool, progress)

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
        self._store.check_writable()
        workers = self._on_threads() if ray is None else self._on_cluster(ray)
        with blas.on_one_thread(), workers as started:
            return indexing.run(images, started)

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
        image: ImageSource | Features,
        k: int = 10,
        *,
        where: Where | None = None,
        box: Sequence[float] | None = None,
        verify: bool = True,
        group_by: str | None = None,
        text: str | None = None,
    ) -> list[Hit]:
        """Find the stored images that show the object in `image`.

        Args:
            image: The query, or what `extract` made of it.
            k: The number of hits to return.
            where: Metadata that a hit must have. A list means any of its values.
            box: (x0, y0, x1, y1) to crop the query to.
            verify: False skips spatial verification, so that no hit is verified.
            group_by: A metadata key, to get the best hit for each of `k` of its values.
            text: Words that hits should fit too. It needs text search.

        Returns:
            Up to `k` hits, best first.

        Raises:
            ImageError: The image cannot be read.
            InputError: `k`, `where` or `box` is of the wrong kind, or features are another model's.
            StoreError: The store cannot be read.
        """
        searching = self._searching(k, where, group_by, verify)
        words = None if text is None else self._words(text)
        if not isinstance(image, Features):
            return self._pool.run(lambda: searching.by_photos([self._load(image, box)], words)[0])
        if box is not None:
            raise InputError(f"box={box!r} cannot crop features; pass it to extract")
        return self._pool.run(searching.by_features, *unpack(image, self._record), words)

    @logged("Retriever.extract")
    def extract(self, image: ImageSource, *, box: Sequence[float] | None = None) -> Features:
        """Compute a query's features once, to search several stores or filters with.

        Args:
            image: The query.
            box: (x0, y0, x1, y1) to crop the query to.

        Returns:
            What `search` takes in place of the image.

        Raises:
            ImageError: The image cannot be read.
            InputError: `box` is of the wrong kind.
        """
        photo, extractor = self._pool.run(self._load, image, box), self._model.extractor
        (extracted,) = self._pool.run(extractor.for_query, [photo], lambda _: {}, self._pool)
        return Features(self._record, photo, extracted)

    @logged("Retriever.search_many")
    def search_many(
        self,
        images: Iterable[ImageSource],
        k: int = 10,
        *,
        where: Where | None = None,
        verify: bool = True,
        group_by: str | None = None,
    ) -> list[list[Hit]]:
        """Search with several images. They go through the graphs in batches, which suits a GPU.

        Args:
            images: The queries, as a list or a stream.
            k: The number of hits to return.
            where: Metadata that a hit must have. A list means any of its values.
            verify: False skips spatial verification, so that no hit is verified.
            group_by: A metadata key, to get the best hit for each of `k` of its values.

        Returns:
            For each image in order, what `search` returns.

        Raises:
            ImageError: An image cannot be read.
            InputError: `images` is a single image, or `k` or `where` is of the wrong kind.
            StoreError: The store cannot be read.
        """
        searching = self._searching(k, where, group_by, verify)
        if isinstance(images, Features):
            raise InputError("images=Features is one query; use search")
        if is_one_image(images):
            raise InputError(f"images={describe(images)} is one image; pass a list, or use search")
        taken = (self._pool.run(self._load, x) if is_in_memory(x) else x for x in images)
        found = self._pool.ordered_map(
            lambda batch: searching.by_photos(list(map(self._load, batch))),
            chunked(taken, self._model.batch_size),
        )
        return list(flatten(found))

    @logged("Retriever.similar")
    def similar(
        self,
        image_id: PathLike,
        k: int = 10,
        *,
        where: Where | None = None,
        verify: bool = True,
        group_by: str | None = None,
    ) -> list[Hit]:
        """Search with a stored image, by its stored features. It needs no file.

        Args:
            image_id: The image, which is not among the hits.
            k: The number of hits to return.
            where: Metadata that a hit must have. A list means any of its values.
            verify: False skips spatial verification, so that no hit is verified.
            group_by: A metadata key, to get the best hit for each of `k` of its values.

        Returns:
            Up to `k` hits, best first.

        Raises:
            InputError: The id is not stored, or `k` or `where` is of the wrong kind.
            StoreError: The store cannot be read.
        """
        searching = self._searching(k, where, group_by, verify)
        while True:  # again, if it was replaced in between
            found = self._required(self._find(image_id), image_id)
            if (hits := self._pool.run(searching.by_stored, *found)) is not None:
                return hits

    @logged("Retriever.find_all")
    def find_all(self, image: ImageSource, where: Where | None = None) -> list[Hit]:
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
        return self._pool.run(search.find_all, image, self._pool.each)

    def tracker(self, where: Where | None = None) -> Tracker:
        """Start following stored objects through one stream of frames.

        Args:
            where: Metadata that a hit must have.

        Returns:
            A tracker, whose `update` takes each frame. It works while this Retriever is open.

        Raises:
            InputError: `where` is of the wrong kind, or the store holds DELG's local features.
        """
        return Tracker(self._frame_search(where), self._pool)

    @logged("Retriever.search_text")
    def search_text(
        self, text: str, k: int = 10, *, where: Where | None = None, group_by: str | None = None
    ) -> list[Hit]:
        """Find the stored images that fit a description.

        Args:
            text: The description, in any language.
            k: The number of hits to return.
            where: Metadata that a hit must have. A list means any of its values.
            group_by: A metadata key, to get the best hit for each of `k` of its values.

        Returns:
            Up to `k` hits, best first. A score is a cosine, and no hit is verified.

        Raises:
            InputError: Text search is not on, or the text is empty.
            BundleError: The store's text model is not exported.
        """
        searching = self._searching(k, where, group_by)
        return self._pool.run(lambda: searching.by_text(self._words(text)))

    def thumbnail(self, image_id: PathLike, max_side: int = 256) -> Image.Image:
        """Get a stored image, upright and reduced.

        Args:
            image_id: The id of a hit.
            max_side: The greatest width and height, in pixels.

        Returns:
            The image as it was added. If its file is gone or has changed, that is the store's own
            thumbnail, which is about 224 pixels wide.

        Raises:
            InputError: The id is not in the store.
            ImageError: Its file is gone or has changed, and the store has no thumbnail of it.
        """
        found = self._required(self._find(image_id), image_id)
        if not isinstance(max_side, numbers.Integral) or max_side < 1:
            raise InputError(f"max_side={max_side!r}: pass a whole number from 1 up")
        load = functools.partial(load_as_added, self._store, self._model.settings, *found, max_side)
        is_small = math.prod(found[1].origin.size) <= _SMALL_PIXELS
        return (load() if is_small else self._pool.run(load)).pixels

    def close(self) -> None:
        """Close the store and free the model. Later calls raise an error."""
        self._cleanup.close()

    def __enter__(self) -> Retriever:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, image: ImageSource | Photo, box: Sequence[float] | None = None) -> Photo:
        return load_image(self._model.settings, image, box, channels=self._channels)

    def _searching(
        self, k: int, where: Where | None, group_by: str | None, verify: bool = True
    ) -> Searching:
        if not isinstance(k, numbers.Integral) or k < 1:
            raise InputError(f"k={k!r}: pass a whole number from 1 up")
        narrowed, count = self._filter(where, group_by), min(int(k), _MAX_HITS)
        return Searching(self._store, self._model, self._pool, count, narrowed, group_by, verify)

    def _words(self, text: str) -> TextQuery:
        if (search := self._text_search()) is None:
            raise InputError(
                f"{self.name} has no text search; open it with Retriever(..., text=True), "
                "or run `embedx index STORE --text`"
            )
        return self._pool.run(search.words, text)

    def _frame_search(self, where: Where | None) -> FrameSearch:
        return FrameSearch(self._store, self._model, self._filter(where), self._channels)

    @contextlib.contextmanager
    def _on_threads(self) -> Iterator[Workers]:
        text, started = self._text_with_own_vectors(), set[Future[Prepared]]()
        work = functools.partial(prepare, self._model, text.embedder if text else None, self._pool)

        def submit(batch: list[Job]) -> Callable[[], Prepared]:
            started.add(future := self._pool.submit(work, batch))
            future.add_done_callback(started.discard)
            return functools.partial(result_of, future)

        try:
            yield Workers(submit, self._model.batch_size, 2 * self._pool.threads)
        finally:
            settle(started.copy())

    def _on_cluster(self, address: str) -> contextlib.AbstractContextManager[Workers]:
        try:
            from sdk.retrieval.cluster import cluster_workers
        except ImportError as error:
            raise BackendError("ray= needs the ray extra: pip install ray") from error
        text = self._text_with_own_vectors()
        return cluster_workers(address, self._record, text.model if text else None, self._request)

    def _text_search(self) -> TextSearch | None:
        """Asked each time, since another process may have turned it on."""
        if self._text is None and (model := self._store.text_model()):
            self._text = TextSearch(self._store, model, self._request, self._model.settings)
        return self._text

    def _text_with_own_vectors(self) -> TextSearch | None:
        text = self._text_search()
        return text if text and text.has_own_vectors else None
