"""Differentiable, matrix-free estimates of Lipschitz constants, for training.

Power iteration approaches a norm from below, so nothing here is a bound.
"""

from margrave.estimates.estimator import Estimate, Estimator

__all__ = ["Estimate", "Estimator"]
