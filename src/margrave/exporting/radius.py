"""The certificate's constants, and the second output that turns them into a radius."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from margrave.certificates.caveats import saturating_head
from margrave.certificates.radii import Prover
from margrave.core.evaluation import judging
from margrave.core.heads import SCALES, SQUASHES, Intercept, Squash, with_class_zero
from margrave.core.outputs import output_tensor
from margrave.graph.decision import decision
from margrave.graph.maps import Gather
from margrave.graph.operators import Affine, Softmax
from margrave.proofs.lipschitz.bound import bound_of

MOST_CLASSES_LISTED = 256
CAVEAT = (
    "The slopes are proved for the stored weights in exact arithmetic. A radius that is computed "
    "from float32 logits is not a proof, because their rounding is not subtracted, and casting or "
    "quantising the file makes another model. `margrave certify` on the ONNX file gives the proof."
)
SAME_CATEGORIES = (
    "The slopes are about changes of numbers, with a row's categories as they are. "
    "To cover changes of category, take the least radius of the row's variants."
)


def constants(prover: Prover) -> dict[str, Any]:
    """Describe the file's own output y in the threat's units: ``slopes[i][j]`` bounds y_i - y_j.

    A single output stands for the pair (``boundary``, y).
    """
    own, last = prover.of_outputs, prover.captured.nodes[-1]
    # A log-softmax shifts all scores alike, so their differences keep the tighter slopes.
    shifts = isinstance(last.op, Softmax) and last.op.log
    drops_no_more = len(own.graph.nodes) == len(prover.graph.nodes) + 1 and last.size > 1
    slopes = (prover if shifts and drops_no_more else own).constants
    is_listed = isinstance(slopes, Tensor) and len(slopes) <= MOST_CLASSES_LISTED
    largest = slopes.max() if isinstance(slopes, Tensor) else 2 * slopes.shares().max()
    categories = [SAME_CATEGORIES] if prover.threat.swaps else []
    return {
        "lipschitz_bound": bound_of(own.slopes).value,
        "norm": prover.threat.norm,
        "boundary": prover.head.boundary if last.size == 1 else None,
        "largest_slope": float(largest),
        "slopes": slopes.tolist() if isinstance(slopes, Tensor) and is_listed else None,
        "caveat": " ".join([CAVEAT, *categories, *saturating_head(prover)]),
    }


class WithRadius(nn.Module):
    """Return the model's output and ``min_j (z_c - z_j) / slopes[c, j]``, with c its class.

    The scores z are those that the proof is about: the input of a final softmax or sigmoid, where
    that can be had, or else the outputs with slopes of their own. With very many classes,
    ``slopes`` has one number for each, and two of them add up to their pair's.
    """

    slopes: Tensor

    def __init__(self, model: nn.Module, prover: Prover) -> None:
        super().__init__()
        self.model, self.boundary = model, prover.head.boundary
        own = prover.of_outputs
        self.squash = None if own is prover else _squash_of_the_proof(prover)
        slopes = (prover if self.squash else own).constants
        slopes = slopes if isinstance(slopes, Tensor) else slopes.shares()
        rounded_up = torch.nextafter(slopes.float(), torch.tensor(torch.inf))
        self.register_buffer("slopes", rounded_up.clamp(min=torch.finfo(torch.float32).tiny))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        batch = inputs.shape[0]
        # A ReLU or a comparison can swallow a NaN, so finite outputs do not vouch for the input.
        usable = _all_finite(inputs.reshape(batch, -1))
        outputs, scores = _run(self.model, inputs, self.squash)
        rows = outputs.reshape(batch, -1)
        reported = with_class_zero(rows - self.boundary) if rows.shape[1] == 1 else rows
        scores = reported if scores is None else scores
        usable = usable & _all_finite(rows) & _all_finite(scores)
        # Where the outputs round to a tie, the class that they report may not lead the scores.
        predicted = reported.argmax(1)
        own = torch.arange(len(self.slopes), device=inputs.device) == predicted[:, None]
        slopes = self.slopes.index_select(0, predicted)
        if slopes.ndim == 1:
            slopes = slopes[:, None] + self.slopes
        gaps = scores.gather(1, predicted[:, None]) - scores
        radii = (gaps / slopes).masked_fill(own, torch.inf).amin(1).clamp(min=0)
        return outputs, radii.masked_fill(~(usable & _all_finite(gaps)), 0)


def _all_finite(rows: Tensor) -> Tensor:
    return (rows.abs() < torch.inf).all(1)  # NaN fails every comparison.


def _run(model: nn.Module, inputs: Tensor, squash: Squash | None) -> tuple[Tensor, Tensor | None]:
    """Return the model's outputs, and the scores that enter its ``squash``, in their own scale."""
    with Intercept(squash) if squash else nullcontext() as seen:
        outputs = output_tensor(model(inputs))
    if squash is None or seen is None or seen.z is None:
        return outputs, None
    return outputs, with_class_zero(squash.logits(seen.z, inputs.shape[0]) / abs(squash.gain))


def _squash_of_the_proof(prover: Prover) -> Squash | None:
    """Return the model's last function, if its input gives the scores that the proof is about."""
    generator = torch.Generator().manual_seed(0)
    probes = torch.randn(8, *prover.captured.input_shape, generator=generator)
    # Near 0, a kink or a bend between the two could go unseen.
    probes = torch.cat([scale * probes for scale in SCALES])
    proved = prover.graph(prover.points(probes))
    # The boundary of 0.98 · sigmoid(z) is not at z = 0, and large probes would hide the shift.
    last = decision(prover.captured, prover.head.boundary).graph.nodes[-1].op
    shift = last.bias if isinstance(last, Affine) and isinstance(last.map, Gather) else None
    threshold = 0.0 if shift is None else -float(shift.sum())
    for squash in filter(None, (prover.head.squash, *SQUASHES)):
        if prover.classes == 2 and abs(threshold - squash.middle) > 1e-9:
            continue
        with judging(prover.model), torch.no_grad():
            try:
                scores = _run(prover.model, probes.clone(), squash)[1]
            except RuntimeError:  # Its last call is on something that is no batch.
                continue
        if scores is not None and scores.shape == proved.shape:
            ours, theirs = (
                each.double().diff(dim=1).reshape(len(SCALES), -1) for each in (proved, scores)
            )
            if ours.any() and ((ours - theirs).abs().amax(1) <= 1e-3 * ours.abs().amax(1)).all():
                return squash
    return None
