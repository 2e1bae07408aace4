"""Run the device tests, the layer benchmark and a short cifar10 on one GPU, and print a table.

python benchmarks/gpu.py [--data FOLDER] [--epochs N]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch
from layers import PEER_SHAPES, measure

from margrave.core.figures import percent
from margrave.core.precision import ieee_float32

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    """Return the finished process and its seconds."""
    start = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, text=True, **options), time.perf_counter() - start


def device_tests(scratch):
    results = scratch / "tests.xml"
    flags = ("--quiet", "--numprocesses", "4", "--dist", "worksteal", "--junitxml", results)
    finished, seconds = python("pytest", "tests/devices", *flags)
    counts = {
        name: int(ElementTree.parse(results).find("testsuite").get(name))
        for name in ("tests", "failures", "errors", "skipped")
    }
    failed = counts["failures"] + counts["errors"]
    passed = counts["tests"] - failed - counts["skipped"]
    figure = f"{passed} passed, {failed} failed, {counts['skipped']} skipped, in {seconds:.0f} s"
    return finished.returncode == 0, {"Device tests": figure}


def layer_rows(device):
    def ratios(name):
        rows = [measure(["plain", name], shape, 20, device) for shape in PEER_SHAPES]
        each = [row[name][0] / row["plain"][0] for row in rows]
        return f"{statistics.geometric_mean(each):.1f}× ({min(each):.1f} to {max(each):.1f})"

    rows = {"BRO stack over plain, with PyTorch's default TF32 for plain": ratios("bro")}
    with ieee_float32():
        rows["BRO stack over plain, both in float32"] = ratios("bro")
        rows["The paper's formula over plain, both in float32"] = ratios("direct")
    return rows


def cifar10_rows(data, epochs, scratch):
    flags = ("--data", data, "--set", f"train.epochs={epochs}", "--out", scratch / "run", "--json")
    finished, seconds = python("margrave", "run", "cifar10", *flags, stdout=subprocess.PIPE)
    if finished.returncode:
        sys.exit(finished.returncode)
    result, name = json.loads(finished.stdout), f"`cifar10` for {epochs} epochs"
    return result["certified_accuracy"], {
        f"{name}: clean, certified, of {result['examples']:,}": (
            f"{percent(result['clean_accuracy'], 'nearest', 2)}, "
            f"{percent(result['certified_accuracy'] or 0, 'down', 2)}"
        ),
        f"{name}: training, whole command": f"{result['training_seconds']:.0f} s, {seconds:.0f} s",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="CIFAR-10's folder; else it is fetched")
    parser.add_argument("--epochs", type=int, default=8)
    given = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU here, or this build of PyTorch cannot use it.")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        passed, rows = device_tests(Path(folder))
        rows |= layer_rows(torch.device("cuda"))
        certified, of_cifar10 = cifar10_rows(given.data, given.epochs, Path(folder))
    rows |= of_cifar10 | {"All of `make gpu`": f"{time.perf_counter() - start:.0f} s"}
    print(f"\n| {torch.cuda.get_device_name()}, PyTorch {torch.__version__} | Result |\n|---|---|")
    print("\n".join(f"| {name} | {figure} |" for name, figure in rows.items()))
    if not (passed and certified):
        sys.exit("A device test failed, or nothing was certified.")


if __name__ == "__main__":
    main()
