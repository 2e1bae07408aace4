"""A semidefinite bound for l2 threats, on the few neurons that can change sign.

Linear bounds let every unstable neuron take its worst value at once, which an l2 ball cannot
afford. Here all the stable neurons are multiplied out. Each unstable p = ReLU(z) obeys
p(p - z) = 0, p ≥ 0 and p ≥ z, so for multipliers Λ, α ≥ 0, β ≥ 0 and λ ≥ 0 the target is at least

    min  target + Σ Λ p(p - z) - α·p - β·(p - z) + λ(‖ξ‖² - 1),

a quadratic in u = (ξ, y): the input's change and the changes of the p. The box is not used.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from margrave.graph.rounding import gamma, lengths
from margrave.proofs.crown.crown import CROWN
from margrave.proofs.crown.relaxed import RelaxedNetwork
from margrave.proofs.placing import CPU, moved
from margrave.proofs.sdp.reduction import Problem, reduced

# A step takes a time of k³ for k neurons, so a larger budget of steps admits more of them.
NEURONS_PER_STEP = 25


@dataclass(frozen=True)
class _Point:
    """The Lagrangian ``uᵀHu + r·u + constant`` at the multipliers (Λ, α, β, λ), with H = CCᵀ."""

    problem: Problem
    multipliers: Tensor
    matrix: Tensor
    factor: Tensor
    linear: Tensor
    constant: Tensor

    @classmethod
    def at(cls, problem: Problem, multipliers: Tensor) -> "_Point | None":
        k = len(problem.p0)
        big, alpha, beta, ball = multipliers.split([k, k, k, 1])
        if not ((multipliers[k:] > 0).all() and multipliers.isfinite().all()):
            return None
        on_ball = torch.eye(k + 1, 2 * k + 1, device=ball.device) * ball
        half = torch.cat([on_ball, big[:, None] * problem.gaps]) / 2
        matrix = half + half.T
        factor, failed = torch.linalg.cholesky_ex(matrix)
        linear = problem.target + (big * problem.p0 - beta) @ problem.gaps
        linear[k + 1 :] += big * problem.q0 - alpha
        constant = -(alpha @ problem.p0 + beta @ problem.q0 + ball[0])
        return None if failed else cls(problem, multipliers, matrix, factor, linear, constant)

    @cached_property
    def minimiser(self) -> Tensor:
        return -torch.cholesky_solve(self.linear[:, None], self.factor)[:, 0] / 2

    @property
    def value(self) -> float:
        return float(self.constant + self.linear @ self.minimiser / 2)

    def merit(self, weight: float) -> float:
        signed = self.multipliers[len(self.problem.p0) : -1]
        return self.value + weight * float(
            2 * self.factor.diagonal().log().sum() + signed.log().sum()
        )

    def newton(self, weight: float, aim: float) -> Tensor:
        """Return Newton's step from the barrier's present ``weight`` to the optimum for ``aim``."""
        gaps, u, k = self.problem.gaps, self.minimiser, len(self.problem.p0)
        xi, p, q = u[: k + 1], u[k + 1 :] + self.problem.p0, gaps @ u + self.problem.q0
        inverse = torch.cholesky_inverse(self.factor)
        of_q = gaps @ inverse
        xx, px, qx = inverse[: k + 1, : k + 1], inverse[k + 1 :, : k + 1], of_q[:, : k + 1]
        pp, qp, qq = inverse[k + 1 :, k + 1 :], of_q[:, k + 1 :], of_q @ gaps.T
        signed = self.multipliers[k:-1]
        ball = xi @ xi - 1 + aim * xx.trace()
        slope = torch.cat(
            [p * q + aim * qp.diagonal(), aim / signed - torch.cat([p, q]), ball[None]]
        )
        # J H⁻¹ Jᵀ / 2, J being the constraints' gradients; first J H⁻¹ along p, q and ξ.
        along = torch.cat(
            [
                torch.cat([pp, qp.T, 2 * px @ xi[:, None]], 1),
                torch.cat([qp, qq, 2 * qx @ xi[:, None]], 1),
            ]
        )
        along = torch.cat([along, torch.cat([along[:, -1], (4 * xi @ xx @ xi)[None]])[None]])
        for _ in range(2):
            mixed = q[:, None] * along[:k] + p[:, None] * along[k : 2 * k]
            along = torch.cat([mixed, -along[: 2 * k], along[2 * k :]]).T
        curvature = along / 2
        curvature[:k, :k] += weight / 2 * (pp * qq + qp * qp.T)
        curvature[-1, :k] += weight * (px * qx).sum(1)
        curvature[-1, -1] += weight * xx.square().sum()
        curvature.diagonal()[k:-1] += weight / signed**2
        factor = torch.linalg.cholesky_ex(curvature)[0]  # It reads the lower triangle only.
        return torch.cholesky_solve(slope[:, None], factor)[:, 0]

    def proved(self) -> float:
        """Expand around the computed minimiser. The factor shows that H is all but definite."""
        problem, u, k = self.problem, self.minimiser, len(self.problem.p0)
        big, alpha, beta, ball = self.multipliers.abs().split([k, k, k, 1])
        distance = lengths(u) + (k + 1) ** 0.5
        slope = 2 * self.matrix @ u + self.linear
        value = self.constant + self.linear @ u + u @ self.matrix @ u
        rows = 1 + lengths(problem.gaps)
        size = lengths(problem.target) + (big + beta) @ rows + alpha.sum() + (k + 1) * ball[0]
        rounding = 16 * gamma(4 * k + 32) * size * (1 + distance) ** 2
        return float(
            value - lengths(slope) * distance - (2 * big + beta) @ problem.errors - rounding
        )


class Semidefinite(CROWN):
    name = "semidefinite"

    def search(
        self, network: RelaxedNetwork, rows: Tensor, needed: Tensor, device: torch.device = CPU
    ) -> Tensor:
        """Seek each row's multipliers on ``device``, and confirm their bound on the CPU."""
        bounds = torch.full_like(needed, -torch.inf)
        for example, goal in enumerate(needed.tolist()):
            posed = reduced(network.take([example]), rows[example], NEURONS_PER_STEP * self.steps)
            if posed is None:
                continue
            problem, unit, error = posed
            point = _search(moved(problem, device), (goal + error) / unit, self.steps)
            if point and device.type != "cpu":
                point = _Point.at(problem, point.multipliers.cpu())
            if point:
                bound = point.proved() * unit
                bounds[example] = bound - 1e-9 * abs(bound) - error
        return bounds


