"""Small transformers in the layouts of other libraries."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F


class Fused(nn.Module):
    """timm's layout, with an optional position bias and normalised queries."""

    def __init__(self, width=8, heads=2, head_width=3, tokens=None, fused=True, q_norm=None):
        super().__init__()
        self.num_heads, self.scale, self.fused = heads, 0.7, fused
        self.qkv = nn.Linear(width, 3 * heads * head_width)
        self.q_norm = q_norm or nn.Identity()
        self.proj = nn.Linear(heads * head_width, width)
        self.table = nn.Parameter(3 * torch.randn(heads, tokens, tokens)) if tokens else None

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        q = self.q_norm(q)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, self.table, scale=self.scale)
        else:
            mixed = (self.scale * q @ k.mT + (0 if self.table is None else self.table)).softmax(
                -1
            ) @ v
        return self.proj(mixed.transpose(1, 2).flatten(2))


class OldSelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_attention_heads = 2
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        maps = (self.query, self.key, self.value)
        q, k, v = (each(x).unflatten(2, (2, 4)).transpose(1, 2) for each in maps)
        return ((F.softmax(q @ k.mT / 2, dim=-1) @ v).transpose(1, 2).flatten(2),)


class Old(nn.Module):
    """The layout of transformers 4, whose output map is outside the attention module."""

    def __init__(self):
        super().__init__()
        self.attention = OldSelfAttention()
        self.output = nn.ModuleDict({"dense": nn.Linear(8, 8)})

    def forward(self, x):
        return self.output["dense"](self.attention(x)[0])


class Stock(nn.Module):
    def __init__(self, batch_first=True, mask=None, memory=None, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=batch_first, **options)
        nn.init.normal_(self.attention.in_proj_bias)
        self.mask, self.memory = mask, memory

    def forward(self, x):
        x = x if self.attention.batch_first else x.transpose(0, 1)
        other = x if self.memory is None else self.memory.expand(len(x), -1, -1)
        x = self.attention(x, other, other, attn_mask=self.mask, need_weights=False)[0]
        return x if self.attention.batch_first else x.transpose(0, 1)


def shell(**attributes):
    """Return a module that has only these attributes."""
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def tiny_transformer(family="ViT", **options):
    """Return an untrained Hugging Face classifier of 3 × 8 × 8 images."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family == "Swin":
        sizes = {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}
    config = getattr(transformers, f"{family}Config")(
        image_size=8, patch_size=2, intermediate_size=8, initializer_range=0.3, **sizes | options
    )
    return getattr(transformers, f"{family}ForImageClassification")(config)
