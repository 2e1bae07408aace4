"""Verified norms of matrices, convolutions and the other operators, against known answers."""

import math
import random
from fractions import Fraction

import pytest
import torch
from random_networks import Function, jacobian_norm
from torch import nn
from torch.nn import functional as F

import margrave as mg
from margrave.graph.capture import capture
from margrave.graph.convolutions import Convolution
from margrave.graph.operators import Curve
from margrave.proofs.lipschitz.conv_norm import convolution_norm
from margrave.proofs.lipschitz.matrices import complex_norm, spectral_norm


def bound(model, shape):
    return mg.lipschitz_bound(model, shape).value


def filled(layer, weight):
    layer.weight.data = torch.as_tensor(weight, dtype=torch.float32).expand_as(layer.weight).clone()
    return layer


@pytest.mark.parametrize("scale", [1e-200, 1e-20, 1.0, 1e20, 1e200])
def test_the_norm_of_a_rank_one_matrix_is_never_below_its_exact_value(scale):
    for _ in range(20):
        row = torch.randn(1, 7, dtype=torch.float64) * scale
        squared = 4 * sum(Fraction(each) ** 2 for each in row[0].tolist())
        assert (
            squared
            <= Fraction(spectral_norm(row.expand(4, -1))) ** 2
            <= squared * Fraction(1 + 1e-10)
        )


@pytest.mark.parametrize("shape", [(1, 1), (3, 5, 40), (100, 80), (700, 650)])
def test_matrix_norms_are_tight(shape):
    matrices = torch.randn(shape, dtype=torch.float64)
    truth = float(torch.linalg.matrix_norm(matrices, 2).max())
    assert truth <= spectral_norm(matrices) <= truth * (1 + 1e-5)


def test_complex_zero_and_infinite_matrices():
    matrices = torch.randn(4, 3, 5, dtype=torch.complex128)
    truth = float(torch.linalg.matrix_norm(matrices, 2).max())
    assert complex_norm(matrices.real, matrices.imag) == pytest.approx(truth, rel=1e-10)
    assert spectral_norm(torch.zeros(3, 3)) == 0
    assert spectral_norm(torch.tensor([[1.0, math.nan]])) == math.inf


def test_a_nearly_orthogonal_matrix_is_not_rounded_to_one():
    matrix = torch.linalg.qr(torch.randn(128, 128)).Q.bfloat16()
    truth = float(torch.linalg.matrix_norm(matrix.double(), 2))
    assert 1.001 < truth <= spectral_norm(matrix) <= truth * (1 + 2e-5)


