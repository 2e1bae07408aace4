"""A certificate is about the decision that the user reads from the model, on the user's input."""

import pytest
import torch
from output_heads import CLASSES, DISTANCES, INPUTS, PROVABLE, binary, pair
from random_networks import Function
from torch import nn

import margrave as mg
from margrave.certificates.prove import predict
from margrave.data.split import Split

THREAT = mg.Threat("l2", 0.15, box=None)


def assert_reaches_the_boundary(result, distances=DISTANCES):
    assert torch.equal(result.predictions, CLASSES)
    assert all(map(float.__le__, result.radii.tolist(), distances))
    assert result.radii.tolist() == pytest.approx(distances, rel=1e-6)


@pytest.mark.parametrize("name", PROVABLE)
def test_the_radius_reaches_the_boundary_of_a_probability(name):
    result = mg.certify(binary(PROVABLE[name]), (INPUTS, CLASSES), THREAT)
    assert_reaches_the_boundary(result, [0.1, 0.2, 0.8, 0.6])
    assert result.certified.tolist() == [False, True, True, True]
    assert len(result.warnings) == (name == "per-class sigmoids")


def test_a_boundary_that_is_not_at_a_logit_of_zero():
    # 0.8 · σ(z) + 0.2 passes 1/2 at z = log(3/5).
    result = predict(binary(lambda z: 0.8 * z.sigmoid() + 0.2), INPUTS, THREAT, effort="quick")
    logits = torch.tensor([0.5, -1, 4, -3], dtype=torch.float64)
    assert result.radii.tolist() == pytest.approx(((logits + 0.5108256).abs() / 5).tolist())


def test_one_of_three_probabilities_is_held_against_one_half():
    model = binary(lambda z: torch.cat([z, 0 * z, 0 * z], 1).softmax(1)[:, 0])
    result = predict(model, INPUTS, THREAT, effort="quick")
    distances = (torch.tensor([0.5, -1, 4, -3]) - 0.6931472).abs() / 5
    assert result.predictions.tolist() == [0, 0, 1, 0]
    assert ((result.radii > distances / 5) & (result.radii < distances)).all()


def test_a_sigmoid_changes_no_local_proof():
    body = nn.Sequential(
        nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1)
    )
    inputs, threat = torch.rand(20, 4), mg.Threat("linf", 0.05)
    body[-1].bias.data -= body(inputs).mean().detach()
    plain, squashed = (
        predict(model, inputs, threat) for model in (body, nn.Sequential(body, nn.Sigmoid()))
    )
    assert squashed.method == plain.method and "linear" in plain.method


def test_a_guess_is_among_the_warnings():
    model = binary(lambda z: z.sigmoid().expand(-1, 2) @ torch.tensor([0.25, 0.75]))
    result = mg.certify(model, (INPUTS, CLASSES), THREAT, effort="quick")
    assert result.clean_accuracy == 1 and "read as a probability" in result.warnings[0]
    assert 0.09 < result.radii[0] < 0.1


def test_an_output_that_is_never_negative_is_refused():
    with pytest.raises(mg.MargraveError, match="never negative"):
        mg.certify(binary(torch.relu), (INPUTS, CLASSES), THREAT)


@pytest.mark.parametrize("wrap", [lambda z: {"logits": pair(z)}, lambda z: (z.sigmoid(), None)])
def test_outputs_in_a_container(wrap):
    assert_reaches_the_boundary(predict(binary(wrap), INPUTS, THREAT), [0.1, 0.2, 0.8, 0.6])


def test_one_squeezed_logit_on_one_example():
    result = predict(binary(torch.squeeze), INPUTS[1:2], THREAT)
    assert result.predictions.tolist() == [0] and result.radii.item() == pytest.approx(0.2)


def test_predict_takes_a_split_and_ignores_its_labels():
    split = Split(INPUTS, torch.full((4,), 99))
    assert torch.equal(predict(binary(torch.sigmoid), split, THREAT).labels, CLASSES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_radii_are_from_the_input_before_the_model_rounds_it(dtype):
    step = torch.finfo(dtype).eps
    model = nn.Linear(1, 1, dtype=dtype)
    model.weight.data.fill_(1), model.bias.data.fill_(-1)
    # The first rounds away from the boundary at 1, and the second onto it.
    inputs = 1 + step * torch.tensor([[0.75], [0.25], [-2.125]], dtype=torch.float64)
    result = predict(model, inputs, mg.Threat("l2", 0.8 * step, box=None))
    assert result.predictions.tolist() == [1, 0, 0]
    assert (result.radii / step).tolist() == pytest.approx([0.75, 0, 2.125], rel=1e-6)
    assert result.certified.tolist() == [False, False, True]


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(mode):
    def certified():
        torch.manual_seed(0)
        layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid()
        model = nn.Sequential(*layers, Function(torch.squeeze))
        examples = torch.rand(12, 4), torch.arange(12) % 2
        return mg.certify(model, examples, mg.Threat("linf", 0.2))

    expected = certified()
    with mode():
        result = certified()
    assert result.record() == expected.record() and result.certified_accuracy > 0.3


@pytest.mark.parametrize("after", [nn.Identity(), nn.LogSoftmax(1)])
def test_per_class_sigmoids_are_warned_of_at_level_one(after):
    model = Function(lambda x: after(torch.cat([x, 0 * x + 40], 1).sigmoid()))
    inputs, threat = torch.zeros(1, 1), mg.Threat("l2", 30, box=None)
    assert model(inputs + 20).argmax() == 0  # Both outputs have rounded to 1.
    exact, executed = (
        mg.certify(model, (inputs, torch.tensor([1])), threat, effort="quick", level=level)
        for level in (1, 2)
    )
    assert exact.certified.all() and any("round to the same" in each for each in exact.warnings)
    assert executed.radii < 16 and not any("round to the" in each for each in executed.warnings)
