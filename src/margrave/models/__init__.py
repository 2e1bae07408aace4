"""Architectures. Each is ``factory(input_shape, classes, **options)`` and takes raw inputs."""

from margrave.models.lipschitz import bronet, lipconvnet, liresnet

__all__ = ["bronet", "lipconvnet", "liresnet"]
