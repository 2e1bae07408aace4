"""Level 2 covers the model as it runs: its float types, overflow, underflow and ties."""

import pytest
import torch
from output_heads import CLASSES, DISTANCES, INPUTS, PROVABLE, binary
from random_networks import Function

import margrave as mg
from margrave.certificates.prove import prove
from margrave.core.outputs import outputs_of
from margrave.core.precision import ieee_float32
from margrave.data.split import as_split


def vector(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def radius_at(model, x, level, dtype=torch.float32):
    split = as_split((vector([x], dtype=dtype), [0]))
    threat = mg.Threat("l2", 1.0, box=None)
    result = prove(model, split, threat, (), effort="quick", level=level, labelled=False)
    return result.radii.item()


def against_one(x):
    return torch.cat([x, torch.ones_like(x)], 1)


# Each is class 0 at the first input. In exact arithmetic it still is at the second, but not as run.
CASES = {
    "float32 inside float64": (
        Function(
            lambda x, a: against_one((x + a).float().abs() - 2.0**22), vector(2.0**22).double()
        ),
        (4.0, 1.2, torch.float64),
    ),
    "overflow between merged scalings": (
        Function(lambda x, a: against_one(2 - x * a * (1 / a) / 100), vector(1e37)),
        (3.0, 40.0, torch.float32),
    ),
    "underflow between merged scalings": (
        Function(lambda x, a: against_one(x * a * a / a / a * 1e6), vector(1e-20)),
        (0.05, 5e-6, torch.float32),
    ),
    "softmax": (Function(lambda x: (against_one(x) * 1e-7).softmax(1)), (9.0, 1.1, torch.float32)),
    "log-softmax": (
        Function(lambda x: (against_one(x) * 1e-7).log_softmax(1)),
        (9.0, 1.1, torch.float32),
    ),
    "saturated sigmoids": (
        Function(lambda x: torch.cat([x + 5, x], 1).sigmoid()),
        (0.0, 18.0, torch.float32),
    ),
    "logarithms of sigmoids that underflow": (
        Function(lambda x: torch.cat([x, x - 5], 1).sigmoid().log()),
        (0.0, -110.0, torch.float32),
    ),
    "the cast of the input": (
        Function(lambda x, unused: torch.cat([x, torch.full_like(x, 4096)], 1), vector(0).half()),
        (4104.0, 4097.0, torch.float32),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_level_two_stops_short_of_a_flip_that_rounding_causes(name):
    model, (x, moved, dtype) = CASES[name]
    own_type = next(model.parameters(), vector(0)).dtype
    ours, theirs = outputs_of(model, vector([moved], dtype=own_type))[0]
    assert not ours > theirs
    assert radius_at(model, x, 2, dtype) < abs(x - moved) < radius_at(model, x, 1, dtype)


def test_a_probability_that_rounds_to_one_half():
    model = Function(lambda x: (x * 1e-7).sigmoid())
    assert model(vector([0.5])) == 0.5
    assert radius_at(model, 9.0, 2) < 8.5 < radius_at(model, 9.0, 1)


def test_a_model_without_weights_computes_in_the_type_of_its_input():
    model = Function(lambda x: against_one((x + 1024).abs() - 1024))
    assert model(vector([1.4], dtype=torch.half)).tolist() == [[1, 1]]
    assert radius_at(model, 3.0, 2, torch.half) < 1.6 < radius_at(model, 3.0, 2)


@pytest.mark.parametrize("name", ["sigmoid", "softmax", "log-sigmoid", "second of a softmax"])
def test_an_ordinary_head_costs_level_two_little(name):
    threat = mg.Threat("l2", 0.15, box=None)
    result = mg.certify(binary(PROVABLE[name]), (INPUTS, CLASSES), threat, level=2)
    assert result.radii.tolist() == pytest.approx(DISTANCES, abs=1e-4) and not result.warnings


def test_reduced_precision_is_a_warning_at_level_two():
    def warnings(level):
        examples, threat = (INPUTS, CLASSES), mg.Threat("l2", 0.01, box=None)
        return " ".join(mg.certify(binary(torch.sigmoid), examples, threat, level=level).warnings)

    with torch.autocast("cpu"):
        assert "autocast" in warnings(2)
    with ieee_float32():  # It puts the settings back.
        torch.set_float32_matmul_precision("high")
        assert "TF32" in warnings(2) and not warnings(1)
