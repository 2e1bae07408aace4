"""Record what a module really runs, hooks and overrides included, with torch.export."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from margrave.core.errors import InputError, UnboundedError


class _Caller(nn.Module):
    """Calls the model as a user would, so that the hooks on its root run too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Any:
        return self.model(inputs.clone())


class _ExitWatch(TorchFunctionMode):
    """Notes attempts to hand a tensor to another library, even if the model hides the error."""

    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            return func(*args, **(kwargs or {}))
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
    """Return the model's operations, free of in-place writes and nested graphs.

    ``any_batch`` keeps the batch size symbolic. That is slower, but shows branches on it.
    """
    watch = _ExitWatch()
    try:
        with quietly(), torch.no_grad():
            with watch:
                program = _export(_Caller(model), examples, any_batch)
            if any(_is_impure(node) for node in program.graph.nodes):
                program = program.run_decompositions({})
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise _untraceable(cause) from error
    if watch.seen:
        raise _untraceable("a tensor is handed to NumPy")
    return program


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


def batch_limits(program: ExportedProgram) -> list[int]:
    """Return the batch sizes just outside those for which the trace is known to hold."""
    sizes = []
    for allowed in program.range_constraints.values():
        if allowed.is_int and 2 <= allowed.upper < 4096:
            sizes.append(int(allowed.upper) + 1)
    return sizes


def _export(caller: nn.Module, examples: Tensor, any_batch: bool) -> ExportedProgram:
    if any_batch:
        with contextlib.suppress(Exception):  # Some code needs the batch size as a plain number.
            shapes = ({0: Dim.AUTO},)
            return torch.export.export(caller, (examples,), dynamic_shapes=shapes, strict=False)
    return torch.export.export(caller, (examples,), strict=False)


def _is_impure(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return node.op == "get_attr" or (schema is not None and schema.is_mutable)


def _untraceable(cause: str) -> UnboundedError:
    return UnboundedError(
        f"Cannot bound this model: its forward pass cannot be traced ({cause}). The usual causes "
        "are an `if` on a tensor's values and a detour through NumPy. Use tensor operations "
        "throughout, or `margrave audit`, which needs no bound."
    )
