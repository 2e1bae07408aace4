"""Whatever a model returns is read as its user means it."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from output_heads import CLASSES, HEADS, INPUTS, LOGITS, binary, pair
from random_networks import Function
from torch import nn
from torch.nn import functional as F

from margrave.core.errors import InputError, MargraveWarning
from margrave.core.evaluation import count_classes
from margrave.core.outputs import head_of, logits_of, unsquashed_logits

SOFT = ["sigmoid", "squeezed", "in place", "kept off the ends", "complement", "hand-written"]
SOFT += ["log-sigmoid", "log of a sigmoid", "second of a softmax", "first of a softmax"]


@pytest.mark.parametrize("name", HEADS)
def test_a_probability_has_its_boundary_at_one_half(name):
    model = binary(HEADS[name])
    for read in (logits_of, unsquashed_logits):
        assert torch.equal(read(model, INPUTS).argmax(1), CLASSES)
        assert read(model, INPUTS[1:2]).argmax(1).tolist() == [0]
    assert not head_of(model, INPUTS).warnings


@pytest.mark.parametrize("name", SOFT)
def test_a_saturated_probability_keeps_its_logit_and_gradient(name):
    inputs = INPUTS.clone().requires_grad_()
    lead = logits_of(binary(HEADS[name], 100.0), inputs).diff()[:, 0]
    assert lead.tolist() == pytest.approx((100 * LOGITS).tolist())
    assert torch.autograd.grad(lead.sum(), inputs)[0].tolist() == [[300, 400]] * 4


@pytest.mark.parametrize("name", [*SOFT, "softmax", "both sides", "per-class sigmoids"])
def test_a_loss_sees_the_logits_even_if_all_weights_start_at_zero(name):
    model = binary(HEADS[name], 0.0)
    F.cross_entropy(unsquashed_logits(model, INPUTS), CLASSES).backward()
    expected = ((0.5 - CLASSES)[:, None] * INPUTS).mean(0)
    assert model[0].weight.grad[0].tolist() == pytest.approx(expected.tolist())


def test_several_outputs_are_judged_as_they_are():
    model = binary(HEADS["softmax"])
    unsquashed_logits(model, INPUTS)
    assert torch.equal(logits_of(model, INPUTS), model(INPUTS))


def test_a_probability_that_rounds_to_one_half_is_class_zero():
    model = binary(torch.sigmoid, 1e-9)
    assert (model(INPUTS) == 0.5).all() and not logits_of(model, INPUTS).argmax(1).any()


@pytest.mark.parametrize("head", [torch.tanh, F.gelu, lambda z: z.sigmoid() - 0.5, lambda z: z])
def test_an_output_of_both_signs_is_a_logit(head):
    model = binary(head)
    assert torch.equal(logits_of(model, INPUTS), F.pad(model(INPUTS), (1, 0)))


@pytest.mark.parametrize(
    "head", [F.relu, F.softplus, torch.abs, torch.exp, torch.square, lambda z: 100 * z.sigmoid()]
)
def test_an_output_of_one_sign_is_refused(head):
    with pytest.raises(InputError, match="never negative"):
        logits_of(binary(head), INPUTS)
    with pytest.raises(InputError, match="never positive"):
        logits_of(binary(lambda z: -head(z)), INPUTS)


@pytest.mark.parametrize(
    "head",
    [
        lambda z: torch.from_numpy(z.detach().sigmoid().numpy().copy()),
        lambda z: z.exp() / (1 + z.exp()),
        lambda z: z.sigmoid().expand(-1, 2) @ torch.tensor([0.25, 0.75]),
    ],
)
def test_a_guessed_probability_is_announced(head):
    model = binary(head)
    with pytest.warns(MargraveWarning, match="read as a probability"):
        assert count_classes(model, INPUTS) == 2
    assert torch.equal(logits_of(model, INPUTS).argmax(1), CLASSES)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_sigmoid_is_seen():
    model = torch.jit.script(nn.Sequential(binary(None)[0], nn.Sigmoid()))
    assert torch.equal(logits_of(model, INPUTS).argmax(1), CLASSES)


def test_the_reading_follows_the_mode_and_the_layers():
    model = binary(lambda z: z if model.training else z.sigmoid())
    for mode in (True, False, True):
        assert logits_of(model.train(mode), INPUTS)[:, 1].tolist() == pytest.approx(LOGITS.tolist())
    model[1] = nn.Sigmoid()
    assert torch.equal(logits_of(model, INPUTS).argmax(1), CLASSES)


def test_a_model_is_inspected_once_and_left_as_it_was():
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    torch.manual_seed(1)
    model(INPUTS)
    state, passes = torch.get_rng_state(), []
    torch.manual_seed(1)
    logits_of(model, INPUTS).sum().backward()
    assert torch.equal(torch.get_rng_state(), state)
    assert model[1].num_batches_tracked == 2 and model[1].training
    model.register_forward_hook(lambda *_: passes.append(1))
    logits_of(model, INPUTS)
    assert len(passes) == 1


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: {"features": 2 * z, "logits": z},
        lambda z: {"out": z},
        lambda z: SimpleNamespace(logits=z, loss=None),
        lambda z: namedtuple("Output", "aux logits")(-z, z),
        lambda z: (z.sum(), z, z.expand(3, -1, -1)),
        lambda z: [z, None],
        lambda z: z[:, :, None, None],
        torch.squeeze,
    ],
)
def test_logits_are_found_in_containers_and_odd_shapes(wrap):
    model = binary(lambda z: wrap(pair(z)))
    for count in (1, 2, 4):
        assert torch.equal(logits_of(model, INPUTS[:count]), pair(LOGITS[:count, None]))
    assert not head_of(model, INPUTS).warnings


def test_the_choice_among_several_tensors_is_announced_or_refused():
    with pytest.warns(MargraveWarning, match="The first is read"):
        assert count_classes(binary(lambda z: (z.expand(-1, 3), z.expand(-1, 8))), INPUTS) == 3
    with pytest.raises(InputError, match="'a', 'b'"):
        count_classes(binary(lambda z: {"a": z, "b": z}), INPUTS)


def out_of_memory(inputs):
    return inputs.new_empty(2**60)


@pytest.mark.parametrize(
    ("model", "error", "words"),
    [
        (nn.Embedding(9, 2), InputError, "tokens"),
        (nn.Bilinear(2, 2, 2), InputError, "several inputs"),
        (nn.Linear(3, 2), InputError, r"inputs of shape \(2,\)"),
        (Function(lambda x: x.argmax(1)), InputError, "looks like a class"),
        (Function(lambda x: x[:, None] + x[:, :, None]), InputError, "one row of logits"),
        (Function(out_of_memory), RuntimeError, "allocate"),
    ],
)
def test_a_model_that_cannot_run_gets_its_true_cause(model, error, words):
    with pytest.raises(error, match=words):
        count_classes(model, INPUTS)
