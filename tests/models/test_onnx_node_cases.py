"""The onnx package's own cases: each gives the right value and type, or a refusal by name."""

import collections
import inspect
import warnings
from typing import Literal, get_origin

import numpy as np
import pytest
import torch
from onnx_files import onnx

from margrave.core.errors import InputError
from margrave.models.foreign.onnx.network import Network
from margrave.models.foreign.onnx.nodes import FOURIER, check_form, kind_of, nodes_of, opsets_of
from margrave.models.foreign.onnx.table import OPERATORS, TYPES


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_plain(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.name in TYPES.values()


def computed(case, given, output):
    """Take the first input at run time, and the others as the file's constants."""
    graph, opsets = case.model.graph, opsets_of(case.model)
    nodes, stored = nodes_of(graph, output)
    source, *others = (each.name for each in graph.input)
    stored |= dict(zip(others, map(np.asarray, given[1:]), strict=True))
    network = Network(nodes, stored, source, output, opsets.get("", 0))
    for node in nodes:
        check_form(node, opsets)
    return network(torch.tensor(given[0]), lambda *_: None).numpy()


def outcome(case):
    given, expected = ([as_array(value) for value in each] for each in case.data_sets[0])
    if not given or not is_plain(given[0]) or not all(hasattr(v, "dtype") for v in given):
        return "not an input that a model can have"
    for output, right in zip(case.model.graph.output, expected, strict=True):
        try:
            ours = computed(case, given, output.name)
        except InputError as error:
            kinds = {kind_of(node) for node in case.model.graph.node}
            named = any(kind in str(error) for kind in kinds) or "does not depend" in str(error)
            return "refused" if named else f"refused without a name: {error}"
        if (ours.shape, ours.dtype) != (right.shape, right.dtype):
            return f"{ours.dtype}{ours.shape} for {right.dtype}{right.shape}"
        # The cases' own tolerances assume the reference's order of rounding in float16.
        atol = 2e-3 if ours.dtype == np.float16 else max(case.atol, 1e-6)
        if not np.allclose(ours, right, 2 * case.rtol, atol, equal_nan=True):
            return "wrong values"
    return "right"


@pytest.fixture(scope="module")
def outcomes():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return {case.name: outcome(case) for case in collect_testcases(None)}


def test_no_case_is_misread(outcomes):
    fine = ("right", "refused", "not an input that a model can have")
    assert {name: result for name, result in outcomes.items() if result not in fine} == {}


def test_most_cases_are_read(outcomes):
    counts = collections.Counter(outcomes.values())
    # Each release of onnx brings more cases.
    least = 1200 if onnx.defs.onnx_opset_version() >= 29 else 700
    assert counts["right"] >= least, counts


@pytest.mark.parametrize(
    "family",
    ["argmax", "gathernd", "gather_elements", "gru", "lstm", "rnn", "reduce_prod", "scatter"],
)
def test_whole_families_are_read(outcomes, family):
    chosen = (name for name in outcomes if name.startswith(f"test_{family}"))
    results = {outcomes[name] for name in chosen if "mean_integer" not in name}
    assert results == {"right"}


def test_every_attribute_of_text_lists_its_values():
    """An operator that took any text would take an unknown value for one that it knows."""
    free = {
        (name, parameter.name)
        for name, function in OPERATORS.items()
        for parameter in inspect.signature(function).parameters.values()
        if parameter.annotation is str
        or (isinstance(parameter.default, str) and get_origin(parameter.annotation) is not Literal)
    }
    assert free == {("Einsum", "equation"), (FOURIER, "kind")}
