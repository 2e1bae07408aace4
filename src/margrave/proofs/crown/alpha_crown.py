"""alpha-CROWN (Xu et al., arXiv 2011.13824): each unstable ReLU's lower slope is optimised."""

import torch
from torch import Tensor

from margrave.proofs.crown.ascent import Ascent
from margrave.proofs.crown.relaxed import RelaxedNetwork


class AlphaCROWN(Ascent):
    def start(self, network: RelaxedNetwork, rows: Tensor) -> tuple[Tensor, Tensor]:
        alphas = [relu.default_alphas for relu in network.relus.values()]
        parameters = torch.cat([rows[:, :0], *alphas], 1)
        return parameters, torch.full_like(parameters, 0.25)

    def bound(self, network: RelaxedNetwork, rows: Tensor, parameters: Tensor) -> Tensor:
        relus = network.relus
        sizes = [relu.centre.shape[1] for relu in relus.values()]
        alphas = dict(zip(relus, parameters[:, None].split(sizes, 2), strict=True)) if relus else {}
        return network.lowest(network.graph.last, rows[:, None], alphas)[:, 0]

    def project(self, parameters: Tensor) -> Tensor:
        return parameters.clamp_(0, 1)
