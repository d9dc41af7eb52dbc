"""Judges two aligned images by what agrees and what does not: colour, print and keypoints.

The measures are fixed, and made to tolerate light and small misalignment. Only the small network
that weighs them is learned, so generated products are enough to train it.
"""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdk.matching.alignment import CELLS

MEASURES = 24
GEOMETRY = 10
_WIDTH = 32


def _cells(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, maps.shape[-1] // CELLS)


def _blur(maps: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(maps, side, 1, side // 2, count_include_pad=False)


def _mean(maps: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum(dim=(2, 3), keepdim=True).clamp(min=1e-3)
    return (maps * weights).sum(dim=(2, 3), keepdim=True) / total


def _length(vectors: Tensor) -> Tensor:
    return (vectors * vectors).sum(dim=1, keepdim=True).clamp(min=1e-8).sqrt()


def _shifts(plane: Tensor, reach: int) -> Tensor:
    """(B, 1, S, S) -> (B, n, S, S): every shift of up to `reach` pixels, the middle one none."""
    side, padded = plane.shape[-1], F.pad(plane, (reach,) * 4)
    offsets = itertools.product(range(2 * reach + 1), repeat=2)
    return torch.cat([padded[..., y : y + side, x : x + side] for y, x in offsets], dim=1)


def _print(stored: Tensor, query: Tensor, mask: Tensor) -> list[Tensor]:
    """Of band-passed grey: each cell's two contrasts, their correlation, and its best shifted."""
    greys = [rgb.mean(dim=1, keepdim=True) for rgb in (stored, query)]
    first, second = ((grey - _blur(grey, 5)) * mask for grey in greys)
    first, second = (x / _mean(x * x, mask).clamp(min=1e-5).sqrt() for x in (first, second))
    shifted = _shifts(second, 2)
    energy, energies = _cells(first * first), _cells(shifted * shifted)
    correlation = _cells(first * shifted) / ((energy + 0.02) * (energies + 0.02)).sqrt()
    contrasts = [(x + 0.02).log() / 2 for x in (energy, energies[:, 12:13])]
    return [*contrasts, correlation[:, 12:13], correlation.amax(dim=1, keepdim=True)]


def _chroma(rgb: Tensor) -> tuple[Tensor, Tensor]:
    """Two opponent channels that do not depend on brightness, and the brightness."""
    red, green, blue = rgb.split(1, dim=1)
    light = (red + green + blue) / 3
    return torch.cat([red - green, (red + green) * 0.58 - 1.16 * blue], dim=1) / (
        light + 0.12
    ), light


def _colour(stored: Tensor, query: Tensor, mask: Tensor) -> Tensor:
    """Each cell's colours, and how they differ once the white balance is the same."""
    (first, light), (second, other_light) = _chroma(stored), _chroma(query)
    # The illuminant shows best where the stored object is bright and neutral.
    neutral = mask * light * other_light / (0.01 + (first * first).sum(dim=1, keepdim=True))
    cast = _mean(second - first, neutral / (0.3 + _length(second - first)))
    second = second - cast / (_length(cast) / 0.8).clamp(min=1)
    saturation, other_saturation = _length(first), _length(second)
    errors = sum(
        (_shifts(plane, 1) - own).square()
        for own, plane in zip(first.split(1, dim=1), second.split(1, dim=1), strict=True)
    )
    assert isinstance(errors, Tensor)
    error = errors.amin(dim=1, keepdim=True).clamp(min=1e-8).sqrt()
    product = (first * second).sum(dim=1, keepdim=True)
    hue = (saturation * other_saturation - product).clamp(min=1e-6).sqrt()
    lights = [x / _mean(x, mask).clamp(min=0.02) for x in (light, other_light)]
    measures = [error, hue, saturation, other_saturation, second, *lights, other_light]
    measures += [(lights[0] - lights[1]).abs(), _length(cast).expand_as(mask)]
    return _cells(torch.cat(measures, dim=1) * mask)


def measure(stored: Tensor, query: Tensor, mask: Tensor, maps: Tensor) -> Tensor:
    """The outputs of `sdk.matching.alignment.align` -> (B, MEASURES, CELLS, CELLS)."""
    stored, query = (x.float().permute(0, 3, 1, 2) / 255 for x in (stored, query))
    mask = mask.float()[:, None]
    small_stored, small_query, small_mask = (F.avg_pool2d(x, 2) for x in (stored, query, mask))
    measures = [
        *_print(stored, query, mask),
        *_print(small_stored, small_query, small_mask),
        _colour(small_stored, small_query, small_mask),
        (maps[:, :3] + 1).log(),
        maps[:, 3:],
    ]
    return torch.cat([_cells(mask), *measures], dim=1)


class Weighing(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.local = nn.Sequential(
            nn.Conv2d(MEASURES, _WIDTH, 1),
            nn.ReLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
            nn.ReLU(),
        )
        self.context = nn.Linear(_WIDTH + GEOMETRY, _WIDTH)
        self.regional = nn.Conv2d(_WIDTH, _WIDTH, 3, padding=2, dilation=2)
        self.head = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(4 * _WIDTH + GEOMETRY, 48), nn.ReLU(), nn.Linear(48, 1)
        )

    def forward(self, measures: Tensor, geometry: Tensor) -> Tensor:
        """The log odds, (B, 1), that the two show the same object."""
        mask, inliers = measures[:, :1], _blur(measures[:, -2:-1], 3)
        local = self.local(measures) * mask
        overall = _mean(local, mask).flatten(1)
        context = self.context(torch.cat([overall, geometry], dim=1))[:, :, None, None]
        regional = (self.regional(local) + context).relu() * mask
        pooled = [_mean(regional, mask), _mean(regional, inliers), F.max_pool2d(regional, CELLS)]
        return self.head(torch.cat([overall, *(x.flatten(1) for x in pooled), geometry], dim=1))


class Appearance(nn.Module):
    output_names = ("probabilities",)

    def __init__(self) -> None:
        super().__init__()
        self.weighing = Weighing()

    def forward(
        self, stored: Tensor, query: Tensor, mask: Tensor, maps: Tensor, geometry: Tensor
    ) -> Tensor:
        """The probabilities, (B, 2), of different and the same, which the gate can compare."""
        # It is trained on every turn and mirror image, and their mean is steadier than any one.
        views = [measure(stored, query, mask, maps)]
        views += [each.flip(2) for each in views]
        views += [each.flip(3) for each in views]
        views += [each.transpose(2, 3) for each in views]
        repeated = geometry[:, None].expand(-1, len(views), -1).flatten(0, 1)
        each = self.weighing(torch.stack(views, dim=1).flatten(0, 1), repeated)
        log_odds = each.view(-1, len(views)).mean(dim=1, keepdim=True)
        return torch.cat([-log_odds, log_odds], dim=1).sigmoid()
