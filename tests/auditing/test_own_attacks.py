"""A user's attack, in training and in audits."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import margrave as mg
from margrave.attacks import Candidates
from margrave.attacks.oracle import Oracle
from margrave.training.validation import validate

THREAT = mg.Threat("linf", 0.1)


class Trapdoor(nn.Module):
    """Answers 0, except where the second feature is within 0.0001 of 0.537."""

    def forward(self, inputs):
        trapped = (inputs[:, 1] - 0.537).abs() < 1e-4
        return torch.stack([2 + inputs[:, 0], 9.0 * trapped], 1)


def trap_examples():
    """The first six are within reach of the trap."""
    inputs = torch.tensor([[0.5, 0.45 + 0.01 * row] for row in range(6)] + [[0.5, 0.2]] * 2)
    return inputs, torch.zeros(8, dtype=torch.long)


def key(model, inputs, labels, threat, *, generator):
    inputs[:, 1] = 0.537  # In place, and outside the threat for the last two.
    return Candidates(inputs, torch.ones_like(labels))


def tally(audit, name):
    (found,) = (each for each in audit.attacks if each.name == name)
    return found


def test_it_finds_what_the_plan_misses_but_only_inside_the_threat(uncertified, brief):
    examples = trap_examples()
    assert mg.audit(Trapdoor(), examples, THREAT, effort="quick").attacked_accuracy == 1
    found = mg.audit(Trapdoor(), examples, THREAT, effort="quick", attacks=[key])
    assert found.broken.tolist() == [True] * 6 + [False] * 2
    assert (tally(found, "key").tried, tally(found, "key").broke) == (8, 6)
    assert torch.equal(examples[0], trap_examples()[0])


def test_one_attack_serves_training_and_the_audit(examples, uncertified, brief):
    calls = []

    def one_step(model, inputs, labels, threat, *, generator):
        calls.append(len(inputs))
        inputs = inputs.clone().requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(model(inputs), labels), inputs)
        return Candidates((inputs + threat.radius * slope.sign()).clamp(0, 1), labels * 0 + 1)

    torch.manual_seed(0)
    model, threat = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), mg.Threat("linf", 0.02)
    objective = mg.objectives.Objective([mg.objectives.Fit(on="adversarial")], one_step)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(20):
        optimizer.zero_grad()
        objective(model, *examples, threat).backward()
        optimizer.step()
    assert len(calls) >= 20
    calls.clear()
    found = mg.audit(model, examples, threat, effort="quick", attacks=[one_step], batch_size=8)
    ours = tally(found, "one_step")
    assert found.attacked_accuracy > 0.8 and max(calls) == 8
    assert ours.tried == ours.backward_passes == sum(calls) <= ours.forward_passes


def test_it_resumes_where_it_stopped_and_only_with_the_same_attacks(uncertified, brief, tmp_path):
    seen = []

    def tiring(model, inputs, labels, threat, *, generator):
        seen.append(inputs[0, 1].item())
        if len(seen) == 6:
            raise KeyboardInterrupt
        return key(model, inputs, labels, threat, generator=generator)

    arguments = Trapdoor(), trap_examples(), THREAT
    options = {"effort": "quick", "batch_size": 1, "resume": tmp_path / "progress"}
    with pytest.raises(KeyboardInterrupt):
        mg.audit(*arguments, attacks=[tiring], **options)
    with pytest.raises(ValueError, match=r"other attacks \(\['tiring'\], not \['key'\]\)"):
        mg.audit(*arguments, attacks=[key], **options)
    found = mg.audit(*arguments, attacks=[tiring], **options)
    assert (tally(found, "tiring").tried, tally(found, "tiring").broke) == (8, 6)
    assert seen.count(seen[0]) == 1


def test_names_that_are_taken_get_numbers(network, examples, uncertified, brief):
    attacks = [
        mg.attacks.FGSM(),
        mg.attacks.FGSM(),
        mg.attacks.APGD(steps=2, loss="dlr", targets=2),
    ]
    found = mg.audit(network, examples, mg.Threat("l2", 0.2), effort="quick", attacks=attacks)
    assert all(tally(found, name).tried for name in ("FGSM", "FGSM (2)", "FGSM (3)", "APGD"))


def test_an_attack_cannot_break_an_example_by_changing_the_model(uncertified, brief):
    def spoiler(model, inputs, labels, threat, *, generator):
        model.train()
        model[0].running_mean += 100
        return Candidates(inputs, labels)

    model, examples = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2, bias=False)), trap_examples()
    model[1].weight.data = torch.tensor([[1.0, 0], [0, 0]])
    found = mg.audit(model, examples, THREAT, effort="quick", attacks=[spoiler])
    assert tally(found, "spoiler").tried == 8 and found.attacked_accuracy == 1


@pytest.mark.parametrize(
    ("attacks", "message"),
    [
        (key, "must be a list"),
        ([mg.attacks.PGD], "must be a list"),
        ([lambda model, inputs, *rest, generator: inputs], "must return Candidates"),
        ([lambda model, inputs, *rest, generator: Candidates(inputs[0], 0)], r"shape.*\(8, 2\)"),
    ],
)
def test_a_malformed_attack_is_refused(uncertified, brief, attacks, message):
    with pytest.raises(ValueError, match=message):
        mg.audit(Trapdoor(), trap_examples(), THREAT, effort="quick", attacks=attacks)


def test_one_decision_confirms_every_break(network, digits, uncertified, brief, monkeypatch):
    split, threat = digits.test.subset(slice(10)), mg.Threat("l2", 3)

    def accuracies():
        options = {"batch_size": 10, "estimator": None, "attacked_examples": 10}
        found = mg.audit(network, split, threat, effort="quick", attacks=[mg.attacks.PGD()])
        validated = validate(network, split, threat, **options)["validation_attacked_accuracy"]
        return found.attacked_accuracy, validated, found.clean_accuracy

    *attacked, clean = accuracies()
    assert attacked == [0, 0] and clean > 0.5
    monkeypatch.setattr(Oracle, "misclassifies", lambda self, points, labels: labels < 0)
    assert accuracies() == (clean, clean, clean)
