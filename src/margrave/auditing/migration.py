"""Progress files of version 1, which name no graph and measured from rounded inputs."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from margrave.auditing.points import Points
from margrave.auditing.runner import AttackRunner
from margrave.auditing.state import State
from margrave.auditing.tensor_files import row_slices
from margrave.core.collectives import gather
from margrave.core.errors import InputError
from margrave.core.files import to_json
from margrave.core.progress import note
from margrave.core.tensors import raw_bytes


def fingerprint(runner: AttackRunner) -> str:
    """Return version 1's hash of an audit's settings, weights and examples."""
    split = runner.split
    digest = hashlib.sha256(to_json([runner.threat.record(), runner.effort, runner.seed]).encode())
    weights = [each for each in runner.model.state_dict().values() if isinstance(each, Tensor)]
    parts = row_slices((len(split), *split.input_shape), torch.float32)
    for tensors in (weights, [split.labels], (split.batch(part)[0] for part in parts)):
        for tensor in tensors:
            digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def recheck(runner: AttackRunner, path: Path) -> None:
    """Hold the state that was loaded against the model. Start afresh if a break does not hold."""
    state, clean = runner.state, runner.clean
    # The first stage noted the clean margins, which another graph would change.
    first = next(iter(state.stages.values()), None)
    if first is not None and runner.judge.draws == 1:
        before, now = first.margins_before, clean.margins[first.examples]
        if not torch.allclose(before, now, rtol=0.02, atol=0.02):
            raise InputError(
                f"{path} holds the progress of an audit for another model (its outputs differ). "
                "Resume with the same one, or delete the file."
            )
    holds = torch.equal(state.distances == 0, ~clean.correct)
    if len(breaks := (state.broken & clean.correct).nonzero()[:, 0]):
        (sizes,) = runner.by_batch(
            lambda some: [runner.confirm(some, state.points[some].to(runner.device))], breaks
        )
        holds &= bool((sizes <= runner.threat.radius).all())
    if not all(gather(holds)):
        note(f"Some breaks in {path} do not hold when they are checked again: starting afresh.")
        points = Points(runner.split, runner.threat, state.points.dtype)
        runner.state = State.at_first(points, clean.margins, clean.correct)
