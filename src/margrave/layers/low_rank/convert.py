"""Turn a model's layers into low-rank ones, and those into plain ``torch.nn`` pairs."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import nn

from margrave.core.errors import InputError, unknown, warn
from margrave.core.progress import note
from margrave.core.settings import ShareBelowOne, checked_options
from margrave.core.text import first_few
from margrave.layers.low_rank.band import clip_to_band
from margrave.layers.low_rank.modules import (
    Convolution,
    Form,
    LowRank,
    LowRankConv,
    LowRankLinear,
)
from margrave.layers.low_rank.survey import survey

NAMES_SHOWN = 6


def to_low_rank(
    model: nn.Module,
    *,
    compression: ShareBelowOne = 0.8,
    ranks: Mapping[str, int] | None = None,
    skip: Sequence[str] = (),
    tolerance: NonNegativeFloat | None = None,
    form: Form = "usv",
) -> nn.Module:
    """Replace each dense layer and convolution by its truncated SVD, in place; return the model.

    An n × m weight gets the rank ``⌈(1 − compression) · min(n, m)⌉``, or the one that ``ranks``
    gives for its name; the classifier keeps its full rank. ``skip`` names layers or containers
    to leave. With a ``tolerance``, the singular values are also clipped to CondLR's band.
    Nothing is changed if an error is raised. A bare layer is returned as a new object.

    >>> model = nn.Sequential(nn.Linear(50, 40), nn.ReLU(), nn.Linear(40, 10))
    >>> to_low_rank(model, compression=0.8)[0].rank
    8
    """
    given = {"compression": compression, "ranks": ranks, "skip": skip, "form": form}
    options = checked_options(to_low_rank, given | {"tolerance": tolerance}, "to_low_rank")
    blueprint = getattr(model, "blueprint", {})
    if "low_rank" in blueprint:
        raise InputError("The model is low-rank already. Convert a dense copy of it.")
    chosen, left_alone = _plan(model, options)
    replacements = {
        name: _factorised(name, model.get_submodule(name), rank, form, options["tolerance"])
        for name, rank in chosen.items()
    }
    _describe(replacements, left_alone, _classifier(model))
    if blueprint:
        blueprint["low_rank"] = options | {"skip": list(skip)}
    return _replace(model, replacements)


def restore_low_rank(model: nn.Module, options: Mapping[str, Any]) -> nn.Module:
    """Repeat a stored conversion silently and with zero factors, ready for ``load_state_dict``."""
    stored = (to_low_rank.__kwdefaults__ or {}) | checked_options(to_low_rank, options, "low_rank")
    replacements = {
        name: _stand_in(model.get_submodule(name), rank, stored["form"])
        for name, rank in _plan(model, stored)[0].items()
    }
    if blueprint := getattr(model, "blueprint", None):
        blueprint["low_rank"] = dict(options)
    return _replace(model, replacements)


def freeze(model: nn.Module) -> nn.Module:
    """Return a copy in which each low-rank layer is two plain ``torch.nn`` layers."""
    frozen = copy.deepcopy(model)
    pairs = {
        name: each.frozen() for name, each in frozen.named_modules() if isinstance(each, LowRank)
    }
    if pairs:  # The blueprint would rebuild the factors, which no longer match the weights.
        vars(frozen).pop("blueprint", None)
    return _replace(frozen, pairs)


def rank_for(rows: int, columns: int, compression: float) -> int:
    # Without the 1e-9, compression 0.7 would give 10 columns the rank 4.
    return max(1, math.ceil((1 - compression) * min(rows, columns) - 1e-9))


def planned_ranks(model: nn.Module, compression: float) -> dict[str, int]:
    """Return the rank that conversion gives each layer that it can convert."""
    classifier = _classifier(model)
    return {
        name: rank_for(*_shape(model, name), 0 if name == classifier else compression)
        for name, reason in survey(model).items()
        if reason is None
    }


def _plan(model: nn.Module, options: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, str]]:
    """Return the layers to convert with their ranks, and the others with the reasons."""
    left_alone = {name: reason for name, reason in survey(model).items() if reason}
    chosen = planned_ranks(model, options["compression"])
    modules = dict(model.named_modules())
    for skipped in options["skip"]:
        if skipped not in modules:
            raise unknown("module in skip:", skipped, filter(None, modules))
        left_alone |= {name: "in skip" for name in chosen if f"{name}.".startswith(f"{skipped}.")}
    chosen = {name: rank for name, rank in chosen.items() if name not in left_alone}
    for name, rank in (options["ranks"] or {}).items():
        if name not in chosen:
            raise unknown("convertible layer in ranks:", name, chosen)
        if not 1 <= rank <= (full := min(_shape(model, name))):
            raise InputError(f"The rank of {name} must be 1 to {full}, not {rank}.")
        chosen[name] = rank
    if not chosen:
        reasons = f" Left alone: {_by_reason(left_alone)}." if left_alone else ""
        raise InputError(f"The model has no dense layer or convolution to convert.{reasons}")
    return chosen, left_alone


def _shape(model: nn.Module, name: str) -> tuple[int, int]:
    rows, *rest = model.get_submodule(name).get_parameter("weight").shape
    return rows, math.prod(rest)


def _classifier(model: nn.Module) -> str | None:
    """Return the name of the last dense layer, or failing that of the last convolution."""
    for kind in (nn.Linear, Convolution):
        if names := [name for name, each in model.named_modules() if isinstance(each, kind)]:
            return names[-1] or None
    return None


def _stand_in(layer: Any, rank: int, form: Form) -> LowRank:
    return (LowRankLinear if isinstance(layer, nn.Linear) else LowRankConv)(layer, rank, form)


def _factorised(name: str, layer: Any, rank: int, form: Form, tolerance: float | None) -> LowRank:
    weight = layer.weight.detach().flatten(1)
    if not weight.isfinite().all():
        raise InputError(f"The weight of {name} holds NaN or infinite values.")
    # LAPACK is several times faster on the tall one of a matrix and its transpose.
    wide = weight.shape[0] < weight.shape[1]
    tall = (weight.T if wide else weight).to("cpu", torch.float64)
    long, values, short = torch.linalg.svd(tall, full_matrices=False)
    left, right = (short.T, long) if wide else (long, short.T)
    values = values[:rank]
    if tolerance is not None:
        if not values.any():
            raise InputError(f"The weight of {name} is zero and has no band. Name it in skip.")
        values = clip_to_band(values, tolerance)
    replacement = _stand_in(layer, rank, form)
    replacement.assign(left[:, :rank], values, right[:, :rank])
    return replacement


def _replace(model: nn.Module, replacements: Mapping[str, nn.Module]) -> nn.Module:
    """Swap layers wherever they are held, so that a layer used twice stays one layer."""
    by_identity = {id(model.get_submodule(name)): new for name, new in replacements.items()}
    for parent in list(model.modules()):
        for key, child in parent._modules.items():
            parent._modules[key] = by_identity.get(id(child), child)
    return by_identity.get(id(model), model)


def _describe(
    layers: Mapping[str, LowRank], left_alone: Mapping[str, str], classifier: str | None
) -> None:
    dense = {name: math.prod(layer.weight_shape) for name, layer in layers.items()}
    held = {name: factor_weights(layer) for name, layer in layers.items()}
    note(
        f"Factorised {len(layers)} layers: {sum(held.values()):,} weights "
        f"in place of {sum(dense.values()):,}."
        + (f" Left alone: {_by_reason(left_alone)}." if left_alone else "")
    )
    # The classifier is at full rank on purpose, and so is every layer that awaits SVD pruning.
    larger = [
        name
        for name, layer in layers.items()
        if held[name] >= dense[name] and name != classifier and layer.form != "diagonal"
    ]
    if larger:
        warn(
            f"Past break-even, the factors hold no fewer weights than the dense layer: "
            f"{_listed(larger)}. Raise compression, lower their ranks or name them in skip."
        )


def factor_weights(layer: LowRank) -> int:
    return sum(each.numel() for each in (layer.U, layer.S, layer.V) if each is not None)


def _by_reason(left_alone: Mapping[str, str]) -> str:
    return "; ".join(
        f"{_listed([name for name in left_alone if left_alone[name] == reason])} ({reason})"
        for reason in dict.fromkeys(left_alone.values())
    )


def _listed(names: Sequence[str]) -> str:
    return first_few([name or "the model" for name in names], NAMES_SHOWN)
