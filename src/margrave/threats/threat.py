"""What an attacker may do to an input."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import KW_ONLY, dataclass, fields
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import AfterValidator
from torch import Tensor

from margrave.core.errors import InputError, UnboundedError, unknown
from margrave.threats.additive import Additive, Region, in_units
from margrave.threats.kind import KINDS, Kind, Provable

Effort = Literal["quick", "default", "complete"]
ScaleSource = Literal["training", "judged", "given"]

UNIT_NAMES: dict[ScaleSource, str] = {
    "training": "training-set standard deviations",
    "judged": "standard deviations of the judged data",
    "given": "units of the threat's own scale",
}


def _checked_norm(name: str) -> str:
    if name not in (names := KINDS.names()):
        raise unknown("norm", str(name), names)
    return name


Norm = Annotated[str, AfterValidator(_checked_norm)]


def check_effort(effort: str) -> None:
    if effort not in get_args(Effort):
        raise unknown("effort", str(effort), get_args(Effort))


def check_threat(threat: object) -> None:
    if not isinstance(threat, Threat):
        raise InputError(f'The threat must be a Threat, such as Threat("l2", 0.5); got {threat!r}.')


def unit_name(scale: object, source: ScaleSource | None = "training") -> str:
    """Say what a radius counts in. Of a scale with no known ``source``, nothing is claimed.

    The source is "training" for deviations of the examples that trained the model, "judged" for
    those of the data that it is judged on, and "given" for a scale that the user chose.
    """
    return "raw input units" if scale is None else UNIT_NAMES[source or "given"]


def box_name(box: Any) -> str:
    """Say where attacked inputs must stay: "inputs stay in [0, 1]", or that nothing limits them."""
    low, high = (_exact(end) for end in _plain(box or (-math.inf, math.inf), "box="))
    if low.isinf().all() and high.isinf().all():
        return "no box: inputs may take any value"
    span = f"[{low.min():.6g}, {high.max():.6g}]"
    if low.min() == low.max() and high.min() == high.max():
        return f"inputs stay in {span}"
    return f"each feature stays in its own range, within {span}"


@dataclass(frozen=True)
class Threat:
    """Any change of size at most ``radius`` that keeps the input inside ``box``.

    ``norm`` names the kind of change: "l2" and "linf" add a δ whose size is ``‖δ / scale‖``.
    ``box`` is ``(low, high)``, or None for no limits. Its ends and ``scale`` are numbers, or
    arrays that broadcast over one input. For example, ``Threat("linf", 8 / 255)``.
    """

    norm: Norm
    radius: float
    _: KW_ONLY
    box: tuple[Any, Any] | None = (0.0, 1.0)
    scale: Any = None

    def __post_init__(self) -> None:
        _checked_norm(self.norm)
        object.__setattr__(self, "radius", _checked_radius(self.radius))
        if self.box is not None:
            object.__setattr__(self, "box", _checked_box(self.box))
        if self.scale is not None:
            object.__setattr__(self, "scale", _plain(self.scale, "scale="))
            scale = _exact(self.scale)
            if not (scale.isfinite() & (scale > 0)).all():
                raise InputError("Every entry of scale= must be finite and above 0.")

    def __str__(self) -> str:
        return f"{self.norm} {self.radius:.4g}"

    @property
    def kind(self) -> Kind:
        return KINDS[self.norm]()

    def additive(self) -> Additive:
        """Return the kind, for work that needs the changes to be sums, or refuse."""
        if not isinstance(kind := self.kind, Additive):
            raise InputError(f"This needs a threat that adds a change, unlike {self.norm!r}.")
        return kind

    def provable(self) -> Provable:
        """Return the kind, for a proof or its estimate in training, or refuse."""
        if not isinstance(kind := self.kind, Provable):
            raise UnboundedError(f"The threat {self.norm!r} can be attacked but not bounded.")
        return kind

    def region(
        self, inputs: Tensor, radii: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Region:
        """Return the points that an additive threat allows around each input."""
        return self.additive().region(inputs, self, radii, dtype)

    def at(self, radius: float) -> "Threat":
        """Return the same threat with another radius."""
        other = copy(self)
        object.__setattr__(other, "radius", _checked_radius(radius))
        return other

    def without_box(self) -> "Threat":
        other = copy(self)
        object.__setattr__(other, "box", None)
        return other

    def limits(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ends of the box in the type and device of ``like``; infinite if none."""
        low, high = self.box or (-math.inf, math.inf)
        return _like(like, low), _like(like, high)

    def inner_limits(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``limits`` rounded inwards, so that what lies between is exactly in the box."""
        low, high = self.box or (-math.inf, math.inf)
        return _like(like, low, towards=1), _like(like, high, towards=-1)

    def units(self, like: Tensor) -> Tensor:
        """Return the change in each feature that counts as 1."""
        return _like(like, 1.0 if self.scale is None else self.scale)

    def scaled(self, changes: Tensor) -> Tensor:
        """Convert changes from the units of the inputs to those of the radius."""
        return in_units(changes, None if self.scale is None else self.units(changes))

    def size(self, changes: Tensor) -> Tensor:
        """Measure a batch of added changes, one number per example."""
        return self.additive().size(self, changes.new_zeros(()), changes)

    def check(self, inputs: Tensor) -> None:
        """Refuse a batch that is not finite or that the box or scale does not fit."""
        shape = inputs.shape[1:]
        low, high = self.limits(inputs)
        for name, values in (("box=", low), ("box=", high), ("scale=", self.units(inputs))):
            sides = zip(reversed(values.shape), reversed(shape), strict=False)
            if values.ndim > len(shape) or any(ours not in (1, theirs) for ours, theirs in sides):
                raise InputError(
                    f"{name} has shape {tuple(values.shape)}, "
                    f"which does not fit inputs of shape {tuple(shape)}."
                )
        if (inputs.isfinite() & (inputs >= low) & (inputs <= high)).all():
            return
        if not inputs.isfinite().all():
            raise InputError("The inputs hold NaN or infinite values.")
        raise InputError(
            f"Inputs range from {inputs.min():.4g} to {inputs.max():.4g} and leave the "
            "threat's box. Give their true range as box=(low, high), or box=None for no limits."
        )

    def record(self) -> dict[str, Any]:
        """Return the threat as JSON values. An open end of the box is "inf" or "-inf"."""
        box = self.box and [_listed(end) for end in self.box]
        return {"norm": self.norm, "radius": self.radius, "box": box, "scale": _listed(self.scale)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Threat":
        return cls(**{each.name: record[each.name] for each in fields(cls)})


def _exact(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _like(like: Tensor, values: Any, towards: int = 0) -> Tensor:
    # A tracer's tensors hold no values, and must not be remembered.
    make = _uploaded.__wrapped__ if torch.compiler.is_compiling() else _uploaded
    return make(values, like.dtype, like.device, towards).clone()


@lru_cache(maxsize=32)
def _uploaded(values: Any, dtype: torch.dtype, device: torch.device, towards: int) -> Tensor:
    """Round to ``dtype``: up (1), down (-1) or to the nearest (0). A GPU is sent each only once."""
    rounded = torch.tensor(values, dtype=dtype, device="cpu")
    if towards:
        passed = towards * (rounded.double() - _exact(values)) < 0
        back = rounded.nextafter(torch.full_like(rounded, towards * math.inf))
        rounded = back.where(passed, rounded)
    return rounded.to(device)


def _checked_radius(given: Any) -> float:
    radius = _plain(given, "radius")
    if not isinstance(radius, float) or not 0 <= radius < math.inf:
        raise InputError(f"The radius must be a finite number, 0 or more, not {given}.")
    return radius


def _plain(values: Any, name: str) -> Any:
    """Copy a number or array into floats and nested tuples, which compare and hash."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, list | tuple):
        return tuple(_plain(value, name) for value in values)
    try:
        return float(values)
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold numbers, not {values!r}.") from None


def _listed(values: Any) -> Any:
    if isinstance(values, tuple):
        return [_listed(value) for value in values]
    return values if values is None or math.isfinite(values) else str(values)


def _checked_box(box: Any) -> tuple[Any, Any]:
    ends = _plain(box, "box=")
    try:
        low, high = ends
        ordered = bool((_exact(low) <= _exact(high)).all())
    except (TypeError, ValueError, RuntimeError):
        ordered = False
    if not ordered:
        raise InputError(f"box= must be (low, high) with low ≤ high, or None; got {box!r}.")
    return low, high
