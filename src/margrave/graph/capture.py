"""Freeze a module into a graph, and check the graph against the module."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor, nn

from margrave.core.errors import InputError, UnboundedError
from margrave.core.evaluation import broken_weight, judging, to_model
from margrave.core.outputs import output_tensor
from margrave.graph.fidelity import witnessed
from margrave.graph.frozen import Graph
from margrave.graph.signals import EXAMPLES
from margrave.graph.tracing import purified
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
    if broken := broken_weight(model):
        raise UnboundedError(f"Cannot bound this model: {broken} holds NaN or infinite values.")
    generator = torch.Generator().manual_seed(0)
    probes = torch.cat([f(2, *shape, generator=generator) for f in (torch.rand, torch.randn)])
    probes = to_model(probes, model)
    with torch.inference_mode(False), judging(model), torch.no_grad():
        examples = probes[:EXAMPLES].clone()
        with witnessed(model, examples) as witness:
            program = purified(model, witness.program(), examples)
            graph = translate(program, shape, probes.dtype, witness.constants)
            witness.confirm(program)
        # This checks the rules, and the faster forms that our own layers take outside a capture.
        outputs = output_tensor(model(probes.clone()))
        check_agreement(graph, probes, outputs, graph(probes.cpu().double()))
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
