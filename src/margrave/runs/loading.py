"""Open a run's model. Nothing in the folder is ever executed."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from margrave.core.errors import InputError
from margrave.core.evaluation import placement
from margrave.core.files import check_version, read_tensors
from margrave.models.tuning.adapted import Adapted, factory_of, rebuilt
from margrave.models.tuning.named import named_network, naming
from margrave.runs.facts import about_of
from margrave.runs.folder import VERSION, RunFolder


def load(folder: str | os.PathLike[str], *, model: nn.Module | str | None = None) -> nn.Module:
    """Return a run's trained model, in evaluation mode. It takes raw inputs.

    Nothing in the folder is executed or unpickled, and runs of every earlier release open.
    If the run trained a class of your own or began from a factory, pass as ``model`` a fresh
    instance to be filled, or the factory's name, "package.module:factory".
    """
    run = RunFolder(Path(folder))
    facts = run.facts()
    if "judged" in facts:
        raise InputError(
            f"{run.path} holds results and no model. Name the model itself: {facts['judged']}"
        )
    if not run.weights.exists() and any(path.exists() for path in run.checkpoints.paths):
        raise InputError(f"Training in {run.path} has not finished. Continue it with --resume.")
    weights, metadata = read_tensors(run.weights)
    stated = metadata.get("version", str(VERSION))
    check_version(int(stated) if stated.isdecimal() else None, VERSION, run.weights)
    is_part = factory_of(facts["model"]) and not isinstance(model, Adapted)
    if is_part or not isinstance(model, nn.Module):
        with naming(model), torch.random.fork_rng([]):
            model = _rebuilt(facts["model"], run)
        dtypes = [each.dtype for each in weights.values() if each.is_floating_point()]
        if dtypes and dtypes[0] != placement(model)[1]:
            model.to(dtypes[0])
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{run.weights} does not fit the model: {error}") from error
    run.seen().attach(model)
    about_of(facts).attach(model)
    return model.eval()


def run_of_weights(weights: str | Path | None) -> RunFolder | None:
    """Return the run whose own file of weights this is, if it is one."""
    run = RunFolder(Path(weights or "").expanduser().parent)
    return run if weights and run.exists() and Path(weights).name == run.weights.name else None


def _rebuilt(blueprint: dict[str, Any] | None, run: RunFolder) -> nn.Module:
    if blueprint is None:
        if (network := named_network()) is not None:
            return network
        raise InputError(
            f"{run.path} trained a model of your own class. In Python, pass an instance: "
            "margrave.load(folder, model=MyModel()). On the command line, name its factory: "
            "--model package.module:factory."
        )
    try:
        return rebuilt(blueprint, run.path)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{run.path / 'run.json'} is damaged: bad model entry: {error}") from error
