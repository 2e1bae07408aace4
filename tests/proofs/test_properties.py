"""Verifiers on general properties and boxes, held against worked examples and a full grid."""

import itertools
from dataclasses import replace

import pytest
import torch
from random_networks import Function, max_min
from torch import nn

from margrave.graph.capture import capture
from margrave.proofs.crown.alpha_crown import AlphaCROWN
from margrave.proofs.crown.crown import CROWN
from margrave.proofs.crown.intermediate_bounds import IntermediateBounds
from margrave.proofs.domain import Domain, L2Ball
from margrave.proofs.lipschitz.analysis import Analysis
from margrave.proofs.property import Property
from margrave.proofs.sdp.sdp_crown import SDPCROWN
from margrave.proofs.sdp.semidefinite import Semidefinite
from margrave.proofs.verifier import Query

VERIFIERS = [CROWN(1e9), AlphaCROWN(1e9, 8), SDPCROWN(1e9, 8), Semidefinite(1e9, 4)]


def exact(*values):
    return torch.tensor(values, dtype=torch.float64)


def query(model, domain, claim):
    bounds = IntermediateBounds(Analysis(capture(model, domain.anchor.shape[1:])))
    wanted = torch.ones(len(claim.rows), int(claim.clauses.max()) + 1, dtype=torch.bool)
    return Query(bounds, domain, claim, wanted)


@pytest.mark.parametrize("verifier", VERIFIERS)
def test_a_clause_needs_one_true_atom_on_the_box_and_none_at_the_anchor(verifier):
    # On [1, 2] the outputs are x and 0. At the anchor, -3, they are 0 and 3.
    model = Function(lambda x: torch.cat([x, -x], 1).relu())
    domain = Domain.box(exact([-3]), exact([1]), exact([2]))
    # y0 > 5 or y0 - y1 > 1/2; then y1 > 1 or y0 > 3/2, which holds at the anchor.
    rows, offsets = exact([[1, 0], [1, -1], [0, 1], [1, 0]]), exact([-5, -0.5, -1, -1.5])
    verdicts = verifier.verify(
        query(model, domain, Property(rows, offsets, torch.tensor([0, 0, 1, 1])))
    )
    assert verdicts.proved.tolist() == [[True, False]]
    assert verdicts.lower[0].tolist() == pytest.approx([0.5, -0.5], abs=1e-4)


def test_a_search_proves_an_atom_that_fails_at_an_anchor_outside_the_box():
    # On [-1, 3], relu(x) - x/2 + 1/4 ≥ 1/4. The default lower line, x, gives only -1/4.
    model = Function(lambda x: x.relu() - x / 2 - 2 * (x - 4).relu())
    claim = Property(exact([[1]]), exact([0.25]), torch.tensor([0]))
    asked = query(model, Domain.box(exact([9]), exact([-1]), exact([3])), claim)
    assert model(exact([9])) < -0.25 and not CROWN(1e9).verify(asked).proved
    assert AlphaCROWN(1e9, 40).verify(asked).proved


def test_a_ball_meets_a_box_that_excludes_its_centre():
    # The first entry must rise by 3, which leaves 4 of the radius 5 for the second to fall.
    box = Domain.box(exact([0, 0]), exact([3, -9]), exact([9, 9]))
    bound = replace(box, ball=L2Ball(5.0)).lowest(exact([[1, 1]])).item()
    assert -1.5 < bound <= 3 - 4 and box.lowest(exact([[1, 1]])).item() == pytest.approx(3 - 9)


def test_a_tie_and_a_nan_prove_nothing():
    domain = Domain.box(exact([0]), exact([1]), exact([2]))
    claim = Property(exact([[1]] * 3), exact([-1, torch.nan, -0.999]), torch.arange(3))
    assert CROWN(0).verify(query(nn.ReLU(), domain, claim)).proved.tolist() == [[0, 0, 1]]


