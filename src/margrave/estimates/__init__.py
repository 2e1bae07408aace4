"""Differentiable, matrix-free estimates of Lipschitz constants, and intervals, for training.

Power iteration approaches a norm from below, and the intervals ignore rounding and use the batch's
statistics, so nothing here is a bound.
"""

from margrave.estimates.estimator import Estimate, Estimator

__all__ = ["Estimate", "Estimator"]
