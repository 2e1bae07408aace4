"""Trace the code that a model always runs, with the batch size as a symbol."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from margrave.core.capturing import capturing
from margrave.graph.batches import SYMBOLS, expression
from margrave.graph.nodes import call_name, tensors_in
from margrave.graph.tracing import Caller, as_it_runs, blame_the_model, quietly

# These compare the batch size with limits of their own, but only to choose a kernel.
CHOOSE_KERNELS = ("conv", "norm", "pool", "linear", "matmul", "einsum", "interpolate", "pad")


@dataclass(frozen=True)
class Trace:
    """The path that the model takes for the batch sizes that meet the ``conditions``.

    It ends in a ``program`` or in an ``error``. ``hidden`` is an error that the model caught.
    """

    program: ExportedProgram | None
    conditions: list[sympy.Basic]
    error: Exception | None
    hidden: Exception | None


def symbolic_trace(
    model: nn.Module, examples: Tensor, size_readers: dict[Any, dict[str, Any]]
) -> Trace:
    """Trace the model. ``size_readers`` maps the code that reads sizes to its global variables."""
    # A stand-in for int is no type that all code accepts, so it is the second choice.
    for names in (("len", "isinstance"), ("len", "isinstance", "int")):
        with _symbolic_builtins(names, size_readers):
            found = _trace(model, examples)
        fixed = any(isinstance(each, sympy.Eq) and each.lhs.is_Symbol for each in found.conditions)
        if not fixed or not any("int" in code.co_names for code in size_readers):
            break
    return found


def _trace(model: nn.Module, examples: Tensor) -> Trace:
    caller, program, error = _SymbolicCaller(model), None, None
    try:
        with quietly(), torch._dynamo.config.patch(error_on_nested_fx_trace=False):
            shapes = ({0: Dim.AUTO},)
            program = torch.export.export(caller, (examples,), dynamic_shapes=shapes, strict=False)
    except Exception as failure:
        blame_the_model(failure, examples)
        error = failure
    mode = caller.mode
    return Trace(program, mode.conditions, error, None if error else mode.error)


class _SymbolicCaller(Caller):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.mode = _Calls()

    def forward(self, inputs: Tensor) -> Any:
        shapes = inputs.fake_mode.shape_env  # type: ignore[attr-defined]
        self.mode.shapes = shapes
        try:
            with capturing(tracing=True), _compiler_flags(False), self.mode:
                return super().forward(inputs)
        finally:
            self.mode.conditions = [guard.expr for guard in shapes.guards]


class _Calls(TorchFunctionMode):
    """Shows the compiler's flags to PyTorch alone, and notes the errors of the model's calls."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: Any = None
        self.conditions: list[sympy.Basic] = []
        self.error: Exception | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = call_name(func), kwargs or {}
        func = as_it_runs(func, args, kwargs)
        if name == "contiguous":
            # It would be left out wherever the traced layout happens not to need it.
            func = torch.ops.aten.contiguous.default
        quiet = (
            self.shapes.suppress_guards()
            if _guards_are_idle(name, args, kwargs)
            else contextlib.nullcontext()
        )
        try:
            with _compiler_flags(True), quiet:
                return func(*args, **kwargs)
        except Exception as error:
            if tensors_in(args, kwargs):
                self.error = error
            raise


def _guards_are_idle(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether what a call asks about the batch size leaves its meaning the same."""
    if any(isinstance(each, SYMBOLS) for each in tree_leaves((args, kwargs))):
        return False
    if name == "chunk" and args:
        given = dict(zip(("chunks", "dim"), args[1:], strict=False)) | kwargs
        return bool((expression(args[0].shape[given.get("dim", 0)]) / given["chunks"]).is_integer)
    return any(word in name for word in CHOOSE_KERNELS)


def _compiler_flags(value: bool) -> Any:
    """Set what ``is_compiling()`` and ``is_exporting()`` answer, inside a ``with`` block."""
    return mock.patch.multiple(torch.compiler, _is_compiling_flag=value, _is_exporting_flag=value)


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(0 if isinstance(value, torch.SymInt) else value, kinds)


class _LikeInt(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)


class _Int(int, metaclass=_LikeInt):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return args[0] if args and isinstance(args[0], torch.SymInt) else int(*args, **kwargs)


_STAND_INS = {"len": _len, "isinstance": _isinstance, "int": _Int}


@contextlib.contextmanager
def _symbolic_builtins(
    names: tuple[str, ...], readers: dict[Any, dict[str, Any]]
) -> Iterator[None]:
    """Let ``len(x)`` give a symbol, as ``x.shape[0]`` does, in the code that reads sizes.

    Python's own ``len`` must return a plain number, after which the trace would hold for one batch
    size alone. On anything but a symbol the stand-ins act as the built-in functions do.
    """
    with contextlib.ExitStack() as undo:
        for code, variables in readers.items():
            for name in set(names).intersection(code.co_names).difference(variables):
                variables[name] = _STAND_INS[name]
                undo.callback(variables.pop, name)
        yield
