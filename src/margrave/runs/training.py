"""Train a model, and keep the run in a folder."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from margrave.core import plugins
from margrave.core.devices import choose_device
from margrave.core.errors import InputError, warn
from margrave.core.evaluation import placement
from margrave.core.settings import validated
from margrave.data.augmentation import Augmentation
from margrave.data.dividing import Keyed, with_validation
from margrave.data.encoding import record_of
from margrave.data.labels import numbered
from margrave.data.loading import divided, load_like
from margrave.data.seen import Seen, seen_by
from margrave.data.split import Data, Split, as_split
from margrave.layers.low_rank.modules import LowRank
from margrave.objectives.objective import Objective, default_objective
from margrave.optim.condlr import CondLR
from margrave.optim.standard import adam
from margrave.recipes import building, schema
from margrave.recipes.describing import describe, toml_values
from margrave.runs import lineage
from margrave.runs.facts import run_facts
from margrave.runs.fitting import Out, Run, fit
from margrave.runs.folder import RunFolder
from margrave.runs.loading import load
from margrave.runs.provenance import occasion, split_facts
from margrave.runs.resuming import Plan, check_same, training_identity
from margrave.runs.starting import Start, encoded_for_start, take_start
from margrave.threats.threat import Threat, check_threat
from margrave.training.batches import Source
from margrave.training.loop import Trainer
from margrave.training.settings import Settings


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
    Training happens on ``device``; the model and the optimizer end where they began.

    >>> import margrave as mg
    >>> data, model = mg.load_data("digits"), mg.models.mlp((1, 8, 8), 10, widths=[16])
    >>> run = mg.train(model, data, mg.Threat("l2", 0.25), epochs=2, limit=128)
    >>> [row["epoch"] for row in run.history]
    [1, 2]
    """
    checked = validated(Settings, settings)
    augmentation = validated(Augmentation, augment or {}, "augment.")
    check_threat(threat)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameters to train.")
    if resume and out is None:
        raise InputError("resume=True needs the run's folder as out=.")
    where, by_position = choose_device(device), _resumes_version_1(out, resume)
    if not isinstance(data, Data):
        data = _with_validation(as_split(data), threat, by_position)
    elif by_position and data.files:
        data = divided(data.files, by_position=True)
    with _on_device(model, optimizer, where):
        objective = objective or default_objective(model, threat)
        optimizer = optimizer or _default_optimizer(model)
        teachers = lineage.teachers(objective)
        records = [seen for each in (model, *teachers.values()) if (seen := seen_by(each))]
        trainer = Trainer(model, data, threat, objective, optimizer, checked, augmentation, None)
        recipe: dict[str, Any] = {"version": schema.VERSION}
        recipe |= describe(model, data, threat, objective, optimizer)
        recipe["data"]["augment"] = toml_values(augmentation.model_dump())
        recipe["train"] = toml_values(checked.model_dump())
        parts, earlier = _keyed(data), lineage.inherited(records, data)
        seen = lineage.seen_in_training(parts, checked.limit, earlier, data)
        _warn_of_earlier_training(parts, earlier)
        facts = _facts(data, threat, training_identity(parts, parts, threat, teachers))
        return fit(trainer, Plan(recipe, facts, seen, {}), out, resume=resume, overwrite=overwrite)


