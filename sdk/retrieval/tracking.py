"""Following stored objects through a stream of frames."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container
from dataclasses import dataclass, replace

import cv2
import numpy as np

from sdk._util.timing import stage
from sdk.matching.alignment import Picture
from sdk.matching.flow import Template
from sdk.matching.geometry import project
from sdk.matching.matchers import Map
from sdk.matching.places import colour_correlation, mask_of_changes, overlap
from sdk.matching.scene import Scene
from sdk.retrieval.finding import Finder, Sighting, same_place

SCAN_FRAMES, IDLE_SCAN_FRAMES = 14, 7  # between searches for new objects; with none in view
FULL_SCANS = 8  # one scan in so many looks closely even where nothing has changed
RECHECK_FRAMES = 45  # between verifications of an object that looks unchanged
UNLOCKED_FRAMES = 4  # that optical flow alone may carry a track
LOST_FRAMES = 30  # for which an object that comes back keeps its number
MAX_COLOUR_LOSS = 0.25  # of the correlation that it had when it was last verified
FLOW_PIXELS = 640 * 480  # a frame is halved for as long as it keeps about as many


@dataclass
class Track:
    number: int
    sighting: Sighting
    template: Template
    correlation: float
    unverified: int = 0  # each a count of frames in a row
    unlocked: int = 0
    lost: int = 0

    @classmethod
    def start(cls, number: int, sighting: Sighting, scene: Scene) -> Track:
        stored, match = sighting.stored, sighting.match
        template = Template(stored, stored.object_region(match.stored), match.transform)
        return cls(number, sighting, template, colour_correlation(stored, scene.picture, match))

    def move(self, transform: np.ndarray) -> None:
        match = self.sighting.match
        moved = replace(match, transform=transform, query=project(transform, match.stored))
        self.sighting = replace(self.sighting, match=moved)


class Tracks:
    """The state between frames: the tracks, and a small grey copy of the last frame."""

    def __init__(self) -> None:
        self._tracks: list[Track] = []
        self._version: object = None
        self._numbers = itertools.count(1)
        self._before: Picture | None = None
        self._scanned: Picture | None = None  # None if the next scan must look everywhere
        self._scans, self._since_scan = 0, SCAN_FRAMES

    @property
    def rows(self) -> list[int]:
        return [track.sighting.row for track in self._tracks]

    def follow_store(self, version: object, stored: Container[int]) -> None:
        """Drop the tracks of rows that are gone. If the store has changed, anything may be new."""
        self._tracks = [track for track in self._tracks if track.sighting.row in stored]
        if version != self._version:
            self._scanned, self._version = None, version

    def update(self, scene: Scene, finder: Finder, map_: Map) -> list[Track]:
        """The tracks that this frame shows."""
        before, now = self._before, _for_flow(scene)
        if before and before.size != now.size:
            for track in self._tracks:
                zoom = np.diag([*np.divide(now.size, before.size), 1])
                track.move(zoom @ track.sighting.match.transform)
            before, self._scanned, self._since_scan = None, None, SCAN_FRAMES
        self._before = now
        doubtful = [track for track in self._tracks if not _advance(track, before, now, scene)]
        results = map_(finder.inspect, [track.sighting for track in doubtful])
        for track, result in zip(doubtful, results, strict=True):
            self._reconsider(track, result, scene)
        self._drop_stale()

        self._since_scan += 1
        if self._since_scan >= (SCAN_FRAMES if self._shown() else IDLE_SCAN_FRAMES):
            self._scan(scene, now, finder)
        return sorted(self._shown(), key=lambda track: track.number)

    def _scan(self, scene: Scene, now: Picture, finder: Finder) -> None:
        changed = mask_of_changes(self._scanned, now) if self._scanned else None
        for sighting in finder.find([track.sighting for track in self._shown()], changed):
            self._adopt(sighting, scene)
        self._scans, self._since_scan = self._scans + 1, 0
        self._scanned = now if self._scans % FULL_SCANS else None

    def _shown(self) -> list[Track]:
        return [track for track in self._tracks if not track.lost]

    def _reconsider(self, track: Track, result: Sighting | None, scene: Scene) -> None:
        """Act on a new verification at a track's place."""
        if result and result.verified:
            track.lost = 1
            self._adopt(result, scene)
        elif result and result.refuted:
            track.lost = LOST_FRAMES + 1
        elif track.unlocked or track.lost:
            track.lost = 1
        else:  # too steep or blurred for keypoints, while the template still fits
            track.unverified = 0
            match = track.sighting.match
            track.correlation = colour_correlation(track.sighting.stored, scene.picture, match)

    def _adopt(self, sighting: Sighting, scene: Scene) -> None:
        """Start a track, with the number of the nearest lost one of this image, if there is any."""
        lost = [each for each in self._tracks if each.lost and each.sighting.row == sighting.row]
        centre = sighting.region.mean(axis=0)
        lost.sort(key=lambda each: math.dist(each.sighting.region.mean(axis=0), centre))
        # Another photo of the same thing may now fit best. One place still has one track.
        lost = lost or [t for t in self._tracks if t.lost and _is_other_photo(t, sighting)]
        number = lost[0].number if lost else next(self._numbers)
        others = [track for track in self._tracks if track.number != number]
        self._tracks = [*others, Track.start(number, sighting, scene)]

    def _drop_stale(self) -> None:
        """Forget what has long been lost, and the newer of two tracks that have met."""
        kept: list[Track] = []
        for track in sorted(self._tracks, key=lambda track: (track.unlocked > 0, track.number)):
            region = track.sighting.region
            if not track.lost and any(
                not other.lost and overlap(region, other.sighting.region, of="union") > 0.6
                for other in kept
            ):
                track.lost = 1
            if track.lost <= LOST_FRAMES:
                kept.append(track)
        self._tracks = kept


def _is_other_photo(track: Track, sighting: Sighting) -> bool:
    return track.sighting.row in sighting.also and same_place(track.sighting, sighting)


def _advance(track: Track, before: Picture | None, now: Picture, scene: Scene) -> bool:
    """Move a track to this frame. False if it needs verifying again."""
    transform, template = track.sighting.match.transform, track.template
    followed = template.follow(before, now, transform) if before and not track.lost else None
    # A small object needs every pixel of the frame.
    locked = template.lock(scene.picture, transform if followed is None else followed)
    if track.lost:
        track.lost += 1
        return locked is None or track.lost > LOST_FRAMES
    moved = followed if locked is None else locked
    track.unverified += 1
    track.unlocked = track.unlocked + 1 if locked is None else 0
    if moved is None:
        return False
    track.move(moved)
    correlation = colour_correlation(track.sighting.stored, scene.picture, track.sighting.match)
    return (
        track.unlocked < UNLOCKED_FRAMES
        and track.unverified < RECHECK_FRAMES
        and correlation >= track.correlation - MAX_COLOUR_LOSS
    )


@stage("resize")
def _for_flow(scene: Scene) -> Picture:
    """A copy, since the caller may reuse the frame's buffer."""
    levels = [level for level in scene.picture.pyramid if level.size / 3 >= 0.6 * FLOW_PIXELS]
    pixels = levels[-1] if levels else scene.picture.pixels
    return Picture(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), scene.size, np.zeros((0, 2)))
