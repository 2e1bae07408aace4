"""The operators of ai.onnx.ml that scikit-learn's linear models and pipelines are written in."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.models.foreign.onnx.table import ML, Flag, expect, operator

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC"]


def _as_float32(x: Tensor) -> Tensor:
    """These operators give float32, whatever they take."""
    return x if x.dtype == torch.float32 else x.float()


@operator(f"{ML}.Scaler")
def scaler(x: Tensor, *, offset: Tensor, scale: Tensor) -> Tensor:
    return _as_float32((x - offset) * scale)


@operator(f"{ML}.Normalizer")
def normalizer(x: Tensor, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Tensor:
    expect("the number of axes", x.ndim, 1, 2)
    x = _as_float32(x)
    if norm == "MAX":
        size = x.amax(-1, keepdim=True)
    else:
        size = torch.linalg.vector_norm(x, 1 if norm == "L1" else 2, -1, keepdim=True)
    return x / size.where(size != 0, 1)


@operator(f"{ML}.ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    rows = x if x.ndim > 1 else x[None]
    return rows.index_select(-1, indices.flatten())


@operator(f"{ML}.Binarizer")
def binarizer(x: Tensor, threshold: float = 0.0) -> Tensor:
    return (x > threshold).to(x.dtype)


@operator(f"{ML}.Imputer")
def imputer(
    x: Tensor, *, imputed_value_floats: Tensor, replaced_value_float: float = 0.0
) -> Tensor:
    missing = x.isnan() if math.isnan(replaced_value_float) else x == replaced_value_float
    return torch.where(missing, imputed_value_floats, x)


@operator(f"{ML}.LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Tensor,
    intercepts: Tensor | None = None,
    post_transform: Literal["NONE"] = "NONE",
    targets: int = 1,
) -> Tensor:
    expect("the number of axes", x.ndim, 2)
    return F.linear(_as_float32(x), coefficients.view(targets, -1), intercepts)


@operator(f"{ML}.LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Tensor,
    intercepts: Tensor | None = None,
    classlabels_ints: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    multi_class: Flag = 0,
    post_transform: Transform = "NONE",
) -> tuple[None, Tensor]:
    """Return only the scores. ``multi_class`` says how they were fitted, and changes nothing."""
    classes = len(classlabels_ints or classlabels_strings or ())
    # Runtimes differ on how they make two scores of one row.
    expect("the number of coefficients", len(coefficients), classes * x.shape[-1])
    scores = linear_regressor(x, coefficients=coefficients, intercepts=intercepts, targets=classes)
    if post_transform == "NONE":
        return None, scores
    return None, scores.softmax(1) if post_transform == "SOFTMAX" else scores.sigmoid()