def random_problem(model, count):
    """Return boxes far from their anchors, and two clauses of two atoms that are nearly ties."""
    middle, half = torch.randn(count, 2).double(), 0.1 + 0.4 * torch.rand(count, 2).double()
    anchor = middle + (half + 2 * torch.rand(count, 2)) * torch.randn(count, 2).sign()
    rows = torch.randn(count, 4, 3).double()
    offsets = 0.1 * torch.randn(count, 4) - (rows @ model(middle)[:, :, None])[:, :, 0]
    domain = Domain.box(anchor, middle - half, middle + half)
    assert not domain.holds_anchor.any()
    claim = Property(rows, offsets, torch.tensor([0, 1, 0, 1]))
    return query(model, domain, claim), middle - half, middle + half


def on_a_grid(model, asked, low, high):
    """Return a grid of each box, and the value of each clause at its points."""
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 65).double()] * 2)
    points = low[:, None].lerp(high[:, None], grid)
    outputs = model(points.flatten(0, 1)).unflatten(0, points.shape[:2])
    atoms = outputs @ asked.property.rows.mT + asked.property.offsets[:, None]
    return points, atoms.unflatten(2, (2, 2)).amax(2)


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(),
        nn.Tanh(),
        nn.GELU(),
        nn.LeakyReLU(-0.5),
        Function(max_min),
        nn.Softmax(1),
        Function(lambda x: nn.functional.max_pool1d(x[:, None], 3, 1, 1)[:, 0]),
    ],
)
@pytest.mark.parametrize("seed", range(2))
@torch.no_grad()
def test_no_false_clause_is_proved_and_most_true_ones_are(activation, seed):
    torch.manual_seed(seed)
    layers = [nn.Linear(n, m).double() for n, m in itertools.pairwise([2, 6, 6, 3])]
    model = nn.Sequential(layers[0], activation, layers[1], activation, layers[2])
    asked, low, high = random_problem(model, 16)
    truth = on_a_grid(model, asked, low, high)[1].amin(1)
    assert (truth < 0).sum() >= 4 and (truth > 0).sum() >= 4
    # A softmax has no linear bounds, only a range that grows with the distance from the anchor.
    far = 0.05 if isinstance(activation, nn.Softmax) else 0.5
    centred = replace(asked, domain=Domain.box((low + high) / 2, low, high))
    cases = [(verifier, asked, far) for verifier in VERIFIERS] + [(VERIFIERS[0], centred, 0.5)]
    for verifier, question, share in cases:
        verdicts = verifier.verify(question)
        assert (verdicts.lower <= truth).all()
        assert verdicts.proved.sum() >= share * (truth > 0).sum()


class Branches(nn.Module):
    """Paths part and meet again, in a sum, in a sum of a node with itself, and side by side."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        self.layers = nn.ModuleList(nn.Linear(*n) for n in [(2, 6), (6, 6), (6, 6), (14, 3)])

    def forward(self, x):
        first, left, right, last = self.layers
        hidden = self.activation(first(x))
        residual, plain = self.activation(left(hidden)) + hidden, self.activation(right(hidden))
        return last(torch.cat([residual + residual, plain, x], 1))


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(-2.0), nn.SiLU()])
@torch.no_grad()
def test_branches_are_bounded_on_a_ball_cut_by_a_box_without_its_centre(activation):
    torch.manual_seed(1)
    model = Branches(activation).double()
    asked, low, high = random_problem(model, 32)
    points, clauses = on_a_grid(model, asked, low, high)
    box, radius = asked.domain, 2.0
    outside = (points - box.anchor[:, None]).norm(dim=2) > radius
    truth = clauses.masked_fill(outside[:, :, None], torch.inf).amin(1)
    cut = outside.any(1) & ~outside.all(1)
    assert (truth[cut] < 0).any()
    domain = replace(box, ball=L2Ball(radius), reach=box.reach.clamp(max=radius))
    for verifier in VERIFIERS:
        verdicts = verifier.verify(replace(asked, domain=domain))
        assert (verdicts.lower <= truth).all() and verdicts.proved[cut].any()
