"""What architectures share at their input."""

from margrave.core.errors import InputError
from margrave.layers.standardise import Standardise

Statistic = float | list[float]


def standardiser(input_shape: tuple[int, ...], mean: Statistic, std: Statistic) -> Standardise:
    layer = Standardise(mean, std)
    if not {len(layer.mean), len(layer.std)} <= {1, input_shape[0]}:
        raise InputError(f"mean and std need 1 value or {input_shape[0]}, one for each channel.")
    return layer


def image_shape(name: str, input_shape: tuple[int, ...], least: int = 1) -> tuple[int, int, int]:
    if len(input_shape) != 3 or min(input_shape[1:]) < least:
        raise InputError(
            f"{name} takes images (channels, height, width) with sides of at least {least}, "
            f"not inputs of shape {input_shape}."
        )
    channels, height, width = input_shape
    return channels, height, width
