"""The cost of lipschitz_bound, and for ReLU chains its distance from LipLT with converged norms."""

import argparse
import itertools
import resource
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.func import jvp, vjp

import margrave as mg
from margrave.models.feedforward import net_4c3f

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from reference_models import reference_model


def mlp(depth, classes):
    layers = [each for _ in range(depth) for each in (nn.Linear(128, 128), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(128, classes)), (128,)


def lanczos_norm(stretch, point, steps=40):
    """Approach the norm of an affine function from below."""
    output, pull = vjp(stretch, point)
    basis, images = [pull(torch.randn_like(output))[0]], []
    for _ in range(min(steps, output.numel())):
        basis[-1] = basis[-1] / basis[-1].norm()
        images.append(jvp(stretch, (point,), (basis[-1],))[1])
        fresh, known = pull(images[-1])[0], torch.cat(basis).flatten(1)
        for _ in range(2):
            fresh = fresh - ((known @ fresh.flatten()) @ known).view_as(fresh)
        basis.append(fresh)
    return float(torch.linalg.matrix_norm(torch.cat(images).flatten(1), 2))


def converged_liplt(model, shape):
    stages = [[]]
    for layer in (
        each for each in model.requires_grad_(False).modules() if not any(each.children())
    ):
        if isinstance(layer, nn.ReLU):
            stages.append([])
        else:
            stages[-1].append(layer)
    stages = [nn.Sequential(*stage) for stage in stages]
    points = list(itertools.accumulate(stages, lambda x, f: f(x), initial=torch.zeros(1, *shape)))
    bounds = [1.0]
    for k in range(len(stages)):
        norms = [lanczos_norm(nn.Sequential(*stages[j : k + 1]), points[j]) for j in range(k + 1)]
        weights = [0.5**k, *(0.5 ** (k - j) for j in range(k))]
        bounds.append(sum(w * n * m for w, n, m in zip(weights, norms, bounds, strict=True)))
    return bounds[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds models/cifar10_resnet20.safetensors")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    cases = {
        "mlp-5": lambda: mlp(5, 10),
        "mlp-50": lambda: mlp(50, 10),
        "mlp-5-1000-classes": lambda: mlp(5, 1000),
        "resnet20": lambda: (reference_model(options.folder, "cifar10_resnet20"), (3, 32, 32)),
        "4c3f": lambda: (net_4c3f((1, 28, 28), 10), (1, 28, 28)),
        "bronet-l": lambda: (mg.models.bronet((3, 32, 32), 10, size="large"), (3, 32, 32)),
    }
    mg.lipschitz_bound(*mlp(1, 2))  # The first trace loads much of PyTorch.
    print(
        "| Network | Bound | Over converged LipLT | CPU s | Peak GB so far |\n" + "|---" * 5 + "|"
    )
    for name in options.names or cases:
        torch.manual_seed(0)
        model, shape = cases[name]()
        start = time.process_time()
        value = mg.lipschitz_bound(model, shape).value
        seconds = time.process_time() - start
        ratio = f"{value / converged_liplt(model, shape):.3f}" if name in ("mlp-5", "4c3f") else "-"
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"| {name} | {value:.4g} | {ratio} | {seconds:.1f} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    main()