def test_the_torus_covers_the_explicit_matrix_on_random_geometries():
    r = random.Random(0)
    for _ in range(300):
        size, kernel, stride, dilation = (
            (r.randint(1, most), r.randint(1, most)) for most in (7, 4, 3, 2)
        )
        extra, none, groups = (r.randint(0, 4), r.randint(0, 4)), (0, 0), r.randint(1, 2)
        padding, wrap = r.choice([(extra, none), (none, extra)])
        axes = zip(
            size,
            extra if any(wrap) else [2 * p for p in padding],
            kernel,
            stride,
            dilation,
            strict=True,
        )
        result = tuple((n + more - d * (k - 1) - 1) // s + 1 for n, more, k, s, d in axes)
        if min(result) < 1:
            continue
        weight = torch.randn(2 * groups, r.randint(1, 2), *kernel, dtype=torch.float64)
        weight = weight.abs() if r.random() < 0.5 else weight
        layer = Convolution(weight, size, result, stride, padding, dilation, groups, wrap=wrap)
        matrix = layer(torch.eye(layer.sizes[0], dtype=torch.float64))
        assert torch.linalg.matrix_norm(matrix, 2) <= convolution_norm(layer)
        assert torch.linalg.matrix_norm(matrix.abs(), 2) <= layer.magnitude


def test_a_coarse_grid_covers_a_long_signal():
    for _ in range(20):
        layer = Convolution(torch.randn(2, 2, 1, 5).double(), (1, 150), (1, 146))
        truth = torch.linalg.matrix_norm(layer(torch.eye(300, dtype=torch.float64)), 2)
        assert truth <= convolution_norm(layer) <= 1.02 * truth


def test_a_wide_convolution_is_within_one_percent():
    layer = nn.Conv2d(64, 64, 3, padding=1, bias=False).requires_grad_(False)
    nn.init.normal_(layer.weight)
    vector = torch.randn(1, 64, 16, 16)
    for _ in range(300):
        vector = F.normalize(
            F.conv_transpose2d(layer(vector), layer.weight, padding=1), dim=(1, 2, 3)
        )
    attained = float(layer(vector).norm())
    assert attained <= bound(layer, (64, 16, 16)) <= 1.01 * attained


def test_matrices_that_fool_power_iteration():
    kernel = torch.tensor([[2.0, -1], [-1, 2]])[:, :, None, None]
    assert 3 <= bound(filled(nn.Conv2d(2, 2, 1), kernel), (2, 4, 4)) < 3.00001
    diagonal = torch.diag(torch.tensor([10.0] + [1.0] * 999))
    assert 10 <= bound(filled(nn.Linear(1000, 1000), diagonal), (1000,)) < 10.0001


def test_the_kernel_of_ones_is_not_taken_for_its_own_norm():
    assert 8.29 <= bound(filled(nn.Conv2d(1, 1, 3, padding=1), 1.0), (1, 8, 8)) < 8.3


def test_groups_do_not_multiply():
    assert bound(filled(nn.Conv2d(4, 4, 1, groups=4), 0.5), (4, 3, 3)) == pytest.approx(0.5)


@pytest.mark.parametrize("mode", ["circular", "reflect", "replicate"])
@pytest.mark.parametrize("side", [7, 8])
def test_geometry_that_breaks_an_orthogonal_kernel(mode, side):
    layer = filled(nn.Conv2d(1, 4, 2, 2, 1, padding_mode=mode), torch.eye(4).view(4, 1, 2, 2))
    value, truth = bound(layer, (1, side, side)), jacobian_norm(layer, (1, side, side))
    assert 1.4 < truth <= value <= 1.001 * truth


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (nn.AvgPool2d(2), (1, 4, 4), 0.5),
        (nn.AvgPool2d(2, ceil_mode=True), (1, 5, 5), 1.0),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), (1, 4, 4), 1.029),
        (nn.AdaptiveAvgPool2d(3), (1, 5, 5), 2 / 3),
        (nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), (1, 8, 8), 2.086),
        (nn.Upsample(scale_factor=2, mode="bicubic"), (1, 8, 8), 2.048),
        (nn.Upsample(4), (1, 3, 3), 2.0),
        (nn.MaxPool2d(3, 2, 1), (1, 8, 8), 2.0),
        (nn.LPPool2d(2, 2), (1, 4, 4), 1.0),
        (nn.LPPool2d(2, 2, ceil_mode=True), (1, 5, 5), 2.0),
        (nn.Softmax(1), (9,), 0.5),
        (nn.LogSoftmax(1), (9,), 3.0),
        (Function(lambda x: torch.cat([x, x], 1)), (3,), 2**0.5),
        (Function(lambda x: x.sum(1)), (9,), 3.0),
        (Function(lambda x: x + torch.zeros(4, 1)), (1, 3), 2.0),
        (Function(lambda x: torch.cat([x[:, :2].abs(), x[:, 2:].tanh()], 1)), (5,), 1.0),
        (Function(lambda x: x * x.sigmoid()), (5,), 1.09984),
        (mg.layers.Standardise(0.5, (0.25, 0.5)), (2, 3, 3), 4.0),
    ],
)
def test_operators_with_known_constants(model, shape, expected):
    assert bound(model, shape) == pytest.approx(expected, abs=6e-4)


def test_every_curve_keeps_to_its_slopes_and_curvature():
    activations = nn.Sequential(
        *(nn.Tanh(), nn.Sigmoid(), nn.LogSigmoid(), nn.Softsign(), nn.Tanhshrink(), nn.SiLU()),
        *(nn.Mish(), nn.SELU(), nn.ReLU6(), nn.Hardswish(), nn.Hardsigmoid(), nn.GELU()),
        *(nn.GELU("tanh"), nn.ELU(2), nn.ELU(-0.5), nn.CELU(0.3), nn.Softplus(1.5)),
        *(nn.Softshrink(), nn.Hardtanh(-2, 3)),
    )
    step = 2.0**-10
    grid = torch.arange(-12, 12, step, dtype=torch.float64)
    for activation, node in zip(activations, capture(activations, (1,)).nodes[1:], strict=True):
        curve = node.op
        assert isinstance(curve, Curve)
        torch.testing.assert_close(curve(grid), activation(grid))
        slopes = curve(grid).diff() / step
        assert curve.slopes[0] - 1e-9 <= slopes.min() and slopes.max() <= curve.slopes[1] + 1e-9
        smooth = ~torch.isin(grid[1:-1], torch.tensor(curve.knots, dtype=torch.float64))
        assert (slopes.diff() / step)[smooth].abs().max() <= curve.curvature + 1e-7, curve.name


@pytest.mark.parametrize("family", ["bro", "cholesky", "cayley", "soc", "aol", "sll"])
def test_layers_that_should_not_expand_are_measured_near_one(family):
    model = nn.Sequential(
        *(mg.layers.conv2d(family, 4, 4), mg.layers.MaxMin(), mg.layers.conv2d(family, 4, 4)),
        *(nn.Flatten(), mg.layers.MaxMin(), mg.layers.linear(family, 100, 100)),
    )
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    value = bound(model, (4, 5, 5))
    assert jacobian_norm(model, (4, 5, 5)) <= value * (1 + 1e-5) and value <= 1.001
