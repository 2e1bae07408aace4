"""From a model and examples to a campaign that is ready to run."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from margrave.attacks.losses import margins
from margrave.attacks.oracle import Oracle
from margrave.auditing.campaign import Campaign
from margrave.auditing.inspection import Traits, fitting_batch_size, inspect
from margrave.auditing.state import State
from margrave.core.collectives import gather, share
from margrave.core.devices import seed_model
from margrave.core.errors import InputError
from margrave.core.judging import count_classes, placement, to_model
from margrave.core.threat import Effort, Threat
from margrave.data.split import Split

INSPECTED = 64
DRAWS: dict[Effort, int] = {"quick": 5, "default": 10, "complete": 20}


def prepare(
    model: nn.Module,
    split: Split,
    threat: Threat,
    effort: Effort,
    seed: int,
    batch_size: int | None,
) -> tuple[Campaign, Traits]:
    """Check the input, inspect the model, and classify the clean examples."""
    device, dtype = placement(model)
    points = torch.empty(
        len(split), *split.input_shape, dtype=dtype or split.batch(slice(1))[0].dtype
    )
    for part, (inputs, _) in zip(points.split(256), split.batches(256), strict=True):
        threat.check(inputs)
        part.copy_(inputs)
    first = to_model(points[:1], model)
    split.check_labels(count_classes(model, torch.cat([first, first])))

    seed_model(device, seed)
    judge = Oracle(model, batch_size or fitting_batch_size(model, first), forgiving=True)
    spread_out = torch.linspace(0, len(split) - 1, min(len(split), INSPECTED)).round().long()
    traits = gather(inspect(model, judge, to_model(points[spread_out], model), threat))[0]
    if traits.random:
        judge = replace(judge, draws=DRAWS[effort])
    guide = replace(judge, model=traits.surrogate(model), jitter=traits.jitter)

    outputs = _outputs(judge, points, device)
    if len(bad := (outputs.isnan() | outputs.isposinf()).any(1).nonzero()):
        raise InputError(
            f"The model gives NaN or infinite logits for example {int(bad[0])}. "
            "Check its weights and the range of the inputs."
        )
    logits = _outputs(guide, points, device) if traits.probabilities else outputs * traits.gain
    correct = outputs.argmax(1) == split.labels
    distances = torch.zeros(len(split), dtype=torch.float64).masked_fill(correct, torch.inf)
    state = State(points, margins(logits, split.labels).double(), distances, ~correct)
    return Campaign(split, threat, judge, guide, logits, correct, state, seed, device), traits


def _outputs(oracle: Oracle, points: Tensor, device: torch.device) -> Tensor:
    mine = points[share(len(points))]
    batches = mine.split(oracle.batch_size or 1) if len(mine) else ()
    parts = gather([oracle.logits(batch.to(device)).cpu() for batch in batches])
    return torch.cat([batch for part in parts for batch in part])
