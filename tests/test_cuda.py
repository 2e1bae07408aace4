import copy

import pytest
import torch
from small_runs import METHODS, small_recipe
from torch.testing import assert_close

import margrave as mg
from margrave.layers.base import CONVOLUTIONS
from margrave.recipes.building import build_data
from margrave.runs.whole import train_and_judge

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("family", CONVOLUTIONS.names())
def test_layers_match_the_cpu(family):
    layer, images = mg.layers.conv2d(family, 4, 4).double(), torch.randn(3, 4, 9, 9).double()
    moved = copy.deepcopy(layer).cuda()
    layer(images).sin().sum().backward()
    moved(images.cuda()).sin().sum().backward()
    assert_close(moved.weight.grad.cpu(), layer.weight.grad)


@pytest.mark.parametrize("precision", ["full", "bfloat16"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_and_is_judged(method, precision, tmp_path):
    recipe = small_recipe(method, train__precision=precision)
    data = build_data(recipe)
    result = train_and_judge(recipe, data, tmp_path, "cuda", resume=False, overwrite=False)
    inputs, labels = data.test.batch(slice(result["examples"]))
    on_cpu = (mg.load(tmp_path)(inputs).argmax(1) == labels).float().mean().item()
    assert result["clean_accuracy"] == pytest.approx(on_cpu, abs=0.05)
