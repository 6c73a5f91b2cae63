"""One decoding step of a model in Llama's shape, with random weights and a full cache of keys and values."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Shape(NamedTuple):
    """The defaults are Llama 3 8B's."""

    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    cached_heads: int = 8
    layers: int = 32
    vocabulary: int = 128256
    context: int = 256

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of a block's linear layers, with those that share an input joined."""
        return {
            "qkv": ((self.heads + 2 * self.cached_heads) * self.head_width, self.width),
            "out": (self.width, self.width),
            "gate_up": (2 * self.hidden, self.width),
            "down": (self.width, self.hidden),
        }


class Block(nn.Module):
    def __init__(self, shape: Shape, **like: object) -> None:
        super().__init__()
        self.shape = shape
        for name, (outputs, inputs) in shape.matrices.items():
            self.add_module(name, nn.Linear(inputs, outputs, bias=False, **like))
        self.first_norm, self.second_norm = (nn.RMSNorm(shape.width, 1e-5, **like) for _ in range(2))
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(1, shape.cached_heads, shape.context, shape.head_width, **like))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        shape = self.shape
        heads = self.qkv(self.first_norm(x)).view(1, -1, 1, shape.head_width)
        query, key, value = heads.split([shape.heads, shape.cached_heads, shape.cached_heads], 1)
        self.keys.index_copy_(2, position, rotated(key))
        self.values.index_copy_(2, position, value)
        attended = F.scaled_dot_product_attention(rotated(query), self.keys, self.values, enable_gqa=True)
        x = x + self.out(attended.reshape(1, -1))
        gate, up = self.gate_up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        like = {"device": device, "dtype": dtype}
        self.table = nn.Embedding(shape.vocabulary, shape.width, **like)
        self.blocks = nn.ModuleList(Block(shape, **like) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, 1e-5, **like)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False, **like)
        self.register_buffer(
            "rates", 500000.0 ** -(torch.arange(0, shape.head_width, 2, device=device) / shape.head_width)
        )

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x, angles = self.table(token), position * self.rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, position, cos, sin)
        return self.head(self.norm(x))
