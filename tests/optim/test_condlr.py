import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from margrave.core.errors import InputError, TrainingError
from margrave.layers.low_rank.convert import freeze, to_low_rank
from margrave.layers.low_rank.modules import LowRank
from margrave.optim.condlr import CondLR
from margrave.optim.registry import OPTIMIZERS
from margrave.optim.unconstrained import UnconstrainedSGD

pytestmark = pytest.mark.filterwarnings("ignore:Past break-even")

# Each optimizer with its options and the conversion that it expects.
FAMILY = {
    "condlr": ({}, {"compression": 0.5}),
    "unconstrained": ({}, {"compression": 0.5, "form": "uv"}),
    "svd-pruning": ({"prune_after": 8, "compression": 0.5}, {"compression": 0, "form": "diagonal"}),
    "magnitude-pruning": ({"prune_after": 8}, None),
    "cayley-sgd": ({}, None),
    "projected-sgd": ({}, None),
}


def network():
    return nn.Sequential(
        nn.Conv2d(2, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32, 20),
        nn.Tanh(),
        nn.Linear(20, 3),
    )


def member(name, **extra):
    options, conversion = FAMILY[name]
    model = to_low_rank(network(), **conversion) if conversion else network()
    return model, OPTIMIZERS.build(name, model, **options | extra)


def descend(model, optimizer, steps=1, shape=(2, 4, 4)):
    inputs = torch.randn(24, *shape, generator=torch.Generator().manual_seed(1))
    labels = inputs.flatten(1)[:, :3].argmax(1)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs.to(next(model.parameters()))), labels)
        loss.backward()
        return loss.item()

    return [optimizer.step(closure) for _ in range(steps)]


def assert_constrained(model, tolerance):
    layers = [each for each in model.modules() if isinstance(each, LowRank)]
    assert layers
    for layer in layers:
        for factor in (layer.U, layer.V):
            assert torch.allclose(factor.T @ factor, torch.eye(layer.rank), atol=1e-5)
        assert torch.linalg.cond(layer.S.double()) <= 1 + tolerance + 1e-4


def test_worked_step():
    layer = to_low_rank(nn.Linear(3, 3, bias=False).double(), ranks={"": 2})
    layer.assign(torch.eye(3, 2), torch.tensor([2.0, 1.0]), torch.eye(3, 2))
    target = torch.tensor([[1, 0, 1], [0, 2, 0], [1, 1, 0]])
    optimizer = CondLR(layer, lr=0.1, momentum=0, tolerance=0.5)
    loss = (layer.weight - target).square().sum() / 2
    loss.backward()
    optimizer.step()
    assert loss.item() == 2.5
    for factor, expected in (
        (layer.U, [0.998752, -0.004963, 0, 0.995049, 0.049938, 0.099257]),
        (layer.V, [0.998752, 0, 0, 1, 0.049938, 0]),
        (layer.S, [1.862901, 0, 0, 1.241934]),
    ):
        assert factor.flatten().tolist() == pytest.approx(expected, abs=1e-6)
    assert (layer.weight - target).square().sum().item() / 2 == pytest.approx(1.867477, abs=1e-6)


def test_small_steps_follow_the_gradient_projected_on_the_tangent_space():
    layer = to_low_rank(nn.Linear(7, 5, bias=False).double(), ranks={"": 3})
    layer.S.data = torch.eye(3).double() + 0.2 * torch.randn(3, 3)
    optimizer = CondLR(layer, lr=1e-7, momentum=0, tolerance=1000)
    for _ in range(2):
        gradient, before = torch.randn(5, 7).double(), layer.weight.detach()
        left, right = (each.detach() @ each.detach().T for each in (layer.U, layer.V))
        tangent = left @ gradient + gradient @ right - left @ gradient @ right
        optimizer.zero_grad()
        (layer.weight * gradient).sum().backward()
        optimizer.step()
        assert torch.allclose((before - layer.weight) / 1e-7, tangent, atol=1e-4)


@pytest.mark.parametrize("tolerance", [0, 0.1, 0.5])
@pytest.mark.parametrize("lr", [0.05, 3.0])
def test_constraints_hold_after_every_step(tolerance, lr):
    model, optimizer = member("condlr", lr=lr, tolerance=tolerance, momentum=0.9, weight_decay=0.01)
    for _ in range(10):
        descend(model, optimizer)
        assert_constrained(model, tolerance)
    assert optimizer.metrics()["largest_condition"] <= 1 + tolerance + 1e-4


def test_the_unit_band_keeps_every_singular_value_at_one():
    model, optimizer = member("condlr", tolerance=0, centre=1)
    descend(model, optimizer, 3)
    assert torch.allclose(torch.linalg.svdvals(model[4].weight)[:10], torch.ones(10), atol=1e-5)


@pytest.mark.parametrize("name", FAMILY)
def test_each_optimizer_learns_and_reports_condition_numbers(name):
    model, optimizer = member(name, lr=0.3)
    losses = descend(model, optimizer, 40)
    assert losses[-1] < 0.5 * losses[0]
    values = torch.linalg.svdvals(model[6].weight)
    assert optimizer.metrics()["condition/6"] == pytest.approx(
        (values[0] / values[-1]).item(), 1e-4
    )


@pytest.mark.parametrize("stop", [5, 9])
@pytest.mark.parametrize("name", FAMILY)
def test_saved_state_resumes_bit_for_bit(name, stop):
    model, optimizer = member(name)
    descend(model, optimizer, stop)
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    resumed, resumed_optimizer = member(name, lr=5.0)
    resumed.load_state_dict(weights)
    resumed_optimizer.load_state_dict(state)
    assert descend(resumed, resumed_optimizer, 6) == descend(model, optimizer, 6)


