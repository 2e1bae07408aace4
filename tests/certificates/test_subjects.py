"""A certificate says what it is about, and what it is worth."""

import json
from pathlib import Path

import pytest
import torch
from output_heads import CLASSES, INPUTS, binary
from torch import nn

import margrave as mg
from margrave.core.files import to_json
from margrave.data.split import Split

THREAT = mg.Threat("l2", 0.15, box=None)
STORED = sorted((Path(__file__).parents[1] / "promises/version-1").glob("**/certificate-*.json"))


def certify(model, examples):
    return mg.certify(model, examples, THREAT, effort="quick")


def test_the_identities_follow_the_model_and_the_examples():
    first = certify(binary(torch.sigmoid), Split(INPUTS, CLASSES, classes=("no", "yes")))
    other_model = certify(binary(torch.tanh), (INPUTS.clone(), CLASSES))
    other_labels = certify(binary(torch.sigmoid), (INPUTS, 1 - CLASSES))
    assert other_labels.model_identity == first.model_identity != other_model.model_identity
    assert (
        other_model.examples_identity == first.examples_identity != other_labels.examples_identity
    )
    restored = mg.Certificate.from_record(json.loads(to_json(first.record())))
    assert restored.record() == first.record() and restored.class_names == ("no", "yes")


def test_records_of_version_one_open_without_identities():
    assert STORED
    for path in STORED:
        record = json.loads(path.read_text())
        certificate = mg.Certificate.from_record(record)
        assert certificate.model_identity is certificate.examples_identity is None
        again = json.loads(to_json(certificate.record()))
        assert {key: again[key] for key in record} == record | {"version": 2}


def test_a_constant_classifier_is_called_one():
    result = certify(binary(lambda z: z + 100), (INPUTS, torch.tensor([1, 1, 1, 0])))
    assert result.certified_accuracy == 0.75
    assert "never predicted" in result.warnings[0] and "majority" in result.warnings[1]


def test_a_floor_is_printed_rounded_down():
    result = certify(binary(torch.sigmoid), (INPUTS[:3], CLASSES[:3]))
    assert "certified 66.66%, by the global bound 66.66%" in repr(result)


@pytest.mark.parametrize("damage", [{"open_classes": ["fff"]}, {"classes": "two"}])
def test_a_damaged_record_is_named(damage):
    with pytest.raises(mg.MargraveError, match="damaged"):
        mg.Certificate.from_record(json.loads(STORED[0].read_text()) | {"classes": 2} | damage)


def test_examples_that_trained_the_model_are_counted():
    data, model = mg.load_data("digits"), nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    mg.train(model, data, THREAT, epochs=1)
    assert "trained" in " ".join(certify(model, data.train.subset(slice(50))).warnings)
    assert "trained" not in " ".join(certify(model, data.test.subset(slice(50))).warnings)
