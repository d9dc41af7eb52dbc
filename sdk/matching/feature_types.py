"""The kinds of local features that a store can hold: an extractor, a stored form and a matcher."""

from __future__ import annotations

from dataclasses import dataclass

from sdk.features.codecs import BinaryCodec, Codec, Int8Codec, SiftCodec
from sdk.features.extractors import DelgExtractor, ExtractorFactory, SiftExtractor
from sdk.matching.delg_matcher import DelgMatcher
from sdk.matching.matchers import MatcherFactory, SiftMatcher


@dataclass(frozen=True)
class FeatureType:
    codebook: str  # its name in a bundle
    extractor: ExtractorFactory
    codec: Codec
    matcher: MatcherFactory
    from_network: bool  # the features are among the network's outputs


FEATURE_TYPES = {
    "rootsift": FeatureType(
        "rootsift", SiftExtractor, SiftCodec(), SiftMatcher, from_network=False
    ),
    "delg": FeatureType("delg", DelgExtractor, Int8Codec(), DelgMatcher, from_network=True),
    "delg-binary": FeatureType(
        "delg", DelgExtractor, BinaryCodec(), DelgMatcher, from_network=True
    ),
}
