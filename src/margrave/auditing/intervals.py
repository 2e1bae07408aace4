"""How far an accuracy on a test set may be from the accuracy on its population."""

import math

Z_95 = 1.959964


def confidence_interval(accuracy: float, examples: int) -> tuple[float, float]:
    """Return Wilson's 95% interval, which stays meaningful at 0, at 1 and for few examples."""
    weight = Z_95**2 / examples
    centre = (accuracy + weight / 2) / (1 + weight)
    half = math.sqrt(weight * (accuracy * (1 - accuracy) + weight / 4)) / (1 + weight)
    return max(0.0, min(centre - half, accuracy)), min(1.0, max(centre + half, accuracy))
