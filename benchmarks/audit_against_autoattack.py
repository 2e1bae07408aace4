"""Survivors and CPU time of the default audit and of pyautoattack's standard version, in one run.

    python benchmarks/audit_against_autoattack.py

The settings were fixed before they were first run. Develop the audit on others, and on training
images.
"""

import time
from typing import NamedTuple
from unittest.mock import patch

import certificates
import records
import torch
from figures import Table, data_folder
from pyautoattack import AutoAttack

import margrave as mg
from margrave.auditing import cascade
from margrave.core.caching import constant_weights
from margrave.core.numbers import parse_number


class Case(NamedTuple):
    model: str
    norm: str
    radius: str
    first: int
    count: int


CASES = [
    Case("mnist_cnn_adv", "linf", "0.26", 7000, 100),
    Case("mnist_cnn_adv", "l2", "2", 7100, 100),
    Case("mnist_cnn_kw", "linf", "0.13", 7200, 100),
    Case("mnist_cnn_standard", "linf", "0.15", 7300, 100),
    Case("mnist_cnn_standard", "l2", "1.2", 7400, 100),
    Case("bronet", "l2", "1.7", 7500, 100),
    Case("cifar10_cnn_kw_l2", "l2", "0.6", 7000, 100),
    Case("cifar10_resnet2b_adv", "linf", "5/255", 7100, 60),
    Case("cifar10_resnet2b_adv", "l2", "0.3", 7200, 60),
    Case("cifar10_resnet20", "linf", "0.75/255", 7300, 20),
]


class Result(NamedTuple):
    certified: int
    they_leave: int
    we_leave: int
    only_they_break: int
    their_seconds: float
    our_seconds: float
    proof_seconds: float

    def cells(self):
        seconds = [f"{each:.1f}" for each in self[4:]]
        return [*self[:4], *seconds, f"{self.their_seconds / self.our_seconds:.1f}×"]


def load(case):
    if case.model == "bronet":
        model = mg.load(records.trained("mnist")[0])
    else:
        model = certificates.load(data_folder(), case.model).eval()
    folder = records.FOLDERS["cifar10" if case.model.startswith("cifar") else "mnist"]
    test = mg.load_data(data_folder() / folder).test
    return model, *test.batch(slice(case.first, case.first + case.count))


def timed(work, seconds):
    """Return ``work``, made to append its CPU time to ``seconds``."""

    def measured(*arguments, **options):
        start = time.process_time()
        try:
            return work(*arguments, **options)
        finally:
            seconds.append(time.process_time() - start)

    return measured


def survivors_of_autoattack(model, inputs, labels, threat):
    norm = {"linf": "Linf", "l2": "L2"}[threat.norm]
    # Without this, it would rebuild a BRONet's orthogonal weights at every pass.
    with constant_weights():
        attack = AutoAttack(model, norm=norm, eps=threat.radius, version="standard", seed=0)
        points, _ = attack.run_standard_evaluation(inputs, labels)
        return model(points).argmax(1) == labels


def compare(case):
    """Return the result and the audit's flags. Both tools get frozen weights."""
    model, inputs, labels = load(case)
    model.requires_grad_(False)
    threat = mg.Threat(case.norm, parse_number(case.radius))
    theirs, ours, proofs = [], [], []
    left = timed(survivors_of_autoattack, theirs)(model, inputs, labels, threat)
    with patch.object(cascade, "prove", timed(cascade.prove, proofs)):
        audit = timed(mg.audit, ours)(model, (inputs, labels), threat)
    marks = (audit.certified, left, ~audit.broken, ~audit.broken & ~left)
    result = Result(*(int(each.sum()) for each in marks), *map(sum, (theirs, ours, proofs)))
    return result, [check.name for check in audit.checks if check.flagged]


def main():
    table = Table(
        "autoattack",
        *("Model", "Threat", "Examples", "Certified", "AutoAttack leaves", "Audit leaves"),
        *("Broken only by AutoAttack", "AutoAttack, CPU s", "Audit, CPU s", "Of that, proofs"),
        *("Speed-up", "Flags"),
        key=3,
    )
    # PyTorch imports its tracer at the first capture, which is no part of any one audit.
    mg.certify(torch.nn.Linear(2, 2), (torch.rand(2, 2), [0, 1]), mg.Threat("l2", 0.1))
    totals = {"All without a flag": [], "All": []}
    for case in CASES:
        result, flags = compare(case)
        name = case.model, f"{case.norm} {case.radius}"
        examples = f"{case.first}–{case.first + case.count - 1}"
        table.add(*name, examples, *result.cells(), ", ".join(flags) or "none")
        for total in ["All"] if flags else totals:
            totals[total].append(result)
    for name, results in totals.items():
        if results:
            table.add(
                f"**{name}**", "", "", *Result(*map(sum, zip(*results, strict=True))).cells(), ""
            )


if __name__ == "__main__":
    main()
