"""What an audit has found so far."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Stage:
    """One attack on a list of jobs, of which ``done`` are finished. Tensors have a row per job.

    ``fell`` marks confirmed wrong answers within the job's radius, and ``broke`` the jobs that
    first broke their example at the threat. ``margins_before`` are the lowest known until then.
    """

    examples: Tensor
    targets: Tensor
    radii: Tensor
    margins_before: Tensor
    margins: Tensor
    target_margins: Tensor
    fell: Tensor
    broke: Tensor
    done: int = 0
    forward_passes: int = 0
    backward_passes: int = 0


@dataclass
class State:
    """All that an audit has found. ``points`` are the breaks, or else the nearest misses.

    ``distances`` are the sizes of the smallest changes confirmed to give a wrong answer.
    """

    points: Tensor
    margins: Tensor
    distances: Tensor
    broken: Tensor
    stages: dict[str, Stage] = field(default_factory=dict)
