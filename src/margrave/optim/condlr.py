"""CondLR: Savostianova, Zangrando, Ceruti and Tudisco, NeurIPS 2023, arXiv:2306.01485."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from margrave.core.devices import together_on_the_cpu
from margrave.core.errors import InputError, TrainingError
from margrave.core.settings import ShareBelowOne, checked
from margrave.core.tensors import precise
from margrave.layers.low_rank.band import Centre, project_to_band
from margrave.layers.low_rank.modules import LowRank
from margrave.optim.registry import OPTIMIZERS
from margrave.optim.unconstrained import Group, UnconstrainedSGD, orthonormalise

# Before its first projection S may be singular. Directions this much weaker do not move U or V.
NEGLIGIBLE = 1e-3


@OPTIMIZERS.register("condlr")
@checked
class CondLR(UnconstrainedSGD):
    """Train ``W = U S Vᵀ`` with orthonormal U and V and ``cond(S) ≤ 1 + tolerance``.

    With momentum buffers B, those of U and V kept orthogonal to their factors::

        U ← qf(U − η B_U (S Sᵀ)⁻¹),   V ← qf(V − η B_V (Sᵀ S)⁻¹),   S ← band(S − η B_S)

    The band is centred on the ``"rms"`` or ``"mean"`` of the singular values, or on a number.
    Weight decay acts on S. Parameters outside low-rank layers get momentum SGD.

    >>> from margrave.layers import to_low_rank
    >>> from margrave.models import lenet5
    >>> model = to_low_rank(lenet5((1, 28, 28), 10), compression=0.8)
    >>> optimizer = CondLR(model, lr=0.1, tolerance=0.1)
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: NonNegativeFloat = 0.1,
        momentum: ShareBelowOne = 0.3,
        weight_decay: NonNegativeFloat = 0.0,
        tolerance: NonNegativeFloat = 0.1,
        centre: Centre = "rms",
    ) -> None:
        super().__init__(model, lr=lr, momentum=momentum, weight_decay=weight_decay)
        self._configure(tolerance=tolerance, centre=centre)

    def _claim(self, model: nn.Module) -> tuple[list[Tensor], Group]:
        names, factors = factors_of(model, "usv", "CondLR")
        return factors, {"layers": names}

    def _constrain(self, group: Group) -> None:
        moved = {}
        for index, name in enumerate(group["layers"]):
            u, s, v = group["params"][3 * index : 3 * index + 3]
            if any(each.grad is not None for each in (u, s, v)):
                with _blaming(name):
                    self._step_layer(u, s, v, group)
                moved[name] = s
        if not moved:
            return
        # A GPU is slow at small SVDs, and makes the host wait for each. So they all run on the CPU.
        with together_on_the_cpu(list(moved.values())) as copies:
            for name, s in zip(moved, copies, strict=True):
                with _blaming(name):
                    s.copy_(project_to_band(precise(s), group["tolerance"], group["centre"]))

    def _step_layer(self, u: Tensor, s: Tensor, v: Tensor, group: Group) -> None:
        if self.state[s]:
            inverse = torch.linalg.inv_ex(precise(s), check_errors=s.is_cpu).inverse
        else:
            inverse = torch.linalg.pinv(precise(s), rtol=NEGLIGIBLE)
        self._retract(u, inverse.T @ inverse, group)
        self._retract(v, inverse @ inverse.T, group)
        self._descend([s], group)

    def _retract(self, factor: Tensor, inverse_gram: Tensor, group: Group) -> None:
        # A square factor spans everything already; S supplies its rotation.
        if factor.grad is None or len(factor) == factor.shape[1]:
            return
        buffer = self._gather(factor, factor.grad, group)
        buffer.addmm_(factor, factor.T @ buffer, alpha=-1)
        moved = torch.addmm(precise(factor), precise(buffer), inverse_gram, alpha=-group["lr"])
        factor.copy_(orthonormalise(moved))


@contextmanager
def _blaming(layer: str) -> Iterator[None]:
    try:
        yield
    except (torch.linalg.LinAlgError, InputError) as error:
        raise TrainingError(
            f"CondLR cannot go on: the factor S of layer {layer!r} is zero or not finite. Lower "
            "the learning rate or, if the layer starts at zero, name it in to_low_rank's skip."
        ) from error


def factors_of(model: nn.Module, form: str, owner: str) -> tuple[list[str], list[Tensor]]:
    """Return the names of the layers of one form, and U, S and V of each in turn."""
    layers = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, LowRank) and each.form == form
    }
    if not layers:
        raise InputError(
            f"{owner} needs low-rank layers of the form {form!r}, and the model has none. Call "
            f"to_low_rank(model, form={form!r}) first, or give the recipe a [model.low_rank] table."
        )
    return list(layers), [each.get_parameter(key) for each in layers.values() for key in "USV"]
