import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.attacks.apgd import APGD
from margrave.auditing.intervals import confidence_interval
from margrave.core.errors import InputError
from margrave.core.files import to_json

THREAT = mg.Threat("linf", 0.08)


def assert_breaks_hold(audit, model, inputs, labels, threat):
    points = audit.adversarial
    threat.check(points)
    assert float(threat.size(points.double() - inputs.double()).max()) <= threat.radius
    assert float(threat.size(points - inputs).max()) <= threat.radius
    assert torch.equal(points[~audit.broken], inputs[~audit.broken])
    logits = model(points)
    predictions = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
    assert torch.equal(predictions != labels, audit.broken)


def linear_distances(model, inputs, labels, norm):
    logits = model(inputs).detach()
    slopes = (model.weight[labels, None] - model.weight).detach().norm(2 if norm == "l2" else 1, 2)
    return ((logits.gather(1, labels[:, None]) - logits) / slopes).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("effort", ["quick", "default"])
def test_a_linear_model_breaks_exactly_where_it_can(uncertified, norm, effort):
    model, inputs = nn.Linear(12, 8), 3 * torch.randn(60, 12)
    labels = model(inputs).argmax(1)
    distances = linear_distances(model, inputs, labels, norm)
    for factor in (0.99, 1.01):
        threat = mg.Threat(norm, factor * float(distances.median()), box=None)
        audit = mg.audit(model, (inputs, labels), threat, effort=effort)
        assert torch.equal(audit.broken, distances < threat.radius)
        assert_breaks_hold(audit, model, inputs, labels, threat)
        assert not any(check.flagged for check in audit.checks)
    for radius, accuracy in audit.curve:
        assert accuracy == pytest.approx(float((distances > radius).float().mean()), abs=0.1)


@pytest.mark.parametrize(
    ("shape", "classes", "norm", "dtype"),
    [
        ((30,), 1, "l2", torch.float64),
        ((3, 50), 2, "linf", torch.float32),
        ((1, 4, 4), 3, "l2", torch.bfloat16),
        ((3, 8, 40), 5, "l2", torch.float32),
        ((1, 8, 40), 1000, "linf", torch.float32),
    ],
)
def test_every_stage_runs_on_odd_inputs(uncertified, brief, shape, classes, norm, dtype):
    model, inputs = nn.Sequential(nn.Flatten(), nn.LazyLinear(classes)), torch.randn(12, *shape)
    model(inputs)
    model, inputs = model.to(dtype), inputs.to(dtype)
    labels = nn.functional.pad(model(inputs), (int(classes == 1), 0)).argmax(1)
    threat = mg.Threat(norm, 0.2 if norm == "l2" else 0.005, box=None)
    audit = mg.audit(model, (inputs, labels), threat, effort="complete")
    assert {"APGD-CE", "APGD-T", "FAB-T", "Square"} <= {attack.name for attack in audit.attacks}
    assert_breaks_hold(audit, model, inputs, labels, threat)
    assert audit.forward_passes < 12 * 500


@pytest.mark.parametrize(
    ("count", "shift", "radius", "accuracy"),
    [(1, 0, 1e-4, 1), (1, 1, 0.1, 0), (9, 1, 0.1, 0), (9, 0, 1, 0), (9, 0, 0, 1)],
    ids=["one example", "one wrong", "all wrong", "all broken at once", "radius 0"],
)
def test_edge_cases(network, examples, brief, count, shift, radius, accuracy):
    inputs = examples[0][:count]
    labels, threat = (network(inputs).argmax(1) + shift) % 10, THREAT.at(radius)
    audit = mg.audit(network, (inputs, labels), threat)
    assert audit.attacked_accuracy == audit.certified_accuracy == accuracy
    assert_breaks_hold(audit, network, inputs, labels, threat)
    assert json.loads(to_json(audit.record()))["attacked_accuracy"] == accuracy


