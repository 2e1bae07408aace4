"""Obtain a program that is what the model runs, for every input and batch size, or refuse.

1. Real runs show that no value of the input reaches Python, and that nothing is remembered. So
   the model's path through its code depends on the batch size and autograd's mode alone.
2. A symbolic trace shows which batch sizes share a path. Each other path is traced too.
3. The traced program is run on real tensors, and must give the same term as the model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from margrave.core.caching import fresh_weights
from margrave.core.evaluation import explaining_failure
from margrave.graph import refusals, state
from margrave.graph.batches import check_batches, untried_size
from margrave.graph.nodes import FORWARD, name_of, upstream
from margrave.graph.refusals import refuse
from margrave.graph.signals import EXAMPLES
from margrave.graph.symbolic import Trace, symbolic_trace
from margrave.graph.terms import Recorder, Terms
from margrave.graph.tracing import first_line, is_pure, stored_values, untraceable
from margrave.graph.watching import Run, watch

MOST_PATHS = 6
# A path that only a larger batch takes is not tried.
MOST_ENTRIES = 2**25
MODES: dict[str, Callable[[], Any]] = {
    "": torch.no_grad,
    " with gradients on": torch.enable_grad,
    " in inference mode": torch.inference_mode,
}
ADVICE = "make it one function of each example"


@contextmanager
def witnessed(model: nn.Module, examples: Tensor) -> Iterator["Witness"]:
    """Watch and trace the model. Inside the block, its counters and logs are set aside."""
    # Compiled code and TorchScript's optimiser would hide operations, or change them between runs.
    with (
        fresh_weights(),
        torch.compiler.set_stance("force_eager"),
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
    ):
        refuse(list(_hidden_in_scripts(model)))
        witness = Witness(model, examples)
        witness.watch("")
        before, draws = state.slots_of(model, witness.terms), state.random_states()
        witness.watch(" with gradients on")
        slots = state.slots_of(model, witness.terms)
        if state.random_states() != draws:
            raise refusals.refusal([(FORWARD, refusals.RANDOM)])
        changed = state.changes(before, slots)
        with state.write_only(changed) as stand_ins:
            if changed:
                witness.watch("", stand_ins)
            if not any(run.scripted for _, _, run in witness.runs):
                witness.watch(" in inference mode")
            yield witness


class Witness:
    """The real runs of one model, and the traces that must agree with them."""

    def __init__(self, model: nn.Module, examples: Tensor) -> None:
        self.model, self.examples, self.terms = model, examples, Terms()
        self.runs: list[tuple[int, str, Run]] = []
        self.paths: list[Trace] = []
        # The values of the program's nodes that do not depend on the input.
        self.constants: dict[fx.Node, Any] = {}

    def watch(self, mode: str, stand_ins: dict[str, state.WriteOnly] | None = None) -> None:
        """Run the model on one example, which a symbolic trace leaves out, and on two."""
        stand_ins = stand_ins or {}
        for size in (EXAMPLES, 1):
            run = self._run(size, mode)
            earlier = next(each for n, _, each in self.runs if n == size)
            read = [name for name, each in stand_ins.items() if each.was_read]
            if run.error and not earlier.error:
                read = read or list(stand_ins)
            refuse([(name, refusals.KEEPS_STATE) for name in read])
            if run.error and size == EXAMPLES:
                if mode:
                    raise refusals.refusal([(FORWARD, f"fails{mode}: {first_line(run.error)}")])
                with explaining_failure(self.model, self.examples):
                    raise run.error

    def program(self) -> ExportedProgram:
        """Return the model's trace for two examples, in-place writes and all."""
        trace = self._trace(EXAMPLES)
        if trace.program is None:
            assert trace.error
            raise untraceable(self.model, trace.error) from trace.error
        return trace.program

    def confirm(self, pure: ExportedProgram) -> None:
        """Refuse the model unless every path through its code gives the program's term.

        ``pure`` is that program without its in-place writes.
        """
        program = self.paths[0].program
        assert program
        refuse([doubt for _, _, run in self.runs for doubt in run.doubts])
        check_batches(pure)
        # view() fails on some memory layouts, and a model that catches that takes another path.
        # With all axes reversed, none can be merged. Channels last also survives convolutions.
        backwards = list(reversed(range(self.examples.ndim)))
        layouts = [self.examples.permute(backwards).contiguous().permute(backwards)]
        if self.examples.ndim > 2:
            layouts.append(self.examples.movedim(1, -1).contiguous().movedim(-1, 1))
        for inputs in layouts:
            refuse(watch(self.model, inputs, self.terms, torch.no_grad()).doubts)
        while size := self._untried_size():
            run, trace = self._run(size, ""), self._trace(size)
            refuse(run.doubts)
            # A path on which the model raises an error gives no answer to certify.
            both_fail = run.error is not None and type(run.error) is type(trace.error)
            same = trace.program and trace.program.graph_module.code == program.graph_module.code
            if not (both_fail or same):
                refuse([(FORWARD, _differs(f"at batch size {size}"))])
        replays = {
            size: self._replay(program, size)
            for size in {n for n, _, run in self.runs if not run.error}
        }
        reads = {size: run.size_reads for size, mode, run in self.runs if not mode}
        for size, mode, run in self.runs:
            if run.error:
                continue
            term, steps = replays[size]
            when = f"at batch size {size}{mode}"
            if run.term != term:
                strange = (place for step, place in run.steps.items() if step not in steps)
                place, name = next(strange, (FORWARD, ""))
                refuse([(place, _differs(f"{when}, from {name} on" if name else when))])
            if not run.size_reads <= reads[size]:
                refuse([(FORWARD, f"reads sizes only{mode}, so it may differ from its trace")])

    def _batch(self, size: int) -> Tensor:
        if size <= EXAMPLES:
            return self.examples[:size]
        return self.examples[:1].expand(size, *self.examples.shape[1:]).contiguous()

    def _run(self, size: int, mode: str) -> Run:
        run = watch(self.model, self._batch(size), self.terms, MODES[mode]())
        self.runs.append((size, mode, run))
        refuse(run.escapes)
        return run

    def _trace(self, size: int) -> Trace:
        readers = {code: names for *_, run in self.runs for code, names in run.size_readers.items()}
        with state.restored(self.model):
            trace = symbolic_trace(self.model, self._batch(size).clone(), readers)
        self.paths.append(trace)
        if trace.hidden:
            refuse([(FORWARD, f"{refusals.SWALLOWS} ({first_line(trace.hidden)})")])
        return trace

    def _untried_size(self) -> int | None:
        size = untried_size([trace.conditions for trace in self.paths])
        if size and (
            len(self.paths) == MOST_PATHS or size * self.examples[0].numel() > MOST_ENTRIES
        ):
            refuse([(FORWARD, f"branches on the batch size, and may differ at {size}; {ADVICE}")])
        return size

    def _replay(self, program: ExportedProgram, size: int) -> tuple[int | None, set[int]]:
        """Run the program on real tensors. Return its term, and those of its operations."""
        inputs = self._batch(size).clone()
        recorder = Recorder(self.terms, inputs, lambda _: None)
        replay = _Replay(program, self.constants if is_pure(program) else {})
        with recorder:
            output = replay.on(inputs)
        return recorder.term_of(output), {step for step, *_ in recorder.steps}


