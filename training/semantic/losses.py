"""The hardest-negative triplet loss, and AdaMine's two losses with adaptive mining."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from training.backbones.loading import FeatureCache
from training.semantic.config import LossConfig
from training.semantic.model import Semantic
from training.semantic.text import PretrainedText

Mean = Callable[[Tensor], Tensor]


def triplet_costs(similarity: Tensor, positives: Tensor, negative: Tensor, margin: float) -> Tensor:
    """Triplet hinge costs, 0 outside the mask `negative`.

    Row i is a query, and `positives[i]` is the column of its positive.
    """
    own = similarity.gather(1, positives[:, None])
    return (margin - own + similarity).clamp(min=0) * negative


def adaptive_mean(costs: Tensor) -> Tensor:
    """AdaMine's adaptive mining: average the non-zero costs, so the gradient does not vanish."""
    return costs.sum() / (costs > 0).sum().clamp(min=1)


def instance_costs(similarity: Tensor, owners: Tensor, margin: float) -> list[Tensor]:
    """Image-to-text and text-to-image costs. Captions of the same image are not negatives."""
    partners, negative = torch.arange(len(owners), device=owners.device), owners[:, None] != owners
    return [triplet_costs(s, partners, negative, margin) for s in (similarity, similarity.T)]


def hardest_negative_loss(similarity: Tensor, owners: Tensor, margin: float) -> Tensor:
    to_texts, to_images = instance_costs(similarity, owners, margin)
    return (to_texts.amax(dim=1) + to_images.amax(dim=1)).mean()


def instance_loss(
    similarity: Tensor, owners: Tensor, margin: float, mean: Mean = adaptive_mean
) -> Tensor:
    return torch.stack([*map(mean, instance_costs(similarity, owners, margin))]).sum()


def semantic_loss(
    similarity: Tensor, owners: Tensor, classes: Tensor, margin: float, mean: Mean = adaptive_mean
) -> Tensor:
    """AdaMine's class loss: a positive shares the query's class. Class 0 (none) is ignored."""
    labelled = (classes[:, None] > 0) & (classes > 0)
    same_class = labelled & (classes[:, None] == classes) & (owners[:, None] != owners)
    negative = labelled & (classes[:, None] != classes) & same_class.any(dim=1, keepdim=True)
    if negative.any():  # every query gets as many negatives as the one with the fewest
        counts = negative.sum(dim=1)
        negative &= negative.cumsum(dim=1) <= counts[counts > 0].min()
    positives = (torch.rand_like(similarity) + same_class).argmax(dim=1)
    costs = [triplet_costs(s, positives, negative, margin) for s in (similarity, similarity.T)]
    return torch.stack([*map(mean, costs)]).sum()


class SemanticObjective(nn.Module):
    def __init__(self, model: Semantic, config: LossConfig, fixed_images: bool) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self._features: Callable[[Tensor], Tensor] = model.visual.features
        if fixed_images and not model.config.trainable_stages:
            self._features = FeatureCache(self._features)
        if isinstance(text := model.text, PretrainedText):
            self._sentences = FeatureCache(lambda ids: text.tower(model.words(ids)))

    def embed_images(self, images: Tensor) -> Tensor:
        return self.model.visual.pool(self.model.visual.mapping(self._features(images)))

    def embed_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        if isinstance(self.model.text, PretrainedText):
            return self.model.text.project(self._sentences(ids))
        used = max(1, int(mask.sum(dim=-1).max()))  # trim the padding that all texts share
        return self.model.text(self.model.words(ids[..., :used]), mask[..., :used])

    def forward(
        self, images: Tensor, ids: Tensor, mask: Tensor, owners: Tensor, classes: Tensor
    ) -> dict[str, Tensor]:
        """Text i describes image i. `owners` tells which rows hold the same image."""
        config = self.config
        similarity = (self.embed_images(images) @ self.embed_texts(ids, mask).T).float()
        if config.kind == "adamine":
            mean: Mean = adaptive_mean if config.mining == "adaptive" else torch.mean
            return {
                "instance": instance_loss(similarity, owners, config.margin, mean),
                "semantic": config.semantic
                * semantic_loss(similarity, owners, classes, config.margin, mean),
            }
        is_early = self.get_buffer("steps").add_(1) <= config.easy_steps
        loss = instance_loss if is_early else hardest_negative_loss
        return {"triplet": loss(similarity, owners, config.margin)}
