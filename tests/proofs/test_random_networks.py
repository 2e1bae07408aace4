"""No bound falls below an explicit Jacobian or a finite difference.

MARGRAVE_ARCHITECTURES counts the architectures, and MARGRAVE_DRAWS the sets of weights for each.
"""

import math
import os
from itertools import cycle, islice, product

import pytest
import torch
from random_networks import WEIGHTS, draw_weights, jacobian, random_network

from margrave import UnboundedError
from margrave.graph.capture import capture, check_agreement
from margrave.graph.tracing import trace
from margrave.graph.translation import translate
from margrave.proofs.lipschitz.analysis import Analysis

# The oracles round too.
ORACLE_ERROR = 1e-9
ARCHITECTURES = int(os.environ.get("MARGRAVE_ARCHITECTURES", "24"))
DRAWS = int(os.environ.get("MARGRAVE_DRAWS", "10"))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(ARCHITECTURES))
def test_no_slope_is_above_the_bound(seed):
    model, shape = random_network(seed)
    # The program shares the model's tensors, so one trace serves every draw.
    program = trace(model, torch.zeros(2, *shape, dtype=torch.float64), any_batch=False)
    for draw, kind in enumerate(islice(cycle(WEIGHTS), DRAWS)):
        draw_weights(model, kind, 10 * seed + draw)
        graph = translate(program, shape, torch.float64)
        analysis = Analysis(graph)
        bound = analysis.bounds()[-1]
        assert bound < math.inf, kind
        points = torch.randn(8, *shape, dtype=torch.float64)
        points = points.abs() + 0.1 if draw % 2 else points
        matrix = jacobian(model, points[0]).nan_to_num(0.0, 0.0, 0.0)
        _, values, directions = torch.linalg.svd(matrix, full_matrices=False)
        assert values[0] <= bound * (1 + ORACLE_ERROR), kind

        if 1 < len(matrix) <= 12:
            slopes = (matrix[:, None] - matrix).norm(dim=2)
            assert (slopes <= analysis.pairs() + ORACLE_ERROR * values[0]).all(), kind

        steps = torch.cat([directions[:1].view(1, *shape), torch.randn_like(points[1:])]) / 10
        with torch.no_grad():
            before, after = model(points.clone()), model(points + steps)
        check_agreement(graph, points, before, graph(points))
        change = (after - before).reshape(8, -1).norm(dim=1)
        allowed = bound * steps.flatten(1).norm(dim=1) + ORACLE_ERROR * before.norm()
        assert (change <= allowed).all(), kind


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@torch.no_grad()
def test_networks_that_write_in_place_are_proved_as_they_run_or_refused():
    seeds, proved = range(1000, 1000 + ARCHITECTURES), 0
    for seed in seeds:
        model, shape = random_network(seed, writes=True)
        draw_weights(model, "normal", seed)
        try:
            graph = capture(model, shape)
        except UnboundedError as refusal:
            assert "in-place write" in str(refusal), seed
            continue
        bound = Analysis(graph).bounds()[-1]
        proved += bound < math.inf
        for size, spread, turned in product((1, 2, 5), (1, 100), (False, True)):
            points, others = spread * torch.randn(2, size, *shape, dtype=torch.float64)
            if turned:
                points = points.transpose(0, -1).contiguous().transpose(0, -1)
            before, after = model(points.clone()), model(others.clone())
            noise = ORACLE_ERROR * (1 + before.norm() + after.norm())
            assert (graph(points) - before).norm() <= noise, seed
            assert (after - before).norm() <= bound * (others - points).norm() + noise, seed
    assert proved >= 0.75 * len(seeds)
