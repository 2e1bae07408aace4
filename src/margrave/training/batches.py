"""Training batches as a pure function of the seed and the step, so that a run can resume."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Generator, Tensor

from margrave.core import collectives
from margrave.core.errors import InputError
from margrave.data.augmentation import DRAWS, Augmentation
from margrave.data.split import Split
from margrave.threats.threat import Threat
from margrave.training.settings import Settings

MOST_BYTES_ON_THE_DEVICE = 2**30


def seed_for(*numbers: int) -> int:
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1, np.uint64)[0])


@dataclass(frozen=True)
class Source:
    """Examples, their augmentation, and their ``share`` of every batch."""

    split: Split
    augmentation: Augmentation
    share: float = 1.0


@dataclass(frozen=True)
class Batch:
    """What one process passes through the model at once, and its share of the step's examples."""

    inputs: Tensor
    labels: Tensor
    mixed_targets: Tensor | None
    share: float


class Batches:
    """An epoch is one pass over the real examples in whole batches, in a fresh order.

    With ``balance``, an epoch is as long, but shows every class equally often.
    """

    def __init__(
        self, real: Source, generated: Source | None, settings: Settings, like: Tensor, classes: int
    ) -> None:
        self.real = _kept_on_device(real, like)
        self.generated = generated and _kept_on_device(generated, like)
        self.settings, self.like, self.classes = settings, like, classes
        self.extra = round(settings.batch_size * generated.share) if generated else 0
        self.size = min(max(1, settings.batch_size - self.extra), len(real.split))
        self.per_epoch = len(real.split) // self.size
        self._order = (-1, torch.empty(0))
        parts = settings.accumulate * collectives.world_size()
        if self.size < parts:
            raise InputError(f"A batch of {self.size} cannot be divided into {parts} parts.")

    def of_step(self, step: int, threat: Threat, generator: Generator) -> Iterator[Batch]:
        epoch, position = divmod(step, self.per_epoch)
        if self._order[0] != epoch:
            shuffler = Generator().manual_seed(seed_for(self.settings.seed, epoch))
            self._order = epoch, self._shuffled(shuffler)
        # Every process draws for the whole batch, then reads only its own part.
        common = Generator().manual_seed(seed_for(self.settings.seed, epoch, position))
        picks = [(self.real, self._order[1][position * self.size : (position + 1) * self.size])]
        if self.generated and self.extra:
            extra = torch.randint(len(self.generated.split), (self.extra,), generator=common)
            picks.append((self.generated, extra))
        draws = [torch.rand(len(indices), DRAWS, generator=common) for _, indices in picks]
        parts = self.settings.accumulate * collectives.world_size()
        for part in range(collectives.rank(), parts, collectives.world_size()):
            loaded = [
                self._load(source, indices[part::parts], drawn[part::parts], threat)
                for (source, indices), drawn in zip(picks, draws, strict=True)
                if part < len(indices)
            ]
            inputs, labels = (torch.cat(column) for column in zip(*loaded, strict=True))
            inputs, targets = self.real.augmentation.mix(inputs, labels, self.classes, generator)
            yield Batch(inputs, labels, targets, len(labels) / (self.size + self.extra))

    def _shuffled(self, generator: Generator) -> Tensor:
        labels = self.real.split.labels.cpu()
        order = torch.randperm(len(labels), generator=generator)
        if not self.settings.balance:
            return order
        # The classes take turns, and one that has run out begins again.
        by_class = order[labels[order].argsort(stable=True)]
        sizes = labels.unique(return_counts=True)[1]
        places = torch.arange(len(labels))
        turn, of_class = places // len(sizes), places % len(sizes)
        return by_class[(sizes.cumsum(0) - sizes)[of_class] + turn % sizes[of_class]]

    def _load(
        self, source: Source, indices: Tensor, draws: Tensor, threat: Threat
    ) -> tuple[Tensor, Tensor]:
        split, device = source.split, self.like.device
        rows = indices if split.rows is None else split.rows[indices]
        # One upload carries all the small numbers. float64 holds each of them exactly.
        numbers = torch.column_stack([rows, split.labels[indices], draws.double()])
        numbers = numbers.to(device, non_blocking=True)
        picked = split.stored[rows if split.stored.is_cpu else numbers[:, 0].long()]
        inputs, labels = Split(picked.to(device), numbers[:, 1].long())
        inputs = inputs.to(self.like)
        changed = source.augmentation.change(inputs, numbers[:, 2:].to(draws.dtype))
        if changed is not inputs:
            changed = changed.clamp(*threat.limits(changed))
        return changed, labels


def _kept_on_device(source: Source, like: Tensor) -> Source:
    """Keep a small set on the device, where batches cost no transfer."""
    source.augmentation.check(source.split.input_shape)
    if source.split.stored.nbytes > MOST_BYTES_ON_THE_DEVICE:
        return source
    return replace(source, split=replace(source.split, stored=source.split.stored.to(like.device)))
