import pytest
import torch
from torch import nn
from torch.nn import functional as F

from margrave.core.errors import InputError
from margrave.estimates import Estimator
from margrave.objectives.crm import CRM
from margrave.objectives.objective import Objective
from margrave.objectives.step import Progress, Step
from margrave.threats.threat import Threat

INPUTS = torch.tensor([[1, 0], [0, 1], [0, 3], [0, 1]], dtype=torch.float64)
LABELS = torch.tensor([0, 1, 1, 0])
FIT = 1.260612


def three_classes():
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 3))
    weights = [[[1, 2], [-1, 1], [2, -1]], [[1, -1, 1], [2, 1, -1]], [[1, 0], [-1, 1], [0, -2]]]
    biases = [[0, 1, -1], [0.5, 0], [0, 0, 0]]
    for layer, weight, bias in zip(model[::2], weights, biases, strict=True):
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return model.double()


def step_of(model, *, inputs=INPUTS, radius=0.3, progress=None):
    estimator = Estimator(model, (2,), iterations=100)
    threat = Threat("l2", radius, box=None)
    return Step(model, inputs, LABELS, threat, progress or Progress(), estimator=estimator)


def loss(step, **options):
    term = CRM(**{"weight": 2, "sharpness": 5, "reach": 0.5} | options)
    return F.cross_entropy(step.logits, LABELS) + term(step)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.976813),
        ({"form": "hard"}, 1.294654),
        ({"reach": 10}, 0.539250),
        ({"reach": 10, "form": "hard"}, 1.295911),
        ({"reach": 0.3}, FIT),
        ({"reach": 0.3, "form": "hard"}, FIT),
        ({"form": "linear"}, FIT - (0.318287 + 0.397859) / 2),
        ({"form": "linear", "bound": "naive"}, FIT - (4 + 5) / 14.491377 / 2),
        ({"form": "linear", "granularity": "shortcut"}, FIT - (4 + 5) / 14.113740 / 2),
        ({"form": "linear", "granularity": "global"}, FIT - (4 + 5) / 20.449668 / 2),
        ({"form": "linear", "bound": 20.0}, FIT - (4 + 5) / 20 / 2),
    ],
)
def test_worked_example(options, expected):
    assert loss(step_of(three_classes()), **options).item() == pytest.approx(expected, abs=2e-6)


def test_gradient_flows_through_the_estimate():
    model = three_classes()
    loss(step_of(model)).backward()
    expected = [-0.110467, -1.343211, 0.066823, 1.355667, 0.043643, -0.012456]
    assert model[4].weight.grad.flatten().tolist() == pytest.approx(expected, abs=2e-6)


def test_both_estimates_and_the_active_share_are_logged():
    step = step_of(three_classes())
    loss(step)
    assert {name: float(value) for name, value in step.logs.items()} == pytest.approx(
        {
            "crm_active": 0.5,
            "estimated_naive": (2 * 14.491377 + 20.493902) / 3,
            "estimated_liplt": (12.567276 + 13.535183 + 19.801969) / 3,
        }
    )


def test_only_a_constant_serves_a_model_without_an_estimate():
    model, threat = nn.Sequential(nn.LayerNorm(2), three_classes()).double(), Threat("l2", 0.3)
    assert Objective([CRM(bound=20.0)])(model, INPUTS / 3, LABELS, threat) < 0
    with pytest.raises(InputError, match="layer_norm"):
        Objective([CRM(warmup=0.5)])(model, INPUTS / 3, LABELS, threat)


def test_warm_up_is_cross_entropy_alone():
    early, late = (step_of(three_classes(), progress=Progress(step=n, steps=10)) for n in (1, 2))
    assert loss(early, warmup=0.2).item() == pytest.approx(FIT, abs=2e-6)
    assert loss(late, warmup=0.2).item() == pytest.approx(0.976813, abs=2e-6)


def test_defaults_do_not_depend_on_the_unit_of_length():
    model = three_classes()
    value = CRM()(step_of(model)).item()
    model[0].weight.data /= 255
    assert value < 0
    assert CRM()(step_of(model, inputs=255 * INPUTS, radius=255 * 0.3)).item() == pytest.approx(
        value
    )
    assert CRM()(step_of(model, radius=0.0)) == 0


@pytest.mark.parametrize("form", ["soft", "hard", "linear"])
@pytest.mark.parametrize("head_scale", [0.0, 1.0])
def test_gradients_stay_finite(form, head_scale):
    model = three_classes()
    model[4].weight.data *= head_scale
    loss(step_of(model, inputs=1e4 * INPUTS), form=form).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize(
    "options",
    [
        {"weight": -1},
        {"sharpness": 0},
        {"reach": float("nan")},
        {"warmup": 10},
        {"directions": 0},
        {"form": "sotf"},
        {"bound": "lipsdp"},
        {"bound": 0.0},
        {"granularity": "class"},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        CRM(**options)
