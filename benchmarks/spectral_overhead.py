"""Time a transformer's training step with and without the spectral penalty."""

import argparse
import statistics
import time

import torch
from torch.nn import functional as F

from margrave.models.transformer import vit
from margrave.objectives.spectral import SpectralPenalty

MNIST, IMAGENET = (1, 28, 28), (3, 224, 224)
# Name, input shape, options, batch size, pairs of steps.
CASES = (
    ("small", MNIST, {}, 8, 200),
    ("small, as in mnist-specformer", MNIST, {"patch": 7, "depth": 2}, 128, 100),
    ("DeiT-Tiny", IMAGENET, {"size": "deit-tiny"}, 8, 4),
)


def measure(shape, options, batch, pairs):
    """Return the median CPU seconds of a step, of what the penalty adds, and of it alone."""
    model, penalty = vit(shape, 10, **options), SpectralPenalty()
    optimizer = torch.optim.Adam(model.parameters())
    inputs, labels = torch.rand(batch, *shape), torch.randint(10, (batch,))

    def step(penalised):
        start = time.process_time()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        (loss + penalty(model) if penalised else loss).backward()
        optimizer.step()
        return time.process_time() - start

    def alone():
        start = time.process_time()
        penalty(model).backward()
        return time.process_time() - start

    step(True)
    # The order within a pair alternates, so that drift favours neither.
    times = [{each: step(each) for each in (i % 2 == 0, i % 2 == 1)} for i in range(pairs)]
    return (
        statistics.median(each[False] for each in times),
        statistics.median(each[True] - each[False] for each in times),
        statistics.median(alone() for _ in range(20)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=float, default=1, help="a factor on the number of steps")
    repeats = parser.parse_args().repeats
    torch.manual_seed(0)
    print("| Model | Batch | Step (ms) | Added by the penalty | The penalty timed alone |")
    print("|---|---|---|---|---|")
    for name, shape, options, batch, pairs in CASES:
        step, added, alone = measure(shape, options, batch, max(1, round(repeats * pairs)))
        cells = f"{1e3 * step:.1f} | {added / step:+.1%} | {1e3 * alone:.2f} ms, {alone / step:.1%}"
        print(f"| {name} | {batch} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
