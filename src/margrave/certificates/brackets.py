"""Find, to 2%, the radius at which a verifier stops proving each example. Nothing here proves."""

import math

import torch
from torch import Tensor

PRECISION = 1.02
# What a bound takes from a margin is first supposed to grow as this power of the radius. Beyond the
# largest provable radius it grows faster, as ever more units become unstable.
FIRST_POWER, FAILING_POWER, LEAST_POWER, MOST_POWER = 1.5, 3.0, 0.5, 20.0
# After a proof below a failure, the next trial goes at least this share of the way between them.
LEAST_ADVANCE = 0.35
LONGEST_STEP, NEAR_MISS, CLEAR_PROOF = 30.0, 1.1, 0.95


class Brackets:
    """For each example, a radius ``low`` that is proved and a radius ``high`` that is too large.

    A trial also tells its loss: the share of the margin that the bound took, which passes 1
    between the two. The next trial follows the secant of the loss, on logarithmic scales.
    No trial goes beyond ``ceilings``. With ``whole``, all trials are whole numbers. Losses that
    are ``linear`` grow almost in proportion to the radius, so a near miss also rules out most of
    the way down to the next guess.
    """

    def __init__(
        self, low: Tensor, guesses: Tensor, ceilings: Tensor, *, whole: bool, linear: bool
    ) -> None:
        self.low, self.guesses, self.ceilings = low.clone(), guesses.clone(), ceilings
        self.whole, self.linear = whole, linear
        self.high = torch.full_like(low, math.inf)
        self._radii, self._losses = torch.full_like(low, math.nan), torch.full_like(low, math.nan)
        # The number of trials in a row that were proved or, if it is negative, that failed.
        self._streaks = torch.zeros_like(low)

    @property
    def unfinished(self) -> Tensor:
        return (self._above(self.low) < self.high * (1 - 1e-9)) & (self.low < self.ceilings)

    def trials(self) -> Tensor:
        """Aim a little below each guess, so that the next trial can close the bracket."""
        trials, below = self.guesses / math.sqrt(PRECISION), self.high / PRECISION
        if self.whole:
            trials, below = self.guesses.floor(), below.ceil().minimum(self.high.ceil() - 1)
        return trials.minimum(below).maximum(self._above(self.low)).minimum(self.ceilings)

    def record(self, rows: Tensor, radii: Tensor, proved: Tensor, losses: Tensor) -> None:
        low, high = radii.where(proved, self.low[rows]), self.high[rows].where(proved, radii)
        streaks = self._streaks[rows]
        streaks = torch.where(proved, streaks.clamp(min=0) + 1, streaks.clamp(max=0) - 1)
        streaks = streaks.masked_fill(proved & (losses < CLEAR_PROOF) & high.isinf(), 1)
        losses = losses.clamp(1e-30, 1e30)
        powers = (losses / self._losses[rows]).log() / (radii / self._radii[rows]).log()
        first = torch.where(proved, FIRST_POWER, FAILING_POWER)
        powers = powers.where(~powers.isnan(), first).clamp(LEAST_POWER, MOST_POWER)
        if self.linear:
            near = ~proved & (losses < NEAR_MISS)
            high = high.where(~near, radii / losses ** (1 / FIRST_POWER))
            powers = powers.clamp(min=1).where(streaks < -1, 1)
        steps = (losses.log() / powers).abs()
        # A verifier that stops once it has its proof reports a loss near 1, however much is left.
        # So the steps of a streak at least double.
        doublings = streaks.abs() - 2 * high.isfinite()
        steps = steps.maximum(math.log(PRECISION) * 2**doublings).clamp(max=math.log(LONGEST_STEP))
        guesses = radii * steps.where(proved, -steps).exp()
        if not self.linear:
            advanced = (low * (high / low) ** LEAST_ADVANCE).where(proved & high.isfinite(), 0)
            guesses = guesses.maximum(advanced)
        astray = (guesses >= high) | ((guesses <= low) & self._radii[rows].isfinite())
        self.guesses[rows] = guesses.where(~astray, (low * high).sqrt())
        self.low[rows], self.high[rows], self._streaks[rows] = low, high, streaks
        self._radii[rows], self._losses[rows] = radii, losses

    def _above(self, radii: Tensor) -> Tensor:
        """Return the next radius that is worth a trial."""
        if self.whole:
            return (radii * PRECISION).floor().maximum(radii.floor() + 1)
        return radii * PRECISION
