"""Time one training step of BRONet-L at a small batch, and its proved bound, with peak memory."""

import argparse
import resource
import time

import torch

import margrave as mg
from margrave.objectives import LogitAnnealing, Objective


def measured(name, work):
    start, cpu = time.perf_counter(), time.process_time()
    result = work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    wall, cpu = time.perf_counter() - start, time.process_time() - cpu
    print(f"| {name} | {wall:.0f} | {cpu:.0f} | {peak:.1f} |", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    batch, shape = parser.parse_args().batch, (3, 32, 32)
    model, threat = mg.models.bronet(shape, 10, size="large"), mg.Threat("l2", 36 / 255)
    inputs, labels = torch.rand(batch, *shape), torch.arange(batch) % 10
    objective = Objective([LogitAnnealing(margin="emma")])
    optimizer = torch.optim.NAdam(model.parameters())

    def step():
        objective(model, inputs, labels, threat).backward()
        optimizer.step()
        optimizer.zero_grad()

    print("| Work | Seconds | CPU seconds | Peak GB so far |\n|---|---|---|---|")
    measured("Rehearsal, once for a run", lambda: objective.prepare(model, inputs, labels, threat))
    measured(f"One step at batch {batch}", step)
    print(measured("Proved bound", lambda: mg.lipschitz_bound(model, shape)))


if __name__ == "__main__":
    main()
