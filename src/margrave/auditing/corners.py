"""Counterexamples that a verifier met, handed to the audit like the points of any attack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from margrave.attacks.base import Candidates
from margrave.auditing.runner import AttackRunner
from margrave.certificates.schedule import Schedule

NAME = "branching"


@dataclass
class Corners:
    """The last step of an audit's schedule. The runner confirms each point, or drops it."""

    runner: AttackRunner

    def run(self, schedule: Schedule) -> None:
        if not (found := schedule.counterexamples):
            return
        examples, points = torch.tensor(list(found)), torch.stack(list(found.values()))
        known = schedule.inputs(examples).flatten(1).double()

        def recall(model: object, inputs: Tensor, *_: object, **__: object) -> Candidates:
            # An attack is told inputs and not their numbers, so it knows them by their values.
            rows = torch.cdist(inputs.cpu().flatten(1).double(), known, torch.inf).argmin(1)
            return Candidates(points[rows], torch.zeros(len(rows), dtype=torch.long))

        self.runner.run(NAME, recall, examples)  # type: ignore[arg-type]
