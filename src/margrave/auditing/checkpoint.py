"""The file from which an interrupted audit goes on."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from margrave.auditing import migration
from margrave.auditing.runner import AttackRunner
from margrave.auditing.state import Stage, State
from margrave.auditing.subject import Subject
from margrave.auditing.tensor_files import Rows, read_streamed, row_slices, write_streamed
from margrave.certificates.record import Certificate
from margrave.core.collectives import is_main, on_main
from margrave.core.errors import InputError
from margrave.core.files import check_version, to_json
from margrave.core.interrupts import deferred_signals, interrupting_on_sigterm
from margrave.threats.threat import Effort, Threat

VERSION = 2
SECONDS_BETWEEN_SAVES = 20.0
# A file of many large points is saved less often, so that saving takes at most this share.
SHARE_FOR_SAVING = 0.05
TALLIES = ("margins", "distances", "broken")


@dataclass
class Checkpoint:
    """Keeps a runner's state, and its certificate once there is one, at ``path``."""

    path: Path
    model: nn.Module
    runner: AttackRunner
    subject: Subject
    effort: Effort
    certificate: Certificate | None = None
    _due: float = field(default_factory=lambda: time.monotonic() + SECONDS_BETWEEN_SAVES)

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Save between waves and when the block is cut short; remove the file once it ends."""
        self.runner.on_wave = lambda: self.save() if time.monotonic() > self._due else None
        with interrupting_on_sigterm():
            try:
                yield
            except BaseException:
                # Under torchrun, the launcher repeats the signal.
                with deferred_signals():
                    self.save()
                raise
        if is_main():
            self.path.unlink(missing_ok=True)

    def save(self) -> None:
        if not is_main():
            return
        begun, state = time.monotonic(), self.runner.state
        tensors: dict[str, Tensor | Rows] = {name: getattr(state, name) for name in TALLIES}
        tensors |= {"moved": (moved := state.points.moved), "points": state.points.rows(moved)}
        counts: dict[str, dict[str, int]] = {}
        for name, stage in state.stages.items():
            counts[name] = {key: value for key, value in vars(stage).items() if type(value) is int}
            for key in vars(stage).keys() - counts[name]:
                tensors[f"{name}/{key}"] = getattr(stage, key)
        if self.certificate is not None:
            # It can outgrow what the format allows for metadata.
            text = bytearray(to_json(self.certificate.record()), "utf-8")
            tensors["certificate"] = torch.frombuffer(text, dtype=torch.uint8)
        header = {
            "version": VERSION,
            "model_identity": self.subject.model,
            "examples_identity": self.subject.examples,
            "threat": self.subject.threat.record(),
            "effort": self.effort,
            "seed": self.runner.seed,
            "attacks": list(self.runner.joined),
            "stages": counts,
        }
        write_streamed(self.path, tensors, {"audit": to_json(header)})
        spent = time.monotonic() - begun
        self._due = begun + spent + max(SECONDS_BETWEEN_SAVES, spent / SHARE_FOR_SAVING)

    def load(self) -> None:
        """Take up the stored state, if there is a file. Only the main process needs to see it."""
        if not on_main(self.path.exists):
            return
        version, tensors, stages, self.certificate = on_main(self._read)
        runner, points, moved = self.runner, self.runner.state.points, tensors.pop("moved")
        for part in row_slices((len(moved), *runner.split.input_shape), points.dtype):
            rows = on_main(partial(self._read_points, part))
            for example, point in zip(moved[part].tolist(), rows, strict=True):
                points[example] = point
        runner.state = State(points, stages=stages, **tensors)
        if version == 1:
            migration.recheck(runner, self.path)

    def _read(self) -> tuple[int, dict[str, Tensor], dict[str, Stage], Certificate | None]:
        """Return the version, the state's tensors but for its points, and the rest."""
        try:
            stored, metadata = read_streamed(self.path)
            header = json.loads(metadata["audit"])
            check_version(header["version"], VERSION, self.path)
            self._check_subject(header)
            folders: dict[str, dict[str, Any]] = {}
            for key in stored.keys() - {"points"}:
                folder, _, name = key.rpartition("/")
                folders.setdefault(folder, {})[name] = stored[key][:]
            stages = {name: Stage(**folders[name], **n) for name, n in header["stages"].items()}
            own, split = folders[""], self.runner.split
            tensors = {name: own[name] for name in TALLIES}
            # Version 1 holds every example's point. Its certificate names no model, and is left.
            tensors["moved"] = own["moved"] if header["version"] > 1 else torch.arange(len(split))
            fits = stored["points"].shape == (len(tensors["moved"]), *split.input_shape)
            if not fits or any(own[name].shape != (len(split),) for name in TALLIES):
                raise ValueError("A tensor has another shape.")
            certificate = None
            if "certificate" in own:
                record = json.loads(own["certificate"].numpy().tobytes())
                certificate = Certificate.from_record(record)
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{self.path} does not hold the progress of an audit.") from error
        return header["version"], tensors, stages, certificate

    def _read_points(self, part: slice) -> Tensor:
        return read_streamed(self.path)[0]["points"][part]

    def _check_subject(self, header: dict[str, Any]) -> None:
        if header["version"] == 1:
            same = header["fingerprint"] == migration.fingerprint(
                self.model, self.runner, self.effort
            )
            others = [] if same else ["other weights, examples, threat, effort or seed"]
        else:
            threat = Threat.from_record(header["threat"])
            earlier = Subject(header["model_identity"], header["examples_identity"], threat)
            others = self.subject.differences(earlier) + [
                f"another {name} ({header[name]}, not {now})"
                for name, now in (("effort", self.effort), ("seed", self.runner.seed))
                if header[name] != now
            ]
        if (before := header.get("attacks", [])) != (joined := list(self.runner.joined)):
            others.append(f"other attacks ({before}, not {joined})")
        if others:
            raise InputError(
                f"{self.path} holds the progress of an audit for {' and '.join(others)}. "
                "Resume with the same ones, or delete the file."
            )
