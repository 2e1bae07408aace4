import copy
import itertools
import math

import pytest
import torch
from reference_models import Block
from torch import nn
from torch.nn import functional as F

from margrave.core.errors import InputError
from margrave.estimates import Estimator
from margrave.layers.standardise import Standardise


def dense(rows):
    weight = torch.tensor(rows, dtype=torch.float64)
    layer = nn.Linear(*reversed(weight.shape), dtype=torch.float64)
    layer.weight.data = weight
    return layer


def three_classes(activation=nn.ReLU):
    return nn.Sequential(
        dense([[1, 2], [-1, 1], [2, -1]]),
        activation(),
        dense([[1, -1, 1], [2, 1, -1]]),
        activation(),
        dense([[1, 0], [-1, 1], [0, -2]]),
    )


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def table(model, shape, *, classes=3, iterations=200, scale=None, **options):
    estimate = Estimator(model, shape, iterations=iterations, scale=scale)()
    return estimate.pairs(torch.arange(classes), **options)


def whole(model, shape, classes=2, **options):
    slopes = table(model, shape, classes=classes, granularity="global", **options)
    return slopes[0, 1].item() / math.sqrt(2)


def max_min(x):
    a, b = x.chunk(2, 1)
    return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [12.567276, 13.535183, 19.801969]),
        ({"bound": "naive"}, [14.491377, 14.491377, 20.493902]),
        ({"granularity": "shortcut"}, [14.113740, 14.113740, 19.959842]),
        ({"granularity": "per_class"}, [13.701604, 17.895180, 20.993640]),
        ({"granularity": "global"}, [20.449668] * 3),
    ],
)
def test_worked_example_of_three_classes(options, expected):
    slopes = table(three_classes(), (2,), **options)
    assert slopes[[0, 0, 1], [1, 2, 2]].tolist() == pytest.approx(expected, abs=2e-6)
    assert torch.allclose(slopes, slopes.T)
    assert not slopes.diagonal().any()


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (lambda: nn.LeakyReLU(0.1), 14.419690),
        (lambda: nn.PReLU(init=0.1, dtype=torch.float64), 14.419690),
        (nn.Sigmoid, 0.903756),
        (lambda: Function(torch.abs), 14.923692),
    ],
)
def test_other_slopes(activation, expected):
    assert whole(three_classes(activation), (2,), 3) == pytest.approx(expected, abs=2e-6)


def test_cancellation_with_a_single_logit():
    model = nn.Sequential(dense([[1], [1]]), nn.ReLU(), dense([[1, -1]]))
    assert table(model, (1,), classes=2)[0, 1].item() == pytest.approx(1)
    assert table(model, (1,), classes=2, bound="naive")[0, 1].item() == pytest.approx(2)


def test_residual_block_once_and_twice():
    inner, outer = dense([[1, 2], [0, 1]]), dense([[-0.5, 0], [0.5, -0.5]])
    block = Function(lambda x, w, g: x + g(w(x).relu()), inner, outer)
    assert whole(block, (2,)) == pytest.approx(2.324079, abs=2e-6)
    assert whole(block, (2,), bound="naive") == pytest.approx(2.953140, abs=2e-6)
    assert whole(nn.Sequential(block, block), (2,)) == pytest.approx(4.693103, abs=2e-6)


def test_max_min_cuts_the_chain_and_counts_once():
    model = nn.Sequential(dense([[1], [0]]), Function(max_min), dense([[0, 1]]))
    assert table(model, (1,), classes=2)[0, 1].item() == pytest.approx(1)
    stacked = nn.Sequential(*[Function(max_min)] * 3, dense([[1, 0], [0, 1]]))
    assert whole(stacked, (2,)) == pytest.approx(1)