def test_verdicts_ignore_batch_size_and_training_mode(fit, examples, uncertified):
    layers = (nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 10))
    model = fit(nn.Sequential(nn.Flatten(), *layers), 60).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    state, few = torch.get_rng_state(), [part[:12] for part in examples]
    one = mg.audit(model, few, THREAT, effort="quick", batch_size=1)
    with torch.inference_mode():
        many = mg.audit(model, few, THREAT, effort="quick", batch_size=64)
    assert torch.equal(one.broken, many.broken) and 0 < one.attacked_accuracy < one.clean_accuracy
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(state, torch.get_rng_state())


def test_certified_examples_are_skipped_but_sampled(network, examples, brief):
    threat = mg.Threat("l2", 0.3)
    audit = mg.audit(network, examples, threat)
    assert torch.equal(audit.certified, mg.certify(network, examples, threat).certified)
    assert set(audit.verdicts) >= {"certified", "broken"}
    assert audit.certified_accuracy <= audit.attacked_accuracy <= audit.clean_accuracy
    tried = {attack.name: attack.tried for attack in audit.attacks}
    assert tried["Inside certified radii"] > 0
    assert tried.get("Short APGD on each rival", 0) <= 40 - audit.certified.sum()


def test_a_false_certificate_is_an_error_and_a_foreign_one_is_refused(network, examples):
    threat = mg.Threat("l2", 0.1)
    true = mg.certify(network, examples, threat, effort="quick")
    with pytest.raises(mg.SoundnessError, match="certified up to"):
        mg.audit(network, examples, threat, certificate=replace(true, radii=10 * true.radii))
    other = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    for arguments, named in [
        ((network, examples, THREAT), "threat"),
        ((network, [part[:5] for part in examples], threat), "other examples"),
        ((other, examples, threat), "another model"),
    ]:
        with pytest.raises(InputError, match=named):
            mg.audit(*arguments, certificate=true)


@pytest.mark.parametrize("lie", ["far", "outside the box", "correct", "nan"])
def test_a_faulty_attack_cannot_report_a_break(
    network, examples, uncertified, brief, monkeypatch, lie
):
    def search(self, hunt):
        centres = hunt.region.centres
        lies = {"far": 1 - centres, "correct": centres, "nan": centres * torch.nan}
        hunt.points = lies.get(lie, centres - 0.079)
        hunt.margins.fill_(-1)

    monkeypatch.setattr(APGD, "search", search)
    audit = mg.audit(network, examples, THREAT, effort="quick")
    assert not any(attack.broke for attack in audit.attacks if "APGD" in attack.name)
    assert_breaks_hold(audit, network, *examples, THREAT)


def test_a_model_without_a_bound_is_still_audited(examples, brief):
    model = nn.Sequential(nn.Flatten(), nn.LayerNorm(64), nn.Linear(64, 10))
    audit = mg.audit(model, (examples[0], model(examples[0]).argmax(1)), THREAT)
    assert audit.certified_accuracy is None and audit.attacked_accuracy < 1
    assert any("Nothing is certified" in warning for warning in audit.warnings)


def test_bad_input_is_named(network, examples):
    inputs, labels = examples
    spoilt = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    spoilt[1].weight.data[0, 0] = torch.nan
    for arguments, options, named in [
        ((network, (inputs - 1, labels), THREAT), {}, "box="),
        ((network, (inputs / 0, labels), THREAT), {}, "NaN"),
        ((network, (inputs, labels + 10), THREAT), {}, "label"),
        ((network, (inputs[:, :, :4], labels), THREAT), {}, "shape"),
        ((spoilt, examples, THREAT), {}, "NaN"),
        ((network, examples, 0.3), {}, "Threat"),
        ((network, examples, THREAT), {"effort": "full"}, "effort"),
        ((network, examples, THREAT), {"batch_size": 0}, "batch_size"),
    ]:
        with pytest.raises(InputError, match=named):
            mg.audit(*arguments, **options)


def test_wilson_intervals_worked_by_hand():

    assert confidence_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert confidence_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
