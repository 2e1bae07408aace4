"""Look for counterexamples, and confirm them on the file itself with onnxruntime."""

import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import torch
from torch import Tensor

from margrave.core.errors import InputError
from margrave.graph.frozen import Graph
from margrave.models.foreign.onnx.checking import first_line, runtime_session
from margrave.proofs.branching.exact import Clauses
from margrave.proofs.placing import moved
from margrave.verifying.outcome import Outcome
from margrave.verifying.vnnlib import Case

TYPES = {"tensor(float)": torch.float32, "tensor(double)": torch.float64}
TYPES |= {"tensor(float16)": torch.float16}
STEPS = 60
ENTRIES_AT_ONCE, MOST_STARTS = 2**18, 512
MOST_CONFIRMED = 4


class Runtime:
    """The ONNX file as it is, with one input and one output of floats."""

    def __init__(self, path: Path) -> None:
        try:
            self.session = runtime_session(path, optimise=False)
        except Exception as error:  # onnxruntime's errors share no narrower class.
            raise InputError(f"onnxruntime cannot open {path}: {first_line(error)}") from error
        inputs, outputs = self.session.get_inputs(), self.session.get_outputs()
        if (len(inputs), len(outputs)) != (1, 1) or {inputs[0].type, outputs[0].type} - set(TYPES):
            raise InputError(f"verify needs one input and one output of floats, unlike {path}.")
        self.name, self.dtype, shape = inputs[0].name, TYPES[inputs[0].type], inputs[0].shape
        self.shape = tuple(shape[1:])
        one_at_a_time = shape and (shape[0] == 1 or not isinstance(shape[0], int))
        if not one_at_a_time or not all(isinstance(side, int) for side in self.shape):
            raise InputError(
                f"verify needs an input of fixed shape after a batch axis of 1 or of any length, "
                f"but {path} takes {shape}."
            )

    def __call__(self, point: Tensor) -> Tensor:
        given = point.to(self.dtype).view(1, *self.shape).numpy()
        return torch.tensor(self.session.run(None, {self.name: given})[0]).flatten()


def rounded_down(values: Sequence[Fraction], dtype: torch.dtype = torch.float64) -> Tensor:
    nearest = torch.tensor([float(each) for each in values], dtype=torch.float64).to(dtype)
    over = torch.tensor([a > b for a, b in zip(nearest.tolist(), values, strict=True)])
    return nearest.nextafter(torch.full_like(nearest, -math.inf)).where(over, nearest)


def rounded_up(values: Sequence[Fraction], dtype: torch.dtype = torch.float64) -> Tensor:
    return -rounded_down([-each for each in values], dtype)


class Witnesses:
    """The points of one case that the file can take: its box, rounded inward to the file's type."""

    def __init__(
        self, case: Case, clauses: Clauses, graph: Graph, runtime: Runtime, device: torch.device
    ) -> None:
        self.case, self.clauses, self.graph, self.runtime = case, clauses, graph, runtime
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        low, high = list(case.low), list(case.high)
        for limit in (each for each in case.limits if each.strict):
            ((at, sign),), step = limit.terms, Fraction(1, 2**1100)
            if sign > 0:
                high[at] = min(high[at], -limit.constant - step)
            else:
                low[at] = max(low[at], limit.constant + step)
        self.low = rounded_up(low, runtime.dtype).double()
        self.high = rounded_down(high, runtime.dtype).double()
        self.starts = min(MOST_STARTS, 8 + ENTRIES_AT_ONCE // sum(n.size for n in graph.nodes))

    def confirmed(self, points: Tensor) -> Outcome | None:
        """Run the most promising points that violate the property in the graph, or nearly."""
        if not len(points):
            return None
        points = points.clamp(self.low, self.high).to(self.runtime.dtype)
        outputs = self.graph(points.float()).flatten(1)
        values = self.clauses.values(outputs).amin(1) - 1e-6 * outputs.abs().amax(1)
        lowest, order = values.sort(stable=True)
        for point in points[order[lowest <= 0][:MOST_CONFIRMED]]:
            inputs, theirs = point.tolist(), self.runtime(point).tolist()
            if self.case.is_counterexample(inputs, theirs):
                return Outcome("sat", witness=inputs, outputs=theirs)
        return None

    def attack(self, seeds: Tensor | None = None) -> Outcome | None:
        """Take shrinking sign steps from random points, and from the best of ``seeds``."""
        noise = torch.rand(self.starts, len(self.low), generator=self.generator)
        # Faces and corners hold many counterexamples, and uniform points never lie on them.
        points = self.low.lerp(self.high, (1.5 * noise.double() - 0.25).clamp(0, 1))
        centre = self.clauses.values(self.graph((self.low + self.high)[None] / 2).flatten(1))[0]
        # Each start pursues one clause, and those that are nearest to failing get the most.
        shares = 1 / (1.0 + centre.argsort(stable=True).argsort())
        targets = shares.multinomial(self.starts, replacement=True, generator=self.generator)
        if seeds is not None and len(seeds):
            values, nearest = self.clauses.values(self.graph(seeds.float()).flatten(1)).min(1)
            best = values.argsort(stable=True)[: self.starts // 2]
            points[: len(best)], targets[: len(best)] = seeds[best], nearest[best]
        return self.confirmed(self._descended(points, targets).cpu().double())

    def _descended(self, points: Tensor, targets: Tensor) -> Tensor:
        graph, clauses = moved(self.graph, self.device), self.clauses
        given = (points, self.low, self.high, clauses.rows[targets], clauses.offsets[targets])
        points, low, high, rows, offsets = (each.float().to(self.device) for each in given)
        best, lowest = points, torch.full_like(points[:, 0], torch.inf)
        mean = torch.zeros_like(points)
        for step in range(STEPS):
            with torch.enable_grad():
                trial = points.detach().requires_grad_()
                values = ((rows * graph(trial).flatten(1)[:, None]).sum(2) + offsets).amax(1)
                (slopes,) = torch.autograd.grad(values.sum(), trial)
            best, lowest = points.where((values < lowest)[:, None], best), lowest.fmin(values)
            mean = mean.lerp(slopes.nan_to_num(0.0, 0.0, 0.0), 0.5)
            size = 0.25 * 0.004 ** (step / STEPS) * (high - low)
            points = (points - size * mean.sign()).clamp(low, high)
        return best
