"""One contract for every registered layer."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import margrave as mg
from margrave import layers
from margrave.layers.base import CONVOLUTIONS, DENSE_LAYERS

FAMILIES = CONVOLUTIONS.names()
GEOMETRIES = {
    "dense": (lambda family: layers.linear(family, 6, 6, depth=2), (6,)),
    "dense widening": (lambda family: layers.linear(family, 4, 7), (4,)),
    "dense narrowing": (lambda family: layers.linear(family, 7, 4), (7,)),
    "convolution": (lambda family: layers.conv2d(family, 4, 4, depth=2), (4, 5, 6)),
    "widening": (lambda family: layers.conv2d(family, 2, 6), (2, 4, 4)),
    "strided": (lambda family: layers.conv2d(family, 2, 4, 3, 2), (2, 5, 6)),
}


def after_large_steps(layer, shape):
    optimizer = torch.optim.Adam(layer.parameters(), lr=1.0)
    for _ in range(3):
        optimizer.zero_grad()
        outputs = layer(torch.randn(8, *shape))
        (outputs - 3 * torch.randn_like(outputs)).square().sum().backward()
        assert all(each.grad.isfinite().all() for each in layer.parameters())
        optimizer.step()
    return layer.eval()


def jacobian_norm(function, point):
    jacobian = torch.autograd.functional.jacobian(function, point, vectorize=True)
    return torch.linalg.matrix_norm(jacobian.reshape(-1, point.numel()).double(), 2).item()


def test_every_family_has_both_kinds():
    assert DENSE_LAYERS.names() == FAMILIES


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_bound_covers_the_jacobian_after_large_steps(family, geometry):
    build, shape = GEOMETRIES[geometry]
    layer = after_large_steps(build(family), shape)
    bound = mg.lipschitz_bound(nn.Sequential(layer, nn.Flatten()), shape).value
    assert jacobian_norm(layer, torch.randn(1, *shape)) <= bound * (1 + 1e-5)
    if layer.nonexpansive:
        assert bound < 1.001


@pytest.mark.parametrize("geometry", ["dense", "strided"])
@pytest.mark.parametrize("family", FAMILIES)
def test_types_modes_and_new_weights(family, geometry):
    build, shape = GEOMETRIES[geometry]
    layer, inputs = build(family).eval(), torch.randn(3, *shape)
    before = layer(inputs)
    assert_close(layer.train()(inputs), before, atol=0.02, rtol=0)
    layer.eval().load_state_dict(after_large_steps(build(family), shape).state_dict())
    after = layer(inputs)
    assert (after - before).abs().max() > 0.1
    assert_close(layer.double()(inputs.double()).float(), after, atol=1e-4, rtol=0)
    assert layer.bfloat16()(inputs.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("geometry", ["dense", "convolution", "strided"])
@pytest.mark.parametrize("family", FAMILIES)
def test_zero_weights_give_finite_outputs(family, geometry):
    build, shape = GEOMETRIES[geometry]
    layer = build(family)
    nn.init.zeros_(layer.weight)
    assert layer(torch.randn(2, *shape)).isfinite().all()


@pytest.mark.parametrize("family", ["bro", "cholesky"])
@pytest.mark.parametrize("kind", [layers.linear, layers.conv2d])
@pytest.mark.parametrize("widths", [(3, 4), (4, 3)])
def test_hand_written_gradients_match_finite_differences(family, kind, widths, monkeypatch):
    monkeypatch.setattr("margrave.layers.orthogonalizers.RIDGE", 0.0)
    layer = kind(family, *widths).double()
    inputs = torch.randn(2, widths[0], *(2, 2) * (kind is layers.conv2d), dtype=torch.float64)

    def apply(weight):
        return torch.func.functional_call(layer, {"weight": weight}, inputs)

    weight = layer.weight.detach().requires_grad_()
    assert torch.autograd.gradcheck(apply, weight, fast_mode=True)
    assert torch.autograd.gradgradcheck(apply, weight, fast_mode=True)


def test_maxmin_pairs_the_halves_and_keeps_gradients():
    assert layers.MaxMin()(torch.tensor([[1.0, 5, 3, 2]])).tolist() == [[3, 5, 1, 2]]
    inputs = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layers.MaxMin(), inputs)
    assert torch.autograd.gradgradcheck(layers.MaxMin(), inputs)
    with pytest.raises(mg.MargraveError, match="even"):
        layers.MaxMin()(torch.zeros(1, 3))


def test_patch_layer_is_a_strided_convolution_with_orthonormal_rows():
    layer, images = layers.PatchConv2d(3, 5, 2), torch.randn(2, 3, 5, 8)
    matrix = layer.dense.constrained_weight()
    assert_close(matrix @ matrix.T, torch.eye(5), atol=1e-4, rtol=0)
    expected = F.conv2d(F.pad(images, (0, 0, 0, 1)), matrix.view(5, 3, 2, 2), stride=2)
    assert_close(layer(images), expected)


def test_l2_pooling_has_a_gradient_at_zero():
    images = torch.tensor([[[[3.0, 0, 0, 0], [0, 4, 0, 0]]]], requires_grad=True)
    pooled = layers.L2Pool2d(2)(images)
    pooled.sum().backward()
    assert pooled.flatten().tolist() == [5, 0]
    assert images.grad.isfinite().all()


def test_centring_uses_the_batch_then_the_running_mean():
    layer, inputs = layers.BatchCentring(2), torch.tensor([[1.0, 10], [3, 30]])
    assert layer(inputs).tolist() == [[-1, -10], [1, 10]]
    assert_close(layer.eval()(inputs), inputs - torch.tensor([0.2, 2.0]))
