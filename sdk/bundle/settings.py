"""Per-model settings, stored as typed records in the manifest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from sdk.bundle.layout import EMBEDDING, RETRIEVAL, VERIFICATION

LocalFeatureName = Literal["rootsift", "delg", "delg-binary"]
Resample = Literal["bicubic", "bilinear", "lanczos", "nearest"]


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """How an image becomes the network's input."""

    image_side: int = 224  # side of the network's square input
    working_side: int = 640  # the longer side that a photo is first reduced to
    resample: Resample = "bicubic"
    # If not 0, the shorter side is resized to this, and the middle is cropped. Else it is squashed.
    crop_from: int = 0
    crop_rounds: bool = False  # an odd margin is rounded to even, as in torchvision, and not down
    foreign: bool = False  # a user's own network, which may not suit TensorRT or INT8
    drawings: bool = False  # the input is a line drawing, redrawn with a fixed stroke width
    # False for models without local features: a photo is then decoded only as large as the network
    # needs.
    uses_working_side: ClassVar[bool] = True


@dataclass(frozen=True)
class SemanticPart:
    """The end of a global vector, where that is an Embedder's image vector times sqrt(weight)."""

    fingerprint: str  # the Embedder's
    start: int  # the index of its first entry
    weight: float
    centre: tuple[float, ...]  # the mean of the Embedder's image vectors


@dataclass(frozen=True)
class CosineCalibration:
    """From a hit's cosine, and its margin over the next, to the log odds that it is right."""

    slope: float = 10.0
    midpoint: float = 0.85
    margin_slope: float = 20.0
    max_margin: float = 0.1

    def log_odds(self, cosine: float, margin: float) -> float:
        margin = min(max(margin, -self.max_margin), self.max_margin)
        return self.slope * (cosine - self.midpoint) + self.margin_slope * margin


@dataclass(frozen=True, kw_only=True)
class RetrievalSettings(ImageSettings):
    attention_threshold: float  # minimum attention score of a DELG keypoint
    local_features: LocalFeatureName  # the default for a new store
    semantic: SemanticPart | None = None
    calibration: CosineCalibration = CosineCalibration()
    evidence_weight: float = 1.0  # of local features and appearance, against the cosine

    def part_from(self, fingerprint: str) -> SemanticPart | None:
        """The part of the global vector that holds this Embedder's image vector, if any does."""
        return self.semantic if self.semantic and self.semantic.fingerprint == fingerprint else None


@dataclass(frozen=True, kw_only=True)
class VerificationSettings(ImageSettings):
    geometry: bool  # whether geometric verification of local features is used too
    same_vectors: tuple[str, ...] = ()  # fingerprints of other models whose galleries it reads


@dataclass(frozen=True)
class HeatmapConfig:
    # Fraction of the phrase vector's largest entries that count, as in Engilberge et al., 2018
    # ("Finding beans in burgers"). 0 uses all entries.
    top_share: float = 0.0
    centre: float = 0.0  # strength of the centre prior, in standard deviations of the scores


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings(ImageSettings):
    heatmap: HeatmapConfig
    length: int  # tokens in a text, or in each line of a recipe
    lines: tuple[int, ...] = ()  # maximum lines of a recipe's ingredients, and of its steps
    masked: bool = False  # the text graph takes a padding mask too
    uses_working_side: ClassVar[bool] = False


SETTINGS_OF_TASK: dict[str, type[ImageSettings]] = {
    RETRIEVAL: RetrievalSettings,
    VERIFICATION: VerificationSettings,
    EMBEDDING: EmbeddingSettings,
}
