"""The peak memory of ``margrave audit``, apart from mapped files, for N and ten times N examples.

    python benchmarks/audit_memory.py floats 420 --limit 4500000
    python benchmarks/audit_memory.py classes 1000 --effort default

The labels are the model's own answers, so that every example is certified or attacked, and keeps
a point. Linux only. ``--limit`` is a limit on the address space in kB, as ``ulimit -v`` takes it.
"""

import argparse
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from predict_memory import NETS, peak_megabytes, write
from safetensors.torch import save_file

RADII = {"floats": 0.05, "classes": 0.02}


def write_examples(kind, count, model, folder):
    path = write(kind, count, folder)
    inputs = np.load(path, mmap_mode="r")
    with torch.no_grad():
        batches = (torch.tensor(inputs[start : start + 64]) for start in range(0, count, 64))
        labels = torch.cat([model(batch).argmax(1) for batch in batches])
    (data := folder / f"data{count}").mkdir()
    path.rename(data / "x_test.npy")
    np.save(data / "y_test.npy", labels.numpy())
    return data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=RADII)
    parser.add_argument("count", type=int)
    parser.add_argument("--effort", default="quick")
    parser.add_argument("--radius", type=float)
    parser.add_argument("--limit", type=int)
    arguments = parser.parse_args()
    kind, peaks = arguments.kind, []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "nets.py").write_text(NETS)
        torch.manual_seed(0)
        model = runpy.run_path(str(folder / "nets.py"))[kind]()
        save_file(model.state_dict(), folder / "weights.safetensors")
        for count in (arguments.count, 10 * arguments.count):
            command = [sys.executable, "-c", "from margrave.cli.main import main; main()", "audit"]
            command += [f"nets:{kind}", "--weights", "weights.safetensors", "--out", f"out{count}"]
            command += ["--data", write_examples(kind, count, model, folder), "--norm", "linf"]
            command += ["--radius", str(arguments.radius or RADII[kind])]
            command += ["--effort", arguments.effort, "--set", "data.units=raw"]
            peaks.append(peak_megabytes(command, folder, arguments.limit))
            print(f"{count:>9,} examples  {peaks[-1]:6.0f} MB")
    print(f"Ratio {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    main()
