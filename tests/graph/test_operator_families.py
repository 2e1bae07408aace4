"""Whole families of operators are captured with the right values, bounded and estimated."""

import math

import pytest
import torch
from random_networks import Function, jacobian_norm
from torch import nn
from torch.nn import functional as F

from margrave import UnboundedError, lipschitz_bound
from margrave.estimates.network import network_of
from margrave.graph.capture import capture
from margrave.graph.operators import Curve
from margrave.graph.rules.gates import GELU_CUBIC, GELU_LINEAR, GELU_TOLERANCE
from margrave.proofs.crown.receptive_fields import _rows
from margrave.proofs.lipschitz.gains import map_norm

VOLUME = (2, 4, 5, 4)


def captured_exactly(model, shape, spread=3.0):
    model = model.double().eval()
    graph, inputs = capture(model, shape), spread * torch.randn(64, *shape, dtype=torch.float64)
    torch.testing.assert_close(graph(inputs), model(inputs.clone()), rtol=1e-12, atol=1e-12)
    return graph


def single(value):
    """Round a constant as an ONNX file does."""
    return float(torch.tensor(value, dtype=torch.float32))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv3d(2, 4, (2, 3, 3), (1, 2, 1), (1, 0, 2), (2, 1, 1), groups=2),
        nn.Conv3d(2, 2, 2, padding="same"),
        *(nn.Conv3d(2, 2, 3, 2, 1, padding_mode=m) for m in ("circular", "reflect", "replicate")),
        nn.ConvTranspose3d(2, 1, (3, 2, 1), (2, 1, 1), (1, 0, 0), (1, 0, 0)),
        nn.MaxPool3d(3, 2, 1, ceil_mode=True),
        nn.AvgPool3d((2, 3, 3), 2, (0, 1, 1), True, False),
        nn.AvgPool3d(2, divisor_override=3),
        nn.AdaptiveAvgPool3d((3, 2, 1)),
        nn.AdaptiveAvgPool3d(1),
        nn.AdaptiveMaxPool3d((3, 2, 2)),
        nn.LPPool3d(2, 2, ceil_mode=True),
        nn.Sequential(nn.ConstantPad3d(1, 0.5), nn.BatchNorm3d(2), nn.Dropout3d()),
        nn.Upsample((5, 3, 6), mode="trilinear"),
        nn.Upsample(scale_factor=1.5),
        nn.Upsample((3, 6, 4), mode="nearest-exact"),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_three_dimensional_layers(layer):
    captured_exactly(layer, VOLUME)
    truth = jacobian_norm(layer, VOLUME)
    assert truth * (1 - 1e-9) <= lipschitz_bound(layer, VOLUME).value <= 3 * truth
    assert network_of(nn.Sequential(layer, nn.Flatten()), VOLUME)


def test_a_volume_is_measured_by_its_frequencies():
    ones = nn.Conv3d(1, 1, 3, padding=1, padding_mode="circular", bias=False)
    nn.init.ones_(ones.weight)
    assert map_norm(capture(ones, (1, 6, 5, 4)).nodes[-1].op.map) == pytest.approx(27)
    ones.padding_mode = "zeros"
    assert 27 <= map_norm(capture(ones, (1, 40, 40, 4)).nodes[-1].op.map) <= 27 * 1.05


def test_the_receptive_fields_of_a_volume_give_the_convolution():
    layer = nn.Conv3d(2, 4, (2, 3, 2), (1, 2, 1), (1, 0, 2), (2, 1, 1), groups=2)
    convolution = captured_exactly(layer, VOLUME).nodes[-1].op.map
    reads, weights = _rows(convolution)
    inputs = torch.randn(1, math.prod(VOLUME), dtype=torch.float64)
    summed = (F.pad(inputs[0], (0, 1))[reads] * weights).sum(1)
    torch.testing.assert_close(summed, convolution(inputs)[0])


ROOT_TWO, LINEAR, CUBIC = single(2**0.5), single(GELU_LINEAR), single(0.044715)


@pytest.mark.parametrize(
    ("forward", "slope"),
    [
        (lambda x: x * F.relu6(x + 3) / 6, 1.5),
        (lambda x: x * (F.hardtanh(x + 3, 0, 6, inplace=True) / 6), 1.5),
        (lambda x: (x + 3).relu().clamp(max=6) * (x / 6), 1.5),
        (lambda x: x * (x * single(1 / 6) + 0.5).clamp(0, 1), 1.5),
        (lambda x: x * F.hardsigmoid(x), 1.5),
        (lambda x: x * torch.sigmoid(1.702 * x), 1.09984),
        (lambda x: x / (1 + torch.exp(-x)), 1.09984),
        (lambda x: 1 / (1 + torch.exp(-2 * x)), 0.5),
        (lambda x: x.sigmoid().log(), 1),
        (lambda x: x * (torch.erf(x / ROOT_TWO) + 1) * 0.5, 1.12891),
        (lambda x: 0.5 * x * (1 + torch.erf(x / torch.tensor(2.0).sqrt())), 1.12891),
        (lambda x: x * (0.5 + 0.5 * torch.erf(-3 * x)), 1.12891),
        (lambda x: 0.5 * x * (1 + torch.tanh(LINEAR * (x + CUBIC * x**3))), 1.1291),
        (lambda x: x * (1 + torch.tanh(x * LINEAR * (1 + CUBIC * x * x))), 2.2582),
        (lambda x: x * torch.tanh(F.softplus(x)), 1.0885),
        (lambda x: x * torch.log(1 + x.exp()).tanh(), 1.0885),
    ],
)
def test_written_out_activations_keep_their_own_constants(forward, slope):
    captured_exactly(Function(forward), (5,))
    assert lipschitz_bound(Function(forward), (5,)).value == pytest.approx(slope, abs=1e-6)


