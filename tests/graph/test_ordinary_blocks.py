"""The blocks of well-known networks, written in their usual style, are captured and not refused."""

import pytest
import torch
from captures import assert_captured
from random_networks import Function, draw_weights
from torch import nn
from torch.nn import functional as F


def unit(inputs, outputs, kernel, activation, **options):
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation(inplace=True))


def residual(x, branch):
    out = branch(x)
    out += x
    return F.relu(out, inplace=True)


def shuffled(x, branch):
    kept, changed = x.chunk(2, dim=1)
    out = torch.cat((kept, branch(changed)), dim=1)
    batch, channels, height, width = out.size()
    out = out.view(batch, 2, channels // 2, height, width).transpose(1, 2).contiguous()
    return out.view(batch, -1, height, width)


def dense(x, layer):
    return torch.cat([x, F.dropout(layer(x), 0.2, training=False)], 1)[:, 2:]


BLOCKS = {
    "VGG": lambda: nn.Sequential(unit(4, 4, 3, nn.ReLU), nn.MaxPool2d(2), nn.Dropout2d()),
    "ResNet": lambda: Function(residual, unit(4, 4, 3, nn.ReLU)[:2]),
    "MobileNet": lambda: Function(
        lambda x, branch: x + branch(x),
        nn.Sequential(
            unit(4, 8, 1, nn.ReLU6),
            unit(8, 8, 3, nn.Hardswish, groups=8),
            unit(8, 4, 1, nn.Identity),
        ),
    ),
    "ShuffleNet": lambda: Function(shuffled, unit(2, 2, 3, nn.SiLU, groups=2)),
    "DenseNet": lambda: Function(dense, unit(4, 2, 3, nn.ReLU)),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_network_with_such_a_block(name):
    head = (nn.Flatten(), nn.Dropout(inplace=True), nn.Linear(16, 5), nn.ReLU(True))
    model = nn.Sequential(unit(3, 4, 3, nn.ReLU), BLOCKS[name](), nn.AdaptiveAvgPool2d(2), *head)
    draw_weights(model, "normal", 0)
    assert_captured(model, (3, 6, 6))
