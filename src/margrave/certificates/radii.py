"""Radii from the global bound: each margin, less its rounding, over its pair's constant."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from margrave.core.judging import logits_of, placement, to_model
from margrave.core.threat import Threat
from margrave.graph.capture import capture, check_agreement
from margrave.graph.folding import folded
from margrave.graph.rounding import UNIT, lengths, up
from margrave.lipschitz.analysis import Analysis, Granularity, Method
from margrave.lipschitz.evaluation import evaluation_errors
from margrave.lipschitz.pairs import scaled

ENTRIES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Margins:
    """Lower bounds of z_prediction - z_j for a batch, and the norms of its nodes' values.

    ``finite`` marks the examples for which the model's own logits are finite.
    """

    predictions: Tensor
    lower: Tensor
    finite: Tensor
    sizes: list[Tensor]


class Prover:
    """A model's frozen graph and constants, measured in the units of one threat."""

    def __init__(
        self,
        model: nn.Module,
        input_shape: tuple[int, ...],
        threat: Threat,
        effort: str = "default",
        level: int = 1,
    ) -> None:
        self.model, self.threat, self.level = model, threat, level
        self.captured = capture(model, input_shape)
        self.units = threat.units(torch.zeros((), dtype=torch.float64))
        graph = self.captured.decision()
        self.graph = graph if threat.scale is None else folded(graph.in_units(self.units))
        self.analysis = Analysis(self.graph, effort)
        self.classes = graph.nodes[-1].size
        self.dtype = placement(model)[1] or torch.float32
        widest = max(node.size for node in graph.nodes)
        self.batch_size = min(1000, max(16, ENTRIES_AT_ONCE // widest))
        # An l∞ ball of radius r lies in the l2 ball of radius r√d.
        self.stretch = up(math.sqrt(graph.nodes[0].size)) if threat.norm == "linf" else 1.0

    def table(self, method: Method = "least", granularity: Granularity = "pairwise") -> Tensor:
        """Return the most that z_i - z_j can change per unit of the threat's norm."""
        return scaled(self.analysis.pairs(method, granularity), self.stretch).fill_diagonal_(0)

    @cached_property
    def constants(self) -> Tensor:
        return self.table()

    def points(self, inputs: Tensor) -> Tensor:
        """Return raw inputs as the graph takes them."""
        return (inputs.detach().cpu().double() / self.units).flatten(1)

    def margins(self, inputs: Tensor) -> Margins:
        """Evaluate in float64 and check against the model. Call this inside ``judging``."""
        sizes = []
        for logits in self.graph.values(self.points(inputs)):
            sizes.append(lengths(logits))
        given = to_model(inputs, self.model)
        theirs = logits_of(self.model, given).cpu()
        raw = theirs[:, -self.captured.nodes[-1].size :]
        unchanged = (
            raw.shape == logits.shape and self.captured.nodes[-1].op is self.graph.nodes[-1].op
        )
        ours = logits if unchanged else self.captured(given.cpu().double())
        check_agreement(self.captured, given, raw, ours.reshape(raw.shape))
        predictions = theirs.nan_to_num(-math.inf).argmax(1)
        error = self._errors(sizes, torch.float64)[-1]
        gaps = logits.gather(1, predictions[:, None]) - logits
        lower = gaps - 4 * UNIT * gaps.abs() - 1.5 * error[:, None]
        finite = theirs.isfinite().all(1)
        lower = torch.where(finite[:, None] & lower.isfinite(), lower, -math.inf)
        return Margins(predictions, lower, finite, sizes)

    def radii(self, margins: Margins, constants: Tensor) -> Tensor:
        """Return ``(batch, classes)`` radii within which each class loses to the prediction."""
        radii = _quotients(margins.lower, margins.predictions, constants)
        if self.level == 1:
            return radii
        # The allowance must hold on the whole ball, which the level 1 radius contains.
        reach = radii.amin(1).clamp(max=1e6 * max(1.0, self.threat.radius))
        lower = margins.lower - self.allowance(margins.sizes, reach)[:, None]
        return _quotients(lower, margins.predictions, constants).minimum(reach[:, None])

    def allowance(self, sizes: list[Tensor], radii: Tensor) -> Tensor:
        """Bound what the model's own rounding can take from a margin anywhere within ``radii``."""
        if self.level == 1:
            return torch.zeros_like(radii)
        errors = self._errors(sizes, torch.float64)
        reached = [
            (size + error + radii * self.stretch * bound) * (1 + 8 * UNIT)
            for size, error, bound in zip(sizes, errors, self.analysis.bounds(), strict=True)
        ]
        return 1.4143 * self._errors(reached, self.dtype)[-1]

    def allowance_at(self, inputs: Tensor) -> Tensor:
        """Return the allowance over the threat's whole ball."""
        radii = torch.full((len(inputs),), self.threat.radius, dtype=torch.float64)
        values = self.graph.values(self.points(inputs)) if self.level == 2 else ()
        return self.allowance([lengths(value) for value in values], radii)

    def _errors(self, sizes: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        analysis = self.analysis
        return evaluation_errors(self.graph, analysis.gains, analysis.shortcuts, sizes, dtype)


def _quotients(lower: Tensor, predictions: Tensor, constants: Tensor) -> Tensor:
    radii = torch.where(lower > 0, lower / constants[predictions] * (1 - 8 * UNIT), 0.0)
    return radii.scatter(1, predictions[:, None], math.inf)
