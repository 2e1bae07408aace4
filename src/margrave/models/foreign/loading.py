"""Recognise a foreign model by its name, and open it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from margrave.core.errors import InputError
from margrave.core.progress import note
from margrave.layers.standardise import Standardise
from margrave.models.foreign.about import About
from margrave.models.foreign.checkpoints import call_factory, is_torchscript, load_weights
from margrave.models.foreign.onnx.reading import read_onnx
from margrave.models.pretrained import load_classifier, real_names

FACTORY = re.compile(r"[\w.]+:[\w.]+")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_PREFIX = "hf:"
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
OTHER_FORMATS = {
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "a pickle"),
    **dict.fromkeys((".h5", ".keras", ".tflite"), "a model of Keras or TensorFlow"),
}

Statistic = float | Sequence[float] | None


@dataclass(frozen=True)
class Foreign:
    """A model in evaluation mode that takes raw inputs, and what its files say about it."""

    model: nn.Module
    about: About


@torch.inference_mode(False)  # Attacks need weights that autograd may keep.
def load_foreign(
    name: str | Path,
    *,
    weights: str | Path | None = None,
    mean: Statistic = None,
    std: Statistic = None,
    input_shape: Sequence[int] | None = None,
) -> Foreign:
    """Open an ONNX file, ``package.module:factory`` or a Hugging Face folder or name.

    The model is given ``(x - mean) / std``. ``input_shape``, that of the data, lets an ONNX
    file with another layout, or with no fixed size, take them.
    """
    name, path = str(name), Path(name).expanduser()
    if weights is not None and not is_factory(name):
        raise InputError(f"--weights goes with a model named package.module:factory, not {name}.")
    if is_factory(name):
        model, about = call_factory(name), About()
        if weights is None:
            note(f"No --weights were given, so the model is as {name} returns it.")
        else:
            load_weights(model, Path(weights).expanduser())
    elif path.is_file():
        _refuse_other_files(path)
        model, about = read_onnx(path, input_shape)
    elif is_hugging_face(name):
        model, about = _from_hugging_face(name.removeprefix(HUB_PREFIX))
        if mean is not None or std is not None:
            note(f"{name} normalises its inputs itself. --mean and --std come on top of that.")
    else:
        raise InputError(
            f"There is no model at {name}. Give a run folder, an .onnx file, "
            "package.module:factory with --weights, or a Hugging Face folder or name."
        )
    if mean is not None or std is not None:
        standardise = Standardise(0.0 if mean is None else mean, 1.0 if std is None else std)
        _check_channels(standardise, input_shape or about.input_shape)
        model = nn.Sequential(standardise, model)
    return Foreign(model.eval(), about)


def is_factory(name: str) -> bool:
    is_other = name.startswith(HUB_PREFIX) or Path(name).expanduser().exists()
    return bool(FACTORY.fullmatch(name)) and not is_other


def is_hugging_face(name: str) -> bool:
    is_folder = (Path(name).expanduser() / "config.json").is_file()
    return name.startswith(HUB_PREFIX) or is_folder or _is_hub_name(name)


def _from_hugging_face(checkpoint: str) -> tuple[nn.Module, About]:
    model, shape, classes = load_classifier(checkpoint)
    return model, About(input_shape=shape, classes=real_names(classes), framing=model.framing)


def _is_hub_name(name: str) -> bool:
    """Take owner/model for a hub name, unless it looks like a mistyped path."""
    owner = Path(name).parent
    named_as_file = name.endswith((".onnx", ".pt2", *WEIGHT_SUFFIXES, *OTHER_FORMATS))
    is_local = owner.exists() or owner.name == "runs"
    return bool(HUB_NAME.fullmatch(name)) and not is_local and not named_as_file


def _refuse_other_files(path: Path) -> None:
    if is_torchscript(path):
        raise InputError(
            f"{path} is TorchScript, which is code, and margrave runs no file. Give the model as "
            "an .onnx file, or name its factory and pass its state_dict() as --weights."
        )
    if path.suffix.lower() in OTHER_FORMATS:
        raise InputError(
            f"{path} is named as {OTHER_FORMATS[path.suffix.lower()]}, which margrave does not "
            "open. Convert the model to an .onnx file."
        )
    if path.suffix.lower() in WEIGHT_SUFFIXES:
        raise InputError(
            f"{path} is read only as weights. Name the code that builds the model too: "
            f"package.module:factory --weights {path}"
        )
    if path.suffix.lower() == ".pt2":
        raise InputError(f"Opening {path} could run code from it. Give the model as an .onnx file.")


def _check_channels(standardise: Standardise, shape: Sequence[int] | None) -> None:
    for flag, values in (("--mean", standardise.mean), ("--std", standardise.std)):
        if shape and len(values) not in (1, shape[0]):
            raise InputError(f"{flag} has {len(values)} values, but needs 1 or {shape[0]}.")
