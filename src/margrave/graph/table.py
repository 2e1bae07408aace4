"""The one table of PyTorch's operators, read by the capture and by training's recorder.

Each operator belongs to a family. A tracer has one rule for each family, so a name that is added
here gains both a bound and an estimate. Any other operator is refused.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from margrave.graph import elementwise
from margrave.graph.operators import Curve, Kink

Rule = TypeVar("Rule")


@dataclass(frozen=True)
class Facts:
    """``is_aten`` is false for a Python function, which the capture sees under other names.

    An element-wise operator has ``describe``. It takes the operator's settings, with ATen's names
    and order, and returns its function, slopes and turning points, or raises ``Refusal``.
    """

    family: str
    is_aten: bool = True
    describe: Callable[..., Kink | Curve] | None = None

    def defaults(self) -> dict[str, Any]:
        """Return the settings that ``describe`` takes, in order."""
        parameters = inspect.signature(self.describe).parameters if self.describe else {}
        return {name: each.default for name, each in parameters.items()}


OPERATORS = {
    name: Facts("elementwise", describe=describe) for name, describe in elementwise.BY_NAME.items()
}


def names_in(*families: str) -> set[str]:
    return {name for name, facts in OPERATORS.items() if facts.family in families}


def registering(rules: dict[str, Rule], *families: str) -> Callable[[Rule], Rule]:
    """Return a decorator that makes a function a tracer's rule for the ``families``."""

    def register(function: Rule) -> Rule:
        rules.update(dict.fromkeys(families, function))
        return function

    return register


def _family(family: str, aten: str, python: str = "") -> None:
    OPERATORS.update(dict.fromkeys(aten.split(), Facts(family)))
    OPERATORS.update(dict.fromkeys(python.split(), Facts(family, is_aten=False)))


def _each_rank(names: str) -> str:
    return " ".join(name.replace("Nd", f"{n}d") for name in names.split() for n in (1, 2, 3))


# These copy entries and compute nothing.
_family(
    "identity",
    "alias clone contiguous detach lift_fresh_copy positive to _to_copy type_as",
    python="data double float type",
)
_family(
    "dropout",
    "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout",
    python=_each_rank("dropoutNd"),
)
_family("reshape", "_unsafe_view flatten ravel reshape squeeze unflatten unsqueeze view")
_family("reshape", "reshape_as view_as")
_family("permutation", "permute transpose swapaxes swapdims movedim moveaxis t mT numpy_T", "T")
_family("permutation", "flip fliplr roll rot90 pixel_shuffle pixel_unshuffle channel_shuffle")
_family("selection", "chunk narrow select slice split split_with_sizes tensor_split unbind")
_family("selection", "diagonal im2col index index_select tril triu unfold", python="getitem")
_family("selection", "repeat repeat_interleave tile")
_family("selection", _each_rank("reflection_padNd replication_padNd"))
_family("selection", _each_rank("upsample_nearestNd _upsample_nearest_exactNd"))
_family("broadcast", "broadcast_to expand expand_as gather")
_family("concatenation", "cat concat concatenate hstack stack")
_family("pad", "pad constant_pad_nd")
_family("overwrite", "copy fill index_put masked_fill select_scatter slice_scatter where")
_family("shape", "empty_like full_like ones_like zeros_like sym_numel sym_size")
_family("shape", "new_empty new_full new_ones new_zeros")

# These are affine while their other operands are fixed.
_family("add", "add sub subtract rsub", python="radd iadd isub")
_family("negation", "neg negative")
_family("multiply", "mul multiply", python="rmul imul")
_family("divide", "div divide true_divide", python="truediv itruediv idiv")
_family("sum", "sum mean")
_family("batch_norm", "batch_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit")
_family("batch_norm", "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional")
_family("linear", "linear")
_family("matmul", "matmul mm mv")
_family("addmm", "addmm")
_family("bmm", "bmm baddbmm")
_family("einsum", "einsum")
_family("convolution", "convolution _convolution " + _each_rank("convNd conv_transposeNd"))
_family("fourier", "margrave::fourier_reflect margrave::fourier_multiply")
_family("resample", _each_rank("avg_poolNd adaptive_avg_poolNd _adaptive_avg_poolNd"))
_family("resample", "upsample_linear1d upsample_bilinear2d upsample_trilinear3d", "interpolate")
_family("resample", "upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa")

# These are not affine, and have weights or act on several entries at once.
_family("prelu", "prelu")
_family("clamp", "clamp clip clamp_min clamp_max hardtanh")
_family("maximum", "maximum minimum")
_family("extreme", "max min amax amin")
_family("sort", "sort")
_family("softmax", "softmax _softmax log_softmax _log_softmax")
_family("max_pool", _each_rank("max_poolNd max_poolNd_with_indices adaptive_max_poolNd"))
_family("lp_pool", "", python=_each_rank("lp_poolNd"))
_family("norm", "linalg_vector_norm")

# The recorder's names for a written-out activation, and for modules that describe themselves.
_family("gate", "", python="gated")
_family("marked", "", python="nonexpansive affine_map")
