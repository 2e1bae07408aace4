"""Progress files of version 1, which name no graph and measured from rounded inputs."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor, nn

from margrave.auditing.campaign import Campaign
from margrave.auditing.points import Points
from margrave.auditing.state import State
from margrave.auditing.tensor_files import row_slices
from margrave.core.collectives import gather
from margrave.core.errors import InputError
from margrave.core.files import to_json
from margrave.core.progress import note
from margrave.core.tensors import raw_bytes
from margrave.core.threat import Effort


def fingerprint(model: nn.Module, campaign: Campaign, effort: Effort) -> str:
    """Return version 1's hash of an audit's settings, weights and examples."""
    split = campaign.split
    digest = hashlib.sha256(to_json([campaign.threat.record(), effort, campaign.seed]).encode())
    weights = [each for each in model.state_dict().values() if isinstance(each, Tensor)]
    parts = row_slices((len(split), *split.input_shape), torch.float32)
    for tensors in (weights, [split.labels], (split.batch(part)[0] for part in parts)):
        for tensor in tensors:
            digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def recheck(campaign: Campaign, path: Path) -> None:
    """Hold the state that was loaded against the model. Start afresh if a break does not hold."""
    state, clean = campaign.state, campaign.clean
    # The first stage noted the clean margins, which another graph would change.
    first = next(iter(state.stages.values()), None)
    if first is not None and campaign.judge.draws == 1:
        before, now = first.margins_before, clean.margins[first.examples]
        if not torch.allclose(before, now, rtol=0.02, atol=0.02):
            raise InputError(
                f"{path} holds the progress of an audit for another model (its outputs differ). "
                "Resume with the same one, or delete the file."
            )
    holds = torch.equal(state.distances == 0, ~clean.correct)
    if len(breaks := (state.broken & clean.correct).nonzero()[:, 0]):
        (sizes,) = campaign.by_batch(
            lambda some: [campaign.confirm(some, state.points[some].to(campaign.device))], breaks
        )
        holds &= bool((sizes <= campaign.threat.radius).all())
    if not all(gather(holds)):
        note(f"Some breaks in {path} do not hold when they are checked again: starting afresh.")
        points = Points(campaign.split, campaign.threat, state.points.dtype)
        campaign.state = State.at_first(points, clean.margins, clean.correct)
