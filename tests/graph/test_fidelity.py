"""A module that could differ from its trace where no probe looks is captured truly, or refused.

Every difference here starts at values or batch sizes that the capture never runs.
"""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
from captures import FAR, assert_captured, assert_refused
from random_networks import Function
from torch import nn
from torch.nn import functional as F

import margrave as mg
from margrave import UnboundedError
from margrave.core.errors import InputError
from margrave.graph.capture import capture


def written_through(alias):
    def forward(x):
        other = alias(x).clamp_(max=FAR)
        return x + other.reshape(x.shape)

    return forward


@pytest.mark.parametrize(
    "alias",
    [
        nn.Dropout().eval(),
        nn.Dropout2d().eval(),
        nn.Dropout3d().eval(),
        nn.AlphaDropout().eval(),
        lambda x: F.dropout(x, 0.0, True),
        lambda x: torch.dropout(x, 0.5, False),
        lambda x: torch.dropout(input=x, p=0.5, train=False),
        lambda x: x.data,
        lambda x: x.detach(),
        lambda x: x.transpose(1, 2),
        lambda x: x.clone(),
    ],
)
def test_a_write_reaches_what_it_reaches_when_running(alias):
    assert_captured(written_through(alias))


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        (lambda x: x.contiguous(), "contiguous"),
        (lambda x: x.transpose(0, 1).contiguous().transpose(0, 1), "contiguous"),
        (lambda x: x.flatten(1), "flatten"),
        (lambda x: x.reshape(-1, 4, 3)[:, :], "reshape"),
        (lambda x: x.to(memory_format=torch.channels_last), "to"),
        (lambda x: x.float(), "float"),
        (lambda x: torch.einsum("bchw->bhcw", x), "einsum"),
        (torch.atleast_2d, "atleast_2d"),
    ],
)
def test_a_write_to_what_may_be_a_view_or_a_copy_is_refused(alias, name):
    assert_refused(written_through(alias), f"since {name} gives a view|no rule for {name}")


def test_such_a_write_is_harmless_if_the_other_side_is_not_read():
    assert_captured(lambda x: F.dropout(x.flatten(1), training=False).contiguous().relu_())


def test_a_new_tensor_may_be_filled_in_place():
    def forward(x):
        wider = torch.zeros(len(x), 3, 2, 3, dtype=x.dtype)
        wider[:, :2] = x
        wider[:, 2] += x[:, 0].clamp(max=FAR)
        return wider

    assert_captured(forward)


def test_a_residual_block_with_dropout_and_an_in_place_relu():
    branch = nn.Sequential(nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(3, 3))
    assert_captured(Function(lambda x, f: x + f(x), branch))


def test_an_in_place_relu_may_overwrite_what_tanh_keeps_for_its_gradient():
    layers = (nn.Linear(3, 8), nn.Tanh(), nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(8, 2))
    model, inputs = nn.Sequential(*layers).eval(), torch.rand(16, 3)
    labels = model(inputs).argmax(1)
    assert mg.certify(model, (inputs, labels), mg.Threat("l2", 1e-3)).certified_accuracy > 0.8
    assert mg.certify(model, (inputs, labels), mg.Threat("linf", 0.3)).clean_accuracy == 1


def assigns_data(x):
    x.data = x.clamp(max=FAR)
    return x


def shifts_in_place(x):
    x[:, :, :, 1:] += x[:, :, :, :-1]
    return x


def falls_back(risky):
    def forward(x):
        with contextlib.suppress(Exception):
            risky(x)
            return x
        return x.clamp(max=FAR)

    return forward


def in_mode(is_on):
    return lambda x: x.clamp(max=FAR) if is_on(x) else x


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (assigns_data, r"\.data"),
        (lambda x: x.set_(x.clamp(max=FAR)), "set_"),
        (shifts_in_place, "entries that it also reads"),
        (falls_back(lambda x: x.tolist()), "Python number"),
        (falls_back(lambda x: x.numpy()), "NumPy"),
        (falls_back(lambda x: torch.ones(3).numpy()), "catches an error"),
        (falls_back(lambda x: x.view(7, -1)), "catches an error"),
        (falls_back(lambda x: x.view(len(x), -1)), "catches an error"),
        (falls_back(lambda x: torch.linalg.cholesky(FAR - x[:, :1, :1, :1])), "could catch"),
        (falls_back(lambda x: torch.ones(50)[x.abs().long()]), "could catch"),
        (in_mode(lambda x: len(x[x > FAR])), "selects entries"),
        (in_mode(lambda x: not x.is_contiguous()), "memory layout"),
        (in_mode(lambda x: torch.is_grad_enabled()), "with gradients on"),
        (in_mode(lambda x: x.requires_grad), "with gradients on"),
        (in_mode(lambda x: torch.is_inference_mode_enabled()), "in inference mode"),
        (in_mode(lambda x: torch.is_grad_enabled() and len(x) == 7), "with gradients on"),
        (in_mode(lambda x: type(x) is torch.Tensor), "differ from its trace"),
        (in_mode(lambda x: random.random() < 1e-9), "random"),
        (lambda x: x.clamp(max=torch.tensor(FAR + (type(x) is torch.Tensor))), "differ"),
    ],
)
def test_what_no_trace_shows_is_refused(forward, words):
    assert_refused(forward, words)


@pytest.mark.parametrize("flag", [torch.compiler.is_compiling, torch.compiler.is_exporting])
def test_a_branch_on_being_traced_is_traced_as_it_runs(flag):
    assert_captured(in_mode(lambda x: not flag()))


def test_an_autograd_function_is_bounded_by_its_forward_pass():
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clamp(max=FAR)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    assert_captured(StraightThrough.apply)


