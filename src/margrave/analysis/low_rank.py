"""Spectra, condition numbers and costs of a model's weight matrices. None of them is a bound."""

import math
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from margrave.core.evaluation import judging, logits_of, to_model
from margrave.core.tensors import exact, singular_values
from margrave.layers.low_rank.convert import factor_weights, rank_for
from margrave.layers.low_rank.modules import Convolution, LowRank

Layer = nn.Linear | Convolution | LowRank

COMPRESSIONS = (0.5, 0.8, 0.9)
CURVE_POINTS = 48
MEASURED_EXAMPLES = 8
# The measured condition number takes one backward pass for each class.
MOST_CLASSES_MEASURED = 20


def weight_layers(model: nn.Module) -> dict[str, Layer]:
    return {name: each for name, each in model.named_modules() if isinstance(each, Layer)}


@torch.no_grad()
def spectrum(layer: Layer) -> Tensor:
    """Return the flattened weight's singular values; a low-rank layer has only its rank's."""
    if isinstance(layer, LowRank):
        outer, inner = (exact(each) for each in layer.live_factors())
        matrix = torch.linalg.qr(outer, mode="r").R @ torch.linalg.qr(inner, mode="r").R.T
    else:
        matrix = exact(layer.weight.flatten(1))
    if not matrix.isfinite().all():
        return matrix.new_full((min(matrix.shape),), math.nan)
    return singular_values(matrix)


def condition_metrics(layers: dict[str, Layer]) -> dict[str, float]:
    """Return each layer's condition number and the largest, under the names that logs use."""
    numbers = {f"condition/{name}": _ratio(spectrum(each)) for name, each in layers.items()}
    return numbers | {"largest_condition": max(numbers.values(), default=1.0)}


def analyse(
    model: nn.Module, input_shape: tuple[int, ...], inputs: Tensor | None = None
) -> dict[str, Any] | None:
    """Describe each dense layer and convolution in JSON values; None if there is none.

    With ``inputs``, the network's own condition number is measured at the first few.
    """
    layers = weight_layers(model)
    if not layers:
        return None
    with judging(model):
        uses = _count_uses(model, layers, input_shape)
        rows = [_describe(name, layer, uses[name]) for name, layer in layers.items()]
        measured = None if inputs is None else _measure(model, inputs[:MEASURED_EXAMPLES])
    parameters = sum(each.numel() for each in model.parameters())
    others = parameters - sum(row["weights"]["training"] for row in rows)
    forms = ("dense", "training", "frozen")
    conditions = [row["condition"] for row in rows]
    return {
        "version": 1,
        "low_rank": any(isinstance(layer, LowRank) for layer in layers.values()),
        "layers": rows,
        "parameters": {form: others + sum(row["weights"][form] for row in rows) for form in forms},
        "multiply_adds": {form: sum(row["multiply_adds"][form] for row in rows) for form in forms},
        "log10_condition_product": None if None in conditions else sum(map(math.log10, conditions)),
        "measured_condition": measured,
    }


def _ratio(values: Tensor) -> float:
    return float(values[0] / values[-1]) if values[-1] else math.inf


def _count_uses(
    model: nn.Module, layers: dict[str, Layer], input_shape: tuple[int, ...]
) -> Counter[str]:
    """Count the vectors or pixels that each layer computes for one input."""
    uses: Counter[str] = Counter()
    names = {layer: name for name, layer in layers.items()}

    def count(layer: Any, _: Any, output: Tensor) -> None:
        width = layer.out_features if hasattr(layer, "out_features") else layer.out_channels
        uses[names[layer]] += output.numel() // width

    with ExitStack() as hooks, torch.no_grad():
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(count))
        model(to_model(torch.zeros(1, *input_shape), model))
    return uses


def _describe(name: str, layer: Layer, uses: int) -> dict[str, Any]:
    values = spectrum(layer)
    rank = len(values)
    rows, *rest = layer.weight_shape if isinstance(layer, LowRank) else layer.weight.shape
    columns = math.prod(rest)
    weights = dict.fromkeys(("dense", "training", "frozen"), rows * columns)
    if isinstance(layer, LowRank):
        weights |= {"training": factor_weights(layer), "frozen": rank * (rows + columns)}
    multiply_adds = {form: count * uses for form, count in weights.items()}
    if isinstance(layer, LowRank) and len(rest) > 1 and layer.S is not None:
        # A convolution folds S into U once a batch, not once a pixel.
        multiply_adds["training"] -= layer.S.numel() * uses
    energy = (values.square().cumsum(0) / values.square().sum()).nan_to_num(1.0)
    ranks = torch.linspace(1, rank, min(rank, CURVE_POINTS)).round().long()
    condition = _ratio(values)
    return {
        "name": name,
        "shape": [rows, columns],
        "rank": rank,
        "weights": weights,
        "multiply_adds": multiply_adds,
        "condition": condition if math.isfinite(condition) else None,
        "ranks": ranks.tolist(),
        "energy": energy[ranks - 1].tolist(),
        "energy_at_compression": {
            str(share): float(energy[min(rank, rank_for(rows, columns, share)) - 1])
            for share in COMPRESSIONS
        },
    }


def _measure(model: nn.Module, inputs: Tensor) -> float | None:
    """Return the median of ``‖J(x)‖ ‖x‖ / ‖f(x)‖`` over the inputs."""
    with torch.enable_grad():
        points = to_model(inputs, model).detach().requires_grad_()
        logits = logits_of(model, points)
        if logits.shape[1] > MOST_CLASSES_MEASURED or not logits.requires_grad:
            return None
        gradients = [
            torch.autograd.grad(column.sum(), points, retain_graph=True, materialize_grads=True)[0]
            for column in logits.T
        ]
    jacobians = torch.stack(gradients, 1).flatten(2).float().nan_to_num()
    sizes = points.detach().flatten(1).norm(dim=1) / logits.detach().norm(dim=1)
    median = float((torch.linalg.matrix_norm(jacobians, 2) * sizes).median())
    return median if math.isfinite(median) else None
