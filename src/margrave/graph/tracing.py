"""Record what a module really runs, hooks and overrides included, with torch.export."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from margrave.core.errors import InputError, MargraveError, UnboundedError
from margrave.core.outputs import output_tensor
from margrave.graph.aliasing import DROPOUTS
from margrave.graph.nodes import call_name, package_of


class Caller(nn.Module):
    """Calls the model as a user would, so that the hooks on its root run too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Any:
        return output_tensor(self.model(inputs.clone()))


def as_it_runs(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Replace a call whose result shares memory with its operand, which a trace would not show."""
    name = call_name(func)
    if name in DROPOUTS:
        given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
        if not given.get("training", given.get("train", True)) or given.get("p") == 0:
            return lambda *_, **__: given.get("input", given.get("self"))
    return torch.ops.aten.alias.default if name in ("data", "detach") and args else func


class _ExitWatch(TorchFunctionMode):
    """Notes attempts to hand a tensor to another library, even if the model hides the error."""

    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            return as_it_runs(func, args, kwargs or {})(*args, **(kwargs or {}))
        except Exception:
            self.seen |= getattr(func, "__name__", "") in ("numpy", "__array__", "__dlpack__")
            raise


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A failed export prints its partial graph and logs a traceback; our refusal says it all."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def trace(model: nn.Module, examples: Tensor, *, any_batch: bool = True) -> ExportedProgram:
    """Return the model's operations for an export, free of in-place writes and nested graphs.

    ``any_batch`` keeps the batch size symbolic where the model allows. Proofs need more than
    this, and get it from ``fidelity``.
    """
    watch = _ExitWatch()
    try:
        with quietly(), torch.no_grad(), watch:
            program = _export(Caller(model), examples, any_batch)
    except Exception as error:
        blame_the_model(error, examples)
        raise untraceable(model, error) from error
    if watch.seen:
        raise untraceable(model, TypeError("a tensor is handed to NumPy"))
    return purified(model, program, examples)


def is_pure(program: ExportedProgram) -> bool:
    return not any(map(_is_impure, program.graph.nodes))


def purified(model: nn.Module, program: ExportedProgram, examples: Tensor) -> ExportedProgram:
    """Turn in-place writes and nested graphs into plain operations."""
    try:
        with quietly(), torch.no_grad():
            return program if is_pure(program) else program.run_decompositions({})
    except Exception as error:
        blame_the_model(error, examples)
        raise untraceable(model, error) from error


def blame_the_model(error: Exception, examples: Tensor) -> None:
    """Raise ``error`` again unless its cause lies in the model.

    It does not if it arose in margrave's own code, or if a model that surely can be traced fails
    here too.
    """
    if isinstance(error, MemoryError) or _is_ours(error):
        raise error
    try:
        with quietly(), torch.no_grad():
            _export(Caller(nn.ReLU(inplace=True)), examples[:2], True).run_decompositions({})
    except Exception:
        raise error from None


def _is_ours(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    if isinstance(error, MargraveError):
        return False
    # The capture hands the model's calls on to PyTorch, so its own errors are those that it raises.
    if modules[-1].startswith("margrave.graph"):
        return frames[-1].f_code.co_name != "__torch_function__"
    callers = [
        m for m in modules if package_of(m) != "torch" and not m.startswith("margrave.graph")
    ]
    return bool(callers) and callers[-1].startswith(("margrave.layers", "margrave.core"))


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def untraceable(model: nn.Module, error: Exception) -> UnboundedError:
    if any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        return UnboundedError(
            "Cannot bound this model: it is TorchScript, in whole or in part, which torch.export "
            "cannot trace. Give the original nn.Module or an ONNX file. `margrave audit` takes it "
            "as it is."
        )
    return UnboundedError(
        "Cannot bound this model: torch.export cannot trace it for every batch size "
        f"({first_line(error)}). Use plain tensor operations throughout, or `margrave audit`, "
        "which needs no bound."
    )


def stored_values(program: ExportedProgram) -> dict[fx.Node, Any]:
    """Return the value of every placeholder but the model's input."""
    stored = {**program.state_dict, **program.constants}
    nodes = program.graph.find_nodes(op="placeholder")
    return {
        node: stored[str(spec.target)]
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.kind is not InputKind.USER_INPUT
    }


def result_of(program: ExportedProgram) -> fx.Node:
    returned = tree_leaves(program.graph.output_node().args)
    specs = zip(returned, program.graph_signature.output_specs, strict=True)
    outputs = [node for node, spec in specs if spec.kind is OutputKind.USER_OUTPUT]
    if len(outputs) != 1:
        raise InputError("The model must return one tensor of logits.")
    return outputs[0]


def _export(caller: nn.Module, examples: Tensor, any_batch: bool) -> ExportedProgram:
    if any_batch:
        with contextlib.suppress(Exception):  # Some code needs the batch size as a plain number.
            shapes = ({0: Dim.AUTO},)
            return torch.export.export(caller, (examples,), dynamic_shapes=shapes, strict=False)
    return torch.export.export(caller, (examples,), strict=False)


def _is_impure(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return node.op == "get_attr" or (schema is not None and schema.is_mutable)
