"""Compare a captured graph with its module where the capture never looked."""

import itertools

import pytest
import torch
from random_networks import Function
from torch import nn

from margrave import UnboundedError
from margrave.graph.capture import capture

SHAPE = (2, 2, 3)
FAR = 50.0


def assert_captured(model, shape=SHAPE):
    """Compare far from the probes, at several batch sizes and in two memory layouts."""
    model = model if isinstance(model, nn.Module) else Function(model)
    graph = capture(model.double().eval(), shape)
    for size, turned in itertools.product((1, 2, 7), (False, True)):
        inputs = 3 * FAR * torch.randn(size, *shape, dtype=torch.float64)
        inputs = inputs.mT.contiguous().mT if turned and len(shape) > 1 else inputs
        with torch.no_grad():
            expected = model(inputs.clone())
        torch.testing.assert_close(graph(inputs).flatten(), expected.flatten())


def assert_refused(model, words, shape=SHAPE):
    with pytest.raises(UnboundedError, match=words):
        capture(model if isinstance(model, nn.Module) else Function(model), shape)
