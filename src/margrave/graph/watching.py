"""Watch one real run of a model: what it computes, and whether the input's values can steer it.

If no value that depends on the input reaches Python, every input takes the same path through the
model's code, and one run shows what the model does to all of them.
"""

import dis
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from margrave.core.capturing import capturing
from margrave.core.devices import is_out_of_memory
from margrave.core.outputs import output_tensor
from margrave.graph import refusals
from margrave.graph.aliasing import Aliases
from margrave.graph.nodes import FORWARD, call_name, package_of, tensors_in
from margrave.graph.terms import Recorder, Terms

SIZE_READS = frozenset(("shape", "size", "len", "numel", "nelement", "sym_size"))
# All else that turns a tensor into a Python object may depend on its values or its layout.
_HARMLESS = """
    device dim dtype element_size get_device grad grad_fn hash is_complex is_cpu is_cuda
    is_floating_point is_leaf is_meta is_mkldnn is_mps is_nested is_quantized is_sparse is_xla
    is_xpu itemsize layout names ndim ndimension requires_grad result_type type
"""
HARMLESS_READS = SIZE_READS | frozenset(_HARMLESS.split())
LAYOUT_READS = ("is_contiguous", "stride", "storage_offset", "dim_order", "data_ptr", "version")
EXITS = ("numpy", "array", "dlpack")
READS = dict.fromkeys(LAYOUT_READS, refusals.READS_LAYOUT) | dict.fromkeys(EXITS, refusals.LEAVES)


@dataclass
class Run:
    """What a run did. It has a ``term`` or an ``error``.

    ``escapes`` are obstacles that make a trace pointless. ``doubts`` matter once it has rules.
    """

    term: int | None = None
    error: Exception | None = None
    escapes: list[tuple[str, str]] = field(default_factory=list)
    doubts: list[tuple[str, str]] = field(default_factory=list)
    # The number of each operation's term, with its module and its name.
    steps: dict[int, tuple[str, str]] = field(default_factory=dict)
    # The code that was running when a size was read, with its global variables.
    size_readers: dict[Any, dict[str, Any]] = field(default_factory=dict)
    size_reads: set[tuple[Any, int]] = field(default_factory=set)
    scripted: bool = False


def watch(model: nn.Module, inputs: Tensor, terms: Terms, mode: AbstractContextManager[Any]) -> Run:
    """Run the model on a copy of ``inputs``, while its code sees autograd in ``mode``."""
    inputs = inputs.clone()
    watcher = _Watcher(model, inputs, terms)
    run = watcher.run
    try:
        with mode, capturing(tracing=False), watcher.recorder, watcher:
            returned = model(inputs.clone())
    except Exception as error:
        if is_out_of_memory(error) and len(inputs) <= 2:
            raise
        run.error = error
    else:
        outputs = output_tensor(returned)
        watcher.read([outputs])
        run.term = watcher.recorder.term_of(outputs)
    if watcher.recorder.fault:
        raise watcher.recorder.fault
    if run.error is None:
        run.doubts += [(place, refusals.SWALLOWS) for _, place in watcher.failures if place]
    return run


class _Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module, inputs: Tensor, terms: Terms) -> None:
        super().__init__()
        self.run, self.aliases = Run(), Aliases()
        self.recorder = Recorder(terms, inputs, self._escape)
        self.failures: list[tuple[Exception, str]] = []
        self._names = {id(module): name for name, module in model.named_modules()}
        self._steps = self._writes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._follow(func, args, kwargs or {})
        except Exception as error:
            if not any(error is each for each, _ in self.failures):
                self.recorder.fault = error
            raise

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, operands = call_name(func), tensors_in(kwargs.get("out"), args, kwargs)
        varies = any(map(self.recorder.varies, operands))
        self._catch_up()
        if varies and name in SIZE_READS:
            for frame in _model_frames():
                self.run.size_readers[frame.f_code] = frame.f_globals
                self.run.size_reads.add((frame.f_code, frame.f_lineno))
        if varies and name == "requires_grad":
            return torch.is_grad_enabled()
        if varies and name == "set data":
            self._escape(refusals.REBINDS.format(name="an assignment to .data"))
        try:
            result = (_run if operands else _make)(func, args, kwargs)
        except Exception as error:
            self.failures.append((error, self._place() if varies else ""))
            raise
        finally:
            written, self._writes = self.recorder.writes[self._writes :], len(self.recorder.writes)
            self._note_steps()
        gives_tensors = bool(tensors_in(result))
        if name in HARMLESS_READS and not gives_tensors:
            return result
        if varies and not (gives_tensors or result is None or result is NotImplemented):
            self._escape(READS.get(name, refusals.READS_VALUES).format(name=name))
        if varies and name in ("apply", "map", "map2", "deepcopy", "base"):
            self._escape(refusals.READS_VALUES)
        if not (name.endswith("_like") or name.startswith("new_")):
            self.read(operands[:1] if name in ("to", "type_as") or "_as" in name else operands)
        return self.aliases.follow(name, operands, written, result)

    def read(self, tensors: list[Tensor]) -> None:
        self._catch_up()
        if call := self.aliases.doubt(tensors):
            self.run.doubts.append((self._place(), refusals.VIEW_OR_COPY.format(name=call)))

    def _catch_up(self) -> None:
        """TorchScript and extensions reach the dispatcher without a call that we can see."""
        recorder = self.recorder
        self.run.scripted |= len(recorder.steps) > self._steps
        if any(each in recorder.contents for each in recorder.writes[self._writes :]):
            self.run.doubts.append((self._place(), refusals.SCRIPT_WRITES))
        self._writes = len(recorder.writes)
        self._note_steps()

    def _note_steps(self) -> None:
        for term, name, may_fail in self.recorder.steps[self._steps :]:
            self.run.steps[term] = self._place(), name
            if may_fail and _is_in_try():
                self.run.doubts.append((self._place(), refusals.MAY_FAIL.format(name=name)))
        self._steps = len(self.recorder.steps)

    def _escape(self, reason: str) -> None:
        self.run.escapes.append((self._place(), reason))

    def _place(self) -> str:
        for frame in _frames():
            if frame.f_code is nn.Module._call_impl.__code__:
                return self._names.get(id(frame.f_locals["self"])) or FORWARD
        return FORWARD


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make the call without autograd, which would change the kernels that PyTorch picks."""
    with torch.inference_mode(False), torch.no_grad():
        if func is F.linear and args and args[0].ndim == 1:
            # After squeeze() on one example. Some versions of PyTorch use other kernels for it.
            return func(args[0][None], *args[1:], **kwargs)[0]
        return func(*args, **kwargs)


def _make(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call without tensors, which may switch autograd. ``_run`` may write to its result."""
    result = func(*args, **kwargs)
    is_locked = isinstance(result, Tensor) and result.is_inference()
    return _run(torch.clone, (result,), {}) if is_locked else result


def _frames() -> Iterator[FrameType]:
    """Yield the running frames, from the innermost up to the watched call."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not watch.__code__:
        yield frame
        frame = frame.f_back


def _model_frames() -> Iterator[FrameType]:
    for frame in _frames():
        module = frame.f_globals.get("__name__", "")
        if package_of(module) != "torch" and not module.startswith("margrave.graph"):
            yield frame


def _is_in_try() -> bool:
    """Tell whether the model's code would get to handle an error raised now."""
    return any(
        entry.start <= frame.f_lasti < entry.end
        for frame in _model_frames()
        for entry in dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    )
