"""Files that a release wrote. They must always open, whole: never make them again."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pytest

from export.sources import Source
from sdk import BundleError, Gallery, Retriever, Verifier
from sdk.bundle.manifest import Manifest
from sdk.bundle.reader import Bundle
from sdk.preprocess import images
from sdk.store.checking import faults
from sdk.store.copying import image_pages
from sdk.store.schema import TEXT_VECTORS
from sdk.store.store import Store
from tests.helpers import ROOT, embedx, sample
from tests.store.made_up import KIND, by_words, nearest, thumbnails, write
from training.checkpoint import Checkpoint

FORMAT_1 = ROOT / "tests/fixtures/format-1"
FINGERPRINTS = {
    "dinov2-small-r1": "2bca723778a1d8b21eb52433f7af25735b45b589d76f40c6e0a6eec7dd7f79f7",
    "delg-r1": "fd7fec00227a26ede494257832c35ba1b86b1138bdb10441450ea12c3442f16b",
    "siglip2-base-r1": "f5933ca7c039ea574e8cb3451f2c7f4cde91f544aeb6e3cbdbde6f956493c9d5",
    "photos-r1": "7ec236297b2fe4a68aa1601841215f3e941092057d8376013117a36479e13c4e",
    "omniglot-r1": "cba5cd8aada74876b1c8e360a71519a23ca6f67acda7b39ca81c277cf8097745",
}


def unpacked(name, folder):
    path = folder / f"{name}.db"
    path.write_bytes(gzip.decompress((FORMAT_1 / f"{name}.db.gz").read_bytes()))
    return path


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_a_released_model_keeps_its_fingerprint(name):
    assert Source.shipped(name).fingerprint == FINGERPRINTS[name]


def test_a_later_revisions_fingerprint_covers_its_number_and_preprocessing(monkeypatch):
    sources = [replace(Source.shipped("omniglot"), revision=number) for number in (1, 2, 3)]
    before = [source.fingerprint for source in sources]
    monkeypatch.setitem(images.PREPROCESSING, "resample", "nearest")
    assert len({*before, sources[1].fingerprint}) == 4


@pytest.mark.parametrize("kind", ["rootsift", "delg", "delg-binary", "resnet"])
def test_a_store_of_each_kind_is_searched_and_added_to(export, bundle, tmp_path, kind):
    model = "delg" if kind == "resnet" else "dinov2-small"
    export(f"{model}-r1")
    with Retriever(store := unpacked(f"store-{kind}", tmp_path), model) as retriever:
        assert {"astronaut", "motorcycle_left"} <= thumbnails(store).keys()
        assert len(retriever) == 3 and "camera" not in retriever
        hit = retriever.search(sample("astronaut.png", 320), where={"shelf": 1})[0]
        assert hit.id == "astronaut" and hit.verified and hit.similarity > 0.98
        hits = retriever.search(sample("motorcycle_right.png", 400))
        assert [hit.id for hit in hits if hit.verified] == ["motorcycle_left"]
        report = retriever.add(
            {name: sample(f"{name}.png", 320) for name in ("astronaut", "coins")}
        )
        assert (report.added, report.skipped) == (1, 1)
        hit = retriever.search(sample("coins.png").rotate(15))[0]
        assert hit.id == "coins" and hit.verified


def test_a_store_whose_file_is_gone_is_upgraded_and_counts_it(export, tmp_path):
    export("dinov2-small-r1")
    store, copy = unpacked("store-rootsift", tmp_path), tmp_path / "copy.db"
    before = store.read_bytes()
    embedx("store", "check", store), embedx("store", "backup", store, copy)
    assert "without thumbnail 3" in embedx("store", "info", store).stdout
    assert store.read_bytes() == before
    sample("chelsea.png").save(query := tmp_path / "query.png")
    for path in (store, copy):
        searched = embedx("search", path, query, "--json")
        assert "making thumbnails of 3" in searched.stderr and "1 images" in searched.stderr
        assert json.loads(searched.stdout)[0]["id"] == "/srv/photos/chelsea.png"
        assert json.loads(embedx("store", "info", path, "--json").stdout)["without_thumbnail"] == 1
        assert "thumbnail" not in embedx("search", path, query).stderr


def test_a_store_with_text_search(export, tmp_path):
    export("dinov2-small-r1"), export("siglip2-base-r1")
    with Retriever(unpacked("store-text", tmp_path), text=True) as retriever:
        retriever.add({"coffee": sample("coffee.png")})
        assert retriever.search_text("a cat")[0].id == "/srv/photos/chelsea.png"
        assert retriever.search_text("a cup of coffee")[0].id == "coffee"


@pytest.mark.slow
def test_a_machine_with_no_bundle_exports_the_revision_that_a_store_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDX_HOME", str(tmp_path / "home"))
    store = unpacked("store-rootsift", tmp_path)
    with pytest.raises(BundleError, match="`embedx export dinov2-small-r1`"):
        Retriever(store)
    sample("motorcycle_right.png").save(tmp_path / "query.jpg")
    hit = json.loads(embedx("search", store, tmp_path / "query.jpg", "--json").stdout)[0]
    assert hit["id"] == "motorcycle_left" and hit["verified"]


@pytest.mark.parametrize("model", ["photos", "photos-r1"])
def test_a_gallery_of_photos_classifies(export, model):
    export(model)
    gallery = Gallery.load(FORMAT_1 / "gallery-photos.npz")
    with Verifier(model) as verifier:
        query = sample("motorcycle_right.png").rotate(90)
        assert verifier.classify(query, gallery, threshold=0.99).label == "motorcycle_left"
        assert verifier.classify(sample("coffee.png"), gallery, threshold=0.5).label is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "paper, fingerprint",
    [
        ("delg", "71edf3392201b90a923c432b535e8d7c3260bd3a946ba394421e7391909b84c2"),
        ("siamese", "7588e300fff52157492f2749bdd7c6e57cb2d1df13b67e555221f6ec4c06d9e0"),
    ],
)
def test_a_users_checkpoint_exports_as_the_same_model_and_serves(tmp_path, paper, fingerprint):
    folder = tmp_path / "bundle"
    embedx("export", FORMAT_1 / f"checkpoint-{paper}.safetensors", "--out", folder)
    assert Bundle(folder).manifest.fingerprint == fingerprint
    left, right = sample("motorcycle_left.png"), sample("motorcycle_right.png")
    if paper == "siamese":
        with Verifier(folder) as verifier:
            assert verifier.verify(left, right) and not verifier.verify(left, sample("coffee.png"))
        return
    with Retriever(tmp_path / "s.db", folder) as retriever:
        retriever.add({"left": left, "coffee": sample("coffee.png")})
        assert [hit.id for hit in retriever.search(right) if hit.verified] == ["left"]


def test_a_store_with_sealed_waiting_and_removed_images(tmp_path):
    with Store(unpacked("store", tmp_path)) as store:
        assert (store.model().name, store.text_model().name) == ("test", "test")
        images = {image.id: image for _, page in image_pages(store, KIND.bag) for image in page}
        assert sorted(images) == ["0", "2", "3", "4", "猫"] and not faults(
            store, KIND.bag, lambda _: None
        )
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
