import pytest
import torch
from torch import nn

from margrave.attacks import APGD, GAMA, PGD, Square, losses
from margrave.attacks.apgd import review_gaps
from margrave.attacks.fab import shortest_move
from margrave.attacks.oracle import Oracle
from margrave.attacks.scheduled import Shrinking
from margrave.attacks.square import bumps
from margrave.core.errors import InputError
from margrave.threats.l2 import unit_length
from margrave.threats.threat import Threat


def trial(logits, label):
    return losses.Trial(None, torch.tensor([logits]), torch.tensor([label]), torch.tensor([0]))


def test_losses_worked_by_hand():
    four = trial([5.0, 1.0, 3.0, -1.0], 0)
    assert float(losses.margin(four)) == -2
    assert float(losses.dlr(four)) == -2 / 4
    assert float(losses.targeted_dlr(torch.tensor([3]))(four)) == pytest.approx(-6 / 5)
    assert float(losses.dlr(trial([5.0, 1.0], 0))) == -4
    divergence = losses.divergence_from(torch.tensor([[2.0, 0.0, -1.0]]))
    assert float(divergence(trial([0.5, 1.0, -1.0], 0))) == pytest.approx(0.536608, abs=1e-6)


def test_apgd_reviews_at_the_published_steps():
    assert list(review_gaps(100)) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert list(review_gaps(3)) == [1, 2, 3]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_shortest_move_agrees_with_bisection(norm):
    slope, height = torch.randn(50, 40).double(), 6 * torch.randn(50, 1).double()
    down, up = -torch.rand(50, 40).double(), torch.rand(50, 40).double()
    heading = -height.sign() * (slope if norm == "l2" else slope.sign())
    low, high = torch.zeros_like(height), torch.full_like(height, 1e6)
    for _ in range(80):
        middle = (low + high) / 2
        gain = (slope * (middle * heading).clamp(down, up)).sum(1, keepdim=True).abs()
        low, high = middle.where(gain < height.abs(), low), high.where(gain < height.abs(), middle)
    move = shortest_move(slope, height, down, up, Threat(norm, 1).kind)
    torch.testing.assert_close(move, (high * heading).clamp(down, up), atol=5e-3, rtol=0)


def test_the_nearest_projection_spends_what_clipping_wastes():
    region = Threat("l2", 0.25).region(torch.tensor([[0.0, 0.5]]))
    far = torch.tensor([[-4.0, 3.5]])
    assert region.project(far)[0].tolist() == pytest.approx([0, 0.65], abs=1e-5)
    assert region.project(far, nearest=True)[0].tolist() == pytest.approx([0, 0.75], abs=1e-5)


def test_a_faint_gradient_gives_a_full_step():
    scaled = unit_length(torch.tensor([[3e-30, 4e-30], [0.0, 0.0]]))
    torch.testing.assert_close(scaled, torch.tensor([[0.6, 0.8], [0.0, 0.0]]))


@pytest.mark.parametrize("sides", [(1, 1), (1, 7), (2, 2), (5, 5), (8, 3)])
def test_square_patterns_have_length_one(sides):
    assert bumps(*sides).shape == sides
    assert float(bumps(*sides).norm()) == pytest.approx(1)


def test_the_oracle_repacks_rows_into_batches_and_counts_them():
    model, seen = nn.Linear(3, 2), []
    model.register_forward_pre_hook(lambda _, arguments: seen.append(len(arguments[0])))
    oracle, rows = Oracle(model, batch_size=4), torch.arange(10)
    probe = oracle.probe(torch.rand(10, 3), rows * 0, rows, losses.margin)
    torch.testing.assert_close(probe.gradient, (model.weight[1] - model.weight[0]).expand(10, 3))
    assert (seen, oracle.forward_passes, oracle.backward_passes) == ([3, 3, 4], 10, 10)


def test_averaged_draws_approach_a_random_model_s_mean_gradient():
    oracle = Oracle(lambda x: x * (1 + torch.randn_like(x)), draws=400)
    rows = torch.arange(1)
    gradient = oracle.probe(torch.ones(1, 2), rows, rows, losses.margin).gradient
    assert gradient[0].tolist() == pytest.approx([-1, 1], abs=0.2)


def test_a_search_leaves_each_example_at_its_first_break():
    model, inputs = nn.Linear(8, 4), torch.rand(20, 8)
    labels, generator = model(inputs).argmax(1), torch.Generator()
    found = APGD(loss="dlr", targets=9)(
        model, inputs, labels, Threat("linf", 1), generator=generator
    )
    assert (model(found.points).argmax(1) != labels).all()
    assert found.steps.max() < 10


def test_square_needs_no_gradient():
    class Opaque(nn.Linear):
        def forward(self, x):
            return torch.from_numpy(super().forward(x.flatten(1)).detach().numpy())

    model, inputs = Opaque(16, 2, bias=False), torch.randn(8, 1, 4, 4) / 4
    arguments = (model, inputs, model(inputs).argmax(1), Threat("linf", 0.5, box=None))
    points = Square(queries=300)(*arguments, generator=torch.Generator()).points
    assert (model(points).argmax(1) != arguments[2]).all()


@pytest.mark.parametrize(
    "build", [lambda: APGD(targets=2), lambda: Square(queries=0), lambda: GAMA(weight=-1)]
)
def test_bad_options_are_refused(build):
    with pytest.raises(InputError):
        build()


def test_a_shrinking_ball_reaches_a_slope_that_the_threat_s_ball_hides():
    class Thresholded(nn.Module):
        def forward(self, x):
            return nn.functional.pad(
                0.01 * x.sum(1, True) + 10 * (x[:, :1] - 0.4).relu() - 0.5, (1, 0)
            )

    arguments = (Thresholded(), torch.zeros(1, 16), torch.zeros(1).long(), Threat("l2", 0.5))
    for attack, prediction in ((PGD(start="none"), 0), (Shrinking(), 1)):
        points = attack(*arguments, generator=torch.Generator()).points
        assert points.norm() <= 0.5 and Thresholded()(points).argmax() == prediction
