"""Training losses: an ``Objective`` sums terms, and any function of a ``Step`` is a term."""

from margrave.objectives.fit import Fit, LogitAnnealing
from margrave.objectives.margins import CertificateRegularisation, GloRo
from margrave.objectives.objective import Objective
from margrave.objectives.step import Step

__all__ = ["CertificateRegularisation", "Fit", "GloRo", "LogitAnnealing", "Objective", "Step"]
