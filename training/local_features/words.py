"""Assignment to the visual words of `sdk.features.codebook`, as a graph of fixed shapes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdk.features.codebook import BITS, CENTROIDS

QUERY_WORDS = 5  # multiple assignment; a stored descriptor has only its nearest
_PART_BITS = 16  # so that a sum of bits is exact in FP32


class Words(nn.Module):
    output_names = ("projected", "words", "signatures")

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, ranks = count, range(count)
        # Of the pairs of each half's nearest centroids, no others can be among the nearest words.
        pairs = [(i, j) for i in ranks for j in ranks if (i + 1) * (j + 1) <= len(ranks)]
        self.pairs = nn.Buffer(torch.tensor(pairs).T.contiguous())
        # As `np.packbits` orders them: high bit first within a byte, low byte first within a part.
        bit = torch.arange(BITS)
        values = 2.0 ** (7 - bit % 8 + bit % _PART_BITS // 8 * 8)
        self.bit_values = nn.Buffer(F.one_hot(bit // _PART_BITS) * values[:, None])

    def forward(
        self, descriptors: Tensor, mean: Tensor, projection: Tensor, centroids: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(B, N, 128) -> unit (B, N, 64), int32 (B, N, K), and (B, N, K, 4) parts of signatures."""
        projected = (descriptors - mean[:, None]) @ projection
        nearest, closeness = [], []
        for number, half in enumerate(projected.chunk(2, dim=2)):
            centres = centroids[:, number].transpose(1, 2)
            scores = half @ centres - (centres * centres).sum(dim=1, keepdim=True) / 2
            values, indices = scores.topk(self.count, dim=2)
            closeness.append(values.index_select(2, self.pairs[number]))
            nearest.append(indices.index_select(2, self.pairs[number]))
        best = (closeness[0] + closeness[1]).topk(self.count, dim=2).indices
        high, low = (indices.gather(2, best) for indices in nearest)

        # Each item's centroids follow those of the one before, so one gather of rows serves all.
        first = 2 * CENTROIDS * torch.arange(descriptors.shape[0], device=high.device)
        rows = torch.stack([high, low + CENTROIDS], dim=3) + first[:, None, None, None]
        residuals = projected[:, :, None] - F.embedding(rows, centroids.flatten(0, 2)).flatten(3)
        signatures = (residuals > 0).float() @ self.bit_values
        return F.normalize(projected, dim=2), (high * CENTROIDS + low).int(), signatures.int()
