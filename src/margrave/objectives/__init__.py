"""Training losses: an ``Objective`` sums terms, and any function of a ``Step`` is a term."""

from margrave.objectives.adversarial import GAT, MART, TRADES
from margrave.objectives.consistency import Consistency
from margrave.objectives.crm import CRM
from margrave.objectives.distillation import IAD
from margrave.objectives.fit import Fit, LogitAnnealing
from margrave.objectives.intervals import IBP, MTLIBP, SABR
from margrave.objectives.linearity import LLR
from margrave.objectives.logit_penalties import LogitPairing, LogitSqueezing
from margrave.objectives.margins import CertificateRegularisation, GloRo
from margrave.objectives.objective import Objective
from margrave.objectives.spectral import SpectralPenalty
from margrave.objectives.step import Step

__all__ = [
    "CRM",
    "GAT",
    "IAD",
    "IBP",
    "LLR",
    "MART",
    "MTLIBP",
    "SABR",
    "TRADES",
    "CertificateRegularisation",
    "Consistency",
    "Fit",
    "GloRo",
    "LogitAnnealing",
    "LogitPairing",
    "LogitSqueezing",
    "Objective",
    "SpectralPenalty",
    "Step",
]
