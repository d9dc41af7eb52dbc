"""Every stored object in a stream of frames."""

from __future__ import annotations

import threading

from sdk._util.threads import Pool
from sdk._util.timing import logged
from sdk.preprocess.sources import ImageSource
from sdk.results import Hit
from sdk.retrieval.frames import FrameSearch
from sdk.retrieval.tracking import Tracks


class Tracker:
    """Follows stored objects from frame to frame. `Retriever.tracker` makes one for each stream.

    Args:
        search: What to look for, and with which model.
        pool: The threads to work on.
    """

    def __init__(self, search: FrameSearch, pool: Pool) -> None:
        self._search, self._pool = search, pool
        self._tracks, self._lock = Tracks(), threading.Lock()

    @logged("Tracker.update")
    def update(self, frame: ImageSource) -> list[Hit]:
        """Find the stored objects in the stream's next frame.

        Args:
            frame: The frame. Its buffer may be reused once this returns.

        Returns:
            A verified hit for each object in view, in the order of their `track` numbers.

        Raises:
            ImageError: The frame cannot be read. The tracks are as they were.
            StoreError: The store cannot be read.
        """
        with self._lock:
            return self._pool.run(self._update, frame)

    def _update(self, frame: ImageSource) -> list[Hit]:
        search, map_ = self._search, self._pool.each
        scene = search.load(frame)
        self._tracks.follow_store(search.store.version(), search.records(self._tracks.rows))
        shown = self._tracks.update(scene, search.finder(scene, map_), map_)
        return search.hits(
            scene, [each.sighting for each in shown], [each.number for each in shown]
        )
