"""Certified accuracy of one trained run under each sound bound and granularity."""

import argparse
import time
from pathlib import Path
from typing import get_args

import torch

import margrave as mg
from margrave.certificates.radii import Prover
from margrave.core.evaluation import judging
from margrave.proofs.lipschitz.analysis import Granularity, Method


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--radius", type=float, default=1.58)
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()

    model, data = mg.load(options.run), mg.load_data(options.data)
    examples = data.test.subset(slice(options.limit))
    start = time.process_time()
    threat = mg.Threat("l2", options.radius, box=data.box, scale=data.scale)
    prover = Prover(model, data.input_shape, threat)
    with judging(model), torch.no_grad():
        batches = [(prover.margins(x), y) for x, y in examples.batches(prover.batch_size)]

    def accuracy(method, granularity):
        table = prover.table(method, granularity)
        proved = sum(
            int(((m.predictions == y) & (prover.radii(m, table).amin(1) > threat.radius)).sum())
            for m, y in batches
        )
        return f"{100 * proved / len(examples):.2f}"

    granularities = get_args(Granularity)
    print(f"| Bound | Network's constant | {' | '.join(granularities)} |")
    print("|---" * (2 + len(granularities)) + "|")
    for method in get_args(Method):
        cells = " | ".join(accuracy(method, each) for each in granularities)
        print(f"| {method} | {prover.analysis.bounds(method)[-1]:.4g} | {cells} |")
    clean = sum(int((m.predictions == y).sum()) for m, y in batches) / len(examples)
    print(
        f"\nClean {clean:.2%} on {len(examples)} examples; {time.process_time() - start:.0f} CPU s."
    )


if __name__ == "__main__":
    main()
