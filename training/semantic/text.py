"""The text paths. Each takes word vectors padded on the right, and gives unit vectors."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdk.errors import InputError
from training.backbones import siglip
from training.semantic.config import ModelConfig


def linear_recurrence(keep: Tensor, new: Tensor) -> Tensor:
    """Parallel scan of c_t = keep_t c_(t-1) + new_t along axis 1, in log2(T) passes."""
    length, offset = keep.shape[1], 1
    while offset < length:
        new = torch.cat(
            [new[:, :offset], new[:, offset:] + keep[:, offset:] * new[:, :-offset]], dim=1
        )
        if 2 * offset < length:
            keep = torch.cat([keep[:, :offset], keep[:, offset:] * keep[:, :-offset]], dim=1)
        offset *= 2
    return new


class SruLayer(nn.Module):
    """The simple recurrent unit (Lei et al.) in its first form: the gates ignore the state."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.gates = nn.Linear(inputs, 2 * width)
        self.candidate = nn.Linear(inputs, width, bias=False)
        self.highway = nn.Identity() if inputs == width else nn.Linear(inputs, width, bias=False)
        with torch.no_grad():  # bias the forget gate, so a caption's first words are retained
            self.gates.bias[:width] += 2

    def forward(self, x: Tensor) -> Tensor:
        forget, reset = self.gates(x).sigmoid().chunk(2, dim=-1)
        state = linear_recurrence(forget, (1 - forget) * self.candidate(x))
        return reset * state.tanh() + (1 - reset) * self.highway(x)


class Sru(nn.Module):
    def __init__(self, word_width: int, config: ModelConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(word_width)
        widths = [word_width] + [config.width] * (config.layers - 1)
        self.layers = nn.ModuleList(SruLayer(inputs, config.width) for inputs in widths)
        self.dropout = nn.Dropout(config.text_dropout)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """(B, T, W) and (B, T) -> the top layer's output at the last real token."""
        x = self.norm(tokens)
        for layer in self.layers:
            x = layer(self.dropout(x))
        is_last = torch.cat([mask[:, :-1] - mask[:, 1:], mask[:, -1:]], dim=1)
        return F.normalize((x * is_last[..., None]).sum(dim=1).float(), dim=-1)


class Lstm(nn.Module):
    """An LSTM, unrolled so that it exports as plain matmuls. Padding leaves the state unchanged."""

    def __init__(self, inputs: int, width: int, backwards: bool = False) -> None:
        super().__init__()
        self.reading = nn.Linear(inputs, 4 * width)
        self.recurrence = nn.Linear(width, 4 * width, bias=False)
        self.backwards = backwards

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """(..., T, C) and (..., T) -> the last state, (..., width)."""
        read, steps = self.reading(x), range(x.shape[-2])
        output = cell = read[..., 0, : self.recurrence.in_features] * 0
        for t in reversed(steps) if self.backwards else steps:
            input_gate, forget_gate, candidate, output_gate = (
                read[..., t, :] + self.recurrence(output)
            ).chunk(4, dim=-1)
            real, new_cell = (
                mask[..., t : t + 1],
                forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh(),
            )
            cell = cell + real * (new_cell - cell)
            output = output + real * (output_gate.sigmoid() * new_cell.tanh() - output)
        return output


class RecipeEncoder(nn.Module):
    """AdaMine's: a bi-LSTM over the ingredients, and two levels of LSTM over the instructions."""

    def __init__(self, word_width: int, config: ModelConfig) -> None:
        super().__init__()
        self.config, width = config, config.recipe_width
        self.norm = nn.LayerNorm(word_width)
        self.forwards, self.backwards = (Lstm(word_width, width, back) for back in (False, True))
        self.sentence, self.method = Lstm(word_width, width), Lstm(width, width)
        self.projection = nn.Linear(3 * width, config.width)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """(B, lines, T, W) and (B, lines, T), the ingredients' lines first."""
        count, words, lines = self.config.ingredients, self.norm(tokens), mask[..., 0]
        weights = mask[:, :count, :, None]
        ingredients = (words[:, :count] * weights).sum(dim=2) / weights.sum(dim=2).clamp(min=1)
        sentences = self.sentence(words[:, count:], mask[:, count:])
        parts = [
            self.forwards(ingredients, lines[:, :count]),
            self.backwards(ingredients, lines[:, :count]),
            self.method(sentences, lines[:, count:]),
        ]
        x = self.projection(torch.cat(parts, dim=-1)).float()
        return F.normalize(x.tanh() if self.config.tanh else x, dim=-1)


class RecipeWords(nn.Module):
    """The sum of a recipe's word vectors: a few thousand recipes are too few to train LSTMs."""

    def __init__(self, word_width: int, config: ModelConfig) -> None:
        super().__init__()
        if word_width != config.width:
            raise InputError(f"recipe-words needs width = {word_width}, that of its word vectors")
        self.dropout = nn.Dropout(config.text_dropout)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """As `RecipeEncoder`. Dropout leaves out whole words."""
        total = self.dropout(mask).flatten(1)[:, None] @ tokens.flatten(1, 2)
        return F.normalize(total[:, 0].float(), dim=-1)


class PretrainedText(nn.Module):
    """SigLIP 2's frozen text tower, followed by a trained projection."""

    def __init__(self, weights: siglip.Weights, config: ModelConfig) -> None:
        super().__init__()
        self.tower = siglip.TextTower(weights).requires_grad_(False)
        self.projection = nn.Linear(self.tower.head.out_features, config.width)

    def project(self, vectors: Tensor) -> Tensor:
        return F.normalize(self.projection(vectors).float(), dim=-1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.project(self.tower(tokens))
