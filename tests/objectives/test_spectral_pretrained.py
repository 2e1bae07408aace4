import pytest
import torch

from margrave.core.errors import InputError
from margrave.models.pretrained import load_classifier
from margrave.objectives.spectral import SpectralPenalty


def test_penalty_of_vit_base_matches_an_svd_and_falls_under_descent():
    pytest.importorskip("transformers")
    try:
        model, shape, classes = load_classifier("google/vit-base-patch16-224")
    except InputError as error:
        pytest.skip(f"the model hub is out of reach: {error}")
    assert (shape, len(classes)) == ((3, 224, 224), 1000)
    ends = ("q_proj", "k_proj", "v_proj", "query", "key", "value")
    weights = [each.weight for name, each in model.named_modules() if name.endswith(ends)]
    assert len(weights) == 36

    def exact():
        heads = torch.cat(weights).detach().view(-1, 64, 768)
        return torch.linalg.svdvals(heads.mT)[:, 0].square().sum().item()

    penalty, before = SpectralPenalty(query=1, key=1, value=1), exact()
    with torch.no_grad():
        values = [penalty(model).item() for _ in range(15)]
    assert 0.99 * before <= values[-1] <= before
    optimizer = torch.optim.SGD(weights, lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        penalty(model).backward()
        optimizer.step()
    assert exact() < 0.99 * before
