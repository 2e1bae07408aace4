"""How steep each attention layer is at a few inputs, and where it looks."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from margrave.analysis.attention_calls import Call, record_calls
from margrave.analysis.attention_heads import Heads, spectral_norms
from margrave.core.errors import InputError, UnboundedError
from margrave.core.evaluation import judging, logits_of, to_model
from margrave.core.tensors import exact
from margrave.layers.attention import Attention, Projection, survey
from margrave.threats.threat import Threat

EXAMPLES = 4
# Beyond this many weights in one query map, a single example keeps the analysis quick.
WIDE = 256 * 256
JACOBIAN_ITERATIONS = 12
PICTURE_SIDE = 64
MOST_EXTRA_TOKENS = 8


def analyse(
    model: nn.Module, inputs: Tensor, adversarial_inputs: Tensor, labels: Tensor, threat: Threat
) -> dict[str, Any] | None:
    """Describe each attention layer at the first few inputs, in JSON values; None if there is none.

    A layer's figures are the largest over those inputs. Its ball is centred on the clean tokens
    and reaches the attacked ones. ``bound`` and ``ball_bound`` are upper bounds on the slope of
    attention and its output map; ``measured`` approaches the slope at the point from below.
    """
    layers, unknown = survey(model)
    if not layers:
        return None
    if inputs.shape != adversarial_inputs.shape or not 0 < len(inputs) == len(labels):
        raise InputError("The analysis needs inputs, each with an attacked input and a label.")
    if not all(each.isfinite().all() for each in model.parameters()):
        raise InputError("The model's weights hold NaN or infinite values.")
    count = 1 if max(each.weights()["q"].numel() for each in layers) > WIDE else EXAMPLES
    pairs = to_model(torch.stack([inputs[:count], adversarial_inputs[:count]], 1), model)
    with judging(model), torch.no_grad():
        calls = [[record_calls(model, layers, each[None]) for each in pair] for pair in pairs]
        used = [
            each for each in layers if all(each.name in seen for both in calls for seen in both)
        ]
        described = [
            _describe(each, [(clean[each.name], moved[each.name]) for clean, moved in calls])
            for each in used
        ]
        rows, received = [row for row, _ in described], [maps for _, maps in described if maps]
        examples = [
            _example(model, pair, int(labels[index]), [maps[index] for maps in received])
            for index, pair in enumerate(pairs)
        ]
    return {
        "version": 1,
        "threat": str(threat),
        "layers": rows,
        "unknown": list(unknown),
        "examples": examples,
    }


def jacobian_norm(function: Callable[[Tensor], Tensor], point: Tensor, iterations: int) -> float:
    """Estimate the Jacobian's spectral norm from below, by power iteration."""
    with torch.enable_grad():
        point = point.detach().requires_grad_()
        output = function(point)
        # Jᵀw is linear in w, so its derivative along v is J v.
        dummy = torch.zeros_like(output, requires_grad=True)
        (pulled,) = torch.autograd.grad(output, point, dummy, create_graph=True)
    direction = torch.randn(point.shape, generator=torch.Generator().manual_seed(0)).to(point)
    for _ in range(iterations):
        (pushed,) = torch.autograd.grad(pulled, dummy, _unit(direction), retain_graph=True)
        (direction,) = torch.autograd.grad(output, point, _unit(pushed), retain_graph=True)
    return float(direction.norm())


def _unit(tensor: Tensor) -> Tensor:
    return tensor / tensor.norm().clamp(min=torch.finfo(tensor.dtype).tiny)


