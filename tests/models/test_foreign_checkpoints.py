import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from margrave.core.errors import InputError
from margrave.models.foreign.checkpoints import load_weights
from margrave.models.foreign.loading import load_foreign

STATE = {"weight": torch.tensor([[1.0, 2.0], [0.0, 1.0]]), "bias": torch.zeros(2)}


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    code = "from torch import nn\nbuild = lambda: nn.Linear(2, 2)\nnumber = lambda: 3\n"
    (tmp_path / "users_net.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_safetensors_and_checkpoints_fill_the_factorys_model():
    save_file(STATE, "w.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in STATE.items()}}, "w.pt")
    for weights in ("w.safetensors", "w.pt"):
        model = load_foreign("users_net:build", weights=weights, mean=[1, 0], std=0.5).model
        assert not model.training and model(torch.tensor([[2.0, 1.0]])).tolist() == [[6, 2]]


def wrapped(model, prefix):
    for name in reversed(prefix.split(".")[:-1]):
        model = nn.ModuleDict({name: model})
    return model


@pytest.mark.parametrize(
    ("saved", "built"),
    [
        ("backbone.", ""),
        ("", "net."),
        ("", "module."),
        ("ema.student._orig_mod.", "model."),
        ("model.model.", "model."),
        ("0.", "1.encoder."),
    ],
)
def test_keys_may_differ_by_any_prefix_in_either_direction(saved, built):
    trained, fresh = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    torch.save(wrapped(trained, saved).state_dict(), "w.pt")
    load_weights(wrapped(fresh, built), Path("w.pt"))
    assert torch.equal(fresh(torch.eye(2)), trained(torch.eye(2)))


def test_a_prefix_does_not_excuse_weights_that_are_missing():
    torch.save({f"net.{key}": value for key, value in STATE.items()}, "w.pt")
    with pytest.raises(InputError, match="lacks 2 weights"):
        load_weights(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), Path("w.pt"))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["scripted.pt", "scripted.ts"])
def test_torchscript_is_called_by_its_name(name):
    torch.jit.trace(nn.Linear(2, 2), torch.eye(2)).save(name)
    with pytest.raises(InputError, match="is TorchScript"):
        load_foreign(name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (STATE | {"bias": Trap()}, "could run code"),
        (nn.Linear(2, 2), "could run code"),
        ({"weight": STATE["weight"]}, "lacks 1 weights"),
        (STATE | {"bias": torch.zeros(3)}, "size mismatch for bias"),
        (STATE | {"bias": torch.full((2,), torch.nan)}, "bias in w.pt holds NaN"),
        ([1, 2], "no state dict"),
    ],
)
def test_bad_checkpoints_are_named_and_never_run(content, cause):
    torch.save(content, "w.pt")
    with pytest.raises(InputError, match=cause):
        load_foreign("users_net:build", weights="w.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04"])
def test_files_that_are_not_weights(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        load_foreign("users_net:build", weights=name)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("users_net:missing", {}, "missing"),
        ("no_such_module:build", {}, "no_such_module"),
        ("users_net:number", {}, "not int"),
        ("users_net:build", {"mean": [1, 2, 3], "input_shape": (2,)}, "--mean has 3 values"),
        ("users_net:build", {"std": 0}, "std above 0"),
        ("w.pt", {}, "package.module:factory --weights"),
        ("w.pt2", {}, "could run code"),
        ("runs/missing", {}, "no model at"),
        ("models/missing.onnx", {}, "no model at"),
    ],
)
def test_bad_names_and_options(name, options, cause):
    Path("w.pt").touch()
    Path("w.pt2").touch()
    with pytest.raises(InputError, match=cause):
        load_foreign(name, **options)


@pytest.mark.filterwarnings("ignore:.*preprocessor_config")
def test_a_hugging_face_folder_tells_its_shape_and_classes(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=8, patch_size=4, id2label={0: "a", 1: "b"}, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    foreign = load_foreign("vit")
    assert (foreign.about.input_shape, foreign.about.classes) == ((3, 8, 8), ("a", "b"))
    assert foreign.model(torch.rand(3, 3, 8, 8)).shape == (3, 2)
