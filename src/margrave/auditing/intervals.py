"""How far an accuracy on a test set may be from the accuracy on its population."""

import math
from statistics import NormalDist

Z_95 = 1.959964


def confidence_interval(
    accuracy: float, examples: int, confidence: float = 0.95
) -> tuple[float, float]:
    """Return Wilson's interval, which stays meaningful at 0, at 1 and for few examples."""
    z = Z_95 if confidence == 0.95 else NormalDist().inv_cdf((1 + confidence) / 2)
    weight = z**2 / examples
    centre = (accuracy + weight / 2) / (1 + weight)
    half = math.sqrt(weight * (accuracy * (1 - accuracy) + weight / 4)) / (1 + weight)
    return max(0.0, min(centre - half, accuracy)), min(1.0, max(centre + half, accuracy))
