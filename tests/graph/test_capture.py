"""The graph is what the module really runs, or there is a refusal that says why not."""

import pytest
import torch
from random_networks import Function, max_min, random_network
from torch import nn
from torch.nn import functional as F

from margrave import MargraveError, UnboundedError, lipschitz_bound
from margrave.core.errors import InputError
from margrave.graph.capture import capture
from margrave.graph.operators import Affine


def identity(size=3):
    layer = nn.Linear(size, size)
    nn.init.eye_(layer.weight)
    return layer


def bound(model, shape=(3,)):
    return lipschitz_bound(model, shape).value


@pytest.mark.parametrize("on_root", [True, False])
def test_a_hook_that_multiplies_by_ten_is_counted(on_root):
    model = nn.Sequential(identity())
    (model if on_root else model[0]).register_forward_hook(lambda module, x, y: 10 * y)
    assert bound(model) == pytest.approx(10)


def test_a_subclass_is_bounded_by_its_own_forward():
    class Louder(nn.Linear):
        def forward(self, x):
            return 7 * super().forward(x)

    layer = Louder(3, 3)
    assert bound(layer) == pytest.approx(7 * torch.linalg.matrix_norm(layer.weight, 2).item())


def test_detach_hides_nothing():
    assert bound(Function(lambda x: x + 9 * x.detach())) == pytest.approx(10)


def test_writes_in_place_reach_every_view():
    def forward(x):
        view = x[:, :1]
        x.mul_(5)
        return view

    assert bound(Function(forward)) == pytest.approx(5)


def swallowed_branch(x):
    try:
        if x.sum() > 100:
            return 10 * x
    except Exception:
        pass
    return x


def swallowed_numpy(x):
    try:
        scale = 1 + (x.detach().numpy().max() > 100)
    except Exception:
        scale = 1
    return x * scale


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda x: 10 * x if x.sum() > 100 else x, "`if`"),
        (swallowed_branch, "Python number"),
        (swallowed_numpy, "NumPy"),
        (lambda x: x * x.max().item(), "Python number"),
        (lambda x: 2 * x if type(x) is torch.Tensor else x, "differ"),
        (lambda x: 2 * x if len(x) == 1 else x, "differ"),
        (lambda x: 2 * x if x.shape[0] > 50 else x, "differ"),
        (lambda x: x - x.mean(0), "mixes the examples"),
        (lambda x: x + x.flip(0), "mixes the examples"),
        (lambda x: x.roll(1, 0), "mixes the examples"),
        (lambda x: x + 1e-9 * torch.randn_like(x), "random"),
        (lambda x: x + torch.rand(3), "random"),
        (lambda x: F.dropout(x), "training=self.training"),
        (lambda x: x / x.norm(dim=1, keepdim=True), "divides by a value"),
        (lambda x: x * x.tanh(), "multiplies two values"),
        (lambda x: x.exp(), "slope of exp"),
        (lambda x: (16 * x).round(), "round jumps"),
        (lambda x: torch.where(x > 0, x, 1.0), "jump"),
        (lambda x: x.long().float(), "casts"),
        (lambda x: x.half().float(), "float16"),
        (lambda x: x.view(torch.int32).float(), "bits"),
        (lambda x: x.gather(1, x.sort(1).indices), "positions"),
        (lambda x: F.softplus(x, threshold=1), "softplus jumps"),
        (lambda x: F.lp_pool1d(x[:, None], 3, 2), "pow"),
        (lambda x: F.max_pool1d(x[:, None, :1], 2, 1, 1, 2), "padding"),
        (lambda x: F.batch_norm(x.expand(2, -1, -1).mT, None, None, training=True), "statistics"),
        (lambda x: x / torch.zeros(3), "NaN or infinite"),
    ],
)
def test_what_has_no_bound_is_refused_with_its_reason(forward, words):
    with pytest.raises(UnboundedError, match=words):
        capture(Function(forward), (3,))


def test_one_refusal_lists_every_place():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(encoder, nn.Flatten(), Function(lambda x: x / x.norm(dim=1)[:, None]))
    with pytest.raises(UnboundedError) as refused:
        capture(model, (4, 8))
    lines = {line.split()[0]: line for line in str(refused.value).splitlines()}
    assert "attention has no limit; use `margrave audit`" in lines["0.self_attn"]
    assert "BatchNorm" in lines["0.norm1"] and "layer_norm" in lines["0.norm2"]
    assert "fixed scale" in lines["2"]


def test_attention_written_out_points_to_the_audit():
    with pytest.raises(UnboundedError, match=r"attention.*margrave audit"):
        capture(Function(lambda x: (x @ x.mT).softmax(-1) @ x), (4, 8))


def test_a_nan_weight_is_named():
    model = nn.Sequential(identity(), identity())
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(MargraveError, match=r"1\.weight holds NaN"):
        capture(model, (3,))


@pytest.mark.parametrize("shape", [(4,), 3, (0,), (2.5,)])
def test_a_wrong_input_shape_is_bad_input(shape):
    with pytest.raises(InputError, match="shape"):
        capture(identity(), shape)


def test_the_model_is_left_as_it_was_and_the_graph_owns_its_weights():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)), nn.BatchNorm1d(4), nn.Dropout()
    )
    before = {name: value.clone() for name, value in model.state_dict().items()}
    random_state = torch.get_rng_state()
    graph = capture(model, (3,))
    assert all(module.training for module in model.modules())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)

    inputs = torch.randn(5, 3)
    expected = model.eval()(inputs)
    assert capture(model, (3,)).digest == graph.digest
    model[0].bias.data += 1
    torch.testing.assert_close(graph(inputs), expected)
    assert capture(model, (3,)).digest != graph.digest


def test_the_batch_axis_may_move_and_merge():
    def forward(x, matrices, shared):
        rows = x.permute(1, 0, 2) @ matrices
        return (rows.reshape(-1, 5) @ shared).view(3, -1, 2).transpose(0, 1).flatten(1)

    model, inputs = Function(forward, torch.randn(3, 4, 5), torch.randn(5, 2)), torch.randn(7, 3, 4)
    torch.testing.assert_close(capture(model, (3, 4))(inputs), model(inputs))


def test_max_min_is_one_operator_however_it_is_written():
    def swapped(x):
        return torch.cat([torch.max(x[:, :2], x[:, 2:]), torch.min(x[:, 2:], x[:, :2])], 1)

    def by_reduction(x):
        pairs = x.view(-1, 2, 2)
        return torch.stack([pairs.amax(2), pairs.min(2).values], 2)

    for forward in (max_min, swapped, by_reduction, lambda x: x.view(-1, 2, 2).sort().values):
        assert bound(Function(forward), (4,)) == pytest.approx(1)


def test_batch_norm_is_folded_into_the_convolution():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3))
    model[1].running_var.uniform_(0.1, 3)
    model[1].running_mean.normal_()
    graph, inputs = capture(model, (2, 5, 5)), torch.randn(4, 2, 5, 5)
    assert [node.op.kind for node in graph.nodes] == ["input", "convolution"]
    torch.testing.assert_close(graph(inputs), model.eval()(inputs))


def test_every_map_has_its_adjoint():
    for seed in range(100, 112):
        for node in capture(*random_network(seed)).nodes:
            if isinstance(node.op, Affine):
                layer = node.op.map
                v, w = (torch.randn(2, size, dtype=torch.float64) for size in layer.sizes)
                torch.testing.assert_close((layer(v) * w).sum(1), (v * layer.adjoint(w)).sum(1))
