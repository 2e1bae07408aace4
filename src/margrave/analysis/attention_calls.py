"""Watch attention modules run, and check that they compute the formula that the bound is for."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from margrave.analysis.attention_heads import Heads
from margrave.core.errors import UnboundedError
from margrave.core.tensors import exact
from margrave.layers.attention import Attention, Projection

# How far the module's own rounding may take it from the formula, relative to the output's size.
AGREEMENT = {torch.float64: 1e-6, torch.float32: 1e-3}
HALF_AGREEMENT = 5e-2

NOT_PLAIN = (
    "it does not compute plain softmax self-attention; the bound does not cover cross-attention, "
    "normalised queries or keys, rotary embeddings, gates or dropout"
)


@dataclass(frozen=True)
class Call:
    """One call of an attention module, and the last LayerNorm before it, with its input."""

    attention: Attention
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    norm: tuple[nn.LayerNorm, Tensor] | None

    @property
    def _given(self) -> Tensor:
        for each in tree_leaves(self.arguments):
            if isinstance(each, Tensor) and each.is_floating_point() and not each.is_nested:
                return each
        raise UnboundedError(NOT_PLAIN)

    @property
    def tokens(self) -> Tensor:
        """The input as (sequences, N, D). Windowed attention has several sequences an image."""
        return self._as_sequences(self._given)

    def _as_sequences(self, tensor: Tensor) -> Tensor:
        if not getattr(self.attention.module, "batch_first", True) and tensor.ndim == 3:
            return tensor.transpose(0, 1)
        return tensor.reshape(-1, *tensor.shape[-2:])

    def _run(self, replacement: Tensor, **extra: Any) -> Any:
        given = self._given
        args, kwargs = tree_map(lambda x: replacement if x is given else x, self.arguments)
        return self.attention.module(*args, **kwargs | extra)

    def formula(self) -> Heads:
        """Return the module's heads in float64, once they reproduce it here and elsewhere."""
        attention, given = self.attention, self._given
        weights = attention.weights()

        def for_each_head(maps: dict[str, Tensor]) -> dict[str, Tensor]:
            shared = {role: len(weights["q"]) // len(weights[role]) for role in maps}
            return {role: exact(maps[role]).repeat_interleave(shared[role], 0) for role in maps}

        try:
            maps = for_each_head(weights), for_each_head(attention.biases())
            heads = self._with_mask(Heads(*maps, attention.scale))
            noise = torch.randn(given.shape, generator=torch.Generator().manual_seed(0)).to(given)
            agrees = all(self._agrees(heads, point) for point in (given, given + noise))
        except (RuntimeError, TypeError, ValueError) as error:  # Shapes that the formula lacks.
            raise UnboundedError(NOT_PLAIN) from error
        if not agrees:
            raise UnboundedError(NOT_PLAIN)
        return heads

    def _with_mask(self, heads: Heads) -> Heads:
        """Recover masks and position biases: on equal tokens, they alone shape the softmax."""
        zeros = torch.zeros_like(self._given)
        if isinstance(self.attention.module, nn.MultiheadAttention):
            _, mixing = self._run(zeros, need_weights=True, average_attn_weights=False)
            return replace(heads, mask=exact(mixing).log())
        with _SoftmaxWatch() as watch:
            self._run(zeros)
        return replace(heads, mask=watch.mask, scale=watch.scale or heads.scale)

    def _agrees(self, heads: Heads, point: Tensor) -> bool:
        actual = exact(self._as_sequences(tree_leaves(self._run(point))[0]))
        expected = heads(exact(self._as_sequences(point))).transpose(-3, -2).flatten(-2)
        output = self.attention.output
        if output is not None and self.attention.holds_output:
            expected = expected @ exact(Projection(output, "o").weight).T
            if isinstance(bias := output.bias, Tensor):
                expected = expected + exact(bias)
        slack = AGREEMENT.get(point.dtype, HALF_AGREEMENT) * expected.norm()
        return actual.shape == expected.shape and bool((actual - expected).norm() <= slack)


def record_calls(model: nn.Module, layers: Sequence[Attention], inputs: Tensor) -> dict[str, Call]:
    """Run the model, and return the first call of each attention module that it used."""
    calls: dict[str, Call] = {}
    last_norm = None

    def after_norm(norm: Any, args: Any, _: Any) -> None:
        nonlocal last_norm
        last_norm = (norm, args[0]) if args else None

    def before(layer: Attention, _: Any, args: Any, kwargs: Any) -> None:
        calls.setdefault(layer.name, Call(layer, (args, kwargs), last_norm))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.LayerNorm):
                hooks.enter_context(module.register_forward_hook(after_norm))
        for layer in layers:
            hook = partial(before, layer)
            hooks.enter_context(layer.module.register_forward_pre_hook(hook, with_kwargs=True))
        model(inputs)
    return calls


class _SoftmaxWatch(TorchFunctionMode):
    """Notes the additive mask of the attention that runs inside it, fused or spelled out."""

    mask: Tensor | float = 0.0
    scale: float | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.softmax, Tensor.softmax, F.softmax):
            self.mask = exact(args[0]).log_softmax(-1)
        elif func is F.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
            given = dict(zip(names, args, strict=False)) | kwargs
            mask, self.scale = given.get("attn_mask"), given.get("scale")
            if given.get("is_causal"):
                mask = torch.ones([given["query"].shape[-2]] * 2, dtype=torch.bool).tril()
            if mask is not None:
                self.mask = exact(
                    mask if mask.is_floating_point() else torch.where(mask, 0.0, -math.inf)
                )
        return func(*args, **kwargs)
