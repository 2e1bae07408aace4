"""Tiny runs on tables whose rows can be told apart by their first column."""

import random
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from margrave.core.interrupts import Interrupted
from margrave.recipes.reading import checked_recipe
from margrave.runs.subject import open_subject
from margrave.runs.training import train_recipe
from margrave.training.stepping import Stepper


def random_rows(count=100, start=0):
    """Row n begins with n + 0.5, and has a random label."""
    chance = random.Random(start)
    return [
        (n + 0.5, round(chance.random(), 3), chance.choice(["no", "yes"]))
        for n in range(start, start + count)
    ]


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("a,b,label\n" + "".join(f"{a},{b},{label}\n" for a, b, label in rows))
    return str(path)


def numbers(*splits):
    """Return the row number of each example."""
    return [int(first) for split in splits for first in split.inputs[:, 0].tolist()]


def recipe_for(source, **overrides):
    """Overrides spell a dotted key with two underscores."""
    values = {
        "data": {"source": str(source)},
        "model": {"name": "mlp", "widths": [4]},
        "threat": {"radius": 0.1},
        "objective": {"terms": {"fit": {}}},
        "train": {"epochs": 2, "batch_size": 32},
    }
    return checked_recipe(values, {k.replace("__", "."): v for k, v in overrides.items()})


def trained(source, out, *, resume=False, overwrite=False, **overrides):
    recipe = recipe_for(source, **overrides)
    train_recipe(recipe, out, device="cpu", resume=resume, overwrite=overwrite)
    return str(out)


def judged(model, source=None, **options):
    return open_subject(str(model), device="cpu").data(source and str(source), options)


def said(data):
    return " ".join(data.warnings)


@contextmanager
def interrupted_at(step):
    """Press Ctrl-C during a step of the training in the block."""
    take_step = Stepper.__call__

    def step_and_signal(self, progress, threat):
        if progress.step == step:
            signal.raise_signal(signal.SIGINT)
        return take_step(self, progress, threat)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Stepper, "__call__", step_and_signal)
        yield
