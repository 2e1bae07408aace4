"""What an export may replace, which outputs it takes, and what its check of the file sees."""

import subprocess
import sys

import pytest
import torch
from onnx_files import all_in_runtime, chain, weights
from torch import nn

import margrave as mg
from margrave.core.errors import InputError
from margrave.exporting import program
from margrave.models.foreign.loading import load_foreign


class Ending(nn.Module):
    def __init__(self, end, outputs=3):
        super().__init__()
        self.end, self.layer = end, nn.Linear(2, outputs)

    def forward(self, inputs):
        return self.end(self.layer(inputs))


def run_file(path, inputs):
    if path.suffix == ".onnx":
        return torch.from_numpy(all_in_runtime(path, inputs)[0])
    return torch.export.load(path).module()(inputs)


@pytest.mark.parametrize(
    ("suffix", "end", "outputs", "own"),
    [
        (".onnx", lambda z: {"loss": z.sum(), "logits": z}, 3, lambda z: z),
        (".pt2", lambda z: (z, z[:, :, None]), 3, lambda z: z),
        (".onnx", torch.squeeze, 3, lambda z: z),
        (".pt2", lambda z: z[:, :, None, None], 3, lambda z: z),
        (".onnx", lambda z: z.squeeze().sigmoid(), 1, lambda z: z[:, 0].sigmoid()),
    ],
    ids=["dict", "tuple", "squeezed", "kept axes", "one probability"],
)
def test_the_file_gives_the_models_scores_at_any_batch(tmp_path, suffix, end, outputs, own):
    model = Ending(end, outputs)
    path = mg.export(model, (2,), tmp_path / f"m{suffix}")
    for inputs in (torch.randn(1, 2), torch.randn(4, 2)):
        torch.testing.assert_close(run_file(path, inputs), own(model.layer(inputs)))


def test_a_shipped_probability_is_certified_up_to_one_half(tmp_path):
    model = Ending(torch.sigmoid, 1)
    model.layer.weight.data, model.layer.bias.data = torch.tensor([[3.0, 4.0]]), torch.zeros(1)
    shipped = load_foreign(mg.export(model, (2,), tmp_path / "m.onnx")).model
    examples = torch.tensor([[1.0, 0.5], [-1.0, 0.0]]), torch.tensor([1, 0])
    found = mg.certify(shipped, examples, mg.Threat("l2", 0.1, box=None), effort="quick")
    assert found.clean_accuracy == 1 and found.radii.tolist() == pytest.approx([1, 0.6], abs=1e-3)


FAR_AHEAD = torch.tensor([200.0, 0.0, 0.0])


@pytest.mark.parametrize(
    ("suffix", "end"),
    [
        (".pt2", lambda z: z * 1e-7),
        (".pt2", lambda z: z + 1e4),
        (".pt2", lambda z: (z + FAR_AHEAD).softmax(1)),
        (".onnx", lambda z: (z + 40).sigmoid()),
    ],
    ids=["small", "large bias", "saturated softmax", "saturated sigmoid"],
)
def test_a_file_with_other_weights_is_caught_behind_any_output(tmp_path, monkeypatch, suffix, end):
    model, honest = Ending(end), program.with_any_batch
    mg.export(model, (2,), tmp_path / f"right{suffix}")

    def spoilt(plain, examples):
        next(each for each in plain.buffers() if each.shape == (3, 2))[1].add_(0.2)
        return honest(plain, examples)

    monkeypatch.setattr(program, "with_any_batch", spoilt)
    with pytest.raises(InputError, match="differ from the model's"):
        mg.export(model, (2,), tmp_path / f"wrong{suffix}")
    assert not (tmp_path / f"wrong{suffix}").exists()


def test_only_an_earlier_export_is_replaced(tmp_path, margrave):
    users = chain(tmp_path / "user.onnx", [("MatMul", [weights(2, 3)], {})], shape=(2,))
    before = users.read_bytes()
    assert "replace the input" in margrave("export", users, "--out", "./user.onnx", code=2).error
    with pytest.raises(InputError, match="only its own earlier export"):
        mg.export(nn.Linear(2, 2), (2,), users)
    assert users.read_bytes() == before
    model, path = nn.Linear(2, 2), mg.export(nn.Linear(2, 2), (2,), tmp_path / "m.pt2")
    assert torch.equal(run_file(mg.export(model, (2,), path), torch.eye(2)), model(torch.eye(2)))


FULL_DISK = """
import resource, signal, sys, torch, margrave as mg
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for path in sys.argv[1:]:
    try:
        mg.export(torch.nn.Linear(20_000, 2), (20_000,), path)
    except mg.MargraveError as error:
        print(error)
"""


def test_a_full_disk_is_an_error_and_leaves_nothing(tmp_path):
    pytest.importorskip("resource")
    command = [sys.executable, "-B", "-c", FULL_DISK, tmp_path / "m.pt2", tmp_path / "m.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.count("Cannot write") == 2 and not list(tmp_path.iterdir())