@pytest.mark.parametrize(
    "is_special",
    [
        lambda x: x.shape[0] == 1,
        lambda x: x.squeeze().ndim == 3,
        lambda x: x.shape[0] == 7,
        lambda x: len(x) == 7,
        lambda x: isinstance(x.size(0), int) and int(x.size(0)) == 7,
        lambda x: x.size(0) > 5000,
        lambda x: x.numel() > 10**9,
        lambda x: len(x) % 8 == 0,
        lambda x: len(x) in {5, 6},
        lambda x: len(x.split(64)) > 1,
    ],
)
def test_a_branch_on_the_batch_size_is_refused(is_special):
    assert_refused(in_mode(is_special), "batch size")


def clamps_later_examples(x):
    x[2:] = x[2:].clamp(max=FAR)
    return x


@pytest.mark.parametrize(
    "forward",
    [
        clamps_later_examples,
        lambda x: x + (x - FAR).relu() * (len(x) // 100),
        lambda x: x + (torch.arange(len(x)) // 100).view(-1, 1, 1, 1),
        lambda x: x + (torch.ones(len(x)).cumsum(0) > 100).view(-1, 1, 1, 1),
        lambda x: x + (torch.ones(len(x)).sum() > 100),
        lambda x: F.leaky_relu(x + FAR, len(x)),
        lambda x: x.roll(2, 0),
        lambda x: torch.cat([x[:100], 2 * x[100:]]),
        lambda x: torch.stack([each.relu() for each in x]),
        lambda x: x.squeeze().sum(1),
    ],
)
def test_a_value_that_depends_on_the_batch_is_refused(forward):
    assert_refused(forward, "batch")


def limited(x):
    if len(x) > 64:
        raise torch.OutOfMemoryError("The batch is too large.")
    return x


def both_flips(x):
    first, second = torch.cat([x, x.flip(-1)]).relu().chunk(2)
    return first + second


def squeezed(x):
    rows = x.mean((2, 3), keepdim=True).squeeze()
    return F.linear(rows.relu(), torch.ones(3, 2, dtype=x.dtype)).softmax(-1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.reshape(len(x), -1),
        lambda x: x.reshape(int(x.size(0)), x.numel() // x.size(0)),
        lambda x: x.reshape(len(x) * 2, -1).tanh().view(len(x), -1),
        lambda x: torch.cat([torch.ones(1, 1, 2, 3).expand(len(x), -1, -1, -1), x], 1),
        lambda x: x + x.new_zeros(len(x), 1, 1, 1),
        lambda x: x[:, 0, 0, :1].squeeze(),
        limited,
        both_flips,
        squeezed,
    ],
)
def test_ordinary_uses_of_the_batch_size_are_captured(forward):
    assert_captured(forward)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: {"features": z.exp(), "logits": z},
        lambda z: (z, z.argmax(1)),
        lambda z: SimpleNamespace(logits=z, loss=None),
    ],
)
def test_the_logits_are_taken_from_any_container(wrap):
    assert mg.lipschitz_bound(Function(lambda x: wrap(3 * x)), (4,)).value == pytest.approx(3)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_is_named(tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return -x if self.calls > 1000 else x

    assert_refused(torch.jit.script(Counting()), "is TorchScript")
    torch.jit.script(nn.Linear(3, 2)).save(tmp_path / "model.pt")
    with pytest.raises(UnboundedError, match="it is TorchScript"):
        capture(torch.jit.load(tmp_path / "model.pt"), (3,))


def test_a_compiled_model_is_captured_as_its_source():
    model = nn.Linear(3, 2)
    compiled = torch.compile(model, backend="eager")
    assert capture(compiled, (3,)).digest == capture(model, (3,)).digest


def test_a_fault_of_ours_is_no_refusal(monkeypatch):
    def broken(*args, **kwargs):
        raise AttributeError("our own fault")

    with monkeypatch.context() as patched, pytest.raises(AttributeError, match="our own"):
        patched.setattr(torch.export, "export", broken)
        capture(nn.Linear(3, 2), (3,))
    with monkeypatch.context() as patched, pytest.raises(AttributeError, match="our own"):
        patched.setattr("margrave.graph.rules.products.matrix_product", broken)
        capture(nn.Linear(3, 2), (3,))


@pytest.mark.parametrize("size", [1, 2])
def test_a_fault_in_recording_is_not_taken_for_the_models(monkeypatch, size):
    def broken(self, func, name, given, operands, targets):
        if len(operands[0]) == size:
            raise IndexError("our own fault")

    monkeypatch.setattr("margrave.graph.terms.Recorder._check", broken)
    with pytest.raises(IndexError, match="our own"):
        capture(nn.ReLU(), (3,))


@pytest.mark.parametrize("shape", [(1, 2, 3), (2, 2, 3)])
def test_a_caught_view_of_each_plane_is_refused(shape):
    def forward(x):
        try:
            return x.view(len(x), shape[0], -1)
        except RuntimeError:
            return -x.flatten(2)

    assert_refused(forward, "catches an error", shape)


def test_indexing_by_the_range_of_the_batch_is_not_said_to_change_answers():
    assert_refused(lambda x: x[torch.arange(len(x)), 0], r"cannot tell whether.*x\[:, i\]")


@pytest.mark.parametrize("layer", [nn.LazyLinear(2), nn.LazyBatchNorm1d(affine=False)])
def test_a_lazy_layer_without_values_is_bad_input(layer):
    with pytest.raises(InputError, match=r"0\.\w+ has no values yet"):
        mg.lipschitz_bound(nn.Sequential(layer), (3,))
