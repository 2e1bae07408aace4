"""The identity of a model: a hash of its weights, and a hash of what it computes with them.

The second is taken from one small forward pass, by noting every PyTorch function that touches the
input or a weight, with its arguments. So hooks and plain attributes count exactly where they
change the computation, and the names of classes and attributes do not count at all.
"""

import hashlib
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from margrave.core.capturing import bound
from margrave.core.contents import contents, digest, is_users, tensor_contents
from margrave.core.devices import seed_model
from margrave.core.evaluation import judging, placement, to_model

# Through these, values reach Python, which may then take a branch that the pass does not show.
_READS_VALUES = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "data_ptr"),
    *("__bool__", "__float__", "__int__", "__index__", "__array__", "__contains__"),
}
_MOVES = {"to", "cpu", "cuda", "type_as", "contiguous"}
# What these return differs between devices or calls, so they count as calls and not as values.
_ARBITRARY = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "normal"),
    *("empty", "empty_like", "empty_strided", "new_empty"),
}

_remembered: ContextVar[dict[Any, str] | None] = ContextVar("identities", default=None)


def model_identity(model: nn.Module, input_shape: Sequence[int]) -> str:
    """Return ``"WEIGHTS-GRAPH"``, two hashes, for the model in evaluation mode.

    Any module has one. Where the pass fails, or its course depends on the input's values, the
    graph's hash also covers the code and the attributes of the user's own classes.
    """
    known, key = _remembered.get(), (model, tuple(input_shape))
    if known is None:
        known = {}
    if key not in known:
        # An empty context hides the caller's cached weights, whose making the pass must see.
        # It comes first, since it gives lazy layers their weights.
        graph = Context().run(_graph_hash, model, key[1])
        known[key] = f"{digest(map(tensor_contents, _weights(model)))}-{graph}"
    return known[key]


def model_difference(before: str, now: str) -> str | None:
    """Say which part of a model's identity changed: "weights", "graph", or None."""
    if before == now:
        return None
    return "graph" if before.partition("-")[0] == now.partition("-")[0] else "weights"


def unchanging_models() -> AbstractContextManager[None]:
    """Compute each model's identity only once. No model may change inside the block."""
    outer = _remembered.get()
    return bound(_remembered, {} if outer is None else outer)


def _weights(model: nn.Module) -> list[Tensor]:
    tensors = chain(model.parameters(), model.buffers())
    return [each for each in tensors if not nn.parameter.is_lazy(each)]


def _graph_hash(model: nn.Module, shape: tuple[int, ...]) -> str:
    # Multiples of the golden ratio fill [0, 1] evenly, and need no random generator.
    steps = torch.arange(1, 2 * math.prod(shape) + 1, dtype=torch.float64)
    probe = (steps * (math.sqrt(5) - 1) / 2 % 1).float().view(2, *shape)
    with torch.inference_mode(False), torch.no_grad():
        probe = to_model(probe.clone(), model)
        if any(is_users(type(each)) or _is_lazy(each) for each in model.modules()):
            # A first pass may fill a cache, and so differ from all later ones.
            with suppress(Exception), _undisturbed(model):
                model(probe.clone())
        with _undisturbed(model):  # Inside it the model may hold copies of its weights.
            trace = _Trace([probe, *_weights(model)])
            try:
                with trace.skipping_declared_layers(model), trace:
                    outputs = model(probe)
                trace.note("return", outputs)
            except Exception as error:  # Whoever runs the model next reports the cause.
                trace.note("raise", type(error).__name__)
                trace.is_whole = False
    if any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        trace.is_whole = False  # TorchScript runs where no call can be seen.
    return digest([trace.hash.hexdigest(), shape, None if trace.is_whole else contents(model)])


def _is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module.parameters(recurse=False)))


def _is_unaltered(module: nn.Module) -> bool:
    """Tell our own layer from a subclass, a parametrised one, or one with a method replaced."""
    is_ours = type(module).__module__.startswith("margrave.")
    return is_ours and not any(map(callable, vars(module).values()))


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Judge with fixed draws, for a model that adds noise even in evaluation mode."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with judging(model):
            seed_model(placement(model)[0], 0)
            random.seed(0)
            np.random.seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Trace(TorchFunctionMode):
    """Hashes calls in order. Tensors that stem from the input or the weights count by number."""

    def __init__(self, sources: list[Tensor]) -> None:
        super().__init__()
        self.hash, self.is_whole = hashlib.sha256(), True
        self._numbers, self._count, self._skipping = WeakIdKeyDictionary(), 0, 0
        self._number(sources)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if self._skipping or not (
            name in _ARBITRARY or any(each in self._numbers for each in given)
        ):
            return func(*args, **kwargs)
        self.is_whole &= name not in _READS_VALUES
        # Described before the call, which may change its arguments in place.
        call = self._described((args, {k: v for k, v in kwargs.items() if k != "device"}))
        result = func(*args, **kwargs)
        if name in _MOVES and args[0] in self._numbers and result.dtype == args[0].dtype:
            self._numbers[result] = self._numbers[args[0]]
        elif self._number(args[0] if name in ("__setitem__", "__set__") else result):
            self.hash.update(repr((resolve_name(func) or name, call)).encode())
        return result

    def note(self, *event: Any) -> None:
        self.hash.update(repr(self._described(event)).encode())

    @contextmanager
    def skipping_declared_layers(self, model: nn.Module) -> Iterator[None]:
        """Note a layer with a ``declaration`` as one call, between the user's hooks on it.

        How our constrained layers compute depends on the device and on tuning; what they compute
        does not.
        """

        def enter(layer: Any, args: Any, kwargs: Any) -> None:
            self._skipping += 1
            if self._skipping == 1:
                self.note(layer.declaration(), _weights(layer), args, kwargs)

        def leave(layer: Any, args: Any, output: Any) -> None:
            self._skipping -= 1
            if not self._skipping:
                self._number(output)

        with ExitStack() as hooks:
            for layer in model.modules():
                if hasattr(type(layer), "declaration") and all(map(_is_unaltered, layer.modules())):
                    hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(layer.register_forward_hook(leave, prepend=True))
            yield
        # The model swallowed a layer's exception, and the rest of the pass went unnoted.
        self.is_whole &= not self._skipping

    def _number(self, values: Any) -> bool:
        tensors = [each for each in tree_leaves(values) if isinstance(each, Tensor)]
        for tensor in tensors:
            self._numbers[tensor], self._count = self._count, self._count + 1
        return bool(tensors)

    def _described(self, values: Any) -> Any:
        return contents(values, self._numbers)
