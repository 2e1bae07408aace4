import pytest
import torch
from torch import nn
from torch.nn import functional as F

from margrave.attacks import FGSM, PGD, Guided
from margrave.attacks.base import ATTACKS
from margrave.core.errors import InputError, MargraveWarning
from margrave.threats.threat import Threat


def run(attack, model, inputs, labels, threat):
    return attack(model, inputs, labels, threat, generator=torch.Generator().manual_seed(1))


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4)).double()


def batch(model):
    inputs = torch.rand(32, 6, dtype=torch.float64)
    return inputs, model(inputs).argmax(1)


class Ramp(nn.Module):
    def forward(self, x):
        return F.pad(10 * (x - 0.5), (1, 0))


@pytest.mark.parametrize(
    ("tau", "points", "steps", "loss"),
    [
        (0, (0.45, 0.485, 0.6, 0.98), [0, 3, 5, 0], 1.716623),
        (1, (0.43, 0.465, 0.6, 1), [1, 4, 5, 1], 1.826636),
        (2, (0.41, 0.445, 0.6, 1), [2, 5, 5, 2], 1.891656),
        (5, (0.35, 0.445, 0.6, 1), [5, 5, 5, 5], 2.006721),
    ],
)
def test_early_stop_on_one_input_worked_by_hand(tau, points, steps, loss):
    inputs = torch.tensor([[0.45], [0.545], [0.7], [0.98]], dtype=torch.float64)
    labels = torch.tensor([1, 1, 1, 0])
    attack = PGD(steps=5, step_size=0.2, start="none", stop_after=tau)
    found = run(attack, Ramp(), inputs, labels, Threat("linf", 0.1))
    assert found.points[:, 0].tolist() == pytest.approx(points, abs=1e-12)
    assert found.steps.tolist() == steps
    assert float(F.cross_entropy(Ramp()(found.points), labels)) == pytest.approx(loss, abs=1e-6)
    stopped = sum(each < 5 for each in steps) / 4
    assert attack.describe(found) == {"tau": tau, "stopped_early": stopped}


@pytest.mark.parametrize(("tau", "iterate"), [(0, 1), (1, 3), (2, 4)])
def test_misclassified_points_need_not_be_consecutive(tau, iterate):
    class Scripted(nn.Module):
        def forward(self, x):
            wrong = torch.tensor([0, 1, 0, 1, 1, 0, 0, 0, 0, 0])[(x * 100).round().long()]
            return F.pad(x + 2 * wrong - 1, (1, 0))

    attack = PGD(steps=10, step_size=0.1, start="none", stop_after=tau)
    found = run(attack, Scripted(), torch.zeros(1, 1), torch.tensor([0]), Threat("linf", 0.1))
    assert int(found.steps) == iterate
    assert float(found.points) == pytest.approx(iterate / 100)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("loss", ["ce", "kl", "margin", "dlr"])
@pytest.mark.parametrize("tau", [7, 20])
def test_a_stop_after_all_steps_is_plain_pgd_exactly(norm, loss, tau):
    model = network()
    arguments = (model, *batch(model), Threat(norm, 0.4))
    plain = run(PGD(steps=7, loss=loss), *arguments)
    late = run(PGD(steps=7, loss=loss, stop_after=tau), *arguments)
    assert torch.equal(plain.points, late.points)
    assert (late.steps == 7).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_pgd_follows_the_textbook_loop(norm):
    model = network()
    inputs, labels = batch(model)
    points = inputs
    for _ in range(6):
        points = points.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(points), labels), points)
        if norm == "linf":
            change = (points + 0.075 * gradient.sign() - inputs).clamp(-0.3, 0.3)
        else:
            change = (points + 0.075 * F.normalize(gradient) - inputs).renorm(2, 0, 0.3)
        points = (inputs + change).clamp(0, 1)
    attack = PGD(steps=6, step_size=0.25, start="none")
    found = run(attack, model, inputs, labels, Threat(norm, 0.3))
    torch.testing.assert_close(found.points, points, atol=1e-6, rtol=0)


def test_only_active_examples_reach_the_model():
    model, seen = network(), []
    inputs, labels = batch(model)
    model.register_forward_pre_hook(lambda _, arguments: seen.append(len(arguments[0])))
    found = run(PGD(stop_after=0), model, inputs, labels, Threat("linf", 0.3))
    assert sum(seen) == (found.steps + 1).clamp(max=10).sum() < 320


def test_a_schedule_gives_the_tau_of_the_moment():
    attack = ATTACKS.build("pgd", stop_after=[[0, 0], [0.5, 1], [0.75, 2]])
    assert [attack.at(f).stop_after for f in (0, 0.49, 0.5, 0.8, 1)] == [0, 0, 1, 2, 2]
    assert PGD().at(0.5) == PGD()


def test_fgsm_takes_one_full_step_along_the_signs():
    model = network()
    inputs, labels = batch(model)
    leaf = inputs.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(leaf), labels), leaf)
    found = run(FGSM(), model, inputs, labels, Threat("linf", 0.1))
    torch.testing.assert_close(found.points, (inputs + 0.1 * gradient.sign()).clamp(0, 1))


def test_the_guide_joins_every_second_call_and_survives_a_checkpoint():
    model = network()
    arguments = (model, *batch(model), Threat("l2", 0.5))
    attack, unguided, resumed = Guided(weight=500), Guided(weight=0), Guided(weight=500)
    assert torch.equal(run(attack, *arguments).points, run(unguided, *arguments).points)
    resumed.load_state_dict(attack.state_dict())
    second = run(attack, *arguments).points
    assert not torch.allclose(second, run(unguided, *arguments).points)
    assert torch.equal(second, run(resumed, *arguments).points)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"steps": -1}, "steps"),
        ({"stop_after": -1}, "stop_after"),
        ({"stop_after": [(0.5, 1)]}, "start at 0"),
        ({"stop_after": [(0, 0), (50, 1)]}, "at most 1"),
        ({"stop_after": [0, 1]}, "stop_after of PGD"),
        ({"loss": "kl", "start": "none"}, "no gradient"),
        ({"loss": "xent"}, "loss of PGD"),
        ({"step_size": 0}, "step_size"),
        ({"noise": -1}, "noise"),
    ],
)
def test_bad_options_are_named(options, named):
    with pytest.raises(InputError, match=named):
        PGD(**options)


def test_steps_too_short_to_reach_the_edge_are_warned_of():
    with pytest.warns(MargraveWarning, match="share of the radius"):
        PGD(steps=10, step_size=0.007)
