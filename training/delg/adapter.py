"""The last layer that fits a frozen retrieval network to a user's objects."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PARTS, _PART_WIDTH = 2048, 128
_PART_RADIUS = 0.28  # parts are cells this near the middle, in sides
_OFF_CENTRE = 2.0  # taken from a cell's cosine to a part, for each squared side from the middle
_MIDDLES = (0.15, 0.25)  # deviations of the Gaussians that pool the cells, in sides
_MIDDLE_LENGTH = 1.6  # so that each varies about as much as the global vector
_PARTS_DEVIATION = 3.0  # of all the parts' responses together


class Adapter(nn.Module):
    """A linear layer on the global vector, which starts as the identity.

    It also sees the shallow map, which holds the colour and print that tell look-alikes apart, and
    that the global vector has learned to ignore. It sees the map's mean around the middle, and how
    well each of many parts is matched anywhere. A part is one cell of one of the user's photos, so
    a small difference in print is not averaged away.
    """

    def __init__(self, width: int, shallow_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width + len(_MIDDLES) * shallow_width + _PARTS, width)
        for weights in self.linear.parameters():
            nn.init.zeros_(weights)
        self.mean = nn.Buffer(torch.zeros(self.linear.in_features))
        self.cell_mean = nn.Buffer(torch.zeros(shallow_width))
        self.whitening = nn.Buffer(torch.zeros(shallow_width, _PART_WIDTH))
        self.parts = nn.Buffer(torch.zeros(_PART_WIDTH, _PARTS))
        self.gain = nn.Buffer(torch.ones(()))

    def choose_parts(self, maps: Tensor, centres: Tensor) -> None:
        """At random, from (B, N, C) maps of the objects. Clustering them does no better."""
        cells = maps.flatten(0, 1)
        self.cell_mean.copy_(cells.mean(dim=0))
        variances, axes = (x[..., -_PART_WIDTH:] for x in torch.linalg.eigh(cells.T.cov()))
        self.whitening.copy_(axes / variances.clamp(min=1e-6 * variances[-1].item()).sqrt())
        inner = maps[:, _squared_radii(centres) < _PART_RADIUS**2].flatten(0, 1)
        chosen = torch.randperm(max(len(inner), _PARTS))[:_PARTS] % len(inner)
        self.parts.copy_(self._whitened(inner[chosen]).T)
        deviation = self._responses(maps, centres).var(dim=0).sum().sqrt()
        self.gain.copy_(_PARTS_DEVIATION / deviation.clamp(min=1))

    def features(self, vector: Tensor, shallow: Tensor, centres: Tensor) -> Tensor:
        """What the layer takes. `centres` are those of the cells, in the unit square."""
        squares = _squared_radii(centres)
        weights = torch.stack([(-squares / (2 * each**2)).softmax(0) for each in _MIDDLES])
        middles = _MIDDLE_LENGTH * F.normalize(weights @ shallow, dim=-1)
        responses = self.gain * self._responses(shallow, centres)
        return torch.cat([vector, middles.flatten(1), responses], dim=1)

    def forward(self, features: Tensor) -> Tensor:
        change = self.linear(features - self.mean)
        return F.normalize(features[:, : self.linear.out_features] + change, dim=-1)

    def _whitened(self, cells: Tensor) -> Tensor:
        return F.normalize((cells - self.cell_mean) @ self.whitening, dim=-1)

    def _responses(self, shallow: Tensor, centres: Tensor) -> Tensor:
        cosines = self._whitened(shallow) @ self.parts
        return (cosines - _OFF_CENTRE * _squared_radii(centres)[:, None]).amax(dim=1)


def _squared_radii(centres: Tensor) -> Tensor:
    offsets = centres - 0.5
    return (offsets * offsets).sum(dim=1)
