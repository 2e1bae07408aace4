"""An audit's memory follows the batch, and the batch follows the memory that there is."""

import pickle

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import margrave as mg
from margrave.auditing import points, tensor_files
from margrave.auditing.tensor_files import read_streamed, write_streamed

THREAT = mg.Threat("linf", 0.06)


class Largest(TorchDispatchMode):
    """Notes the most entries of any tensor that an operator makes."""

    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = [] if func.is_view else tree_leaves(result)
        self.entries = max([self.entries, *(x.numel() for x in made if torch.is_tensor(x))])
        return result


class Cramped(nn.Module):
    """Fails to differentiate more than a few examples at once."""

    def __init__(self, model, error):
        super().__init__()
        self.model, self.error = model, error

    def forward(self, x):
        if x.requires_grad and len(x) > 5:
            raise self.error
        return self.model(x)


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(points, "BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(tensor_files, "BYTES_AT_A_TIME", 1000)


@pytest.mark.parametrize(("features", "classes"), [(120, 2), (2, 120)])
def test_no_tensor_holds_all_inputs_or_all_logits(
    uncertified, brief, small_buffers, monkeypatch, features, classes
):
    monkeypatch.setattr("margrave.auditing.subject.examples_identity", lambda split: "")
    monkeypatch.setattr("margrave.auditing.probes.SAMPLE", 4)
    model, inputs = nn.Linear(features, classes), torch.rand(1000, features)
    labels = (model(inputs).argmax(1) + (torch.arange(1000) >= 6)) % classes
    with Largest() as largest:
        audit = mg.audit(model, (inputs, labels), THREAT, effort="quick", batch_size=32)
    assert audit.clean_accuracy == 0.006 and largest.entries < 1000 * 120 / 3


def test_points_on_disk_are_those_in_memory(
    network, examples, uncertified, brief, request, tmp_path
):
    usual = mg.audit(network, examples, THREAT, effort="quick")
    request.getfixturevalue("small_buffers")
    audit = mg.audit(network, examples, THREAT, effort="quick")
    assert 0 < audit.attacked_accuracy < audit.clean_accuracy
    some = torch.tensor([7, 0, 39])
    assert torch.equal(audit.points(some), usual.adversarial[some])
    audit.write_breaks(tmp_path / "breaks", {"version": "1"})
    assert isinstance(vars(audit)["adversarial"], points.Points)

    stored = load_file(tmp_path / "breaks")
    assert torch.equal(stored["broken"], usual.broken)
    assert torch.equal(stored["adversarial"], usual.adversarial[usual.broken])
    assert torch.equal(pickle.loads(pickle.dumps(audit)).adversarial, usual.adversarial)
    assert audit.adversarial is audit.adversarial
    assert torch.equal(audit.adversarial, usual.adversarial)


def test_streamed_files_are_the_library_s_format(small_buffers, tmp_path):
    tensors = {
        name: (100 * torch.rand(301, 3)).to(dtype) for name, dtype in tensor_files.TYPES.items()
    } | {"none": torch.zeros(0, 4)}
    write_streamed(tmp_path / "ours", tensors, {"note": "é"})
    save_file(tensors, tmp_path / "theirs", {"note": "é"})
    rows, metadata = read_streamed(tmp_path / "theirs")
    with safe_open(tmp_path / "ours", "pt") as ours:
        assert ours.metadata() == metadata == {"note": "é"}
        for name, tensor in tensors.items():
            assert torch.equal(ours.get_tensor(name), tensor)
            assert torch.equal(rows[name][5:200], tensor[5:200])


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("could not execute a primitive"),
        MemoryError(),
    ],
    ids=["cuda", "cpu", "onednn", "python"],
)
def test_a_lack_of_memory_halves_the_batch_and_hides_no_gradient(
    network, examples, uncertified, brief, capsys, error
):
    few = [each[:14] for each in examples]
    usual = mg.audit(network, few, THREAT, effort="quick")
    audit = mg.audit(Cramped(network, error), few, THREAT, effort="quick")
    assert "Out of memory" in capsys.readouterr().err
    assert audit.verdicts == usual.verdicts and not audit.escalated
    assert audit.attacks[0].broke == usual.attacks[0].broke > 0
