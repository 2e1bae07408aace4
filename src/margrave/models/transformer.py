"""A vision transformer (Dosovitskiy et al., ICLR 2021) in the DeiT sizes and a small one."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from margrave.core.errors import InputError
from margrave.models.inputs import Statistic, image_shape, standardiser
from margrave.models.registry import architecture

Size = Literal["small", "deit-tiny", "deit-small", "deit-base"]

# Width, depth, heads, and the width of the MLP in widths.
SIZES = {
    "small": (64, 4, 4, 2),
    "deit-tiny": (192, 12, 3, 4),
    "deit-small": (384, 12, 6, 4),
    "deit-base": (768, 12, 12, 4),
}


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads, self.scale = heads, (width // heads) ** -0.5
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, scale=self.scale)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, expansion: int, last: bool = False) -> None:
        super().__init__()
        self.last = last
        self.attention_norm = nn.LayerNorm(width, eps=1e-6)
        self.attention = SelfAttention(width, heads)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(
            nn.Linear(width, expansion * width), nn.GELU(), nn.Linear(expansion * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(self.attention_norm(tokens))
        if self.last:  # Only the class token is read from here on.
            tokens = tokens[:, :1]
        return tokens + self.mlp(self.mlp_norm(tokens))


class VisionTransformer(nn.Module):
    def __init__(
        self,
        standardise: nn.Module,
        embed: nn.Conv2d,
        patches: int,
        blocks: nn.Module,
        classes: int,
    ) -> None:
        super().__init__()
        width = embed.out_channels
        self.standardise, self.embed = standardise, embed
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        # At the usual 0.02 positions drown in the patches, and short runs learn them late.
        self.positions = nn.Parameter(0.2 * torch.randn(1, patches, width))
        self.blocks = blocks
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.head = nn.Linear(width, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        patches = self.embed(self.standardise(inputs)).flatten(2).transpose(1, 2) + self.positions
        tokens = torch.cat([self.class_token.expand(patches.shape[0], -1, -1), patches], 1)
        return self.head(self.norm(self.blocks(tokens)[:, 0]))


@architecture("vit")
def vit(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    size: Size = "small",
    patch: PositiveInt | None = None,
    width: PositiveInt | None = None,
    depth: PositiveInt | None = None,
    heads: PositiveInt | None = None,
    mean: Statistic = 0.0,
    std: Statistic = 1.0,
) -> nn.Module:
    """Build a pre-norm transformer with a class token; given dimensions override those of ``size``.

    The default patch is 2 pixels for sides below 16, 4 up to 64, and 16 beyond. Zeros pad an
    image that the patches do not fill.
    """
    channels, *sides = image_shape("vit", input_shape)
    *preset, expansion = SIZES[size]
    usual_patch = 2 if max(sides) < 16 else 4 if max(sides) <= 64 else 16
    width, depth, heads, patch = (
        usual if given is None else given
        for given, usual in zip((width, depth, heads, patch), (*preset, usual_patch), strict=True)
    )
    if width % heads:
        raise InputError(f"vit needs heads that divide the width; got {heads} and {width}.")
    rows, columns = (-(-side // patch) for side in sides)
    below, right = rows * patch - sides[0], columns * patch - sides[1]
    standardise: nn.Module = standardiser(input_shape, mean, std)
    if below or right:
        standardise = nn.Sequential(standardise, nn.ZeroPad2d((0, right, 0, below)))
    blocks = nn.Sequential(*(Block(width, heads, expansion, n == depth - 1) for n in range(depth)))
    embed = nn.Conv2d(channels, width, patch, stride=patch)
    return VisionTransformer(standardise, embed, rows * columns, blocks, classes)
