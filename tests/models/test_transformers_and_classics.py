import json

import pytest
import torch
from attention_models import tiny_transformer
from torch import nn

from margrave.core.errors import InputError, MargraveWarning
from margrave.models.classic import lenet5, vgg16
from margrave.models.pretrained import huggingface, load_classifier
from margrave.models.transformer import Block, vit


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 17, 30)])
@pytest.mark.parametrize("build", [lenet5, vgg16, vit])
def test_any_image_size_gives_logits(build, shape):
    assert build(shape, 3)(torch.rand(2, *shape)).shape == (2, 3)


@pytest.mark.parametrize("build", [lenet5, vgg16, vit])
def test_tables_are_refused(build):
    with pytest.raises(InputError, match="takes images"):
        build((30,), 2)


@pytest.mark.parametrize(
    ("size", "millions"), [("deit-tiny", 5.7), ("deit-small", 22.1), ("deit-base", 86.6)]
)
def test_deit_sizes_have_the_published_parameter_counts(size, millions, monkeypatch):
    monkeypatch.setattr(nn.Linear, "reset_parameters", lambda _: None)
    model = vit((3, 224, 224), 1000, size=size)
    assert round(sum(each.numel() for each in model.parameters()) / 1e6, 1) == millions


def test_a_block_equals_pytorchs_encoder_layer():
    ours = Block(8, 2, 2)
    theirs = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", 1e-6, True, norm_first=True)
    theirs.self_attn.in_proj_weight = ours.attention.qkv.weight
    theirs.self_attn.in_proj_bias = ours.attention.qkv.bias
    theirs.self_attn.out_proj = ours.attention.proj
    theirs.linear1, theirs.linear2 = ours.mlp[0], ours.mlp[2]
    tokens = torch.randn(2, 5, 8)
    assert torch.allclose(ours(tokens), theirs(tokens), atol=1e-6)


def test_heads_must_divide_the_width():
    with pytest.raises(InputError, match="divide"):
        vit((1, 8, 8), 2, heads=5)


@pytest.fixture
def folder(tmp_path):
    tiny_transformer(id2label={0: "cat", 1: "dog", 2: "eel"}).save_pretrained(tmp_path)
    settings = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "size": 8}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    return tmp_path


def test_a_folder_loads_with_its_preprocessing_inside(folder):
    model, shape, classes = load_classifier(folder)
    assert (shape, classes) == ((3, 8, 8), ("cat", "dog", "eel"))
    pixels = torch.rand(2, 3, 8, 8)
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.4]]).view(2, 3, 1, 1)
    assert torch.allclose(model(pixels), model.network((pixels - mean) / std).logits, atol=1e-5)
    assert torch.allclose(model(torch.ones(1, 1, 20, 5)), model(torch.ones(1, 3, 8, 8)), atol=1e-5)


def test_training_keeps_a_head_that_fits_and_replaces_another(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    same = huggingface((1, 4, 4), 3, checkpoint=".")
    assert same.blueprint["options"]["checkpoint"] == str(folder.resolve())
    trained = load_classifier(folder).model
    assert torch.equal(same.network.classifier.weight, trained.network.classifier.weight)
    assert huggingface((1, 4, 4), 5, checkpoint=folder)(torch.rand(2, 1, 4, 4)).shape == (2, 5)
    assert "classifier.weight" in capsys.readouterr().err
    with pytest.raises(InputError, match="3 channels"):
        huggingface((2, 4, 4), 3, checkpoint=folder)


def test_missing_preprocessing_is_a_warning(folder):
    (folder / "preprocessor_config.json").unlink()
    with pytest.warns(MargraveWarning, match="not normalised"):
        assert load_classifier(folder).input_shape == (3, 8, 8)


def test_a_backbone_is_no_classifier(folder):
    tiny_transformer().vit.save_pretrained(folder)
    with pytest.raises(InputError, match=r"lacks classifier\.bias"):
        load_classifier(folder)


def test_pickles_damaged_weights_and_bundled_code_are_refused(folder):
    weights = folder / "model.safetensors"
    weights.write_text("<html>")
    with pytest.raises(InputError, match="Cannot load"):
        load_classifier(folder)
    weights.unlink()
    torch.save(tiny_transformer().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        load_classifier(folder)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="never used"):
        load_classifier(folder)
    assert not (folder / "ran").exists()


def test_smaller_patches_see_what_the_original_sees_in_an_enlarged_image(folder):
    pixels = torch.rand(2, 3, 4, 4)
    enlarged = pixels.repeat_interleave(2, 2).repeat_interleave(2, 3)
    model = huggingface((3, 4, 4), 3, checkpoint=folder, patch=1).eval()
    assert torch.allclose(model(pixels), load_classifier(folder).model(enlarged), atol=1e-5)
    other_grid = huggingface((1, 6, 10), 3, checkpoint=folder, patch=2)
    assert other_grid(torch.rand(2, 1, 6, 10)).shape == (2, 3)
    with pytest.raises(InputError, match="must divide"):
        huggingface((3, 6, 6), 3, checkpoint=folder, patch=3)
