"""A certificate or a progress file serves only the model, examples and threat that it is about."""

import os
import signal
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.auditing.runner import AttackRunner
from margrave.core.errors import InputError
from margrave.core.interrupts import Interrupted

THREAT = mg.Threat("l2", 0.2)


def nudged(network):
    """Other weights that give the same answers."""
    other = deepcopy(network)
    other[3].weight.data *= 1.001
    return other


def changes(network, examples):
    """Pairs of an audit's arguments with one thing changed, and the words that name it."""
    inputs, labels = examples
    leaky = nn.Sequential(*network[:2], nn.LeakyReLU(1e-4), network[3])
    return [
        ((nudged(network), examples, THREAT), "its weights differ"),
        ((leaky, examples, THREAT), "its graph differs"),
        ((network, (0.999 * inputs, labels), THREAT), "other examples"),
        ((network, (inputs, labels.roll(1)), THREAT), "other examples"),
        ((network, examples, THREAT.at(0.20001)), "l2 0.2, not l2 0.20001"),
        ((network, examples, replace(THREAT, box=None)), "its box differs"),
        ((network, examples, replace(THREAT, scale=1.5)), "its scale differs"),
    ]


@pytest.fixture(scope="module")
def certificate(network, examples):
    return mg.certify(network, examples, THREAT, effort="quick")


def test_a_certificate_for_anything_else_is_refused_by_name(network, examples, certificate):
    for arguments, named in changes(network, examples):
        with pytest.raises(InputError, match=named):
            mg.audit(*arguments, certificate=certificate)


def test_a_certificate_serves_a_copy_of_its_model(network, examples, certificate, brief):
    audit = mg.audit(deepcopy(network), examples, THREAT, effort="quick", certificate=certificate)
    assert audit.certificate is certificate and audit.certified_accuracy > 0
    for name in ("model_identity", "examples_identity"):
        assert audit.record()[name] == getattr(audit, name) == getattr(certificate, name)


def test_a_certificate_that_names_no_model_is_made_again(network, examples, certificate, brief):
    boast = replace(
        certificate,
        method=("global",) * 40,
        radii=certificate.radii + 1,
        model_identity=None,
        examples_identity=None,
    )
    audit = mg.audit(network, examples, THREAT, effort="quick", certificate=boast)
    assert 0 < audit.certified_accuracy == certificate.certified_accuracy < 1
    assert any("made it again" in warning for warning in audit.warnings)
    with pytest.raises(InputError, match="predictions differ"):
        mg.audit(
            nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), examples, THREAT, certificate=boast
        )


@pytest.mark.parametrize("during", ["_attack", "_absorb"])
def test_sigterm_saves_progress_that_only_the_same_audit_resumes(
    network, examples, certificate, brief, tmp_path, monkeypatch, during
):
    file, usual, handler = (
        tmp_path / "progress",
        getattr(AttackRunner, during),
        signal.getsignal(15),
    )
    options, calls = {"effort": "quick", "batch_size": 4}, []

    def terminated(*arguments, **keywords):
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return usual(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(Interrupted) as stop:
        patch.setattr(AttackRunner, during, terminated)
        mg.audit(network, examples, THREAT, resume=file, certificate=certificate, **options)
    assert stop.value.number == signal.SIGTERM and signal.getsignal(15) is handler

    saved = file.read_bytes()
    for arguments, named in changes(network, examples):
        with pytest.raises(InputError, match=named):
            mg.audit(*arguments, resume=file, **options)
    with pytest.raises(InputError, match=r"another effort \(quick, not default\)"):
        mg.audit(network, examples, THREAT, resume=file)
    assert file.read_bytes() == saved
    (tmp_path / "cut").write_bytes(saved[:-9])
    with pytest.raises(InputError, match="does not hold the progress"):
        mg.audit(network, examples, THREAT, resume=tmp_path / "cut", **options)

    whole = mg.audit(network, examples, THREAT, certificate=certificate, **options)
    resumed = mg.audit(network, examples, THREAT, resume=file, **options)
    assert resumed.record() == whole.record() and not file.exists()


def test_a_constant_classifier_is_named_once(brief):
    model, labels = nn.Linear(2, 2), (torch.arange(50) < 3).long()
    model.bias.data = torch.tensor([9.0, 0.0])
    audit = mg.audit(model, (torch.rand(50, 2), labels), THREAT, effort="quick")
    assert audit.attacked_accuracy == 0.94
    assert sum("never predicted" in warning for warning in audit.warnings) == 1


def test_the_repr_rounds_floors_down_and_ceilings_up(certificate):
    def marks(count):
        return torch.arange(60) < count

    figures = (marks(60).long(), marks(41), marks(37), ~marks(38), torch.zeros(60, 1))
    audit = mg.Audit(THREAT, "quick", 0, False, *figures, certificate, [], [], [])
    assert "clean_accuracy=0.6833, attacked_accuracy=0.6334, certified_accuracy=0.6166" in repr(
        audit
    )
    assert audit.adversarial is figures[-1]
