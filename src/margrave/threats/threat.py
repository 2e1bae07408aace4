"""What an attacker may do to an input."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import AfterValidator, TypeAdapter
from torch import Tensor

from margrave.core.errors import InputError, UnboundedError, unknown
from margrave.core.text import first_few
from margrave.threats.additive import Additive, Region
from margrave.threats.categories import Swaps, swaps_of
from margrave.threats.constants import exact, listed, plain, tensor_like
from margrave.threats.kind import KINDS, Kind, Provable
from margrave.threats.restricted import RestrictedRegion
from margrave.threats.rules import MOST_NAMED, Rules, whole_steps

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


def unit_name(scale: object, source: ScaleSource | None = "training", norm: str = "l2") -> str:
    """Say what a radius counts in. Of a scale with no known ``source``, nothing is claimed.

    The source is "training" for deviations of the examples that trained the model, "judged" for
    those of the data that it is judged on, and "given" for a scale that the user chose.
    """
    if units := KINDS[norm]().units:
        return units
    return "raw input units" if scale is None else UNIT_NAMES[source or "given"]


def units_of(threat: "Threat", source: ScaleSource | None, usual: str | None = None) -> str:
    """Name a threat's units, with those of single columns. ``usual`` is a stored name for them."""
    usual = usual or unit_name(threat.usual_scale, source, threat.norm)
    own = {bool(rule.unit) for rule in threat.rules.columns if rule.moves} if threat.rules else ()
    if True not in own or threat.kind.units or "own unit" in usual:
        return usual
    return f"a column's own unit, or else {usual}" if False in own else "each column's own unit"


def norm_symbol(norm: str) -> str:
    return norm.replace("inf", "∞")


def box_name(box: Any) -> str:
    """Say where attacked inputs must stay: "inputs stay in [0, 1]", or that no box limits them."""
    low, high = (exact(end) for end in plain(box or (-math.inf, math.inf), "box="))
    if low.isinf().all() and high.isinf().all():
        return "no box limits the inputs"
    span = f"[{low.min():.6g}, {high.max():.6g}]"
    if low.min() == low.max() and high.min() == high.max():
        return f"inputs stay in {span}"
    return f"each feature stays in its own range, within {span}"


