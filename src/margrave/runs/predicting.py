"""``margrave predict`` as a function."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from margrave.core.errors import InputError
from margrave.data.sheets import frame_sheet, is_frame
from margrave.data.split import Split
from margrave.data.unlabelled import Unlabelled
from margrave.models.foreign.about import About
from margrave.runs.fitting import Run
from margrave.runs.own_data import Training
from margrave.runs.predictions import predictions, read_inputs
from margrave.runs.subject import Subject, open_subject
from margrave.threats.threat import Effort


def predict(
    model_or_run: nn.Module | Run | str | os.PathLike[str],
    inputs: Any,
    *,
    radius: float | None = None,
) -> dict[str, Any]:
    """Classify new inputs, and prove for each the radius within which its class stays.

    The model is a module, or whatever the command opens. A run, an export, and a module from
    ``train`` or ``load`` know their threat and how to read raw rows. ``inputs`` is a DataFrame,
    one or more paths, or a batch as a tensor or an array. With ``radius``, an input whose class
    is not proved at that radius abstains. The result is what the command prints with --json.

    >>> result = predict(nn.Identity(), torch.tensor([[0.9, 0.1], [0.5, 0.6]]), radius=0.25)
    >>> [row["label"] for row in result["predictions"]]
    [0, None]
    """
    subject = _subject(model_or_run)
    new, left_out = _read(subject, inputs)
    threat = subject.threat(None, 0.0 if radius is None else radius)
    if subject.own_threat is None and not new.are_pixels:
        threat = replace(threat, box=None)
    effort: Effort = "default" if radius else "quick"
    source, abstain = subject.scale_source, radius is not None
    result = predictions(subject, new, threat, source, effort, abstain=abstain)
    result["warnings"] += left_out
    return result


def _subject(given: Any) -> Subject:
    if isinstance(given, Run):
        if given.folder is None:
            raise InputError("This run has no folder. Give its model instead.")
        given = given.folder
    if isinstance(given, str | os.PathLike):
        return open_subject(os.fspath(given))
    if not isinstance(given, nn.Module):
        raise InputError(f"Give a module, a run or a model's file, not {type(given).__name__}.")
    about = About.of(given)
    return Subject(
        *("the model", given, about.input_shape, about.classes, about.threat, about.features),
        training=Training(options=about.reading or {}),
        own_scale_source=about.scale_source,
    )


def _read(subject: Subject, inputs: Any) -> tuple[Unlabelled, list[str]]:
    if is_frame(inputs):
        new, left_out = read_inputs(subject, frame_sheet(inputs), {})
        return replace(new, ids=new.ids or dict(enumerate(map(str, inputs.index)))), left_out
    if isinstance(inputs, Tensor | np.ndarray):
        return _batch(subject, inputs), []
    paths = inputs if isinstance(inputs, list | tuple) else [inputs]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(
            f"Inputs must be a DataFrame, paths, a tensor or an array, not {type(inputs).__name__}."
        )
    return read_inputs(subject, [Path(path).expanduser() for path in paths], {})


def _batch(subject: Subject, inputs: Tensor | np.ndarray) -> Unlabelled:
    """Take a batch as the model takes it, with no guess at its layout or units."""
    is_tensor = isinstance(inputs, Tensor)
    if not (inputs.is_floating_point() if isinstance(inputs, Tensor) else inputs.dtype.kind == "f"):
        raise InputError(f"A batch must hold floats in the model's units, not {inputs.dtype}.")
    batch = torch.as_tensor(inputs if is_tensor else np.array(inputs)).detach().cpu()
    shape = subject.input_shape or batch.shape[1:]
    if batch.ndim < 2 or not len(batch) or batch.shape[1:] != shape:
        raise InputError(
            f"The inputs have the shape {tuple(batch.shape)}, but must be a batch of one or more "
            f"inputs of the shape {tuple(shape)}."
        )
    names = [f"inputs[{index}]" for index in range(len(batch))]
    return Unlabelled(names, Split(batch, torch.zeros(len(batch), dtype=torch.long)), False)