def _search(problem: Problem, goal: float, steps: int) -> _Point | None:
    k, point = len(problem.p0), _start(problem)
    if point is None:
        return None
    # A barrier of this weight keeps H definite. The weight falls as fast as Newton can follow.
    weight, share = float(point.multipliers[-1]) / k, 0.6
    for _ in range(steps):
        aim = weight * share
        trial, length = _along(point, point.newton(weight, aim), aim)
        if not length:
            break
        point, weight = trial, weight + length * (aim - weight)
        share = 0.4 if length == 1 else 0.6 if length > 0.3 else 1.0
        # Near the central path the best bound is about 4k weights above this one.
        lost = length == 1 and point.value + 5 * k * weight < goal
        if lost or point.value > goal + 1e-4 * abs(goal):
            break
    return point


def _start(problem: Problem) -> _Point | None:
    """Find multipliers well inside the feasible set, with Λ as large as each neuron's influence."""
    k = len(problem.p0)
    coupling = (problem.gaps[:, k + 1 :] - torch.eye(k, device=problem.gaps.device)).square()
    for attempt in range(1, 40):
        ball = 2.0 ** (attempt / 2)
        own = problem.target[k + 1 :].abs() + ball / k
        big = own
        for _ in range(problem.depth):
            big = own + ball / 2 * (big.square() @ coupling).sqrt()
        rest = own.new_tensor([ball / k] * (2 * k) + [ball])
        if _Point.at(problem, torch.cat([1.5 * big, rest])):
            return _Point.at(problem, torch.cat([big, rest]))
    return None


def _along(point: _Point, step: Tensor, weight: float) -> tuple[_Point, float]:
    """Shorten the step while that helps: one that ends near the boundary would jam the next."""
    best, highest = (point, 0.0), point.merit(weight)
    for length in (0.6**i for i in range(20)):
        trial = _Point.at(point.problem, point.multipliers + length * step)
        if trial and trial.merit(weight) > highest:
            best, highest = (trial, length), trial.merit(weight)
        elif best[1]:
            break
    return best