def test_schedulers_set_the_rate_of_every_parameter():
    model, optimizer = member("condlr", momentum=0)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], gamma=0)
    descend(model, optimizer)
    scheduler.step()
    u, bias = model[4].U.clone(), model[4].bias.clone()
    descend(model, optimizer)
    assert torch.allclose(model[4].U, u, atol=1e-6)
    assert torch.equal(model[4].bias, bias)


def test_ordinary_updates_equal_pytorchs_sgd():
    ours, options = network(), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    theirs = copy.deepcopy(ours)
    expected = descend(theirs, torch.optim.SGD(theirs.parameters(), **options), 5)
    assert descend(ours, UnconstrainedSGD(ours, **options), 5) == pytest.approx(expected)


def test_factors_stay_precise_under_autocast():
    model, optimizer = member("condlr")
    descend(model, optimizer)
    with torch.autocast("cpu", torch.bfloat16):
        optimizer.step()
    assert_constrained(model, 0.1)


def test_a_rank_deficient_layer_trains_and_a_dead_one_is_named():
    model = network()
    model[4].weight.data = torch.ones(20, 32) / 20
    optimizer = CondLR(to_low_rank(model, compression=0.5))
    assert all(map(math.isfinite, descend(model, optimizer, 3)))
    assert_constrained(model, 0.1)
    model[4].S.grad.fill_(math.nan)
    with pytest.raises(TrainingError, match="layer '4'"):
        optimizer.step()


def test_a_fixed_layer_is_not_touched():
    model, optimizer = member("condlr")
    before = model[4].requires_grad_(False).weight.clone()
    descend(model, optimizer, 2)
    assert torch.equal(model[4].weight, before)


@pytest.mark.parametrize("name", ["cayley-sgd", "projected-sgd"])
def test_full_rank_rivals_keep_rows_orthonormal(name):
    model, optimizer = member(name, momentum=0.9)
    for _ in range(10):
        descend(model, optimizer)
        for weight in (model[index].weight.flatten(1) for index in (0, 4, 6)):
            assert torch.allclose(weight @ weight.T, torch.eye(len(weight)), atol=1e-3)


def test_pruning_reaches_the_size_of_the_frozen_low_rank_model():
    def weights(model):
        return sum(int(each.count_nonzero()) for each in model.parameters() if each.ndim > 1)

    for name, compression in (("magnitude-pruning", 0.8), ("svd-pruning", 0.5)):
        model, optimizer = member(name)
        descend(model, optimizer, 12)
        expected = weights(freeze(to_low_rank(network(), compression=compression)))
        assert weights(freeze(model)) == expected


def test_svd_pruning_descends_its_penalties():
    model, optimizer = member("svd-pruning", lr=1, momentum=0, orthogonality=0.3, sparsity=0.2)
    layer = model[4]
    layer.V.data += 0.1 * torch.randn_like(layer.V)
    penalty = 0.3 * (layer.V.T @ layer.V - torch.eye(20)).square().sum() + 0.2 * layer.S.abs().sum()
    slopes = torch.autograd.grad(penalty, (layer.V, layer.S))
    expected = (layer.V - slopes[0], layer.S - slopes[1])
    (0 * layer.weight.sum()).backward()
    optimizer.step()
    assert torch.allclose(layer.V, expected[0], atol=1e-5)
    assert torch.allclose(layer.S, expected[1], atol=1e-5)


def test_misuse_is_explained():
    with pytest.raises(InputError, match="to_low_rank"):
        CondLR(network())
    model = to_low_rank(network())
    with pytest.raises(InputError, match="the model itself"):
        CondLR(model.parameters())
    for key, value in (("tolerance", -1), ("centre", "median"), ("lr", -1), ("momentum", 1)):
        with pytest.raises(InputError, match=key):
            CondLR(model, **{key: value})
    for name in ("cayley-sgd", "magnitude-pruning", "svd-pruning"):
        with pytest.raises(InputError, match="needs"):
            OPTIMIZERS.build(name, model, **FAMILY[name][0])


class InvertedResidual(nn.Sequential):
    def __init__(self, width):
        super().__init__(
            nn.Conv2d(width, 4 * width, 1, bias=False),
            nn.ReLU6(),
            nn.Conv2d(4 * width, 4 * width, 3, padding=1, groups=4 * width),
            nn.ReLU6(),
            nn.Conv2d(4 * width, width, 1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, inputs):
        return inputs + super().forward(inputs)


def test_a_mobilenet_converts_and_learns(capsys):
    stem, pool = nn.Conv2d(2, 16, 3, 2, 1), nn.AdaptiveAvgPool2d(1)
    blocks = (InvertedResidual(16), InvertedResidual(16))
    model = to_low_rank(nn.Sequential(stem, *blocks, pool, nn.Flatten(), nn.Linear(16, 3)))
    assert "1.2, 2.2 (a grouped convolution)" in capsys.readouterr().err
    losses = descend(model, CondLR(model), 10)
    assert losses[-1] < losses[0]
    assert_constrained(model, 0.1)


def test_a_resnet50_converts_and_takes_a_step():
    transformers = pytest.importorskip("transformers")
    model = to_low_rank(transformers.ResNetForImageClassification(transformers.ResNetConfig()))
    assert sum(isinstance(each, LowRank) for each in model.modules()) == 54
    model(torch.rand(2, 3, 64, 64), labels=torch.tensor([0, 1])).loss.backward()
    CondLR(model).step()
    assert_constrained(model, 0.1)
