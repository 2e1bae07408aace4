"""Attacks, for training and audits."""

from margrave.attacks.base import Attack, Candidates
from margrave.attacks.pgd import FGSM, PGD, Guided

__all__ = ["FGSM", "PGD", "Attack", "Candidates", "Guided"]
