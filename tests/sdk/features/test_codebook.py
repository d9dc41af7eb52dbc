from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdk._util.arrays import pack_bits, unit_rows, unpack_bits
from sdk.features.codebook import Codebook, Quantiser
from sdk.features.graphs import WORD_GRAPH, FeatureGraphs
from sdk.features.sift import Sift
from sdk.matching.feature_types import FEATURE_TYPES
from sdk.preprocess.images import load_photo
from sdk.store.asmk import aggregate, selectivity
from tests.helpers import sample

GRAPHS = FeatureGraphs()
CODEBOOK = Codebook.read(GRAPHS.bundle, "rootsift")
SIGNATURES = st.integers(0, 2**64 - 1)


@pytest.fixture(scope="module")
def quantised():
    """The second of two images, which begins in the middle of one of the graph's blocks."""
    photos = [load_photo(sample(name, 300)) for name in ("coins.png", "astronaut.png")]
    first, second = Sift(GRAPHS)(photos)
    return Quantiser(CODEBOOK, GRAPHS)([first.strongest(111), second])[1]


def project(quantised):
    return (quantised.features.descriptors - CODEBOOK.mean) @ CODEBOOK.projection


def test_words_are_those_of_a_full_search_and_signatures_their_residuals_signs(quantised):
    centres = CODEBOOK.centres(np.arange(1 << 16))
    for row in range(0, len(quantised.words), 40):
        projected = project(quantised)[row]
        words = np.argsort(((centres - projected) ** 2).sum(axis=1))[:5]
        assert quantised.words[row].tolist() == words.tolist()
        assert quantised.signatures[row].tolist() == pack_bits(projected > centres[words]).tolist()


def test_a_stored_image_gets_the_first_of_a_querys_words(quantised):
    (stored,) = Quantiser(CODEBOOK, GRAPHS, WORD_GRAPH)([quantised.features])
    assert np.array_equal(stored.words, quantised.words[:, :1])
    assert np.array_equal(stored.signatures, quantised.signatures[:, :1])


def test_a_signature_brings_a_descriptor_closer_than_its_word_alone(quantised):
    words, signatures = quantised.words[:, 0], quantised.signatures[:, 0]
    alone = np.square(CODEBOOK.centres(words) - project(quantised)).mean()
    assert np.square(CODEBOOK.decode(words, signatures) - project(quantised)).mean() < 0.45 * alone


@given(SIGNATURES, SIGNATURES)
def test_similarity_is_the_agreement_of_bits_cubed(first, second):
    agreement = 1 - (first ^ second).bit_count() / 32
    _, found = selectivity(np.array([first], np.uint64), np.array([second], np.uint64))
    assert found.tolist() == pytest.approx([agreement**3] if agreement > 0.125 else [])


@given(st.lists(st.tuples(st.integers(0, 5), SIGNATURES), max_size=20))
def test_a_repeated_word_votes_once_by_majority_and_its_first_breaks_ties(entries):
    words = np.array([word for word, _ in entries], np.uint16)
    signatures = np.array([signature for _, signature in entries], np.uint64)
    bag = aggregate(words, signatures)
    assert bag.words.tolist() == sorted(set(words.tolist()))
    for word, merged in zip(bag.words, unpack_bits(bag.signatures), strict=True):
        bits = unpack_bits(signatures[words == word])
        assert (
            merged == np.where(bits.mean(axis=0) == 0.5, bits[0], bits.mean(axis=0) > 0.5)
        ).all()


@pytest.mark.parametrize("kind, least", [("rootsift", 0.8), ("delg", 0.999), ("delg-binary", 0.7)])
def test_stored_features_keep_their_place_and_direction(quantised, kind, least):
    codec, features = FEATURE_TYPES[kind].codec, quantised.features
    if kind != "rootsift":  # the network's descriptors have both signs
        signed = unit_rows(np.random.default_rng(0).normal(size=features.descriptors.shape))
        quantised = replace(quantised, features=replace(features, descriptors=signed))
    stored = codec.decode(codec.parse(codec.encode(quantised).tobytes()), features.size, CODEBOOK)
    assert np.abs(stored.positions - features.positions).max() < 0.01
    assert (stored.descriptors * codec.comparable(quantised).descriptors).sum(axis=1).min() > least
    if kind == "rootsift":
        angle, scale = (stored.angle_scale - features.angle_scale).T
        assert np.cos(angle).min() > np.cos(0.02) and np.abs(scale).max() < 0.02
