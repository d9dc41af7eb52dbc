import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdk.codebook import aggregate, word_similarity
from sdk.geometry import LocalFeatures
from sdk.local import KINDS, LocalCoder, unit_rows
from training.delg.codebook import learn_codebook

DESCRIPTORS = unit_rows(np.random.default_rng(0).normal(size=(2000, 128)))
SIGNATURES = st.integers(0, 2**64 - 1)


@pytest.fixture(scope="module")
def codebook():
    return learn_codebook(DESCRIPTORS, seed=0)


def test_the_nearest_words_are_those_of_a_full_search(codebook):
    projected = codebook.project(DESCRIPTORS[:8])
    centres = codebook.centres(np.arange(1 << 16))
    expected = [np.argsort(((centres - row) ** 2).sum(axis=1))[:5].tolist() for row in projected]
    assert codebook.nearest_words(projected, 5).tolist() == expected


def test_a_signature_brings_a_descriptor_closer_than_its_word_alone(codebook):
    projected = codebook.project(DESCRIPTORS)
    words, signatures = codebook.encode(projected)
    alone = np.square(codebook.centres(words) - projected).mean()
    assert np.square(codebook.decode(words, signatures) - projected).mean() < 0.45 * alone


@given(SIGNATURES, SIGNATURES)
def test_similarity_is_the_agreement_of_bits_cubed(first, second):
    agreement = 1 - (first ^ second).bit_count() / 32
    (found,) = word_similarity(np.array([first], np.uint64), np.array([second], np.uint64))
    assert found == pytest.approx(agreement**3 if agreement > 0.125 else 0)


def test_a_repeated_word_votes_once_by_majority():
    words = np.array([9, 4, 9, 9], np.uint16)
    bag = aggregate(words, np.array([0b011, 0b1000, 0b110, 0b010], np.uint64))
    assert (bag.words.tolist(), bag.signatures.tolist()) == ([4, 9], [0b1000, 0b010])


@pytest.mark.parametrize("kind, least", [("rootsift", 0.8), ("delg", 0.999), ("delg-binary", 0.7)])
def test_packed_features_keep_their_place_and_direction(codebook, kind, least):
    rng = np.random.default_rng(1)
    frames = rng.random((50, 2)) * (6, 4) if kind == "rootsift" else None
    features = LocalFeatures((640, 480), rng.random((50, 2)) * 480, DESCRIPTORS[:50], frames)
    coder = LocalCoder(KINDS[kind], codebook)
    unpacked = coder.unpack(coder.pack(features)[0], features.size)
    (asked,), *_ = coder.for_query([features])
    assert np.abs(unpacked.positions - features.positions).max() < 0.01
    assert (unpacked.descriptors * asked.descriptors).sum(axis=1).min() > least
    assert frames is None or np.abs(unpacked.frames - frames).max() < 0.02
