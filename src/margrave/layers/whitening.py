"""Inverse Cholesky factors of ``G = W*W + λI``, for a kernel's symbol W at each frequency."""

import torch
from torch import Tensor

from margrave.layers.orthogonalizers import factor_without_waiting, identity_like, ridge
from margrave.layers.spectra import bands, tap_phases

LARGEST_DIRECT_FACTOR = 16


def kernel_ridge(kernel: Tensor) -> Tensor:
    # One ridge from the whole kernel: a ridge per frequency would sink below the rounding
    # error of G wherever the symbol nearly vanishes.
    return ridge(kernel.detach().square().sum() / kernel.shape[1])


def whiteners(kernel: Tensor, frequencies: Tensor) -> tuple[Tensor, bool]:
    """Return C⁻¹ at each frequency, where CC* = G, and whether a factorisation failed."""
    rank, span = kernel.shape[1], 2 * kernel.shape[2] - 1
    shifts = _autocorrelation(kernel)
    even, odd = (shifts + shifts.mT).flatten(1), (shifts - shifts.mT).flatten(1)
    phases = tap_phases(frequencies, span, kernel)[:, span**2 // 2 :]

    def gram(band: slice) -> Tensor:
        flat = torch.complex(phases[band].real @ even, phases[band].imag @ odd)
        return flat.view(-1, rank, rank)

    if not kernel.is_cpu:
        factor = factor_without_waiting(gram(slice(None)), kernel_ridge(kernel))[0]
        return torch.linalg.solve_triangular(factor, identity_like(factor), upper=False), False
    inverses = phases.new_zeros(len(phases), rank, rank)
    failures = [_invert_factor(gram(band), inverses[band]) for band in bands(inverses)]
    return inverses, bool(torch.stack(failures).any())


def _autocorrelation(kernel: Tensor) -> Tensor:
    """Return G's taps from the centre on, the centre halved. The shift -τ has τ's transpose."""
    rank, size = kernel.shape[1:3]
    taps = kernel.flatten(2).permute(2, 0, 1).contiguous()
    span = 2 * size - 1
    side = torch.arange(size, device=kernel.device)
    places = (span * side[:, None] + side).flatten()
    shifts = kernel.new_zeros(span**2 // 2 + 1, rank, rank)
    for tap in range(size**2):
        later = taps[tap:]
        products = torch.bmm(taps[tap].T.expand(len(later), -1, -1), later)
        shifts.index_add_(0, places[tap:] - places[tap], products)
    shifts[0].diagonal().add_(kernel_ridge(kernel))
    shifts[0] /= 2
    return shifts


def _invert_factor(gram: Tensor, inverse: Tensor) -> Tensor:
    """Write C⁻¹ into the zeros of ``inverse``, where CC* is ``gram``; return whether it failed.

    It recurses on halves, because batched products use the cores far better than LAPACK does.
    """
    size = gram.shape[-1]
    if size <= LARGEST_DIRECT_FACTOR:
        factor, failures = torch.linalg.cholesky_ex(gram)
        inverse.copy_(torch.linalg.solve_triangular(factor, identity_like(gram), upper=False))
        return failures.any()
    top, bottom = slice(size // 2), slice(size // 2, None)
    failed = _invert_factor(gram[:, top, top], inverse[:, top, top])
    corner = inverse[:, top, top] @ gram[:, top, bottom]
    adjoint = corner.mH.resolve_conj()
    remainder = torch.baddbmm(gram[:, bottom, bottom], adjoint, corner, alpha=-1)
    failed |= _invert_factor(remainder, inverse[:, bottom, bottom])
    torch.neg(
        inverse[:, bottom, bottom] @ adjoint @ inverse[:, top, top], out=inverse[:, bottom, top]
    )
    return failed
