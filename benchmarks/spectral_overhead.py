"""Time a transformer's training step with and without the spectral penalty."""

import argparse
import math
import statistics
import time

import torch
from torch.nn import functional as F

from margrave.models.transformer import vit
from margrave.objectives.spectral import SpectralPenalty

MNIST, IMAGENET = (1, 28, 28), (3, 224, 224)
# Name, input shape, options, batch size, pairs of steps.
CASES = (
    ("small", MNIST, {}, 8, 1000),
    ("small, as in mnist-specformer", MNIST, {"patch": 7, "depth": 2}, 128, 300),
    ("DeiT-Tiny", IMAGENET, {"size": "deit-tiny"}, 8, 60),
)


def measure(shape, options, batch, pairs):
    """Return the median seconds of a step, and what the penalty adds in each pair, in order."""
    model, penalty = vit(shape, 10, **options), SpectralPenalty()
    optimizer = torch.optim.Adam(model.parameters())
    inputs, labels = torch.rand(batch, *shape), torch.randint(10, (batch,))

    def step(penalised):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        (loss + penalty(model) if penalised else loss).backward()
        optimizer.step()
        return time.perf_counter() - start

    step(True)
    # The order within a pair alternates, so that drift favours neither.
    times = [{each: step(each) for each in (i % 2 == 0, i % 2 == 1)} for i in range(pairs)]
    plain = statistics.median(each[False] for each in times)
    return plain, sorted(each[True] - each[False] for each in times)


def median_interval(ordered):
    """Return the median's 95% interval, from the ranks that a fair coin could give it."""
    rank = max(0, math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2) - 1)
    return ordered[rank], ordered[-1 - rank]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=float, default=1, help="a factor on the number of steps")
    repeats = parser.parse_args().repeats
    torch.manual_seed(0)
    print("| Model | Batch | Step (ms) | Added by the penalty | Its 95% interval |")
    print("|---|---|---|---|---|")
    for name, shape, options, batch, pairs in CASES:
        step, added = measure(shape, options, batch, max(1, round(repeats * pairs)))
        low, high = (end / step for end in median_interval(added))
        share = statistics.median(added) / step
        cells = f"{1e3 * step:.1f} | {share:+.1%} | {low:+.1%} to {high:+.1%}"
        print(f"| {name} | {batch} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
