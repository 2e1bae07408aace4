"""A model may keep records of its calls, but is refused if it reads them."""

from types import SimpleNamespace

import pytest
import torch
from captures import FAR, SHAPE, assert_captured, assert_refused
from torch import nn

from margrave.graph.capture import capture


class Remembering(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.log, self.last = step, 0, [], None
        self.steps = (step for step in range(10**6))
        self.options = SimpleNamespace(counts={"calls": 0})
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return x.clamp(max=FAR) if self.step(self, x) else x.relu()


def count(self, x):
    self.calls += 1


def count_deeply(self, x):
    self.options.counts["calls"] += 1
    return self.options.counts["calls"] > 1000


def calling(step):
    return lambda self, x: step() > 1000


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
        (lambda self, x: next(self.steps) > 1000, "steps  changes from call"),
        (calling(iter(range(2000)).__next__), "changes from call"),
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
