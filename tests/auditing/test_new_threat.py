"""A threat that is not additive, defined here alone: brightness, changed by a factor."""

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.attacks import Candidates
from margrave.attacks.base import ATTACKS
from margrave.attacks.losses import margins
from margrave.threats.kind import KINDS, Kind


class Brightness(Kind):
    """Multiply an input by 1 + p, where |p| is the size."""

    def apply(self, threat, inputs, parameters):
        return (inputs * (1 + parameters[:, None])).clamp(*threat.inner_limits(inputs))

    def size(self, threat, inputs, parameters):
        return parameters.abs()


class Dimmer:
    """Try the darkest and the brightest, and keep the worse."""

    kinds = (Brightness,)

    def __call__(self, model, inputs, labels, threat, *, generator):
        most = torch.full((len(inputs),), 0.999 * threat.radius)
        with torch.no_grad():
            dark, bright = (
                margins(model(threat.kind.apply(threat, inputs, each)), labels)
                for each in (-most, most)
            )
        chosen = torch.where(dark < bright, -most, most)
        return Candidates(threat.kind.apply(threat, inputs, chosen), labels * 0 + 2, chosen)


@pytest.fixture
def threat(monkeypatch):
    monkeypatch.setitem(KINDS._entries, "brightness", Brightness)
    return mg.Threat("brightness", 0.25)


@pytest.fixture
def dimmer(monkeypatch):
    monkeypatch.setitem(ATTACKS._entries, "dimmer", Dimmer)


def threshold():
    """Class 1 is a first feature above 0.5. At radius 0.25, those from 0.4 to 2/3 can be broken."""
    model = nn.Linear(2, 2)
    model.weight.data = torch.tensor([[0.0, 0], [1, 0]])
    model.bias.data = torch.tensor([0, -0.5])
    inputs = torch.tensor([[value, 0.3] for value in (0.1, 0.39, 0.42, 0.6, 0.68, 0.9)])
    return model, (inputs, (inputs[:, 0] > 0.5).long())


@pytest.mark.parametrize("effort", ["quick", "default", "complete"])
def test_the_audit_runs_the_attack_that_supports_it(threat, dimmer, effort, tmp_path):
    found = mg.audit(*threshold(), threat, effort=effort)
    assert found.verdicts == ["open", "open", "broken", "broken", "open", "open"]
    assert [(each.name, each.tried, each.broke) for each in found.attacks] == [("Dimmer", 6, 2)]
    assert found.adversarial[2:4, 0].tolist() == pytest.approx([0.525, 0.45], abs=1e-3)
    assert [each["size"] for each in found.exhibits] == pytest.approx([0.25, 0.25], abs=1e-3)
    assert found.certificate is None and found.curve == [(0, 1), (0.25, 4 / 6)]
    assert any("Nothing is certified" in each and "brightness" in each for each in found.warnings)
    assert any("masking cannot run" in each for each in found.warnings)
    mg.report(found, tmp_path / "report.html")


def test_training_against_it_makes_a_model_robust(threat, dimmer, tmp_path):
    # Brightness tells the classes apart most plainly, but only the features' ratio is robust.
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(400) % 2
    level = 0.4 + 0.15 * labels + 0.02 * torch.rand(400, generator=generator)
    inputs = level[:, None] * (1 + 0.06 * (2 * labels[:, None] - 1) * torch.tensor([1, -1]))
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    model.weight.data = torch.tensor([[0.0, 0], [4, 4]])
    model.bias.data = torch.tensor([0, -3.88])
    before = mg.audit(model, (inputs, labels), threat)
    options = {"optimizer": torch.optim.Adam(model.parameters(), 0.5), "batch_size": 64}
    mg.train(model, (inputs, labels), threat, epochs=12, out=tmp_path / "run", **options)
    assert (before.clean_accuracy, before.attacked_accuracy) == (1, 0)
    assert mg.audit(model, (inputs, labels), threat).attacked_accuracy == 1
    assert "validation_attacked_accuracy" in (tmp_path / "run" / "metrics.jsonl").read_text()


FORGERIES = {
    "small parameters that do not give the points": lambda labels: torch.zeros(len(labels)),
    "true parameters beyond the radius": lambda labels: 9.0 - 10 * labels,
    "parameters that are no numbers": lambda labels: torch.full((len(labels),), torch.nan),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_witness_is_rejected(threat, forgery):
    def forger(model, inputs, labels, threat, *, generator):
        points = threat.kind.apply(threat, inputs, 9.0 - 10 * labels)
        assert (model(points).argmax(1) != labels).all()
        return Candidates(points, labels * 0, FORGERIES[forgery](labels))

    model, examples = threshold()
    found = mg.audit(model, examples, threat, attacks=[forger])
    assert [(each.name, each.tried, each.broke) for each in found.attacks] == [("forger", 6, 0)]
    assert found.attacked_accuracy == 1 and torch.equal(found.adversarial, examples[0])


def test_what_cannot_be_done_is_refused_by_name(threat):
    def silent(model, inputs, labels, threat, *, generator):
        return Candidates(1 - inputs, labels * 0)

    model, examples = threshold()
    with pytest.raises(mg.UnboundedError, match="'brightness'"):
        mg.certify(model, examples, threat)
    with pytest.raises(ValueError, match="No attack supports the threat 'brightness'"):
        mg.audit(model, examples, threat)
    with pytest.raises(ValueError, match=r"'brightness' cannot be measured.*parameters"):
        mg.audit(model, examples, threat, attacks=[silent])
    with pytest.raises(ValueError, match="PGD does not support the threat 'brightness'"):
        mg.attacks.PGD()(model, *examples, threat, generator=torch.Generator())
    with pytest.raises(ValueError, match="Dimmer does not support the threat 'l2'"):
        mg.audit(model, examples, mg.Threat("l2", 0.1), attacks=[Dimmer()])
    with pytest.raises(ValueError, match="Unknown norm 'contrast'"):
        mg.Threat("contrast", 0.1)
