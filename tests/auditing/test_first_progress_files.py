"""A progress file of version 1 is checked again before an audit goes on from it."""

import shutil
from pathlib import Path

import pytest
import torch
from promises.own_data import write_table
from safetensors.torch import save_file

import margrave as mg
from margrave.core.errors import InputError
from margrave.core.files import read_tensors
from margrave.runs.subject import open_subject

RUN = Path(__file__).parents[1] / "promises" / "version-1" / "interrupted-audit"


@pytest.fixture
def stored(tmp_path):
    """The arguments of the interrupted audit, and a copy of its file."""
    subject = open_subject(str(RUN), device="cpu")
    data = subject.data(str(write_table(tmp_path / "rows.csv")), {})
    file = Path(shutil.copy(next(RUN.rglob("*.progress")), tmp_path))
    return subject.model, data.test, subject.threat("linf", 0.4), file


def test_it_resumes_to_the_figures_of_the_release(stored, capsys):
    *arguments, file = stored
    with pytest.raises(InputError, match="other weights, examples, threat, effort or seed"):
        mg.audit(*arguments, seed=6, resume=file)
    audit = mg.audit(*arguments, seed=5, resume=file)
    assert audit.attacked_accuracy == audit.certified_accuracy == 19 / 30
    assert audit.certificate.model_identity == audit.model_identity
    assert "afresh" not in capsys.readouterr().err and not file.exists()


def test_the_same_weights_in_another_graph_are_refused(stored):
    model, *arguments, file = stored
    model.register_forward_hook(lambda _, inputs, logits: logits + torch.tensor([0.3, 0, 0]))
    with pytest.raises(InputError, match="its outputs differ"):
        mg.audit(model, *arguments, seed=5, resume=file)
    assert file.exists()


def test_a_break_outside_the_threat_is_not_kept(stored, capsys):
    model, test, threat, file = stored
    tensors, metadata = read_tensors(file)
    tensors["points"] += 0.1 * (tensors["points"] - test.inputs)
    save_file(tensors, file, metadata)
    audit = mg.audit(model, test, threat, seed=5, resume=file)
    assert "starting afresh" in capsys.readouterr().err
    assert audit.attacked_accuracy == 19 / 30
    assert threat.size(audit.adversarial - test.inputs).max() <= threat.radius