@pytest.mark.parametrize(
    ("forward", "slopes"),
    [
        (lambda x: x * torch.sigmoid(1.702 * x), (-0.1, 1.1)),
        (lambda x: 0.5 * x * (1 + torch.erf(x / ROOT_TWO)), (-0.129, 1.129)),
        (lambda x: x * (F.relu6(x + 3) / 6), (-0.5, 1.5)),
    ],
)
def test_training_estimates_written_out_activations(forward, slopes):
    model = nn.Sequential(Function(forward), Function(lambda x: x.softmax(1).log()))
    assert network_of(model, (5,))[-1].slopes(None) == pytest.approx(slopes, abs=3e-3)


@pytest.mark.parametrize("error", [-0.99 * GELU_TOLERANCE, 0.99 * GELU_TOLERANCE])
def test_the_tanh_form_keeps_to_its_slopes_for_every_accepted_constant(error):
    def forward(x):
        return x * (1 + torch.tanh(GELU_LINEAR * x + GELU_CUBIC * (1 + error) * x**3))

    nodes = captured_exactly(Function(forward), (1,)).nodes
    (curve,) = (node.op for node in nodes if isinstance(node.op, Curve))
    slopes = curve(torch.arange(-12, 12, 2.0**-10, dtype=torch.float64)).diff() * 2**10
    assert curve.slopes[0] <= slopes.min() and slopes.max() <= curve.slopes[1]
    assert slopes.diff().abs().max() * 2**10 <= curve.curvature


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x * torch.sigmoid(x + 1),
        lambda x: x * torch.sigmoid(x.flip(1)),
        lambda x: x * (torch.erf(x) + 1.001),
        lambda x: x * F.relu6(x + 2.999),
        lambda x: x * (x + 3).relu(),
        lambda x: x * (1 + torch.tanh(0.8 * x + 0.5 * x**3)),
        lambda x: x * torch.tanh(F.softplus(x, 2)),
    ],
)
def test_a_near_miss_is_not_taken_for_an_activation(forward):
    with pytest.raises(UnboundedError, match="multiplies two values"):
        capture(Function(forward), (5,))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...i,ji->...j", [(5, 4)]),
        ("b...,...k->bk", [(3, 4, 2)]),
        ("...ij,...jk", [(1, 4, 2)]),
        ("bij,ik,jl->blk", [(3, 2), (4, 2)]),
        ("bij,kk->bjk", [(2, 2)]),
        ("bij,jk->bi", [(4, 2)]),
        ("...ij->...j", []),
        ("...ij->...ji", []),
    ],
)
def test_einsum(equation, shapes):
    weights = map(torch.randn, shapes)
    captured_exactly(Function(lambda x, *w: torch.einsum(equation, x, *w), *weights), (3, 4))


def test_a_sparse_weight_is_refused_until_it_is_made_dense():
    neighbours = 2 * torch.eye(4).roll(1, 0).to_sparse()
    with pytest.raises(UnboundedError, match="cannot trace"):
        capture(Function(lambda x: (neighbours @ x.T).T), (4,))
    dense = Function(lambda x: x @ neighbours.to_dense())
    assert lipschitz_bound(dense, (4,)).value == pytest.approx(2)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda x: x.softmax(-1).log(), 2),
        (lambda x: x.log_softmax(-1).exp(), 0.5),
        (lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-math.inf), 3, 2), 2),
        (lambda x: F.max_pool1d(F.pad(x[:, 0], (1, 1), value=-math.inf), 2), 1),
    ],
)
def test_logarithms_and_infinite_padding(forward, expected):
    captured_exactly(Function(forward), (1, 4, 4))
    assert lipschitz_bound(Function(forward), (1, 4, 4)).value == pytest.approx(expected)


def test_minus_infinity_may_reach_nothing_but_a_maximum():
    with pytest.raises(UnboundedError, match="infinite"):
        capture(Function(lambda x: F.avg_pool1d(F.pad(x, (1, 1), value=-math.inf), 2)), (1, 4))
    with pytest.raises(UnboundedError, match="wholly in the padding"):
        capture(Function(lambda x: F.max_pool1d(F.pad(x, (2, 0), value=-math.inf), 2)), (1, 4))


@pytest.mark.parametrize("forward", [lambda x: x.cumsum(1), lambda x: x.logsumexp(1), torch.atan])
def test_a_missing_rule_is_not_called_a_missing_bound(forward):
    with pytest.raises(UnboundedError, match="has no rule for") as refused:
        capture(Function(forward), (3,))
    assert "Lipschitz" not in str(refused.value) and "no limit" not in str(refused.value)
