import numpy as np

from sdk._util.arrays import unit_rows
from sdk.features.codecs import Int8Codec
from sdk.features.local import LocalFeatures, QuantisedFeatures
from sdk.matching.delg_matcher import FINE_SIDE, DelgMatcher
from sdk.matching.matchers import MatcherParts
from sdk.matching.word_matches import Candidate

SIZE = 400, 400
RNG = np.random.default_rng(0)
PLACES = RNG.uniform(20, 340, (2, 100, 2))
LOOKS = unit_rows(RNG.normal(size=(2, 100, 128)))  # of two sets of points on one object


def seen(sets, shift):
    points, descriptors = np.vstack(PLACES[sets]) + shift, np.vstack(LOOKS[sets])
    words = np.zeros((len(points), 1), np.uint16)
    features = LocalFeatures(SIZE, points, descriptors)
    return QuantisedFeatures(features, descriptors, words, words.astype(np.uint64))


def test_a_view_that_shares_nothing_with_the_query_is_reached_through_a_hit_but_not_verified():
    codec = Int8Codec()
    matcher = DelgMatcher(MatcherParts(codec, None, None, FINE_SIDE))
    both, other = (Candidate(codec.encode(x), SIZE) for x in (seen([0, 1], 10), seen([1], 30)))
    assert not matcher.match([seen([0], 0)], [other], map)
    found = matcher.match([seen([0], 0)], [both, other], map)
    assert found[0].verified and not found[1].verified
    assert 0 < found[1].beyond_chance < found[0].beyond_chance
    assert np.abs(found[1].outline[0] + 30).max() < 1
