"""Does the time of early-stopped PGD fall with the passes that it makes?

    python benchmarks/early_stop.py DATA

DATA holds mnist/, cifar-10-batches-bin/ and models/. Times are wall times, with the values of
τ interleaved. Each batch is new, so the cost of meeting unseen batch sizes is included.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

import torch

import margrave as mg
from margrave.core.memory import keep_freed_memory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from reference_models import reference_model

BATCH, STEPS = 128, 10
CASES = [
    ("mnist_cnn_standard", "mnist", 0.3, 120),
    ("cifar10_cnn_kw_l2", "cifar-10-batches-bin", 8 / 255, 60),
    ("cifar10_resnet20", "cifar-10-batches-bin", 8 / 255, 5),
]


def measure(model, split, threat):
    seconds, passes, steps = Counter(), Counter(), Counter()
    generator = torch.Generator().manual_seed(0)
    mg.attacks.FGSM()(model, *split.batch(slice(BATCH)), threat, generator=generator)
    for inputs, labels in split.batches(BATCH):
        for tau in (None, 0, 1, 2, 5):
            attack = mg.attacks.PGD(steps=STEPS, stop_after=tau)
            start = time.perf_counter()
            found = attack(model, inputs, labels, threat, generator=generator)
            seconds[tau] += time.perf_counter() - start
            # An example that stops has also paid for the pass that stopped it.
            passes[tau] += int((found.steps + 1).clamp(max=STEPS).sum())
            steps[tau] += int(found.steps.sum())
    for tau in (0, 1, 2, 5):
        yield tau, steps[tau] / len(split), passes[tau] / passes[None], seconds[tau] / seconds[None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    keep_freed_memory()  # As training does.
    print("| Model | τ | Mean steps | Share of passes | Share of time | Time over passes |")
    print("|---" * 6 + "|")
    for name, folder, radius, batches in CASES:
        split = mg.load_data(data / folder).train.subset(slice(batches * BATCH))
        model, threat = reference_model(data, name), mg.Threat("linf", radius)
        for tau, steps, passes, seconds in measure(model, split, threat):
            figures = f"{steps:.1f} | {passes:.0%} | {seconds:.0%} | {seconds / passes:.2f}"
            print(f"| {name} | {tau} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