@dataclass(frozen=True)
class Threat:
    """Any change of size at most ``radius`` that keeps the input inside ``box``.

    ``norm`` names the kind of change: "l1", "l2" and "linf" add a δ whose size is ``‖δ / scale‖``.
    "l0" counts the pixels or features that change. "flow" moves pixels, "recolor" maps colours
    and "wasserstein" carries mass; these three can be attacked but not certified.
    ``box`` is ``(low, high)``, or None for no limits. Its ends and ``scale`` are numbers, or
    arrays that broadcast over one input. For example, ``Threat("linf", 8 / 255)``.
    A scale of 0 freezes a feature. With ``rules=data.columns`` for a table, categories and gaps
    stay as they are, whole numbers stay whole, and what was never negative does not become so.
    """

    norm: Norm
    radius: float
    _: KW_ONLY
    box: tuple[Any, Any] | None = (0.0, 1.0)
    scale: Any = None
    rules: Rules | None = None

    def __post_init__(self) -> None:
        _checked_norm(self.norm)
        object.__setattr__(self, "radius", _checked_radius(self.radius))
        if self.box is not None:
            object.__setattr__(self, "box", _checked_box(self.box))
        if isinstance(self.rules, Mapping):
            object.__setattr__(self, "rules", _rules_reader().validate_python(self.rules))
        elif self.rules is not None and not isinstance(self.rules, Rules):
            rules = Rules.of(self.rules, self.scale)
            object.__setattr__(self, "rules", rules)
            object.__setattr__(self, "scale", rules.scale(1))
        swaps, freezes = self.swaps, False
        if self.scale is not None:
            object.__setattr__(self, "scale", plain(self.scale, "scale="))
            scale = exact(self.scale)
            if not (scale.isfinite() & (scale >= 0)).all():
                raise InputError("Every entry of scale= must be finite, and 0 or more.")
            if not scale.any() and not swaps:
                raise InputError("The threat freezes everything: every entry of scale= is 0.")
            freezes = not scale.all()
        if self.rules and not self.rules.fit(self.scale):
            raise InputError("scale= must be 0 for the frozen and categorical columns of rules=.")
        object.__setattr__(self, "_freezes", freezes)
        self.kind.check(self)

    def __str__(self) -> str:
        return f"{self.norm} {self.radius:.4g}"

    @property
    def kind(self) -> Kind:
        return KINDS[self.norm]()

    @property
    def freezes(self) -> bool:
        """Whether the scale of some feature is 0."""
        return bool(vars(self).get("_freezes"))

    @property
    def is_restricted(self) -> bool:
        """Whether it forbids some changes that lie in the ball and the box."""
        return self.freezes or self.rules is not None

    @property
    def swaps(self) -> Swaps | None:
        """The changes of category that it allows, if any."""
        return swaps_of(self.rules) if self.rules and self.rules.categories else None

    @property
    def usual_scale(self) -> Any:
        """The scale before the rules froze columns or gave them units."""
        return self.rules.usual if self.rules else self.scale

    def stuck_columns(self) -> list[str]:
        """Name the columns of whole numbers in which it is too small for a step of 1."""
        if self.rules is None:
            return []
        units = exact(1.0 if self.scale is None else self.scale)
        units = units.reshape(len(units) if units.ndim else 1, -1).amax(1).expand(self.rules.places)
        farthest = kind.farthest(self.radius) if isinstance(kind := self.kind, Additive) else 0
        reach = whole_steps(farthest * units).tolist()
        return [
            rule.name
            for rule in self.rules.columns
            if rule.whole and rule.moves and not (reach[rule.indices[0]] and rule.allows_a_step)
        ]

    def within_categories(self) -> "Threat":
        """Return the same threat, except that no category may change."""
        other = copy(self)
        object.__setattr__(other, "rules", self.rules and replace(self.rules, categories=0))
        return other

    def l2_stretch(self, shape: tuple[int, ...]) -> float:
        """Return the largest l2 length of a change of size 1. Frozen features add nothing."""
        return self.provable().l2_stretch(self, shape)

    def additive(self) -> Additive:
        """Return the kind, for work that needs the changes to be sums, or refuse."""
        if not isinstance(kind := self.kind, Additive):
            raise InputError(f"This needs a threat that adds a change, unlike {self.norm!r}.")
        return kind

    def provable(self) -> Provable:
        """Return the kind, for a proof or its estimate in training, or refuse."""
        if not isinstance(kind := self.kind, Provable):
            raise UnboundedError(
                f"The threat {self.norm!r} can be attacked but not bounded: an audit measures it, "
                "and adversarial training defends against it."
            )
        return kind

    def region(
        self, inputs: Tensor, radii: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Region:
        """Return the points that an additive threat allows around each input."""
        free = self.additive().region(inputs, self, radii, dtype)
        if not self.is_restricted:
            return free
        if radii is None:
            radii = inputs.new_full((len(inputs),), self.radius, dtype=torch.float64)
        return RestrictedRegion(free, radii.to(inputs.device, torch.float64))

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
        return tensor_like(like, low), tensor_like(like, high)

    def inner_limits(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``limits`` rounded inwards, so that what lies between is exactly in the box."""
        low, high = self.box or (-math.inf, math.inf)
        return tensor_like(like, low, towards=1), tensor_like(like, high, towards=-1)

    def units(self, like: Tensor) -> Tensor:
        """Return the change in each feature that counts as 1."""
        return tensor_like(like, 1.0 if self.scale is None else self.scale)

    def divisors(self, like: Tensor) -> Tensor:
        """Return the units, with a stand-in above 0 for each frozen feature."""
        units = self.units(like)
        if not self.freezes:
            return units
        usual = tensor_like(like, 1.0 if self.usual_scale is None else self.usual_scale)
        return units.where(units > 0, usual.where(usual > 0, 1))

    def scaled(self, changes: Tensor) -> Tensor:
        """Convert changes from the units of the inputs to those of the radius."""
        return changes if self.scale is None else changes / self.divisors(changes)

    def room(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far each number of a float64 batch may fall (≤ 0) and rise, at any radius."""
        far = torch.full_like(inputs, math.inf)
        down, up = self.rules.room(inputs) if self.rules else (-far, far)
        frozen = self.units(inputs) == 0
        return down.masked_fill(frozen, 0), up.masked_fill(frozen, 0)

    def whole(self, inputs: Tensor) -> Tensor:
        """Mark the values that must stay whole numbers."""
        return self.rules.whole(inputs) if self.rules else torch.zeros_like(inputs).bool()

    def permits(self, points: Tensor, inputs: Tensor) -> Tensor:
        """Mark the points that keep to the frozen features and the rules, whatever their size."""
        points, inputs = points.double(), inputs.double()
        (down, up), changes = self.room(inputs), points - inputs
        kept = (down <= changes) & (changes <= up)
        kept = kept & ((points == points.round()) | ~self.whole(inputs))
        if (swaps := self.swaps) is None:
            return kept.flatten(1).all(1)
        return (kept | (swaps.columns(inputs) >= 0)).all(1) & swaps.permit(points, inputs)

    def size(self, changes: Tensor) -> Tensor:
        """Measure a batch of added changes, one number per example; ∞ if a frozen feature moves."""
        return self.additive().size(self, changes.new_zeros(()), changes)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse inputs of this shape if the kind does not apply to them, before any is read."""
        self.kind.check_inputs(self, torch.empty(0, *shape))

    def check(self, inputs: Tensor) -> None:
        """Refuse a batch that is not finite or that the kind, box or scale does not fit."""
        self.kind.check_inputs(self, inputs)
        shape = inputs.shape[1:]
        low, high = self.limits(inputs)
        if self.rules and shape[:1] != (self.rules.places,):
            raise InputError(
                f"The threat's rules are for {self.rules.places} features or channels, which does "
                f"not fit inputs of shape {tuple(shape)}."
            )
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
        box = self.box and [listed(end) for end in self.box]
        record = {"norm": self.norm, "radius": self.radius, "box": box, "scale": listed(self.scale)}
        # The record names stored figures, so a threat without rules has no key for them.
        return record | ({"rules": self.rules.record()} if self.rules else {})

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Threat":
        norm, radius, box, scale = (record[key] for key in ("norm", "radius", "box", "scale"))
        return cls(norm, radius, box=box, scale=scale, rules=record.get("rules"))


@cache
def _rules_reader() -> TypeAdapter[Rules]:
    return TypeAdapter(Rules)


def rules_name(record: Mapping[str, Any]) -> str | None:
    """Say what the threat of this record rules out or allows, besides its ball and its box."""
    threat = Threat.from_record(record)
    if threat.rules is None and threat.freezes:
        return "features of scale 0 are frozen"
    stuck = first_few(threat.stuck_columns(), MOST_NAMED)
    parts = str(threat.rules or ""), stuck and f"no whole step fits in: {stuck}"
    return "; ".join(filter(None, parts)) or None


def _checked_radius(given: Any) -> float:
    radius = plain(given, "radius")
    if not isinstance(radius, float) or not 0 <= radius < math.inf:
        raise InputError(f"The radius must be a finite number, 0 or more, not {given}.")
    return radius


def _checked_box(box: Any) -> tuple[Any, Any]:
    ends = plain(box, "box=")
    try:
        low, high = ends
        ordered = bool((exact(low) <= exact(high)).all())
    except (TypeError, ValueError, RuntimeError):
        ordered = False
    if not ordered:
        raise InputError(f"box= must be (low, high) with low ≤ high, or None; got {box!r}.")
    return low, high
