import json
import math

import pytest
import torch
from attention_models import Fused, Old, Stock, shell, tiny_transformer
from torch import nn

from margrave.analysis.attention import analyse, jacobian_norm
from margrave.analysis.attention_heads import Heads
from margrave.core.errors import InputError
from margrave.layers.attention import find_attention
from margrave.layers.low_rank.convert import to_low_rank
from margrave.models.pretrained import Preprocessed
from margrave.models.transformer import vit
from margrave.threats.threat import Threat

THREAT = Threat("l2", 0.5, box=None)


def true_slope(function, point):
    jacobian = torch.autograd.functional.jacobian(function, point, vectorize=True)
    return torch.linalg.matrix_norm(jacobian.reshape(-1, point.numel()), 2).item()


def analysed(model, inputs):
    labels = torch.zeros(len(inputs), dtype=torch.long)
    return analyse(model, inputs, inputs + 0.01 * torch.randn_like(inputs), labels, THREAT)


@pytest.mark.parametrize(
    ("size", "slope", "point", "ball"),
    [(1, 1.351985, 1.853553, 2.310281), (0.1, 1.003542, 1.008536, 1.064542), (0, 1, 1, 1.021288)],
)
def test_worked_bounds(size, slope, point, ball):
    eye = torch.eye(2, dtype=torch.float64)
    heads, tokens = Heads(dict.fromkeys("qkv", eye[None]), {}, 2**-0.5), size * eye
    assert heads.probabilities(eye)[0, 0].tolist() == pytest.approx([0.669762, 0.330238], abs=1e-6)
    assert true_slope(heads, tokens) == pytest.approx(slope, abs=1e-6)
    assert jacobian_norm(heads, tokens, 100) == pytest.approx(slope, abs=5e-3)
    assert heads.local_bound(tokens).item() == pytest.approx(point, abs=1e-6)
    assert heads.local_bound(tokens, 0.1).item() == pytest.approx(ball, abs=1e-6)


def test_no_jacobian_exceeds_the_bound_at_a_point_or_on_a_ball():
    def draw(*shape, low=-1.0, high=0.5):
        return torch.randn(shape, dtype=torch.float64) * 10 ** torch.empty(()).uniform_(low, high)

    for case in range(300):
        count, width, head_width = torch.randint(1, 6, (3,)).tolist()
        weights = {role: draw(1, head_width, width) for role in "qkv"}
        biases = {role: draw(1, head_width) for role in "qkv"[: case % 4]}
        mask = draw(count, count) if case % 3 else torch.full((count, count), -math.inf).triu(1)
        heads = Heads(weights, biases, head_width**-0.5, mask)
        tokens, change = draw(count, width, low=-2, high=1), draw(count, width, low=-2)
        assert true_slope(heads, tokens) <= heads.local_bound(tokens) * (1 + 1e-9)
        on_ball = heads.local_bound(tokens, change.norm().item())
        assert true_slope(heads, tokens + change) <= on_ball * (1 + 1e-9)


@pytest.mark.parametrize(
    "build",
    [
        Fused,
        lambda: Fused(tokens=5),
        lambda: Fused(tokens=5, fused=False),
        lambda: to_low_rank(Fused(), compression=0.8),
        Old,
        Stock,
        lambda: Stock(batch_first=False),
        lambda: Stock(mask=torch.ones(5, 5, dtype=torch.bool).triu(1)),
    ],
)
def test_the_analysis_brackets_the_real_modules_jacobian(build):
    layer, inputs = build(), torch.randn(1, 5, 8)
    (row,) = analysed(nn.Sequential(layer, nn.Flatten()), inputs)["layers"]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        slope = true_slope(layer, inputs)
    assert 0.9 * slope <= row["measured"] <= slope * (1 + 1e-4)
    assert slope <= row["bound"] < row["ball_bound"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: Fused(q_norm=nn.LayerNorm(3)),
        lambda: Fused(q_norm=nn.LayerNorm(3), fused=False),
        lambda: Stock(memory=torch.randn(1, 5, 8)),
        lambda: Stock(memory=torch.randn(1, 3, 4), kdim=4, vdim=4),
        lambda: Stock(add_bias_kv=True),
    ],
)
def test_other_kinds_of_attention_get_singular_values_but_no_bound(build):
    (row,) = analysed(nn.Sequential(build(), nn.Flatten()), torch.randn(1, 5, 8))["layers"]
    assert "plain softmax self-attention" in row["refusal"]
    assert "bound" not in row
    assert len(row["singular_values"]["q"]) == 2


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ViT", {}),
        ("DeiT", {"attn_implementation": "eager"}),
        ("Beit", {"use_relative_position_bias": True}),
        ("Dinov2", {}),
        ("Swin", {}),
    ],
)
def test_hugging_face_families_are_bounded(family, options):
    model = Preprocessed(tiny_transformer(family, **options), (3, 8, 8), {})
    found = analysed(model, torch.rand(1, 3, 8, 8))
    assert len(found["layers"]) == 2
    assert not found["unknown"]
    for row in found["layers"]:
        assert 0 < row["measured"] <= row["bound"] <= row["ball_bound"]


