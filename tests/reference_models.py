"""Architectures of the third-party checkpoints under MARGRAVE_TEST_DATA/models."""

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from margrave.layers.standardise import Standardise

IMAGENET_MEAN = (0.485, 0.456, 0.406)


def two_convolutions(channels=1, padding=1, features=1568):
    return nn.Sequential(
        nn.Conv2d(channels, 16, 4, 2, padding),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, 2, padding),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(features, 100),
        nn.ReLU(),
        nn.Linear(100, 10),
    )


class Block(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        self.extra = (width - before) // 2
        self.conv1 = nn.Conv2d(before, width, 3, 2 if self.extra else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        out += F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        return F.relu(out)


class ResNet20(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(before, width), Block(width, width), Block(width, width))
            for before, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        return self.linear(F.avg_pool2d(x, x.size(3)).view(x.size(0), -1))


CHECKPOINTS = {
    "mnist_cnn_standard": (lambda: two_convolutions(1, 0, 800), (0.1307, 0.3081)),
    "mnist_cnn_adv": (two_convolutions, None),
    "mnist_cnn_kw": (two_convolutions, None),
    "cifar10_cnn_kw_l2": (lambda: two_convolutions(3, 1, 2048), (IMAGENET_MEAN, 0.225)),
    "cifar10_resnet20": (ResNet20, (IMAGENET_MEAN, (0.229, 0.224, 0.225))),
}


def reference_model(real_data, name):
    """Return a trained model that takes pixels in [0, 1]."""
    build, statistics = CHECKPOINTS[name]
    model = build()
    model.load_state_dict(load_file(real_data / "models" / f"{name}.safetensors"))
    return (nn.Sequential(Standardise(*statistics), model) if statistics else model).eval()


def two_unit_network():
    """ReLU(x₁ - x₂ + 0.2) and ReLU(x₁ + x₂ - 0.5), then the logits 2h₁ + h₂ and h₁ + 0.4."""
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)).double()
    values = [[1, -1], [1, 1]], [0.2, -0.5], [[2, 1], [1, 0]], [0, 0.4]
    for parameter, given in zip(model.parameters(), values, strict=True):
        parameter.data.copy_(torch.tensor(given, dtype=torch.float64))
    return model
