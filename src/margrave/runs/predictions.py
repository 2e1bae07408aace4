"""Classes and certified radii for new inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from margrave.certificates.prove import predict
from margrave.core.errors import InputError, UnboundedError
from margrave.core.judging import count_classes, judging, logits_of, to_model
from margrave.core.progress import note
from margrave.core.registry import checked_options
from margrave.core.threat import Effort, Norm, Threat, unit_name
from margrave.data.loading import load_data, reading_options
from margrave.data.unlabelled import read_unlabelled
from margrave.runs.subject import Subject

BATCH_SIZE = 64


def predictions(
    subject: Subject,
    paths: Sequence[Path],
    norm: Norm | None,
    radius: float | None,
    effort: Effort,
    data_options: Mapping[str, Any],
) -> dict[str, Any]:
    """Return JSON values. Given a ``radius``, an answer that is not proved at it is withheld."""
    how = reading_options(checked_options(load_data, data_options, "[data]"))
    new = read_unlabelled(paths, subject.input_shape, features=subject.features, how=how)
    model = subject.model_for(tuple(new.inputs.shape[1:]))
    own = subject.own_threat or Threat("l2", 0, box=(0, 1) if new.are_pixels else None)
    threat = Threat(norm or own.norm, radius or 0, box=own.box, scale=own.scale)
    count = count_classes(model, new.inputs)
    classes = subject.classes if len(subject.classes or ()) == count else None
    radii: list[Any] = [None] * len(new.names)
    proved = [False] * len(new.names)
    try:
        # Local bounds work at a given radius; without one they would add nothing.
        certificate = predict(model, new.inputs, threat, effort=effort if radius else "quick")
        labels = certificate.predictions.tolist()
        radii, proved = certificate.radii.tolist(), certificate.certified.tolist()
    except UnboundedError as refusal:
        note(f"Warning: no radius is proved. {refusal}")
        labels = _classify(model, new.inputs).tolist()
    rows = []
    for name, label, reach, holds in zip(new.names, labels, radii, proved, strict=True):
        abstains = radius is not None and not holds
        answer = {"class": classes[label] if classes else str(label), "label": label}
        answer = dict.fromkeys(answer) if abstains else answer
        rows.append({"input": name, **answer, "radius": reach, "abstained": abstains})
    units = unit_name(threat.scale)
    return {"norm": threat.norm, "radius": radius, "units": units, "predictions": rows}


def _classify(model: nn.Module, inputs: Tensor) -> Tensor:
    with judging(model), torch.no_grad():
        batches = [logits_of(model, to_model(each, model)) for each in inputs.split(BATCH_SIZE)]
    logits = torch.cat(batches)
    if logits.isnan().any():
        raise InputError("The model's logits hold NaN.")
    return logits.argmax(1)
