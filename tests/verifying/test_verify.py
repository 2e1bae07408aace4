"""`margrave verify`, on a regression model whose range is known."""

import math
import subprocess
import sys
from fractions import Fraction

import numpy as np
import onnx
import pytest
import torch
from vnnlib_files import tent, write_property

from margrave.cli import verify as command
from margrave.core.errors import UnboundedError
from margrave.verifying import witnesses
from margrave.verifying.deciding import decide


@pytest.fixture
def model(tmp_path):
    return tent(tmp_path / "tent.onnx")


def test_a_true_property_is_proved_twice_into_the_same_file(margrave, model, tmp_path):
    # Neither output keeps to its side throughout, but they never cross together.
    path = write_property(tmp_path, "(or (>= Y_0 1.01) (and (>= Y_0 0.6) (>= Y_1 0.5)))")
    assert margrave("verify", model, path, "--out", "r.txt").output.startswith("unsat\n")
    found = margrave("verify", model, path, "--out", "r.txt", "--json").json
    assert (found["result"], found["witness"]) == ("unsat", None)
    assert (tmp_path / "r.txt").read_text() == "unsat\n"


def test_a_witness_lies_in_the_second_box_and_is_written_with_its_outputs(
    margrave, model, tmp_path
):
    boxes = "(or (<= 0.9 X_0 1) (<= 0.1 X_0 0.3))"
    path = write_property(tmp_path, f"(and {boxes} (>= Y_0 0.89999))")
    found = margrave("verify", model, path, "--out", "r.txt", "--json").json
    (a, b), (height, _) = found["witness"], found["outputs"]
    assert found["result"] == "sat" and Fraction(a) >= Fraction("0.1") and np.float32(a) == a
    assert height == pytest.approx(1 - abs(a) - abs(b)) and height >= 0.89999
    lines = (tmp_path / "r.txt").read_text().splitlines()
    assert lines == ["sat", f"((X_0 {a})", f" (X_1 {b})", f" (Y_0 {height})", f" (Y_1 {a}))"]


def test_a_false_property_is_not_proved_without_attacks_or_confirmation(
    model, tmp_path, monkeypatch
):
    path = write_property(tmp_path, "(>= Y_0 0.9999)")
    assert decide(model, path, 100, attacks=False).result == "unknown"
    monkeypatch.setattr(witnesses.Runtime, "__call__", lambda self, x: torch.zeros(2))
    monkeypatch.setattr("margrave.verifying.deciding.check_agreement", lambda *_: None)
    assert decide(model, path, 10).result == "unknown"


def test_a_point_that_no_float_can_hold_is_neither_proved_nor_a_witness(model, tmp_path):
    path = write_property(tmp_path, "(and (= X_0 0.1) (= X_1 0) (<= Y_1 0.1))")
    assert decide(model, path, math.inf).result == "unknown"


def test_an_output_is_taken_as_written_and_not_as_a_classifiers_scores(model, tmp_path):
    # Near the origin the first output is 1 with or without the normaliser, which keeps the order.
    proto = onnx.load(model)
    proto.graph.node[-1].output[0] = "raw"
    normaliser = onnx.helper.make_node("Normalizer", ["raw"], ["y"], domain="ai.onnx.ml", norm="L2")
    proto.graph.node.append(normaliser)
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(proto, model)
    # Only the normalised second output passes 0.6, at a = 1/2.
    path = write_property(tmp_path, "(and (<= -0.5 X_0 0.5) (= X_1 0) (>= Y_1 0.6))")
    with pytest.raises(UnboundedError) as refusal:
        decide(model, path, 10)
    assert "outputs differ" not in str(refusal.value)


def test_bad_requests_are_refused_and_nothing_is_replaced(margrave, model, tmp_path):
    path = write_property(tmp_path, "(>= Y_0 2)")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "wide.vnnlib").write_text(path.read_text() + "(declare-const Y_2 Real)")
    (tmp_path / "list.csv").write_text("onnx,vnnlib,timeout\n")
    for arguments, cause in [
        ([model], "Name a VNN-LIB property"),
        ([model, path, "--timeout", "nan"], "positive"),
        ([model, path, "--out", "notes.txt"], "replaces only"),
        ([model, "absent"], "Cannot read absent"),
        ([path, path], "cannot open"),
        ([model, "wide.vnnlib"], "2 inputs and 3 outputs"),
        (["list.csv"], "line 1"),
    ]:
        assert cause in margrave("verify", *arguments, code=2).error
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_list_goes_on_after_a_refusal(margrave, model, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "before", lambda deadline, work: work())
    write_property(tmp_path, "(>= Y_0 2)")
    (tmp_path / "list.csv").write_text("tent.onnx,list.csv,5\n\ntent.onnx,p.vnnlib,5\n")
    found = margrave("verify", "list.csv", "--json", code=2)
    assert [each["result"] for each in found.json["instances"]] == ["error", "unsat"]
    assert "Decided 1 of 2" in found.error


def test_a_timeout_is_reported_by_a_process_that_never_loads_torch(model, tmp_path):
    path, out = write_property(tmp_path, "(>= Y_0 2)"), tmp_path / "r.txt"
    arguments = ["verify", model, path, "--timeout", "0.01", "--out", out]
    script = (
        "import atexit, sys; from margrave.cli.main import main;"
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.endswith("False\n")
    assert out.read_text() == "timeout\n"
