"""The DELG network: one pass gives a global vector and attentive local descriptors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdk.errors import InputError
from training.backbones.loading import Normalise, build_backbone
from training.delg.adapter import Adapter
from training.delg.config import ModelConfig

LOCAL_WIDTH = 128
_WITHIN_CLASS_WEIGHT = 0.4


class Whitening(nn.Module):
    """x + M (x - centre) - centre, starting as the identity. A low-rank M keeps it small.

    A `symmetric` one is half that size again: it only scales along its axes.
    """

    def __init__(self, width: int, rank: int, symmetric: bool = False) -> None:
        super().__init__()
        self.centre, self.rank = nn.Parameter(torch.zeros(width)), rank or width
        self.down = nn.Linear(width, self.rank, bias=False) if rank or symmetric else nn.Identity()
        self.gains = nn.Parameter(torch.zeros(self.rank)) if symmetric else None
        if not symmetric:
            self.up = nn.Linear(self.rank, width, bias=False)
            nn.init.zeros_(self.up.weight)

    def start_from(self, groups: Sequence[Tensor], directions: int) -> None:
        """Initialise by PCA: centre the vectors, and whiten the top `directions` components.

        `groups` has each class's vectors. Within-class variance gets extra weight, since it comes
        from viewpoint and lighting.
        """
        units = [F.normalize(group.float(), dim=-1) for group in groups]
        self.centre.copy_(torch.cat(units).mean(dim=0))
        count = min(directions, self.rank, len(self.centre) - 1, len(groups) - 1)
        if not count:
            return
        total = (torch.cat(units) - self.centre).double()
        within = torch.cat([unit - unit.mean(dim=0) for unit in units]).double()
        spread = F.normalize(torch.stack([total.ravel(), within.ravel()]), dim=1).view(
            2, *total.shape
        )
        weight = _WITHIN_CLASS_WEIGHT
        covariance = (1 - weight) * spread[0].T @ spread[0] + weight * spread[1].T @ spread[1]
        variances, axes = (x.flip(-1).float() for x in torch.linalg.eigh(covariance))
        axes, gains = axes[:, :count], (variances[count] / variances[:count]).sqrt() - 1
        if not isinstance(self.down, nn.Linear):
            self.up.weight.copy_((axes * gains) @ axes.T)
        elif self.gains is None:
            self.down.weight[:count], self.up.weight[:, :count] = axes.T, axes * gains
        else:
            self.down.weight[:count], self.gains[:count] = axes.T, gains

    def forward(self, pooled: Tensor) -> Tensor:
        centred = F.normalize(pooled.float(), dim=-1) - self.centre
        along = self.down(centred)
        if self.gains is None:
            return F.normalize(centred + self.up(along), dim=-1)
        assert isinstance(self.down, nn.Linear)
        return F.normalize(centred + (along * self.gains) @ self.down.weight, dim=-1)


class Attention(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, hidden)
        self.norm = nn.BatchNorm1d(hidden)
        self.score = nn.Linear(hidden, 1)

    def forward(self, shallow: Tensor) -> Tensor:
        """(B, N, C) -> (B, N), positive."""
        if self.training:
            hidden = self.norm(self.hidden(shallow).transpose(1, 2)).transpose(1, 2)
        else:  # the same arithmetic, in operators that every runtime fuses
            mean, variance = (
                self.norm.get_buffer("running_mean"),
                self.norm.get_buffer("running_var"),
            )
            scale = self.norm.weight * torch.rsqrt(variance + self.norm.eps)
            hidden = self.hidden(shallow) * scale + (self.norm.bias - mean * scale)
        return F.softplus(self.score(F.relu(hidden)).float()).squeeze(-1)


class Delg(nn.Module):
    def __init__(self, config: ModelConfig, backbone_file: bytes) -> None:
        super().__init__()
        self.config = config
        sizes = [*config.sizes, config.training_size]
        self.backbone = build_backbone(
            config.backbone, backbone_file, sizes, config.taps, config.trainable_stages
        )
        self.normalise = Normalise()
        width = self.backbone.shallow_width
        if not width:
            raise InputError(f"the ViT {config.backbone!r} needs model.taps, such as [4, 6, 8]")
        self.whitening = Whitening(
            self.backbone.deep_width, config.whitening_rank, config.whitening_symmetric
        )
        self.adapter = Adapter(self.backbone.deep_width, width) if config.adapter else None
        self.attention = Attention(width, config.attention_width)
        self.encoder = nn.Linear(width, LOCAL_WIDTH)
        self.decoder = nn.Linear(LOCAL_WIDTH, width)
        self.register_buffer("attention_threshold", torch.zeros(()))

    def start_autoencoder(self, cells: Tensor) -> None:
        """Initialise by PCA of (N, C) cells of the shallow map, with its axes half whitened."""
        mean = cells.mean(dim=0)
        variances, axes = (x.flip(-1)[..., :LOCAL_WIDTH] for x in torch.linalg.eigh(cells.T.cov()))
        gains = (variances[-1] / variances).clamp(1e-4, 1).nan_to_num(1) ** 0.25
        self.encoder.weight.copy_((axes * gains).T)
        self.encoder.bias.copy_(-(mean @ axes) * gains)
        self.decoder.weight.copy_(axes / gains)
        self.decoder.bias.copy_(mean)

    def cell_centres(self, side: int) -> Tensor:
        """(N, 2): x and y of each cell of the shallow map, in the unit square."""
        along = self.backbone.cell_centres(side)
        return torch.stack(torch.meshgrid(along, along, indexing="xy"), dim=-1).flatten(0, 1)


class Extraction(nn.Module):
    """What is exported: the pyramid, and a fixed number of local features from all its scales."""

    output_names = ("global", "descriptors", "positions", "attention")

    def __init__(self, model: Delg) -> None:
        super().__init__()
        self.model = model
        self.sizes = sorted(model.config.sizes, reverse=True)
        # Offset slightly, so that no two scales share a position: the gate pairs features by
        # position.
        centres = [model.cell_centres(size) + 5e-5 * n for n, size in enumerate(self.sizes)]
        self.register_buffer("centres", torch.cat(centres))
        self.count = min(model.config.local_count, len(self.get_buffer("centres")))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """uint8 (B, S, S, 3) -> (B, D), (B, K, 128), (B, K, 2) in the unit square, (B, K)."""
        model, (vector, shallow) = self.model, self.pyramid(image)
        attention, cells = model.attention(shallow).topk(self.count, dim=1)
        descriptors = model.encoder(shallow).gather(1, cells[..., None].expand(-1, -1, LOCAL_WIDTH))
        centres = self.get_buffer("centres")
        if model.adapter:
            vector = model.adapter(model.adapter.features(vector, shallow, centres))
        return (
            vector,
            F.normalize(descriptors, dim=-1),
            F.embedding(cells, centres),
            attention,
        )

    def pyramid(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The global vector, and the shallow map's cells of all scales."""
        model, pixels = self.model, self.model.normalise(image)
        vectors, maps = [], []
        for size in self.sizes:
            # Each level comes from the one above, since small steps need no antialiasing.
            if size != pixels.shape[-1]:
                pixels = F.interpolate(pixels, (size, size), mode="bilinear")
            shallow, deep = model.backbone(pixels)
            vectors.append(model.whitening(deep))
            maps.append(shallow)
        return F.normalize(sum(vectors[1:], vectors[0]), dim=-1), torch.cat(maps, dim=1)
