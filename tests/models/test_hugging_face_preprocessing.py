"""A checkpoint's images are prepared as transformers' own image processor prepares them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from margrave.core.errors import InputError, MargraveWarning
from margrave.data.framing import Framing
from margrave.models.foreign.loading import load_foreign
from margrave.models.foreign.preprocessing import checked_settings

transformers = pytest.importorskip("transformers")

SQUARE = {"height": 16, "width": 16}
PROCESSORS = {
    "ConvNext": {"size": 16, "crop_pct": 0.875, "resample": 3},
    "ViT": {"size": {"height": 16, "width": 12}},
    "DeiT": {"size": {"height": 20, "width": 20}, "crop_size": SQUARE},
    "Beit": {"size": {"height": 20, "width": 20}, "crop_size": SQUARE},
    "Bit": {"size": {"shortest_edge": 19}, "crop_size": SQUARE},
    "Levit": {"size": {"shortest_edge": 16}, "crop_size": SQUARE},
    "PoolFormer": {"size": {"shortest_edge": 16}, "crop_size": SQUARE},
    "MobileViT": {"size": {"shortest_edge": 14}, "crop_size": SQUARE},
    "EfficientNet": {"size": SQUARE, "resample": 0, "rescale_offset": True},
}


def checkpoint(folder, processor, settings, **options):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    network = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(**sizes, **options)
    )
    network.eval().save_pretrained(folder)
    settings = {"image_processor_type": f"{processor}ImageProcessor", **settings}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return network


def photo(height, width):
    coarse = np.random.default_rng(0).integers(40, 215, (height // 3, width // 3, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def as_input(image):
    return torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] / 255


def their_pixels(name, image):
    return transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")


@pytest.mark.filterwarnings("error::margrave.core.errors.MargraveWarning")
@pytest.mark.parametrize("processor", PROCESSORS)
def test_files_and_arrays_reach_the_network_as_the_processors_pixels(tmp_path, processor):
    checkpoint(tmp_path, processor, PROCESSORS[processor])
    foreign, image, seen = load_foreign(tmp_path), photo(45, 71), []
    foreign.model.network.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["pixel_values"]), with_kwargs=True
    )
    foreign.model(as_input(foreign.about.framing(image)))
    foreign.model(as_input(image))
    theirs = their_pixels(tmp_path, image).pixel_values
    assert foreign.about.input_shape == theirs.shape[1:]
    assert torch.allclose(seen[0], theirs, atol=1e-5)
    # An array is resized without rounding to bytes.
    assert (seen[1] - theirs).abs().max() <= 1.5 / 255 / foreign.model.standardise.std.min()


def test_a_framing_that_we_cannot_follow_is_a_warning(tmp_path):
    checkpoint(tmp_path, "Perceiver", {"size": SQUARE, "crop_size": {"height": 20, "width": 20}})
    with pytest.warns(MargraveWarning, match="not what the image processor"):
        assert load_foreign(tmp_path).about.framing is None


def test_timm_settings_give_its_crop():
    stated = {"input_size": [3, 224, 224], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = SimpleNamespace(pretrained_cfg=stated | {"crop_pct": 0.95, "interpolation": "bicubic"})
    _, framing = checked_settings(transformers, "timm/net", config)
    assert framing == Framing(size=(224, 224), resize=235, resample="bicubic", round_to_even=True)
    assert framing.corner(235, 237) == (6, 6)


def test_names_keep_their_synonyms_and_stand_ins_are_no_names(tmp_path, capsys):
    checkpoint(tmp_path / "a", "ViT", {"size": 8}, id2label={0: "tench, Tinca tinca", 1: "eel"})
    checkpoint(tmp_path / "b", "ViT", {"size": 8})
    assert load_foreign(tmp_path / "a").about.classes == ("tench, Tinca tinca", "eel")
    assert f"Loading {tmp_path / 'a'}" in capsys.readouterr().err
    assert load_foreign(tmp_path / "b").about.classes is None


def test_other_kinds_of_checkpoint_get_their_true_cause(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"bert model, not an image classifier.*tokens"):
        load_foreign(tmp_path)
    if not transformers.utils.is_timm_available():
        config = {"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": {}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(InputError, match="Run: pip install timm"):
            load_foreign(tmp_path)
