"""The share of ``margrave certify`` that goes into identities, for trained runs.

    margrave train mnist --out runs/mnist
    margrave train cifar10 --out runs/cifar10
    python benchmarks/identity_cost.py runs/mnist runs/cifar10

Every call that hashes a model, its files or examples is timed inside the command itself, which
runs on a copy of the run, at the quickest effort unless --effort says otherwise. The command's
time leaves out starting Python and importing PyTorch, so the share is a pessimistic one.
"""

import argparse
import io
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from functools import wraps
from pathlib import Path

import margrave.cli.request  # noqa: F401 (loads every module that holds one of the functions)
from margrave.cli.certify import certify
from margrave.cli.options import Gate, Judging, Model
from margrave.core.identity import model_identity
from margrave.data.identity import example_keys, examples_identity
from margrave.runs.rechecking import weights_file_identity

seconds: Counter[str] = Counter()
running: list[str] = []


def time_everywhere(function) -> None:
    """Replace ``function``, in each module that has imported it, with a timed one."""

    @wraps(function)
    def timed(*arguments, **options):
        running.append(function.__name__)
        start = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            name = running.pop()
            if not running:
                seconds[name] += time.perf_counter() - start

    for name, module in list(sys.modules.items()):
        if name.startswith("margrave") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--effort", default="quick")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    parts = (model_identity, weights_file_identity, examples_identity, example_keys)
    for function in parts:
        time_everywhere(function)
    names = [function.__name__ for function in parts]
    print(f"| Run | certify, s | {' | '.join(f'{name}, ms' for name in names)} | Added |")
    print("|---" * (len(parts) + 3) + "|")
    for run in arguments.runs:
        rows = []
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(run, Path(scratch, run.name))
            for _ in range(arguments.repeats):
                seconds.clear()
                start = time.perf_counter()
                with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    certify(Model(str(copy)), Judging(effort=arguments.effort), Gate())
                rows.append([time.perf_counter() - start, *(seconds[name] for name in names)])
        whole, *spent = (statistics.median(column) for column in zip(*rows, strict=True))
        cells = " | ".join(f"{1000 * each:.0f}" for each in spent)
        print(f"| {run.name} | {whole:.2f} | {cells} | {sum(spent) / (whole - sum(spent)):.1%} |")


if __name__ == "__main__":
    main()