def test_language_models_are_found():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    for family, options, shared_heads in (
        ("Bert", {}, 2),
        ("DistilBert", {}, 2),
        ("GPT2", {}, 2),
        ("Llama", {"num_key_value_heads": 1}, 1),
    ):
        config = getattr(transformers, f"{family}Config")(**sizes, **options)
        (layer,) = find_attention(getattr(transformers, f"{family}Model")(config))
        assert [each.shape for each in layer.weights().values()] == [
            (heads, 4, 8) for heads in (2, shared_heads, shared_heads)
        ]
        assert layer.output is not None


def test_convits_split_layout():
    module = shell(num_heads=2, qk=nn.Linear(8, 16), v=nn.Linear(8, 8), pos_proj=nn.Linear(3, 2))
    weights = find_attention(module)[0].weights()
    assert torch.equal(weights["k"][1], module.qk.weight[12:])
    assert torch.equal(weights["v"][0], module.v.weight[:4])


@pytest.mark.parametrize(
    "attributes",
    [
        {"num_heads": 2, "key_dim": 4, "qkv": nn.Linear(8, 24)},
        {"num_heads": 2, "qkv": nn.Sequential(nn.Linear(8, 24), nn.BatchNorm1d(24))},
        {"num_heads": 2, "in_proj": nn.Linear(8, 56)},
        {"num_heads": 2, "qkv": nn.Linear(8, 20)},
        {"query_key_value": nn.Linear(8, 24)},
        {"qkv": nn.Linear(8, 24)},
    ],
)
def test_an_unknown_layout_is_refused_even_beside_a_known_one(attributes):
    with pytest.raises(InputError, match=r"Cannot tell.*\n  odd \(Module\)"):
        find_attention(shell(known=Fused(), odd=shell(**attributes)))


def test_a_model_without_attention():
    with pytest.raises(InputError, match="no attention"):
        find_attention(nn.Linear(2, 2))
    assert analysed(nn.Linear(2, 2), torch.rand(1, 2)) is None


def test_analysis_of_our_transformer_leaves_it_as_it_was():
    model, inputs = vit((1, 8, 12), 3, patch=4, width=8, depth=2), torch.rand(2, 1, 8, 12)
    found = json.loads(json.dumps(analysed(model, inputs), allow_nan=False))
    assert model.training
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert all(each.grad is None for each in model.parameters())
    values = torch.linalg.svdvals(model.blocks[1].attention.qkv.weight[8:16].view(4, 2, 8))
    assert found["layers"][1]["singular_values"]["k"] == pytest.approx(values[:, 0].tolist())
    clean, logits = found["examples"][1]["clean"], model(inputs)[1]
    assert clean["margin"] == pytest.approx((logits[0] - logits[1:].max()).item(), abs=1e-5)
    assert torch.tensor(clean["maps"]["2"]).shape == (2, 3)
    assert torch.tensor(clean["picture"]).shape == (8, 12, 1)


def test_evading_the_penalty_through_layer_norm_shows_in_the_analysis():
    model, inputs = vit((1, 8, 8), 3, patch=4, width=8, depth=1), torch.rand(1, 1, 8, 8)
    (before,) = analysed(model, inputs)["layers"]
    model.blocks[0].attention_norm.weight.data *= 4
    model.blocks[0].attention.qkv.weight.data /= 4
    (after,) = analysed(model, inputs)["layers"]
    assert after["bound"] == pytest.approx(before["bound"] / 4)
    for key in ("norm_gain", "norm_slope", "token_norm"):
        assert after[key] == pytest.approx(4 * before[key])