@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect"])
def test_relu_chain_is_the_mean_over_all_cuts(mode):
    layers = [
        nn.Sequential(Standardise(0.3, 0.5), nn.Conv2d(1, 2, 3, 2, 1, padding_mode=mode)),
        nn.Sequential(nn.Conv2d(2, 4, 2, groups=2), nn.BatchNorm2d(4)),
        nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(4, 5)),
        nn.Linear(5, 3),
    ]
    layers[1][1].running_var.uniform_(0.2, 2)
    model = nn.Sequential(*[each for layer in layers for each in (layer, nn.ReLU(True))][:-1])
    x, matrices = torch.zeros(1, 1, 6, 6).double(), []
    for layer in model.double().eval()[::2]:
        matrices.append(torch.autograd.functional.jacobian(layer, x).reshape(-1, x.numel()))
        x = layer(x).detach()
    matrices[-1] = matrices[-1][:1] - matrices[-1][1:2]
    total = 0
    for cuts in itertools.product((False, True), repeat=3):
        product, piece = 1, matrices[0]
        for cut, matrix in zip(cuts, matrices[1:], strict=True):
            product *= torch.linalg.matrix_norm(piece, 2) if cut else 1
            piece = matrix if cut else matrix @ piece
        total += product * piece.norm() / 8
    assert table(model.train(), (1, 6, 6))[0, 1].item() == pytest.approx(total.item(), rel=1e-4)


def hooked():
    layer = nn.Conv2d(2, 2, 1)
    layer.register_forward_hook(lambda module, inputs, output: 10 * output)
    return layer


BODIES = {
    "residual": lambda: nn.Sequential(Block(2, 2), Block(2, 4)),
    "hook": hooked,
    "parametrised": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 3)),
    "concatenation": lambda: Function(lambda x, f: torch.cat([x, F.gelu(f(x))], 1), hooked()),
    "padding": lambda: Function(lambda x: torch.cat([x, x.new_zeros(x.shape)], 1) / 0.3 - 1),
    "max pool": lambda: nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.AdaptiveMaxPool2d(3)),
    "l2 pool": lambda: nn.LPPool2d(2, 2),
    "resize": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.SiLU(), nn.PixelUnshuffle(2)),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(2, 2, 3, 2), nn.ELU(2.0)),
    "sort": lambda: Function(lambda x: (1 - x).sort(1).values.permute(0, 2, 3, 1).mean(1)),
    "clamp": lambda: Function(lambda x: x.clamp(0, 1).max(1).values - 2 * x[:, 0].tanh()),
}


@pytest.mark.parametrize("name", BODIES)
def test_converged_estimates_cover_the_gradients(name):
    body, inputs = BODIES[name]().eval(), torch.randn(64, 2, 4, 4, requires_grad=True)
    model = nn.Sequential(body, nn.Flatten(), nn.Linear(body(inputs)[0].numel(), 3))
    logits = model(inputs)
    (gradients,) = torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), inputs)
    estimate = Estimator(model, (2, 4, 4))()
    liplt, naive = (estimate.pairs(torch.tensor([0]), bound=b)[0, 1] for b in ("liplt", "naive"))
    assert gradients.flatten(1).norm(dim=1).max() <= liplt * 1.01
    assert liplt <= naive * 1.01
    liplt.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_gradient_matches_a_finite_difference():
    model = three_classes()
    table(model, (2,)).sum().backward()
    for layer in model[::2]:
        direction, totals = torch.randn_like(layer.weight), []
        for step in (1e-5, -2e-5):
            layer.weight.data += step * direction
            totals.append(table(model, (2,), iterations=1).sum().item())
        layer.weight.data += 1e-5 * direction
        slope = (layer.weight.grad * direction).sum().item()
        assert (totals[0] - totals[1]) / 2e-5 == pytest.approx(slope, rel=1e-4)


def test_directions_share_the_gradient_and_keep_the_value():
    first = dense(torch.diag(torch.tensor([2.0, 2.0, 1.0, 0.5])).tolist())
    model = nn.Sequential(first, Function(torch.abs), dense([[1, 0, 0, 0]]))
    slope = table(model, (4,), classes=2, directions=3)[0, 1]
    slope.backward()
    assert slope.item() == pytest.approx(2)
    shared = torch.diag(torch.tensor([0.5, 0.5, 0, 0])).double()
    assert torch.allclose(first.weight.grad, shared, atol=1e-6)
    residual = nn.Sequential(Block(2, 2), nn.Flatten(), nn.Linear(8, 3))
    one, many = (table(residual, (2, 2, 2), directions=count) for count in (1, 16))
    assert torch.allclose(one, many, rtol=1e-3)


