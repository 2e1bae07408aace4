"""Train a model, and keep the run in a folder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from margrave.core import collectives
from margrave.core.devices import choose_device
from margrave.core.errors import InputError
from margrave.core.extras import require
from margrave.core.files import write_tensors
from margrave.core.progress import note
from margrave.core.schema import validated
from margrave.core.threat import Threat, check_threat
from margrave.data.augmentation import Augmentation
from margrave.data.loading import load_like
from margrave.data.split import Data, Split, as_split, hold_out
from margrave.layers.low_rank.modules import LowRank
from margrave.objectives.objective import Objective, default_objective
from margrave.optim.condlr import CondLR
from margrave.optim.standard import adam
from margrave.recipes import building, schema
from margrave.runs.folder import VERSION, RunFolder
from margrave.runs.loading import load
from margrave.training.batches import Source
from margrave.training.loop import History, Trainer
from margrave.training.settings import Settings


@dataclass(frozen=True)
class Run:
    """``history`` has one row of metrics for each epoch. ``folder`` is None without ``out``."""

    history: History
    folder: Path | None


def train(
    model: nn.Module,
    data: Any,
    threat: Threat,
    *,
    objective: Objective | None = None,
    optimizer: Optimizer | None = None,
    augment: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    **settings: Any,
) -> Run:
    """Train ``model`` in place, and leave it in evaluation mode with the chosen epoch's weights.

    ``data`` comes from ``load_data``; or it is examples, of which a tenth is held out for
    validation. By default a network of orthogonal layers is trained for l2 certificates and any
    other against PGD, with Adam. ``settings`` are the keys of a recipe's ``[train]`` table, such
    as ``epochs`` and ``batch_size``, and ``augment`` holds those of ``[data.augment]``.
    """
    checked = validated(Settings, settings)
    augmentation = validated(Augmentation, augment or {}, "augment.")
    check_threat(threat)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameters to train.")
    if resume and out is None:
        raise InputError("resume=True needs the run's folder as out=.")
    data = data if isinstance(data, Data) else _with_validation(as_split(data), threat)
    model.to(choose_device(device))
    objective = objective or default_objective(model, threat)
    optimizer = optimizer or _default_optimizer(model)
    trainer = _trainer(model, data, threat, objective, optimizer, checked, augmentation, None)
    recipe: dict[str, Any] = {"version": schema.VERSION} | building.describe(
        model, data, threat, objective, optimizer
    )
    recipe["data"]["augment"] = augmentation.model_dump()
    recipe["train"] = building.toml_values(checked.model_dump())
    return _fit(trainer, data, recipe, out, resume=resume, overwrite=overwrite)


def train_recipe(
    recipe: schema.Recipe,
    out: str | os.PathLike[str] | None,
    *,
    data: Data | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Run:
    where = choose_device(device)
    data = data or building.build_data(recipe)
    threat = building.build_threat(recipe, data)
    model = building.build_model(recipe, data, load).to(where)
    data.test.check_labels(len(data.classes))
    objective = building.build_objective(recipe, model, threat, lambda run: load(run).to(where))
    optimizer = building.build_optimizer(recipe, model)
    extra = recipe.data.generated
    generated = Source(load_like(extra.source, data), extra.augment, extra.share) if extra else None
    trainer = _trainer(
        model, data, threat, objective, optimizer, recipe.train, recipe.data.augment, generated
    )
    values = recipe.values()
    values["data"]["source"] = data.source
    return _fit(trainer, data, values, out, resume=resume, overwrite=overwrite)


def _default_optimizer(model: nn.Module) -> Optimizer:
    # Adam would let orthonormal factors drift without a word.
    factored = any(isinstance(each, LowRank) and each.form == "usv" for each in model.modules())
    return CondLR(model) if factored else adam(model)


def _with_validation(split: Split, threat: Threat) -> Data:
    training, validation = hold_out(split, min(0.1, 5000 / len(split)))
    classes = split.classes or tuple(map(str, range(int(split.labels.max()) + 1)))
    return Data(training, validation, split.subset(slice(0)), classes, threat.box)


def _trainer(
    model: nn.Module,
    data: Data,
    threat: Threat,
    objective: Objective,
    optimizer: Optimizer,
    settings: Settings,
    augmentation: Augmentation,
    generated: Source | None,
) -> Trainer:
    if settings.tensorboard:
        require("tensorboard", "tensorboard")
    real = Source(data.train.sample(settings.limit), augmentation)
    return Trainer(
        model,
        objective,
        optimizer,
        threat,
        settings,
        real=real,
        generated=generated,
        validation=data.validation,
    )


def _fit(
    trainer: Trainer,
    data: Data,
    recipe: dict[str, Any],
    out: str | os.PathLike[str] | None,
    *,
    resume: bool,
    overwrite: bool,
) -> Run:
    if out is None:
        trainer.fit(None, lambda history: None)
        return Run(trainer.position.history, None)
    folder, on_main = RunFolder(Path(out)), collectives.on_main
    facts = run_facts(data, trainer.threat) | {"model": getattr(trainer.model, "blueprint", None)}

    def record(history: History) -> None:
        folder.write_history(history)
        if trainer.settings.tensorboard:
            _log_to_tensorboard(folder, history[-1])

    def finish() -> None:
        position = trainer.position
        folder.write_history(position.history)
        chosen = position.best_epoch or len(position.history)
        folder.write_facts(facts | {"selected_by": trainer.select, "selected_epoch": chosen})
        write_tensors(folder.weights, trainer.model.state_dict(), {"version": str(VERSION)})
        folder.checkpoints.remove()

    with folder.locked():
        on_main(lambda: folder.check_free(recipe, resume=resume, overwrite=overwrite))
        on_main(lambda: None if resume and folder.holds_work() else folder.start(recipe, facts))
        if on_main(folder.weights.exists):
            note(f"Training in {folder.path} has already finished.")
            load(folder.path, model=trainer.model)
        else:
            trainer.fit(folder.checkpoints, lambda history: on_main(lambda: record(history)))
            on_main(finish)
        return Run(on_main(folder.history), folder.path)


def run_facts(data: Data, threat: Threat) -> dict[str, Any]:
    return {
        "model": None,
        "input_shape": data.input_shape,
        "classes": data.classes,
        "features": data.train.features,
        "data": {"source": data.source, "options": data.options or {}},
        "threat": threat.record(),
    }


def _log_to_tensorboard(folder: RunFolder, row: dict[str, Any]) -> None:
    writers = require("torch.utils.tensorboard", "tensorboard")
    with writers.SummaryWriter(folder.path / "tensorboard") as writer:
        for name, value in row.items():
            if name != "epoch":
                writer.add_scalar(name, value, row["epoch"])
