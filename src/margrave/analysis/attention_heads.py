"""Softmax self-attention as a formula, and a local Lipschitz bound for it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from margrave.core.tensors import singular_values


@dataclass(frozen=True)
class Heads:
    """The map from tokens (..., N, D) to ``Σ_j P_ij v_j`` for each head, (..., H, N, d).

    ``weights`` holds (H, d, D) and ``biases`` (H, d) tensors under "q", "k" and "v".
    ``P = softmax(scale · q_i·k_j + mask)``, for a mask that does not depend on the tokens.
    """

    weights: dict[str, Tensor]
    biases: dict[str, Tensor]
    scale: float
    mask: Tensor | float = 0.0

    def __call__(self, tokens: Tensor) -> Tensor:
        q, k, v = self._project(tokens)
        return self._mixing(q, k) @ v

    def probabilities(self, tokens: Tensor) -> Tensor:
        return self._mixing(*self._project(tokens)[:2])

    @cached_property
    def norms(self) -> dict[str, Tensor]:
        return {role: spectral_norms(weight) for role, weight in self.weights.items()}

    def local_bound(self, tokens: Tensor, radius: float = 0.0) -> Tensor:
        """Bound each head's slope, Frobenius norm in and out, within ``radius`` of the tokens.

        ``L = √κ (σ_V + c ρ_V R_Q σ_K) + c ρ_V ρ_K σ_Q``, with κ the largest column sum of P,
        R_Q the longest query, and ρ the largest distance of a key or value from their mean.
        docs/specformer.md has the proof. The result has the shape (..., H).
        """
        q, k, v = self._project(tokens)
        c, (sigma_q, sigma_k, sigma_v) = abs(self.scale), (self.norms[role] for role in "qkv")
        kappa = self._mixing(q, k).sum(-2).amax(-1)
        r_q = q.norm(dim=-1).amax(-1)
        rho_k, rho_v = ((x - x.mean(-2, keepdim=True)).norm(dim=-1).amax(-1) for x in (k, v))
        # No centred logit moves further than this, so no probability grows beyond exp(2 drift).
        drift = c * radius * (r_q * sigma_k + rho_k * sigma_q + sigma_q * sigma_k * radius)
        kappa = (kappa * (2 * drift).exp()).clamp(max=tokens.shape[-2])
        r_q = r_q + sigma_q * radius
        rho_k = rho_k + sigma_k * radius
        rho_v = rho_v + sigma_v * radius
        return kappa.sqrt() * (sigma_v + c * rho_v * r_q * sigma_k) + c * rho_v * rho_k * sigma_q

    def _project(self, tokens: Tensor) -> tuple[Tensor, ...]:
        def project(role: str) -> Tensor:
            weight = self.weights[role]
            bias = self.biases[role].flatten() if role in self.biases else None
            flat = torch.nn.functional.linear(tokens, weight.flatten(0, 1), bias)
            return flat.unflatten(-1, weight.shape[:2]).transpose(-3, -2)

        return tuple(map(project, "qkv"))

    def _mixing(self, q: Tensor, k: Tensor) -> Tensor:
        return (self.scale * q @ k.mT + self.mask).softmax(-1)


def spectral_norms(matrices: Tensor) -> Tensor:
    return singular_values(matrices)[..., 0].to(matrices)
