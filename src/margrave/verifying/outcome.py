"""What ``verify`` answers. It needs no torch, so a spent timeout is reported at once."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Outcome:
    """With "sat", ``witness`` is the counterexample and ``outputs`` are onnxruntime's for it."""

    result: Literal["unsat", "sat", "timeout", "unknown"]
    domains: int | None = None
    witness: list[float] | None = None
    outputs: list[float] | None = None

    def as_text(self) -> str:
        """Return the competition's result file."""
        values = [
            f"({letter}_{index} {value!r})"
            for letter, each in (("X", self.witness), ("Y", self.outputs))
            for index, value in enumerate(each or ())
        ]
        return f"{self.result}\n" + ("(" + "\n ".join(values) + ")\n" if values else "")