def test_marked_modules_are_not_looked_into():
    runs = []
    free = Function(lambda x: runs.append(1) or x / x.norm())
    free.nonexpansive = True
    affine = Function(
        lambda x, f: torch.fft.ifft(torch.fft.fft(f(x))).real, dense([[3, 0], [0, 1]])
    )
    affine.affine_map = True
    model = nn.Sequential(free, affine, free, dense([[2, 0], [0, 2]]))
    estimator = Estimator(model, (2,))
    runs.clear()
    assert estimator().pairs(torch.tensor([0]))[0, 1].item() == pytest.approx(6 * math.sqrt(2))
    assert not runs


def test_scale_measures_each_feature_in_its_own_unit():
    slopes = table(dense([[1, 1], [0, 0]]), (2,), classes=2, scale=(3.0, 4.0))
    assert slopes[0, 1].item() == pytest.approx(5)


def test_log_probabilities_have_the_margins_of_their_logits():
    model = three_classes()
    assert torch.equal(table(model, (2,)), table(nn.Sequential(model, nn.LogSoftmax(1)), (2,)))


@pytest.mark.parametrize("directions", [1, 4])
def test_vectors_recover_from_a_zero_layer(directions):
    model = three_classes()
    estimator, weight = Estimator(model, (2,), iterations=100), model[0].weight.data
    model[0].weight.data = torch.zeros_like(weight)
    estimator().pairs(torch.arange(3), directions=directions).sum().backward()
    assert model[2].weight.grad.isfinite().all()
    model[0].weight.data = weight
    assert estimator().pairs(torch.arange(3), directions=directions)[0, 1].item() == pytest.approx(
        12.567276, abs=2e-6
    )


def test_state_resumes_exactly_and_the_model_is_untouched():
    model = nn.Sequential(Block(2, 2), nn.Flatten(), nn.Dropout(), nn.Linear(32, 3))
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    labels, first = torch.arange(3), Estimator(model, (2, 4, 4))
    first().pairs(labels, directions=2)
    state = first.state_dict()
    with torch.no_grad():
        first(advance=False).pairs(labels, bound="naive")
    assert first.state_dict().keys() == state.keys()
    second = Estimator(model, (2, 4, 4))
    second.load_state_dict(state)
    with torch.autocast("cpu"):
        resumed = second().pairs(labels, directions=2)
    assert torch.equal(first().pairs(labels, directions=2), resumed)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("activation", "stored"),
    [(nn.LeakyReLU(-1.0), (2, 1)), (nn.ELU(-1.0), (2, 1)), (Function(torch.abs), (1, 1))],
)
def test_stored_vectors_resume_when_slopes_are_symmetric(activation, stored):
    """``stored`` counts the paths from each map, as checkpoints already hold them."""
    model = nn.Sequential(nn.Linear(2, 2), activation, nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 3))
    state = {f"liplt.1.{place}": torch.eye(2)[:paths] for place, paths in enumerate(stored)}
    estimator = Estimator(model, (2,))
    estimator.load_state_dict(state | {"liplt.1.owed": torch.tensor(0)})
    assert all(torch.equal(estimator.state_dict()[key], each) for key, each in state.items())


def test_one_refusal_lists_every_place():
    model = nn.Sequential(
        nn.LayerNorm(4),
        Function(lambda x: x * x),
        Function(lambda x: x if x.sum() > 0 else -x),
        nn.BatchNorm1d(4, track_running_stats=False),
        Function(F.dropout),
    )
    expected = r"(?s)2 +reads.*0 +layer_norm.*1 +mul.*3 +batch_norm.*4 +dropout.*adversary"
    with pytest.raises(InputError, match=expected):
        Estimator(model, (4,))
    with pytest.raises(InputError, match="shape"):
        Estimator(nn.Linear(3, 2), (4,))
