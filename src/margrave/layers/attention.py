"""Find query, key and value maps by their attributes, without importing their libraries."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from margrave.core.errors import InputError
from margrave.layers.low_rank.modules import LowRankLinear

# Each layout maps a child's name to the maps that its rows hold, in order.
LAYOUTS = (
    {"qkv": "qkv"},  # timm, and our own
    {"q_proj": "q", "k_proj": "k", "v_proj": "v"},  # transformers, and unfused timm
    {"query": "q", "key": "k", "value": "v"},  # older transformers, and BERT
    {"qk": "qk", "v": "v"},  # ConViT
    {"q": "q", "k": "k", "v": "v"},  # T5
    {"q": "q", "kv": "kv"},  # timm's attention pooling
    {"q_lin": "q", "k_lin": "k", "v_lin": "v"},  # DistilBERT
    {"c_attn": "qkv"},  # GPT-2
)
OUTPUTS = ("proj", "o_proj", "out_proj", "o", "out_lin", "c_proj")
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
SCALES = ("scale", "scaling")
# Modules with these (LeViT, TinyViT) interleave their fused rows head by head.
INTERLEAVED = ("key_dim", "val_dim")


@dataclass(frozen=True)
class Projection:
    """A weight, read anew at each use, whose equal row blocks are the maps in ``roles``."""

    holder: nn.Module
    roles: str
    key: str = "weight"

    @property
    def weight(self) -> Tensor:
        weight = getattr(self.holder, self.key)
        return weight.T if _stores_transpose(self.holder) else weight


@dataclass(frozen=True)
class Attention:
    """One attention module. ``output`` is its output map, which older layouts keep beside it."""

    name: str
    module: nn.Module
    projections: tuple[Projection, ...]
    head_width: int
    scale: float
    output: nn.Module | None
    holds_output: bool = True

    def weights(self) -> dict[str, Tensor]:
        """Return the (heads, head width, inputs) weight of each of "q", "k" and "v"."""
        return {
            role: part.unflatten(0, (-1, self.head_width))
            for each in self.projections
            for role, part in zip(each.roles, each.weight.chunk(len(each.roles)), strict=True)
        }

    def biases(self) -> dict[str, Tensor]:
        """Return the (heads, head width) bias of each map that has one."""
        found: dict[str, Tensor | None]
        if isinstance(self.module, nn.MultiheadAttention):
            found = {"qkv": self.module.in_proj_bias}
        else:
            found = {each.roles: getattr(each.holder, "bias", None) for each in self.projections}
        return {
            role: part.view(-1, self.head_width)
            for roles, bias in found.items()
            if bias is not None
            for role, part in zip(roles, bias.chunk(len(roles)), strict=True)
        }


def survey(model: nn.Module) -> tuple[list[Attention], dict[str, nn.Module]]:
    """Return the attention modules that can be read, and by name those that cannot."""
    modules = dict(model.named_modules())
    found = [each for name in modules if (each := _read(name, modules))]
    inside = {part for each in found for part in each.module.modules()}
    suspects = {name: each for name, each in modules.items() if _has_heads(each)}
    # A container of attention often knows the head count too, and is no layout of its own.
    known = {each.module for each in found} | set(suspects.values())
    return found, {
        name: module
        for name, module in suspects.items()
        if module not in inside and not any(p in known for p in module.modules() if p is not module)
    }


def find_attention(model: nn.Module) -> list[Attention]:
    """Return every attention module, or refuse a model with none or with an unknown layout."""
    found, unknown = survey(model)
    layouts = ", ".join("/".join(layout) for layout in LAYOUTS)
    advice = (
        f"Known layouts are nn.MultiheadAttention, and modules with {HEAD_COUNTS[0]} and dense "
        f"children named {layouts}, whose heads are consecutive rows."
    )
    if unknown:
        places = "".join(
            f"\n  {name or 'the model'} ({type(module).__name__})"
            for name, module in unknown.items()
        )
        raise InputError(f"Cannot tell where query, key and value are in:{places}\n{advice}")
    if not found:
        raise InputError(f"The model has no attention layer. {advice}")
    return found


def _stores_transpose(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")  # GPT-2's dense layer


def _is_dense(layer: Any) -> bool:
    return isinstance(layer, nn.Linear | LowRankLinear) or _stores_transpose(layer)


def _first(owner: Any, names: tuple[str, ...], kind: type) -> Any:
    return next((v for name in names if type(v := getattr(owner, name, None)) is kind), None)


def _has_heads(module: nn.Module) -> bool:
    """Say whether a module looks like attention, and not like a table of position biases."""
    weighted = [name for name, child in module.named_children() if list(child.parameters())]
    if any(word in name for name in weighted for word in ("qkv", "query", "q_proj", "to_q")):
        return True
    counted = _first(module, HEAD_COUNTS, int) is not None
    return counted and bool(weighted) and "Pos" not in type(module).__name__


def _projections(module: nn.Module) -> tuple[Projection, ...]:
    if isinstance(module, nn.MultiheadAttention):
        if module.in_proj_weight is not None:
            return (Projection(module, "qkv", "in_proj_weight"),)
        return tuple(Projection(module, role, f"{role}_proj_weight") for role in "qkv")
    children = dict(module.named_children())
    for layout in LAYOUTS:
        fused = any(len(roles) > 1 for roles in layout.values())
        if fused and any(hasattr(module, name) for name in INTERLEAVED):
            continue
        if all(_is_dense(children.get(name)) for name in layout):
            return tuple(Projection(children[name], roles) for name, roles in layout.items())
    return ()


def _read(name: str, modules: dict[str, nn.Module]) -> Attention | None:
    module = modules[name]
    if not (projections := _projections(module)):
        return None
    heads = _first(module, HEAD_COUNTS, int) or _first(
        getattr(module, "config", None), HEAD_COUNTS, int
    )
    rows = [len(each.weight) / len(each.roles) for each in projections]
    if not heads or rows[0] % heads:
        return None
    width = int(rows[0] // heads)
    stated = _first(module, ("head_dim", "attention_head_size"), int)
    if any(count % width for count in rows) or stated not in (None, width):
        return None
    scale = _first(module, SCALES, float) or width**-0.5
    for key in OUTPUTS:
        if _is_dense(output := getattr(module, key, None)):
            return Attention(name, module, projections, width, scale, output)
    beside = getattr(getattr(modules[name.rpartition(".")[0]], "output", None), "dense", None)
    return Attention(
        name, module, projections, width, scale, beside if _is_dense(beside) else None, False
    )
