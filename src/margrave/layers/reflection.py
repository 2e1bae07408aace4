"""The fast path of the BRO convolution.

At each frequency a row of channels x becomes ``x - 2 a W*``, with ``a = x W G⁻¹``, W the kernel's
symbol and ``G = W*W + λI``. The reflection matrix is never formed, and nothing differentiates
the factorisation: for an incoming gradient u and ``b = u W G⁻¹``,

    ∂x = u - 2 b W*        ∂W = -2 [(x - a W*)* b + (u - b W*)* a]
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from margrave.core.fourier import Window, reflect
from margrave.core.judging import full_precision
from margrave.layers.autodiff import is_plain_backward
from margrave.layers.orthogonalizers import orthonormal_rows, ridge, widened
from margrave.layers.spectra import (
    FastTransform,
    Transform,
    half_spectrum,
    symbols,
    tap_phases,
    transform_for,
)

LARGEST_DIRECT_FACTOR = 32

Watcher = Callable[[slice, Tensor, Tensor], None]


def kernel_ridge(kernel: Tensor) -> Tensor:
    # One ridge from the whole kernel: a ridge per frequency would sink below the rounding
    # error of G wherever the symbol nearly vanishes.
    return ridge(kernel.detach().square().sum() / kernel.shape[1])


def orthonormal_basis(kernel: Tensor, window: Window, weight_type: torch.dtype) -> Tensor:
    """Return the Q of ``core.fourier.reflect`` by operators that differentiate to any order."""
    columns = symbols(widened(kernel), half_spectrum(window.grid))
    basis = orthonormal_rows(columns.mT, kernel_ridge(widened(kernel))).mT
    return torch.view_as_real(basis).to(weight_type, memory_format=torch.contiguous_format)


def gram_matrices(kernel: Tensor, frequencies: Tensor) -> Tensor:
    """Return W*W at every frequency from the kernel's autocorrelation, which has few taps."""
    rank, size = kernel.shape[1:3]
    taps = kernel.flatten(2).permute(2, 0, 1).contiguous()
    span = 2 * size - 1
    places = torch.tensor([span * (tap // size) + tap % size for tap in range(size**2)])
    places = places.to(kernel.device)
    # The shift -τ has the transpose of τ's matrix, so half of the shifts suffice.
    shifts = kernel.new_zeros(span**2 // 2 + 1, rank, rank)
    for tap in range(size**2):
        later = taps[tap:]
        products = torch.bmm(taps[tap].T.expand(len(later), -1, -1), later)
        shifts.index_add_(0, places[tap:] - places[tap], products)
    shifts[0] /= 2
    phases = tap_phases(frequencies, span, kernel)[:, span**2 // 2 :]
    real = phases.real @ (shifts + shifts.mT).flatten(1)
    imaginary = phases.imag @ (shifts - shifts.mT).flatten(1)
    return torch.complex(real, imaginary).view(-1, rank, rank)


def _invert_factor(gram: Tensor, inverse: Tensor) -> Tensor:
    """Write C⁻¹ into the zeros of ``inverse``, where CC* is ``gram``; return whether it failed.

    It recurses on halves, because batched products use the cores far better than LAPACK does.
    """
    size = gram.shape[-1]
    if size <= LARGEST_DIRECT_FACTOR:
        factor, failures = torch.linalg.cholesky_ex(gram)
        identity = torch.eye(size, dtype=gram.dtype, device=gram.device)
        inverse.copy_(torch.linalg.solve_triangular(factor, identity, upper=False))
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


@dataclass(frozen=True, eq=False)
class Reflector:
    """A kernel, prepared for one image size. ``whitener`` is C⁻¹, where CC* = G.

    If ``orthonormal``, ``basis`` is already W C⁻* and examples need no solve; otherwise it is W.
    """

    window: Window
    transform: Transform | FastTransform
    basis: Tensor
    whitener: Tensor
    orthonormal: bool

    @classmethod
    def prepare(
        cls, kernel: Tensor, window: Window, weight_type: torch.dtype, *, orthonormal: bool
    ) -> "Reflector":
        kernel = kernel.detach()
        real_type = torch.promote_types(weight_type, torch.float32)
        transform = transform_for(window, real_type, kernel.device)
        gram = gram_matrices(kernel, transform.frequencies)
        gram.diagonal(dim1=1, dim2=2).add_(kernel_ridge(kernel))
        whitener = torch.zeros_like(gram)
        if _invert_factor(gram, whitener) and kernel.dtype != torch.float64:
            return cls.prepare(widened(kernel), window, weight_type, orthonormal=True)
        basis = symbols(kernel, transform.frequencies)
        if orthonormal:
            basis = basis @ whitener.mH
        complex_type = real_type.to_complex()
        planes = torch.view_as_real(basis.to(complex_type)).flatten(2)
        return cls(window, transform, planes, whitener.to(complex_type), orthonormal)

    def reflect(self, images: Tensor, bias: Tensor | None, watch: Watcher | None) -> Tensor:
        """Reflect the images. ``watch`` sees each band's spectra ``x - a W*`` and its a."""

        def project(band: slice, spectra: Tensor) -> None:
            coefficients = self._coefficients(spectra, band)
            spectra.baddbmm_(coefficients, self.basis[band].mT, alpha=-1)
            if watch:
                watch(band, spectra, coefficients)

        pixels = images.permute(3, 2, 0, 1).contiguous()
        # x - 2 a W* is 2 (x - a W*) - x, and cropping undoes padding, so x stays in pixels.
        outputs = -pixels if bias is None else bias - pixels
        self.transform.filter(pixels, project, outputs)
        return outputs.permute(2, 3, 1, 0)

    def _coefficients(self, spectra: Tensor, band: slice) -> Tensor:
        """Return the rows a, then -ia, as real pairs: one real product then gives a W*."""
        planes = spectra @ self.basis[band]
        of_real, of_imaginary = _as_complex(planes).chunk(2, 1)
        of_real.add_(of_imaginary, alpha=1j)
        if not self.orthonormal:
            # Conjugating the rows is cheaper than conjugating the matrices.
            whitened = of_real.conj_physical() @ self.whitener[band].mT
            of_real.copy_(whitened.conj_physical_() @ self.whitener[band])
        torch.mul(of_real, -1j, out=of_imaginary)
        return planes

    def kernel_gradient(self, of_basis: Tensor, size: int) -> Tensor:
        """Carry ``-∂W / 2``, given as real pairs, back to the kernel's taps."""
        gradient = _as_complex(of_basis)
        if self.orthonormal:
            gradient = gradient @ self.whitener
        phases = -2 * tap_phases(self.transform.frequencies, size, of_basis).mH
        taps = (phases @ gradient.flatten(1)).real
        return taps.view(size, size, *gradient.shape[1:]).permute(2, 3, 0, 1)


def _as_complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.unflatten(-1, (-1, 2)))


class Reflect(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, kernel: Tensor, bias: Tensor | None, reflector: Reflector
    ) -> Tensor:
        # Attacks need only the input's gradient, and so keep nothing of the batch.
        of_batch = [images] if ctx.needs_input_grad[1] else []
        watch = (lambda band, *tensors: of_batch.extend(tensors)) if of_batch else None
        outputs = reflector.reflect(images, bias, watch)
        ctx.reflector = reflector
        ctx.save_for_backward(kernel, *of_batch)
        # Detached, it is no longer a view, so a later layer may change it in place.
        return outputs.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        kernel, *of_batch = ctx.saved_tensors
        of_bias = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        with full_precision(gradient.device):
            gradients = _fast_gradients if is_plain_backward(gradient) else _generic_gradients
            return *gradients(ctx.reflector, gradient, kernel, of_batch), of_bias, None


def _fast_gradients(
    reflector: Reflector, gradient: Tensor, kernel: Tensor, of_batch: list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    if not of_batch:
        return reflector.reflect(gradient, None, None), None
    of_basis, saved = torch.empty_like(reflector.basis), iter(of_batch[1:])

    def accumulate(band: slice, residual: Tensor, coefficients: Tensor) -> None:
        torch.bmm(next(saved).mT, coefficients, out=of_basis[band])
        of_basis[band].baddbmm_(residual.mT, next(saved))

    of_images = reflector.reflect(gradient, None, accumulate)
    return of_images, reflector.kernel_gradient(of_basis, kernel.shape[-1])


def _generic_gradients(
    reflector: Reflector, gradient: Tensor, kernel: Tensor, of_batch: list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    def apply(images: Tensor, kernel: Tensor) -> Tensor:
        basis = orthonormal_basis(kernel, reflector.window, gradient.dtype)
        return reflect(images, basis, reflector.window)

    if not of_batch:
        return apply(gradient, kernel), None
    return torch.func.vjp(apply, of_batch[0], kernel)[1](gradient)
