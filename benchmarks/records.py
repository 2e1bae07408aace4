"""Train a bundled recipe, certify its test images, audit some of them, and store its row.

    python benchmarks/records.py mnist --effort default --audit complete --audited 500

NAME is a bundled recipe, or one of the JOBS below. Runs are kept in the folder that
MARGRAVE_RECORDS names, by default runs/records/COMMIT. A finished run there is reused, and an
interrupted one is continued. The file NAME.commit beside it holds the commit that trained it.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

from figures import ROOT, Table, commit, data_folder
from PIL import Image

import margrave as mg
from margrave.core.figures import percent
from margrave.recipes.reading import read_recipe

FOLDERS = {"mnist": "mnist", "cifar10": "cifar-10-batches-bin"}
FACTORY = "--model reference_models:ResNet20"
# The arguments of `margrave train` for each record that is not a bundled recipe as it stands.
JOBS = {
    "resnet20": f"--data $DATA/cifar-10-batches-bin {FACTORY} --radius 36/255 --smooth auto "
    "--weights $DATA/models/cifar10_resnet20.safetensors "
    "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225",
    "resnet18-photos": "--data $PHOTOS --model microsoft/resnet-18 --smooth auto",
    "mnist-specformer-smoothed": "mnist-specformer --data $DATA/mnist --smooth auto",
    "mnist-unconstrained": "mnist-condlr --data $DATA/mnist --set model.low_rank.form=uv "
    "--set optimizer.name=unconstrained --set optimizer.tolerance=unset",
}


def records_folder():
    return Path(os.environ.get("MARGRAVE_RECORDS") or ROOT / "runs" / "records" / commit())


def margrave(*arguments):
    """Run a command, and return what it prints with --json."""
    paths = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT / "tests")]))
    finished = subprocess.run(
        [sys.executable, "-m", "margrave", *map(str, arguments), "--json"],
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": paths},
    )
    if finished.returncode:
        sys.exit(finished.returncode)
    return json.loads(finished.stdout)


def photos(folder, train=1000, test=500):
    """Write the first images of CIFAR-10 as a user would have them: a folder for each class."""
    if not folder.exists():
        data = mg.load_data(data_folder() / FOLDERS["cifar10"], validation=0)
        for name, split, count in (("train", data.train, train), ("test", data.test, test)):
            for index, (image, label) in enumerate(zip(*split.batch(slice(count)), strict=True)):
                path = folder / name / data.classes[label] / f"{index}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy()).save(path)
    return folder


def training_arguments(name):
    if name not in JOBS:
        source = read_recipe(name).data.source
        return [name, "--data", data_folder() / FOLDERS[source]] if source in FOLDERS else [name]
    return [
        photos(records_folder() / "photos")
        if word == "$PHOTOS"
        else word.replace("$DATA", str(data_folder()))
        for word in shlex.split(JOBS[name])
    ]


def trained(name):
    """Return the folder of this record's finished run, and a sentence on where it came from."""
    run = records_folder() / name
    origin = run.with_name(f"{name}.commit")
    if not run.exists():
        run.parent.mkdir(parents=True, exist_ok=True)
        origin.write_text(commit())
    if not origin.exists():
        sys.exit(f"Write the commit that trained {run} into {origin}.")
    if not (run / "model.safetensors").exists():
        margrave("train", *training_arguments(name), "--out", run, *["--resume"] * run.exists())
    at = origin.read_text().strip()
    return run, None if at == commit() else f"Trained at commit {at}."


def minutes(run, clock="cpu_seconds"):
    epochs = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return f"{sum(epoch[clock] for epoch in epochs) / 60:.1f}"


def threads_note(run):
    """A run that is reused may have trained on more threads than its row was measured on."""
    threads = json.loads((run / "environment.json").read_text())["threads"]
    if threads == 1:
        return None
    return f"It trained on {threads} threads, in {minutes(run, 'seconds')} minutes of wall time."


def threat(result):
    steps = 255 * result["radius"]
    radius = f"{steps:.0f}/255" if abs(steps - round(steps)) < 1e-6 else f"{result['radius']:g}"
    return f"{result['norm'].replace('linf', 'l∞')} {radius}"


def share(result, key, rounding):
    value = result.get(f"{key}_accuracy")
    return "-" if value is None else percent(value, rounding, 2)


def measure(name, options):
    run, note = trained(name)
    opened = [run, *FACTORY.split() * (FACTORY in JOBS.get(name, ""))]
    sigma = tomllib.loads((run / "recipe.toml").read_text()).get("smoothing", {}).get("sigma")
    cells = {"Recipe": f"`{name}`"}
    audit = margrave("audit", *opened, "--effort", options.audit, "--limit", options.audited)
    proof = None
    if sigma:  # An audit has voted on its images already.
        proof = margrave("certify", *opened, "--limit", options.limit) if options.limit else audit
    elif options.effort != "none":
        limit = ["--limit", options.limit] if options.limit else ["--set", "certify.limit=unset"]
        proof = margrave("certify", *opened, *limit, "--effort", options.effort)
    audited = f"{audit['audited_examples']:,}, {options.audit}"
    cells["Threat"] = threat(audit)
    if proof is None:
        table, flagged = "attacked", any("masking" in each for each in audit["warnings"])
        cells |= {
            "Audited images, effort": audited,
            "Clean": share(audit, "clean", "nearest"),
            "Attacked": share(audit, "attacked", "up"),
            "Signs of masking": "yes" if flagged else "none",
        }
    elif sigma:
        table = "smoothed"
        cells |= {
            "σ": f"{proof['sigma']:.3g}",
            "Images": f"{proof['examples']:,}",
            "Clean": share(proof, "smoothed_clean", "nearest"),
            "Certified": share(proof, "smoothed_certified", "down"),
            "Mean draws": f"{proof['mean_draws']:,.0f}",
            "Audited images, effort": audited,
            "Attacked": share(audit, "smoothed_attacked", "up"),
        }
    else:
        table = "certified"
        cells |= {
            "Images, effort": f"{proof['examples']:,}, {options.effort}",
            "Clean": share(proof, "clean", "nearest"),
            "Certified": share(proof, "certified", "down"),
            "By the global bound": share(proof, "global_certified", "down"),
            "Audited images, effort": audited,
            "Their floor": share(audit, "certified", "down"),
            "Their ceiling": share(audit, "attacked", "up"),
        }
    cells["Training, CPU minutes"] = minutes(run)
    note = " ".join(filter(None, [note, threads_note(run), os.getenv("MARGRAVE_NOTE")]))
    Table(table, *cells).add(*cells.values(), note=note)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    efforts = ["quick", "default", "complete"]
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument(
        "--effort",
        choices=["none", *efforts],
        default="default",
        help="of the certificate; none is for a recipe that proves nothing",
    )
    parser.add_argument(
        "--limit", type=int, help="images to certify; default: all, or with smoothing the audited"
    )
    parser.add_argument("--audit", choices=efforts, default="default", help="the audit's effort")
    parser.add_argument("--audited", type=int, default=500, help="images to audit")
    options = parser.parse_args()
    for name in options.names:
        measure(name, options)


if __name__ == "__main__":
    main()
