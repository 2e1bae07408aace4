"""Maps from free matrices to ones of norm at most 1, for real or complex batches.

They know nothing of layers, so dense and Fourier layers share them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from margrave.layers.autodiff import is_plain_backward, is_transformed

# The same in every float type and mode, so that casting a layer does not change its function.
RIDGE = 1e-5


def ridge(energy: Tensor) -> Tensor:
    """Return the λ to add to a Gram matrix whose diagonal averages ``energy``, as a constant.

    It lets weights be rank-deficient or zero, and only ever contracts a layer.
    """
    return RIDGE * energy.detach() + 1e-30


def identity_like(square: Tensor) -> Tensor:
    return torch.eye(square.shape[-1], dtype=square.dtype, device=square.device)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def orthonormal_rows(wide: Tensor, shift: Tensor) -> Tensor:
    """Return ``C⁻¹A``, where ``CC* = AA* + λI`` is a Cholesky factorisation and λ is ``shift``."""
    if not is_transformed():
        return _OrthonormalRows.apply(wide, shift)
    return _differentiable_rows(wide, shift)


def factor_without_waiting(gram: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Cholesky factors of Gram matrices that hold the ridge ``shift``, and its new size.

    Rounding can make a float32 factorisation fail. A CPU then tries again in float64, but on a
    GPU the question whether it failed would stall every step. So all are factorised twice, and
    those that failed get a ridge that is larger than any rounding.
    """
    factor, failures = torch.linalg.cholesky_ex(gram)
    if gram.dtype.to_real() == torch.float64:
        return factor, shift
    extra = (failures > 0)[..., None, None] * (shift * max(gram.shape[-1], 64))
    return torch.linalg.cholesky_ex(gram + extra * identity_like(gram))[0], shift + extra


def _gram(wide: Tensor, shift: Tensor) -> Tensor:
    gram = wide @ wide.mH
    return gram + shift * identity_like(gram)


def _differentiable_rows(wide: Tensor, shift: Tensor) -> Tensor:
    exact = widened(wide)
    factor = torch.linalg.cholesky_ex(_gram(exact, shift))[0]
    return torch.linalg.solve_triangular(factor, exact, upper=False).to(wide.dtype)


class _OrthonormalRows(torch.autograd.Function):
    """The same map with a backward pass of two products and one solve."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor, shift: Tensor) -> Tensor:
        if wide.is_cpu:
            factor, failures = torch.linalg.cholesky_ex(_gram(wide, shift))
            if failures.any():
                factor = torch.linalg.cholesky_ex(_gram(widened(wide), shift))[0].to(wide.dtype)
        else:
            factor, shift = factor_without_waiting(_gram(wide, shift), shift)
        # Solving from the right suits the row-major layout, and saves two transposes.
        rows = torch.linalg.solve_triangular(factor.mT, wide.mT, upper=True, left=False).mT
        ctx.save_for_backward(wide, shift, factor, rows)
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        wide, shift, factor, rows = ctx.saved_tensors
        if not is_plain_backward(gradient):
            _, pull_back = torch.func.vjp(lambda free: _differentiable_rows(free, shift), wide)[:2]
            return pull_back(gradient)[0], None
        lower = (gradient @ rows.mH).tril_()
        lower.diagonal(dim1=-2, dim2=-1).mul_(0.5)
        tangent = gradient - (lower + lower.mH) @ rows
        solved = torch.linalg.solve_triangular(factor.conj(), tangent.mT, upper=False, left=False)
        return solved.mT, None


def _either_shape(for_wide: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    @wraps(for_wide)
    def orthogonalize(matrix: Tensor) -> Tensor:
        if matrix.shape[-2] <= matrix.shape[-1]:
            return for_wide(matrix)
        return for_wide(matrix.mT).mT

    return orthogonalize


@_either_shape
def cholesky(matrix: Tensor) -> Tensor:
    """Orthonormalise the rows in order, as Gram-Schmidt would (Hu et al., ICLR 2024)."""
    energy = matrix.detach().abs().square().mean() * matrix.shape[-1]
    return orthonormal_rows(matrix, ridge(energy))


@_either_shape
def cayley(matrix: Tensor) -> Tensor:
    """Apply the Cayley transform, extended to oblong matrices (Trockman and Kolter, ICLR 2021)."""
    square, rest = matrix.tensor_split([matrix.shape[-2]], -1)
    skew = square - square.mH + rest @ rest.mH
    identity = identity_like(skew)
    # I + skew is never singular, and checking that would make a GPU wait.
    return torch.linalg.solve_ex(identity + skew, torch.cat([identity - skew, -2 * rest], -1))[0]


@_either_shape
def lot(matrix: Tensor) -> Tensor:
    """Approach ``(AA*)^(-1/2) A`` from below by ten Newton steps (Xu et al., NeurIPS 2022)."""
    gram = matrix @ matrix.mH
    identity = identity_like(gram)
    gram = gram + 1e-4 * identity
    size = torch.linalg.matrix_norm(gram, keepdim=True) + 1e-4
    root, inverse_root = gram / size, identity
    for _ in range(10):
        correction = (3 * identity - inverse_root @ root) / 2
        root, inverse_root = root @ correction, correction @ inverse_root
    return inverse_root @ matrix / size.sqrt()
