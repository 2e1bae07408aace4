"""Whichever of PyTorch's two interfaces set TF32, a model is certified and the settings stay."""

import pytest
import torch
from torch import nn

import margrave as mg
from margrave.core.precision import full_precision, ieee_float32, reduced_precision

BACKENDS = torch.backends
CHOICES = {
    "defaults": lambda: None,
    "older, on": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "older, off": lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
    "older, bfloat16": lambda: torch.set_float32_matmul_precision("medium"),
    "newer, one operator off": lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
    "newer, one operator on": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "newer, all on": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "newer, all off": lambda: setattr(BACKENDS, "fp32_precision", "ieee"),
}


def settings():
    def read(get):
        try:
            return get()
        except RuntimeError:
            return "mixed"

    newer = (BACKENDS, BACKENDS.cuda.matmul, BACKENDS.cudnn, BACKENDS.cudnn.conv)
    newer += (BACKENDS.cudnn.rnn, BACKENDS.mkldnn, BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv)
    older = (lambda: BACKENDS.cudnn.allow_tf32, torch.get_float32_matmul_precision)
    return [each.fp32_precision for each in newer] + [read(get) for get in older]


@pytest.fixture(params=CHOICES)
def chosen(request):
    before = settings()
    with ieee_float32():
        BACKENDS.fp32_precision = BACKENDS.cudnn.fp32_precision = "none"
        BACKENDS.cudnn.allow_tf32 = True
        CHOICES[request.param]()
        yield settings()
    assert settings() == before


def test_a_model_is_certified_and_the_settings_stay(chosen):
    model = nn.Conv1d(1, 2, 1, bias=False)
    model.weight.data = torch.tensor([[[1.0]], [[-1.0]]])
    examples = torch.full((1, 1, 1), 0.5), torch.tensor([0])
    found = mg.certify(nn.Sequential(model, nn.Flatten()), examples, mg.Threat("l2", 0.4))
    assert found.radii.item() == pytest.approx(0.5)
    assert settings() == chosen


@pytest.mark.parametrize("name", ["cpu", "cuda"])
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_no_product_is_reduced_inside_and_an_error_restores(chosen, name):
    device = torch.device(name)
    with pytest.raises(KeyError), full_precision(device):
        assert not reduced_precision(device)
        raise KeyError
    assert settings() == chosen
