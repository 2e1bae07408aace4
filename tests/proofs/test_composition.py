"""LipLT and ECLipsE-Fast on examples that can be worked by hand, and against enumeration."""

import itertools
import math

import pytest
import torch
from random_networks import Function, max_min
from torch import nn
from torch.nn import functional as F

from margrave import lipschitz_bound
from margrave.graph.capture import capture
from margrave.proofs.lipschitz.analysis import Analysis
from margrave.proofs.lipschitz.linearised import Rows
from margrave.proofs.lipschitz.multipliers import block_bound, diagonal

THREE_CLASSES = [[1, 2], [-1, 1], [2, -1]], [[1, -1, 1], [2, 1, -1]], [[1, 0], [-1, 1], [0, -2]]
W = torch.tensor([[1.0, 2], [0, 1]], dtype=torch.float64)
G = torch.tensor([[-0.5, 0], [0.5, -0.5]], dtype=torch.float64)


def near(expected):
    return pytest.approx(expected, abs=2e-6)


def chain(weights, activation=nn.ReLU):
    layers = []
    for rows in weights:
        weight = torch.as_tensor(rows, dtype=torch.float64)
        layers += [nn.Linear(*weight.shape[::-1]).double(), activation()]
        layers[-2].weight.data = weight
    return nn.Sequential(*layers[:-1])


def analyse(model, *shape):
    return Analysis(capture(model, shape))


def overall(analysis):
    return [analysis.bounds(method)[-1] for method in ("naive", "liplt", "eclipse", "least")]


def residual(outer=G):
    return Function(lambda x, w, g: x + F.linear(F.linear(x, w).relu(), g), W, outer)


def test_two_paths_that_cancel():
    assert overall(analyse(chain([[[1], [1]], [[1, -1]]]), 1)) == near([2, 1, 1.414214, 1])


def test_three_classes():
    analysis = analyse(chain(THREE_CLASSES), 2)
    assert overall(analysis) == near([14.923692, 14.460099, 14.255022, 14.255022])
    assert analysis.bounds("liplt")[3] == near(6.311856)

    def pairs(*options):
        table = analysis.pairs(*options)
        assert torch.equal(table, table.T) and not table.diagonal().any()
        return table[[0, 0, 1], [1, 2, 2]].tolist()

    assert pairs("naive") == near([14.491377, 14.491377, 20.493902])
    assert pairs("liplt", "shortcut") == near([14.113740, 14.113740, 19.959842])
    assert pairs("liplt") == near([12.567276, 13.535183, 19.801969])
    assert pairs("eclipse") == near([12.110380, 13.046046, 19.534104])
    assert pairs("liplt", "global") == near([20.449668] * 3)
    assert pairs("liplt", "per_class") == near([13.701604, 17.895180, 20.993640])
    least = zip([10.816654, 12.165525, 19.313208], pairs(), pairs("eclipse"), strict=True)
    assert all(truth <= ours <= other for truth, ours, other in least)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (lambda: nn.LeakyReLU(0.1), 14.419690),
        (nn.Sigmoid, 0.903756),
        (lambda: Function(torch.abs), 14.923692),
    ],
)
def test_other_slopes(activation, expected):
    assert analyse(chain(THREE_CLASSES, activation), 2).bounds("liplt")[-1] == near(expected)


def test_the_three_multipliers_of_a_residual_block():
    def with_multiplier(multiplier, outer=G):
        linear = Rows(torch.eye(2) + outer @ W / 2)
        return block_bound(linear, Rows(outer), Rows(W), 0.5, multiplier)

    aol, sll = (diagonal(W, W.new_tensor(q)) for q in ([1, 1], [1, 2]))
    assert (aol.tolist(), sll.tolist()) == ([7, 3], [9, 2])
    assert with_multiplier(W.new_ones(2)) == near(2.324079)
    # The closed forms take ‖T^-½ W‖ as 1, and so do these choices.
    assert [with_multiplier(aol), with_multiplier(sll)] == near([2.336792, 2.438821])
    assert with_multiplier(aol, -2 * W.T / aol) == near(1.952381)


def test_residual_blocks():
    naive, liplt, _, least = overall(analyse(residual(), 2))
    assert naive == near(2.953140)
    assert 2.248307 <= least <= liplt <= 2.324079 + 2e-6
    twice = lipschitz_bound(nn.Sequential(residual(), residual()), (2,)).value
    assert 4.457603 <= twice <= 4.693103 + 2e-6


