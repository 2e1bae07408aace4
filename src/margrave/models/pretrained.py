"""Hugging Face image classifiers that take pixels in [0, 1] and return logits."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import AfterValidator
from torch import Tensor, nn
from torch.nn import functional as F

from margrave.core.errors import InputError, MargraveWarning
from margrave.core.extras import require
from margrave.core.progress import note
from margrave.layers.standardise import Standardise
from margrave.models.inputs import image_shape
from margrave.models.patches import with_smaller_patches
from margrave.models.registry import architecture

USUAL_SIDE = 224


class Classifier(NamedTuple):
    model: nn.Module
    input_shape: tuple[int, int, int]
    classes: tuple[str, ...]


class Preprocessed(nn.Module):
    """Resize, colour and normalise inside the model, so that radii are in raw pixels."""

    def __init__(
        self, network: Any, input_shape: tuple[int, int, int], settings: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.input_shape, self.flip = input_shape, bool(settings.get("do_flip_channel_order"))
        self.standardise = _standardise(settings)
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        channels, *sides = self.input_shape
        if list(inputs.shape[2:]) != sides:
            shrinks = inputs.shape[2] > sides[0] or inputs.shape[3] > sides[1]
            inputs = F.interpolate(inputs, sides, mode="bilinear", antialias=shrinks)
        inputs = self.standardise(inputs.expand(-1, channels, -1, -1))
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
    model, untrained = _load(str(checkpoint), classes)
    if channels not in (1, model.input_shape[0]):
        raise InputError(f"{checkpoint} takes {model.input_shape[0]} channels, not {channels}.")
    if patch is not None:
        model.network = with_smaller_patches(model.network, patch, height, width)
        model.input_shape = (model.input_shape[0], height, width)
    if untrained:
        note(f"These weights of {checkpoint} start untrained: {_some(untrained)}.")
    return model.train()


def load_classifier(checkpoint: str | Path) -> Classifier:
    """Load a trained image classifier with its own head, input shape and class names."""
    model, untrained = _load(_absolute(str(checkpoint)), None)
    if untrained:
        raise InputError(
            f"{checkpoint} is not a trained image classifier: it lacks {_some(untrained)}. "
            'Train it first, as the model "huggingface".'
        )
    names = model.network.config.id2label
    return Classifier(model.eval(), model.input_shape, tuple(names[key] for key in sorted(names)))


def _load(checkpoint: str, classes: int | None) -> tuple[Preprocessed, list[str]]:
    """Return the model and the names of the weights that the checkpoint did not supply."""
    transformers = require("transformers", "hf")
    try:
        with _quiet(transformers):
            config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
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
            settings = _preprocessing(transformers, checkpoint, config)
    except Exception as error:  # The hub, the parsers and each architecture raise their own.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f"Cannot load {checkpoint} as a Hugging Face image classifier: {reason}\n"
            "It must be a hub name or a folder with config.json and safetensors weights. "
            "Pickled weights and code that comes with a model are never used."
        ) from error
    mismatched = (each if isinstance(each, str) else each[0] for each in loading["mismatched_keys"])
    untrained = sorted({*loading["missing_keys"], *mismatched})
    shape = (getattr(config, "num_channels", 3), *_sides(settings, config))
    return Preprocessed(network.float(), shape, settings), untrained


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Hold back transformers' own load report, which ours replaces."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _preprocessing(transformers: Any, checkpoint: str, config: Any) -> dict[str, Any]:
    """Read the image processor's settings. The processor itself would need torchvision."""
    if timm := getattr(config, "pretrained_cfg", None):
        sides = dict(zip(("height", "width"), timm["input_size"][1:], strict=True))
        return {"image_mean": timm["mean"], "image_std": timm["std"], "size": sides}
    path = transformers.utils.cached_file(
        checkpoint, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False
    )
    if path is None:
        warnings.warn(
            f"{checkpoint} has no preprocessor_config.json, so its inputs are not normalised.",
            MargraveWarning,
            stacklevel=2,
        )
        return {}
    return dict(json.loads(Path(path).read_text(encoding="utf-8")))


def _sides(settings: Mapping[str, Any], config: Any) -> tuple[int, int]:
    """Return the height and width of what the processor would hand to the network."""
    size = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size = size or settings.get("size") or getattr(config, "image_size", None) or USUAL_SIDE
    if isinstance(size, Mapping):
        side = size.get("shortest_edge", USUAL_SIDE)
        return size.get("height", side), size.get("width", side)
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _standardise(settings: Mapping[str, Any]) -> Standardise:
    """Fold the processor's rescaling of bytes and its normalisation into one layer."""
    gain = (
        255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    )
    mean, std = torch.zeros(1), torch.ones(1)
    if settings.get("do_normalize", True):
        mean = torch.tensor(settings.get("image_mean") or 0.0)
        std = torch.tensor(settings.get("image_std") or 1.0)
    if settings.get("rescale_offset"):
        mean = mean + 1
    if settings.get("include_top"):  # EfficientNet divides by the deviation a second time.
        std = std * torch.tensor(settings.get("image_std") or 1.0)
    return Standardise(mean / gain, std / gain)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
