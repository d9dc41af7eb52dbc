"""Each step of the ranking, among more made-up images than a shortlist holds."""

from types import SimpleNamespace

import numpy as np
import pytest

from sdk._util.arrays import unit_rows
from sdk.bundle.settings import CosineCalibration
from sdk.features.codebook import Codebook, Quantiser
from sdk.features.codecs import SiftCodec
from sdk.features.extractors import QueryFeatures
from sdk.features.graphs import FeatureGraphs
from sdk.features.local import LocalFeatures
from sdk.features.sift import Sift
from sdk.matching.alignment import Picture
from sdk.matching.matchers import MatcherParts, SiftMatcher
from sdk.matching.verdict import AppearanceCheck
from sdk.preprocess.images import load_photo
from sdk.retrieval.grouping import best_hits
from sdk.retrieval.ranking import SHORTLIST_SIZE, Query, rank, score_words
from sdk.store.base import Origin, StoredFeatures, Write
from tests.helpers import sample
from tests.store.made_up import features, nearest, open_store, write

GRAPHS, CODEC = FeatureGraphs(), SiftCodec()
CODEBOOK = Codebook.read(GRAPHS.bundle, "rootsift")
MODEL = SimpleNamespace(
    codec=CODEC,
    matcher=SiftMatcher(MatcherParts(CODEC, CODEBOOK, GRAPHS)),
    appearance=AppearanceCheck(GRAPHS),
    settings=SimpleNamespace(calibration=CosineCalibration(), semantic=None, evidence_weight=1.0),
)
AXES = np.eye(256, dtype=np.float32)
CROWD = 3 * SHORTLIST_SIZE


def local(name, shuffled=False):
    (found,) = Sift(GRAPHS)([load_photo(sample(name, 320))])
    order = np.random.default_rng(0).permutation(len(found)) if shuffled else slice(None)
    moved = LocalFeatures(found.size, found.positions[order], found.descriptors, found.angle_scale)
    return Quantiser(CODEBOOK, GRAPHS)([moved])[0]


def vector(cosine, other):
    """At this cosine to the query's vector, which is the first axis."""
    return cosine * AXES[0] + np.sqrt(1 - cosine**2, dtype="f") * unit_rows(other)


def image(name, vector, features=None):
    data = CODEC.encode(features).tobytes() if features else b""
    size = features.features.size if features else (320, 320)
    stored = StoredFeatures(vector, size, data, CODEC.bag(data))
    return Write(name, Origin(None, None, "", size), stored, None, None)


@pytest.fixture
def search(tmp_path):
    """Adds its images to a crowd whose cosines to the query lie between 0.2 and 0.3."""
    rng = np.random.default_rng(0)
    others = rng.normal(size=(CROWD, 256)) * (np.arange(256) > 8)
    crowd = map(vector, np.linspace(0.3, 0.2, CROWD), others)
    photo = load_photo(sample("motorcycle_right.png", 320))
    views = [local("motorcycle_right.png")]
    with open_store(tmp_path / "s.db") as store:
        store.write(image(str(number), each) for number, each in enumerate(crowd))

        def search(*images, k=10, verify=True):
            store.write(images)
            query = QueryFeatures(AXES[0], views, score_words(store, [], views))
            picture = Picture(
                np.asarray(photo.pixels), photo.pixels.size, views[0].features.positions
            )
            found = rank(store, MODEL, Query(query, picture), [], verify=verify)
            return {hit.record.id: hit for hit in best_hits(found, k, None)}

        yield search


@pytest.mark.parametrize("verify", [True, False])
def test_words_find_an_object_whose_vector_is_the_farthest(search, verify):
    hits = search(image("bike", vector(0.1, AXES[1]), local("motorcycle_left.png")), verify=verify)
    assert next(iter(hits)) == "bike" and hits["bike"].similarity == pytest.approx(0.1, abs=1e-3)
    assert bool(hits["bike"].checked and hits["bike"].checked.verified) == verify


def test_geometry_outranks_the_same_words_in_another_order_and_a_nearer_vector(search):
    hits = search(
        image("scrambled", vector(0.5, AXES[1]), local("motorcycle_left.png", shuffled=True)),
        image("bike", vector(0.3, AXES[2]), local("motorcycle_left.png")),
        image("nearer", vector(0.7, AXES[3]), local("coffee.png")),
    )
    assert list(hits)[:3] == ["bike", "scrambled", "nearer"]
    assert [name for name, hit in hits.items() if hit.checked and hit.checked.verified] == ["bike"]


def test_the_vector_decides_between_equal_geometry(search):
    bike = local("motorcycle_left.png")
    hits = search(
        image("far", vector(0.3, AXES[1]), bike), image("near", vector(0.8, AXES[2]), bike)
    )
    assert list(hits)[:2] == ["near", "far"]


def test_expansion_finds_a_view_that_resembles_only_a_verified_hit(search):
    assert "back" not in search(image("back", vector(0.05, AXES[1])), k=CROWD // 2)
    hits = search(image("side", vector(0.4, AXES[1]), local("motorcycle_left.png")))
    assert list(hits)[:2] == ["side", "back"] and hits["back"].similarity < 0.06


def test_expansion_does_not_choose_the_first_hit(search):
    """A cluster of near-copies would pull the query to itself."""
    cluster = [image(f"copy {n}", vector(0.7, AXES[1] + AXES[2 + n] / 9)) for n in range(5)]
    hits = search(image("nearest", vector(0.75, AXES[8])), *cluster)
    assert next(iter(hits)) == "nearest" and hits["copy 0"].score > 0.75


def test_the_order_does_not_depend_on_k_within_the_shortlist_or_past_it(search):
    everything = list(
        search(image("side", vector(0.4, AXES[1]), local("motorcycle_left.png")), k=9999)
    )
    assert len(everything) == CROWD + 1
    for k in (1, 30, SHORTLIST_SIZE, SHORTLIST_SIZE + 150):
        assert list(search(k=k)) == everything[:k]


def test_if_the_best_hit_is_removed_during_a_search_the_next_best_comes_first(tmp_path):
    with open_store(tmp_path / "s.db") as store:
        store.write(write(str(n), n) for n in range(300))
        for seed in range(1000, 1012):
            query = Query(QueryFeatures(features(seed).vector, [], {}), picture=None)
            found = rank(store, MODEL, query, [], verify=False)
            best, second = nearest(store, query.features.vector, 2)
            store.remove([best])
            assert best_hits(found, 1, None)[0].record.id == second
