"""Radii, verdicts and records, through the public interface."""

import json
import math
import os

import pytest
import torch
from random_networks import Function, draw_weights, random_network
from reference_models import reference_model
from torch import nn

import margrave as mg
from margrave.certificates.prove import predict
from margrave.certificates.radii import Prover
from margrave.core.errors import InputError
from margrave.core.files import to_json

OPEN = mg.Threat("l2", 0.1, box=None)


def linear(rows, bias=0.0):
    weight = torch.tensor(rows, dtype=torch.float32)
    layer = nn.Linear(*weight.shape[::-1])
    layer.weight.data, layer.bias.data = weight, torch.zeros(len(weight)) + torch.tensor(bias)
    return layer


def certify(model, inputs, labels, threat=OPEN, **options):
    examples = torch.tensor(inputs, dtype=torch.float32), torch.tensor(labels)
    return mg.certify(model, examples, threat, **options)


@pytest.fixture
def ordinary():
    """A ReLU network and examples that it gets right."""
    model = nn.Sequential(
        nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 4)
    )
    draw_weights(model, "normal", 0)
    inputs = torch.rand(40, 8)
    return model, (inputs, model(inputs).argmax(1))


def test_the_nearest_rival_need_not_be_the_runner_up():
    model = nn.Sequential(linear([[2, 0], [0, 2]]), linear([[1, 0], [0.8, 0.6], [0, -1]]))
    result = certify(model, [[1, -0.45]] * 2, [0, 1], mg.Threat("l2", 108 / 255, box=None))
    assert result.radii.dtype == torch.float64
    assert result.radii.tolist() == pytest.approx([0.388909] * 2, abs=2e-6)
    assert result.open_classes.tolist() == [[False, False, True], [True, False, True]]
    assert (result.clean_accuracy, result.certified_accuracy) == (0.5, 0)


@pytest.mark.parametrize("logits", [[0.0, 0.0], [1.0, 1.0, 0.0]])
@pytest.mark.parametrize("radius", [0, 0.1])
def test_a_tie_has_radius_zero(logits, radius):
    result = certify(nn.Identity(), [logits], [0], OPEN.at(radius))
    assert result.radii.item() == 0 and not result.certified.any()


def test_a_radius_equal_to_the_threat_is_not_certified():
    for effort in ("quick", "default", "complete"):
        result = certify(linear([[1]]), [[0.5]], [1], OPEN.at(0.5), effort=effort)
        assert 0.4999999 < result.radii.item() < 0.5 and not result.certified.any()


def test_a_constant_model_has_an_infinite_radius():
    result = certify(linear([[0], [0]], [1.0, 0.0]), [[0.5]], [0])
    assert result.radii.item() == math.inf
    assert mg.Certificate.from_record(json.loads(to_json(result.record()))).radii.item() == math.inf


def test_radii_are_in_raw_units_and_ignore_the_scale_of_the_logits():
    standardised = nn.Sequential(mg.layers.Standardise(0.5, 0.25), linear([[1], [-1]]))
    louder = nn.Sequential(standardised, Function(lambda z: 100 * z))
    for model in (standardised, louder, nn.Sequential(louder, nn.LogSoftmax(1))):
        assert certify(model, [[0.8]], [0]).radii.item() == pytest.approx(0.3)


def test_a_final_softmax_is_dropped():
    model = nn.Sequential(linear([[1], [-1]]), nn.Softmax(1))
    assert certify(model, [[0.8]], [0]).radii.item() == pytest.approx(0.8)


@pytest.mark.parametrize("squeeze", [False, True])
def test_a_single_logit_decides_by_its_sign(squeeze):
    model = nn.Sequential(linear([[3, 4]]), Function(lambda z: z.squeeze() if squeeze else z))
    result = certify(model, [[1, 0.5], [-1, 0]], [1, 0])
    assert result.radii.tolist() == pytest.approx([1, 0.6]) and result.certified.all()


def test_scale_box_and_linf():
    model, inputs = linear([[3, 0.004]]), [[1.0, 500.0]]
    scaled = mg.Threat("l2", 0.1, box=None, scale=(1, 1000))
    assert certify(model, inputs, [1], scaled).radii.item() == pytest.approx(1)
    assert Prover(model, (2,), scaled).constants[0, 1].item() == pytest.approx(5)
    # Through l2 the l∞ radius is 1/√2; the true one is 5/7, and the box makes it infinite.
    threat = mg.Threat("linf", 0.71, box=None, scale=(1, 1000))
    result = certify(model, inputs, [1], threat)
    assert result.global_radii.item() == pytest.approx(0.5**0.5)
    assert result.certified.all() and result.radii.item() == 0.71
    assert not certify(model, inputs, [1], threat.at(0.72)).certified.any()
    boxed = mg.Threat("linf", 9, box=((0, 1), (2, 900)), scale=(1, 1000))
    assert certify(model, inputs, [1], boxed).certified.all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_float_type_in_training_mode(ordinary, dtype):
    model, examples = ordinary
    model = nn.Sequential(nn.BatchNorm1d(8), model, nn.Dropout()).to(dtype)
    result = mg.certify(model, examples, mg.Threat("l2", 0.01))
    assert result.certified_accuracy > 0.5
    assert model.training and not model[0].running_mean.any()


