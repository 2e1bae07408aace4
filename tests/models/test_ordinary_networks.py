import pytest
import torch

from margrave.core.errors import InputError
from margrave.estimates import Estimator
from margrave.models.registry import ARCHITECTURES

SMALL = {
    "mlp": {},
    "convnet": {"convolutions": [[4, 3, 1], [4, 5, 2]], "widths": []},
    "4c3f": {},
    "6c2f": {},
    "small-cnn": {},
    "resnet18": {},
    "wide-resnet": {"depth": 10, "width": 1, "activation": "softplus"},
}


@pytest.mark.parametrize(
    ("name", "shape", "classes", "published"),
    [
        ("4c3f", (1, 28, 28), 10, 1_974_762),
        ("6c2f", (3, 32, 32), 10, 733_866),
        ("8c2f", (3, 64, 64), 200, 4_342_984),
        ("small-cnn", (3, 32, 32), 10, 1_639_282),
        ("resnet18", (3, 32, 32), 10, 11_173_962),
        ("wide-resnet", (3, 32, 32), 10, 46_160_474),
    ],
)
def test_sizes_match_the_published_networks(name, shape, classes, published):
    model = ARCHITECTURES[name](shape, classes)
    assert sum(each.numel() for each in model.parameters()) == published
    assert model.eval()(torch.rand(1, *shape)).shape == (1, classes)


@pytest.mark.parametrize("name", SMALL)
def test_normalisation_is_inside_and_odd_shapes_work(name):
    def build(**statistics):
        torch.manual_seed(0)
        return ARCHITECTURES[name]((2, 9, 13), 3, **SMALL[name], **statistics).eval()

    inputs = torch.rand(2, 2, 9, 13)
    standardised = (inputs - torch.tensor([0.1, 0.6]).view(2, 1, 1)) / 0.25
    assert torch.allclose(build(mean=[0.1, 0.6], std=0.25)(inputs), build()(standardised))


@pytest.mark.parametrize("name", ["mlp", "convnet", "wide-resnet"])
def test_estimates_reach_every_weight(name):
    model = ARCHITECTURES[name]((2, 8, 8), 3, **SMALL[name])
    Estimator(model, (2, 8, 8))().pairs(torch.arange(3)).sum().backward()
    assert all(each.grad.any() for key, each in model.named_parameters() if key.endswith("weight"))


@pytest.mark.parametrize("centred", [False, True])
def test_mirrored_units_make_liplt_the_product_of_the_free_norms(centred):
    model = ARCHITECTURES["mlp"]((6,), 3, widths=[8, 4], mirrored=True, centred=centred).double()
    for each in model.parameters():
        torch.nn.init.normal_(each)
    first, second, head = (each for each in model.parameters() if each.ndim == 2)
    product = torch.linalg.matrix_norm(first, 2) * torch.linalg.matrix_norm(second, 2)
    expected = product * (head[0] - head).norm(dim=1)
    estimate, label = Estimator(model, (6,))(), torch.tensor([0])
    assert torch.allclose(estimate.pairs(label)[0], expected)
    assert torch.allclose(estimate.pairs(label, bound="naive")[0], 4 * expected)


@pytest.mark.parametrize(
    ("name", "shape", "options", "cause"),
    [
        ("8c2f", (1, 8, 8), {}, "too small"),
        ("convnet", (30,), {}, "takes images"),
        ("convnet", (1, 8, 8), {"convolutions": [[4, 3, 0]]}, "0 in .* for convolutions"),
        ("mlp", (30,), {"widths": [0]}, "width"),
        ("mlp", (30,), {"widths": [5], "mirrored": True}, "even"),
        ("mlp", (30,), {"mean": [0.0, 1.0]}, "mean and std"),
        ("vit", (3, 8, 8), {"mean": [0.0, 1.0]}, "mean and std"),
        ("vgg16", (3, 8, 8), {"std": [1.0, 2.0]}, "mean and std"),
        ("wide-resnet", (3, 8, 8), {"depth": 32}, "depth"),
    ],
)
def test_impossible_networks_are_refused(name, shape, options, cause):
    with pytest.raises(InputError, match=cause):
        ARCHITECTURES[name](shape, 10, **options)
