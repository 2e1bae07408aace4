"""Linear bounds with a free lower line at each unstable kink (Xu et al., arXiv 2011.13824)."""

import torch
from torch import Tensor

from margrave.proofs.crown.crown import Neighbourhood


class Slopes:
    def start(self, area: Neighbourhood, rows: Tensor) -> tuple[Tensor, Tensor]:
        choices = [bend.default_choices for bend in area.kinks.values()]
        parameters = torch.cat([rows[:, :0], *choices], 1)
        return parameters, torch.full_like(parameters, 0.25)

    def bound(self, area: Neighbourhood, rows: Tensor, parameters: Tensor) -> Tensor:
        kinks = area.kinks
        sizes = [bend.centre.shape[1] for bend in kinks.values()]
        choices = (
            dict(zip(kinks, parameters[:, None].split(sizes, 2), strict=True)) if kinks else {}
        )
        return area.lowest(area.graph.last, rows[:, None], choices)[:, 0]

    def project(self, parameters: Tensor) -> Tensor:
        return parameters.clamp_(0, 1)
