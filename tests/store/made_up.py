"""Small features for tests of the store, each made from a seed."""

import functools
import json

import numpy as np

from sdk._util.arrays import unit_rows
from sdk.features.codecs import SiftCodec
from sdk.store.base import ModelRecord, Origin, StoredFeatures, Write
from sdk.store.copying import image_pages
from sdk.store.filters import to_filter
from sdk.store.schema import NEW_IN_FORMAT_2, VECTORS
from sdk.store.store import Store

MODEL = ModelRecord("test", 1, "f" * 64, "nowhere", "rootsift")
KIND = SiftCodec()


def open_store(location):
    store = Store(location)
    store.model() or store.create(MODEL)
    store.migrate()
    return store


def to_format_1(location):
    """Format 1 is format 2 less some tables. tests/fixtures has files that the release wrote."""
    with Store(location) as store, store.database.transaction(write=True) as connection:
        for table in NEW_IN_FORMAT_2:
            connection.execute(f"DROP TABLE {table}")
        store.database.write_version(connection, 1)
    return location


@functools.cache
def features(seed):
    rng, points = np.random.default_rng(seed), np.zeros(12, KIND.record)
    points["word"] = rng.integers(0, 30, 12) * 2259
    points["signature"] = rng.integers(0, 1 << 20, 12)
    vector = unit_rows(rng.normal(size=16))
    return StoredFeatures(vector, (64, 48), points.tobytes(), KIND.bag(points.tobytes()))


def write(image_id, seed, metadata=None, text=False):
    origin = Origin(None, None, str(seed), (640, 480))
    vector = -features(seed).vector if text else None
    metadata = metadata and json.dumps(metadata)
    return Write(image_id, origin, features(seed), metadata, None, vector, thumbnail(seed))


def thumbnail(seed):
    return f"<the thumbnail of {seed}>".encode()


def thumbnails(location):
    """By id, of the images that have one."""
    with Store(location) as store:
        ids = {row: record.id for row, record in store.records()}
        with store.reading([]) as reader:
            return {ids[row]: jpeg for row, jpeg in reader.thumbnails(ids).items()}


def nearest(store, vector, count=10, where=None, table=VECTORS):
    with store.reading(to_filter(where), table) as reader:
        records = reader.records(rows := reader.nearest(vector, count))
        return [records[row].id for row in rows]


def shortlist(store, vector, count, where=None):
    with store.reading(to_filter(where)) as reader:
        return [
            record.id
            for record in reader.records(reader.shortlist(vector, count).tolist()).values()
        ]


def by_words(store, bag, count=99, where=None):
    with store.reading(to_filter(where)) as reader:
        records = reader.records(scores := reader.by_words(bag, count))
        return {records[row].id: score for row, score in scores.items()}


def contents(store):
    """Each id's seed, once its features and thumbnail are known to be that seed's."""
    images = [image for _, page in image_pages(store, KIND.bag) for image in page]
    assert all(image.features.local == features(int(image.origin.digest)).local for image in images)
    assert all(image.thumbnail == thumbnail(image.origin.digest) for image in images)
    return {image.id: int(image.origin.digest) for image in images}
