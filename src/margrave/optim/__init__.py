"""Optimizers that PyTorch lacks. Any ``torch.optim.Optimizer`` works with ``margrave.train``."""

from margrave.optim.condlr import CondLR
from margrave.optim.manifold import ManifoldAdam
from margrave.optim.muon import Muon
from margrave.optim.power import PowerAdam

__all__ = ["CondLR", "ManifoldAdam", "Muon", "PowerAdam"]
