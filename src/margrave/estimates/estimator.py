"""Estimates of the slopes of a model's margins, kept up to date from step to step."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from margrave.core.errors import InputError
from margrave.core.evaluation import placement, to_model
from margrave.core.precision import full_precision
from margrave.core.settings import checked_options
from margrave.estimates.network import network_of
from margrave.estimates.nodes import Nonlinear
from margrave.estimates.products import Products, Vectors
from margrave.estimates.recording import Weights

Method = Literal["naive", "liplt"]
Granularity = Literal["pairwise", "shortcut", "per_class", "global"]

# Power steps from a random start, and the most that a rarely used estimate takes to catch up.
BURN_IN = 50


class Estimate:
    """Slopes for the weights of the moment. It may lie below the truth, so it certifies nothing.

    Each part is computed on first use, with gradients if they were on when it was made.
    """

    def __init__(
        self,
        products: Callable[[str, int], Products],
        vectors: Callable[[Products, Weights], Vectors],
        one: Tensor,
    ) -> None:
        self._products = products
        self._vectors = vectors
        self._one = one
        self._with_gradients = torch.is_grad_enabled()
        self._weights = Weights()
        self._constants: dict[Products, dict[Nonlinear, Tensor]] = {}
        self._rows: dict[Products, dict[Nonlinear, Tensor]] = {}

    def pairs(
        self,
        labels: Tensor,
        *,
        bound: Method = "liplt",
        granularity: Granularity = "pairwise",
        directions: int = 1,
    ) -> Tensor:
        """Return the ``(batch, classes)`` slopes of ``z[label] - z[j]``; 0 at the label itself.

        Each layer's gradient is shared among its ``directions`` leading singular directions.
        """
        if bound not in get_args(Method) or granularity not in _MEASURES:  # Every step comes here.
            checked_options(Estimate.pairs, {"bound": bound, "granularity": granularity}, "pairs")
        hidden = self._products(bound, directions)
        head = self._products("naive", 1) if granularity == "shortcut" else hidden
        with torch.set_grad_enabled(self._with_gradients), full_precision(self._one.device):
            if hidden not in self._constants:
                vectors = self._vectors(hidden, self._weights)
                self._constants[hidden] = hidden.constants(self._weights, vectors, self._one)
            if head not in self._rows:
                self._rows[head] = head.logit_rows(self._weights, self._one)
            terms = [
                _MEASURES[granularity](rows, labels)
                * (self._constants[hidden][node] * node.split(self._weights, head.transformed)[1])
                for node, rows in self._rows[head].items()
            ]
            return sum(terms[1:], terms[0]).scatter(1, labels[:, None], 0.0)


def _distances(rows: Tensor, labels: Tensor) -> Tensor:
    rows = rows - rows.mean(0)  # What all rows share would only cancel, and cost digits.
    squares = rows.square().sum(1)
    inner = (rows @ rows.T)[labels] if len(rows) < len(labels) else rows[labels] @ rows.T
    # The floor keeps the root's gradient finite at the label itself.
    return (squares[labels, None] + squares - 2 * inner).clamp(torch.finfo(rows.dtype).tiny).sqrt()


def _summed_lengths(rows: Tensor, labels: Tensor) -> Tensor:
    lengths = rows.norm(dim=1)
    return lengths[labels, None] + lengths


def _scaled_norm(rows: Tensor, labels: Tensor) -> Tensor:
    return (math.sqrt(2) * torch.linalg.matrix_norm(rows, 2)).expand(len(labels), len(rows))


_MEASURES = {
    "pairwise": _distances,
    "shortcut": _distances,
    "per_class": _summed_lengths,
    "global": _scaled_norm,
}


class Estimator:
    """Keeps the power-iteration vectors of one model. Call it once a step for an ``Estimate``.

    Slopes are those of evaluation mode, per unit of ``‖δ / scale‖₂``. A module with the attribute
    ``nonexpansive = True`` counts as 1, and one with ``affine_map = True`` is measured whole.
    """

    def __init__(
        self,
        model: nn.Module,
        input_shape: tuple[int, ...],
        *,
        iterations: int = 1,
        scale: Any = None,
    ) -> None:
        if iterations < 1:
            raise InputError(f"The number of power iterations must be 1 or more, not {iterations}.")
        self._model = model
        self._iterations = iterations
        self._nodes = network_of(model, tuple(input_shape), scale)
        self._splits = any(isinstance(n, Nonlinear) and n.elementwise for n in self._nodes)
        self._products: dict[tuple[str, int], Products] = {}
        self._noise: dict[Products, Vectors] = {}
        self._vectors: dict[Products, Vectors] = {}
        # Power steps are taken when an estimate is read, so one that nothing reads is free.
        self._owed: dict[Products, int] = {}

    def __call__(self, advance: bool = True) -> Estimate:
        """With ``advance=False``, ask for no new power steps and leave the state as it is."""
        if advance:
            for products, owed in self._owed.items():
                self._owed[products] = min(owed, BURN_IN) + self._iterations

        def vectors(products: Products, weights: Weights) -> Vectors:
            if products not in self._noise:
                self._noise[products] = self._placed(products.random_vectors())
            current = self._placed(self._vectors.get(products, self._noise[products]))
            for _ in range(self._owed.get(products, BURN_IN + self._iterations) if current else 0):
                current = products.power_step(weights, current, self._noise[products])
            if advance:
                self._vectors[products], self._owed[products] = current, 0
            return current

        device, dtype = placement(self._model)
        return Estimate(self._products_for, vectors, torch.ones((), dtype=dtype, device=device))

    def _products_for(self, bound: str, directions: int) -> Products:
        key = (bound if self._splits else "naive", directions)
        if key not in self._products:
            self._products[key] = Products(self._nodes, key[0] == "liplt", directions)
        return self._products[key]

    def _placed(self, vectors: Vectors) -> Vectors:
        return {node: to_model(each, self._model) for node, each in vectors.items()}

    def state_dict(self) -> dict[str, Tensor]:
        state = {}
        for (bound, directions), products in self._products.items():
            if products in self._vectors:
                state[f"{bound}.{directions}.owed"] = torch.tensor(self._owed[products])
                for place, each in enumerate(self._vectors[products].values()):
                    state[f"{bound}.{directions}.{place}"] = each.clone()
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._vectors, self._owed = {}, {}
        for key in filter(lambda key: key.endswith(".owed"), state):
            bound, directions, _ = key.split(".")
            products = self._products_for(bound, int(directions))
            vectors = products.random_vectors()
            for place, (node, like) in enumerate(vectors.items()):
                saved = state.get(f"{bound}.{directions}.{place}")
                if saved is None or saved.shape != like.shape:
                    raise InputError("The saved power-iteration vectors belong to another model.")
                vectors[node] = saved.clone()
            self._vectors[products], self._owed[products] = vectors, int(state[key])
