"""Choose a threshold between two classes on validation rows, and fold it into the model's bias."""

import math

import torch
from torch import Tensor, nn

from margrave.core.errors import InputError, warn
from margrave.core.evaluation import judging, to_model
from margrave.core.outputs import unsquashed_logits
from margrave.core.progress import note
from margrave.data.split import Data

# With fewer false alarms than this among the validation rows, their rate on new rows is a guess.
FEWEST_ALARMS = 5


class Threshold:
    """An alarm is an answer of the class that is rarer in training; in a tie, of the second.

    Because the threshold ends up in the weights, whatever uses the model uses the threshold.
    """

    def __init__(self, model: nn.Module, data: Data, classes: int, rate: float) -> None:
        if classes != 2:
            raise InputError(f"train.false_alarms needs two classes, and the model has {classes}.")
        counts = data.train.labels.bincount(minlength=2)
        self.model, self.rate, self.alarm = model, rate, int(counts[1] <= counts[0])
        self.validation = data.validation
        self.name = data.classes[self.alarm] if len(data.classes) == 2 else str(self.alarm)
        if not (self.validation.labels != self.alarm).any():
            raise InputError(
                f"train.false_alarms needs validation examples that are not {self.name!r}, "
                "and there are none."
            )
        self._last_bias()

    def fold(self) -> None:
        """Raise as many alarms as possible, with at most ``rate`` of the other class among them."""
        scores = torch.cat([self._scores(inputs) for inputs, _ in self.validation.batches(256)])
        wanted = self.validation.labels.cpu() == self.alarm
        harmless = scores[~wanted].sort(descending=True).values
        allowed = min(math.floor(self.rate * len(harmless) + 1e-9), len(harmless) - 1)
        # Halfway to the next score, so that rounding moves no row across.
        quiet = harmless[allowed]
        above = scores[scores > quiet]
        threshold = float(quiet + (above.min() - quiet) / 2 if len(above) else quiet + 1e-3)
        bias, gain = self._last_bias()
        with torch.no_grad():
            bias[-1] -= threshold / gain
        alarms = scores > threshold
        note(
            f"The threshold catches {int(alarms[wanted].sum()):,} of the {int(wanted.sum()):,} "
            f"validation examples of {self.name!r}, with {int(alarms[~wanted].sum()):,} false "
            f"alarms among the other {len(harmless):,}."
        )
        if allowed < FEWEST_ALARMS:
            warn(
                f"{len(harmless):,} validation examples are too few to set train.false_alarms = "
                f"{self.rate:g} reliably. Hold out more with data.validation."
            )

    def _scores(self, inputs: Tensor) -> Tensor:
        with judging(self.model), torch.no_grad():
            logits = unsquashed_logits(self.model, to_model(inputs, self.model)).cpu().double()
        return logits[:, self.alarm] - logits[:, 1 - self.alarm]

    def _last_bias(self) -> tuple[Tensor, float]:
        """Find a parameter whose last entry shifts all scores alike, and by how much for each 1."""
        inputs = self.validation.batch(slice(16))[0]
        before = self._scores(inputs)
        for bias in reversed(list(self.model.parameters())):
            if bias.ndim != 1 or len(bias) > 2:
                continue
            kept, gains = bias.detach().clone(), []
            for step in (4.0, -4.0):
                with torch.no_grad():
                    bias[-1] += step
                    gains.append((self._scores(inputs) - before) / step)
                    bias.copy_(kept)
            every = torch.cat(gains)
            gain = float(every.mean())
            if abs(gain) > 1e-6 and (every - gain).abs().max() <= 0.01 * abs(gain):
                # Most models end in the bias itself, and the measurement only adds rounding.
                return bias, math.copysign(1, gain) if abs(abs(gain) - 1) < 0.01 else gain
        raise InputError(
            "train.false_alarms folds its threshold into the bias of the model's last layer, "
            "and this model has none."
        )
