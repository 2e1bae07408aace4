"""The VNN-LIB reader: its forms, its refusals and its limits."""

import gzip
import random
import re
from fractions import Fraction

import pytest

from margrave.core.errors import InputError
from margrave.verifying import expressions
from margrave.verifying.vnnlib import read_vnnlib

DECLARED = "".join(f"(declare-const {name} Real) " for name in ("X_0", "X_1", "Y_0", "Y_1")) + "\n"
BOX = "(assert (<= -0.5 X_0 0.68)) (assert (>= X_1 (- 1))) (assert (<= X_1 1e0)) ; a (comment\n"
TWO_BOXES = """(assert (or (and (>= X_0 0) (<= X_0 0.1) (>= Y_0 Y_1) (<= Y_0 3.5))
    (and (>= X_0 0.5) (<= X_0 2) (> (+ (* 0.1 Y_0) (* Y_1 -0.25)) (/ 1 3)))))"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "p.vnnlib").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return read_vnnlib(tmp_path / "p.vnnlib")

    return read


@pytest.mark.parametrize("packed", [str.encode, lambda text: gzip.compress(text.encode())])
def test_a_union_of_boxes_is_read_exactly(read, packed):
    found = read(packed("(set-logic QF_LRA)\r\n" + DECLARED + BOX + TWO_BOXES + "(check-sat)"))
    first, second = found.cases
    assert (found.inputs, found.outputs) == (2, 2)
    assert (first.low, first.high) == ([0, -1], [Fraction(1, 10), 1])
    assert (second.low, second.high) == ([0.5, -1], [Fraction(68, 100), 1])
    assert first.is_counterexample([0, 0], [3.5, 3.5]) and not first.is_counterexample(
        [0, 0], [4, 0]
    )
    # The float 0.1 is above the decimal.
    assert not first.is_counterexample([0.1, 0], [0, 0])
    assert second.is_counterexample([0.5, 0], [6, 1]) and not second.is_counterexample(
        [0.5, 0], [5, 1]
    )


@pytest.mark.parametrize(
    ("formula", "meaning"),
    [
        ("(not (and (< Y_0 1) (>= Y_1 Y_0)))", lambda a, b: not (a < 1 and b >= a)),
        ("(not (= Y_0 Y_1))", lambda a, b: a != b),
        ("(= Y_0 (- 2 Y_1 1))", lambda a, b: a == 1 - b),
        ("(not (or false (<= 0 Y_0 Y_1)))", lambda a, b: not 0 <= a <= b),
        (
            "(and (or (> Y_0 1) (< Y_0 0)) (or (> Y_1 1) (< 2 1)))",
            lambda a, b: a not in (0, 1) and b > 1,
        ),
        ("(<= (* 2 (- Y_0) 3) (/ Y_1 -0.5))", lambda a, b: -6 * a <= -2 * b),
        ("true", lambda a, b: True),
    ],
)
def test_a_formula_means_what_python_says(read, formula, meaning):
    (case,) = read(f"{DECLARED}{BOX}(assert {formula})").cases
    grid = [(a, b) for a in range(-1, 4) for b in range(-1, 4)]
    assert [case.is_counterexample([0, 0], y) for y in grid] == [meaning(*y) for y in grid]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("(assert (<= Y_0 1)", "never closed"),
        (")", "outside any bracket"),
        ("(assert (<= Y_2 1))", "'Y_2' is neither"),
        ("(assert (<= Y_0 nan))", "'nan' is neither"),
        ("(assert (<= Y_0 1e999))", "1e300"),
        ("(assert (<= (* Y_0 Y_1) 1))", "linear"),
        ("(assert (<= (/ Y_0 0) 1))", "linear"),
        ("(assert (<= X_0 Y_0))", "boxes"),
        ("(assert (<= (* 0.12345678901234567 Y_0) Y_1))", "15 digits"),
        ("(assert (=> true true))", "'=>'"),
        ("(declare-const X_0 Real)", "twice"),
        ("(declare-const X_2 Int)", "Real"),
        ("(declare-const X_2 Real)", "X_2 has no lower bound"),
        ("(declare-const X_3 Real) (assert true)", "X_2 is never declared"),
        ("(define-fun f () Real 1)", "'define-fun'"),
        ("(assert" + " (and" * 100_000, "nested past the limit of 64"),
        ("(assert (or (<= Y_0 1) (<= Y_1 1)))" * 200, "10,000 cases"),
        ("(assert (and" + " (or (<= Y_0 1) (<= Y_1 1))" * 200 + "))", "10,000 cases"),
    ],
    ids=lambda each: each[:30],
)
def test_a_refusal_names_its_line(read, line, cause):
    with pytest.raises(InputError, match=f"line 3: .*{re.escape(cause)}"):
        read(DECLARED + BOX + line)


def test_a_file_that_is_too_large_or_cut_short_is_refused(read, monkeypatch):
    packed = gzip.compress(b" " * 2**21)
    with pytest.raises(InputError, match="Cannot read"):
        read(packed[:-20])
    monkeypatch.setattr(expressions, "MOST_BYTES", 2**20)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read(packed)


def test_mutated_files_end_in_results_and_named_refusals(read):
    tokens = re.findall(r"[()\n]|[^\s()]+", DECLARED + BOX + TWO_BOXES)
    others = [*tokens, "not", "=", "true", "()", "-", "0", "1e-999", "\0", "٣", "9" * 5000, "X_01"]
    generator, results = random.Random(0), 0
    for _ in range(1500):
        mutated = list(tokens)
        for _ in range(generator.randint(1, 2)):
            at = generator.randrange(len(mutated))
            mutated[at : at + generator.randint(0, 1)] = generator.sample(
                others, generator.randint(0, 1)
            )
        try:
            results += bool(read(" ".join(mutated)))
        except InputError as error:
            assert re.search(r"p\.vnnlib, line \d+: ", str(error))
    assert 100 < results < 1400