class _Replay(fx.Interpreter):
    def __init__(self, program: ExportedProgram, constants: dict[fx.Node, Any]) -> None:
        super().__init__(program.graph_module)
        self.program, self.constants = program, constants
        self.extra_traceback = False

    def on(self, inputs: Tensor) -> Tensor:
        stored = stored_values(self.program)
        given = {node: stored.get(node, inputs) for node in self.graph.find_nodes(op="placeholder")}
        # What the translation has computed need not be computed again, nor what led to it.
        needed = upstream(
            self.graph.output_node(), lambda n: () if n in self.constants else n.all_input_nodes
        )
        skipped = set(self.graph.nodes).difference(needed) if is_pure(self.program) else ()
        known = dict.fromkeys(skipped) | given | self.constants
        return self.run(initial_env=known, enable_io_processing=False)[-1]

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if name_of(node).rstrip("_") == "squeeze":
            # On one example squeeze() drops the batch axis too. The graph keeps it, so this must.
            for axis, side in enumerate(node.meta["val"].shape):
                if result.ndim < node.meta["val"].ndim and not isinstance(side, int):
                    result = result.unsqueeze(axis)
        return result


def _hidden_in_scripts(model: nn.Module) -> Iterator[tuple[str, str]]:
    """TorchScript keeps its attributes, and asks about layouts, where no watcher looks."""
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            code = str(module.inlined_graph) if module._c._has_method("forward") else ""
            if any(word in code for word in ("prim::SetAttr", "::is_contiguous", "::stride")):
                yield name or FORWARD, refusals.SCRIPT_HIDES


def _differs(when: str) -> str:
    return f"runs operations that differ from its trace {when}; {ADVICE}"
