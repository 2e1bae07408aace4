"""Count a model's votes on noisy copies. Undecided examples share their batches."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor, nn

from margrave.core import collectives
from margrave.core.devices import in_smaller_batches
from margrave.core.errors import InputError
from margrave.core.evaluation import count_classes, judging, logits_of, placement
from margrave.core.progress import progress
from margrave.data.split import Split
from margrave.smoothing.noise import Sampler
from margrave.smoothing.saving import UNSAVED, Saved
from margrave.smoothing.statistics import Array
from margrave.threats.threat import Threat

# Each block of draws has its own noise, so votes do not depend on batches, processes or resuming.
BLOCK = 16
VALUES_PER_BATCH = 2**18
LARGEST_BATCH = 4096
GPU_FACTOR = 16
# Examples are decided a pool at a time, so that progress tells the time that is left.
SMALLEST_POOL = 32
# So many repeated passes look for randomness in the model.
TRIALS = 16

# Given rows of examples, their (rows, classes) counts and their draws, marks those that are done.
Rule = Callable[[Array, Array, Array], Array]


class Purpose(IntEnum):
    """Draws for different purposes are independent."""

    SELECT, CERTIFY, CONFIRM, CHECK = range(4)


class Voter:
    """The smoothed classifier of ``model``, for inputs like those of ``split``."""

    def __init__(
        self, model: nn.Module, split: Split, threat: Threat, sigma: float, seed: int
    ) -> None:
        for inputs, _ in split.batches():
            threat.check(inputs)
        self.model, self.seed, first = model, seed, split.batch(slice(2))[0]
        self.device, dtype = placement(model)
        self.dtype = dtype or first.dtype
        self.classes = count_classes(model, first)
        self.sampler = Sampler(threat, sigma, split.input_shape)
        rows = min(VALUES_PER_BATCH // math.prod(split.input_shape), LARGEST_BATCH)
        rows *= 1 if self.device.type == "cpu" else GPU_FACTOR
        self.blocks_per_batch = max(1, rows // BLOCK)
        with judging(model), torch.no_grad():
            self._check_independence(first[0])

    def count(
        self,
        split: Split,
        purpose: Purpose,
        cap: int,
        done: Rule | None = None,
        *,
        places: Array | None = None,
        saved: Saved = UNSAVED,
    ) -> tuple[Array, Array]:
        """Draw until ``done`` or ``cap``; return (examples, classes) counts, and the draws.

        An output that is not finite is a draw without a vote. ``places`` number the examples
        for their noise, by default from 0.
        """
        places = np.arange(len(split)) if places is None else places
        # The last column counts the lost votes.
        counts = np.zeros((len(split), self.classes + 1), np.int32)
        counts = saved.read(counts)

        def undecided(rows: Array) -> Array:
            draws = counts[rows].sum(1)
            over = draws >= cap
            return rows[~(over | done(rows, counts[rows, :-1], draws) if done else over)]

        left = undecided(np.arange(len(split)))
        pool = max(SMALLEST_POOL, self.blocks_per_batch * collectives.world_size())
        shown = progress("Voting", len(split), len(split) - len(left))
        with (
            judging(self.model),
            torch.no_grad(),
            # Confirming is a step of an audit, which has a bar of its own.
            nullcontext(lambda _: None) if purpose == Purpose.CONFIRM else shown as advance,
            saved.keeping(counts) as save,
        ):
            for start in range(0, len(left), pool):
                rows = left[start : start + pool]
                while len(rows):
                    keys = [(int(purpose), place) for place in places[rows].tolist()]
                    examples = split.subset(torch.from_numpy(rows))
                    counts[rows] += self._round(examples, keys, counts[rows].sum(1), cap)
                    before, rows = len(rows), undecided(rows)
                    advance(before - len(rows))
                    save()
        return counts[:, :-1].astype(np.int64), counts.sum(1)

    def _round(self, split: Split, keys: list[tuple[int, int]], drawn: Array, cap: int) -> Array:
        """Give each example about an eighth more draws, and return the new counts."""
        inputs, width = split.inputs.cpu(), self.classes + 1
        ends = np.minimum(drawn + BLOCK * np.maximum(1, drawn // (8 * BLOCK)), cap)
        blocks = [
            (row, start, min(BLOCK, end - start))
            for row, end in enumerate(ends.tolist())
            for start in range(drawn[row], end, BLOCK)
        ]
        blocks = blocks[collectives.share(len(blocks))]

        def vote(part: slice) -> Tensor:
            # Each number fills a word of its own, so that no two keys run together.
            seed = divmod(self.seed, 2**32)
            noisy = [
                self.sampler(inputs[row], size, (*seed, *keys[row], start))
                for row, start, size in blocks[part]
            ]
            logits = self._logits(torch.cat(noisy))
            votes = logits.argmax(1).where(logits.amax(1).isfinite(), self.classes).cpu()
            rows, _, sizes = torch.tensor(blocks[part], device="cpu").T
            cells = rows.repeat_interleave(sizes) * width + votes
            return cells.bincount(minlength=len(split) * width)

        def shrink(size: int) -> None:
            self.blocks_per_batch = size

        batches = in_smaller_batches(vote, len(blocks), self.blocks_per_batch, on_halving=shrink)
        total = sum(batches, torch.zeros(len(split) * width, dtype=torch.long, device="cpu"))
        return collectives.total(total).view(-1, width).numpy().astype(np.int32)

    def _logits(self, noisy: Tensor) -> Tensor:
        return logits_of(self.model, noisy.to(self.dtype).to(self.device))

    def _check_independence(self, point: Tensor) -> None:
        """Refuse a model whose votes in one batch may be coupled. Counts must be binomial."""
        noisy = self.sampler(point, 4, (0, 0, Purpose.CHECK, 0, 0))

        def logits(batch: Tensor) -> Tensor:
            return self._logits(batch).cpu().double().nan_to_num(0, 0, 0)

        state = torch.get_rng_state()
        first = logits(noisy)
        # A model that draws numbers may use them only rarely, or not at all in evaluation mode.
        trials = TRIALS if torch.equal(state, torch.get_rng_state()) else 16 * TRIALS
        tolerance = max(1e-3, 4 * torch.finfo(self.dtype).eps) * first.abs().max()
        if any((logits(noisy) - first).abs().max() > tolerance for _ in range(trials)):
            raise InputError(
                "The model gives different outputs for the same input, so its votes may not be "
                "independent. Switch its own randomness off in evaluation mode: smoothing adds "
                "the noise."
            )
        among_others = logits(torch.cat([noisy[:1], 1 + 3 * noisy[1:].flip(-1)]))
        if (among_others[0] - first[0]).abs().max() > tolerance:
            raise InputError(
                "The model's output for one input depends on the others in its batch, so its "
                "votes are not independent and smoothing guarantees nothing. Use running "
                "statistics in BatchNorm, and fixed ranges in quantisation."
            )
