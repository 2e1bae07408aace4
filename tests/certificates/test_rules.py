"""Verdicts under a table's rules, against enumeration and the exact answers of linear models."""

import itertools
import json
import math

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.attacks.driver import distances
from margrave.core.columns import Column
from margrave.core.errors import InputError
from margrave.core.settings import validated
from margrave.estimates.intervals import box_around
from margrave.recipes.overrides import overridden
from margrave.recipes.rules import with_rules
from margrave.recipes.schema import ColumnKeys
from margrave.runs.judgement import threat_identity

COLUMNS = (
    Column("amount", (0,), low=-9.0),
    Column("age", (1,), low=-9.0),
    Column("net.income", (2,), gap=3, low=-9.0),
    Column("claims", (4,), low=0.0, whole=True),
    Column("region", (5, 6, 7), "category", ("n", "s", "w"), gap=8),
    Column("plan", (9, 10), "category", ("a", "b")),
)
SCALE = [2.0, 1.0, 0.5, 1, 2.0, 1, 1, 1, 1, 1, 1]
LIMITS = ['frozen=["age"]', 'limits.amount=["-10%",0]', "limits.net.income=[0,inf]"]


def threat_of(norm, radius, *sets):
    keys = validated(ColumnKeys, overridden({}, sets))
    return with_rules(mg.Threat(norm, radius, box=None, scale=SCALE), keys, (11,), COLUMNS)


def rows(count=40):
    torch.manual_seed(0)
    inputs = torch.zeros(count, 11)
    inputs[:, :3] = torch.randn(count, 3) * torch.tensor([4, 2, 1])
    inputs[::4, 2:4] = torch.tensor([0.25, 1])
    inputs[:, 4] = torch.randint(3, (count,))
    inputs[range(count), 5 + torch.randint(4, (count,))] = 1  # The fourth is the gap.
    inputs[range(count), 9 + torch.randint(2, (count,))] = 1
    return inputs


def variants(row, most):
    for region, plan in itertools.product([None] if row[8] else range(3), range(2)):
        other = row.clone()
        other[9:] = torch.eye(2)[plan]
        if region is not None:
            other[5:8] = torch.eye(3)[region]
        if (other != row).sum() <= 2 * most:
            yield other


def least_margin(weight, bias, row, norm, radius):
    """The exact least of a linear function under LIMITS, with the categories as they are."""
    low = torch.tensor([-0.1 * abs(row[0]) / 2, 0.0]).double()
    high = torch.tensor([0.0, 0.0 if row[3] else math.inf]).double()
    slopes, least = weight[[0, 2]] * torch.tensor([2, 0.5]), math.inf
    for step in range(-int(row[4]), 9):
        if abs(step) / 2 > radius:
            continue
        if norm == "linf":
            move = (-radius * slopes.sign()).clamp(low, high)
        else:
            short, long = 0.0, 1e6
            for _ in range(60):
                move = (-(short + long) / 2 * slopes).clamp(low, high)
                fits = move.square().sum() + (step / 2) ** 2 <= radius**2
                short, long = ((short + long) / 2, long) if fits else (short, (short + long) / 2)
        least = min(least, float(weight @ row.double() + bias + slopes @ move + weight[4] * step))
    return least


@pytest.mark.parametrize(("norm", "most"), [("linf", 0), ("linf", 1), ("l2", 0), ("l2", 2)])
def test_linear_models_get_their_exact_verdicts(norm, most):
    inputs, model = rows(), nn.Linear(11, 2)
    with torch.no_grad():
        model.weight[0] = 0
        model.weight[1] = torch.tensor([0.5, 0.9, -2, 1, 0.8, 0.4, -0.5, 0, 0, 0.3, -0.3])
        model.bias.zero_()
    labels, radius = model(inputs).argmax(1), 0.5 if norm == "linf" else 0.6
    threat = threat_of(norm, radius, *LIMITS, f"categories={most}")
    weight = model.weight.detach().double()[1]
    holds = [
        all(least_margin(sign * weight, 0, v, norm, radius) > 0 for v in variants(row, most))
        for row, sign in zip(inputs, (2 * labels - 1).tolist(), strict=True)
    ]
    audit = mg.audit(model, (inputs, labels), threat)
    assert 3 < sum(holds) < len(holds) - 2
    assert audit.certified.tolist() == holds
    assert (~audit.broken).tolist() == holds
    assert not [check for check in audit.checks if check.flagged]
    if norm == "linf":  # On a box, intervals are exact for a linear model.
        quick = mg.certify(model, (inputs, labels), threat, effort="quick", level=2)
        assert quick.certified.tolist() == holds and "interval" in quick.method


def test_trainings_box_follows_the_rules():
    inputs = rows()
    box = box_around(inputs, threat_of("linf", 0.5, *LIMITS, "categories=1"))
    torch.testing.assert_close(box.high[:, :2], inputs[:, :2])
    torch.testing.assert_close(box.low[:, 1], inputs[:, 1])
    assert (box.radius[:, 0] > 0).all() and (box.radius[:, 9:] == 0.5).all()


