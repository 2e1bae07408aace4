import copy
import json
import math

import pytest
import torch
from reference_models import reference_model
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from margrave.analysis.low_rank import analyse
from margrave.core.errors import InputError, MargraveWarning
from margrave.layers.low_rank.band import project_to_band
from margrave.layers.low_rank.convert import freeze, rank_for, restore_low_rank, to_low_rank
from margrave.layers.low_rank.modules import LowRank
from margrave.models.classic import lenet5, vgg16

pytestmark = pytest.mark.filterwarnings("ignore:Past break-even")


def diagonal(*values):
    return torch.tensor(values, dtype=torch.float64).diag()


def converted(model):
    return [name for name, each in model.named_modules() if isinstance(each, LowRank)]


@pytest.mark.parametrize(
    ("tolerance", "centre", "expected"),
    [
        (0.5, "rms", (2.592296, 2, 1.728198)),
        (0.1, "rms", (2.263116, 2.057378, 2.057378)),
        (0.5, "mean", (2.4, 2, 1.6)),
        (0.0, 1.0, (1, 1, 1)),
    ],
)
def test_band_of_a_diagonal_matrix(tolerance, centre, expected):
    banded = project_to_band(diagonal(3, 2, 1), tolerance, centre)
    assert torch.allclose(banded, diagonal(*expected), atol=1e-6)


def test_band_moves_when_applied_again():
    twice = project_to_band(project_to_band(diagonal(3, 2, 1), 0.5), 0.5)
    assert torch.allclose(twice, diagonal(2.564995, 2, 1.728198), atol=1e-6)


@pytest.mark.parametrize(
    ("tolerance", "expected"),
    [
        (0.5, [1.888117, 0.792672, -0.302774, 1.398219]),
        (0.0, [1.643168, 0.547723, -0.547723, 1.643168]),
    ],
)
def test_band_of_a_triangular_matrix(tolerance, expected):
    banded = project_to_band(torch.tensor([[2, 1], [0, 1]], dtype=torch.float64), tolerance)
    assert banded.flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_ranks_survive_rounding():
    assert [rank_for(n, 200, 0.7) for n in (1, 10, 100)] == [1, 3, 30]


def test_counts_of_one_layer():
    layer = to_low_rank(nn.Linear(800, 500, bias=False), compression=0.8)
    assert layer.rank == 100
    expected = {"dense": 400_000, "training": 140_000, "frozen": 130_000}
    assert analyse(layer, (800,))["parameters"] == expected


def test_break_even_is_at_the_worked_rank(recwarn):
    to_low_rank(nn.Linear(800, 500), ranks={"": 256})
    assert not recwarn
    with pytest.warns(MargraveWarning, match="break-even"):
        to_low_rank(nn.Linear(800, 500), ranks={"": 257})


@pytest.mark.parametrize(
    ("build", "shape", "compression", "expected"),
    [
        (lenet5, (1, 28, 28), 0.8, (430_500, 150_996, 140_780)),
        (lenet5, (1, 28, 28), 0.5, (430_500, 407_625, 344_300)),
        (vgg16, (3, 32, 32), 0.8, (15_239_872, 3_637_559, 3_542_918)),
    ],
)
def test_weights_of_the_papers_networks(build, shape, compression, expected):
    model = restore_low_rank(build(shape, 10), {"compression": compression})
    rows = analyse(model, shape)["layers"]
    forms = ("dense", "training", "frozen")
    assert tuple(sum(row["weights"][form] for row in rows) for form in forms) == expected


@pytest.mark.parametrize("form", ["usv", "diagonal", "uv"])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(5, 7), (3, 5)),
        (lambda: nn.Linear(7, 5, bias=False), (7,)),
        (lambda: nn.Conv1d(3, 4, 3, stride=2, padding=1), (3, 9)),
        (lambda: nn.Conv2d(3, 8, (3, 2), (2, 1), (2, 0), 2, bias=False), (3, 9, 8)),
        (lambda: nn.Conv2d(2, 30, 3, padding="same", padding_mode="reflect"), (2, 5, 5)),
        (lambda: nn.Conv2d(2, 3, 3, padding=(1, 2), padding_mode="circular"), (2, 5, 5)),
        (lambda: nn.Conv3d(2, 3, 2), (2, 3, 3, 3)),
    ],
)
def test_full_rank_layers_and_their_frozen_forms_equal_the_original(build, shape, form):
    layer, inputs = build().double(), torch.randn(2, *shape, dtype=torch.float64)
    low = to_low_rank(copy.deepcopy(layer), compression=0, form=form)
    frozen = freeze(low)
    assert torch.allclose(low(inputs), layer(inputs))
    assert torch.allclose(frozen(inputs), layer(inputs))
    assert torch.allclose(low.weight, layer.weight)
    assert [type(each) for each in frozen] == [type(layer)] * 2
    assert (low.bias is None) == (frozen[1].bias is None) == (layer.bias is None)


def test_truncation_drops_exactly_the_smallest_singular_values():
    layer = nn.Linear(30, 20).double()
    lost = torch.linalg.svdvals(layer.weight)[5:].norm()
    assert torch.allclose((to_low_rank(layer, compression=0.75).weight - layer.weight).norm(), lost)


