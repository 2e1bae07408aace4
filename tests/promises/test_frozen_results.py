"""Stored hashes, bounds, verdicts and losses hold, however the code is arranged."""

import json

import pytest
from promises.frozen_results import CASES, STORED

RESULTS = json.loads(STORED.read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_result_is_as_it_was_stored(name):
    found = CASES[name]()
    for key, expected in RESULTS[name].items():
        # Processors round differently, and a few steps of training carry that along.
        rounded = key in ("bound", "radii", "sums", "losses")
        assert found[key] == (pytest.approx(expected, rel=1e-4) if rounded else expected)


def test_the_stored_results_cover_every_kind_of_proof_and_verdict():
    methods = {method for result in RESULTS.values() for method in result.get("method", ())}
    assert methods >= {"global", "quadratic", "linear", "semidefinite", "none"}
    audits = [each for each in RESULTS.values() if "broken" in each]
    assert all(any(each["broken"]) for each in audits)
    assert any(any(each["certified"]) for each in audits)
