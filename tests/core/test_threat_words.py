import math

import pytest

from margrave.threats.threat import Threat, box_name, unit_name


@pytest.mark.parametrize(
    ("scale", "source", "name"),
    [
        (None, "training", "raw input units"),
        ((2.0, 3.0), "training", "training-set standard deviations"),
        ((2.0, 3.0), "judged", "standard deviations of the judged data"),
        ((2.0, 3.0), "given", "units of the threat's own scale"),
        ((2.0, 3.0), None, "units of the threat's own scale"),
    ],
)
def test_units_name_the_source_of_the_scale(scale, source, name):
    assert unit_name(scale, source) == name


@pytest.mark.parametrize(
    ("box", "name"),
    [
        (None, "no box limits the inputs"),
        ((-math.inf, math.inf), "no box limits the inputs"),
        ((0, 255), "inputs stay in [0, 255]"),
        ((0, math.inf), "inputs stay in [0, inf]"),
        (([0, -1], [1, 2.5]), "each feature stays in its own range, within [-1, 2.5]"),
    ],
)
def test_a_box_or_its_absence_is_named_also_from_a_record(box, name):
    threat = Threat("l2", 1, box=box)
    assert box_name(threat.box) == box_name(threat.record()["box"]) == name
