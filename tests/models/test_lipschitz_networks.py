import pytest
import torch

import margrave as mg
from margrave.layers.base import CONVOLUTIONS
from margrave.recipes.reading import read_recipe


@pytest.mark.parametrize(
    ("recipe", "side", "classes", "parameters"),
    [
        ("cifar10-bronet", 32, 10, 68_788_234),
        ("cifar100-bronet", 32, 100, 68_972_644),
        ("tiny-imagenet-bronet", 64, 200, 75_643_080),
        ("imagenet-bronet", 224, 1000, 86_385_588),
    ],
)
def test_the_papers_models_have_the_papers_sizes(recipe, side, classes, parameters):
    options = read_recipe(recipe).model.options
    with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("margrave.models.lipschitz.standardiser", lambda *_: torch.nn.Identity())
        model = mg.models.bronet((3, side, side), classes, **options)
    assert sum(each.numel() for each in model.parameters()) == parameters


@pytest.mark.parametrize("shape", [(30,), (3, 50), (1, 1, 1), (1, 7, 9), (3, 8, 40)])
def test_bronet_takes_any_shape(shape):
    assert mg.models.bronet(shape, 3)(torch.rand(2, *shape)).shape == (2, 3)


@pytest.mark.parametrize("layer", CONVOLUTIONS.names())
@pytest.mark.parametrize("name", ["bronet", "liresnet", "lipconvnet"])
def test_any_architecture_takes_any_layer(name, layer):
    model = getattr(mg.models, name)((1, 6, 6), 3, width=2, layer=layer)
    model(torch.rand(2, 1, 6, 6)).sum().backward()
    assert any(type(module) is CONVOLUTIONS[layer] for module in model.modules())
    assert all(each.grad.isfinite().all() for each in model.parameters())


def test_the_imagenet_design_certifies_with_a_tight_bound():
    options = {
        "stem": "free",
        "stem_stride": 3,
        "free_depth": 1,
        "boundary": "keep",
        "neck": "pool",
    }
    model = mg.models.bronet((1, 7, 7), 3, width=4, depth=1, dense_width=8, **options).eval()
    jacobian = torch.autograd.functional.jacobian(model, torch.rand(1, 1, 7, 7)).view(3, 49)
    assert torch.linalg.matrix_norm(jacobian, 2) <= mg.lipschitz_bound(model, (1, 7, 7)).value < 3
