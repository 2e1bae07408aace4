"""Write a model to a file that runs without margrave, and check that file."""

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from margrave import __version__
from margrave.certificates.radii import Prover
from margrave.core.errors import InputError, MargraveError, UnboundedError
from margrave.core.files import replacing, to_json
from margrave.core.judging import broken_weight, count_classes, judging, placement
from margrave.core.threat import Threat
from margrave.exporting import onnx, program
from margrave.exporting.freezing import frozen, replace_fourier_layers
from margrave.exporting.radius import WithRadius, constants
from margrave.graph.tracing import quietly
from margrave.models.foreign.about import About

FORMATS: dict[str, Any] = {".onnx": onnx, ".pt2": program}
TOLERANCE = 1e-4
COMPARED_BATCHES = (1, 5)
UNIT_BALL = Threat("l2", 1.0)


def export(
    model: nn.Module,
    input_shape: Sequence[int],
    path: str | os.PathLike[str],
    *,
    threat: Threat | None = None,
    classes: Sequence[str] | None = None,
    features: Sequence[str] | None = None,
    radius_output: bool = False,
) -> Path:
    """Write ``model`` as ONNX (.onnx) or as a ``torch.export`` program (.pt2), in float32.

    The file takes any batch of raw inputs, and appears only once its logits match the model's.
    The threat, the names of classes and features and, if the model can be bounded, the
    certificate's constants are stored with it. ``radius_output`` adds a second output: each
    input's radius by the global bound, in the threat's norm and scale, less exact than a proof.
    """
    names = {"classes": classes, "features": features}
    listed: dict[str, Any] = {
        key: None if each is None else tuple(map(str, each)) for key, each in names.items()
    }
    about = About(input_shape=tuple(map(int, input_shape)), threat=threat, **listed)
    return write_export(model, about, Path(path), radius_output=radius_output)


def write_export(model: nn.Module, about: About, path: Path, *, radius_output: bool) -> Path:
    """Do the work of ``export``, for a caller that knows more about the model."""
    shape, threat, classes = about.input_shape, about.threat, about.classes
    if (file_format := FORMATS.get(path.suffix.lower())) is None:
        raise InputError(f"Cannot tell the format of {path}. Name it .onnx, or .pt2 for PyTorch.")
    if not shape or min(shape) < 1:
        raise InputError(f"input_shape must be the shape of one input, not {shape}.")
    model = _in_float32_on_the_cpu(model)
    probes = _probes(shape, threat)
    _check_weights_and_names(model, probes, classes)
    with judging(model), torch.no_grad():
        plain = frozen(model, probes[:2])
    prover = _prover(plain, shape, threat)
    if radius_output and prover is None:
        prover = Prover(model, shape, threat or UNIT_BALL)  # Its refusal names the user's layers.
    metadata = to_json(
        about.record() | {"margrave": __version__, "certificate": prover and constants(prover)}
    )

    def finished(network: nn.Module) -> nn.Module:
        return WithRadius(network, prover) if radius_output and prover else network

    outputs = ["logits", "radius"] if radius_output else ["logits"]
    replace_fourier_layers(plain, file_format.Fourier)
    with judging(model), torch.no_grad(), replacing(path) as scratch:
        try:
            with quietly():
                traced = program.with_any_batch(finished(plain), probes[:2].clone())
                file_format.write(traced, outputs, metadata, scratch, path)
                shipped = file_format.opened(scratch)
                _compare(shipped, finished(model), probes, outputs)
        except (MargraveError, OSError):
            raise
        except Exception as error:  # Exporters and runtimes raise many classes of their own.
            raise InputError(f"Cannot export this model to {path}: {_root_cause(error)}") from error
    return path


def _in_float32_on_the_cpu(model: nn.Module) -> nn.Module:
    device, dtype = placement(model)
    if device.type == "cpu" and dtype in (torch.float32, None):
        return model
    return copy.deepcopy(model).to("cpu", torch.float32)


def _probes(shape: tuple[int, ...], threat: Threat | None) -> Tensor:
    probes = torch.rand(max(COMPARED_BATCHES), *shape, generator=torch.Generator().manual_seed(0))
    if threat is not None:
        threat.at(0).check(probes[:0])
        probes = (probes * threat.units(probes)).clamp(*threat.limits(probes))
    return probes


def _check_weights_and_names(
    model: nn.Module, probes: Tensor, classes: Sequence[str] | None
) -> None:
    if name := broken_weight(model):
        raise InputError(f"Cannot export this model: {name} holds NaN or an infinite value.")
    count = count_classes(model, probes)
    if classes is not None and len(classes) != count:
        raise InputError(f"The model has {count} classes, but classes= names {len(classes)}.")


def _prover(plain: nn.Module, shape: tuple[int, ...], threat: Threat | None) -> Prover | None:
    try:
        return Prover(plain, shape, threat or UNIT_BALL)
    except UnboundedError:
        return None


def _compare(
    shipped: Callable[[Tensor], list[Tensor]], live: nn.Module, probes: Tensor, names: list[str]
) -> None:
    for batch in COMPARED_BATCHES:
        results = live(probes[:batch].clone())
        expected = [results] if isinstance(results, Tensor) else results
        if not expected[0].isfinite().all():
            raise InputError("Cannot export this model: its logits hold NaN or infinite values.")
        for name, ours, theirs in zip(names, expected, shipped(probes[:batch]), strict=True):
            allowed = TOLERANCE * max(1.0, float(ours.nan_to_num(posinf=0).abs().max()))
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0, allowed):
                raise InputError(
                    f"The exported {name} differ from the model's by more than {allowed:.1g} on a "
                    f"batch of {batch}, so nothing was written. Is the model random, or does it "
                    "branch on the size of its batch?"
                )


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).partition("\n")[0][:300]
