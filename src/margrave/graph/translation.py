"""Turn a traced program into a graph, or into one refusal that lists every obstacle."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from margrave.graph import refusals
from margrave.graph.folding import folded
from margrave.graph.frozen import Graph, pruned
from margrave.graph.nodes import descendants, has_tag, name_of, named_arguments, place_of
from margrave.graph.operators import Input, Softmax
from margrave.graph.rules.activations import along
from margrave.graph.rules.arithmetic import affine
from margrave.graph.rules.calls import Call, rule_for
from margrave.graph.rules.gates import Idiom
from margrave.graph.rules.idioms import recognise
from margrave.graph.rules.pooling import norm_pool
from margrave.graph.signals import EXAMPLES, Builder, Mixing, Refusal, Signal
from margrave.graph.tracing import result_of, stored_values

SCALAR_READS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
RANDOM_ONLY_IN_TRAINING = ("dropout", "rrelu", "attention")


def translate(
    program: ExportedProgram,
    input_shape: tuple[int, ...],
    dtype: torch.dtype,
    constants: dict[fx.Node, Any] | None = None,
) -> Graph:
    """Return the graph of a pure program. ``constants`` receives the weights that it computes."""
    with torch.no_grad():
        translation = _Translation(program, input_shape, dtype)
        return folded(translation.run({} if constants is None else constants))


class _Translation:
    """Runs the program: on real values where they do not depend on the input, else on signals."""

    def __init__(self, program: ExportedProgram, shape: tuple[int, ...], dtype: torch.dtype):
        self.program, self.shape = program, shape
        self.builder = Builder(shape, dtype)
        self.values = stored_values(program)
        self.inputs = program.graph.find_nodes(op="placeholder")[-1]
        self.values[self.inputs] = self.builder.batch_first(0, shape)
        self.varying = descendants(self.inputs, without="sym_size")
        self.obstacles: list[tuple[str, str]] = []

    def run(self, constants: dict[fx.Node, Any]) -> Graph:
        nodes, output = list(self.program.graph.nodes), result_of(self.program)
        # A read may steer Python code even when no operation uses its result.
        reads = [node for node in nodes if node in self.varying and name_of(node) in SCALAR_READS]
        refusals.refuse([(place_of(node), refusals.READS_VALUES) for node in reads])
        idioms, last_use = self._plan(nodes, output)
        sized = descendants(self.inputs)
        for node in nodes:
            if node in last_use and node not in self.values:
                self.values[node] = self._visit(node, idioms.get(node))
                if node not in sized and not sized.isdisjoint(node.users):
                    constants[node] = self.values[node]
                for source in [each for each in self.values if last_use.get(each) is node]:
                    del self.values[source]
        refusals.refuse(self.obstacles)
        return self._finish(self.values[output])

    def _plan(
        self, nodes: list[fx.Node], output: fx.Node
    ) -> tuple[dict[fx.Node, Idiom], dict[fx.Node, fx.Node]]:
        """Find the idioms, and for each node that the output needs, its last reader."""
        idioms, last_use = {}, {output: nodes[-1]}
        for node in reversed(nodes):
            if node not in last_use:
                continue
            sources = node.all_input_nodes
            if node in self.varying and (idiom := recognise(node, self._number)):
                idioms[node] = idiom
                settings = idiom.average.all_input_nodes[1:] if idiom.average else []
                sources = [idiom.source, *settings]
            for source in sources:
                last_use.setdefault(source, node)
        return idioms, last_use

    def _number(self, argument: Any) -> float | None:
        """Return the value of a Python number, or of a fixed tensor with one entry."""
        if not isinstance(argument, fx.Node):
            return argument if isinstance(argument, int | float) else None
        traced = argument.meta.get("val")
        if argument in self.varying or not isinstance(traced, Tensor) or set(_sides(traced)) - {1}:
            return None
        value = self._fixed(argument)
        return None if value is None or value.is_complex() else float(value)

    def _fixed(self, node: fx.Node) -> Any:
        """Compute a value from numbers and weights alone, or return None."""
        if node in self.varying or has_tag(node.target, torch.Tag.nondeterministic_seeded):
            return None
        if node in self.values:
            return self.values[node]
        known = {source: self._fixed(source) for source in node.all_input_nodes}
        if any(value is None for value in known.values()):
            return None
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _visit(self, node: fx.Node, idiom: Idiom | None) -> Any:
        self.builder.name = place_of(node)
        try:
            return self._idiom(idiom) if idiom else self._operation(node)
        except Refusal as refused:
            # After a first obstacle the layout of the batch is a guess.
            if not (isinstance(refused, Mixing) and self.obstacles):
                self.obstacles.append((place_of(node), str(refused)))
        except Exception:
            # A rule may trip over the stand-in for an earlier obstacle. Any other error is ours.
            if not self.obstacles:
                raise
        return tree_map_only(Tensor, self._stand_in, node.meta.get("val"))

    def _operation(self, node: fx.Node) -> Any:
        args, kwargs = self._given(node.args, node.kwargs)
        name, target = name_of(node), node.target
        assert callable(target)
        if target is operator.getitem:
            if args[0] is None or args[0][args[1]] is None:
                raise Refusal("uses positions that are computed from the input, so it can jump")
            return args[0][args[1]]
        varies = any(isinstance(each, Signal) for each in tree_leaves((args, kwargs)))
        if has_tag(target, torch.Tag.nondeterministic_seeded) and not (
            varies and any(word in name for word in RANDOM_ONLY_IN_TRAINING)
        ):
            given = self._call(node, args, kwargs).arguments
            if given.get("train", given.get("training", True)):
                raise Refusal(refusals.RANDOM)
        if not varies:
            return target(*args, **kwargs)
        call, result = self._call(node, args, kwargs), node.meta.get("val")
        if isinstance(result, Tensor) and 0 in _sides(result):
            return Signal(torch.zeros(_sides(result), dtype=torch.long))
        result = _apply_rule(call)
        if isinstance(tree_leaves(result)[0], Signal):
            self._check_type(call.dtype)
        return result

    def _given(self, args: Any, kwargs: Any) -> Any:
        return fx.node.map_arg((args, kwargs), self.values.__getitem__)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Call:
        arguments = named_arguments(node.target, args, kwargs)
        result = next(iter(tree_leaves(node.meta.get("val"))), None)
        kind = (result.dtype, result.device) if isinstance(result, Tensor) else (None, None)
        assert callable(node.target)
        return Call(self.builder, name_of(node), node.target, arguments, *kind)

    def _check_type(self, dtype: torch.dtype | None) -> None:
        if dtype is None or not dtype.is_floating_point:
            raise Refusal(f"casts values that depend on the input to {dtype}, so they can jump")
        if torch.finfo(dtype).eps > max(torch.finfo(self.builder.dtype).eps, 2**-23):
            raise Refusal(f"rounds to {dtype}, coarser than the model's weights; remove the cast")

    def _idiom(self, idiom: Idiom) -> Signal:
        source = self.values[idiom.source]
        if not isinstance(source, Signal):
            raise Refusal("combines constants in a way that has no rule; compute them beforehand")
        if not source.labels.numel():
            return source
        if idiom.curve:
            scaled = affine(self.builder, source, idiom.inner, drift=idiom.drift)
            bent = self.builder.each_entry(scaled, idiom.curve)
            return affine(self.builder, bent, idiom.factor, drift=idiom.drift)
        if idiom.softmax:
            call = self._call(
                idiom.softmax, (source, *idiom.softmax.args[1:]), idiom.softmax.kwargs
            )
            return along(call, Softmax(source.shape[call["dim"]], "log" not in call.name))
        assert idiom.average
        args, kwargs = self._given(idiom.average.args[1:], idiom.average.kwargs)
        call = self._call(idiom.average, (source, *args), kwargs)
        if idiom.power > 1:
            return norm_pool(call, idiom.power, idiom.factor)
        return affine(self.builder, _apply_rule(call), idiom.factor)

    def _stand_in(self, like: Tensor) -> Signal:
        """Return a signal in place of a refused result, so that more obstacles can be found."""
        shape = _sides(like)
        half = max(1, -(-torch.Size(shape).numel() // EXAMPLES))
        labels = self.builder.batch_first(self.builder.add(Input(), size=half), (half,)).labels
        return Signal(labels.flatten()[: torch.Size(shape).numel()].view(shape))

    def _finish(self, result: Any) -> Graph:
        builder = self.builder
        labels = builder.label(result)
        try:
            if labels.shape[:1] != (EXAMPLES,):
                raise Mixing
            output = builder.read(labels, torch.tensor([False, True]))
        except Refusal as refused:
            raise refusals.refusal([("the output", str(refused))]) from None
        nodes = pruned(builder.nodes, output)
        return Graph(nodes, self.shape, tuple(labels.shape[1:]))


def _apply_rule(call: Call) -> Any:
    if rule := rule_for(call.name):
        return rule(call)
    if call.dtype is torch.bool:
        raise Refusal("compares values that depend on the input, so it can jump")
    raise Refusal(refusals.reason(call.name or str(call.target)))


def _sides(traced: Any) -> list[int]:
    """Return a traced tensor's shape. A side that depends on its values counts as 1."""
    sides = (side if isinstance(side, int) else side.node.hint for side in traced.shape)
    return [1 if side is None else int(side) for side in sides]
