"""The attack for a threat that lets categories change."""

import torch
from torch import Generator, Tensor

from margrave.attacks.apgd import APGD
from margrave.attacks.base import Candidates, RegionAttack
from margrave.attacks.batch import copy_rows
from margrave.attacks.losses import pick
from margrave.attacks.oracle import Oracle
from margrave.attacks.search import SearchState, nearest_rivals
from margrave.threats.additive import Region

MOST_RIVALS, VARIANTS_ATTACKED, VARIANTS_AT_ONCE = 9, 4, 4096
NUMBERS = APGD(steps=30, loss="dlr", targets=1)


class CategorySearch(RegionAttack):
    """For each rival: attack the numbers, try every allowed change of category with them, and
    attack the numbers again in the variants that came nearest to a break.
    """

    name = "Changes of category"

    def run(
        self, oracle: Oracle, region: Region, labels: Tensor, generator: Generator
    ) -> Candidates:
        threat, inputs = region.threat, region.origins
        swaps, dtype = threat.swaps, region.centres.dtype
        assert swaps is not None
        points, steps = region.centres.clone(), torch.zeros_like(labels)
        lowest = region.radii.new_full((len(labels),), torch.inf)

        def attack(around: Region, targets: Tensor) -> Tensor:
            seeds = torch.arange(len(labels))
            batch = SearchState(
                oracle, around, labels, seed=0, seeds=seeds, targets=targets, starts=around.centres
            )
            if threat.radius:
                NUMBERS.search(batch)
            else:
                batch.finish(around.centres)
            copy_rows(points, batch.points, batch.margins < lowest)
            lowest.copy_(lowest.fmin(batch.margins))
            steps.add_(batch.steps)
            return batch.points

        for targets in nearest_rivals(oracle.logits(points), labels, MOST_RIVALS).T:
            leads = lowest.new_full((len(labels), swaps.count), torch.inf)
            for rows, tried, variants in swaps.variants(attack(region, targets), VARIANTS_AT_ONCE):
                logits = oracle.logits(variants)
                lead = pick(logits, labels[rows]) - pick(logits, targets[rows])
                leads[rows, tried] = lead.to(leads)
            for chosen in leads.topk(min(VARIANTS_ATTACKED, swaps.count), largest=False).indices.T:
                attack(threat.region(swaps.applied(inputs, chosen)[0], dtype=dtype), targets)
        return Candidates(points, steps)
