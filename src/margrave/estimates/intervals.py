"""Differentiable intervals for training (Gowal et al., arXiv 1810.12715).

They round as training does and use the batch's statistics, so they certify nothing.
"""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from margrave.core.capturing import capturing
from margrave.core.errors import InputError
from margrave.core.outputs import unsquashed_logits
from margrave.core.tensors import precise
from margrave.estimates.interval_rules import (
    RULES,
    Box,
    Image,
    Pass,
    Statistics,
    batch_norm_arguments,
)
from margrave.estimates.network import family_of, needed_calls, problem
from margrave.estimates.recording import Call, Stored
from margrave.graph.refusals import listing
from margrave.graph.signals import Refusal
from margrave.graph.table import OPERATORS, names_in
from margrave.threats.additive import Additive
from margrave.threats.threat import Threat

_WEIGHTED = names_in("linear", "convolution", "matmul", "einsum", "addmm")


@dataclass(frozen=True)
class Intervals:
    """``margins`` are the lower ends of ``z[label] - z[j]``, and 0 at the label itself.

    ``units`` are the inputs of the ReLU layers. ``start`` is the radius that reaches the first
    weights, after any standardisation.
    """

    margins: Tensor
    units: list[Box]
    start: Tensor


def box_around(inputs: Tensor, threat: Threat) -> Box:
    """Return the box that encloses what ``threat`` allows, in the units of the inputs."""
    if isinstance(kind := threat.kind, Additive) and kind.is_sparse:
        raise InputError(
            f"Intervals cannot train for the threat {threat.norm!r}: the box around its changes "
            "lets every feature move at once. Train with an adversary and no interval term."
        )
    enclosure = threat.provable().enclose(threat, inputs)
    low, high = (end.view(inputs.shape).to(inputs) for end in (enclosure.low, enclosure.high))
    changes, units = Box.between(low, high), threat.divisors(inputs)
    return Box(torch.addcmul(inputs, changes.centre, units), changes.radius * units)


class IntervalNetwork:
    """A model's recorded calls, which are repeated on boxes with its live weights."""

    def __init__(self, model: nn.Module, input_shape: tuple[int, ...]) -> None:
        self.model = model
        # Our layers then run the plain operators that the verifier will see.
        with capturing(tracing=True):
            self._input, calls, problems = needed_calls(model, input_shape, _is_orthogonal)
        self._images: dict[Call, Image] = {}
        for call in calls:
            try:
                self._images[call] = RULES[family_of(call, RULES)](call)
            except Refusal as reason:
                problems.append(problem(call, reason))
        if problems:
            raise InputError(
                "Cannot carry intervals through this model, which the objective needs.\n"
                f"{listing(problems)}\n"
                "Replace these operations, or train with an adversary and no interval term."
            )
        self._output = calls[-1] if calls else self._input
        self._operands = {call: call.operands for call in calls}
        self._last_reader = {each: call for call in calls for each in call.operands}
        self._normalisations: dict[nn.Module, list[Call]] = defaultdict(list)
        for call in calls:
            is_normalisation = OPERATORS[call.name].family == "batch_norm"
            if is_normalisation and isinstance(mean := batch_norm_arguments(call)[0], Stored):
                self._normalisations[mean.owner].append(call)

    def measured_pass(self, inputs: Tensor) -> tuple[Tensor, Statistics]:
        """Run the model itself. Return its logits, and the statistics that BatchNorm used."""
        seen: dict[nn.Module, list[tuple[Tensor, Tensor]]] = defaultdict(list)

        def measure(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen[module].append(_Moments.apply(precise(args[0])))

        with ExitStack() as hooks:
            for module in self._normalisations:
                if module.training and isinstance(module, nn.modules.batchnorm._BatchNorm):
                    hooks.callback(module.register_forward_pre_hook(measure).remove)
            logits = unsquashed_logits(self.model, inputs)
        # A first pass may run the model twice, to look at its head.
        pairs = (zip(self._normalisations[m], each, strict=False) for m, each in seen.items())
        return logits, {call: moments for pair in pairs for call, moments in pair}

    def logits(self, inputs: Tensor, statistics: Statistics) -> Tensor:
        """Evaluate other inputs with a measured pass's statistics, and leave the running ones."""
        now, values = Pass(statistics), {self._input: inputs}
        for call, operands in self._operands.items():
            values[call] = now.value(call, *(values[each] for each in operands))
        return values[self._output]

    def __call__(
        self, box: Box, labels: Tensor, statistics: Statistics | None = None, shrink: float = 1.0
    ) -> Intervals:
        """Carry ``box`` to the margins. BatchNorm without ``statistics`` uses its running ones."""
        now, boxes = Pass(statistics or {}, shrink), {self._input: box}
        units, start, given = [], None, [box]
        for call, image in self._images.items():
            given = [boxes[each] for each in self._operands[call]]
            if call.name == "relu":
                units.append(given[0])
            if call.name in _WEIGHTED and start is None:
                start = given[0].radius
            boxes[call] = image(now, *given)
            for each in self._operands[call]:
                if self._last_reader[each] is call:
                    boxes.pop(each, None)
        margins = _margins(now, self._output, given[0], boxes[self._output], labels)
        return Intervals(margins, units, box.radius if start is None else start)


def _is_orthogonal(module: nn.Module) -> str | None:
    """Only these layers are taken whole, since some of them work by Fourier transforms."""
    is_marked = getattr(module, "nonexpansive", False) and hasattr(module, "weight")
    return "nonexpansive" if is_marked else None


def _margins(now: Pass, last: Call, hidden: Box, logits: Box, labels: Tensor) -> Tensor:
    """Fold the label into a last dense layer, so that what two logits share cancels."""
    own = labels[:, None]
    if last.name == "linear" and hidden.radius.ndim == 2:
        weight = now.weights(last.argument(1, "weight"))
        differences = (weight.index_select(0, labels)[:, None] - weight).abs()
        spread = (differences @ hidden.radius[:, :, None])[:, :, 0]
    else:
        spread = (logits.radius.gather(1, own) + logits.radius).scatter(1, own, 0.0)
    return logits.centre.gather(1, own) - logits.centre - spread


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance. ``torch.var_mean`` would cost more than the layer."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(values, None, None, 0.0)
        ctx.save_for_backward(values, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, to_mean: Tensor, to_variance: Tensor) -> Tensor:
        values, mean = ctx.saved_tensors
        count, shape = values.numel() // len(mean), (-1, *[1] * (values.ndim - 2))
        slope = 2 * to_variance / count
        return torch.addcmul(
            (to_mean / count - slope * mean).view(shape), values, slope.view(shape)
        )
