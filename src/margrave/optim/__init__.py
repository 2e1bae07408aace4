"""Optimizers that PyTorch lacks. Any ``torch.optim.Optimizer`` works with ``margrave.train``."""

from margrave.optim.condlr import CondLR

__all__ = ["CondLR"]
