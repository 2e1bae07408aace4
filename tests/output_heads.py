"""Ways to end a binary classifier. Each takes the logit z, of shape (batch, 1)."""

import torch
from random_networks import Function
from torch import nn
from torch.nn import functional as F


def pair(z):
    return torch.cat([-z / 2, z / 2], 1)


def both_sides(z):
    p = z.sigmoid()
    return torch.cat([1 - p, p], 1)


def in_place(z):
    z.sigmoid_()
    return z


# For these, a proof reaches the boundary z = 0 exactly.
PROVABLE = {
    "sigmoid": torch.sigmoid,
    "squeezed": lambda z: z.sigmoid().squeeze(),
    "viewed and cast": lambda z: z.sigmoid().view(-1).double(),
    "in place": in_place,
    "kept off the ends": lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6),
    "complement": lambda z: 1 - torch.sigmoid(-z),
    "hardsigmoid": F.hardsigmoid,
    "clamp": lambda z: (z / 8 + 0.5).clamp(0, 1),
    "tanh": lambda z: (z.tanh() + 1) / 2,
    "second of a softmax": lambda z: pair(z).softmax(1)[:, 1],
    "first of a softmax": lambda z: pair(-z).softmax(1)[:, :1],
    "log-sigmoid": F.logsigmoid,
    "second of a log-softmax": lambda z: pair(z).log_softmax(1)[:, 1],
    "both sides": both_sides,
    "softmax": lambda z: pair(z).softmax(1),
    "per-class sigmoids": lambda z: pair(z).sigmoid(),
}
HEADS = {
    **PROVABLE,
    "hand-written": lambda z: 1 / (1 + torch.exp(-z)),
    "log of a sigmoid": lambda z: z.sigmoid().log(),
    "erf": lambda z: 0.5 * (1 + z.erf()),
    "ensemble": lambda z: torch.stack([z.sigmoid(), (2 * z).sigmoid()]).mean(0),
}


def binary(head, scale=1.0):
    """Return ``head(scale · (3a + 4b - 1))``, whose boundary is |3a + 4b - 1| / 5 away."""
    layer = nn.Linear(2, 1)
    layer.weight.data, layer.bias.data = scale * torch.tensor([[3.0, 4.0]]), torch.tensor([-scale])
    return nn.Sequential(layer, Function(head)).eval()


INPUTS = torch.tensor([[0.5, 0.0], [0.0, 0.0], [1.0, 0.5], [-1.0, 0.25]])
LOGITS = torch.tensor([0.5, -1.0, 4.0, -3.0])
CLASSES = (LOGITS > 0).long()
DISTANCES = (LOGITS.abs() / 5).tolist()
