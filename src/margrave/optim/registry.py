"""The optimizers that a recipe can name: each is ``factory(model, *, options)``."""

from torch.optim import Optimizer

from margrave.core.registry import Registry

OPTIMIZERS: Registry[Optimizer] = Registry("optimizer", "margrave.optim")
