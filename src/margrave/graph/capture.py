"""Freeze a module into a graph, and check the graph against the module."""

import contextlib
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor, nn

from margrave.core.errors import InputError, UnboundedError
from margrave.core.judging import broken_weight, judging, to_model
from margrave.graph.frozen import Graph
from margrave.graph.signals import EXAMPLES
from margrave.graph.tracing import batch_limits, trace
from margrave.graph.translation import translate


def capture(model: nn.Module, input_shape: Sequence[int]) -> Graph:
    """Return what ``model`` computes in evaluation mode, or raise UnboundedError."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(input_shape, Sequence) or not all(
        isinstance(side, Integral) and side > 0 for side in input_shape
    ):
        raise InputError(
            f"The input shape must be that of one example, such as (3, 32, 32); got {input_shape}."
        )
    shape = tuple(int(side) for side in input_shape)
    if name := broken_weight(model):
        raise UnboundedError(f"Cannot bound this model: {name} holds NaN or infinite values.")
    generator = torch.Generator().manual_seed(0)
    probes = torch.cat([f(2, *shape, generator=generator) for f in (torch.rand, torch.randn)])
    probes = to_model(probes, model)
    with judging(model), torch.no_grad():
        first = _run(model, probes)
        program = trace(model, probes[:EXAMPLES].clone())
        graph = translate(program, shape, probes.dtype)
        if not torch.allclose(first, _run(model, probes), rtol=0, atol=0, equal_nan=True):
            raise UnboundedError(
                "Cannot bound this model: it gives different outputs for the same input, so it is "
                "random or keeps state. Switch that off in evaluation mode, or use "
                "`margrave audit`."
            )
        # The trace saw one batch size. Others must give the same function.
        outputs = [first]
        for size in (1, *batch_limits(program)):
            # A size at which the model fails, as after squeeze(), gives no answer to certify.
            with contextlib.suppress(RuntimeError, InputError):
                batch = _run(model, probes[torch.arange(size) % len(probes)])
                outputs.append(batch.reshape(size, *first.shape[1:])[:1])
        inputs = torch.cat([probes, *[probes[:1]] * (len(outputs) - 1)]).cpu()
        check_agreement(graph, inputs, torch.cat(outputs), graph(inputs.double()))
    return graph


def check_agreement(graph: Graph, inputs: Tensor, theirs: Tensor, ours: Tensor) -> None:
    """Refuse a model whose outputs differ from the graph's by more than rounding explains."""
    kind = theirs.dtype
    theirs = theirs.detach().cpu().double().reshape(ours.shape)
    usable = theirs.isfinite() & ours.isfinite()
    gap = torch.where(usable, theirs - ours, 0).abs().max()
    scale = torch.where(usable, ours, 0).abs().max()
    limits = torch.finfo(kind)
    allowed = max(1e-3, 16 * limits.eps) * scale + 1e3 * limits.tiny * limits.eps
    if gap > allowed:
        # Where terms cancel, rounding is large beside the result. Measure how large.
        rough = graph(inputs.cpu().float()).double()
        noise = torch.where(usable, rough - ours, 0).abs().nan_to_num(torch.inf).max()
        allowed = allowed + 32 * noise * max(1.0, limits.eps / torch.finfo(torch.float32).eps)
    if gap > allowed:
        raise UnboundedError(
            f"Cannot bound this model: its outputs differ by {gap:.3g} from those of its traced "
            "graph. It may act differently under tracing or at another batch size, or lose "
            "accuracy to rounding. Make it one fixed function of each example, or use "
            "`margrave audit`."
        )


def _run(model: nn.Module, inputs: Tensor) -> Tensor:
    try:
        outputs = model(inputs.clone())
    except (RuntimeError, IndexError, ValueError) as error:
        raise InputError(
            f"The model cannot take inputs of shape {tuple(inputs.shape[1:])}: {error}"
        ) from error
    if not isinstance(outputs, Tensor):
        raise InputError(f"The model must return a tensor of logits, not {type(outputs).__name__}.")
    return outputs
