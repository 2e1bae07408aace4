"""The peak memory of ``margrave predict``, apart from mapped files, for N and ten times N inputs.

    python benchmarks/predict_memory.py images 420
    python benchmarks/predict_memory.py classes 1000 --limit 4500000

Linux only. ``--limit`` is a limit on the address space in kB, as ``ulimit -v`` takes it.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

NETS = """
from torch import nn
def images():
    return nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(3 * 14 * 14, 10))
floats = images
def classes():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10_000))
"""


def write(kind, count, folder):
    generator = np.random.default_rng(0)
    if kind == "images":
        (path := folder / f"images{count}").mkdir()
        for index in range(count):
            colour = tuple(generator.integers(0, 256, 3).tolist())
            Image.new("RGB", (224, 224), colour).save(path / f"{index}.jpg")
        return path
    shape = (3, 224, 224) if kind == "floats" else (32,)
    path = folder / f"{kind}{count}.npy"
    array = np.lib.format.open_memmap(path, "w+", np.float32, (count, *shape))
    for row in array:
        row[:] = generator.random(shape, np.float32)
    array.flush()
    return path


def peak_megabytes(command, folder, limit):
    def confine():
        if limit:
            resource.setrlimit(resource.RLIMIT_AS, (1024 * limit,) * 2)

    environment = os.environ | {"MARGRAVE_CACHE": str(folder / "cache")}
    process = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, preexec_fn=confine
    )
    peak = 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max(peak, sum(map(int, re.findall(r"(?:RssAnon|RssShmem):\s+(\d+)", status))))
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"predict failed with exit code {process.returncode}")
    return peak / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["images", "floats", "classes"])
    parser.add_argument("count", type=int)
    parser.add_argument("--limit", type=int)
    arguments = parser.parse_args()
    peaks = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "nets.py").write_text(NETS)
        for count in (arguments.count, 10 * arguments.count):
            inputs = write(arguments.kind, count, folder)
            start = "from margrave.cli.main import main; main()"
            command = [sys.executable, "-c", start, "predict", f"nets:{arguments.kind}", inputs]
            peaks.append(peak_megabytes(command, folder, arguments.limit))
            print(f"{count:>9,} inputs  {peaks[-1]:6.0f} MB")
    print(f"Ratio {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    main()
