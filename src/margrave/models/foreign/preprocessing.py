"""A Hugging Face checkpoint's preprocessing: read from its settings, checked against its code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from margrave.core.errors import InputError, warn
from margrave.data.framing import Framing
from margrave.layers.standardise import Standardise

Settings = Mapping[str, Any]

USUAL_SIDE = 224
# From this side on, ConvNeXt's processor squashes an image and no longer crops it.
SQUASHED_FROM = 384
LEVIT_MARGIN = 256 / 224
TORCH_FILTERS = {"nearest": "nearest-exact", "bilinear": "bilinear"}


def stored_settings(transformers: Any, checkpoint: str, config: Any) -> dict[str, Any]:
    """Return the settings that the checkpoint's files state."""
    if timm := getattr(config, "pretrained_cfg", None):
        sides = dict(zip(("height", "width"), timm["input_size"][1:], strict=True))
        return {"image_mean": timm["mean"], "image_std": timm["std"], "size": sides, "timm": timm}
    path = transformers.utils.cached_file(
        checkpoint, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False
    )
    if path is None:
        warn(f"{checkpoint} has no preprocessor_config.json, so its inputs are not normalised.")
        return {}
    return dict(json.loads(Path(path).read_text(encoding="utf-8")))


def checked_settings(
    transformers: Any, checkpoint: str, config: Any
) -> tuple[dict[str, Any], Framing | None]:
    """Return the settings with their processor's defaults, and the framing that they describe."""
    settings = stored_settings(transformers, checkpoint, config)
    if "timm" in settings:
        return settings, _timm_framing(settings["timm"], checkpoint)
    if not settings:
        return settings, None
    # Its other implementation needs torchvision, and is not what checkpoints were measured with.
    has_backends = hasattr(transformers, "PilBackend")
    options = {"backend": "pil"} if has_backends else {"use_fast": False}
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            checkpoint, trust_remote_code=False, **options
        )
    except (ImportError, OSError, ValueError) as error:
        reason = " ".join(str(error).split())[:200]
        warn(f"The image processor of {checkpoint} does not load, so ours is unchecked: {reason}")
        return settings, framing_of(settings, config, "")
    settings = {"do_normalize": False, "do_center_crop": False}
    settings |= {key: each for key, each in processor.to_dict().items() if each is not None}
    framing = framing_of(settings, config, type(processor).__name__)
    return settings, framing if _is_like(processor, settings, framing, config, checkpoint) else None


def sides_of(settings: Settings, config: Any) -> tuple[int, int]:
    """Return the height and width of what the processor would hand to the network."""
    size = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size = size or settings.get("size") or getattr(config, "image_size", None) or USUAL_SIDE
    if isinstance(size, Mapping):
        side = size.get("shortest_edge", USUAL_SIDE)
        return size.get("height", side), size.get("width", side)
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def framing_of(settings: Settings, config: Any, processor: str) -> Framing:
    sides, size = sides_of(settings, config), settings.get("size")
    shorter = size.get("shortest_edge") if isinstance(size, Mapping) else None
    whole, share = sides_of({"size": size}, config), settings.get("crop_pct")
    resize: tuple[int, int] | int | None = shorter or whole
    if not settings.get("do_resize", True):
        resize = None
    elif share and processor.startswith("ConvNext"):
        resize = int(whole[0] / share) if whole[0] < SQUASHED_FROM else whole
    elif share and processor.startswith("PoolFormer"):
        height, width = (int(side / share) for side in whole)
        resize = height if height == width else (height, width)
    elif shorter and processor.startswith("Levit"):
        resize = int(LEVIT_MARGIN * shorter)
    resample = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR))
    return Framing(size=sides, resize=resize, resample=resample.name.lower())


def _timm_framing(timm: Settings, checkpoint: str) -> Framing | None:
    _, height, width = timm["input_size"]
    mode, share = timm.get("crop_mode") or "center", timm.get("crop_pct") or 0.875
    if mode != "squash" and (mode != "center" or height != width):
        warn(f"Images are not cropped as {checkpoint} wants them (crop_mode={mode}).")
        return None
    whole = int(height / share), int(width / share)
    return Framing(
        size=(height, width),
        resize=whole if mode == "squash" else whole[0],
        resample=timm.get("interpolation") or "bicubic",
        round_to_even=True,
    )


def standardiser(settings: Settings) -> Standardise:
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


def framed(images: Tensor, framing: Framing) -> Tensor:
    """Frame images in [0, 1] as their files would be, apart from the rounding to bytes."""
    if framing.resize is not None:
        mode = TORCH_FILTERS.get(framing.resample, "bicubic")
        sides = framing.resized(*images.shape[2:])
        images = F.interpolate(images, sides, mode=mode, antialias=mode != "nearest-exact")
        images = images.clamp(0, 1) if mode == "bicubic" else images
    top, left = framing.corner(*images.shape[2:])
    below, right = (want - have for want, have in zip(framing.size, images.shape[2:], strict=True))
    return F.pad(images, (-left, right + left, -top, below + top))


def _is_like(
    processor: Any, settings: Settings, framing: Framing, config: Any, checkpoint: str
) -> bool:
    """Compare with the processor: refuse other colours, and tell if the framing is the same."""
    channels, layer = getattr(config, "num_channels", 3), standardiser(settings)
    if channels not in (1, 3):
        return True  # No image file has them.

    def difference(pixels: np.ndarray) -> Tensor:
        """Return how far the two lie apart, in grey levels; if their shapes do, in the middle."""
        image = Image.fromarray(pixels).convert("RGB" if channels == 3 else "L")
        theirs = processor(image, return_tensors="pt").get("pixel_values")
        if theirs is None or theirs.shape[:2] != (1, channels) or theirs.ndim != 4:
            raise InputError(f"{checkpoint} does not take its images as an array of pixels.")
        ours = torch.tensor(np.atleast_3d(np.asarray(framing(image)))).permute(2, 0, 1)[None] / 255
        theirs = theirs.flip(1) if settings.get("do_flip_channel_order") else theirs
        theirs = theirs * layer.std.view(-1, 1, 1) + layer.mean.view(-1, 1, 1)
        return 255 * (ours - theirs if ours.shape == theirs.shape else _middle(ours, theirs)).abs()

    height, width = framing.size
    for colour in ((200, 90, 10), (30, 140, 250)):
        gap = difference(np.full((height, width, 3), colour, np.uint8))
        if gap[..., gap.shape[2] // 2, gap.shape[3] // 2].max() > 0.5:
            raise InputError(
                f"The image processor of {checkpoint} changes colours in a way that margrave "
                "cannot follow. Give the model as package.module:factory, with that step inside."
            )
    random = np.random.default_rng(0)
    shapes = [(height + 37, 2 * width + 6, 3), (2 * height + 5, width + 12, 3)]
    gaps = [difference(random.integers(256, size=shape, dtype=np.uint8)) for shape in shapes]
    if all(each.shape[2:] == framing.size and each.max() < 1.5 for each in gaps):
        return True
    warn(
        f"Images are scaled and cropped to {height}×{width}, which is not what the image processor "
        f"of {checkpoint} does. To judge its own pixels, give them as arrays from 0 to 1."
    )
    return False


def _middle(ours: Tensor, theirs: Tensor) -> Tensor:
    a, b = (each[..., each.shape[2] // 2, each.shape[3] // 2] for each in (ours, theirs))
    return (a - b)[..., None, None]
