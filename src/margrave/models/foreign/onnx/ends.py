"""The two ends of an ONNX graph: its one input, and the scores whose largest is its answer."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from margrave.core.errors import InputError
from margrave.core.extras import require
from margrave.models.foreign.onnx.network import MEASURES, refuse_unknown
from margrave.models.foreign.onnx.nodes import attributes_of, constant_of, kind_of, nodes_of
from margrave.models.foreign.onnx.table import FLOAT_TYPES, ML, TYPES

BYTES = 2
# These pass on the entries of their first input unchanged.
MOVES = {"Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
MOVES |= {"Unsqueeze", f"{ML}.ArrayFeatureExtractor"}
RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
SQUASHES = ("Softmax", "LogSoftmax", "Sigmoid")
LINEAR_CLASSIFIER, ZIP_MAP = f"{ML}.LinearClassifier", f"{ML}.ZipMap"


def the_input(graph: Any) -> Any:
    stored = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in stored]
    names = ", ".join(each.name for each in inputs) or "none"
    kinds = [each.type.tensor_type.elem_type for each in inputs]
    if kinds and all(TYPES.get(kind) in ("int32", "int64") for kind in kinds):
        raise InputError(
            f"It takes whole numbers ({names}), such as tokens. They have no small changes to "
            "attack or to certify against. Export the part of the model that takes floats."
        )
    if len(inputs) != 1:
        raise InputError(
            f"It has {len(inputs)} inputs ({names}), and margrave judges a model with one. "
            "Export it with one input that holds all the features."
        )
    if kinds[0] not in (*FLOAT_TYPES, BYTES):
        kind = require("onnx", "onnx").TensorProto.DataType.Name(kinds[0]).lower()
        raise InputError(f"Its input {names} is of type {kind}, but must be floats or uint8.")
    if len(inputs[0].type.tensor_type.shape.dim) < 2:
        raise InputError("Its input must have a batch axis and at least one more.")
    return inputs[0]


def widen_bytes(graph: Any, source: Any) -> None:
    """Let an input of uint8 take floats. That changes nothing if bytes are only moved and cast."""
    carriers = {source.name}
    for node in graph.node:
        if carriers.isdisjoint(node.input) or (kind := kind_of(node)) in MEASURES:
            continue
        if kind in MOVES and carriers.isdisjoint(node.input[1:]):
            carriers.update(node.output)
        elif kind != "Cast" or attributes_of(node).get("to") not in FLOAT_TYPES:
            raise InputError(
                f"Its node {node.name or node.output[0]} ({kind}) computes on uint8 values, which "
                "have no gradients. Export it with the cast to floats first."
            )
    source.type.tensor_type.elem_type = 1
    graph.ClearField("value_info")


def skip_imputers(graph: Any, source: Any) -> None:
    """Drop what fills the NaNs of the input. margrave judges finite inputs only."""
    finite = {source.name}
    for node in graph.node:
        kind = kind_of(node)
        if not node.input or not finite.issuperset(node.input[: None if kind == "Concat" else 1]):
            continue
        if kind == f"{ML}.Imputer" and math.isnan(
            attributes_of(node).get("replaced_value_float", 0)
        ):
            node.op_type, node.domain, kind = "Identity", "", "Identity"
            node.ClearField("attribute")
        if kind in (*MOVES, "Concat", "Cast"):
            finite.update(node.output)


@dataclass(frozen=True)
class Scores:
    """The value to judge, the value before its final softmax or sigmoid, and the classes."""

    name: str
    unsquashed: str
    classes: tuple[str, ...] | None
    guessed_among: tuple[str, ...] = ()


class Head:
    """Reads a graph backwards from its outputs, and may add nodes to it."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.makers = {name: node for node in graph.node for name in node.output if name}
        self.stored = {each.name: each for each in graph.initializer}

    def scores(self, as_written: bool = False) -> Scores:
        """Take the output "logits", or else what a label is chosen by, or the first floats.

        Only the order of the scores is kept, unless the first output is wanted ``as_written``.
        """
        outputs = {each.name: each.type.tensor_type.elem_type for each in self.graph.output}
        floats = [name for name, kind in outputs.items() if kind in FLOAT_TYPES]
        tables = [node for name in outputs if (node := self._maker(name, ZIP_MAP))]
        labels = [found for name in outputs if (found := self._behind_label(name))]
        if floats or tables:  # Then a bare ArgMax may as well be of something else.
            labels = [(name, classes) for name, classes in labels if classes or name in floats]
        among: tuple[str, ...] = ()
        if as_written:
            name, classes = self.graph.output[0].name, None
        elif "logits" in floats:
            name, classes = "logits", None
        elif len(labels) == 1:
            name, classes = labels[0]
        elif tables:
            name, classes = tables[0].input[0], _class_labels(tables[0])
        elif floats:
            name, classes, among = floats[0], None, tuple(floats)
        else:
            refuse_unknown([node for each in outputs for node in nodes_of(self.graph, each)[0]])
            raise InputError("It has no output of floats to take as the scores of its classes.")
        if name != "logits" and not as_written:
            classes = classes or self._linear_classes(name)
            name = self._plainest(name)
        unsquashed = name
        while node := self._maker(unsquashed, *SQUASHES, *RESHAPES, "Cast", "Log"):
            unsquashed = node.input[0]
        return Scores(name, unsquashed, classes, among if len(among) > 1 else ())

    def _maker(self, name: str, *kinds: str) -> Any:
        node = self.makers.get(name)
        return node if node is not None and node.input and kind_of(node) in kinds else None

    def _constant(self, name: str) -> np.ndarray | None:
        onnx = require("onnx", "onnx")
        tensors = [self.stored[name]] if name in self.stored else []
        tensors += [each.t for each in getattr(self.makers.get(name), "attribute", ())]
        if any(map(onnx.external_data_helper.uses_external_data, tensors)):
            return None
        if name in self.stored:
            return onnx.numpy_helper.to_array(self.stored[name])
        return constant_of(self.makers[name]) if name in self.makers else None

    def _is(self, name: str, number: float) -> bool:
        value = self._constant(name)
        return value is not None and value.size == 1 and value.ndim <= 2 and value.item() == number

    def _behind_label(self, name: str) -> tuple[str, tuple[str, ...] | None] | None:
        """Return the scores whose largest gives the label ``name``, and the labels' names."""
        classes = None
        while node := self._maker(name, *RESHAPES, "Cast", "Gather", f"{ML}.ArrayFeatureExtractor"):
            if kind_of(node) in (*RESHAPES, "Cast"):
                name = node.input[0]
            elif classes is None and (table := self._constant(node.input[0])) is not None:
                name, classes = node.input[1], tuple(map(_label, table.ravel().tolist()))
            else:
                return None
        if (node := self._maker(name, "ArgMax")) and attributes_of(node).get("axis") in (1, -1):
            return node.input[0], classes
        if (node := self._maker(name, LINEAR_CLASSIFIER)) and name == node.output[0]:
            return None if classes else (node.output[1], _class_labels(node))
        return None

    def _linear_classes(self, name: str) -> tuple[str, ...] | None:
        while node := self._maker(name, "Identity", f"{ML}.Normalizer"):
            name = node.input[0]
        return _class_labels(node) if (node := self._maker(name, LINEAR_CLASSIFIER)) else None

    def _plainest(self, name: str) -> str:
        """Go back past scikit-learn's ways to make probabilities, which keep the scores' order."""
        if node := self._maker(name, "Identity"):
            return self._plainest(node.input[0])
        node = self._maker(name, f"{ML}.Normalizer")
        if node and attributes_of(node).get("norm") in ("L1", "L2"):
            return self._plainest(node.input[0])
        node = self._maker(name, LINEAR_CLASSIFIER)
        if node and attributes_of(node).get("post_transform") in ("SOFTMAX", "LOGISTIC"):
            raw = type(node)()
            raw.CopyFrom(node)
            next(each for each in raw.attribute if each.name == "post_transform").s = b"NONE"
            raw.output[:] = self._fresh("label"), self._fresh("scores")
            raw.name = raw.output[1]
            self.graph.node.append(raw)
            return raw.output[1]
        if logit := self._behind_complement(name):
            return self._added("Concat", [self._added("Neg", [logit]), logit], axis=1)
        if logits := self._behind_shares(name):
            return self._added("Sigmoid", [logits])
        return name

    def _behind_complement(self, name: str) -> str | None:
        """Return z, if the value is the pair (1 - sigmoid(z), sigmoid(z))."""
        pair = self._maker(name, "Concat")
        if not pair or len(pair.input) != 2 or attributes_of(pair).get("axis") not in (1, -1):
            return None
        rest, chance = self._maker(pair.input[0], "Sub"), self._maker(pair.input[1], "Sigmoid")
        matches = rest and chance and self._is(rest.input[0], 1) and rest.input[1] == pair.input[1]
        return chance.input[0] if matches else None

    def _behind_shares(self, name: str) -> str | None:
        """Return z, if the value is (p + e) / (s + k e), as SGDClassifier's are.

        Here p = 1 / (1 + exp(-z)), s is the sum of a row of p, e is 1 where s is 0, and k > 0.
        """
        try:
            above, below = self._operands(name, "Div")
            chances, empty = self._operands(above, "Add")
            total, filler = self._operands(below, "Add")
            also_empty, count = self._operands(filler, "Mul")
            (also_total,) = self._operands(empty, "Cast", "Not", "Cast")
            summed, *axes = self._operands(total, "ReduceSum")
            power, one = self._operands(chances, "Reciprocal", "Add")
            logits, sign = self._operands(power, "Exp", "Mul")
        except ValueError:
            return None
        how, classes = attributes_of(self.makers[total]), self._constant(count)
        by_row = self._is(axes[0], 1) if axes else how.get("axes") == [1]
        wired = (also_empty, also_total, summed) == (empty, total, chances)
        numbers = self._is(one, 1) and self._is(sign, -1) and classes is not None
        numbers = numbers and self._is(count, abs(classes.max()))  # type: ignore[union-attr]
        return logits if by_row and how.get("keepdims", 1) and wired and numbers else None

    def _operands(self, name: str, *kinds: str) -> list[str]:
        """Go back through nodes of these kinds by their first inputs; return the last's inputs."""
        inputs = [name]
        for kind in kinds:
            if not (node := self._maker(inputs[0], kind)):
                return []
            inputs = list(node.input)
        return inputs

    def _fresh(self, word: str) -> str:
        name = f"{word} {len(self.graph.node)}"
        return self._fresh(f"{word}'") if name in self.makers or name in self.stored else name

    def _added(self, kind: str, inputs: list[str], **attributes: Any) -> str:
        name = self._fresh(kind)
        node = require("onnx", "onnx").helper.make_node(kind, inputs, [name], **attributes)
        self.graph.node.append(node)
        self.makers[name] = node
        return name


def _class_labels(node: Any) -> tuple[str, ...] | None:
    lists = [each for key, each in attributes_of(node).items() if key.startswith("classlabels")]
    return next((tuple(map(_label, each)) for each in lists if each), None)


def _label(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.decode() if isinstance(value, bytes) else str(value)