def test_an_sll_block_keeps_its_constant():
    assert lipschitz_bound(residual(-2 * W.T / W.new_tensor([7, 3])), (2,)).value == near(1)


def test_max_min_is_not_given_the_slopes_of_relu():
    model = chain([[[1], [0]], [[0, 1]]], lambda: Function(max_min))
    assert lipschitz_bound(model, (1,)).value == near(1)


def test_symbols_of_zero_padded_layers_are_not_multiplied():
    model = nn.Sequential(nn.Conv1d(1, 2, 3, padding=1), nn.Conv1d(2, 1, 3, padding=1))
    model[0].weight.data = torch.tensor([[[1.0, 0, 0]], [[0, 1, 0]]])
    model[1].weight.data = torch.tensor([[[0.0, 0, 1], [0, -1, 0]]])
    assert lipschitz_bound(model, (1, 5)).value == near(1)


@pytest.mark.parametrize(("mode", "slope"), [("circular", 9), ("replicate", 9), ("reflect", 10)])
def test_the_padding_mode_counts(mode, slope):
    convolution = nn.Conv2d(1, 1, 3, padding=1, padding_mode=mode)
    nn.init.ones_(convolution.weight)
    model = nn.Sequential(convolution, nn.ReLU(), Function(lambda x: x.sum((1, 2, 3)) / 4))
    assert slope <= lipschitz_bound(model, (1, 4, 4)).value <= 1.1 * slope


def test_the_strided_adjoint_keeps_its_last_row():
    convolution = nn.Conv2d(1, 1, 3, 2, 1)
    convolution.weight.data = F.pad(torch.ones(1, 1, 1, 1), (2, 0, 2, 0))
    model = nn.Sequential(convolution, nn.ReLU(), Function(lambda x: x.sum((1, 2, 3))))
    assert lipschitz_bound(model, (1, 4, 4)).value == near(2)


def test_a_relu_chain_matches_the_mean_over_all_cuts():
    widths = [12, 30, 7, 20, 20, 9, 15, 4]
    weights = [torch.randn(m, n).double() for n, m in itertools.pairwise(widths)]

    def piece(start, end):
        matrix = torch.linalg.multi_dot(
            [*weights[start:end][::-1], torch.eye(widths[start]).double()]
        )
        return float(torch.linalg.matrix_norm(matrix, 2))

    products = [
        math.prod(itertools.starmap(piece, itertools.pairwise([0, *cuts, 7])))
        for count in range(7)
        for cuts in itertools.combinations(range(1, 7), count)
    ]
    assert analyse(chain(weights), 12).bounds("liplt")[-1] == pytest.approx(sum(products) / 64)


def test_no_pattern_of_active_units_exceeds_a_bound():
    for _ in range(8):
        weights = [torch.randn(m, n).double() for n, m in itertools.pairwise([3, 3, 4, 3])]
        analysis = analyse(chain(weights), 3)
        on = torch.cartesian_prod(*[torch.tensor([0.0, 1.0]).double()] * 7)[:, None]
        jacobians = (weights[2] * on[..., :4]) @ (weights[1] * on[..., 4:]) @ weights[0]
        assert torch.linalg.matrix_norm(jacobians, 2).max() <= min(overall(analysis))
        slopes = (jacobians[:, :, None] - jacobians[:, None]).norm(dim=3).amax(0)
        assert (slopes <= analysis.pairs()).all()


def test_a_deep_chain_with_a_thousand_classes():
    widths = [8] * 40 + [1000]
    model = chain([torch.randn(m, n) / 3 for n, m in itertools.pairwise(widths)])
    analysis = analyse(model, 8)
    table = analysis.pairs()
    assert table.shape == (1000, 1000) and (table <= analysis.pairs("naive") / 100).all()


def test_the_ledger_shows_where_the_constant_comes_from():
    bound = lipschitz_bound(chain([[[3]], [[5]]]), (1,))
    assert [(each.layer, each.operator) for each in bound.ledger] == [
        ("0", "dense"),
        ("1", "relu"),
        ("2", "dense"),
    ]
    assert [each.norm for each in bound.ledger] == near([3, 1, 5])
    assert str(bound).endswith("15") and isinstance(bound.value, float)
