import math
from fractions import Fraction

import pytest
import torch

from margrave.core.baselines import baseline_warnings
from margrave.core.figures import interval, percent, shortfall, significant


def test_a_printed_floor_is_the_largest_true_one_and_a_ceiling_the_smallest():
    for count in (7, 60, 100, 997):
        for held in range(count + 1):
            exact = Fraction(10_000 * held, count)
            down, up = (Fraction(percent(held / count, way)[:-1]) * 100 for way in ("down", "up"))
            assert (down, up) == (math.floor(exact), math.ceil(exact))


def test_intervals_radii_and_bounds_are_rounded_to_the_safe_side():
    assert interval((0.49099, 0.72901)) == "49.0% to 73.0%"
    assert significant(0.123999, "down") == "0.1239"
    assert significant(1.00000001, "up", 7) == "1.000001"
    assert [significant(each, "down") for each in (0.3, 0.0, math.inf)] == ["0.3", "0", "inf"]


@pytest.mark.parametrize(
    ("required", "rounding", "expected"),
    [
        (0.6167, "down", ("61.66%", "61.67%")),
        (0.6167, "up", ("61.667%", "61.670%")),
        (0.616667, "up", ("61.66667%", "61.66670%")),
        (0.9, "down", ("61.66%", "90.00%")),
    ],
)
def test_a_shortfall_can_be_seen(required, rounding, expected):
    assert shortfall(37 / 60, required, rounding) == expected


def warnings_for(labels, predictions, classes=("ham", "spam", "eggs")):
    return baseline_warnings(torch.tensor(labels), torch.tensor(predictions), classes)


def test_a_model_that_beats_every_constant_answer_gets_no_warning():
    assert warnings_for([0, 0, 0, 1, 1], [0, 0, 0, 1, 0]) == []


def test_a_constant_classifier_gets_both_warnings():
    never, majority = warnings_for([0] * 15 + [1], [0] * 16)
    assert never == "The class 'spam' is never predicted on these 16 examples."
    assert "always answering 'ham' scores 93.75%" in majority


def test_each_warning_stands_alone():
    (never,) = warnings_for([0, 0, 1, 1, 2], [0, 0, 1, 1, 1], None)
    (majority,) = warnings_for([0, 0, 0, 1], [0, 0, 1, 1])
    (single,) = warnings_for([2, 2], [2, 2])
    assert "class 2 is never predicted" in never
    assert "no better than the majority class" in majority
    assert "only one class, 'eggs'" in single
