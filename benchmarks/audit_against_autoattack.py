"""Survivors and CPU time of the audit and of pyautoattack's standard version, in one run.

    python benchmarks/audit_against_autoattack.py DATA --run RUN

DATA holds mnist/, cifar-10-batches-bin/ and models/; RUN is a BRONet trained on MNIST.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
from pyautoattack import AutoAttack

import margrave as mg
from margrave.core.caching import constant_weights

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from reference_models import reference_model


class Case(NamedTuple):
    model: str
    norm: str
    radius: float
    first: int
    count: int


CASES = [
    Case("mnist_cnn_adv", "linf", 0.3, 0, 200),
    Case("cifar10_cnn_kw_l2", "l2", 0.5, 0, 200),
    Case("mnist_cnn_adv", "linf", 0.25, 1000, 100),
    Case("mnist_cnn_adv", "l2", 2.0, 2000, 100),
    Case("mnist_cnn_standard", "linf", 0.1, 3000, 100),
    Case("mnist_cnn_kw", "linf", 0.15, 4000, 100),
    Case("cifar10_cnn_kw_l2", "l2", 1.0, 1000, 100),
    Case("cifar10_cnn_kw_l2", "linf", 8 / 255, 2000, 100),
    Case("bronet", "l2", 1.58, 0, 200),
]


def load(case, data, run):
    model = mg.load(run) if case.model == "bronet" else reference_model(data, case.model)
    folder = "cifar-10-batches-bin" if case.model.startswith("cifar") else "mnist"
    test = mg.load_data(data / folder).test
    return model, *test.batch(slice(case.first, case.first + case.count))


def run_reference(model, inputs, labels, case):
    norm = {"linf": "Linf", "l2": "L2"}[case.norm]
    start = time.process_time()
    # Without this, the reference would rebuild a BRONet's orthogonal weights at every pass.
    with constant_weights():
        attack = AutoAttack(model, norm=norm, eps=case.radius, version="standard", seed=0)
        points, _ = attack.run_standard_evaluation(inputs, labels)
    seconds = time.process_time() - start
    with torch.no_grad():
        return {"survivors": (model(points).argmax(1) == labels).tolist(), "seconds": seconds}


def reference(model, inputs, labels, case, folder):
    if folder is None:
        return run_reference(model, inputs, labels, case)
    path = folder / ("-".join(map(str, case)) + ".json")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run_reference(model, inputs, labels, case)))
    return json.loads(path.read_text())


def compare(case, arguments):
    model, inputs, labels = load(case, arguments.data, arguments.run)
    theirs = reference(model, inputs, labels, case, arguments.keep)
    left = torch.tensor(theirs["survivors"])
    threat = mg.Threat(case.norm, case.radius)
    start = time.process_time()
    audit = mg.audit(model, (inputs, labels), threat, effort=arguments.effort, seed=arguments.seed)
    seconds = time.process_time() - start
    return [
        case.model,
        threat,
        f"{case.first}–{case.first + case.count - 1}",
        round((audit.certified_accuracy or 0) * case.count),
        int(left.sum()),
        int((~audit.broken).sum()),
        int((~audit.broken & ~left).sum()),
        f"{theirs['seconds']:.0f}",
        f"{seconds:.1f}",
        f"{theirs['seconds'] / seconds:.1f}×",
        ", ".join(check.name for check in audit.checks if check.flagged) or "none",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--run", type=Path, help="without it, the BRONet is left out")
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(CASES)))
    parser.add_argument("--effort", default="default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="store the reference's results here, and reuse")
    arguments = parser.parse_args()
    print(
        "| Model | Threat | Examples | Certified | AutoAttack leaves | Audit leaves "
        "| Broken only by AutoAttack | AutoAttack, CPU s | Audit, CPU s | Speed-up | Flags |"
    )
    print("|---" * 11 + "|")
    for case in (CASES[row] for row in arguments.rows):
        if arguments.run or case.model != "bronet":
            print("|", " | ".join(map(str, compare(case, arguments))), "|", flush=True)


if __name__ == "__main__":
    main()
