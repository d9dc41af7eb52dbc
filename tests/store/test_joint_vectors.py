"""Text search in a store whose global vectors already hold the text model's image vector."""

from dataclasses import replace

import numpy as np
import pytest

from export.draft import Draft
from sdk import Retriever
from sdk._util.arrays import unit_rows
from sdk.bundle.reader import Bundle
from sdk.bundle.settings import EmbeddingSettings, SemanticPart
from sdk.store.store import Store
from tests.helpers import embedx, sample

pytestmark = pytest.mark.filterwarnings("error:.*no vector for text search")

PICTURES = ["astronaut.png", "chelsea.png", "coffee.png"]
PART = SemanticPart("a" * 64, start=16, weight=0.25, centre=(0.0,) * 48)
WORDS = unit_rows(np.random.default_rng(0).normal(size=48))


def variant(tiny, folder, **changes):
    return Draft(replace(Bundle(tiny).manifest, **changes), Bundle(tiny)).publish(folder).path


@pytest.fixture
def joint(tiny, tmp_path):
    settings = replace(Bundle(tiny).manifest.settings, semantic=PART)
    return variant(tiny, tmp_path / "joint", fingerprint="d" * 64, settings=settings)


@pytest.fixture
def text_model(tiny, tmp_path):
    settings = EmbeddingSettings(heatmap={}, length=1)
    return lambda fingerprint: variant(
        tiny, tmp_path / fingerprint, task="embedding", fingerprint=fingerprint, settings=settings
    )


@pytest.fixture
def image_passes(monkeypatch):
    """The photos that a stand-in text model embeds."""
    seen = []

    class Embedder:
        def __init__(self, *_, **__):
            self.close = lambda: None

        def embed_texts(self, texts):
            return WORDS[None]

        def embed_images(self, photos):
            seen.extend(photos)
            return np.tile(WORDS, (len(photos), 1))

    monkeypatch.setattr("sdk.retrieval.text_search.Embedder", Embedder)
    return seen


def fill(location, model, text):
    with Retriever(location, model) as retriever:
        retriever.add({name: sample(name, 96) for name in PICTURES[:2]})
        retriever.enable_text(text)
        retriever.add({PICTURES[2]: sample(PICTURES[2], 96)}, {PICTURES[2]: {"hot": 1}})
    return location


def vectors(location, table):
    with Store(location) as store, store.database.transaction() as connection:
        found = connection.execute(f"SELECT vector FROM {table} ORDER BY row")
    return [unit_rows(np.frombuffer(vector, "<f2")) for (vector,) in found]


def test_the_shared_part_is_searched_and_not_stored_twice(
    new_location, joint, text_model, image_passes
):
    store = fill(new_location(), joint, text_model(PART.fingerprint))
    with Retriever(store, text=True) as retriever:
        retriever.build_index()
        scores = {hit.id: hit.score for hit in retriever.search_text("words")}
        assert [hit.id for hit in retriever.search_text("words", where={"hot": 1})] == PICTURES[2:]
    expected = [vector[16:] @ WORDS / 0.5 for vector in vectors(store, "vectors")]
    assert scores == pytest.approx(dict(zip(PICTURES, expected, strict=True)), abs=1e-4)
    assert not image_passes and not vectors(store, "text_vectors")


def test_another_text_model_keeps_its_own_vectors(tmp_path, joint, text_model, image_passes):
    store = fill(tmp_path / "s.db", joint, text_model("b" * 64))
    with Retriever(store) as retriever:
        assert [round(hit.score, 2) for hit in retriever.search_text("words")] == [1, 1, 1]
    assert len(image_passes) == len(vectors(store, "text_vectors")) == 3


def test_reembedding_there_and_back_keeps_text_search(
    tmp_path, tiny, joint, text_model, image_passes
):
    first = fill(tmp_path / "s.db", tiny, text_model(PART.fingerprint))
    embedx("store", "reembed", first, there := tmp_path / "there.db", "--model", joint)
    embedx("store", "reembed", there, back := tmp_path / "back.db", "--model", tiny)
    for store, stored in ((there, 0), (back, 3)):
        with Retriever(store, text=True) as retriever:
            assert len(retriever.search_text("words")) == 3
        assert len(vectors(store, "text_vectors")) == stored
