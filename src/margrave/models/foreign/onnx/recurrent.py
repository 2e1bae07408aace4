"""ONNX's RNN, GRU and LSTM, step by step, so that attacks get their gradients."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from margrave.models.foreign.onnx.table import Flag, expect, operator

Direction = Literal["forward", "reverse", "bidirectional"]
State = tuple[Tensor, ...]
Activation = Callable[[Tensor], Tensor]
# From a direction's number, the input's share of the gates, and the state, to the next state.
Cell = Callable[[int, Tensor, State], State]

ACTIVATIONS: dict[str, Activation] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@operator("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    activations: list[str] | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
) -> Sequence[Tensor]:
    functions, (ours, theirs) = _activations(activations, ["tanh"], w), _biases(bias, w)

    def cell(way: int, given: Tensor, state: State) -> State:
        return (functions[way][0](given + F.linear(state[0], r[way], theirs[way])),)

    states = _initial([initial_h], x, r, hidden_size, layout)
    return _unrolled(cell, x, w, ours, sequence_lens, states, direction, layout)


@operator("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    activations: list[str] | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
    linear_before_reset: Flag = 0,
) -> Sequence[Tensor]:
    functions, (ours, theirs) = _activations(activations, ["sigmoid", "tanh"], w), _biases(bias, w)
    gates = 2 * r.shape[2]

    def cell(way: int, given: Tensor, state: State) -> State:
        (hidden,), (gate, squash) = state, functions[way]
        from_state = F.linear(hidden, r[way, :gates], theirs[way, :gates])
        update, reset = gate(given[:, :gates] + from_state).chunk(2, 1)
        weights = r[way, gates:], theirs[way, gates:]
        if linear_before_reset:
            recalled = reset * F.linear(hidden, *weights)
        else:
            recalled = F.linear(reset * hidden, *weights)
        return ((1 - update) * squash(given[:, gates:] + recalled) + update * hidden,)

    states = _initial([initial_h], x, r, hidden_size, layout)
    return _unrolled(cell, x, w, ours, sequence_lens, states, direction, layout)


@operator("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    activations: list[str] | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Literal[0] = 0,
    layout: Flag = 0,
) -> Sequence[Tensor]:
    functions = _activations(activations, ["sigmoid", "tanh", "tanh"], w)
    ours, theirs = _biases(bias, w)

    def cell(way: int, given: Tensor, state: State) -> State:
        (hidden, memory), (gate, squash, show) = state, functions[way]
        write, read, keep, new = (given + F.linear(hidden, r[way], theirs[way])).chunk(4, 1)
        peeps = None if peepholes is None else peepholes[way].chunk(3)
        if peeps:
            write, keep = write + peeps[0] * memory, keep + peeps[2] * memory
        memory = gate(keep) * memory + gate(write) * squash(new)
        return gate(read + peeps[1] * memory if peeps else read) * show(memory), memory

    states = _initial([initial_h, initial_c], x, r, hidden_size, layout)
    return _unrolled(cell, x, w, ours, sequence_lens, states, direction, layout)


def _activations(names: list[str] | None, usual: list[str], w: Tensor) -> list[list[Activation]]:
    """Return the functions of each direction."""
    names = [name.lower() for name in names or usual * len(w)]
    for name in names:
        expect("activations", name, *ACTIVATIONS)
    functions = [ACTIVATIONS[name] for name in names]
    return [functions[way * len(usual) :][: len(usual)] for way in range(len(w))]


def _biases(bias: Tensor | None, w: Tensor) -> Sequence[Tensor]:
    """Return the biases of the products with the input and with the state."""
    return [w.new_zeros(w.shape[:2])] * 2 if bias is None else bias.chunk(2, 1)


def _initial(
    given: list[Tensor | None], x: Tensor, r: Tensor, hidden_size: int | None, layout: int
) -> list[Tensor]:
    """Return each part of the first state, as (directions, batch, hidden)."""
    expect("hidden_size", hidden_size, None, r.shape[2])
    zeros = x.new_zeros(len(r), x.shape[0 if layout else 1], r.shape[2])
    parts = (zeros if each is None else each.transpose(0, 1) if layout else each for each in given)
    # A file made for a batch of one stores one first state, which serves any batch.
    return [part.expand_as(zeros) for part in parts]


def _unrolled(
    cell: Cell,
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    lengths: Tensor | None,
    initial: list[Tensor],
    direction: str,
    layout: int,
) -> Sequence[Tensor]:
    """Return the hidden state at every step, and then each part of the last state."""
    expect("the number of directions", len(w), 1 + (direction == "bidirectional"))
    x = x.transpose(0, 1) if layout else x
    histories, finals = [], []
    for way in range(len(w)):
        steps = list(enumerate(F.linear(x, w[way], bias[way]).unbind()))
        order = -1 if direction == "reverse" or way == 1 else 1
        state, history = tuple(part[way] for part in initial), []
        for time, given in steps[::order]:
            following = cell(way, given, state)
            if lengths is None:
                state = following
                history.append(state[0])
            else:
                alive = (lengths > time)[:, None]
                state = tuple(a.where(alive, b) for a, b in zip(following, state, strict=True))
                history.append(state[0].where(alive, 0))
        histories.append(torch.stack(history[::order]))
        finals.append(state)
    last = [torch.stack(parts, layout) for parts in zip(*finals, strict=True)]
    every = torch.stack(histories, 1)
    return [every.permute(2, 0, 1, 3) if layout else every, *last]
