import io

import pytest
import torch
from attention_models import Fused, Old, Stock, shell
from torch import nn

from margrave.core.errors import InputError
from margrave.models.transformer import vit
from margrave.objectives.spectral import SpectralPenalty
from margrave.objectives.step import Progress, Step
from margrave.threats.threat import Threat

ONES = {"query": 1, "key": 1, "value": 1}


def with_query(weight, heads):
    width = len(weight)
    maps = {name: nn.Linear(width, width).double() for name in ("query", "key", "value")}
    maps["query"].weight.data = torch.tensor(weight, dtype=torch.float64)
    return shell(num_heads=heads, **maps)


def converged(penalty, model):
    with torch.no_grad():
        return [penalty(model) for _ in range(200)][-1].item()


def squared_norms(weight, heads):
    return torch.linalg.svdvals(weight.unflatten(0, (heads, -1)))[:, 0].square().sum()


def small_vit():
    return vit((1, 4, 4), 2, width=8, depth=2, heads=2)


def test_worked_power_iteration():
    model, penalty = with_query([[3, 1], [0, 2]], 1), SpectralPenalty(query=1, key=0, value=0)
    penalty.prepare(model)
    state = penalty.state_dict()
    state["left"][0][0, 0] = torch.tensor([1, 0])
    penalty.load_state_dict(state)
    first = penalty(model)
    later = [penalty(model).sqrt().item() for _ in range(2)]
    first.backward()
    assert first.item() == pytest.approx(10.4)
    assert model.query.weight.grad.flatten().tolist() == pytest.approx([6, 2, 1.2, 0.4])
    assert not model.key.weight.grad.any()
    assert later == pytest.approx([3.253297, 3.256276], abs=1e-6)


@pytest.mark.parametrize(("blocks", "total"), [("head", 20), ("reference", 25), ("matrix", 16)])
def test_worked_blocks(blocks, total):
    model = with_query([[3, 0, 0, 0], [0, 0, 4, 0], [0, 1, 0, 0], [0, 0, 0, 2]], 2)
    penalty = SpectralPenalty(query=1, key=0, value=0, blocks=blocks)
    assert converged(penalty, model) == pytest.approx(total)
    # The penalty is homogeneous of degree 2, and only a gradient in the right places shows it.
    penalty(model).backward()
    assert (model.query.weight.grad * model.query.weight).sum().item() == pytest.approx(2 * total)


def test_value_and_gradient_equal_those_of_an_svd_over_mixed_layouts():
    model = shell(fused=Fused(), old=Old(), stock=Stock(), cross=Stock(kdim=4, vdim=6)).double()
    old, cross = model.old.attention, model.cross.attention
    triples = (
        model.fused.qkv.weight.chunk(3),
        (old.query.weight, old.key.weight, old.value.weight),
        model.stock.attention.in_proj_weight.chunk(3),
        (cross.q_proj_weight, cross.k_proj_weight, cross.v_proj_weight),
    )
    expected = 0.5 * sum(
        strength * squared_norms(weight, 2)
        for triple in triples
        for strength, weight in zip((2, 3, 5), triple, strict=True)
    )
    penalty = SpectralPenalty(weight=0.5, query=2, key=3, value=5)
    assert converged(penalty, model) == pytest.approx(expected.item())
    ours, theirs = (
        torch.autograd.grad(each, list(model.parameters()), materialize_grads=True)
        for each in (penalty(model), expected)
    )
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(ours, theirs, strict=True))


def test_descent_lowers_it_and_the_model_is_otherwise_untouched():
    model, penalty, inputs = small_vit(), SpectralPenalty(**ONES), torch.rand(2, 1, 4, 4)
    keys, logits, random = list(model.state_dict()), model(inputs), torch.get_rng_state()
    before = penalty(model)
    assert list(model.state_dict()) == keys
    assert torch.equal(model(inputs), logits)
    assert torch.equal(torch.get_rng_state(), random)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        penalty(model).backward()
        optimizer.step()
    assert converged(penalty, model) < 0.7 * before


def test_only_the_first_batch_of_a_step_advances_the_vectors():
    model, penalty = small_vit(), SpectralPenalty(**ONES)
    batch = (model, torch.rand(1, 1, 4, 4), torch.zeros(1), Threat("l2", 0.1))
    first = penalty(Step(*batch))
    assert penalty(Step(*batch, Progress(first_batch=False))) == first
    assert penalty(model, advance=False) == first
    assert penalty(Step(*batch)) > first


@pytest.mark.parametrize("prepared", [False, True])
def test_saved_state_resumes_bit_for_bit(prepared):
    model, penalty, resumed = small_vit(), SpectralPenalty(), SpectralPenalty()
    converged(penalty, model)
    file = io.BytesIO()
    torch.save(penalty.state_dict(), file)
    file.seek(0)
    if prepared:
        resumed.prepare(model)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    assert resumed(model) == penalty(model)
    other = SpectralPenalty(blocks="matrix")
    other.prepare(model)
    with pytest.raises(InputError, match="another model"):
        other.load_state_dict(penalty.state_dict())


def test_the_iteration_recovers_from_a_zero_weight():
    model, penalty = with_query([[0, 0], [0, 0]], 1), SpectralPenalty(query=1, key=0, value=0)
    assert penalty(model) == 0
    model.query.weight.data[1, 1] = 3
    assert converged(penalty, model) == pytest.approx(9)


def test_it_stays_precise_under_autocast_and_follows_the_models_type():
    model, penalty = small_vit(), SpectralPenalty(**ONES)
    plain = penalty(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert penalty(model, advance=False) == plain
    assert penalty(model.double()).dtype == torch.float64
    assert penalty(model.bfloat16()).dtype == torch.float32


def test_misuse_is_explained():
    with pytest.raises(InputError, match="no attention"):
        SpectralPenalty()(nn.Linear(2, 2))
    with pytest.raises(InputError, match="query"):
        SpectralPenalty(query=-1)
    with pytest.raises(InputError, match="blocks"):
        SpectralPenalty(blocks="heads")
