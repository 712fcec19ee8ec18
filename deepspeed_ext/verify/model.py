"""A small transformer, and its data."""

from dataclasses import dataclass

import torch
from torch import nn

ROWS = 2


@dataclass(frozen=True)
class Size:
    """The large matrices lie above DeepSpeed's default threshold for partitioning, and some sizes are odd."""

    width: int
    layers: int
    length: int
    vocabulary: int = 509

    @classmethod
    def for_device(cls, device: torch.device) -> "Size":
        return cls(256, 2, 16) if device.type == "cpu" else cls(512, 6, 128)

    def tokens(self, number: int, rank: int) -> torch.Tensor:
        """Micro-batch `number` of `rank`. Low tokens are the more frequent, so there is something to learn."""
        generator = torch.Generator().manual_seed(100_003 * number + rank)
        return (torch.rand(ROWS, self.length + 1, generator=generator).square() * self.vocabulary).long()


class Norm(nn.Module):
    """Its gain starts near 0 and has 1 added, because near 1 an update would be lost in 16-bit rounding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.empty(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.layer_norm(x, x.shape[-1:]) * (1 + self.gain)


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = Norm(width), Norm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    """The same weights on every rank, and every time. The head is tied to the embedding."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(size.vocabulary, size.width), nn.Embedding(size.length, size.width)
        self.layers = nn.Sequential(*(Layer(size.width) for _ in range(size.layers)))
        self.norm, self.head = Norm(size.width), nn.Linear(size.width, size.vocabulary, bias=False)
        self.head.weight = self.embed.weight
        generator = torch.Generator().manual_seed(0)
        for param in self.parameters():
            nn.init.normal_(param, std=0.02 if param.dim() > 1 else 0.002, generator=generator)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens[:, :-1]) + self.positions(torch.arange(tokens.shape[1] - 1, device=tokens.device))
        logits = self.head(self.norm(self.layers(x)))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
