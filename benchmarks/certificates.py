"""What certification proves and costs on trained models: CPU seconds and peak memory."""

import argparse
import resource
import sys
import time
from collections import Counter
from fractions import Fraction
from pathlib import Path

import margrave as mg
from margrave.models.foreign.loading import load_foreign

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from reference_models import CHECKPOINTS, reference_model

CASES = (
    "mnist_cnn_kw:linf:0.1:1000",
    "cifar10_cnn_kw_l2:l2:36/255:200",
    "mnist_cnn_standard:linf:0.02:100",
    "mnist_cnn_adv:l2:0.3:100",
    "cifar10_resnet2b_adv:linf:2/255:200",
    "cifar10_resnet20:linf:2/255:4",
)


def load(folder, name):
    if name in CHECKPOINTS:
        return reference_model(folder, name)
    if name == "cifar10_resnet2b_adv":
        statistics = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}
        return load_foreign(str(folder / "models" / f"{name}.onnx"), **statistics).model
    return mg.load(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds mnist/, cifar-10-batches-bin/, models/")
    parser.add_argument("cases", nargs="*", default=CASES, help="MODEL_OR_RUN:NORM:RADIUS:EXAMPLES")
    parser.add_argument("--effort", default="default")
    options = parser.parse_args()
    print(
        "| Model | Threat | Examples | Correct | Certified | By method | CPU s | Peak GB so far |"
    )
    print("|---" * 8 + "|")
    for case in options.cases:
        name, norm, radius, count = case.split(":")
        data = options.folder / ("cifar-10-batches-bin" if "cifar" in name else "mnist")
        model, examples = load(options.folder, name), mg.load_data(data).test
        threat, start = mg.Threat(norm, float(Fraction(radius))), time.process_time()
        result = mg.certify(
            model, examples.subset(slice(int(count))), threat, effort=options.effort
        )
        methods = Counter(each for each in result.method if each != "none")
        cells = (
            *(Path(name).name, f"{norm} {radius}", count),
            int((result.predictions == result.labels).sum()),
            int(result.certified.sum()),
            ", ".join(f"{method} {n}" for method, n in methods.most_common()) or "-",
            f"{time.process_time() - start:.0f}",
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f}",
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
