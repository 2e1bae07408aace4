import subprocess
import sys

import pytest
import torch
from reference_models import reference_model
from safetensors.torch import load_file, save_file
from torch import nn

import margrave as mg
from margrave.auditing.batching import fitting_batch_size
from margrave.auditing.runner import AttackRunner
from margrave.core.errors import InputError

THREAT = mg.Threat("l2", 0.45)


def interrupt(monkeypatch, waves, *arguments, **options):
    """Return the audit and its count of waves, or None if it needs more than ``waves``."""
    attack, begun = AttackRunner._attack, []

    def counted(*wave):
        if len(begun) == waves:
            raise KeyboardInterrupt
        begun.append(None)
        return attack(*wave)

    with monkeypatch.context() as patch:
        patch.setattr(AttackRunner, "_attack", counted)
        try:
            return mg.audit(*arguments, **options), len(begun)
        except KeyboardInterrupt:
            return None


def test_a_resumed_audit_equals_a_whole_one(network, examples, brief, tmp_path, monkeypatch):
    arguments, file = (network, examples, THREAT), tmp_path / "progress"
    options = {"effort": "quick", "batch_size": 4}
    whole, waves = interrupt(monkeypatch, None, *arguments, **options)
    for _ in range(2):
        assert interrupt(monkeypatch, waves // 3, *arguments, resume=file, **options) is None
    with pytest.raises(InputError, match=r"another seed \(0, not 1\)"):
        mg.audit(*arguments, resume=file, seed=1, **options)
    resumed, rest = interrupt(monkeypatch, None, *arguments, resume=file, **options)
    assert rest == waves - 2 * (waves // 3)
    assert resumed.record() == whole.record()
    assert torch.equal(resumed.adversarial, whole.adversarial)
    assert not file.exists()


def test_another_file_is_neither_resumed_nor_touched(network, examples, tmp_path):
    (tmp_path / "notes").write_text("mine")
    save_file({"weight": torch.ones(1)}, tmp_path / "weights")
    for file in tmp_path.iterdir():
        before = file.read_bytes()
        with pytest.raises(InputError, match=file.name):
            mg.audit(network, examples, THREAT, resume=file)
        assert file.read_bytes() == before


WORKER = """
import sys, torch, margrave as mg
from safetensors.torch import load_file, save_file
from torch import nn
torch.distributed.init_process_group(
    "gloo", init_method=f"file://{sys.argv[1]}/store", rank=int(sys.argv[2]), world_size=2
)
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
model.load_state_dict(load_file(f"{sys.argv[1]}/model"))
examples = mg.load_data("digits").test.batch(slice(40))
audit = mg.audit(model, examples, mg.Threat("l2", 0.45), effort="quick")
save_file({"broken": audit.broken, "points": audit.adversarial}, f"{sys.argv[1]}/{sys.argv[2]}")
torch.distributed.destroy_process_group()
"""


def test_two_processes_agree_with_one(network, examples, tmp_path):
    save_file(network.state_dict(), tmp_path / "model")
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, rank]) for rank in "01"]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (load_file(tmp_path / rank) for rank in "01")
    assert torch.equal(first["points"], second["points"])
    assert torch.equal(first["broken"], mg.audit(network, examples, THREAT, effort="quick").broken)


def test_batches_shrink_as_activations_grow():
    def batch_size(side):
        return fitting_batch_size(nn.Sequential(*layers), torch.rand(1, 1, side, side))

    layers = (nn.Conv2d(1, 64, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert batch_size(4) > batch_size(64) > batch_size(400)


def test_the_breaks_that_need_square_are_found_on_a_real_model(real_data, uncertified):
    # The standard AutoAttack leaves 149 of these; its gradient attacks leave 151.
    examples = mg.load_data(real_data / "mnist").test.batch(slice(200))
    audit = mg.audit(reference_model(real_data, "mnist_cnn_adv"), examples, mg.Threat("linf", 0.3))
    assert int((~audit.broken).sum()) <= 150
