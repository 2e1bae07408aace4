"""Hugging Face image classifiers that take pixels in [0, 1] and return logits."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import AfterValidator
from torch import Tensor, nn
from torch.nn import functional as F

from margrave.core.errors import InputError, MargraveError, MargraveWarning
from margrave.core.evaluation import count_classes
from margrave.core.extras import require
from margrave.core.progress import note
from margrave.core.text import first_few
from margrave.data.framing import Framing
from margrave.models.foreign.preprocessing import (
    checked_settings,
    framed,
    sides_of,
    standardiser,
    stored_settings,
)
from margrave.models.inputs import image_shape
from margrave.models.registry import architecture

LONGEST_REASON = 600
# These keys of a configuration, and those that choose an implementation, can name code or files
# that transformers or timm would fetch.
FETCHING = ("auto_map", "checkpoint_path", "pretrained", "pretrained_cfg_overlay")


class Classifier(NamedTuple):
    model: "Preprocessed"
    input_shape: tuple[int, int, int]
    classes: tuple[str, ...]


class Preprocessed(nn.Module):
    """Resize, colour and normalise inside the model, so that radii are in raw pixels.

    Images of the model's own size count as framed already.
    """

    def __init__(
        self,
        network: Any,
        input_shape: tuple[int, int, int],
        settings: Mapping[str, Any],
        framing: Framing | None = None,
    ) -> None:
        super().__init__()
        self.input_shape, self.flip = input_shape, bool(settings.get("do_flip_channel_order"))
        self.framing, self.standardise = framing, standardiser(settings)
        self.network = network
        self.takes_grey = True

    def forward(self, inputs: Tensor) -> Tensor:
        channels, *sides = self.input_shape
        if list(inputs.shape[2:]) != sides and self.framing:
            inputs = framed(inputs, self.framing)
        elif list(inputs.shape[2:]) != sides:
            shrinks = inputs.shape[2] > sides[0] or inputs.shape[3] > sides[1]
            inputs = F.interpolate(inputs, sides, mode="bilinear", antialias=shrinks)
        inputs = self.standardise(
            inputs.expand(-1, channels, -1, -1) if self.takes_grey else inputs
        )
        return self.network(pixel_values=inputs.flip(1) if self.flip else inputs).logits


def _absolute(checkpoint: str) -> str:
    """Name a folder in full, so that a stored run finds it from anywhere."""
    folder = Path(checkpoint).expanduser()
    return str(folder.resolve()) if folder.is_dir() else checkpoint


@architecture("huggingface")
def huggingface(
    input_shape: tuple[int, ...],
    classes: int,
    *,
    checkpoint: Annotated[str | Path, AfterValidator(lambda name: _absolute(str(name)))],
    patch: int | None = None,
) -> nn.Module:
    """Load a pretrained image model by hub name or folder, to be trained on ``classes`` classes.

    Its head is kept if it has that many, and is new otherwise. Images of any size are resized
    to the model's, and grey ones are repeated over its channels. With ``patch``, a ViT or DeiT
    takes the images at their own size instead, in patches of that many pixels.
    """
    channels, height, width = image_shape("huggingface", input_shape)
    model, _ = load_for_training(str(checkpoint), classes)
    if channels not in (1, model.input_shape[0]):
        raise InputError(f"{checkpoint} takes {model.input_shape[0]} channels, not {channels}.")
    if patch is not None:
        model.network = _with_smaller_patches(model.network, patch, height, width)
        model.input_shape = (model.input_shape[0], height, width)
    return model.train()


def load_for_training(checkpoint: str, classes: int) -> tuple[Preprocessed, tuple[str, ...] | None]:
    """Return a model with ``classes`` outputs, and their names if it has kept a head with names."""
    model, untrained = _load(_absolute(checkpoint), classes)
    if untrained:
        note(f"These weights of {checkpoint} start untrained: {first_few(untrained, 3)}.")
    return model.eval(), None if untrained else real_names(_classes(model))


def resize(model: Preprocessed, side: int) -> bool:
    """Make the network work on square images of ``side``. Return False if it cannot."""
    before, config = (model.network, model.input_shape), model.network.config
    shape = (model.input_shape[0], side, side)
    try:
        if shape != model.input_shape and config.model_type in ("vit", "deit"):
            model.network = _with_smaller_patches(model.network, config.patch_size, side, side)
        model.input_shape = shape
        count_classes(model, torch.zeros(2, *shape))
    except InputError:
        model.network, model.input_shape = before
        return False
    return True


def record_of(model: Preprocessed) -> dict[str, Any]:
    """Return JSON values that build the model again, without its weights and without the hub."""
    settings = {
        "image_mean": model.standardise.mean.tolist(),
        "image_std": model.standardise.std.tolist(),
        "do_flip_channel_order": model.flip,
    }
    config = json.loads(model.network.config.to_json_string(use_diff=False))
    return {"config": config, "settings": settings, "shape": list(model.input_shape)}


def from_record(record: Mapping[str, Any]) -> Preprocessed:
    transformers = require("transformers", "hf")

    def without_code(table: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in table.items() if k not in FETCHING and "_implementation" not in k}

    values = json.loads(json.dumps(record["config"]), object_hook=without_code)
    if {":", "/"} & set(architecture := str(values.get("architecture", ""))):
        raise InputError(
            f"The stored model names {architecture}, which opening a run never fetches."
        )
    with _explained(f"the stored {values['model_type']} model"), _quiet(transformers):
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
        network = transformers.AutoModelForImageClassification.from_config(
            config, trust_remote_code=False
        )
    model = Preprocessed(network.float(), tuple(record["shape"]), record["settings"])
    model.takes_grey = False
    return model


def real_names(classes: tuple[str, ...]) -> tuple[str, ...] | None:
    """A checkpoint that never named its classes has stand-ins, and one output has one name."""
    unnamed = len(classes) < 2 or all(name == f"LABEL_{at}" for at, name in enumerate(classes))
    return None if unnamed else classes


def _classes(model: Preprocessed) -> tuple[str, ...]:
    names = model.network.config.id2label
    return tuple(names[key] for key in sorted(names))


def _with_smaller_patches(network: Any, patch: int, height: int, width: int) -> nn.Module:
    """Return a copy of a ViT that suits small images, as the SpecFormer paper does for CIFAR.

    Its patch kernel is summed over cells, and its positions are resized.
    """
    config, weights = copy.deepcopy(network.config), network.state_dict()
    if config.model_type not in ("vit", "deit"):
        raise InputError(f"patch needs a ViT or DeiT checkpoint, not {config.model_type}.")
    if patch < 1 or config.patch_size % patch or height % patch or width % patch:
        raise InputError(
            f"patch must divide the checkpoint's patch, {config.patch_size}, and the image's "
            f"sides, {height} and {width}; got {patch}."
        )
    kernel, positions = (
        f"{config.model_type}.embeddings.{name}"
        for name in ("patch_embeddings.projection.weight", "position_embeddings")
    )
    weights[kernel] = F.avg_pool2d(weights[kernel], config.patch_size // patch, divisor_override=1)
    side = config.image_size // config.patch_size
    extra, grid = weights[positions][:, : -side * side], weights[positions][:, -side * side :]
    grid = F.interpolate(
        grid.mT.unflatten(2, (side, side)), (height // patch, width // patch), mode="bicubic"
    )
    weights[positions] = torch.cat([extra, grid.flatten(2).mT], 1)
    config.patch_size, config.image_size = patch, (height, width)
    smaller = type(network)(config)
    smaller.load_state_dict(weights)
    return smaller


def load_classifier(checkpoint: str | Path) -> Classifier:
    """Load a trained image classifier with its own head, input shape and class names."""
    model, untrained = _load(_absolute(str(checkpoint)), None)
    if untrained:
        raise InputError(
            f"{checkpoint} is not a trained image classifier: it lacks {first_few(untrained, 3)}. "
            f"Train it first: margrave train --model {checkpoint} --data DATA"
        )
    return Classifier(model.eval(), model.input_shape, _classes(model))


def _load(checkpoint: str, classes: int | None) -> tuple[Preprocessed, list[str]]:
    """Return the model and the names of the weights that the checkpoint did not supply.

    With ``classes`` the model is to be trained. It then takes whole images, however framed, and
    only the stated settings, as the runs that are stored did.
    """
    origin = "" if Path(checkpoint).is_dir() else " from Hugging Face (downloaded the first time)"
    note(f"Loading {checkpoint}{origin}.")
    transformers = require("transformers", "hf")
    with _explained(checkpoint), _quiet(transformers):
        config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
        _refuse_other_kinds(transformers, config, checkpoint)
        if classes not in (None, config.num_labels):
            config.num_labels = classes
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            checkpoint,
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        if classes is None:
            settings, framing = checked_settings(transformers, checkpoint, config)
        else:
            settings, framing = stored_settings(transformers, checkpoint, config), None
    mismatched = (each if isinstance(each, str) else each[0] for each in loading["mismatched_keys"])
    untrained = sorted({*loading["missing_keys"], *mismatched})
    channels = settings["timm"]["input_size"][0] if "timm" in settings else 3
    shape = (getattr(config, "num_channels", channels), *sides_of(settings, config))
    return Preprocessed(network.float(), shape, settings, framing), untrained


def _refuse_other_kinds(transformers: Any, config: Any, checkpoint: str) -> None:
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return
    reads_text = hasattr(config, "vocab_size") and not hasattr(config, "image_size")
    why = " Models of text take tokens, which have no small changes to attack." * reads_text
    raise InputError(f"{checkpoint} is a {config.model_type} model, not an image classifier.{why}")


@contextmanager
def _explained(checkpoint: str) -> Iterator[None]:
    try:
        yield
    except (MargraveError, MargraveWarning, MemoryError):
        raise
    except Exception as error:  # The hub, the parsers and each architecture raise their own.
        reason = " ".join(str(error).split())[:LONGEST_REASON] or type(error).__name__
        if isinstance(error, ImportError) and "timm" in reason:
            raise InputError(
                f"{checkpoint} is a timm model, which needs the package timm and, with it, "
                "torchvision. Run: pip install timm"
            ) from error
        raise InputError(
            f"Cannot load {checkpoint} as a Hugging Face image classifier: {reason}\n"
            "It must be a hub name or a folder with config.json and safetensors weights. "
            "Pickled weights and code that comes with a model are never used."
        ) from error


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Hold back transformers' own load report, which ours replaces. Downloads keep their bars."""
    logging, hub = transformers.utils.logging, require("huggingface_hub.utils", "hf")
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    downloads = not hub.are_progress_bars_disabled()
    logging.set_verbosity_error()
    if bars:
        logging.disable_progress_bar()  # This switches the hub's bars off too.
    if downloads:
        hub.enable_progress_bars()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
