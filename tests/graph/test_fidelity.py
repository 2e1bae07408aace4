"""A module that could differ from its trace where no probe looks is captured truly, or refused.

Every difference here starts at values or batch sizes that the capture never runs.
"""

import contextlib
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from random_networks import Function
from torch import nn
from torch.nn import functional as F

import margrave as mg
from margrave import UnboundedError
from margrave.graph.capture import capture

SHAPE = (2, 2, 3)
FAR = 50.0


def assert_captured(model, shape=SHAPE):
    """Compare far from the probes, at several batch sizes and in two memory layouts."""
    model = model if isinstance(model, nn.Module) else Function(model)
    graph = capture(model.double().eval(), shape)
    for size, turned in itertools.product((1, 2, 7), (False, True)):
        inputs = 3 * FAR * torch.randn(size, *shape, dtype=torch.float64)
        inputs = inputs.mT.contiguous().mT if turned and len(shape) > 1 else inputs
        with torch.no_grad():
            expected = model(inputs.clone())
        torch.testing.assert_close(graph(inputs).flatten(), expected.flatten())


def assert_refused(model, words, shape=SHAPE):
    with pytest.raises(UnboundedError, match=words):
        capture(model if isinstance(model, nn.Module) else Function(model), shape)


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


@pytest.mark.parametrize(
    "forward",
    [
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


class Remembering(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.log, self.last = step, 0, [], None
        self.options = SimpleNamespace(counts={"calls": 0})
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return x.clamp(max=FAR) if self.step(self, x) else x.relu()


def count(self, x):
    self.calls += 1


def count_deeply(self, x):
    self.options.counts["calls"] += 1
    return self.options.counts["calls"] > 1000


def keep_first(self, x):
    self.last = x[:1] if self.last is None else self.last
    x += 0 * self.last


def keep_records(self, x):
    self.calls += 1
    self.last, self.size = x.relu(), len(x)
    self.log.append(len(x))


def closure():
    calls = 0

    def step(self, x):
        nonlocal calls
        calls += 1
        return calls > 1000

    return step


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda self, x: count(self, x) or self.calls > 1000, "calls  changes from call"),
        (lambda self, x: self.log.append(x) or len(self.log) > 1000, "log  changes from call"),
        (count_deeply, r"options.counts\['calls'\]"),
        (closure(), "calls  changes from call"),
        (lambda self, x: x.clamp_(max=FAR + 1000 - self.total.add_(1)) is None, "total"),
        (lambda self, x: self.total.add_(x.sum()) is None, "earlier input"),
        (keep_first, "earlier input"),
    ],
)
def test_state_that_is_read_is_refused(step, words):
    assert_refused(Remembering(step), words)


def test_records_that_are_only_written_are_allowed_and_stay_real():
    model = Remembering(keep_records)
    capture(model, SHAPE)
    assert {type(each) for each in (model.calls, model.size, *model.log)} == {int}
    assert type(model.last) is torch.Tensor
    assert_captured(model)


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
