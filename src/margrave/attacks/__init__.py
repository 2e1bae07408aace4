"""Attacks, for training and audits."""

from margrave.attacks.apgd import APGD
from margrave.attacks.base import Attack, Candidates
from margrave.attacks.fab import FAB
from margrave.attacks.pgd import FGSM, PGD, Guided
from margrave.attacks.scheduled import GAMA, Alternating
from margrave.attacks.smooth_adv import SmoothAdv
from margrave.attacks.square import Square

__all__ = [
    "APGD",
    "FAB",
    "FGSM",
    "GAMA",
    "PGD",
    "Alternating",
    "Attack",
    "Candidates",
    "Guided",
    "SmoothAdv",
    "Square",
]
