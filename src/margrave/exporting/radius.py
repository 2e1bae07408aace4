"""The certificate's constants, and the second output that turns them into a radius."""

from typing import Any

import torch
from torch import Tensor, nn

from margrave.certificates.radii import Prover
from margrave.lipschitz.bound import bound_of

MOST_CLASSES_LISTED = 256
CAVEAT = (
    "The slopes are proved for the stored weights in exact arithmetic. A radius that is computed "
    "from float32 logits is not a proof, because their rounding is not subtracted, and casting or "
    "quantising the file makes another model. `margrave certify` on the ONNX file gives the proof."
)


def constants(prover: Prover) -> dict[str, Any]:
    """Describe the proof in the threat's units: ``slopes[i][j]`` bounds that of z_i - z_j."""
    slopes = prover.constants
    return {
        "lipschitz_bound": bound_of(prover.analysis).value,
        "norm": prover.threat.norm,
        "largest_slope": float(slopes.max()),
        "slopes": slopes.tolist() if len(slopes) <= MOST_CLASSES_LISTED else None,
        "caveat": CAVEAT,
    }


class WithRadius(nn.Module):
    """Return the logits z and ``min_j (z_c - z_j) / slopes[c, j]``, with c the predicted class."""

    slopes: Tensor

    def __init__(self, model: nn.Module, slopes: Tensor) -> None:
        super().__init__()
        self.model = model
        rounded_up = torch.nextafter(slopes.float(), torch.tensor(torch.inf))
        self.register_buffer("slopes", rounded_up.clamp(min=torch.finfo(torch.float32).tiny))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(inputs)
        pairs = logits[:, None] if logits.ndim == 1 else logits
        if pairs.shape[1] == 1:
            pairs = nn.functional.pad(pairs, (1, 0))
        predicted = pairs.argmax(1)
        radii = (pairs.amax(1, keepdim=True) - pairs) / self.slopes.index_select(0, predicted)
        own = torch.arange(len(self.slopes)) == predicted[:, None]
        return logits, radii.masked_fill(own, torch.inf).amin(1)
