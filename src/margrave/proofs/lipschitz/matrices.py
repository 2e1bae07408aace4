"""Verified matrix norms. A guess is accepted only when a Cholesky factorisation confirms it.

A completed factorisation of tI - G is exact for a matrix within γ(n + 1) times the trace of the
one given (Rump, "Verification of positive definiteness", BIT 46, 2006).
"""

import math

import torch
from torch import Tensor

from margrave.graph.rounding import UNIT, product, total, up

LARGEST_EIGENSOLVE = 600
ENTRIES_AT_ONCE = 2**21


def spectral_norm(matrices: Tensor) -> float:
    """Bound the largest norm among real ``(..., m, n)`` matrices."""
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    parts = stack.split(max(1, ENTRIES_AT_ONCE // stack[0].numel()))
    return max(_norm(part.double()) for part in parts)


def complex_norm(real: Tensor, imaginary: Tensor) -> float:
    """Bound the largest norm among ``(count, m, n)`` matrices X + iY, as [[X, -Y], [Y, X]]."""
    step = max(1, ENTRIES_AT_ONCE // (4 * real[0].numel()))
    return max(
        spectral_norm(torch.cat([torch.cat([x, -y], 2), torch.cat([y, x], 2)], 1))
        for x, y in zip(real.split(step), imaginary.split(step), strict=True)
    )


def _norm(stack: Tensor) -> float:
    low, high = stack.aminmax()
    largest = max(-float(low), float(high))
    if not 0 < largest < math.inf:
        return 0.0 if largest == 0 else math.inf
    if not 2.0**-200 < largest < 2.0**200:
        # Powers of two scale exactly, and keep the squares clear of overflow and underflow.
        factor = 2.0 ** (200 if largest > 1 else -200)
        return product(_norm(stack / factor), factor)
    wide = stack if stack.shape[1] <= stack.shape[2] else stack.mT
    gram = _gram(wide)
    energy = float(gram.diagonal(dim1=1, dim2=2).sum(1).max())
    return up(math.sqrt(total(top_eigenvalue(gram), 2 * (wide.shape[2] + 2) * UNIT * energy)))


def _gram(wide: Tensor) -> Tensor:
    """Return A Aᵀ, exactly symmetric. Large ones are formed by halves, skipping a mirror image."""
    n = wide.shape[1]
    if n <= 512:
        lower = (wide @ wide.mT).tril()
        return lower + lower.tril(-1).mT
    top, bottom = wide[:, : n // 2], wide[:, n // 2 :]
    corner = bottom @ top.mT
    return torch.cat(
        [torch.cat([_gram(top), corner.mT], 2), torch.cat([corner, _gram(bottom)], 2)], 1
    )


def top_eigenvalue(grams: Tensor) -> float:
    """Bound the eigenvalues of symmetric ``(count, n, n)`` matrices with no negative diagonal."""
    n = grams.shape[1]
    diagonal = grams.diagonal(dim1=1, dim2=2)
    peak = float(diagonal.max())
    if not grams.isfinite().all():
        return math.inf
    # For nearly orthogonal weights the diagonal is already a close guess.
    if n > 64 and float(grams[0].square().sum() - diagonal[0].square().sum()) < 1e-4 * peak**2:
        for guess in (peak * (1 + 2e-6), peak * (1 + 3e-5)):
            if _dominates(guess, grams):
                return _confirmed(guess, n)
    if n <= LARGEST_EIGENSOLVE:
        estimate, excess = float(torch.linalg.eigvalsh(grams).max()), 4 * n * UNIT + 2.0**-40
    else:
        estimate, excess = max(_krylov_guess(gram) for gram in grams), 2.0**-22
    while excess < 1 and estimate > 0:
        if _dominates(estimate * (1 + excess), grams):
            return _confirmed(estimate * (1 + excess), n)
        excess *= 16 if excess < 1e-5 else 4
    return product(float(grams.abs().sum(2).max()), 1 + 2 * n * UNIT)


def _dominates(guess: float, grams: Tensor) -> bool:
    shifted = -grams
    shifted.diagonal(dim1=1, dim2=2).add_(guess)
    factor, failures = torch.linalg.cholesky_ex(shifted)
    return not failures.any() and bool(factor.diagonal(dim1=1, dim2=2).isfinite().all())


def _confirmed(guess: float, n: int) -> float:
    return product(guess, 1 + 2 * (n + 2) ** 2 * UNIT)


def _krylov_guess(gram: Tensor, steps: int = 96) -> float:
    """Guess the top eigenvalue, from below. Nothing rests on the guess."""
    basis = torch.randn(1, len(gram), dtype=gram.dtype, generator=torch.Generator().manual_seed(0))
    basis = basis / basis.norm()
    for _ in range(steps):
        fresh = image = basis[-1] @ gram
        for _ in range(2):
            fresh = fresh - (basis @ fresh) @ basis
        if fresh.norm() <= 1e-10 * image.norm():
            break
        basis = torch.cat([basis, fresh[None] / fresh.norm()])
    return float(torch.linalg.eigvalsh(basis @ gram @ basis.T)[-1])