def _describe(
    layer: Attention, calls: list[tuple[Call, Call]]
) -> tuple[dict[str, Any], list[Tensor]]:
    """Return the layer's row and, for each example, its clean and attacked mean attention."""
    norms = {role: spectral_norms(each).tolist() for role, each in layer.weights().items()}
    row: dict[str, Any] = {"name": layer.name, "singular_values": norms}
    try:
        formulas = [clean.formula() for clean, _ in calls]
    except UnboundedError as refusal:
        return row | {"refusal": str(refusal)}, []
    output = None if layer.output is None else exact(Projection(layer.output, "o").weight)
    output_norm = 1.0 if output is None else float(spectral_norms(output))
    figures, maps = [], []
    for heads, (clean, attacked) in zip(formulas, calls, strict=True):
        tokens, moved = exact(clean.tokens), exact(attacked.tokens)
        radius = float((moved - tokens).norm())
        # Windows do not interact, so the steepest of them decides.
        point, ball = (
            output_norm * float(heads.local_bound(tokens, each).norm(dim=-1).max())
            for each in (0.0, radius)
        )
        figures.append(
            {
                "measured": _measure(heads, output, tokens),
                "bound": point,
                "ball_radius": radius,
                "ball_bound": ball,
                "token_norm": float(tokens.norm(dim=-1).max()),
                **_norm_figures(clean),
            }
        )
        if len(tokens) == 1:
            maps.append(torch.cat([heads.probabilities(each).mean(1) for each in (tokens, moved)]))
    largest = {key: max(each[key] for each in figures) for key in figures[0]}
    return row | largest | {"output_norm": output_norm}, maps


def _measure(heads: Heads, output: Tensor | None, tokens: Tensor) -> float:
    single = replace(
        heads,
        weights={role: each.float() for role, each in heads.weights.items()},
        biases={role: each.float() for role, each in heads.biases.items()},
        mask=torch.as_tensor(heads.mask).float(),
    )

    def layer(points: Tensor) -> Tensor:
        joined = single(points).transpose(-3, -2).flatten(-2)
        return joined if output is None else F.linear(joined, output.float())

    return jacobian_norm(layer, tokens.float(), JACOBIAN_ITERATIONS)


def _norm_figures(call: Call) -> dict[str, float]:
    """Return the largest gain of the LayerNorm before the layer, and its slope at these tokens."""
    if call.norm is None:
        return {}
    norm, given = call.norm
    gain = 1.0 if norm.weight is None else float(norm.weight.abs().max())
    variance = exact(given).flatten(-len(norm.normalized_shape)).var(-1, correction=0).min()
    return {"norm_gain": gain, "norm_slope": gain / math.sqrt(variance + norm.eps)}


def _example(model: nn.Module, pair: Tensor, label: int, mixing: list[Tensor]) -> dict[str, Any]:
    logits = logits_of(model, pair).float()
    if not 0 <= label < logits.shape[1]:
        raise InputError(f"The label {label} is not one of the model's {logits.shape[1]} classes.")
    rivals = logits.index_fill(1, torch.tensor([label], device=logits.device), -math.inf)
    shown = sorted({0, len(mixing) // 2, len(mixing) - 1}) if mixing else []
    return {"label": label} | {
        kind: {
            "prediction": int(logits[side].argmax()),
            "margin": float(logits[side, label] - rivals[side].max()),
            "picture": _picture(pair[side]),
            "maps": {str(index + 1): _map(mixing[index][side], pair.shape[1:]) for index in shown},
        }
        for side, kind in enumerate(("clean", "attacked"))
    }


def _picture(image: Tensor) -> list[Any] | None:
    """Return a small (height, width, channels) copy in bytes, if the input is an image."""
    if image.ndim != 3 or len(image) not in (1, 3):
        return None
    height, width = (min(side, PICTURE_SIDE) for side in image.shape[1:])
    small = F.adaptive_avg_pool2d(image.float(), (height, width))
    low, high = min(0.0, float(small.min())), max(1.0, float(small.max()))
    return (255 * (small - low) / (high - low)).round().int().permute(1, 2, 0).tolist()


def _map(mixing: Tensor, input_shape: torch.Size) -> list[list[float]]:
    """Lay out the class token's attention on the patch grid; with no such token, everyone's."""
    aspects = (input_shape[1] / input_shape[2], 1.0) if len(input_shape) == 3 else ()
    for extra in range(min(MOST_EXTRA_TOKENS + 1, len(mixing))):
        patches = len(mixing) - extra
        for aspect in aspects:
            rows = max(1, round(math.sqrt(patches * aspect)))
            if rows * round(rows / aspect) == patches:
                received = mixing[0, extra:] if extra else mixing.mean(0)
                return received.view(rows, -1).round(decimals=5).tolist()
    return mixing.mean(0, keepdim=True).round(decimals=5).tolist()