def train_recipe(
    recipe: schema.Recipe,
    out: Out,
    *,
    data: Data | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Run:
    choose_device(device)
    data = data or building.build_data(recipe)
    trainer, plan = prepared(recipe, data, device, by_position=_resumes_version_1(out, resume))
    return fit(trainer, plan, out, resume=resume, overwrite=overwrite)


def prepared(
    recipe: schema.Recipe, data: Data, device: str | None, *, by_position: bool = False
) -> tuple[Trainer, Plan]:
    """Build and check all that a recipe needs, without training or writing anything."""
    where = choose_device(device)
    with plugins.recording() as used:
        data = encoded_for_start(recipe.pretrained, data)
        start = _start(recipe, data)
        data, generated, plan = _planned(recipe, data, by_position, start)
        threat = building.build_threat(recipe, data)
        model = building.build_model(recipe, data, load, start.model if start else None).to(where)
        data.test.check_labels(len(data.classes))
        sigma = building.build_sigma(recipe, data)
        objective = building.build_objective(
            recipe, model, threat, lambda run: load(run).to(where), sigma
        )
        optimizer = building.build_optimizer(recipe, model)
        building.build_attacks(recipe.audit, threat, sigma)
    plan.recipe.pop("plugins", None)
    plan.recipe.update({"plugins": sorted(used)} if used else {})
    trainer = Trainer(
        model, data, threat, objective, optimizer, recipe.train, recipe.data.augment, generated
    )
    return trainer, plan


def check_unchanged(recipe: schema.Recipe, data: Data, folder: RunFolder) -> None:
    """Raise an InputError that says what changed, unless the run is ``recipe`` on ``data``."""
    by_position = _resumes_version_1(folder.path, True)
    data = encoded_for_start(recipe.pretrained, data)
    check_same(folder, _planned(recipe, data, by_position, _start(recipe, data))[2])


def _start(recipe: schema.Recipe, data: Data) -> Start | None:
    return take_start(recipe.pretrained, data, recipe.train.seed) if recipe.pretrained else None


def _planned(
    recipe: schema.Recipe, data: Data, by_position: bool, start: Start | None
) -> tuple[Data, Source | None, Plan]:
    """Return the data as they are trained on, the generated examples, and what the run keeps."""
    parents = lineage.parents_named(recipe)
    models = {key: load(path) for key, path in parents.items()}
    data = lineage.encoded_for(parents, data)
    records = [lineage.seen_by_run(RunFolder(path)) for path in parents.values()]
    earlier = lineage.inherited([*records, start.seen] if start else records, data)
    loaded, given = data, _keyed(data)
    if by_position and data.files:
        data = divided(data.files, by_position=True)
    else:
        data = lineage.avoiding(data, earlier)
    used, generated = dict(given) if data is loaded else _keyed(data), None
    if extra := recipe.data.generated:
        split = load_like(extra.source, data)
        split = split if by_position else lineage.without_test_examples(split, data)
        generated, used["generated"] = Source(split, extra.augment, extra.share), Keyed.of(split)
    identity = training_identity(given, used, building.build_threat(recipe, loaded), models)
    if start:
        identity["pretrained.source"] = start.identity
        parents |= {"pretrained.source": start.run} if start.run else {}
    facts = _facts(data, building.build_threat(recipe, data), identity)
    values = recipe.values()
    values["data"]["source"] = data.source
    seen = lineage.seen_in_training(used, recipe.train.limit, earlier, data)
    return data, generated, Plan(values, facts, seen, parents)


def _keyed(data: Data) -> dict[str, Keyed]:
    return {name: Keyed.of(getattr(data, name)) for name in ("train", "validation", "test")}


def _facts(data: Data, threat: Threat, identity: Mapping[str, str | None]) -> dict[str, Any]:
    from_data = threat.usual_scale == replace(threat, scale=data.scale, rules=None).scale
    facts = run_facts(data, threat, "training" if from_data else "given")
    return facts | {"identity": identity, "splits": split_facts(data), "trained": occasion()}


def _warn_of_earlier_training(parts: Mapping[str, Keyed], earlier: Seen) -> None:
    test = parts["test"]
    copies = test.among(parts["train"].keys) | test.among(parts["validation"].keys)
    if count := int((test.among(earlier.trained) & ~copies).sum()):
        warn(
            f"{count:,} of the {len(test):,} examples in data.test have already trained this model "
            "or its teacher. Load the data with the seed of that training."
        )


def _resumes_version_1(out: Out, resume: bool) -> bool:
    folder = RunFolder(Path(out)).to_resume() if resume and out is not None else None
    return folder is not None and folder.facts()["identity"] is None


@contextmanager
def _on_device(
    model: nn.Module, optimizer: Optimizer | None, device: torch.device
) -> Iterator[None]:
    def move(where: torch.device) -> None:
        if placement(model)[0] == where:
            return
        before = dict(model.named_parameters(remove_duplicate=False))
        model.to(where)
        if optimizer is not None:
            # On some kinds of device, moving a model gives it new parameter objects.
            moved = {old: model.get_parameter(name) for name, old in before.items()}
            state = optimizer.state_dict()
            for group in optimizer.param_groups:
                group["params"] = [moved.get(each, each) for each in group["params"]]
            optimizer.load_state_dict(state)  # This puts each state where its parameter is.

    home = placement(model)[0]
    try:
        move(device)
        yield
    finally:
        move(home)


def _default_optimizer(model: nn.Module) -> Optimizer:
    # Adam would let orthonormal factors drift without a word.
    factored = any(isinstance(each, LowRank) and each.form == "usv" for each in model.modules())
    return CondLR(model) if factored else adam(model)


def _with_validation(split: Split, threat: Threat, by_position: bool) -> Data:
    training, validation = with_validation(Keyed.of(split), None, 0, by_position)
    classes = split.classes or numbered(int(split.labels.max()) + 1)
    options = {"guessed": {"columns": record_of(split.columns)}} if split.columns else None
    splits = (training.split, validation.split, split.subset(slice(0)))
    return Data(*splits, classes, threat.box, options=options)
