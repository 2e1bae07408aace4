"""Record the calls that a model makes, so that they can be repeated with its live weights.

A proof captures a frozen copy of the weights. Training needs gradients, and must step over layers
that describe themselves, so it watches one forward pass instead.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from margrave.core.errors import InputError
from margrave.core.evaluation import explaining_failure, judging, to_model
from margrave.core.outputs import unsquashed_logits
from margrave.graph.nodes import call_name
from margrave.graph.table import names_in

# Few layers are this wide, so an operation that moves the batch axis shows in the shapes.
PROBE_BATCH = 7

_READS_VALUES = {"bool", "item", "tolist", "numpy", "float", "int", "array", "equal", "allclose"}
_READS_ONLY_SHAPE = names_in("shape") | {"new", "new_tensor", "size", "dim", "shape"}
_SECOND_IS_A_TEMPLATE = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_PRODUCTS = names_in("multiply", "divide")
_GATE_PARTS = _PRODUCTS | names_in("add", "negation", "clamp", "elementwise")
_GATE_PARTS |= {"pow", "exp", "log", "log1p", "erf"}
_LONGEST_GATE = 10
_GRID = torch.linspace(-40, 40, 8001, dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class Stored:
    """A parameter or buffer, looked up on each use because moving a model replaces buffers."""

    owner: nn.Module
    name: str


@dataclass(frozen=True, eq=False)
class Call:
    """One tensor that a function returned. Other calls stand in its arguments for their results.

    ``varies`` says that it depends on the model's input. ``index`` picks one of several results.
    """

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: tuple[int, ...]
    varies: bool
    place: str
    index: int | None = None
    in_place: bool = False

    @property
    def operands(self) -> list["Call"]:
        """The arguments that depend on the model's input."""
        return [each for each in tree_leaves((self.args, self.kwargs)) if varies(each)]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def repeat(self, value_of: Callable[[Any], Tensor], kinds: Any = None) -> Tensor:
        """Call the function again. ``value_of`` replaces stand-ins, or all of the ``kinds``."""
        args, kwargs = tree_map_only(kinds or (Call, Stored), value_of, (self.args, self.kwargs))
        if self.in_place:
            args = (args[0].clone(), *args[1:])
        result = self.function(*args, **kwargs)
        if self.in_place:
            return args[0]
        return result if self.index is None else result[self.index]


def varies(argument: Any) -> bool:
    return isinstance(argument, Call) and argument.varies


class Weights:
    """The present values of arguments that do not depend on the input, each computed once."""

    def __init__(self) -> None:
        self._values: dict[Call, Tensor] = {}

    def __call__(self, argument: Any) -> Any:
        if isinstance(argument, Stored):
            return getattr(argument.owner, argument.name)
        if not isinstance(argument, Call):
            return argument
        if argument not in self._values:
            self._values[argument] = argument.repeat(self)
        return self._values[argument]


Mark = Callable[[nn.Module], str | None]


def own_mark(module: nn.Module) -> str | None:
    """Return what a module says of itself, if anything."""
    return next((k for k in ("nonexpansive", "affine_map") if getattr(module, k, False)), None)


