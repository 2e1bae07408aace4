"""What branching closes in an audit of the first 100 test images, in l∞ at the complete effort.

    python benchmarks/branching.py mnist_cnn_standard 0.1
    python benchmarks/branching.py cifar10_resnet2b_adv 2/255

A stopped run goes on where it was.
"""

import argparse
import time
from collections import Counter
from fractions import Fraction

from certificates import load
from figures import Table, data_folder
from records import records_folder

import margrave as mg

IMAGES = 100


def open_examples(name, radius):
    data = data_folder() / ("cifar-10-batches-bin" if "cifar" in name else "mnist")
    model, test = load(data_folder(), name), mg.load_data(data).test
    threat = mg.Threat("linf", float(Fraction(radius)))
    progress = records_folder() / f"branching-{name}-{threat.radius:g}.progress"
    resumed, start = any(progress.parent.glob(f"{progress.name}*")), time.process_time()
    found = mg.audit(model, test.subset(slice(IMAGES)), threat, effort="complete", resume=progress)
    minutes = "-" if resumed else f"{(time.process_time() - start) / 60:.1f}"
    counts = Counter(found.verdicts, branching=found.certificate.method.count("branching"))
    columns = ("Wrong or broken", "Certified", "Of those by branching", "Open", "CPU minutes")
    cells = [counts[each] for each in ("broken", "certified", "branching", "open")]
    Table("branching", "Model", "l∞ radius", *columns, key=2).add(
        f"`{name}`", radius, *cells, minutes
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name")
    parser.add_argument("radius")
    open_examples(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