@pytest.mark.parametrize("most", [1, 2])
def test_changes_of_category_alone_agree_with_enumeration(most):
    inputs = rows()
    model = nn.Sequential(nn.Linear(11, 16), nn.ReLU(), nn.Linear(16, 3))
    with torch.no_grad():
        model[0].weight[:, 5:] *= 4
    labels = model(inputs).argmax(1)
    holds = [
        bool((model(torch.stack(list(variants(row, most)))).argmax(1) == label).all())
        for row, label in zip(inputs, labels, strict=True)
    ]
    audit = mg.audit(model, (inputs, labels), threat_of("l2", 0, f"categories={most}"))
    assert 0 < sum(holds) < len(holds)
    assert audit.certified.tolist() == (~audit.broken).tolist() == holds


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_breaks_are_rows_that_could_exist_and_no_allowed_row_beats_a_proof(norm):
    inputs = rows()
    model = nn.Sequential(nn.Linear(11, 16), nn.ReLU(), nn.Linear(16, 2))
    with torch.no_grad():
        model[2].bias[1] -= model(inputs).diff().median() + 0.01
    labels, threat = model(inputs).argmax(1), threat_of(norm, 0.6, *LIMITS, "categories=1")
    audit = mg.audit(model, (inputs, labels), threat)
    assert audit.broken.sum() > 5
    assert "linear" in audit.certificate.method or "quadratic" in audit.certificate.method
    for row, point in zip(inputs[audit.broken], audit.adversarial[audit.broken], strict=True):
        assert any(torch.equal(point[5:], each[5:]) for each in variants(row, 1))
        assert point[4] in (0, 1, 2, 3)
        assert torch.equal(point[[1, 3]], row[[1, 3]])
        assert row[0] - 0.1 * abs(row[0]) - 1e-6 <= point[0] <= row[0]
        assert point[2] == row[2] if row[3] else point[2] >= row[2]
    for row, label in zip(inputs[audit.certified], labels[audit.certified], strict=True):
        around = torch.stack(list(variants(row, 1))).repeat(100, 1)
        points = threat.region(around).corner(torch.randn_like(around))
        assert (distances(points, row.expand_as(points), threat) <= 0.6).all()
        assert (model(points).argmax(1) == label).all()


@pytest.mark.parametrize(("norm", "exact"), [("l2", 10 / 5), ("linf", 10 / 7)])
def test_frozen_features_cost_no_certificate(norm, exact):
    model = nn.Linear(3, 2, bias=False)
    with torch.no_grad():
        model.weight.copy_(torch.tensor([[0, 0, 0], [3, 4, 1000.0]]))
    examples = torch.tensor([[2.0, 1, 0]]), [1]
    threat = mg.Threat(norm, 1, box=None, scale=[1, 1, 0])
    (radius,) = mg.certify(model, examples, threat, effort="quick").radii.tolist()
    assert (0.999 if norm == "l2" else 0.98) * exact < radius <= exact
    assert mg.audit(model, examples, threat.at(0.99 * exact)).certified_accuracy == 1
    broken = mg.audit(model, examples, threat.at(1.01 * exact))
    assert broken.attacked_accuracy == 0
    assert broken.adversarial[0, 2] == 0


@pytest.mark.parametrize(
    "change", [{1: 0.01}, {0: 0.01}, {4: 0.5}, {4: -1}, {5: -1}, {6: 1}, {5: -1, 8: 1}, {3: 1},
               {5: -1, 6: 1, 9: -1, 10: 1}, {5: -0.5, 6: 0.5}]
)  # fmt: skip
def test_a_forbidden_row_is_infinitely_far(change):
    row = torch.tensor([[10.0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0]])
    threat, point = threat_of("linf", 9, *LIMITS, "categories=1"), row.clone()
    point[0, list(change)] += torch.tensor(list(change.values()))
    assert distances(point, row, threat) == math.inf
    assert distances(torch.tensor([[9.0, 0, 1, 0, 1, 0, 1, 0, 0, 1, 0]]), row, threat) == 2


def test_every_rule_is_part_of_the_record_and_of_the_identity():
    sets = [*LIMITS, "categories=1", "categories=2", "scale.claims=1", 'frozen=["plan"]']
    threats = [threat_of("l2", 1), *(threat_of("l2", 1, each) for each in sets)]
    assert len({threat_identity(each) for each in threats}) == len(threats)
    for threat in threats:
        again = mg.Threat.from_record(json.loads(json.dumps(threat.record(), allow_nan=False)))
        assert again == threat
        assert threat_identity(again) == threat_identity(threat)
    assert threats[0] == mg.Threat("l2", 1, box=None, scale=SCALE, rules=COLUMNS)
    assert list(mg.Threat("l2", 1).record()) == ["norm", "radius", "box", "scale"]


def test_channels_have_units_and_can_be_frozen():
    keys = validated(ColumnKeys, overridden({}, ["frozen=[0]", "scale.2=5"]))
    threat = with_rules(mg.Threat("linf", 1, box=None), keys, (3, 4))
    inputs = torch.zeros(1, 3, 4)
    assert threat.region(inputs).corner(inputs + 1)[0, :, 0].tolist() == pytest.approx([0, 1, 5])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('frozen=["amont"]', "Did you mean 'amount'"),
        ("scale.region=2", "holds categories"),
        ("limits.age=[1,2]", "a fall of 0 or less"),
        ("limits.age=[-1,lots]", "or a share"),
        ("frozen=[amount,age,net.income,claims]", "freezes everything"),
    ],
)
def test_bad_settings_are_named(setting, message):
    with pytest.raises(InputError, match=message):
        threat_of("l2", 1, setting)


def test_a_radius_too_small_for_any_step_is_announced():
    examples, frozen = (rows(4), [0] * 4), "frozen=[amount,age,net.income]"
    for radius, stuck in ((0.4, True), (0.5, False)):
        threat = threat_of("linf", radius, frozen)
        warnings = mg.certify(nn.Linear(11, 2), examples, threat, effort="quick").warnings
        assert any("no whole number can move" in each for each in warnings) == stuck


def test_an_exported_radius_refuses_changes_of_category(tmp_path):
    options = {"threat": threat_of("l2", 1, "categories=1"), "radius_output": True}
    with pytest.raises(InputError, match="changes of category"):
        mg.export(nn.Linear(11, 2), (11,), tmp_path / "model.onnx", **options)