def record(
    model: nn.Module, input_shape: tuple[int, ...], mark: Mark = own_mark
) -> tuple[list[Call], Call, list[tuple[str, str]]]:
    """Watch one pass in evaluation mode. The model is left as it was.

    Return the input and the calls that depend on it, the logits' call, and what could not be kept.
    A module to which ``mark`` gives a name is one call of that name.
    """
    recorder = _Recorder(model)
    probe = to_model(torch.zeros(PROBE_BATCH, *input_shape), model)
    recorder.keep(probe, Call("input", torch.clone, (), {}, tuple(probe.shape), True, ""))
    with judging(model), torch.no_grad(), ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                recorder.watch(name, module, mark(module), hooks)
        with explaining_failure(model, probe), recorder:
            logits = unsquashed_logits(model, probe)
    output = recorder.stand_in(logits)
    if not varies(output):
        raise InputError(
            "Cannot estimate how this model's logits change: they do not come from its "
            "input by plain PyTorch calls. Pass the eager module, not a scripted one."
        )
    return recorder.calls, output, recorder.problems


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.problems: list[tuple[str, str]] = []
        self._places = ["the model"]
        self._black_box: nn.Module | None = None
        # Holding each tensor keeps its id from being used again.
        self._made: dict[int, tuple[Tensor, int, Call]] = {}
        self._stored = {
            id(tensor): Stored(module, name)
            for module in model.modules()
            for tensors in (module.named_parameters, module.named_buffers)
            for name, tensor in tensors(recurse=False)
        }

    def watch(self, name: str, module: nn.Module, kind: str | None, hooks: ExitStack) -> None:
        def enter(_: nn.Module, args: tuple[Any, ...]) -> None:
            self._places.append(name or "the model")
            if kind and self._black_box is None and len(args) == 1:
                self._black_box = module

        def leave(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            if kind and self._black_box is module:
                self._note(kind, module, (self.stand_in(args[0]),), {}, output)
                self._black_box = None
            self._places.pop()

        # The user's own hooks fall outside ours, so they are recorded like any other code.
        hooks.callback(module.register_forward_pre_hook(enter).remove)
        hooks.callback(module.register_forward_hook(leave, prepend=True).remove)

    def keep(self, tensor: Tensor, call: Call) -> None:
        self._made[id(tensor)] = (tensor, tensor._version, call)
        if call.varies:
            self.calls.append(call)

    def stand_in(self, tensor: Tensor) -> Any:
        if id(tensor) not in self._made:
            return self._stored.get(id(tensor), tensor)
        _, version, call = self._made[id(tensor)]
        if call.varies and tensor._version != version and self._black_box is None:
            self.problems.append((self._places[-1], "reads a value changed through another view"))
        return call

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = call_name(func)
        if self._black_box is not None or name in _READS_ONLY_SHAPE:
            return func(*args, **kwargs)
        kept_args, kept_kwargs = tree_map_only(Tensor, self.stand_in, (args, kwargs))
        if name in _SECOND_IS_A_TEMPLATE and len(args) > 1:
            kept_args = (kept_args[0], *args[1:])
        first = args[0] if args and isinstance(args[0], Tensor) else None
        version = None if first is None else first._version
        result = func(*args, **kwargs)
        if first is not None and first._version != version:
            self._note(name, func, kept_args, kept_kwargs, first, in_place=True)
        elif name in _READS_VALUES and not isinstance(result, Tensor):
            if any(map(varies, kept_args)):
                self.problems.append((self._places[-1], "reads the input's values in Python"))
        else:
            self._note(name, func, kept_args, kept_kwargs, result)
        return result

    def _note(
        self, name: str, function: Any, args: Any, kwargs: Any, result: Any, in_place: bool = False
    ) -> None:
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Call | Stored)]
        if not given:
            return
        varying, place = any(map(varies, given)), self._places[-1]
        several = isinstance(result, tuple | list)
        for index, tensor in enumerate(result) if several else [(None, result)]:
            if isinstance(tensor, Tensor):
                shape = tuple(tensor.shape)
                call = Call(name, function, args, kwargs, shape, varying, place, index, in_place)
                self.keep(tensor, _as_one_call(call))


def _as_one_call(call: Call) -> Call:
    """Return the activation that ``call`` ends, if the model has written one out in pieces."""
    operands = call.operands
    if call.name == "log" and [each.name for each in operands] == ["softmax"]:
        return replace(operands[0], name="log_softmax")
    if call.name in _PRODUCTS and len(operands) == 2 and (found := _gate(call)):
        return replace(call, name="gated", args=found[:1], kwargs=found[1])
    return call


def _gate(product: Call) -> tuple[Call, dict[str, Any]] | None:
    """If ``product`` is ``x * gate(x)``, return x and the curve's facts, measured on a grid."""
    for x in product.operands:
        for _ in range(_LONGEST_GATE):
            function = partial(_evaluated, product, x, _LONGEST_GATE)
            values = function(_GRID)
            if values is not None:
                slopes = values.diff() / _GRID.diff()
                # The slopes of a true product, such as x * x, still grow at the grid's ends.
                settled = (slopes[[0, -1]] - slopes[[100, -101]]).abs().max() < 1e-6
                turns = tuple(_GRID[1:-1][slopes[:-1] * slopes[1:] < -1e-16].tolist())
                ends = float(slopes.min()), float(slopes.max())
                facts = {"slopes": ends, "turns": turns, "function": function}
                return (x, facts) if settled else None
            if x.name not in _PRODUCTS or len(x.operands) != 1:
                break
            (x,) = x.operands
    return None


def _evaluated(call: Any, x: Call, depth: int, points: Tensor) -> Tensor | None:
    """Return ``call`` where x is ``points``, if it is a fixed function of each entry of x."""
    if call is x:
        return points.clone()
    if not (depth and varies(call) and call.name in _GATE_PARTS and call.shape == x.shape):
        return None
    parts = [
        each
        for each in tree_leaves((call.args, call.kwargs))
        if isinstance(each, Call | Stored | Tensor)
    ]
    if any(isinstance(each, Tensor) and (each.ndim or not each.is_cpu) for each in parts):
        return None
    values = {p: _evaluated(p, x, depth - 1, points) for p in parts if not isinstance(p, Tensor)}
    return None if any(each is None for each in values.values()) else call.repeat(values.get)
