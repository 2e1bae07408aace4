"""Bounds and estimates read one table of operators."""

import math

import pytest
import torch
from random_networks import Function
from torch import nn
from torch.nn import functional as F

import margrave as mg
from margrave.core.errors import InputError
from margrave.estimates import Estimator
from margrave.estimates import rules as estimates
from margrave.graph.elementwise import BY_NAME, fixed
from margrave.graph.operators import Curve
from margrave.graph.rules import calls as bounds
from margrave.graph.table import OPERATORS, Facts

HOLDS_THE_BATCH_SIZE = "its arguments hold the batch size, and an estimate repeats it at others"
ONLY_A_BOUND = {
    "broadcast": HOLDS_THE_BATCH_SIZE,
    "bmm": HOLDS_THE_BATCH_SIZE,
    "overwrite": "the recorder follows whole tensors, and not their entries",
    "shape": "its result is a constant, so the recorder never meets it",
    "fourier": "our layers call it only in a capture, and describe themselves to the recorder",
}
ONLY_AN_ESTIMATE = {
    "marked": "a proof trusts no mark, and bounds the operations inside the module",
    "gate": "the capture sees its pieces, and bounds the forms that rules/gates.py recognises",
    "lp_pool": "the capture sees its pieces, and bounds them for p = 1 or even",
}


def estimate(model, shape):
    """The estimate of the whole model's Lipschitz constant, from a product of norms."""
    # The last step keeps a final sigmoid from being dropped as the model's head.
    flat = nn.Sequential(model, nn.Flatten(), Function(lambda x: (x - 0.4).abs()))
    estimated = Estimator(flat, shape, iterations=100)()
    slopes = estimated.pairs(torch.tensor([0]), bound="naive", granularity="global")
    return slopes[0, 1].item() / math.sqrt(2)


def test_every_operator_has_a_bound_and_an_estimate_or_a_reason():
    families = {facts.family for facts in OPERATORS.values()}
    assert families == bounds.RULES.keys() | estimates.RULES.keys()
    assert families - estimates.RULES.keys() == ONLY_A_BOUND.keys()
    assert families - bounds.RULES.keys() == ONLY_AN_ESTIMATE.keys()


def test_no_name_of_a_python_function_is_taken_for_an_aten_operation():
    assert bounds.rule_for("add") and not bounds.rule_for("data")


def test_an_operator_defined_once_gains_a_bound_an_estimate_and_certificates(monkeypatch):
    model = Function(lambda x: (3 * x).atan())
    with pytest.raises(mg.UnboundedError, match="no rule for atan"):
        mg.lipschitz_bound(model, (2,))
    with pytest.raises(InputError, match="atan has no known limit"):
        estimate(model, (2,))

    atan = Facts("elementwise", describe=fixed(Curve("atan", (0.0, 1.0), curvature=0.65)))
    monkeypatch.setitem(OPERATORS, "atan", atan)
    assert mg.lipschitz_bound(model, (2,)).value == pytest.approx(3)
    assert estimate(model, (2,)) == pytest.approx(3)
    # The class changes where x₀ = x₁, at a distance of √2 from the example.
    examples = torch.tensor([[1.0, -1.0]]), torch.tensor([0])
    for radius, accuracy in ((0.5, 1), (1.5, 0)):
        certificate = mg.certify(model, examples, mg.Threat("l2", radius, box=None))
        assert certificate.certified_accuracy == accuracy


def test_a_setting_that_the_facts_do_not_name_is_refused(monkeypatch):
    monkeypatch.setitem(OPERATORS, "gelu", Facts("elementwise", describe=fixed(BY_NAME["gelu"]())))
    with pytest.raises(mg.UnboundedError, match="settings without a rule: approximate"):
        mg.lipschitz_bound(nn.GELU("tanh"), (2,))


SETTINGS = [("elu", {"alpha": -0.5}), ("gelu", {"approximate": "tanh"}), ("celu", {"alpha": 0.3})]


@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in BY_NAME), *SETTINGS])
def test_element_wise_facts_describe_pytorchs_function(name, settings):
    op, step = BY_NAME[name](**settings), 2.0**-12
    function = getattr(F, name.replace("log_", "log"), None) or getattr(torch, name)
    grid = torch.arange(-5, 7, step, dtype=torch.float64)
    torch.testing.assert_close(op(grid), function(grid, **settings))
    slopes = op(grid).diff() / step
    assert op.slopes[0] - 1e-9 <= slopes.min() and slopes.max() <= op.slopes[1] + 1e-9
    if name in ("sin", "cos"):
        assert not op.turns and slopes.diff().abs().max() / step <= op.curvature + 1e-6
    else:
        turns = grid[1:-1][slopes[:-1] * slopes[1:] < 0]
        assert turns.tolist() == pytest.approx(op.turns, abs=step)
    assert estimate(Function(lambda x: function(x, **settings)), (2,)) == pytest.approx(
        max(-op.slopes[0], op.slopes[1])
    )


def aten_batch_norm(x):
    weight, bias, mean, variance = torch.tensor([[3.0, 1], [9, 9], [5, 5], [4, 1]]).to(x)
    return torch.batch_norm(x, weight, bias, mean, variance, False, 0.1, 0.0, False)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda x: (2 * x).sin() + 1, 2),
        (lambda x: x.softmax(2).mT, 0.5),
        (lambda x: x.log_softmax(2).flip(1), 2),
        (lambda x: torch.hstack([x, x.subtract(1).negative()]).tile(1, 1, 2), 2),
        (lambda x: torch.constant_pad_nd(x, (1, 1), 5.0).absolute(), 1),
        (lambda x: torch.linalg.vector_norm(x, dim=2), 1),
        (lambda x: F.max_pool1d(x, 2, 1, return_indices=True)[0], math.sqrt(2)),
        (aten_batch_norm, 1.5),
    ],
)
def test_the_bound_and_the_estimate_agree(forward, expected):
    model = Function(forward)
    assert mg.lipschitz_bound(model, (2, 4)).value == pytest.approx(expected, rel=1e-3)
    assert estimate(model, (2, 4)) == pytest.approx(expected, rel=1e-3)


def test_an_operator_with_only_a_bound_says_so_in_training():
    with pytest.raises(InputError, match="expand has a bound, but no estimate"):
        estimate(Function(lambda x: x.expand(len(x), 3)), (1,))


@pytest.mark.parametrize("wave", [torch.sin, torch.cos])
def test_a_wave_is_certified_only_between_its_zeros(wave):
    model = Function(lambda x: torch.cat([wave(2 * x), -wave(2 * x)], 1))
    inputs = torch.linspace(-7, 7, 60)[:, None]
    distances = wave(2 * inputs[:, 0].double()).abs().asin() / 2
    certificate = mg.certify(
        model, (inputs, model(inputs).argmax(1)), mg.Threat("linf", 0.6, box=None)
    )
    assert (certificate.radii <= distances).all()
    assert certificate.certified[distances > 0.65].all() and certificate.certified.sum() > 5