def test_tolerance_applies_the_band_at_once():
    layer = to_low_rank(nn.Linear(30, 20), compression=0.2, tolerance=0.1)
    assert torch.linalg.cond(layer.S) <= 1.1 + 1e-6


def test_full_rank_conversion_keeps_a_trained_resnet(real_data):
    model, inputs = reference_model(real_data, "cifar10_resnet20"), torch.rand(4, 3, 32, 32)
    before = model(inputs)
    to_low_rank(model, compression=0)
    assert len(converted(model)) == 20
    assert torch.allclose(model(inputs), before, atol=1e-4)
    assert torch.allclose(freeze(model)(inputs), before, atol=1e-4)


class Doubled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.subclass = Doubled(4, 4)
        self.normed = parametrizations.weight_norm(nn.Linear(4, 4))
        self.pruned = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
        self.hooked, self.tied, self.twin, self.read, self.shared, self.head = (
            nn.Linear(4, 4) for _ in range(6)
        )
        self.hooked.register_forward_hook(lambda _, __, output: 10 * output)
        self.twin.weight = self.tied.weight
        self.again = self.shared
        self.grouped = nn.Conv1d(2, 2, 1, groups=2)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        x = self.twin(self.tied(self.hooked(self.pruned(self.normed(self.subclass(x))))))
        x = self.again(self.shared(x @ self.read.weight))
        return self.head(self.encoder(self.grouped(x)))


def test_what_cannot_be_converted_is_named_and_keeps_working(capsys):
    model, inputs = Awkward().eval(), torch.randn(3, 2, 4)
    with torch.no_grad():
        before = model(inputs)
        to_low_rank(model, compression=0)
        assert torch.allclose(model(inputs), before, atol=1e-5)
        frozen = freeze(model)
        assert torch.allclose(frozen(inputs), before, atol=1e-5)
    assert converted(model) == ["shared", "head"]
    assert model.again is model.shared
    assert frozen.again is frozen.shared
    said = capsys.readouterr().err
    for name in ("subclass", "normed", "pruned", "hooked", "twin", "read", "grouped", "self_attn"):
        assert name in said


def test_ranks_skip_modes_and_fixed_layers_are_respected():
    model = lenet5((1, 28, 28), 10).eval()
    model.conv2.requires_grad_(False)
    to_low_rank(model, ranks={"dense": 7}, skip=["conv1"])
    assert {name: getattr(model, name).rank for name in converted(model)} == {
        "conv2": 10,
        "dense": 7,
        "head": 10,
    }
    assert not any(each.training for each in model.modules())
    assert not any(each.requires_grad for each in model.conv2.parameters())


def test_the_blueprint_rebuilds_the_same_model():
    model = to_low_rank(lenet5((1, 8, 8), 3), ranks={"dense": 7}, skip=("conv1",), form="uv")
    stored = json.loads(json.dumps(model.blueprint))
    again = restore_low_rank(lenet5((1, 8, 8), 3), stored["low_rank"])
    again.load_state_dict(model.state_dict())
    inputs = torch.rand(2, 1, 8, 8)
    assert torch.equal(again(inputs), model(inputs))
    assert again.blueprint == stored
    with pytest.raises(InputError, match="already"):
        to_low_rank(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": 1}, "below 1"),
        ({"compression": math.nan}, "compression"),
        ({"tolerance": -0.1}, "tolerance"),
        ({"ranks": {"dense": 201}}, "1 to 200"),
        ({"ranks": {"dence": 2}}, "Did you mean 'dense'"),
        ({"skip": ["nothing"]}, "skip"),
        ({"skip": "dense"}, "skip"),
        ({"form": "svd"}, "form"),
        ({}, "head holds NaN"),
    ],
)
def test_a_refused_conversion_changes_nothing(options, message):
    model = lenet5((1, 8, 8), 3)
    model.head.weight.data[0, 0] = math.nan
    with pytest.raises(InputError, match=message):
        to_low_rank(model, **options)
    assert not converted(model)
    assert "low_rank" not in model.blueprint


def test_multiply_adds_agree_with_pytorchs_counter():
    dense = lenet5((1, 28, 28), 10)
    low = to_low_rank(copy.deepcopy(dense))
    counted = analyse(low, (1, 28, 28))
    for form, model in (("dense", dense), ("frozen", freeze(low))):
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 1, 28, 28))
        assert 2 * counted["multiply_adds"][form] == counter.get_total_flops()
        assert counted["parameters"][form] == sum(each.numel() for each in model.parameters())


def test_spectral_energy_of_a_known_matrix():
    layer = nn.Linear(4, 4, bias=False)
    layer.weight.data = diagonal(1, 4, 2, 2).float()
    (row,) = analyse(layer, (4,))["layers"]
    assert row["energy"] == pytest.approx([16 / 25, 20 / 25, 24 / 25, 1])
    assert row["energy_at_compression"]["0.5"] == pytest.approx(20 / 25)
    assert row["condition"] == pytest.approx(4)
    assert analyse(nn.ReLU(), (4,)) is None


def test_the_product_of_condition_numbers_is_no_bound():
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = diagonal(1, 0).float()
    found = analyse(to_low_rank(layer, compression=0.5), (2,), torch.tensor([[0.01, 1.0]]))
    assert found["log10_condition_product"] == 0
    assert found["measured_condition"] == pytest.approx(100.005, rel=1e-5)
