"""Files that a release wrote. They must always open, whole: never make them again."""

import gzip

import numpy as np
import pytest

from sdk import Gallery
from sdk.bundle import Manifest
from sdk.store.copying import whole_images
from sdk.store.schema import TEXT_VECTORS
from sdk.store.store import Store
from sdk.store.upkeep import faults
from tests.helpers import ROOT
from tests.store.made_up import by_words, nearest, write
from training.checkpoint import Checkpoint

FORMAT_1 = ROOT / "tests/fixtures/format-1"


def test_a_store_with_sealed_waiting_and_removed_images(tmp_path):
    (tmp_path / "s.db").write_bytes(gzip.decompress((FORMAT_1 / "store.db.gz").read_bytes()))
    with Store(tmp_path / "s.db") as store:
        assert (store.model().name, store.text_model().name) == ("test", "test")
        images = {image.id: image for _, page in whole_images(store) for image in page}
        assert sorted(images) == ["0", "2", "3", "4", "猫"] and not faults(store, lambda _: None)
        assert store.copy_of("猫") == b"a picture" and images["3"].metadata == '{"odd": 1}'
        for image_id, image in images.items():
            vector, scores = image.features.vector.astype("f"), by_words(store, image.features.bag)
            assert nearest(store, vector, 1) == [image_id] == [*scores][:1] and "1" not in scores
        assert nearest(store, vector, where={"odd": 1}) == ["3"]
        assert nearest(store, vector, table=TEXT_VECTORS) == ["2"]
        store.write([write("new", 9)])
        assert store.remove(["0"]) == 1 and len(store) == 5


def test_a_bundles_manifest():
    manifest = Manifest.read(FORMAT_1 / "manifest.json")
    graph = manifest.graphs["delg"]
    assert (manifest.name, manifest.task) == ("dinov2-small", "retrieval")
    assert graph.inputs["image"].shape == (224, 224, 3) and "int8-cpu" in graph.variants


def test_a_gallery():
    gallery = Gallery.load(FORMAT_1 / "gallery.npz")
    assert gallery.labels == ["mug"] and gallery.vectors.tolist() == [[0, 1]]
    assert gallery.features[0].size == (64, 48) and len(gallery.features[0].positions) == 2


def test_a_checkpoint():
    checkpoint = Checkpoint.load(FORMAT_1 / "checkpoint.safetensors")
    assert checkpoint.notes["paper"] == "siamese"
    assert checkpoint.part("model")["weight"] == pytest.approx(np.arange(3))
