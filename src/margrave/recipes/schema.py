"""The tables of a recipe. Keys that belong to a model, term, attack or optimizer are its own."""

import math
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from margrave.core.settings import Strict, with_fractions
from margrave.data.augmentation import Augmentation
from margrave.recipes.overrides import flattened
from margrave.recipes.smoothing import SmoothingTable
from margrave.threats.rules import amount_and_share
from margrave.threats.threat import Effort, Norm
from margrave.training.settings import Settings

VERSION = 1

Radius = NonNegativeFloat
_End = Annotated[float, Field(allow_inf_nan=True)]


def _worded_box(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return with_fractions(validate, value)
    except ValidationError:
        raise ValueError('give [low, high], such as [0, 255], or "none" for no limits') from None


# Each end is a number, or a list with one for each channel or column.
Box = Annotated[
    Literal["none"] | tuple[_End | list[_End], _End | list[_End]], WrapValidator(_worded_box)
]


def _limit(limit: float | str) -> float | str:
    """Keep a share as text, and spell infinity as text too, which JSON can hold."""
    try:
        amount = amount_and_share(limit)[0]
    except ValueError:
        raise ValueError('give an amount, or a share such as "-10%"') from None
    if isinstance(limit, str) and "%" in limit:
        return limit.strip()
    return amount if math.isfinite(amount) else str(amount)


def _by_whole_names(table: Any) -> Any:
    """The dots in a column's name have made nested tables of it."""
    return flattened(table) if isinstance(table, dict) else table


_Limit = Annotated[_End | str, AfterValidator(_limit)]


class Open(Strict):
    """A table whose further keys are the keyword-only arguments of a definition."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Named(Open):
    name: str


class GeneratedTable(Strict):
    source: str
    share: Annotated[float, Field(gt=0, lt=1)]
    augment: Augmentation = Augmentation()


class DataTable(Open):
    source: str
    augment: Augmentation = Augmentation()
    generated: GeneratedTable | None = None


class ModelTable(Open):
    name: str = "bronet"
    low_rank: dict[str, Any] | None = None


class PretrainedTable(Strict):
    """The trained model that a run starts from, as --model, --weights, --mean and --std give it."""

    source: str
    weights: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    size: PositiveInt | None = None


class ColumnKeys(Strict):
    """The keys of ``[threat]`` that speak of columns or channels."""

    frozen: list[str | int] | None = None
    scale: Annotated[dict[str, PositiveFloat] | None, BeforeValidator(_by_whole_names)] = None
    limits: Annotated[dict[str, tuple[_Limit, _Limit]] | None, BeforeValidator(_by_whole_names)] = (
        None
    )
    categories: NonNegativeInt | None = None

    @property
    def are_given(self) -> bool:
        return any(getattr(self, key) is not None for key in ColumnKeys.model_fields)


class ThreatTable(ColumnKeys):
    norm: Norm = "l2"
    radius: Radius
    box: Box | None = None


class ObjectiveTable(Strict):
    terms: dict[str, dict[str, Any]] = Field(default_factory=dict)
    adversary: Named | None = None
    power_iterations: PositiveInt = 1


class OptimizerTable(Open):
    name: str = "adam"


class TrainTable(Settings):
    init: str | None = None


class JudgementTable(Strict):
    effort: Effort = "default"
    limit: PositiveInt | None = None


class AuditTable(JudgementTable):
    attacks: list[str] | None = None


class CertifyTable(JudgementTable):
    level: Literal[1, 2] = 1


class Recipe(Strict):
    version: int = VERSION
    plugins: list[str] | None = None
    data: DataTable
    model: ModelTable = ModelTable()
    pretrained: PretrainedTable | None = None
    threat: ThreatTable
    objective: ObjectiveTable = ObjectiveTable()
    optimizer: OptimizerTable = OptimizerTable()
    train: TrainTable = TrainTable()
    smoothing: SmoothingTable | None = None
    certify: CertifyTable = CertifyTable()
    audit: AuditTable = AuditTable()

    def values(self) -> dict[str, Any]:
        """Return the recipe as TOML values, with its defaults written out."""
        values = self.model_dump(mode="json", exclude_none=True)
        if isinstance(self.threat.box, tuple):
            values["threat"]["box"] = list(self.threat.box)  # JSON would lose an infinite end.
        if self.pretrained:  # Of [model], only the conversion to low rank applies.
            values["model"] = {k: v for k, v in values["model"].items() if k == "low_rank"}
        return values
