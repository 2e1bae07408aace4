"""Results that a refactoring must not change: hashes, bounds, verdicts and training losses.

Internal names enter all of them. An operator's class name is hashed, and an attack's name seeds it.
Run this file to write frozen_results.json again, and only after a change that is meant to move one.
"""

import json
from functools import partial
from pathlib import Path

import torch
from torch import nn

import margrave as mg
from margrave.objectives import (
    CRM,
    GAT,
    MART,
    TRADES,
    Fit,
    LogitAnnealing,
    Objective,
    SpectralPenalty,
)

STORED = Path(__file__).with_suffix(".json")
SHAPE = (1, 6, 6)


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def _dense(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 16), *middle, nn.Linear(16, 4))


def _convolutional(*middle):
    return nn.Sequential(nn.Conv2d(1, 4, 3), *middle, nn.Flatten(), nn.Linear(16, 4))


NETWORKS = {
    "relu": lambda: _dense(nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU()),
    "smooth": lambda: _dense(nn.GELU(), Residual(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))),
    "maxmin": lambda: _dense(mg.layers.MaxMin(), nn.Linear(16, 16), mg.layers.MaxMin()),
    "max-pool": lambda: _convolutional(nn.LeakyReLU(0.1), nn.MaxPool2d(2)),
    "softmax": lambda: _convolutional(nn.ReLU6(), nn.AvgPool2d(2)).append(nn.Softmax(1)),
}
THREATS = {
    "l2": mg.Threat("l2", 0.08),
    "linf": mg.Threat("linf", 0.015),
    "scaled": mg.Threat("l2", 0.08, box=None, scale=torch.linspace(0.5, 1.5, 6)),
}
ADVERSARIES = {
    "pgd": mg.attacks.PGD(steps=5),
    "friendly": mg.attacks.PGD(steps=5, stop_after=1),
    "kl": mg.attacks.PGD(steps=3, loss="kl"),
    "fgsm": mg.attacks.FGSM(),
    "guided": mg.attacks.Guided(),
    "apgd": mg.attacks.APGD(steps=8),
    "gama": mg.attacks.GAMA(steps=8),
    "alternating": mg.attacks.Alternating(steps=9),
    "fab": mg.attacks.FAB(steps=5, targets=2),
    "square": mg.attacks.Square(queries=20),
}


def _whole_numbers(shape, seed, steps):
    """Draw from -1 to 1 in ``steps`` steps. Whole numbers are the same on every processor."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-steps, steps + 1, shape, generator=generator) / steps


def _subject(name, count=24):
    model = NETWORKS[name]().eval()
    inputs = _whole_numbers((count, *SHAPE), 0, 128) / 2 + 0.5
    with torch.no_grad():
        for seed, weight in enumerate(model.parameters(), 1):
            weight.copy_(_whole_numbers(weight.shape, seed, 64) / 4)
        # Without this, one class would win nearly everywhere.
        scores = model[:-1] if name == "softmax" else model
        scores[-1].bias -= (64 * scores(inputs).mean(0)).round() / 64
        return model, (inputs, model(inputs).argmax(1))


def proved(network, threat, level=1):
    found = mg.certify(*_subject(network), THREATS[threat], level=level)
    return {
        "hash": found.hash,
        "bound": found.bound.value,
        "method": list(found.method),
        "radii": found.radii.tolist(),
        "open_classes": found.open_classes.sum(1).tolist(),
    }


def audited(network, threat, effort):
    found = mg.audit(*_subject(network), THREATS[threat], effort=effort, seed=3)
    return {
        "certified": found.certified.tolist(),
        "broken": found.broken.tolist(),
        "attacks": {each.name: [each.tried, each.broke] for each in found.attacks},
    }


def attacked(adversary, threat):
    model, (inputs, labels) = _subject("smooth", 6)
    generator = torch.Generator().manual_seed(1)
    found = ADVERSARIES[adversary](model, inputs, labels, THREATS[threat], generator=generator)
    return {"sums": found.points.flatten(1).sum(1).tolist(), "steps": found.steps.tolist()}


def _convnet():
    return mg.models.convnet(SHAPE, 4, convolutions=[[4, 3, 2]], widths=[16])


def _bronet():
    return mg.models.bronet(SHAPE, 4, stem="free", width=4, dense_width=16)


def _vit():
    return mg.models.vit(SHAPE, 4, patch=3, width=8, depth=1, heads=2)


TRAININGS = {
    "bro": (_bronet, lambda: [LogitAnnealing(margin="emma")], None),
    "crm": (_convnet, lambda: [Fit(), CRM()], None),
    "crm of a residual network": (NETWORKS["smooth"], lambda: [Fit(), CRM()], None),
    "crm with pooling": (NETWORKS["max-pool"], lambda: [Fit(), CRM()], None),
    "fat": (_convnet, lambda: [Fit(on="adversarial")], "friendly"),
    "trades": (_convnet, lambda: [Fit(), TRADES()], "kl"),
    "mart": (_convnet, lambda: [MART()], "pgd"),
    "gat": (_convnet, lambda: [Fit(), GAT()], "guided"),
    "specformer": (_vit, lambda: [Fit(on="adversarial"), SpectralPenalty()], "fgsm"),
}


def trained(name, threat):
    factory, terms, adversary = TRAININGS[name]
    inputs, labels = _subject("relu", 16)[1]
    torch.manual_seed(0)
    model, objective = factory(), Objective(terms(), adversary=ADVERSARIES.get(adversary))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = objective(model, inputs, labels, THREATS[threat])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {"losses": losses}


CASES = {
    f"{work.__name__}: {', '.join(map(str, arguments))}": partial(work, *arguments)
    for work, *arguments in (
        *((proved, network, threat) for network in NETWORKS for threat in ("l2", "linf")),
        (proved, "relu", "scaled"),
        (proved, "relu", "l2", 2),
        (audited, "relu", "l2", "default"),
        (audited, "max-pool", "linf", "default"),
        (audited, "softmax", "scaled", "quick"),
        *((attacked, adversary, threat) for adversary in ADVERSARIES for threat in THREATS),
        *((trained, name, threat) for name in TRAININGS for threat in ("l2", "linf")),
    )
}

if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(case())}" for name, case in CASES.items())
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