def test_level_two_pays_for_the_models_own_rounding():
    # In exact arithmetic this is x + 0.01, but in float32 x moves in steps of 1/8.
    model = Function(lambda x: (x + 2.0**20).abs() - 2.0**20 + 0.01)
    inputs, threat = [[0.5]], OPEN.at(0.505)
    assert certify(model, inputs, [1], threat).certified.all()
    executed = certify(model, inputs, [1], threat, level=2)
    assert executed.level == 2 and executed.radii.item() < 0.45 and not executed.certified.any()
    assert 0.4999 < certify(linear([[1]]), inputs, [1], level=2).radii.item() < 0.5 - 1e-7


def test_an_overflow_proves_nothing():
    result = certify(nn.Sequential(linear([[1e30]]), linear([[1e30], [0]])), [[1.0]], [0])
    assert result.radii.item() == 0 and not result.certified.any()


@pytest.mark.parametrize(
    ("inputs", "labels", "options", "words"),
    [
        ([[math.nan]], [0], {}, "NaN"),
        ([[2.0]], [0], {"threat": mg.Threat("l2", 0.1)}, "box="),
        ([[0.5]], [2], {}, "label 2"),
        ([[0.5, 0.5]], [0], {}, "shape"),
        ([[0.5]], [0], {"effort": "fast"}, "effort"),
        ([[0.5]], [0], {"level": 3}, "level"),
        ([[0.5]], [0], {"threat": 0.5}, "Threat"),
    ],
)
def test_bad_input_is_named(inputs, labels, options, words):
    with pytest.raises(InputError, match=words):
        certify(linear([[1], [-1]]), inputs, labels, **options)


def test_a_model_that_leaves_its_trace_on_the_data_is_refused():
    def forward(x):
        return x if torch.compiler.is_compiling() or x.max() < 50 else -x

    with pytest.raises(mg.UnboundedError, match=r"differ|Python number"):
        certify(Function(forward), [[99.0, 0.0]], [0])


@pytest.mark.parametrize("threat", [mg.Threat("l2", 0.08), mg.Threat("linf", 0.04)])
def test_local_bounds_add_to_the_global_one(ordinary, threat):
    model, examples = ordinary
    quick, default, complete = (
        mg.certify(model, examples, threat, effort=each)
        for each in ("quick", "default", "complete")
    )
    assert set(quick.method) <= {"global", "interval", "none"}
    assert quick.global_certified_accuracy == default.global_certified_accuracy
    assert quick.certified_accuracy < default.certified_accuracy <= complete.certified_accuracy
    assert (default.radii[default.certified] >= threat.radius).all()
    assert torch.equal(default.certified, ~default.open_classes.any(1))
    assert torch.equal(default.radii[~default.certified], quick.radii[~default.certified])

    restored = mg.Certificate.from_record(json.loads(to_json(default.record())))
    assert restored.record() == default.record() and len(restored.hash) == 64
    unlabelled = predict(model, examples[0], threat)
    assert torch.equal(unlabelled.labels, examples[1]) and unlabelled.method == default.method


def test_a_vacuous_bound_says_so():
    layers = [each for _ in range(12) for each in (nn.Linear(64, 64), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(64, 3))
    draw_weights(model, "normal", 0)
    inputs = torch.rand(4, 64)
    result = mg.certify(model, (inputs, model(inputs).argmax(1)), OPEN.at(2), effort="quick")
    assert result.vacuous and "vacuous" in result.warnings[0] and "CRM" in result.warnings[0]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(int(os.environ.get("MARGRAVE_ARCHITECTURES", "2"))))
def test_the_full_audit_breaks_no_certificate(seed):
    model, shape = random_network(7000 + seed, (2, 3, 3), classes=3)
    draw_weights(model, "normal", seed)
    inputs = torch.rand(12, *shape, dtype=torch.float64)
    examples = inputs, model(inputs.clone()).argmax(1)
    threat = mg.Threat("l2" if seed % 2 else "linf", 1.0)
    # At the median of the global radii, half is proved and the rest is left to local bounds.
    radii = mg.certify(model, examples, threat, effort="quick").radii
    threat = threat.at(min(1.0, radii.median().item()))
    certified = mg.certify(model, examples, threat).certified
    assert certified.sum() >= 6
    # Without a bound the audit attacks every example, the certified ones too.
    opaque = nn.Sequential(model, Function(lambda z: z + 0 * z.sign()))
    audit = mg.audit(opaque, examples, threat)
    assert audit.certified_accuracy is None and not (audit.broken & certified).any()


def test_a_network_trained_for_linf_certificates(real_data):
    examples = mg.load_data(real_data / "mnist").test.subset(slice(16))
    result = mg.certify(
        reference_model(real_data, "mnist_cnn_kw"), examples, mg.Threat("linf", 0.1)
    )
    assert result.global_certified_accuracy == 0 and result.certified_accuracy >= 0.9
